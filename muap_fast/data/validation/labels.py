"""Resolves the label cells of all splits to classes, and applies the label rules.

A `classes` parameter holds the classes of an adapter. If it is None, the training split defines the classes.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from muap_fast.config.data import DEFAULT_LABEL_SEPARATOR, DatasetOptions, get_column_names
from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.readers.labels.normalization import (
    count_names,
    get_spelling_key,
    is_null_label,
    list_names,
    merge_boolean_labels,
    unify_spellings,
)
from muap_fast.data.readers.labels.parsing import (
    MISSING_NUMBER,
    Cell,
    LabelListError,
    LabelNames,
    ParsedLabels,
    parse_cell,
    parse_labels,
    sort_classes,
)
from muap_fast.data.readers.layouts.layout import Layout
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.validation import label_rules
from muap_fast.data.validation.joined_labels import detect_class_separator, detect_label_separator, find_joined_labels
from muap_fast.data.validation.repeated_samples import find_repeated_samples, merge_repeated_samples
from muap_fast.data.validation.report import Finding, ValidationReport
from muap_fast.modalities.causes import Cause, CauseKind

type RowsBySplit = dict[str, list[Row]]  # The training split is first, if it is read.


class ResolvedLabels(NamedTuple):
    names_by_cell: dict[Cell, LabelNames]
    classes: tuple[str, ...]  # in logit order
    multilabel: bool

    def find_unseen_labels(self, cells: Iterable[Cell]) -> set[str]:
        """Returns the labels in `cells` that can be scored as errors, since they are no class.

        A null marker and a class's other spelling aren't included. Nothing is if no label is a class, which means that
        the cells are of another task.
        """
        names = set(chain.from_iterable(self.names_by_cell.get(cell) or () for cell in cells))
        if names.isdisjoint(self.classes):
            return set()
        class_keys = set(map(get_spelling_key, self.classes))
        return {name for name in names if get_spelling_key(name) not in class_keys and not is_null_label(name)}

    def find_errors(self, unseen_labels: Iterable[str] = ()) -> dict[Cell | None, Cause | None]:
        """Returns, for each cell and for an empty one, why a row with that label is a bad row, or None."""
        class_set = frozenset([*self.classes, *unseen_labels])
        return {cell: self._find_error(cell, class_set) for cell in (*self.names_by_cell, None)}

    def _find_error(self, cell: Cell | None, class_set: frozenset[str]) -> Cause | None:
        names = None if cell is None else self.names_by_cell[cell]
        if names is None and cell:
            hint = " (see --keep-labels)" if MISSING_NUMBER.fullmatch(str(cell)) else ""
            return Cause(CauseKind.NO_LABEL, f"{cell!r} stands for none{hint}")
        if names is None or (not names and not self.multilabel):
            return Cause(CauseKind.NO_LABEL, "write [] for a sample that has none" if self.multilabel else "")
        if len(names) > 1 and not self.multilabel:
            return Cause(CauseKind.SEVERAL_LABELS, ", ".join(names))
        for name in names:
            if name not in class_set:
                return Cause(CauseKind.UNKNOWN_LABEL, repr(truncate_middle(name)))
        return None


def list_label_cells(rows: Iterable[Row]) -> list[Cell]:
    """Returns the distinct label cells of `rows`, in order of first occurrence."""
    return [cell for cell in dict.fromkeys([row.label for row in rows]) if cell is not None]


def _count_training_cells(rows_by_split: RowsBySplit, classes: tuple[str, ...] | None) -> dict[Cell, int]:
    """Returns the number of usable training rows with each label cell, or {} if there are `classes`."""
    if classes:
        return {}
    training_rows = next(iter(rows_by_split.values()))
    counts = Counter([row.label for row in training_rows if not row.error])
    return {cell: count for cell, count in counts.items() if cell is not None}


def _find_first_rows(rows_by_split: RowsBySplit, names_by_cell: Mapping[Cell, LabelNames]) -> dict[str, Row]:
    """Returns the first row with each label, and with each unsplit cell."""
    first_row_by_cell: dict[Cell, Row] = {}
    for row in chain.from_iterable(rows_by_split.values()):
        if row.label is not None:
            first_row_by_cell.setdefault(row.label, row)
    first_rows: dict[str, Row] = {}
    for cell, row in first_row_by_cell.items():
        for name in (*(names_by_cell.get(cell) or ()), str(parse_cell(cell))):
            first_rows.setdefault(name, row)
    return first_rows


def _report_violations(
    violations: Iterable[tuple[Sequence[str], str]],
    rows_by_split: RowsBySplit,
    names_by_cell: Mapping[Cell, LabelNames],
    report: ValidationReport,
) -> None:
    """Reports each label at its first row. A violation whose labels are all in `report` already is skipped."""
    first_rows: dict[str, Row] = {}
    for names, hint in violations:
        first_rows = first_rows or _find_first_rows(rows_by_split, names_by_cell)
        reported_values = {value for finding in report.findings for _, value in finding.locations}
        if not reported_values.issuperset(names):
            report.findings.append(Finding(hint, [(first_rows[name], name) for name in names]))


def _detect_separator(cells: Iterable[Cell], classes: tuple[str, ...] | None) -> str | None:
    """Returns the separator that conclusively joins labels in `cells`, which are the first split's."""
    names = dict.fromkeys(value for value in map(parse_cell, cells) if isinstance(value, str))
    separator = detect_class_separator(names, classes) if classes else detect_label_separator(names)
    has_default_separator = any(DEFAULT_LABEL_SEPARATOR in name for name in names)
    return None if has_default_separator and separator != DEFAULT_LABEL_SEPARATOR else separator


def _parse_cells(
    rows_by_split: RowsBySplit,
    options: DatasetOptions,
    cells_by_split: Sequence[Sequence[Cell]],
    classes: tuple[str, ...] | None,
    multilabel: bool | None,
    report: ValidationReport,
) -> ParsedLabels:
    """Calls `parse_labels`, and reports the cells whose syntax is invalid or ambiguous."""
    try:
        parsed = parse_labels(cells_by_split, options, multilabel, classes)
    except LabelListError as error:
        rows = chain.from_iterable(rows_by_split.values())
        row = next(row for row in rows if row.label and parse_cell(row.label) == error.items)
        report.raise_fatal_finding(Finding(str(error), [(row, str(row.label))]))
    violations = label_rules.check_cell_syntax(parsed.names_by_cell, options, multilabel)
    _report_violations(violations, rows_by_split, parsed.names_by_cell, report)
    return parsed


def _merge_samples(rows_by_split: RowsBySplit, names_by_cell: dict[Cell, LabelNames], report: ValidationReport) -> bool:
    """Merges the rows of each multi-label sample in `rows_by_split`. Returns whether there were any."""
    merged_count = 0
    for split, rows in rows_by_split.items():
        rows_by_split[split] = merge_repeated_samples(rows, names_by_cell)
        merged_count += len(rows) - len(rows_by_split[split])
    if merged_count:
        report.notes.append(f"{merged_count:,} rows that repeat a sample with another label are merged into it.")
    return merged_count > 0


def _check_training_labels(
    rows_by_split: RowsBySplit,
    parsed: ParsedLabels,
    cell_counts: Mapping[Cell, int],
    layout: Layout,
    options: DatasetOptions,
) -> label_rules.RuleViolations:
    """Applies the rules for the training split, which has `cell_counts` rows with each cell."""
    names_by_cell, multilabel, multi_hot_classes = parsed
    name_counts = count_names(cell_counts, names_by_cell)
    source = layout.sources.get("train") or layout.sources.get(None)
    if source and source.has_class_directories:
        held_out_rows = chain.from_iterable(rows for split, rows in rows_by_split.items() if split != "train")
        held_out_names = [str(cell) for cell in list_label_cells(held_out_rows)]
        yield from label_rules.check_directory_names(rows_by_split["train"], held_out_names, options)
    yield from label_rules.check_categorical(name_counts)
    if max(map(len, name_counts), default=0) > label_rules.MAX_NAME_LENGTH:
        return
    if not multi_hot_classes:
        separator = options.label_separator if multilabel else None
        yield from label_rules.check_repeated_numbers(cell_counts, names_by_cell, separator)
    yield from label_rules.check_stray_labels(name_counts, options)
    yield from label_rules.check_spellings(names_by_cell, name_counts)
    yield from label_rules.check_abbreviations(name_counts)
    if options.task != "multiclass":

        def is_single_name(cell: Cell) -> bool:
            return isinstance(cell, str) and cell[0] not in "[({" and len(names_by_cell[cell] or ()) < 2

        is_unsplit = multilabel and all(map(is_single_name, cell_counts))
        yield from find_joined_labels(name_counts, multilabel, is_unsplit)


def _resolve_indicator_labels(
    cells: Iterable[Cell],
    column_names: tuple[str, ...],
    classes: tuple[str, ...] | None,
    multilabel: bool | None,
    report: ValidationReport,
) -> ResolvedLabels:
    """After `resolve_indicator_columns`, each of `cells` is already a tuple of `column_names`."""
    for name in classes or ():
        if name not in column_names:
            message = f"The class {name!r} needs a --label-column too, or no sample would have it"
            report.findings.append(Finding(message))
    return ResolvedLabels({cell: tuple(cell) for cell in cells}, classes or column_names, multilabel is not False)


def resolve_labels(
    rows_by_split: RowsBySplit,
    layout: Layout,
    options: DatasetOptions,
    classes: tuple[str, ...] | None,
    multilabel: bool | None,
    report: ValidationReport,
) -> ResolvedLabels:
    """Resolves the labels of all rows, and merges the rows of each multi-label sample in `rows_by_split`.

    If `multilabel` is None, it is inferred from the cells.
    """
    cells_by_split = [list_label_cells(rows) for rows in rows_by_split.values()]
    column_names = get_column_names(options.label_column)
    if len(column_names) > 1:
        return _resolve_indicator_labels(chain(*cells_by_split), column_names, classes, multilabel, report)
    rules = get_reader_rules(options)
    should_check = rules.checks_labels and options.label_spelling != "keep"

    # Parse the cells.
    can_detect_separator = options.label_separator == DEFAULT_LABEL_SEPARATOR and multilabel is not False
    if should_check and can_detect_separator and (separator := _detect_separator(cells_by_split[0], classes)):
        if multilabel is None or separator != DEFAULT_LABEL_SEPARATOR:
            report.notes.append(f"The labels are split at {separator!r}; --task multiclass keeps them whole.")
        options = options.model_copy(update={"label_separator": separator})
        multilabel = True
    names_by_cell, multilabel, multi_hot_classes = _parse_cells(
        rows_by_split, options, cells_by_split, classes, multilabel, report
    )
    if should_check and options.label_spelling == "check":
        for cells in cells_by_split:
            names = list_names({cell: names_by_cell[cell] for cell in cells})
            _report_violations(label_rules.check_leading_zeros(names), rows_by_split, names_by_cell, report)

    # Give each class one name.
    cell_counts = _count_training_cells(rows_by_split, classes)
    names_by_cell = unify_spellings(names_by_cell, count_names(cell_counts, names_by_cell), options, classes)
    class_order = layout.class_order
    if should_check and not multilabel:
        name_counts = count_names(cell_counts, names_by_cell)
        names_by_cell, boolean_classes = merge_boolean_labels(names_by_cell, name_counts, classes)
        class_order = class_order or {name: index for index, name in enumerate(boolean_classes)}

    # Handle tables that have one row for each label of a sample.
    if rules.merges_repeated_samples and not layout.benchmark:
        if multilabel and not multi_hot_classes:
            if _merge_samples(rows_by_split, names_by_cell, report):
                cell_counts = _count_training_cells(rows_by_split, classes)
        elif not (multilabel or classes or options.task):
            report.findings += find_repeated_samples(next(iter(rows_by_split.values())), names_by_cell)
    if classes is not None:
        return ResolvedLabels(names_by_cell, classes, multilabel)

    # Derive the classes from the training split. Declared classes exist even if no sample has them.
    if should_check:
        parsed = ParsedLabels(names_by_cell, multilabel, multi_hot_classes)
        violations = _check_training_labels(rows_by_split, parsed, cell_counts, layout, options)
        _report_violations(violations, rows_by_split, names_by_cell, report)
    declared_classes = layout.class_order if layout.multilabel else multi_hot_classes
    class_names = [*count_names(cell_counts, names_by_cell), *declared_classes]
    return ResolvedLabels(names_by_cell, sort_classes(class_names, class_order), multilabel)
