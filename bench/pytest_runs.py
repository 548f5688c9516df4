"""Runs pytest as a measurement, and records each test's outcome when that test ends."""

import pytest

from bench import ROOT
from bench.job import Job, truncate_to_last_lines

MAX_FAILURE_LENGTH = 3000


class _RecordingPlugin:
    def __init__(self, job: Job) -> None:
        self._job = job

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid.removeprefix("bench/test_kernels.py::test_kernel")
        if report.failed:
            self._job.record_metrics(errors={name: truncate_to_last_lines(report.longreprtext, MAX_FAILURE_LENGTH)})
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._job.record_metrics(skipped={name: reason.removeprefix("Skipped: ")})
        elif report.when == "call":
            row = dict(report.user_properties).get("row", {"seconds": report.duration})
            self._job.record_metrics(passed={name: row})


def run_pytest(job: Job, arguments: tuple[str, ...]) -> None:
    options = ["--rootdir", str(ROOT), "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    exit_code = pytest.main([*options, *arguments], plugins=[_RecordingPlugin(job)])
    if exit_code != pytest.ExitCode.OK:
        raise RuntimeError(f"pytest ended with {pytest.ExitCode(exit_code).name}")
