import subprocess
from pathlib import Path

import pytest
import torch

from bench.job import truncate_to_last_lines
from bench.provenance import get_commit, strip_directories

TEXT_WITHOUT_PATHS = "see https://pytorch.org/docs/main/ for 3 TFLOP/s of compare/memes/head, a / b"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'File "{torch.nn.__file__}", line 3', 'File "torch/nn/__init__.py", line 3'),
        ("in /home/a person/checkout/bench/job.py", "in bench/job.py"),
        ("failed:\n/usr/bin/gcc --include=/home/me/include '/tmp/x-1/a.c'", "failed:\ngcc --include=include 'a.c'"),
        ("PATH=/home/me/bin:/opt/me/tools", "PATH=bin:tools"),
        ("gcc -I/home/me/include -L/home/me/lib", "gcc -Iinclude -Llib"),
        (TEXT_WITHOUT_PATHS, TEXT_WITHOUT_PATHS),
    ],
)
def test_directories_are_stripped_from_keys_and_values(text, expected):
    actual = strip_directories({text: [text, 1.5, None]}, Path("/home/a person/checkout"))
    assert actual == {expected: [expected, 1.5, None]}


def test_truncation_keeps_only_complete_lines():
    assert truncate_to_last_lines("in /home/me/a.py\nlast\n", 14) == "last\n"
    assert truncate_to_last_lines("short\ntext", 14) == "short\ntext"


def test_commit_is_marked_when_measured_code_has_changes(tmp_path):
    def run_git(*arguments):
        config = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *config, *arguments], cwd=tmp_path, text=True).strip()

    assert get_commit(tmp_path) is None
    run_git("init")
    run_git("commit", "--allow-empty", "-m", "first")
    commit = run_git("rev-parse", "--short", "HEAD")
    (tmp_path / "bench" / "results").mkdir(parents=True)
    (tmp_path / "bench" / "results" / "gpu.json").touch()
    assert get_commit(tmp_path) == commit
    assert get_commit(tmp_path / "bench") is None
    (tmp_path / "bench" / "new.py").touch()
    assert get_commit(tmp_path) == f"{commit} with changes"
