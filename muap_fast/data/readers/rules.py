"""The differences between reader versions.

A stored run must resume and evaluate on the rows and labels that it was trained on. Runs of formats 1 and 2 are
therefore migrated to `reader_version` 1 and `class_names=False`. Only this module of the readers and of validation
inspects those settings; the other modules read the rule that they implement.
"""

from collections.abc import Sequence
from typing import NamedTuple

from muap_fast.config.data import DatasetOptions, TableOptions


class ReaderRules(NamedTuple):
    # A list in a text cell is joined. Otherwise its longest item is the text.
    joins_text_lists: bool
    # 1.txt is the text of 1.jpg where there is no text column.
    reads_captions: bool
    # An image cell may be a null marker, or the id of numbered files. Several rows are probed for the image directory.
    infers_image_paths: bool
    # The groups 7.0 and 7 are equal.
    normalizes_groups: bool
    # Splits come from any column, from image paths, and from names such as `x_test_public`. A directory that --val or
    # --test names is not a class. Otherwise only the names in `SPLIT_BY_ALIAS` count.
    detects_splits: bool
    # Repeated headers, totals rows and shifted rows are bad rows, and a directory such as no_label/ is skipped.
    filters_non_samples: bool
    # A Label Studio annotation is read as its choices.
    parses_annotations: bool
    # A --label-separator other than the default also splits the items of a list.
    splits_list_items: bool
    # An indicator column may hold an empty cell or -1.
    accepts_indefinite_indicators: bool
    # The label rules apply, a label separator is detected, and spellings of booleans are merged.
    checks_labels: bool
    # Rows that repeat a sample with another label are merged or reported.
    merges_repeated_samples: bool
    # A feature column may hold dates in other formats than ISO 8601, or numbers with a unit of measurement.
    infers_local_features: bool


_CURRENT_RULES = ReaderRules(**dict.fromkeys(ReaderRules._fields, True))
_RULES_BY_VERSION = {
    1: ReaderRules(**dict.fromkeys(ReaderRules._fields, False)),
    2: _CURRENT_RULES._replace(infers_local_features=False),
    3: _CURRENT_RULES,
}


def get_reader_rules(options: TableOptions) -> ReaderRules:
    return _RULES_BY_VERSION[options.reader_version]


def should_use_class_names(options: DatasetOptions, classes: Sequence[str] | None) -> bool:
    """Whether a Hugging Face ClassLabel is read as its names, and not as its integers.

    `options.class_names` is False for a run that did not read names. If that run's `classes` are words, it was trained
    on another format, and only the names can match them.
    """
    if options.class_names is not False:
        return True
    return classes is not None and not any(map(str.isdecimal, classes))
