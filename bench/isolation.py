"""Runs each measurement in a separate process with separate caches.

A failure, crash or hang then affects no other measurement, and the user's caches are not modified.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from bench import ROOT
from bench.job import Job, truncate_to_last_lines
from bench.parts import Measurement
from muap_fast.storage.files import read_json_object

CACHE_VARIABLES = ("MUAP_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TMPDIR")
ISOLATED_VARIABLE = "MUAP_BENCH_ISOLATED"  # set in a process whose caches are already redirected
POLL_INTERVAL_SECONDS = 2
MAX_LOG_LENGTH = 3000


def get_cache_environment(directory: Path) -> dict[str, str]:
    """Creates a subdirectory of `directory` for each cache, and returns the environment variables that select them."""
    environment = {ISOLATED_VARIABLE: "1"}
    for name in CACHE_VARIABLES:
        subdirectory = directory / name.lower()
        subdirectory.mkdir(exist_ok=True)
        environment[name] = str(subdirectory)
    return environment


@contextmanager
def use_empty_cache(job: Job) -> Iterator[Path]:
    """Sets `MUAP_CACHE` to a new temporary directory, and yields that directory."""
    with tempfile.TemporaryDirectory(dir=job.directory) as directory, mock.patch.dict(os.environ, MUAP_CACHE=directory):
        yield Path(directory)


def _build_worker_environment(directory: Path) -> dict[str, str]:
    search_paths = [str(ROOT), str(ROOT / "kernels")]
    if inherited_path := os.environ.get("PYTHONPATH"):
        search_paths.append(inherited_path)
    overrides = {"PYTHONPATH": os.pathsep.join(search_paths), "HF_HUB_OFFLINE": "1", "PYTHONFAULTHANDLER": "1"}
    overrides["USE_HUB_KERNELS"] = "0"  # On a GPU, transformers would fail to download them.
    # pytest-benchmark disables timing if these variables say that it runs in an xdist worker.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    return inherited | get_cache_environment(directory) | overrides


def run_isolated(
    job: Job, measurement: Measurement, timeout_seconds: float, save_entry: Callable[[dict[str, Any]], None]
) -> None:
    """Runs `measurement` in a worker process, and kills that after `timeout_seconds`.

    `save_entry` receives the status and the metrics so far at each poll, and once more at the end. The final status is
    `done`, `failed` (an exception was recorded), `crashed` (a nonzero exit code) or `cut` (the timeout expired).
    """
    job.metrics_path.unlink(missing_ok=True)
    log_path = job.directory / "log.txt"
    start_time = time.monotonic()

    def build_entry(status: str) -> dict[str, Any]:
        metrics = read_json_object(job.metrics_path) if job.metrics_path.exists() else {}
        if status == "done" and "errors" in metrics:
            status = "failed"
        entry = {"status": status, "seconds": round(time.monotonic() - start_time, 1), "figures": metrics}
        if status not in ("done", "running"):
            entry["log"] = truncate_to_last_lines(log_path.read_text(errors="replace"), MAX_LOG_LENGTH)
        return entry

    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "bench.worker"],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            cwd=ROOT,
            env=_build_worker_environment(job.directory),
            start_new_session=True,
        )
    try:
        assert process.stdin is not None
        with process.stdin as pipe:
            pickle.dump((job, measurement), pipe)
        while process.poll() is None:
            remaining_seconds = start_time + timeout_seconds - time.monotonic()
            if remaining_seconds <= 0:
                break
            save_entry(build_entry("running"))
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(remaining_seconds, POLL_INTERVAL_SECONDS))
        if process.poll() is None:
            status = "cut"
        elif process.returncode:
            status = "crashed"
        else:
            status = "done"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The group includes the commands and compilers that it started.
        process.wait()
    save_entry(build_entry(status))
