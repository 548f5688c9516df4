"""Finds labels that are not classes: null markers, and values outside the type or range of the other labels.

A `name_counts` parameter holds the number of training rows with each label.
"""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from statistics import median

from muap_fast.data.readers.labels.normalization import BOOLEAN_VALUES, get_value_key, is_null_label
from muap_fast.data.validation.non_sample_rows import TOTALS_CELL

MAX_STRAY_COUNT = 3  # More distinct values than this are classes.
MAX_INTEGER_LENGTH = 19  # digits
# With numeric or boolean classes these words are strays. With other words they are strays only if they are rare.
_UNKNOWN_WORD = re.compile(
    r"unk(nown)?|unsure|uncertain|unclear|missing|none|skip(ped)?|pending|ignored?|error|blank|empty", re.IGNORECASE
)
_SCALE_BOUND = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|or more|- ?\d+)")  # such as 5+ after 1 to 4
_LABEL_COLUMN_NAME = re.compile(r"labels?|class|category", re.IGNORECASE)
_MISSING_VALUE_CODE = re.compile(r"9{2,}[78]?|9[78]|7{2,}|8{2,}|255|65535")


def _is_boolean(name: str) -> bool:
    return name.casefold() in BOOLEAN_VALUES


def _find_words_in_boolean_labels(name_counts: Mapping[str, int]) -> list[str]:
    """Returns the non-boolean labels if they are words such as `unsure`, on at most a quarter of the rows."""
    words = [name for name in name_counts if not _is_boolean(name)]
    has_two_booleans = len(name_counts) - len(words) >= 2
    is_infrequent = 4 * sum(name_counts[name] for name in words) <= sum(name_counts.values())
    return words if has_two_booleans and is_infrequent and all(map(_UNKNOWN_WORD.fullmatch, words)) else []


def _find_stray_words(name_counts: Mapping[str, int]) -> list[str]:
    """Returns the infrequent words in labels that are otherwise numbers or booleans."""
    number_counts = {name: count for name, count in name_counts.items() if isinstance(get_value_key(name), Decimal)}
    if not number_counts:
        return _find_words_in_boolean_labels(name_counts)
    words = [name for name in name_counts if name not in number_counts]
    row_count = sum(name_counts.values())
    word_row_count = row_count - sum(number_counts.values())
    is_infrequent = 5 * word_row_count <= row_count
    if is_infrequent and word_row_count == len(words):  # Each occurs once, and is a note, a unit or a typing error.
        return words
    is_binary = number_counts.keys() == {"0", "1"}
    max_stray_row_count = row_count if is_binary else median(number_counts.values()) / 4

    def is_stray(name: str) -> bool:
        if _UNKNOWN_WORD.fullmatch(name) and 2 * word_row_count <= row_count:
            return True
        if len(words) > MAX_STRAY_COUNT or not is_infrequent:
            return False
        return name_counts[name] <= max_stray_row_count and not _SCALE_BOUND.fullmatch(name)

    return list(filter(is_stray, words))


def _is_outside_scale(name: str, scale: list[str], name_counts: Mapping[str, int]) -> bool:
    """Whether the integer `name` is a missing-value code above the sorted `scale`, or is rare and far above it."""
    gap = int(name) - int(scale[-1])
    if _MISSING_VALUE_CODE.fullmatch(name) and gap > len(scale):
        return True
    is_infrequent = 2 * name_counts[name] <= median(name_counts[value] for value in scale)
    min_gap = 4 if name == "9" or len(scale) == 2 else 5 * len(scale)
    return is_infrequent and gap >= min_gap


def _find_stray_numbers(name_counts: Mapping[str, int]) -> list[str]:
    """Returns the integers that are far above an otherwise contiguous range, such as 99 after 0 and 1."""
    integers = sorted((name for name in name_counts if name.isdecimal() and len(name) <= MAX_INTEGER_LENGTH), key=int)
    for outlier_count in range(min(MAX_STRAY_COUNT, len(integers) - 2), 0, -1):
        scale = integers[:-outlier_count]
        outliers = integers[-outlier_count:]
        is_contiguous = 4 * len(scale) >= 3 * (int(scale[-1]) - int(scale[0]) + 1)
        has_most_rows = 2 * sum(name_counts[name] for name in scale) >= sum(name_counts.values())
        if is_contiguous and has_most_rows and all(_is_outside_scale(name, scale, name_counts) for name in outliers):
            return outliers
    return []


def _find_rare_strays(name_counts: Mapping[str, int], numbers: Collection[Decimal]) -> list[str]:
    """Returns labels that would be classes if they were frequent, or if rare classes were usual in this data set.

    `numbers` are the values of the numeric labels.
    """
    has_one_non_boolean = not numbers and len(name_counts) == 3 and sum(map(_is_boolean, name_counts)) == 2
    negative_count = sum(number < 0 for number in numbers)

    def is_suspect(name: str) -> bool:
        value = get_value_key(name)
        if isinstance(value, Decimal):
            is_only_number = len(numbers) == 1 and len(name_counts) > 2 and name.isdecimal()  # a totals row's count
            is_only_negative = negative_count == 1 and value < 0
            return is_only_number or is_only_negative
        if has_one_non_boolean and not _is_boolean(name):
            return True
        return any(pattern.fullmatch(name) for pattern in (TOTALS_CELL, _LABEL_COLUMN_NAME, _UNKNOWN_WORD))

    suspect_counts = {name: count for name, count in name_counts.items() if is_suspect(name)}
    class_sizes = sorted(count for name, count in name_counts.items() if name not in suspect_counts)
    lower_quartile = class_sizes[len(class_sizes) // 4] if class_sizes else 0
    max_count = max(2, lower_quartile / 10)
    return [name for name, count in suspect_counts.items() if count < lower_quartile and count <= max_count]


def find_stray_labels(name_counts: Mapping[str, int]) -> list[str]:
    """Returns the distinct labels that any rule of this module selects."""
    numbers = {value for value in map(get_value_key, name_counts) if isinstance(value, Decimal)}
    strays = [
        *filter(is_null_label, name_counts),
        *_find_stray_words(name_counts),
        *_find_stray_numbers(name_counts),
        *_find_rare_strays(name_counts, numbers),
    ]
    # -1 is a class if 1 is the only other one, and on a scale that continues below it.
    if -2 in numbers or (len(name_counts) == 2 and numbers == {-1, 1}):
        strays = [name for name in strays if get_value_key(name) != -1]
    return list(dict.fromkeys(strays))
