"""Converts a cell of any format to a text, a label or a group. A value of an unsupported type raises TypeError."""

import math
import reprlib
from collections.abc import Collection, Sequence, Set
from functools import lru_cache
from typing import Any

from PIL import Image

from muap_fast.data.readers.labels.normalization import normalize_number
from muap_fast.data.readers.labels.parsing import BINARY_VALUES, Cell, normalize_label

# The values of an indicator column, which is the 0/1 label column of one class.
INDICATOR_VALUES = BINARY_VALUES | {"yes": True, "no": False}
FLOAT_INTEGER_LIMIT = 2**53  # A float of this magnitude has lost the last digits of an integer.


def to_python_value(value: Any) -> Any:
    """Converts every library's missing value to None, and NumPy's and torch's scalars and vectors to built-in types.

    Sets and tuples become lists.
    """
    if getattr(value, "ndim", 2) < 2:
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return None
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas is not imported
        return None
    if isinstance(value, Set):
        return sorted(value, key=str)
    return list(value) if type(value) is tuple else value


def restore_integer(value: Any) -> Any:
    """Converts 7.0 to 7, because pandas stores an integer column as floats once it has an empty cell."""
    if isinstance(value, float) and value.is_integer() and abs(value) < FLOAT_INTEGER_LIMIT:
        return int(value)
    return value


def convert_to_string(value: Any) -> str | None:
    """Returns the scalar `value` as a stripped string, or None if it is empty."""
    if isinstance(value, str):
        if not value.isascii():
            # JSON can hold an unpaired surrogate from a truncated emoji, which no tokenizer accepts.
            value = value.encode(errors="replace").decode()
        return value.strip() or None
    if type(value) is int:
        return str(value)
    if value is not None:
        value = to_python_value(value)
    if value is None:
        return None
    if isinstance(value, Collection | Image.Image) and not isinstance(value, str):
        raise TypeError(f"{reprlib.repr(value)[:60]} is not text or a number")
    return str(value)


def strip_strings(cells: Sequence[Any]) -> list[str | None] | None:
    """Applies `convert_to_string` to `cells`, several times faster. Returns None unless all are valid strings."""
    try:
        "".join(cells).encode()
    except (TypeError, UnicodeEncodeError):
        return None
    return [cell.strip() or None for cell in cells]


def convert_to_strings(value: Any) -> Cell | None:
    """Like `convert_to_string`, but converts a list to the tuple of its non-empty items."""
    if type(value) not in (str, int):
        value = to_python_value(value)
        if isinstance(value, list):
            return tuple(filter(None, map(convert_to_string, value)))
    return convert_to_string(value)


def flatten_list(items: Sequence[Any]) -> list[Any]:
    """Replaces each list in `items` by its elements."""
    flattened = []
    for item in items:
        if isinstance(item, list):
            flattened += item
        else:
            flattened.append(item)
    return flattened


def flatten_to_strings(value: Any) -> Cell | None:
    """Like `convert_to_strings`, but the items of a list may be lists too, such as sentences of words."""
    if type(value) is not str:
        value = to_python_value(value)
        if isinstance(value, list):
            value = flatten_list([to_python_value(item) for item in value])
    return convert_to_strings(value)


def read_indicators(values: Sequence[Any]) -> tuple[str, ...]:
    """Returns the `values` of one row's indicator columns in lowercase, with '' for an empty cell."""
    return tuple(_normalize_indicator(convert_to_string(value) or "") for value in values)


@lru_cache(256)
def _normalize_indicator(indicator: str) -> str:
    return normalize_label(indicator).lower()


def read_group(value: Any) -> str | None:
    """Reads 7.0 as the group 7, because pandas writes an integer column as floats once it has an empty cell."""
    text = convert_to_string(value)
    return None if text is None else normalize_number(normalize_label(text))


def decode_class_label(class_names: Sequence[str], value: Any) -> Any:
    """Replaces a ClassLabel's integer, or each in a list, by its name. -1, which means no label, is unchanged."""
    if isinstance(value, list):
        return [decode_class_label(class_names, item) for item in value]
    if type(value) is int and 0 <= value < len(class_names):
        return class_names[value]
    return value
