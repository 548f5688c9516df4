"""Resolves indicator columns, which are one 0/1 label column for each class.

Whether an empty cell or -1 is valid depends on the other rows of the split.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.cells import INDICATOR_VALUES
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.validation.report import ValidationReport
from muap_fast.modalities.causes import Cause, CauseKind

BLANK = ""
UNCERTAIN = "-1"
MIN_BLANK_SHARE = 0.25  # If this share of the labeled rows has an empty cell, the table writes 0 that way.

type Indicators = tuple[str, ...]  # one row's cells in the indicator columns


def _has_definite_cell(indicators: Indicators) -> bool:
    return not set(indicators) <= {BLANK, UNCERTAIN}


def _choose_indicator_values(row_counts: Mapping[Indicators, int], options: DatasetOptions) -> dict[str, bool]:
    """Returns whether each valid cell is positive. `row_counts` has the number of rows with each tuple of cells."""
    values = dict(INDICATOR_VALUES)
    labeled_counts = {indicators: count for indicators, count in row_counts.items() if _has_definite_cell(indicators)}
    if not labeled_counts or not get_reader_rules(options).accepts_indefinite_indicators:
        return values
    blank_count = sum(count for indicators, count in labeled_counts.items() if BLANK in indicators)
    blank_share = blank_count / sum(labeled_counts.values())
    if options.blank_labels == "negative" or (options.blank_labels == "auto" and blank_share >= MIN_BLANK_SHARE):
        values[BLANK] = False
    # A row with -1 in every column is unlabeled, and is no evidence that -1 means uncertain.
    if any(UNCERTAIN in indicators and set(indicators) != {UNCERTAIN} for indicators in row_counts):
        values[UNCERTAIN] = options.uncertain_labels == "positive"
    return values


def _make_invalid_cell_cause(column_name: str, cell: str) -> Cause:
    actual = repr(cell) if cell else "nothing (--blank-labels negative reads that as 0)"
    return Cause(CauseKind.UNREADABLE_ROW, f"the label column {column_name!r} must hold 0 or 1, not {actual}")


def resolve_indicator_columns(
    rows: Sequence[Row], column_names: Sequence[str], options: DatasetOptions, report: ValidationReport
) -> None:
    """Replaces the label of each of one split's `rows` by the positive ones of `column_names`, or by None."""
    row_counts = Counter(row.label for row in rows if isinstance(row.label, tuple))
    values = _choose_indicator_values(row_counts, options)
    labels: dict[Indicators, tuple[str, ...]] = {}
    errors: dict[Indicators, Cause] = {}
    for indicators in row_counts:
        cells = list(zip(column_names, indicators, strict=True))
        invalid_cells = [(column_name, cell) for column_name, cell in cells if cell not in values]
        if not invalid_cells:
            labels[indicators] = tuple(sorted(column_name for column_name, cell in cells if values[cell]))
        elif _has_definite_cell(indicators):
            errors[indicators] = _make_invalid_cell_cause(*invalid_cells[0])
    for row in rows:
        if isinstance(row.label, tuple):
            row.read_error = row.read_error or errors.get(row.label)
            row.label = labels.get(row.label)
    if BLANK in values and any(BLANK in indicators for indicators in row_counts):
        report.notes.append("An empty cell in a label column is read as 0 (--blank-labels).")
    if UNCERTAIN in values:
        report.notes.append(f"-1 in a label column is read as {int(values[UNCERTAIN])} (--uncertain-labels).")
