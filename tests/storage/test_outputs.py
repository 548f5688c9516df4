"""No command's output replaces a file that it didn't write, or that was edited since."""

import json
import os
import shutil
from pathlib import Path

import pytest

import muap_fast
from muap_fast.cli.main import build_parser
from muap_fast.errors import OutputError
from muap_fast.report import page
from muap_fast.storage.files import atomic_write
from muap_fast.storage.outputs import is_replaceable, resolve_output_file, write_output
from muap_fast.training import preparation
from muap_fast.training.demo import write_demo
from tests.support import tiny
from tests.support.permissions import read_files


def run_command(*argv):
    arguments = build_parser().parse_args(list(map(str, argv)))
    arguments.command(arguments)


def append_newline(path):
    """Modifies `path`, and returns its new content."""
    content = path.read_bytes() + b"\n"
    path.write_bytes(content)
    return content


@pytest.fixture
def data(tiny_data, tmp_path):
    return shutil.copytree(tiny_data, tmp_path / "data")


@pytest.fixture(params=["predict", "evaluate"])
def command(request, tiny_run, data):
    """A function that runs the command with its argument as --output."""
    argv = ["--data", data / "test.csv"] if request.param == "predict" else ["--data", data, "--resamples", 0]
    return lambda output: run_command(request.param, tiny_run.folder, *argv, "--output", output)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_output_never_replaces_data_file(command, data, tmp_path, link):
    (data / "notes.json").write_text("{}")
    before = read_files(data)
    for index, name in enumerate(["train.csv", "test.csv", "test0.png", "notes.json"]):
        output = tmp_path / f"{index}.json" if link else data / name
        if link:
            link(data / name, output)
        with pytest.raises(OutputError, match=r"would overwrite|is the input"):
            command(output)
    assert read_files(data) == before


def test_output_is_replaceable_until_edited(command, tmp_path):
    output = tmp_path / "original" / "out.json"
    output.parent.mkdir()
    output.touch()  # as tempfile leaves it
    command(output)
    output = shutil.move(output.parent, tmp_path / "moved") / "out.json"
    link = tmp_path / "link.json"
    link.symlink_to(output)
    command(link)
    assert link.is_symlink()
    edited = append_newline(output)
    with pytest.raises(OutputError, match="has been changed"):
        command(output)
    assert output.read_bytes() == edited


def test_only_regular_file_of_same_command_is_replaceable(tmp_path):
    with write_output(tmp_path / "scores.csv", "report") as partial_path:
        partial_path.write_text("scores")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for name in ("scores.csv", "pipe", "loop"):
        with pytest.raises(OutputError, match="would overwrite"):
            resolve_output_file(tmp_path / name, "new.csv", "predict")


def test_file_created_during_write_is_kept(tmp_path):
    with (
        pytest.raises(OutputError, match="would overwrite"),
        write_output(tmp_path / "out.csv", "predict") as partial_path,
    ):
        partial_path.write_text("output")
        (tmp_path / "out.csv").write_text("from the user")
    assert (tmp_path / "out.csv").read_text() == "from the user"


def test_output_stays_replaceable_after_kill_before_rename(tmp_path):
    for content in ("old", "new"):
        with write_output(tmp_path / "out.csv", "predict") as partial_path:
            partial_path.write_text(content)
    (tmp_path / "out.csv").write_text("old")
    assert is_replaceable(tmp_path / "out.csv", "predict")


def test_report_keeps_edited_file_and_symlink(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "render_charts", lambda *_: [])
    run = shutil.copytree(tiny_run.folder, tmp_path / "run")
    output_directory = tmp_path / "out"
    run_command("report", run, "--output", output_directory)
    edited = append_newline(output_directory / "scores.md")
    before = read_files(output_directory)
    with pytest.raises(OutputError, match=r"scores\.md, which has been changed"):
        run_command("report", run, "--output", output_directory)
    assert read_files(output_directory) == before
    (run / "metrics.json").unlink()
    (output_directory / "empty").touch()
    run_command("report", run, "--output", output_directory)
    assert {path.name for path in output_directory.glob("[!.]*")} == {"scores.md", "report.html", "empty"}
    assert (output_directory / "scores.md").read_bytes() == edited
    (output_directory / "report.html").unlink()
    (output_directory / "report.html").symlink_to(run / "settings.json")
    with pytest.raises(OutputError, match="isn't a regular file"):
        run_command("report", run, "--output", output_directory)


def test_resume_keeps_edited_readme_and_tables(tiny_settings, data):
    (data / "test.csv").write_text("image,text\ntest0.png,one\nmissing.png,two\n")
    settings = tiny_settings | {"data": data, "on_bad_rows": "skip", "resume": True}
    directory = settings["output"]
    names = ("README.md", "predictions.csv", "bad_rows.csv")
    for steps in (1, 2):
        muap_fast.train(**settings, max_steps=steps)
    assert "after step 2 " in (directory / "README.md").read_text() and not list(directory.glob("*.2.*"))
    edited = [append_newline(directory / name) for name in names]
    for steps in (2, 3):
        muap_fast.train(**settings, max_steps=steps)
    assert [(directory / name).read_bytes() for name in names] == edited
    assert {path.name for path in directory.glob("*.?.*")} == {"README.2.md", "predictions.2.csv", "bad_rows.2.csv"}
    assert "after step 3 " in (directory / "README.2.md").read_text()


@pytest.mark.parametrize("name", ["adapter.json", "adapter.safetensors", "metrics.json"])
def test_resume_refuses_to_replace_edited_output(tiny_run, tmp_path, name):
    directory = shutil.copytree(tiny_run.folder, tmp_path / "run")
    append_newline(directory / name)
    before = read_files(directory)
    with pytest.raises(OutputError, match=f"{name}, which has been changed"):
        muap_fast.train(output=directory, resume=True)
    assert read_files(directory) == before


def test_new_run_refuses_dangling_symlink(tiny_settings, tmp_path):
    tiny_settings["output"].mkdir()
    (tiny_settings["output"] / "README.md").symlink_to(tmp_path / "not mounted")
    with pytest.raises(OutputError, match=r"would overwrite .*README\.md"):
        muap_fast.train(**tiny_settings)


def test_concurrent_runs_in_one_directory_do_not_mix_settings(tiny_settings, monkeypatch):
    load_inputs = preparation.load_inputs

    def train_then_load_inputs(*arguments):
        monkeypatch.undo()
        muap_fast.train(**tiny_settings | {"lr": 0.5}, resume=True, max_steps=1)
        return load_inputs(*arguments)

    monkeypatch.setattr(preparation, "load_inputs", train_then_load_inputs)
    with pytest.raises(OutputError, match="another process wrote"):
        muap_fast.train(**tiny_settings, resume=True)
    directory = Path(tiny_settings["output"])
    assert json.loads((directory / "settings.json").read_text())["lr"] == 0.5 and len(tiny.read_log(directory)) == 1


def test_directory_write_is_atomic_and_removes_stale_partial(tmp_path):
    directory = tmp_path / "demo"
    with pytest.raises(ZeroDivisionError), atomic_write(directory) as partial_path:
        (partial_path / "data").mkdir(parents=True)
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())
    (tmp_path / ".demo.killed00.muap.partial" / "demo").mkdir(parents=True)
    data, backbone = write_demo(directory)
    assert (data / "test.csv").is_file() and (backbone / "config.json").is_file()
    assert not list(tmp_path.glob(".*.partial"))
