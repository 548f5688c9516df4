"""Maps the values of a column, or the directories in image paths, to splits."""

import re
from collections.abc import Collection

from muap_fast.config.data import SPLIT_NAMES, DatasetOptions
from muap_fast.data.readers.file_names import (
    HOLDOUT,
    SPLIT_BY_ALIAS,
    find_splits_in_name,
    parse_split_name,
    split_words,
)
from muap_fast.data.readers.labels.normalization import BOOLEAN_VALUES
from muap_fast.data.readers.labels.parsing import normalize_label, split_comma_list
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.readers.text_values import is_null_marker
from muap_fast.errors import ConfigError

type SplitMapping = dict[str | None, str | None]  # from a value to its split, or to None if it denotes none

NEGATED_SPLIT = re.compile(r"no[nt]?[ _-]?(train|test)", re.IGNORECASE)
_ABBREVIATIONS = {"tr": "train", "trn": "train", "va": "val", "vl": "val", "te": "test", "ts": "test", "tst": "test"}
_FLAG_VALUES = BOOLEAN_VALUES | {"x": True, "": False}


def _normalize_value(value: str | None) -> str:
    return "" if value is None or is_null_marker(value) else normalize_label(value).casefold()


def find_mentioned_split(value: str) -> str | None:
    """Returns the split that `value` denotes, abbreviates or has as a word: `te`, `seg_test`, but also `test kit`."""
    if NEGATED_SPLIT.match(value):
        return None
    denoted_split = parse_split_name(value)
    mentioned_splits = {denoted_split, _ABBREVIATIONS.get(value.lower()), *find_splits_in_name(value)} - {None}
    if mentioned_splits == {"val", "test"}:  # test-dev
        return "test"
    if denoted_split:
        return denoted_split
    return mentioned_splits.pop() if len(mentioned_splits) == 1 else None


def _parse_split_values(setting: str | None) -> dict[str, str]:
    """Returns the split of each normalized value in the `setting` of --split-values."""
    overrides = {}
    for entry in split_comma_list(setting):
        value, separator, split = entry.rpartition("=")
        if not separator or split.strip() not in SPLIT_NAMES:
            raise ConfigError(f"--split-values takes VALUE=train, VALUE=val or VALUE=test, not {entry!r}")
        overrides[_normalize_value(value)] = split.strip()
    return overrides


def get_flagged_split(column: str, values: Collection[str | None]) -> str | None:
    """Returns the split that true denotes in a boolean `column` such as `is_test`, and None for other columns."""
    if not all(_normalize_value(value) in _FLAG_VALUES for value in values):
        return None
    field = column.rpartition(".")[2]
    name = field if len(split_words(field)) > 1 else column  # meta.is_test, but not R's covid.test
    split = parse_split_name(name)
    return "test" if split == HOLDOUT else split


def _infer_mapping(column: str, values: Collection[str | None]) -> SplitMapping:
    if flagged_split := get_flagged_split(column, values):
        other_split = "test" if flagged_split == "train" else "train"
        return {value: flagged_split if _FLAG_VALUES[_normalize_value(value)] else other_split for value in values}
    mapping = {value: find_mentioned_split(value or "") for value in values}
    # A mention is weak evidence, so it counts only if every value has one and there is a training split.
    if not all(mapping.values()) or "train" not in mapping.values():
        mapping = {value: parse_split_name(value or "") for value in values}
    holdout_split = "val" if "test" in mapping.values() else "test"
    return {value: holdout_split if split == HOLDOUT else split for value, split in mapping.items()}


def map_split_values(column: str, values: Collection[str | None], options: DatasetOptions) -> SplitMapping:
    """Returns the split of each of the distinct `values` of `column`. --split-values takes precedence."""
    if not get_reader_rules(options).detects_splits:
        return {value: SPLIT_BY_ALIAS.get((value or "").lower()) for value in values}
    overrides = _parse_split_values(options.split_values)
    mapping = _infer_mapping(column, values)
    return {value: overrides.get(_normalize_value(value), split) for value, split in mapping.items()}


def fill_training_split(mapping: SplitMapping) -> SplitMapping:
    """Maps the empty cell to the training split if `mapping` marks only held-out rows."""
    marked_splits = {split for value, split in mapping.items() if value is not None}
    if None in mapping and marked_splits and marked_splits <= {"val", "test"}:
        return mapping | {None: mapping[None] or "train"}
    return mapping
