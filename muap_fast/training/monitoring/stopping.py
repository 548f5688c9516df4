"""Detects the external events that stop a run: a signal, the exit of the launcher, or the exit of another rank."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from muap_fast.runtime.launch import get_launch_environment

LAUNCHER_NAMES = {
    "deepspeed",
    "ds",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
    "torchrun",
    "torch.distributed.run",
}
POLL_SECONDS = 0.5
GRACE_SECONDS = 10  # The time that this rank has to exit by itself after another rank has exited.


@contextmanager
def collect_stop_signals() -> Iterator[list[int]]:
    """Yields a list to which SIGINT and SIGTERM are appended, so that the caller can stop at a checkpoint.

    A second SIGINT raises `KeyboardInterrupt` immediately. Outside the main thread, no handler is installed.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, record_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield received_signals


def _is_launcher(process: psutil.Process) -> bool:
    arguments = [argument for argument in process.cmdline() if not argument.startswith("-")]
    if len(arguments) < 2:
        return False
    return Path(arguments[0]).name.startswith("python") and Path(arguments[1]).name in LAUNCHER_NAMES


def _find_launchers() -> list[psutil.Process]:
    """Returns the consecutive ancestors that are launchers, starting with the parent.

    Other ancestors are not watched, because a shell may exit while its job continues.
    """
    launchers = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if not _is_launcher(ancestor):
                break
            launchers.append(ancestor)
    return launchers


def _has_exited(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def _watch_processes(
    launchers: list[psutil.Process], rank_processes: list[psutil.Process], is_finished: threading.Event
) -> None:
    while not is_finished.wait(POLL_SECONDS):
        # Killing `deepspeed` ends only the outer of its two processes, and no signal reaches the ranks.
        if any(map(_has_exited, launchers)):
            launchers = []
            os.kill(os.getpid(), signal.SIGTERM)
        # A rank that is blocked in NCCL never handles SIGTERM, and the launcher would wait 30 s for each in turn.
        if any(map(_has_exited, rank_processes)) and not is_finished.wait(GRACE_SECONDS):
            os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def watch_launcher() -> Iterator[None]:
    """Sends this process SIGTERM if its launcher exits, and SIGKILL `GRACE_SECONDS` after a sibling rank exits."""
    is_finished = threading.Event()
    if launchers := _find_launchers():
        rank_processes = []
        if get_launch_environment().world_size > 1:
            with suppress(psutil.Error):
                rank_processes = launchers[0].children()
        threading.Thread(
            target=_watch_processes, args=(launchers, rank_processes, is_finished), name="launcher watch", daemon=True
        ).start()
    try:
        yield
    finally:
        is_finished.set()
