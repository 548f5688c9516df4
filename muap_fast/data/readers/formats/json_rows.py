"""Reads JSON Lines and JSON arrays with Python's json. Arrow's reader rejects a key whose values differ in type."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from muap_fast.data.readers.columns import Column, ColumnResolver
from muap_fast.data.readers.formats.batch import CellBatch, Record, group_into_batches, make_unreadable_record
from muap_fast.data.readers.formats.json_document import extract_rows, transpose_columns
from muap_fast.data.readers.formats.text import make_encoding_error, open_text
from muap_fast.data.readers.nested import list_field_names
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.storage.files import reject_duplicate_keys

_PREFIX_LENGTH = 4096  # the characters from which a file's structure is detected
_ARRAY_START = re.compile(r"\s*\[\s*[{\]]")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_OBJECT_COLUMN = Column("object")  # holds each row's object, from which the unused columns are read
_DECODER = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys)

# Each value with its line number. A value that cannot be parsed is replaced by a ValueError.
type NumberedValues = Iterable[tuple[int, Any]]


def _parse_lines(path: Path) -> NumberedValues:
    with open_text(path) as file:
        for line, text in enumerate(file, 1):
            if not text.strip():
                continue
            if "\0" in text:  # UTF-16 without a byte-order mark
                raise make_encoding_error(path)
            try:
                yield line, _DECODER.decode(text)
            except RecursionError:
                yield line, ValueError("nested too deeply")
            except ValueError as error:
                yield line, ValueError(f"not valid JSON ({getattr(error, 'msg', error)})")


def _build_object_or_error(pairs: list[tuple[str, Any]]) -> dict[str, Any] | ValueError:
    """Returns the error for a duplicate key, so that it makes one bad row and does not reject the file."""
    try:
        return reject_duplicate_keys(pairs)
    except ValueError as error:
        return error


def load_json(path: Path, **decoder_options: Any) -> Any:
    try:
        with open_text(path) as file:
            return json.load(file, **decoder_options)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None


def _merge_leading_objects(values: NumberedValues, columns: ColumnResolver) -> dict[Any, Any]:
    """Merges the objects in `values` until the result has every key that `columns` needs."""
    merged: dict[Any, Any] = {}
    for _, value in values:
        if isinstance(value, dict) and not value.keys() <= merged.keys():
            merged |= value
            if columns.is_complete(list(map(str, merged))):
                break
    return merged


def _make_no_rows_error(values: NumberedValues, table_name: str) -> DataError:
    line, first_value = next(iter(values), (0, None))
    detail = f" (line {line}: {first_value})" if isinstance(first_value, ValueError) else ""
    return DataError(f"{table_name} has no rows{detail}: give one object a line, or one array of objects")


def read_objects(iterate_values: Callable[[], NumberedValues], columns: ColumnResolver) -> Iterator[CellBatch]:
    """Reads one row from each object. Objects may differ in their keys and in the spelling of those.

    `iterate_values` is called twice, the first time to find the keys.
    """
    merged_object = _merge_leading_objects(iterate_values(), columns)
    if not merged_object:
        raise _make_no_rows_error(iterate_values(), columns.table_name)
    present_columns = columns.resolve_names(list(map(str, merged_object)), list_field_names(merged_object))
    # An optional key may first appear in a later object.
    read_columns = [
        column
        for column in columns.requested_columns
        if column in present_columns or (column.candidate_names and column.role != "id")
    ]
    unused_columns: dict[Column, int] = {}

    @lru_cache(1024)
    def select_keys(keys: tuple[str, ...]) -> list[str | None] | Cause:
        """Returns the one of `keys` for each of `read_columns`, and adds the others to `unused_columns`."""
        names = list(map(str, keys))
        if duplicate_name := columns.find_duplicate_name(names):
            return Cause(CauseKind.UNREADABLE_ROW, f"two keys named {duplicate_name!r}")
        indices = columns.find_indices(names)
        unused_columns.update(columns.record_unused_columns(names))
        return [keys[indices[column]] if column in indices else None for column in read_columns]

    def generate_records() -> Iterator[Record]:
        for line, value in iterate_values():
            if not isinstance(value, dict):
                yield make_unreadable_record(line, str(value) if isinstance(value, ValueError) else "not a JSON object")
            elif not value:
                yield line, None
            else:
                keys = select_keys(tuple(value))
                yield line, keys if isinstance(keys, Cause) else [*map(value.get, keys), value]

    column_indices = {column: index for index, column in enumerate([*read_columns, _OBJECT_COLUMN])}
    for batch in group_into_batches(generate_records(), column_indices):
        objects = batch.cells.pop(_OBJECT_COLUMN)  # None for a row with an error
        for column in unused_columns:
            if not columns.is_discarded(column):
                batch.cells[column] = [value.get(column.explicit_name) if value else None for value in objects]
        yield batch


def _read_prefix(path: Path) -> str:
    with open_text(path) as file:
        return file.read(_PREFIX_LENGTH)


def is_json_text(path: Path) -> bool:
    """Whether `path` starts with a JSON object or an array of objects."""
    return _JSON_START.match(_read_prefix(path)) is not None


def _load_document_rows(path: Path, columns: ColumnResolver) -> list[Any] | None:
    """Returns the rows of a file that is one JSON array or one JSON object of lists, and None for JSON Lines."""
    if _ARRAY_START.match(_read_prefix(path)):
        return load_json(path, object_pairs_hook=_build_object_or_error)
    if ".jsonl" in path.suffixes:
        return None
    with open_text(path) as file:
        first_lines = list(islice(filter(None, map(str.strip, file)), 2))
    if len(first_lines) > 1 and first_lines[0].endswith("}"):
        return None
    try:
        document = load_json(path, object_pairs_hook=_build_object_or_error)
    except DataError:  # Reading by line reports the cause.
        return None
    if not isinstance(document, dict):
        return None
    if columns.has_modality(list(document)):
        return transpose_columns(document)
    return extract_rows(document, columns.table_name)


def read_json(path: Path, columns: ColumnResolver) -> Iterator[CellBatch]:
    rows = _load_document_rows(path, columns)
    if rows is None:
        return read_objects(partial(_parse_lines, path), columns)
    return read_objects(partial(enumerate, rows, 1), columns)
