"""Parses the cells of feature columns.

Imports only the standard library, `text_values` and `units`, because an export ships a copy of this file.
"""

import math
import re
import reprlib
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from muap_fast.data.features.units import MEASUREMENT_UNITS
from muap_fast.data.readers.text_values import is_null_marker

# A number that its format stores as one is a float, so no decimal separator applies to it. None is a blank.
type FeatureCell = str | float | None

MAX_CELL_LENGTH = 128  # Longer cells are truncated, which bounds the size of a vocabulary.
MAX_EXACT_INTEGER = 2**53
BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_BLANK_MARKERS = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?")
_DECIMAL_LITERAL = re.compile(r"-?\d+(?:\.\d+)?")
# A sign may precede or follow a leading unit. `digits` is validated by `_DIGITS`.
_NUMBER = re.compile(
    r"(?P<sign>[+-]?)\s*(?P<prefix>[^\d\s.,+-]{0,4})\s*(?P<late_sign>[+-]?)"
    r"(?P<digits>[\d.,](?:[\d.,' ]*[\d.,])?)(?P<exponent>[eE][+-]?\d+)?\s*(?P<suffix>[^\d\s.,+-]{0,4})"
)
# By decimal separator. Thousands are in groups of three digits, or of two before the last as in India.
_DIGITS = {
    decimal: re.compile(
        rf"(?P<integer>\d*|(?!0)\d{{1,3}}(?:[{group}' ]\d\d\d?)*[{group}' ]\d{{3}})(?:[{decimal}](\d*))?"
    )
    for decimal, group in (".,", ",.")
}
_CURRENCY_CODES = frozenset(
    [
        "USD",
        "EUR",
        "GBP",
        "JPY",
        "CNY",
        "INR",
        "CHF",
        "CAD",
        "AUD",
        "BRL",
        "MXN",
        "KRW",
        "RUB",
        "SEK",
        "NOK",
        "DKK",
        "PLN",
        "kr",
        "zł",
    ]
)
_TRANSLATION = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


class Quantity(NamedTuple):
    value: float
    unit: str = ""  # a currency's sign or code, "%", one of `MEASUREMENT_UNITS`, or empty


def read_feature_cell(value: Any) -> FeatureCell:
    """Converts a `value` of any table format. Raises TypeError unless it is a scalar."""
    if not isinstance(value, str):
        if hasattr(value, "as_py"):  # an Arrow scalar
            value = value.as_py()
        if getattr(value, "ndim", 1) == 0:  # a scalar of NumPy or torch. `item` would turn a datetime into an integer.
            value = str(value) if getattr(value.dtype, "kind", "") == "M" else value.item()
        if value is None:
            return None
        if isinstance(value, Collection) and not isinstance(value, str):
            raise TypeError(f"{reprlib.repr(value)[:60]} is not a number or a category")
        is_long_integer = isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER
        if isinstance(value, Real | Decimal) and not (isinstance(value, bool) or is_long_integer):
            return None if math.isnan(value) else float(value)
    text = str(value).strip()[:MAX_CELL_LENGTH]
    if not text.isascii():  # NFKC turns no-break spaces and full-width digits into ASCII.
        text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())[:MAX_CELL_LENGTH]
    return None if text in _BLANK_MARKERS or is_null_marker(text) else text


def _is_currency_or_percent(text: str) -> bool:
    return text in ("", "%") or text in _CURRENCY_CODES or unicodedata.category(text[-1]) == "Sc"


def parse_quantity(cell: str | float, decimal_separator: str) -> Quantity | None:
    """Parses a finite number such as 1.5e3, $1,200, 45%, 3 kg or the accountant's (12), or else returns None."""
    if isinstance(cell, float):
        return Quantity(cell) if math.isfinite(cell) else None
    if decimal_separator == "." and _DECIMAL_LITERAL.fullmatch(cell):  # the fast path
        return Quantity(float(cell))
    text = cell.translate(_TRANSLATION)
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    match = _NUMBER.fullmatch(text)
    if not match or (match["prefix"] and match["suffix"]) or (match["sign"] and match["late_sign"]):
        return None
    is_measurement = match["suffix"].lower() in MEASUREMENT_UNITS
    unit = match["suffix"].lower() if is_measurement else match["prefix"] or match["suffix"]
    digits = _DIGITS[decimal_separator].fullmatch(match["digits"])
    if not (digits and (digits[1] or digits[2]) and (is_measurement or _is_currency_or_percent(unit))):
        return None
    integer_part = "".join(filter(str.isdecimal, digits["integer"]))
    value = float(f"{match['sign']}{match['late_sign']}{integer_part}.{digits[2] or 0}{match['exponent'] or ''}")
    return Quantity(value / 100 if unit == "%" else value, unit) if math.isfinite(value) else None


def parse_boolean(cell: str | float) -> float | None:
    """Returns 1 for true, yes or 1, and 0 for false, no or 0."""
    name = normalize_category(cell)
    return float(name) if name in ("0", "1") else BOOLEANS.get(name)


def normalize_category(cell: str | float) -> str:
    """Ignores case, spacing and leading zeros, and reads 7.0 as 7, because formats differ in those."""
    text = " ".join(str(cell).casefold().split())
    integer = re.fullmatch(r"(-?)0*(\d+?)(?:\.0+)?", text)
    return integer[1] + integer[2] if integer else text
