"""Finds rows that are not samples: a repeated header, a totals row, and a row whose cells have shifted."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from muap_fast.config.data import DatasetOptions
from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.readers.columns import normalize_name
from muap_fast.data.readers.labels.parsing import Cell, split_comma_list
from muap_fast.data.readers.profile import TableProfile
from muap_fast.data.readers.rows import Row
from muap_fast.modalities.causes import Cause, CauseKind

TOTALS_CELL = re.compile(
    r"(?:(?:(?:grand|sub)[ -]?)?totals?|sum|summe|gesamt|totale|итого|合计|合計|总计)(?::(?: *\d.*)?)?", re.IGNORECASE
)
# Only the last FOOTER_ROW_COUNT readable rows in a table's last FOOTER_SEARCH_COUNT rows may hold totals.
FOOTER_ROW_COUNT = 2
FOOTER_SEARCH_COUNT = 16
MAX_SHIFTED_SHARE = 0.25  # A column with classes in more rows holds a second annotation, or predictions.

type LabelCounts = Mapping[Cell | None, int]  # the number of rows with each label cell
type RowErrors = Iterator[tuple[Row, Cause]]


def _list_non_label_cells(row: Row) -> list[str]:
    image_name = row.image.rpartition("/")[2] if isinstance(row.image, str) else None
    return [cell for cell in (row.id, row.text, image_name) if cell]


def _find_repeated_headers(rows: Sequence[Row], profile: TableProfile, label_counts: LabelCounts) -> RowErrors:
    """Finds the `rows` whose label and one other cell are different column names, ignoring case."""
    column_names = set(map(normalize_name, profile.header))

    def is_column_name(cell: str) -> bool:
        return normalize_name(cell.strip('\ufeff"')) in column_names

    header_labels = {label for label in label_counts if isinstance(label, str) and is_column_name(label)}
    if not header_labels:
        return
    for row in rows:
        if row.label in header_labels:
            label_name = normalize_name(str(row.label))
            if any(is_column_name(cell) and normalize_name(cell) != label_name for cell in _list_non_label_cells(row)):
                yield row, Cause(CauseKind.UNREADABLE_ROW, "the header again")


def _find_totals_rows(rows: Sequence[Row], label_counts: LabelCounts) -> RowErrors:
    """Finds last `rows` with a cell such as `Total`, and with either no proper id or a unique number as the label."""
    readable_rows = [row for row in rows[-FOOTER_SEARCH_COUNT:] if not row.read_error]
    has_numbered_ids = any(map(str.isdigit, rows[0].id or ""))
    for row in readable_rows[-FOOTER_ROW_COUNT:]:
        has_unique_number = label_counts[row.label] == 1 and re.fullmatch(r"[\d.,]+", str(row.label))
        for cell in filter(TOTALS_CELL.fullmatch, _list_non_label_cells(row)):
            if has_unique_number or (has_numbered_ids and row.id in (cell, None)):
                yield row, Cause(CauseKind.TOTALS_ROW, f"{cell!r} with the label {row.label!r} (see --keep-labels)")


def _make_shifted_label_cause(label: Cell, column_number: str, class_name: str) -> Cause:
    return Cause(
        CauseKind.SHIFTED_CELLS,
        f"the label is {truncate_middle(str(label))!r}, and column {column_number} holds the class {class_name!r}; "
        "quote a text that holds the delimiter (see --keep-labels)",
    )


def _find_shifted_rows(rows: Sequence[Row], profile: TableProfile, label_counts: LabelCounts) -> RowErrors:
    """Finds `rows` with a class in a later column that rarely holds one, and with a label that only such rows have."""
    classes = {label for label, count in label_counts.items() if isinstance(label, str) and count > 1}
    for column_number, values in profile.values_after_label.items():
        if classes.isdisjoint(values):
            continue
        class_by_line = {line: value for line, value in zip(profile.lines, values, strict=True) if value in classes}
        if len(class_by_line) > MAX_SHIFTED_SHARE * len(rows):
            continue
        suspects_by_label = defaultdict(list)
        for row in rows:
            if row.line in class_by_line:
                suspects_by_label[row.label].append(row)
        # If a row with a regular label has a class in this column too, that is no evidence of a shift.
        if any(label in classes and len(group) < label_counts[label] for label, group in suspects_by_label.items()):
            continue
        for label, suspects in suspects_by_label.items():
            for row in suspects:
                class_name = class_by_line[row.line]
                if label is not None and label_counts[class_name] > label_counts[label]:
                    yield row, _make_shifted_label_cause(label, column_number, class_name)


def _find_overlong_rows(rows: Sequence[Row], profile: TableProfile) -> RowErrors:
    """Finds `rows` whose last column would be empty, as in other rows, had an unquoted delimiter not added a cell."""
    if not profile.overlong_lines or not profile.has_empty_last_cell:
        return
    cause = Cause(
        CauseKind.SHIFTED_CELLS,
        f"more cells than the header's {len(profile.header)}; "
        "quote a text that holds the delimiter, or remove the trailing one",
    )
    for row in rows:
        if row.line in profile.overlong_lines:
            yield row, cause


def mark_non_sample_rows(rows: Sequence[Row], profiles: Mapping[str, TableProfile], options: DatasetOptions) -> None:
    """Sets the `read_error` of such `rows`, so that their labels do not become classes.

    `profiles` holds the profile of each table by its name. A label in --keep-labels exempts its rows.
    """
    label_counts = Counter(map(attrgetter("label"), rows))
    kept_labels = set(split_comma_list(options.keep_labels))
    for file, group in groupby(rows, attrgetter("file")):
        profile = profiles.get(file)
        if profile is None:
            continue
        table_rows = list(group)
        errors = [
            *_find_repeated_headers(table_rows, profile, label_counts),
            *_find_totals_rows(table_rows, label_counts),
            *_find_shifted_rows(table_rows, profile, label_counts),
            *_find_overlong_rows(table_rows, profile),
        ]
        for row, cause in errors:
            if row.label not in kept_labels:
                row.read_error = row.read_error or cause
