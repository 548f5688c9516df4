"""Assigns each row to a split, by its source and by its cells."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from muap_fast.config.data import DatasetOptions
from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.readers.file_names import find_splits_in_name
from muap_fast.data.readers.formats.batch import EMPTY_ROW_CAUSE
from muap_fast.data.readers.labels.normalization import has_only_null_cells
from muap_fast.data.readers.layouts.layout import Layout, SourceKey
from muap_fast.data.readers.profile import TableProfile
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.validation.report import Finding, ValidationReport
from muap_fast.data.validation.split_detection import SplitAssignment, detect_split_column, detect_split_directories
from muap_fast.data.validation.split_values import fill_training_split, map_split_values
from muap_fast.modalities.causes import Cause, CauseKind

type RowsBySource = Mapping[SourceKey, list[Row]]


def select_sources(layout: Layout, only_split: str | None) -> list[SourceKey]:
    """Returns the keys of the sources that must be read for `only_split`, or for all splits if it is None."""
    if only_split is None or len(layout.sources) == 1:
        return list(layout.sources)
    for key in (only_split, None, "train"):
        if key in layout.sources:
            return [key]
    return []


def _read_declared_splits(rows: list[Row], options: DatasetOptions) -> SplitAssignment | None:
    """Returns the assignment in `Row.split`, which is from the split column or from an imagefolder's directories."""
    values = [row.split for row in rows]
    if not any(values):
        return None
    column = options.split_column or "split"
    mapping = map_split_values(column, set(values), options)
    if options.split_column and get_reader_rules(options).detects_splits:
        mapping = fill_training_split(mapping)
    return SplitAssignment((column,), values, mapping)


def _detect_splits(
    key: SourceKey,
    rows_by_source: RowsBySource,
    layout: Layout,
    profiles: Mapping[str, TableProfile],
    options: DatasetOptions,
    report: ValidationReport,
) -> SplitAssignment | None:
    """Returns the assignment that the source `key` has in an unused column or in its image paths."""
    if key not in (None, "train") or layout.sources[key].has_class_directories:
        return None
    readable_rows = [row for row in rows_by_source[key] if not row.read_error]
    if not readable_rows:
        return None
    for other_key, other_rows in rows_by_source.items():
        if other_key != key and detect_split_column(other_rows, profiles, options)[0]:
            return None  # A held-out table mixes splits too, so the column describes an earlier partition.

    assignment, findings = detect_split_column(readable_rows, profiles, options)
    report.findings += findings
    has_all_splits = key is None or len(layout.sources) == 1
    is_named_as_held_out = find_splits_in_name(PurePath(readable_rows[0].file).name) & {"val", "test"}
    if assignment is None and has_all_splits and not is_named_as_held_out:
        assignment = detect_split_directories(readable_rows, options)
    if assignment is None:
        return None
    report.split_columns += assignment.columns
    report.notes.append(f"The splits are read from {assignment.description} (--split-column, --split-values).")

    # Extend the assignment to the unreadable rows.
    readable_values = iter(assignment.values)
    values = [None if row.read_error else next(readable_values) for row in rows_by_source[key]]
    return assignment._replace(values=values, mapping={None: None} | assignment.mapping)


def _restrict_to_source_split(
    source_split: str, rows: list[Row], assignment: SplitAssignment, layout: Layout, report: ValidationReport
) -> list[str | None]:
    """Returns the split of each of `rows`, which are from the source of `source_split`, and reports contradictions."""
    allowed_splits = {source_split}
    if source_split == "train":  # The training table may supply the splits that have no source.
        allowed_splits |= {"val", "test"}.difference(layout.sources)
    locations = [
        (row, value)
        for row, value in zip(rows, assignment.values, strict=True)
        if value is not None and assignment.mapping[value] not in allowed_splits
    ]
    if locations:
        hint = "Move these rows, or pass --split-column '' to ignore the column"
        message = f"The table is the {source_split} split, against {assignment.description}. {hint}"
        report.findings.append(Finding(message, locations))
    return [split if split in allowed_splits else source_split for split in assignment.list_row_splits()]


def _apply_assignment(rows: list[Row], assignment: SplitAssignment, report: ValidationReport) -> list[str | None]:
    """Returns the split of each of `rows`, which hold all splits. A row without one gets a `read_error`."""
    splits = assignment.list_row_splits()
    if not any(splits):
        row, first_value = next((row, value) for row, value in zip(rows, assignment.values, strict=True) if value)
        message = (
            f"{row.file}, line {row.line}: {CauseKind.UNKNOWN_SPLIT}: {truncate_middle(first_value)!r}. Write train, "
            "val or test in that column, pass --split-values VALUE=train,VALUE=test, or --split-column '' to ignore it"
        )
        report.raise_fatal_finding(Finding(message))
    for row, value, split in zip(rows, assignment.values, splits, strict=True):
        if split is None and not row.read_error:
            row.read_error = Cause(CauseKind.UNKNOWN_SPLIT, f"{truncate_middle(value or '')!r} (see --split-values)")
    return splits


def _drop_empty_rows(rows: list[Row], splits: Sequence[str | None]) -> Iterable[tuple[Row, str | None]]:
    """Pairs `rows` with their `splits`, without the empty rows, and renumbers the others.

    A table with an unlabeled test split keeps its empty rows, because predictions must have the file's row indices.
    """
    if EMPTY_ROW_CAUSE not in {row.read_error for row in rows}:
        return zip(rows, splits, strict=True)
    filled_rows = [
        (row, split) for row, split in zip(rows, splits, strict=True) if row.read_error is not EMPTY_ROW_CAUSE
    ]
    test_labels = {row.label for row, split in filled_rows if split == "test"}
    if test_labels and has_only_null_cells(test_labels):
        return zip(rows, splits, strict=True)
    for index, (row, _) in enumerate(filled_rows):
        row.index = index
    return filled_rows


def assign_splits(
    rows_by_source: RowsBySource,
    layout: Layout,
    profiles: Mapping[str, TableProfile],
    options: DatasetOptions,
    only_split: str | None,
    report: ValidationReport,
) -> dict[str, list[Row]]:
    """Returns the rows of each split. A split's source replaces that split's rows in a table of all splits."""
    can_detect = get_reader_rules(options).detects_splits and options.split_column is None and not layout.benchmark
    has_several_sources = len(layout.sources) > 1
    # A single table that marks no splits is the split that the caller requests.
    default_split = "train" if has_several_sources else only_split or "train"
    rows_by_split: dict[str, list[Row]] = defaultdict(list)
    for key, rows in rows_by_source.items():
        assignment = _read_declared_splits(rows, options)
        if can_detect and (assignment is None or set(assignment.mapping.values()) == {"train"}):
            assignment = _detect_splits(key, rows_by_source, layout, profiles, options, report) or assignment

        splits: Sequence[str | None]
        if assignment is None:
            splits = [key or default_split] * len(rows)
        elif key is not None and has_several_sources:
            splits = _restrict_to_source_split(key, rows, assignment, layout, report)
        else:
            splits = _apply_assignment(rows, assignment, report)

        for row, split in _drop_empty_rows(rows, splits):
            if split is None:
                assert row.read_error is not None
                report.add_bad_row(row, row.read_error)
            elif key is not None or split not in layout.sources:
                rows_by_split[split].append(row)
    return dict(rows_by_split)
