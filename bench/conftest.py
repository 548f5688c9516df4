"""pytest hooks for the kernel benchmarks."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

from bench.isolation import ISOLATED_VARIABLE, get_cache_environment


def pytest_configure(config: pytest.Config) -> None:
    torch.set_float32_matmul_precision("highest")  # Some containers enable TF32.
    if ISOLATED_VARIABLE not in os.environ:
        scratch_directory = tempfile.TemporaryDirectory(prefix="muap-", ignore_cleanup_errors=True)
        config.add_cleanup(scratch_directory.cleanup)
        os.environ.update(get_cache_environment(Path(scratch_directory.name)))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shapes", default="memes,dropout,small,untuned", help="comma-separated input shapes, or tiny")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Prints each benchmark's achieved rate, and its share of the device's peak rate."""
    for report in terminalreporter.stats.get("passed", ()):
        if row := dict(report.user_properties).get("row"):
            share = f"{row['achieved'] / row['ceiling']:.0%} of {row['ceiling']:.4g}"
            terminalreporter.line(f"{report.head_line:<90} {row['achieved']:>8.4g} {row['unit']}, {share}")
