"""Starts training in subprocesses, with or without a distributed launcher. All ranks communicate over loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from tests.conftest import ROOT
from tests.support import tiny

TIMEOUT_SECONDS = 240

# A training script that sends itself `signal_number` during step 6. In a distributed job only rank 1 does.
SELF_SIGNALING_SCRIPT = """
import os, sys
from muap_fast.cli.main import main
from muap_fast.training.step.train_step import TrainStep

original_step = TrainStep.step

def step_with_signal(train_step, batch, *args):
    if batch.step_index == 5 and os.environ.get("RANK", "1") == "1":
        os.kill(os.getpid(), {signal_number})
    return original_step(train_step, batch, *args)

TrainStep.step = step_with_signal
main(["train", *sys.argv[1:]])
"""


def find_free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return str(server.getsockname()[1])


def make_rendezvous_flags():
    return ["--master_addr", "127.0.0.1", "--master_port", find_free_port()]


def build_two_rank_launcher():
    return ["deepspeed.launcher.runner", "--num_gpus", "2", *make_rendezvous_flags()]


@contextmanager
def launch_training(launcher, settings, *extra_flags, cache=None, variables=None, script=ROOT / "train.py"):
    """Yields the process that runs `script`, and kills its process group on exit.

    `launcher` is a module name followed by its arguments, or empty to run `script` directly. `cache` is the cache
    directory, and `variables` are additional environment variables.
    """
    launcher_arguments = ["-m", *launcher] if launcher else []
    command = [sys.executable, *launcher_arguments, str(script), *tiny.to_flags(settings), *extra_flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if cache:
        environment["MUAP_CACHE"] = str(cache)
    environment |= variables or {}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_success(process):
    """Asserts that `process` exits with status 0, and returns its output."""
    output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 0, output
    return output


def wait_for_steps(process, run_directory, step_count):
    """Waits until `process` has logged `step_count` steps in `run_directory`."""
    log_path = run_directory / "log.jsonl"
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (log_path.exists() and log_path.read_bytes().count(b"\n") >= step_count):
        assert process.poll() is None, f"the process exited before step {step_count}"
        assert time.monotonic() < deadline, f"timed out before step {step_count}"
        time.sleep(0.001)
