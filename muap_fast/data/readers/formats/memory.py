"""Reads the in-memory tables of a Python caller, without importing pandas, Polars or datasets."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from muap_fast.data.readers.cells import FLOAT_INTEGER_LIMIT, restore_integer
from muap_fast.data.readers.columns import Column, ColumnResolver
from muap_fast.data.readers.formats.arrow import read_arrow_table
from muap_fast.data.readers.formats.batch import ROWS_PER_BATCH, CellBatch
from muap_fast.data.readers.formats.json_rows import read_objects
from muap_fast.errors import DataError


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """`value` cannot be an instance of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _is_data_frame(value: object) -> bool:
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "polars", "DataFrame")


def _is_table(value: object) -> bool:
    return (
        _is_data_frame(value)
        or _is_instance(value, "datasets", "Dataset")
        or isinstance(value, pa.Table | pa.RecordBatch)
    )


def is_in_memory_data(value: object) -> bool:
    """Whether `value` is a table, or a mapping from splits to tables."""
    return _is_table(value) or (isinstance(value, Mapping) and any(map(_is_table, value.values())))


def _restore_integers(values: list[Any], column: Column, table_name: str) -> list[Any]:
    """Converts the integral floats in `values`. Raises DataError if an id or an image name has lost digits."""
    is_identifier = column.role in ("id", "image")
    if is_identifier and any(isinstance(value, float) and abs(value) >= FLOAT_INTEGER_LIMIT for value in values):
        raise DataError(
            f"the {column.role} column of {table_name} holds long numbers as floats, which have lost their last "
            "digits. Load it as text, as with pandas' dtype=str"
        )
    return list(map(restore_integer, values))


def _read_data_frame(frame: Any, columns: ColumnResolver) -> Iterator[CellBatch]:
    """Does not convert `frame` to Arrow, which cannot hold a column of PIL images, or of both paths and bytes."""
    is_pandas = _is_instance(frame, "pandas", "DataFrame")
    if is_pandas:
        # set_index("id") moves the ids out of the columns.
        index_names = [name for name in frame.index.names if name and name not in frame.columns]
        if index_names:
            frame = frame.reset_index(index_names)
    column_indices = columns.resolve_header(list(map(str, frame.columns)))
    series_by_column = {
        column: frame.iloc[:, index].iloc if is_pandas else frame[:, index] for column, index in column_indices.items()
    }
    for start in range(0, len(frame), ROWS_PER_BATCH):
        stop = min(start + ROWS_PER_BATCH, len(frame))
        cells: dict[Column, Sequence[Any]] = {
            column: _restore_integers(series[start:stop].to_list(), column, columns.table_name)
            for column, series in series_by_column.items()
            if not columns.is_discarded(column)
        }
        yield CellBatch(range(start + 1, stop + 1), cells)


def _convert_hugging_face_dataset(dataset: Any, table_name: str) -> pa.Table:
    if dataset.format["type"] == "custom":
        raise DataError(
            f"{table_name} has a transform, which isn't run here: apply it with map(), or drop it with "
            "with_format(None)"
        )
    table = dataset.with_format("arrow")[:]  # Slicing applies shuffle() and select() without copying.
    return table.replace_schema_metadata(dataset.features.arrow_schema.metadata)


def read_in_memory_table(table: Any, columns: ColumnResolver, inline_images: bool) -> Iterator[CellBatch]:
    if _is_data_frame(table):
        return _read_data_frame(table, columns)
    if _is_instance(table, "datasets", "Dataset"):
        return read_arrow_table(_convert_hugging_face_dataset(table, columns.table_name), columns, inline_images)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return read_arrow_table(pa.table(table), columns, inline_images)
    if isinstance(table, list) and (not table or isinstance(table[0], Mapping)):
        return read_objects(partial(enumerate, table, 1), columns)
    raise DataError(
        f"{columns.table_name} is no table. Give a path, a pandas or Polars DataFrame, an Arrow table, a Hugging Face "
        "Dataset or a list of dicts; collect a lazy or streamed one first"
    )
