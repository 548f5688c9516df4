"""Fake predictions on a fixed set of samples, for tests of a report's comparison with a baseline."""

from typing import NamedTuple

import numpy as np

from muap_fast.report.page import write_report
from tests.support.tiny import read_csv

SAMPLE_COUNT = 400
TARGETS = np.arange(SAMPLE_COUNT) % 3


class Difference(NamedTuple):
    """A row of `differences.csv`."""

    mean: float
    low: float
    high: float
    seeds: float


def make_logits(correct_count):
    """Returns logits [samples, 3] that predict TARGETS for the first `correct_count` samples and for no other."""
    predictions = np.where(np.arange(SAMPLE_COUNT) < correct_count, TARGETS, (TARGETS + 1) % 3)
    return 3 * np.eye(3)[predictions]


def report_differences(directory, baseline="probe"):
    """Writes the report on `directory` into its `report` subdirectory, and returns the differences from `baseline`."""
    write_report(directory, directory / "report", baseline)
    rows = read_csv(directory / "report" / "differences.csv")
    return [Difference(*(float(row[name]) for name in Difference._fields)) for row in rows]
