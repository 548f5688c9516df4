"""Reads the fields of cells that hold objects, by dotted name."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from muap_fast.data.readers.cells import flatten_list, to_python_value
from muap_fast.data.readers.columns import normalize_name

MAX_FIELD_COUNT = 64  # Objects with more distinct keys are mappings, and not records.


def decode_object(value: Any) -> Any:
    """Decodes a string `value` that is the JSON or the repr of an object or a list of objects. Others are unchanged."""
    if not (isinstance(value, str) and value.lstrip("[ \n").startswith("{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # about invalid escape sequences
            decoded = ast.literal_eval(value.strip())
        return value if isinstance(decoded, set) else decoded
    return value


def get_field(value: Any, path: Sequence[str]) -> Any:
    """Returns the field of `value` at `path`, which holds normalized names, or None if there is none.

    In a list, a number is an index, and a name collects that field of every item.
    """
    if not path:
        return value
    name, remaining_path = path[0], path[1:]
    value = to_python_value(decode_object(value))
    if isinstance(value, Mapping):
        matching_keys = (key for key in value if normalize_name(str(key)) == name)
        key = name if name in value else next(matching_keys, None)
        return get_field(value.get(key), remaining_path)
    if not isinstance(value, list):
        return None
    if name.isdecimal():
        index = int(name)
        return get_field(value[index], remaining_path) if index < len(value) else None
    fields = [get_field(item, path) for item in value if isinstance(item, Mapping)]
    fields = [field for field in fields if field is not None]
    return flatten_list(fields) if fields else None


def split_fields(column_name: str, cells: Sequence[Any]) -> dict[str, list[Any]]:
    """Returns the cells of each field of the objects in `cells`, by dotted name. Empty if there are no objects."""
    if dict not in set(map(type, cells)):
        return {}
    objects = [cell if type(cell) is dict else {} for cell in cells]
    keys = dict.fromkeys(key for cell in objects for key in cell)
    if len(keys) > MAX_FIELD_COUNT:
        return {}
    return {f"{column_name}.{key}": [cell.get(key) for cell in objects] for key in keys}


def list_field_names(json_object: Mapping[Any, Any]) -> list[str]:
    """Returns the keys of `json_object`, with `key.field` instead of each key that holds an object."""
    names = []
    for key, child in json_object.items():
        if isinstance(child, dict) and child:
            names += [f"{key}.{field}" for field in child]
        else:
            names.append(str(key))
    return names
