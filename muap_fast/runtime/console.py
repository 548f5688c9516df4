"""The package's logger and progress bars. Both write to standard error, from rank 0 only. Imports nothing heavy.

Python callers configure `logging.getLogger("muap_fast")`: its level silences messages and progress bars, and replacing
its handlers redirects the messages.
"""

import logging
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

from muap_fast.runtime.launch import get_launch_environment

if TYPE_CHECKING:
    import rich.console
    import rich.progress

PROGRESS_LOG_INTERVAL_SECONDS = 10  # between the lines that replace a progress bar without a terminal
ONCE_PER_PROCESS = {"once_per_process": True}  # as a logging call's `extra`, drops repetitions of the message


class _StderrHandler(logging.StreamHandler):
    """Looks up `sys.stderr` for each record, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)

    def flush(self) -> None:
        self.stream = sys.stderr  # The previous stream may be closed.
        super().flush()


class DuplicateFilter(logging.Filter):
    """Passes only the first record of each message that is logged with `extra=ONCE_PER_PROCESS`."""

    def __init__(self) -> None:
        super().__init__()
        self.logged_messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not getattr(record, "once_per_process", False):
            return True
        is_first = record.getMessage() not in self.logged_messages
        self.logged_messages.add(record.getMessage())
        return is_first


def _is_main_rank() -> bool:
    return get_launch_environment().rank == 0


default_handler = _StderrHandler()
duplicate_filter = DuplicateFilter()

logger = logging.getLogger("muap_fast")
logger.addFilter(lambda _record: _is_main_rank())
logger.addFilter(duplicate_filter)
# A level or handlers that the caller set before importing the package are kept.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
if not logger.handlers:
    logger.addHandler(default_handler)
    logger.propagate = False  # A root handler would print each message a second time.


@cache
def get_console() -> "rich.console.Console":
    """Returns the console for standard error. It interprets no markup or emoji, since messages quote user text."""
    # Importing rich draws from Python's generator, which would change the numbers of a caller who has seeded it.
    random_state = random.getstate()
    from rich.console import Console

    random.setstate(random_state)
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Progress:
    """Advances a progress bar. Without a terminal, it logs a line at intervals instead."""

    def __init__(self, bar: "rich.progress.Progress") -> None:
        self._bar = bar
        self._last_log_time = time.monotonic()

    def advance(self, count: int = 1, detail: str | None = None) -> None:
        """Adds `count` completed units. `detail` replaces the text beside the bar."""
        (task,) = self._bar.tasks
        self._bar.update(task.id, advance=count, detail=detail or task.fields["detail"])
        if self._bar.disable and time.monotonic() - self._last_log_time >= PROGRESS_LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            logger.info(_format_task(task))


def _format_task(task: "rich.progress.Task") -> str:
    completed = f"{task.completed:.0f}/{task.total:.0f}" if task.total else f"{task.completed:.0f}"
    columns = [task.description, completed]
    if task.fields["detail"]:
        columns.append(task.fields["detail"])
    if task.time_remaining is not None:
        columns.append(f"{timedelta(seconds=task.time_remaining)} left")
    return "  ".join(columns)


@contextmanager
def show_progress(title: str, total: int | None, completed: int = 0, *, is_hidden: bool = False) -> Iterator[Progress]:
    """Shows a progress bar until the block ends. `total` is None if it is unknown. A hidden bar logs instead."""
    console = get_console()
    import rich.progress

    is_visible = not is_hidden and console.is_terminal and _is_main_rank() and logger.isEnabledFor(logging.INFO)
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.fields[detail]}", markup=False),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not is_visible,
    ) as bar:
        bar.add_task(title, total=total, completed=completed, detail="")
        yield Progress(bar)
