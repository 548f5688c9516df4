"""Parses dates. Imports only the standard library, because an export ships a copy of this file."""

import re
from datetime import UTC, datetime

SECONDS_PER_DAY = 86_400
# `calendar.month_name` depends on the locale.
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_BY_NAME = {
    name[:length]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, len(name))
}
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d(?:[T ].*)?")
_YEAR = r"(?P<year>(?:1[5-9]|2[01])\d\d)"
_TIME = r"(?:,? +(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:\.\d+)?)? ?(?P<half_day>[ap]m)?(?: ?utc)?)?"
_WEEKDAY = r"(?:[a-z]+day,? |(?:mon|tue|wed|thu|fri|sat|sun),? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_UNAMBIGUOUS_DATES = [
    re.compile(pattern)
    for pattern in (
        rf"{_YEAR}[-./](?P<month>\d\d?)[-./](?P<day>\d\d?){_TIME}",
        rf"{_WEEKDAY}{_DAY}[-./ ]+(?P<month>[a-z]+)[-./, ]+{_YEAR}{_TIME}",
        rf"{_WEEKDAY}(?P<month>[a-z]+)[-./ ]+{_DAY}[-./, ]+{_YEAR}{_TIME}",
        rf"(?P<month>\d\d|[a-z]+)[-./ ]{_YEAR}",
        rf"{_YEAR}-(?P<month>\d\d)",
    )
]
_AMBIGUOUS_DATE = re.compile(
    rf"{_WEEKDAY}(?P<first>\d\d?)(?P<separator>[-./])(?P<second>\d\d?)(?P=separator){_YEAR}{_TIME}"
)


def build_date_format(separator: str, is_day_first: bool) -> str:
    """Returns a value for `parse_date`, such as "month/day/year"."""
    return separator.join(("day", "month", "year") if is_day_first else ("month", "day", "year"))


def find_date_separator(cell: str | float) -> str | None:
    """Returns the separator of a `cell` such as 3/4/2025, which needs a format, or else None."""
    match = _AMBIGUOUS_DATE.fullmatch(str(cell).lower())
    return match["separator"] if match else None


def _match_fields(text: str, date_format: str) -> dict[str, str] | None:
    if match := _AMBIGUOUS_DATE.fullmatch(text):
        separator = match["separator"]
        if date_format == build_date_format(separator, is_day_first=False):
            return match.groupdict("") | {"month": match["first"], "day": match["second"]}
        # No locale writes the month first and separates it with a point.
        if separator == "." or date_format == build_date_format(separator, is_day_first=True):
            return match.groupdict("") | {"day": match["first"], "month": match["second"]}
        return None
    return next((match.groupdict("") for pattern in _UNAMBIGUOUS_DATES if (match := pattern.fullmatch(text))), None)


def _build_moment(fields: dict[str, str]) -> datetime:
    """A month without a day is its first day. Raises ValueError if there is no such date."""
    month = _MONTH_BY_NAME.get(fields["month"]) or int(fields["month"])
    hour, minute, second = (int(fields.get(name) or 0) for name in ("hour", "minute", "seconds"))
    if half_day := fields.get("half_day"):
        hour = hour % 12 + (12 if half_day == "pm" else 0)
    return datetime(int(fields["year"]), month, int(fields.get("day", 1)), hour, minute, second)


def parse_date(cell: str | float, date_format: str | None = None) -> float | None:
    """Returns the days since 1970 of a date or time, which is in UTC unless it has an offset, or else None.

    If `date_format` is None, only ISO 8601 is valid. Otherwise so is any date whose order of day and month is certain,
    and one that has that format, which is a result of `build_date_format` or empty.
    """
    if isinstance(cell, float):
        return None
    try:
        if date_format is not None and (fields := _match_fields(cell.lower(), date_format)):
            moment = _build_moment(fields)
        elif _ISO_DATE.fullmatch(cell):
            moment = datetime.fromisoformat(cell.replace("/", "-"))
        else:
            return None
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_PER_DAY
