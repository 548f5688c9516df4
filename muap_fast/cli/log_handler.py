"""Prints the package's log messages through rich while a command runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from muap_fast.runtime.console import default_handler, get_console, logger


def _build_rich_handler() -> logging.Handler:
    console = get_console()  # first, because it protects the caller's random state from rich's import
    from rich.console import ConsoleRenderable
    from rich.logging import RichHandler
    from rich.text import Text

    class MessageHandler(RichHandler):
        def render(self, *, record: logging.LogRecord, **_: object) -> ConsoleRenderable:
            """Omits rich's table layout, which pads lines and would wrap a path in the middle."""
            return Text(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else "")

    return MessageHandler(console=console)


@contextmanager
def log_through_rich() -> Iterator[None]:
    """Replaces the default handler in the block. A script that has removed that handler keeps its own."""
    if default_handler not in logger.handlers:
        yield
        return
    rich_handler = _build_rich_handler()
    logger.removeHandler(default_handler)
    logger.addHandler(rich_handler)
    try:
        yield
    finally:
        logger.removeHandler(rich_handler)
        logger.addHandler(default_handler)
