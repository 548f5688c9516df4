"""A pool of persistent worker processes, one for each GPU. A worker's death fails only its current job."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from muap_fast.errors import MuapError
from muap_fast.storage.files import atomic_write

Job = Callable[[Any], Any]  # takes the worker's ResourceCache
POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class JobFailure:
    cause: str
    # Empty for invalid input. Otherwise the worker is replaced, because a CUDA error may have corrupted its context.
    traceback: str = ""


def _terminate_after_parent_exits() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _redirect_output(log_path: Path) -> None:
    """Appends this process's standard output and standard error to `log_path`."""
    # The file is first replaced by a copy, so that a link at this path never appends to another file.
    with atomic_write(log_path) as partial_path:
        partial_path.write_bytes(log_path.read_bytes() if log_path.is_file() else b"")
    with log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())


def _serve_jobs(connection: Connection) -> None:
    """Runs the jobs that arrive on `connection`, and sends back each result or `JobFailure`."""
    # Imported here because torch reads the worker's environment variables as it loads.
    from muap_fast.runtime.isolation import use_torch_defaults
    from muap_fast.training.resource_cache import ResourceCache

    resource_cache = ResourceCache()
    while True:
        job = connection.recv()
        try:
            with use_torch_defaults():
                result = job(resource_cache)
        except MuapError as error:
            result = JobFailure(str(error))
        except Exception as error:
            first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
            result = JobFailure(first_line, traceback.format_exc())
        connection.send(result)


def _run_worker(connection: Connection, environment: dict[str, str], log_path: Path | None) -> None:
    # The parent forwards Ctrl-C as SIGTERM. Training installs its own handler; any other job unwinds.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.update(environment)
    if log_path:
        _redirect_output(log_path)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        threading.Thread(target=_terminate_after_parent_exits, daemon=True).start()
        _serve_jobs(connection)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class _Worker:
    def __init__(self, environment: dict[str, str], log_path: Path | None) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA doesn't survive a fork.
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_run_worker, args=(child_connection, environment, log_path))
        self.process.start()
        child_connection.close()

    def send_job(self, job: Job) -> None:
        with suppress(ConnectionError):  # If the process is dead, `receive_result` reports how it died.
            self.connection.send(job)

    def receive_result(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            exit_code = self.process.exitcode or 0
            if exit_code < 0:
                cause = f"its worker was killed ({signal.strsignal(-exit_code)})"
            else:
                cause = f"its worker exited with status {exit_code}"
            return JobFailure(cause, "The process left no traceback.")

    def close(self) -> None:
        self.connection.close()
        self.process.join()


class WorkerPool:
    """Has one worker for each entry of `environments`, started when it gets its first job.

    With several workers, each one's output goes to a file in `log_directory`. `stop_signals` is the list that
    `collect_stop_signals` fills.
    """

    def __init__(self, environments: Sequence[dict[str, str]], log_directory: Path, stop_signals: list[int]) -> None:
        self._environments = environments
        self._log_directory = log_directory
        self._stop_signals = stop_signals
        self._workers: dict[int, _Worker] = {}  # by index into `environments`

    def _ensure_worker(self, worker_index: int) -> _Worker:
        if worker_index not in self._workers or not self._workers[worker_index].process.is_alive():
            log_path = self._log_directory / f"worker-{worker_index}.log" if len(self._environments) > 1 else None
            self._workers[worker_index] = _Worker(self._environments[worker_index], log_path)
        return self._workers[worker_index]

    def _poll_results(self, busy_indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Yields the index and result of each worker in `busy_indices` that finishes within the poll interval."""
        connections = {index: self._workers[index].connection for index in busy_indices}
        ready_connections = wait(list(connections.values()), POLL_INTERVAL_SECONDS)
        for worker_index, connection in connections.items():
            if connection in ready_connections:
                result = self._workers[worker_index].receive_result()
                if isinstance(result, JobFailure) and result.traceback:
                    self._workers.pop(worker_index).close()
                yield worker_index, result

    def run_jobs(self, jobs: Sequence[Job], on_start: Callable[[int], None]) -> Iterator[tuple[int, Any]]:
        """Yields each job's index with its result or `JobFailure`, in order of completion.

        After a stop signal no job starts, the running ones get SIGTERM, and their failures are not yielded.
        """
        pending_indices = deque(range(len(jobs)))
        job_index_by_worker: dict[int, int] = {}
        has_sent_sigterm = False
        while job_index_by_worker or (pending_indices and not self._stop_signals):
            for worker_index in range(len(self._environments)):
                if pending_indices and worker_index not in job_index_by_worker and not self._stop_signals:
                    job_index = pending_indices.popleft()
                    job_index_by_worker[worker_index] = job_index
                    on_start(job_index)
                    self._ensure_worker(worker_index).send_job(jobs[job_index])
            if self._stop_signals and not has_sent_sigterm:
                has_sent_sigterm = True
                for worker_index in job_index_by_worker:
                    self._workers[worker_index].process.terminate()
            for worker_index, result in self._poll_results(list(job_index_by_worker)):
                job_index = job_index_by_worker.pop(worker_index)
                if not (self._stop_signals and isinstance(result, JobFailure)):
                    yield job_index, result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # All connections are closed before any join, so that the workers shut down concurrently.
        for worker in self._workers.values():
            if error_type:
                worker.process.kill()
            worker.connection.close()
        for worker in self._workers.values():
            worker.close()
