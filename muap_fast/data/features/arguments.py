"""Reads the argument `columns` of `predict`, which holds the extra modalities of samples that are given as lists.

An export ships a copy of this file, so it imports only the standard library.
"""

from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any


def normalize_column_name(name: Any) -> str:
    return "_".join(str(name).casefold().split())


def select_columns(columns: Any, names: Sequence[str], sample_count: int | None) -> list[list[Any]]:
    """Returns the cells of each of `names` in `columns`, which is None, a dict of lists or a data frame.

    A column that `columns` lacks is blank. `sample_count` is None if no other argument gives it. Raises ValueError for
    a column of another length, and for a dict's key that is not in `names`.
    """
    if columns is None:
        columns = {}
    if not (isinstance(columns, Mapping) or hasattr(columns, "columns")):
        raise ValueError(f"columns must be a dict of lists or a DataFrame, not {type(columns).__name__}")
    keys = columns if isinstance(columns, Mapping) else getattr(columns, "column_names", columns.columns)
    key_by_name = {normalize_column_name(key): key for key in keys}
    known_names = list(map(normalize_column_name, names))
    unknown_keys = [key for name, key in key_by_name.items() if name not in known_names]
    if unknown_keys and (isinstance(columns, Mapping) or len(unknown_keys) == len(key_by_name)):
        listing = ", ".join(map(repr, names)) or "none"
        raise ValueError(f"columns has {unknown_keys[0]!r}, and the model's extra columns are {listing}")

    cells_by_name = {}
    for name in filter(key_by_name.__contains__, known_names):
        cells = columns[key_by_name[name]]
        if not isinstance(cells, Sized) or isinstance(cells, str | bytes | Mapping | Set):
            raise ValueError(f"columns[{key_by_name[name]!r}] must be a list with one entry a sample")
        sample_count = len(cells) if sample_count is None else sample_count
        if len(cells) != sample_count:
            raise ValueError(f"columns[{key_by_name[name]!r}] has {len(cells)} entries for {sample_count} samples")
        cells_by_name[name] = [cell.as_py() if hasattr(cell, "as_py") else cell for cell in cells]  # type: ignore[attr-defined]
    return [cells_by_name.get(name, [None] * (sample_count or 0)) for name in known_names]
