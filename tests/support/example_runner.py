"""Runs a page's Python blocks and shell commands in order.

Commands that need a launcher, a package index or the papers' data sets are only checked for valid arguments.
"""

import json
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import muap_fast
from muap_fast.cli.main import build_parser, main
from tests.conftest import ROOT
from tests.support import docs

LAUNCHERS = ("deepspeed", "srun", "mpirun", "nsys")
EXTERNAL_COMMANDS = ("pip", "pytest", ".")
# The first needs the papers' data, and the others are slow. tests/sweep/ runs compare-methods.
PARSE_ONLY_ARGUMENTS = {"muap-table-1", "compare-methods", "--profile"}
# Appended to a command to shorten it. A resumed run refuses another number of epochs.
SHORTENING_FLAGS = {"train": ["--epochs", "1"], "sweep": ["--epochs", "1", "--seeds", "0", "--no-estimate"]}
DOCUMENTED_URL = "http://127.0.0.1:8000"


def split_commands(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [argv for line in lines if (argv := shlex.split(line, comments=True))]


def shorten_command(arguments):
    if "--resume" in arguments:
        return arguments
    return [*arguments, *SHORTENING_FLAGS.get(arguments[0], [])]


def get_script_name(page, source):
    """Returns the file name that `page` gives to the block `source`: the next one after "Saved as"."""
    following_text = page.read_text(encoding="utf-8").partition(source)[2].partition("```python")[0]
    match = re.search(r"Saved as `([\w.]+)`", following_text)
    return match[1] if match else None


def run_python_block(page, source):
    if script_name := get_script_name(page, source):
        Path(script_name).write_text(source, encoding="utf-8")
    elif "from predict import" in source:
        subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, 'served')\n{source}"], check=True)
    else:
        exec(compile(source, str(page), "exec"), {"__name__": "example"})


class ExampleRunner(ExitStack):
    """A command that ends with `&` starts a server on a free port, which `curl` then calls. Exiting stops it."""

    def __init__(self, monkeypatch, shortens_commands=True):
        super().__init__()
        self.responses = []  # the parsed output of each `curl`
        self._monkeypatch = monkeypatch
        self._shorten_command = shorten_command if shortens_commands else list
        self._server_url = None

    def _start_server(self, program, *arguments):
        from tests.support.servers import serve_in_process  # This skips the test without the extra `serve`.

        python_arguments = {"muap": ["-m", "muap_fast"], "python": []}[program]
        _, self._server_url = self.enter_context(serve_in_process(*python_arguments, *arguments))

    def _run_curl(self, arguments):
        assert self._server_url and arguments[0].startswith(DOCUMENTED_URL)
        url = arguments[0].replace(DOCUMENTED_URL, self._server_url)
        command = ["curl", "--silent", "--show-error", "--fail", "--noproxy", "*", url, *arguments[1:]]
        self.responses.append(json.loads(subprocess.check_output(command)))

    def _run_python_command(self, arguments):
        if arguments[0] == "-m":  # tests/bench/ runs the benchmarks.
            assert find_spec(arguments[1])
        elif arguments[0] == "served/predict.py":
            subprocess.run([sys.executable, *arguments], check=True)
        else:
            self._monkeypatch.setattr(sys, "argv", [arguments[0], *self._shorten_command(arguments[1:])])
            runpy.run_path(arguments[0], run_name="__main__")

    def _run_command(self, argv):
        program, *arguments = argv
        if argv[-1] == "&":
            self._start_server(*argv[:-1])
        elif program == "curl":
            self._run_curl(arguments)
        elif program == "muap" and PARSE_ONLY_ARGUMENTS.intersection(arguments):
            build_parser().parse_args(arguments)
        elif program == "muap":
            main(self._shorten_command(arguments))
        elif program == "python":
            self._run_python_command(arguments)
        elif program in LAUNCHERS:
            train_index = next(index for index, argument in enumerate(argv) if argument in ("train", "train.py"))
            build_parser().parse_args(["train", *argv[train_index + 1 :]])
        elif program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
        else:
            assert program in EXTERNAL_COMMANDS

    def run_page(self, page):
        blocks = docs.read_code_blocks(page)
        sources = "".join(block.source for block in blocks)
        if "runs/mine" in sources and "--output runs/mine\n" not in sources.replace("--resume --output runs/mine", ""):
            muap_fast.train(data="my-data", output="runs/mine", epochs=1)
        for block in blocks:
            if block.language == "python":
                run_python_block(page, block.source)
            elif block.language == "yaml":
                Path("study.yaml").write_text(block.source, encoding="utf-8")
            elif block.language == "sh":
                for argv in split_commands(block.source):
                    self._run_command(argv)
