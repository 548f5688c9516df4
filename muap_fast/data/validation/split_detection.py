"""Detects splits that a table marks outside a column named `split`: in another column, or in its image paths."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from muap_fast.config.data import SPLIT_NAMES, DatasetOptions
from muap_fast.data.readers.cells import convert_to_string
from muap_fast.data.readers.file_names import find_splits_in_name, parse_split_name, split_words
from muap_fast.data.readers.labels.normalization import has_only_null_cells
from muap_fast.data.readers.labels.parsing import Cell
from muap_fast.data.readers.profile import TableProfile
from muap_fast.data.readers.rows import Row
from muap_fast.data.validation.report import Finding
from muap_fast.data.validation.split_values import (
    NEGATED_SPLIT,
    SplitMapping,
    fill_training_split,
    find_mentioned_split,
    get_flagged_split,
    map_split_values,
)

_IGNORE_HINT = "pass --split-column '' if it marks no splits"
_SPLIT_COLUMN_WORDS = {"split", "set", "subset", "partition"}
_TRAINING_SYNONYM = re.compile(r"learn(ing)?|fit|build|calibration|discovery|(fold|cv)?[ _-]?\d*", re.IGNORECASE)
_SPLIT_CODES = ({"0", "1"}, {"0", "1", "2"})

type ValueCounts = Mapping[str | None, int]  # the number of rows with each value of a column


class SplitAssignment(NamedTuple):
    """Values that assign rows to splits."""

    columns: tuple[str, ...]  # that hold `values`; empty if those are directories in image paths
    values: Sequence[str | None]  # one for each row
    mapping: SplitMapping

    @property
    def description(self) -> str:
        return f"the column {' and '.join(map(repr, self.columns))}" if self.columns else "the image paths"

    @property
    def distinct_splits(self) -> set[str]:
        return {split for split in self.mapping.values() if split is not None}

    @property
    def unknown_values(self) -> set[str]:
        """The non-empty values that denote no split."""
        return {value for value, split in self.mapping.items() if value is not None and split is None}

    def list_row_splits(self) -> list[str | None]:
        return [self.mapping[value] for value in self.values]


def _locate_values(rows: Sequence[Row], values: Sequence[str | None]) -> list[tuple[Row, str]]:
    """Returns each distinct one of `values` with the first of `rows` that has it."""
    first_rows: dict[str | None, Row] = {}
    for row, value in zip(rows, values, strict=True):
        first_rows.setdefault(value, row)
    return [(row, value or "") for value, row in first_rows.items()]


def _is_split_column_name(column: str) -> bool:
    """True for `set`, `split_id`, `train_test` and `is_test`, but not for `lego_set`, `test` or `is_valid`."""
    words = set(split_words(column)) - {"data", "id"}
    if words and words <= _SPLIT_COLUMN_WORDS:
        return True
    is_flag_name = len(words) > 1 and "valid" not in words and parse_split_name(column) is not None
    return is_flag_name or len(find_splits_in_name(column)) > 1


def _read_candidate_columns(
    rows: Sequence[Row], profiles: Mapping[str, TableProfile]
) -> Iterator[tuple[str, list[str | None]]]:
    """Yields each unused categorical column whose name or values mention a split, with its value in each of `rows`."""
    files = dict.fromkeys(row.file for row in rows)
    row_profiles = {file: profiles[file] for file in files if file in profiles}
    columns = dict.fromkeys(column for profile in row_profiles.values() for column in profile.categorical_values)
    for column in columns:
        cells_by_file = {file: profile.categorical_values.get(column, ()) for file, profile in row_profiles.items()}
        try:
            value_by_cell = {cell: convert_to_string(cell) for cells in cells_by_file.values() for cell in set(cells)}
        except TypeError:  # bytes, or another type that is not text
            continue
        values = value_by_cell.values()
        has_split_name = get_flagged_split(column, values) or _is_split_column_name(column)
        if has_split_name or any(find_mentioned_split(value) for value in values if value):
            cells_by_line = {
                file: dict(zip(row_profiles[file].lines, cells, strict=False)) for file, cells in cells_by_file.items()
            }
            yield column, [value_by_cell.get(cells_by_line[row.file].get(row.line)) for row in rows]


def _is_class_attribute(rows: Sequence[Row], assignment: SplitAssignment) -> bool:
    """Whether the `rows` that `assignment` would hold out are exactly one class, such as `valid` versus `invalid`."""
    held_out_labels: set[Cell | None] = set()
    other_labels: set[Cell | None] = set()
    for row, split in zip(rows, assignment.list_row_splits(), strict=True):
        if split in ("val", "test"):
            held_out_labels.add(row.label)
        else:
            other_labels.add(row.label)
    is_one_class = len(held_out_labels) == 1 and not has_only_null_cells(held_out_labels)
    return is_one_class and held_out_labels.isdisjoint(other_labels)


def _is_possible_split_column(column: str, value_counts: ValueCounts, assignment: SplitAssignment) -> bool:
    """Whether `column` may mark splits although it has unknown values, or denotes fewer than two splits."""
    unknown_values = assignment.unknown_values
    splits = assignment.distinct_splits
    if not unknown_values:
        has_unmarked_rows = None in assignment.mapping and assignment.mapping[None] is None
        return splits == {"train"} and has_unmarked_rows  # which may be the held-out rows
    # The second condition matches an `is_test` column of `ja` and `nein`.
    has_codes = unknown_values in _SPLIT_CODES or (bool(find_splits_in_name(column)) and len(unknown_values) <= 3)
    if _is_split_column_name(column) and (splits or has_codes):
        return True
    if splits and any(map(NEGATED_SPLIT.match, unknown_values)):
        return True
    has_split_word = not _SPLIT_COLUMN_WORDS.isdisjoint(split_words(column))
    if "test" in splits and (has_split_word or all(map(_TRAINING_SYNONYM.fullmatch, unknown_values))):
        return True
    if "train" not in splits or len(splits) < 2:
        return False
    unknown_count = sum(value_counts[value] for value in unknown_values)
    return 2 * unknown_count < sum(value_counts.values()) or ("test" in splits and len(unknown_values) <= 2)


def _evaluate_column(
    rows: Sequence[Row], column: str, values: list[str | None], options: DatasetOptions
) -> SplitAssignment | Finding | None:
    """Returns the assignment if `column` marks splits, a finding if that is ambiguous, and otherwise None."""
    value_counts = Counter(values)
    mapping = fill_training_split(map_split_values(column, value_counts, options))
    assignment = SplitAssignment((column,), values, mapping)
    if len(value_counts) < 2:
        return None
    if not _is_split_column_name(column) and _is_class_attribute(rows, assignment):
        return None

    training_count = sum(count for value, count in value_counts.items() if mapping[value] == "train")
    is_majority_held_out = 2 * training_count < len(rows)
    is_flag_column = get_flagged_split(column, value_counts) is not None
    split_markers = [column] if is_flag_column else [value for value in value_counts if value]
    if is_majority_held_out and len(split_markers) == 1 and "valid" in split_words(split_markers[0]):
        return None  # The column marks valid rows, and not validation rows.

    column_flag = f"--split-column {shlex.quote(column)}"
    if assignment.unknown_values or len(assignment.distinct_splits) < 2:
        if not _is_possible_split_column(column, value_counts, assignment):
            return None
        hint = f"Pass {column_flag}, with --split-values VALUE=train,VALUE=test for the other values"
        message = f"The column {column!r} may mark splits. {hint}; or {_IGNORE_HINT}"
        return Finding(message, _locate_values(rows, values))
    if is_flag_column and is_majority_held_out and column.lower() == "train":  # It may mark the images of trains.
        message = f"The column {column!r} would hold out most rows. Pass {column_flag}; or {_IGNORE_HINT}"
        return Finding(message, _locate_values(rows, values))
    return assignment


def _merge_flag_columns(flags_by_split: Mapping[str, SplitAssignment]) -> SplitAssignment:
    """Combines the boolean columns that flag each split. A true `is_val` overrides a false `is_train`."""
    assignments = [flags_by_split[split] for split in SPLIT_NAMES if split in flags_by_split]
    values = []
    for splits in zip(*(assignment.list_row_splits() for assignment in assignments), strict=True):
        held_out_splits = [split for split in splits if split != "train"]
        values.append(held_out_splits[-1] if held_out_splits else "train")
    columns = tuple(assignment.columns[0] for assignment in assignments)
    return SplitAssignment(columns, values, {value: value for value in set(values)})


def _find_conflicts(rows: Sequence[Row], first: SplitAssignment, second: SplitAssignment) -> Iterator[Finding]:
    row_splits = zip(rows, first.list_row_splits(), second.list_row_splits(), strict=True)
    locations = [(row, f"{split} / {other_split}") for row, split, other_split in row_splits if split != other_split]
    if locations:
        message = f"The splits in {first.description} and {second.description} differ"
        yield Finding(f"{message}. Name one with --split-column, or pass --split-column ''", locations)


def detect_split_column(
    rows: Sequence[Row], profiles: Mapping[str, TableProfile], options: DatasetOptions
) -> tuple[SplitAssignment | None, list[Finding]]:
    """Finds the unused column that assigns `rows` to at least two splits.

    The findings are the columns that conflict with it or, if there is no such column, those that are ambiguous.
    """
    assignments = []
    flags_by_split = {}
    ambiguities = []
    for column, values in _read_candidate_columns(rows, profiles):
        result = _evaluate_column(rows, column, values, options)
        if isinstance(result, Finding):
            ambiguities.append(result)
        elif result is not None:
            flagged_split = get_flagged_split(column, result.mapping)
            if flagged_split and flagged_split not in flags_by_split:
                flags_by_split[flagged_split] = result
            else:
                assignments.append(result)
    if flags_by_split:
        assignments.append(_merge_flag_columns(flags_by_split))
    if not assignments:
        return None, ambiguities
    first, *others = assignments
    return first, [finding for other in others for finding in _find_conflicts(rows, first, other)]


def _find_split_directory(names: Sequence[str]) -> str | None:
    """Returns the first of the directory `names` that denotes a split, or else the first with an alias as a word."""
    return next(chain(filter(parse_split_name, names), filter(find_splits_in_name, names)), None)


def detect_split_directories(rows: Sequence[Row], options: DatasetOptions) -> SplitAssignment | None:
    """Finds the directories, such as train/ and test/, by which the image paths assign `rows` to several splits."""
    directories = [row.image.rpartition("/")[0] if isinstance(row.image, str) else "" for row in rows]
    names_by_directory = {directory: directory.split("/") for directory in set(directories) - {""}}
    levels = zip(*names_by_directory.values(), strict=False)
    shared_depth = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    value_by_directory = {
        directory: _find_split_directory(names[shared_depth:]) for directory, names in names_by_directory.items()
    }
    if not any(value_by_directory.values()):
        return None

    values = list(map(value_by_directory.get, directories))
    mapping = map_split_values("", set(values), options)
    values = [value if mapping[value] else None for value in values]  # With beaker/, test_tube/ denotes no split.
    mapping = {value: mapping.get(value) for value in set(values)}
    if "test" in mapping.values():
        mapping = fill_training_split(mapping)
    assignment = SplitAssignment((), values, mapping)
    if len(assignment.distinct_splits) < 2 or _is_class_attribute(rows, assignment):
        return None
    return assignment
