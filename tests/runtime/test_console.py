"""The package's logger, as Python callers and commands use it."""

import logging
import subprocess
import sys

import pytest

from muap_fast.cli.log_handler import log_through_rich
from muap_fast.runtime import console
from muap_fast.runtime.console import ONCE_PER_PROCESS, logger, show_progress

USER_TEXT = "[bold]100% :cat: %s {x} [/nothing] " + "long/path" * 40


def test_default_handler_prints_text_verbatim_to_stderr(capsys):
    logger.info(USER_TEXT)
    assert capsys.readouterr() == ("", USER_TEXT + "\n")


def test_rich_handler_prints_text_verbatim_and_is_removed_afterwards(capsys):
    handlers = set(logger.handlers)
    with log_through_rich():
        assert console.default_handler not in logger.handlers
        logger.warning(USER_TEXT)
    assert capsys.readouterr() == ("", USER_TEXT + "\n")
    assert set(logger.handlers) == handlers


@pytest.mark.parametrize("order", ["{configure}; import muap_fast", "import muap_fast; {configure}"])
@pytest.mark.parametrize(
    ("configure", "expected_stdout"),
    [
        ("logger.setLevel(logging.WARNING)", ""),
        ("logger.handlers = [logging.StreamHandler(sys.stdout)]", "message\n"),
    ],
)
def test_callers_silence_or_redirect_before_or_after_import(order, configure, expected_stdout):
    program = (
        f"import logging, sys; logger = logging.getLogger('muap_fast'); {order.format(configure=configure)}; "
        "from muap_fast.runtime import console; console.logger.info('message')"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == (expected_stdout, "")


def test_only_rank_zero_logs(monkeypatch, capsys):
    for rank in ("1", "0"):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}.items():
            monkeypatch.setenv(name, value)
        logger.info(f"rank {rank}")
    assert capsys.readouterr().err == "rank 0\n"


def test_only_marked_messages_are_deduplicated(monkeypatch, capsys):
    monkeypatch.setattr(console.duplicate_filter, "logged_messages", set())
    for _ in range(2):
        logger.info("once", extra=ONCE_PER_PROCESS)
        logger.info("always")
    assert capsys.readouterr().err.split() == ["once", "always", "always"]


@pytest.mark.parametrize(("level", "expected"), [(logging.INFO, "Training  3/10  loss 1\n"), (logging.WARNING, "")])
def test_progress_without_terminal_is_logged(monkeypatch, capsys, caplog, level, expected):
    monkeypatch.setattr(console, "PROGRESS_LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level(level, logger.name), show_progress("Training", 10, completed=2) as progress:
        progress.advance(detail="loss 1")
    assert capsys.readouterr().err == expected
