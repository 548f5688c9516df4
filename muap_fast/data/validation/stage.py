"""Runs all validation steps on the rows of a layout."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from muap_fast.config.data import SPLIT_NAMES, DatasetOptions, get_column_names
from muap_fast.data.bad_rows import make_bad_rows_error, truncate_middle
from muap_fast.data.readers.labels.normalization import UNLABELED_NAME, has_only_null_labels
from muap_fast.data.readers.labels.parsing import Cell, split_comma_list
from muap_fast.data.readers.layouts.layout import Layout, SourceKey
from muap_fast.data.readers.profile import TableProfile
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.validation.files import find_missing_shards, find_unread_tables
from muap_fast.data.validation.label_columns import resolve_indicator_columns
from muap_fast.data.validation.labels import ResolvedLabels, RowsBySplit, list_label_cells, resolve_labels
from muap_fast.data.validation.non_sample_rows import mark_non_sample_rows
from muap_fast.data.validation.report import Finding, ValidationReport
from muap_fast.data.validation.splits import assign_splits
from muap_fast.modalities.causes import Cause, CauseKind


class ValidatedSplit(NamedTuple):
    rows: list[Row]  # excluding the bad rows
    source_row_count: int  # including them
    is_labeled: bool


class ValidatedData(NamedTuple):
    splits: dict[str, ValidatedSplit]
    labels: ResolvedLabels
    report: ValidationReport


def _drop_unlabeled_directories(rows: list[Row], kept_names: Collection[str], report: ValidationReport) -> list[Row]:
    """Drops the `rows` in a directory such as no_label/, to which annotation tools export unlabeled images."""
    directory_names = map(str, list_label_cells(rows))
    unlabeled_names = set(filter(UNLABELED_NAME.fullmatch, directory_names)).difference(kept_names)
    labeled_rows = [row for row in rows if row.label not in unlabeled_names]
    dropped_count = len(rows) - len(labeled_rows)
    if not dropped_count or not labeled_rows:
        return rows
    listing = ", ".join(sorted(unlabeled_names))
    report.notes.append(f"{dropped_count:,} images in {listing} have no label and are left out (--keep-labels).")
    return labeled_rows


def _raise_missing_split(
    split: str, path: Path | None, present_splits: Collection[str | None], report: ValidationReport
) -> NoReturn:
    if report.bad_rows and not report.findings:
        raise make_bad_rows_error(report.bad_rows)
    message = f"{path or 'the data'} has no {split} split"
    if listing := ", ".join(filter(None, present_splits)):
        message += f"; it has {listing}"
    report.raise_fatal_finding(Finding(" ".join([f"{message}.", *report.notes])))


def _require_groups_and_labels(rows_by_split: RowsBySplit, options: DatasetOptions, report: ValidationReport) -> None:
    """Reports a first split without values in --group-column, and a split other than test without labels."""
    first_rows = next(iter(rows_by_split.values()))
    if options.group_column and not any(row.group for row in first_rows):
        message = f"{first_rows[0].file} has nothing in a column {options.group_column!r} (--group-column)"
        report.findings.append(Finding(message))
    for split, rows in rows_by_split.items():
        if split == "test" or any(row.label is not None for row in rows) or all(row.read_error for row in rows):
            continue
        hint = "Check --label-column" if options.label_column else "Name the column with --label-column"
        message = (
            f"{rows[0].file} has no labels in a column {options.label_column or 'label'!r}. {hint}. "
            "If the labels are in another file, join them into this table first"
        )
        report.raise_fatal_finding(Finding(message))


def _drop_bad_rows(
    rows: list[Row], label_errors: Mapping[Cell | None, Cause | None], report: ValidationReport
) -> list[Row]:
    """Moves to `report` the `rows` that have an error, a label in `label_errors`, or the id of an earlier row."""
    valid_rows = []
    first_row_by_id: dict[str, Row] = {}
    for row in rows:
        cause = row.error or label_errors.get(row.label)
        if cause is None and row.id is not None:
            first_row = first_row_by_id.setdefault(row.id, row)
            if first_row is not row:
                cause = Cause(CauseKind.REPEATED_ID, f"{truncate_middle(row.id)!r} is also on line {first_row.line}")
        if cause is None:
            valid_rows.append(row)
        else:
            report.add_bad_row(row, cause)
    return valid_rows


def _build_splits(
    rows_by_split: RowsBySplit, labels: ResolvedLabels, scored_split: str | None, report: ValidationReport
) -> dict[str, ValidatedSplit]:
    """Only `scored_split` keeps the rows whose labels training never saw."""
    splits = {}
    for split, rows in rows_by_split.items():
        is_labeled = True
        if split == "test":
            test_labels = [labels.names_by_cell.get(cell) for cell in list_label_cells(rows)]
            is_labeled = not has_only_null_labels(test_labels, frozenset(labels.classes))
        label_errors = {}
        # The classes are not final while there are findings, so only the other errors are reported with those.
        if is_labeled and not report.findings:
            unseen_labels = labels.find_unseen_labels(list_label_cells(rows)) if split == scored_split else ()
            label_errors = labels.find_errors(unseen_labels)
        valid_rows = _drop_bad_rows(rows, label_errors, report)
        source_row_count = max(row.index for row in rows) + 1
        splits[split] = ValidatedSplit(valid_rows, source_row_count, is_labeled)
    return splits


def validate_dataset(
    path: Path | None,
    layout: Layout,
    rows_by_source: dict[SourceKey, list[Row]],
    profiles: Mapping[str, TableProfile],
    options: DatasetOptions,
    *,
    classes: tuple[str, ...] | None,
    multilabel: bool | None,
    only_split: str | None,
    kept_classes: tuple[str, ...] = (),
) -> ValidatedData:
    """Assigns the rows that were read from `layout` to splits, and resolves their labels.

    Raises one DataError with all findings. `path` is the first input, or None if that is in memory. `profiles` holds
    the profile of each table by its name. The keyword arguments are those of `read_dataset`.
    """
    report = ValidationReport()
    if get_reader_rules(options).filters_non_samples:
        kept_names = [*(classes or ()), *split_comma_list(options.keep_labels)]
        for key, rows in rows_by_source.items():
            mark_non_sample_rows(rows, profiles, options)
            if layout.sources[key].has_class_directories and options.label_spelling != "keep":
                rows_by_source[key] = _drop_unlabeled_directories(rows, kept_names, report)

    assigned_rows = assign_splits(rows_by_source, layout, profiles, options, only_split, report)
    if options.check_files:
        for key in rows_by_source:
            report.findings += find_missing_shards(layout.sources[key])
        if options.data and path and path.is_dir():
            report.findings += find_unread_tables(path, layout, {*layout.sources, *assigned_rows}, only_split)
    required_split = only_split or "train"
    if required_split not in assigned_rows:
        present_splits = layout.sources if len(layout.sources) > 1 else assigned_rows
        _raise_missing_split(required_split, path, present_splits, report)
    selected_splits = [only_split] if only_split else SPLIT_NAMES
    rows_by_split = {split: assigned_rows[split] for split in selected_splits if split in assigned_rows}

    label_columns = get_column_names(options.label_column)
    if len(label_columns) > 1:
        for rows in rows_by_split.values():
            resolve_indicator_columns(rows, label_columns, options, report)
    _require_groups_and_labels(rows_by_split, options, report)
    if multilabel is None:
        multilabel = (options.task == "multilabel") if options.task else layout.multilabel
    labels = resolve_labels(rows_by_split, layout, options, classes, multilabel, report)
    labels = labels._replace(classes=tuple(dict.fromkeys([*kept_classes, *labels.classes])))

    scored_split = (only_split or "test") if options.score_unseen_labels else None
    splits = _build_splits(rows_by_split, labels, scored_split, report)
    if report.findings and options.on_bad_rows != "stop":
        report.bad_rows.clear()  # They would not stop the run, so the error omits them.
    report.raise_findings()
    return ValidatedData(splits, labels, report)
