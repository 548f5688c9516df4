"""Infers whether a feature column holds dates, and their order of day and month."""

import re
from collections import Counter

from muap_fast.data.features.cell_counts import (
    MAX_NUMBERED_CATEGORIES,
    MIN_CONFORMING_FRACTION,
    CellCounts,
    compute_fraction,
    is_majority,
)
from muap_fast.data.features.dates import build_date_format, find_date_separator, parse_date
from muap_fast.errors import DataError

_TWO_DIGIT_YEAR_DATE = re.compile(r"(?P<start>\d\d?([-./ ])(?:\d\d?|[A-Za-z]{3})\2)\d\d(?: .*)?")
_LEAP_YEAR = "2024"


def _find_separator(counts: CellCounts) -> str | None:
    """Returns the most frequent separator of the dates that need a format."""
    separator_counts: Counter[str] = Counter()
    for cell, count in counts.items():
        if separator := find_date_separator(cell):
            separator_counts[separator] += count
    return max(separator_counts, key=separator_counts.__getitem__, default=None)


def _parse_dates(counts: CellCounts, date_format: str) -> dict[str | float, float]:
    return {cell: days for cell in counts if (days := parse_date(cell, date_format)) is not None}


def resolve_date_format(counts: CellCounts, is_day_first: bool) -> str:
    """Returns the format for a column whose order the user gave."""
    return build_date_format(_find_separator(counts) or "/", is_day_first)


def infer_date_format(name: str, counts: CellCounts) -> str | None:
    """Returns the format under which most cells are dates, or None. Raises DataError if two formats fit."""
    separator = _find_separator(counts)
    if separator is None:
        return "" if is_majority(_parse_dates(counts, ""), counts) else None
    day_first, month_first = (_parse_dates(counts, build_date_format(separator, flag)) for flag in (True, False))
    if not (is_majority(day_first, counts) or is_majority(month_first, counts)):
        return None
    if other_cell := next((cell for cell in counts if find_date_separator(cell) not in (None, separator)), None):
        raise DataError(
            f"the feature column {name!r} has dates with {separator!r} and others such as {other_cell!r}. "
            "A spreadsheet may have swapped the day and the month of some: write all as 2025-01-31"
        )
    if len(day_first) == len(month_first) and separator != ".":
        example = next((cell for cell in day_first if day_first[cell] != month_first.get(cell)), None)
        if example is not None:
            raise DataError(
                f"in the feature column {name!r}, {example!r} may start with the day or the month. Pass "
                f"--feature-column {f'{name}:day-first'!r} or {f'{name}:month-first'!r}"
            )
    return build_date_format(separator, is_day_first=len(day_first) >= len(month_first))


def _is_date_without_century(cell: str | float) -> bool:
    match = _TWO_DIGIT_YEAR_DATE.fullmatch(str(cell))
    if not match:
        return False
    date_formats = (build_date_format(match[2], is_day_first) for is_day_first in (True, False))
    return any(parse_date(match["start"] + _LEAP_YEAR, date_format) is not None for date_format in date_formats)


def require_centuries(name: str, counts: CellCounts) -> None:
    """Raises DataError for a column of dates such as 24/03/14, whose year may be at either end."""
    cells = list(filter(_is_date_without_century, counts))
    if len(cells) > MAX_NUMBERED_CATEGORIES and compute_fraction(cells, counts) >= MIN_CONFORMING_FRACTION:
        raise DataError(
            f"the feature column {name!r} looks like dates without a century, such as {cells[0]!r}. Write the years "
            f"with four digits, or pass --feature-column {f'{name}:category'!r} if they are not dates"
        )
