"""A later write removes the `.partial` directories of killed processes, and nothing else."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from muap_fast.cli.main import main
from muap_fast.storage import partials
from muap_fast.storage.files import atomic_write, write_text
from muap_fast.storage.outputs import write_output
from tests.support import tiny

KILL_AT_EVERY_OPERATION = """
import sys
from itertools import count
from pathlib import Path
from muap_fast.storage.outputs import write_output
from tests.support.fault_injection import run_until_operation

def write_content(content):
    with write_output(Path(sys.argv[1], str(index), "out.csv"), "predict") as partial:
        partial.write_text(content)

for index in count():
    write_content("old")
    if not run_until_operation(lambda: write_content("new"), index):
        break
"""
KILL_AT_RENAME = """
import os, signal, sys
from muap_fast.cli.main import main

def kill_at_rename(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_rename)
main(sys.argv[2:])
"""


def find_partials(directory):
    return list(directory.rglob(".*.partial"))


def set_age(directory, seconds):
    for path in [directory, *directory.iterdir()]:
        os.utime(path, (time.time() - seconds,) * 2)


def test_kill_at_any_operation_leaves_intact_file_and_removable_partial(tmp_path):
    subprocess.run([sys.executable, "-c", KILL_AT_EVERY_OPERATION, tmp_path], timeout=120, check=True)
    assert {path.read_text() for path in tmp_path.glob("*/out.csv")} == {"old", "new"}
    assert len(find_partials(tmp_path)) > 10
    for directory in tmp_path.iterdir():
        with write_output(directory / "other.json", "evaluate") as partial_path:
            partial_path.write_text("{}")
    assert find_partials(tmp_path) == []


@pytest.mark.parametrize("command", ["predict", "evaluate", "report", "train", "cache write"])
def test_partial_of_killed_command_is_removed_by_next_command(
    tiny_run, tiny_data, tiny_settings, tmp_path, monkeypatch, command
):
    run = tiny_run.folder
    output = tmp_path / "out.json"
    evaluate = ["evaluate", run, "--data", tiny_data, "--resamples", 0, "--output", output]
    file_name, arguments = {
        "predict": ("out.json", ["predict", run, "--data", tiny_data / "test.csv", "--output", output]),
        "evaluate": ("out.json", evaluate),
        "report": ("report.html", ["report", run, "--output", tmp_path / "report"]),
        "train": ("checkpoint.safetensors", ["train", "--resume", *tiny.to_flags(tiny_settings | {"max_steps": 1})]),
        "cache write": ("settings.json", evaluate),
    }[command]
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    arguments = list(map(str, arguments))
    killed = subprocess.run([sys.executable, "-c", KILL_AT_RENAME, file_name, *arguments], timeout=300, check=False)
    assert killed.returncode == -signal.SIGKILL and find_partials(tmp_path)
    main(arguments)
    assert find_partials(tmp_path) == []


def test_locked_partial_is_kept_regardless_of_age(tmp_path):
    script = (
        "import pathlib, sys; from muap_fast.storage.files import write_text; write_text(pathlib.Path(sys.argv[1]), '')"
    )
    with atomic_write(tmp_path / "out.csv") as partial_path:
        partial_path.write_text("live")
        set_age(partial_path.parent, 10**7)
        write_text(tmp_path / "out.csv", "from this process")
        subprocess.run([sys.executable, "-c", script, tmp_path / "out.csv"], timeout=60, check=True)
    assert (tmp_path / "out.csv").read_text() == "live"


def test_concurrent_writers_keep_locked_partials(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: write_text(tmp_path / str(index), str(index)), range(400)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {str(i): str(i) for i in range(400)}


def test_partial_removed_before_lock_is_recreated(tmp_path, monkeypatch):
    def remove_then_lock(*arguments):
        monkeypatch.undo()
        partials.remove_stale_partials(tmp_path)
        assert find_partials(tmp_path) == []
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", remove_then_lock)
    write_text(tmp_path / "out.csv", "content")
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_file_system_without_flock_is_writable_and_keeps_partials(tmp_path, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    with atomic_write(tmp_path / "a") as partial_path:
        partial_path.write_text("a")
        write_text(tmp_path / "b", "b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_user_files_with_similar_names_are_kept(tmp_path):
    kept_files = [
        "download.partial/a",
        ".notes.partial/notes",
        ".out.csv.original.partial/notes.txt",
        ".file.abcd1234.muap.partial",
        "linked/a",
    ]
    for name in [*kept_files, ".out.csv.ab_d1234.muap.partial/out.csv"]:
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("content")
    link = tmp_path / ".link.abcd1234.muap.partial"
    link.symlink_to(tmp_path / "linked")
    partials.remove_stale_partials(tmp_path)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {tmp_path / name for name in kept_files}
    assert link.is_symlink()


def test_predict_removes_its_partial_on_sigterm(tiny_run, tiny_data, tmp_path, monkeypatch):
    def raise_sigterm(*_):
        assert find_partials(tmp_path)
        assert signal.getsignal(signal.SIGTERM) != previous_handler  # or the signal would end pytest
        signal.raise_signal(signal.SIGTERM)

    previous_handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("muap_fast.inference.predictor.make_predictions", raise_sigterm)
    with pytest.raises(SystemExit) as exit_info:
        main(["predict", str(tiny_run.folder), "--data", str(tiny_data), "--output", str(tmp_path / "out.csv")])
    assert exit_info.value.code == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) == previous_handler
