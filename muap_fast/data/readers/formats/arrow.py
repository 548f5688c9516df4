"""Reads Parquet files, Arrow files and Arrow tables. Rows refer to their images, which are read when decoded."""

import json
import os
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from muap_fast.data.readers.columns import Column, ColumnResolver
from muap_fast.data.readers.formats.batch import ROWS_PER_BATCH, CellBatch
from muap_fast.data.readers.profile import UNUSED
from muap_fast.errors import DataError
from muap_fast.modalities.image.sources import MemoryImage, StoredImage

# Creates the reference to an image of one column, from its row index and its size in bytes.
type ImageReferenceFactory = Callable[[int, int], StoredImage | MemoryImage]

_SCALAR_TYPE_CHECKS = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_string_view,
    pa.types.is_dictionary,
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
)


@contextmanager
def _convert_read_errors(table_name: str | Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"can't read {table_name}: {error}") from None


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _map_arrow_file(path: Path) -> pa.Table:
    """Memory-maps `path`, which has Arrow's file format (as MPVR writes) or its stream format (Hugging Face)."""
    source = pa.memory_map(str(path))
    is_file_format = source.read_at(6, 0) == b"ARROW1"
    reader = pa.ipc.open_file(source) if is_file_format else pa.ipc.open_stream(source)
    return reader.read_all()


def _iterate_record_batches(path: Path, column_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    if _is_parquet(path):
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield from file.iter_batches(ROWS_PER_BATCH, columns=column_names, use_threads=False)
    else:
        table = _map_arrow_file(path).select(column_names)
        table.validate(full=True)
        yield from table.to_batches(ROWS_PER_BATCH)


def _is_list_array(values: pa.Array) -> bool:
    return isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _extract_image_bytes(images: pa.Array) -> pa.Array | None:
    """Returns the binary array in `images`, or None if there is none.

    An element of `images` is bytes, Hugging Face's {bytes, path}, or a list of either, whose first item is used.
    """
    if _is_list_array(images):
        is_non_empty = pc.greater(pc.list_value_length(images), 0)
        images = pc.list_element(pc.if_else(is_non_empty, images, None), 0)
    if pa.types.is_struct(images.type) and "bytes" in images.type.names:
        images = pc.struct_field(images, "bytes")
    return images if pa.types.is_binary(images.type) or pa.types.is_large_binary(images.type) else None


def _read_image(images: pa.ChunkedArray, row_index: int) -> bytes:
    image_bytes: Any = _extract_image_bytes(images.slice(row_index, 1).combine_chunks())
    return bytes(image_bytes[0].as_py())


class ImageColumn:
    """The encoded images in the column `name` of the file `path`. Implements `StoredColumn`."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.real_path = str(path.resolve())
        self.status = path.stat()
        self._lock = threading.Lock()
        self._mapped_column: pa.ChunkedArray | None = None  # of an Arrow file
        self._offsets: Sequence[int] = ()  # of a Parquet file: [rows + 1] byte offsets in `_temporary_file`

    def read(self, row_index: int) -> bytes:
        with self._lock, _convert_read_errors(self.path):
            if not _is_parquet(self.path):
                if self._mapped_column is None:
                    self._mapped_column = _map_arrow_file(self.path)[self.name]
                return _read_image(self._mapped_column, row_index)
            if not self._offsets:
                self._copy_to_temporary_file()
        start, stop = self._offsets[row_index], self._offsets[row_index + 1]
        return os.pread(self._temporary_file.fileno(), stop - start, start)

    def _copy_to_temporary_file(self) -> None:
        """Parquet has no random access, so the images are concatenated in a file that has."""
        self._temporary_file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the column)
        weakref.finalize(self, self._temporary_file.close)
        offsets = array("q", [0])
        for record_batch in _iterate_record_batches(self.path, [self.name]):
            for image in _extract_image_bytes(record_batch[0]) or ():
                size = self._temporary_file.write(image.as_py() or b"")
                offsets.append(offsets[-1] + size)
        self._temporary_file.flush()
        self._offsets = offsets


def _convert_image_cells(images: pa.Array, first_index: int, make_reference: ImageReferenceFactory) -> list[Any]:
    """Returns `images` as Python values, with references instead of bytes. `first_index` is the first row's index."""
    image_bytes = _extract_image_bytes(images)
    if image_bytes is None:
        return list(images.to_pylist())
    sizes = pc.binary_length(image_bytes).to_pylist()
    list_lengths = pc.list_value_length(images).to_pylist() if _is_list_array(images) else None
    cells = []
    for offset, size in enumerate(sizes):
        if not size:  # The cell is empty, or holds a path.
            cells.append(images[offset].as_py())
        elif list_lengths is None:
            cells.append(make_reference(first_index + offset, size))
        else:  # Only the first image is used. The length is kept so that the log counts the cells with several.
            cells.append([make_reference(first_index + offset, size)] * list_lengths[offset])
    return cells


def _read_class_names(schema: pa.Schema, names_by_column: Mapping[Column, str]) -> dict[Column, list[str]]:
    """Returns the class names of each column that `schema` declares as a Hugging Face ClassLabel or a list of them."""
    class_names = {}
    for column, name in names_by_column.items():
        with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):  # no such metadata
            feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            class_names[column] = list(map(str, feature["names"]))
    return class_names


def _is_scalar_type(data_type: pa.DataType) -> bool:
    return any(check(data_type) for check in _SCALAR_TYPE_CHECKS)


def _can_profile_column(schema: pa.Schema, name: str) -> bool:
    """Whether exactly one column has `name`, and it holds strings, numbers or booleans, or structs of those."""
    indices = schema.get_all_field_indices(name)
    if len(indices) != 1:
        return False
    data_type = schema.field(indices[0]).type
    if pa.types.is_struct(data_type):
        return all(_is_scalar_type(field.type) for field in data_type)
    return _is_scalar_type(data_type)


def _read_batches(
    schema: pa.Schema,
    columns: ColumnResolver,
    read_record_batches: Callable[[list[str]], Iterable[pa.RecordBatch]],
    create_reference_factory: Callable[[str], ImageReferenceFactory] | None,
) -> Iterator[CellBatch]:
    """`read_record_batches` takes column names, and `create_reference_factory` takes the image column's name.

    If `create_reference_factory` is None, cells hold the bytes of their images.
    """
    names_by_column = {}
    for column, index in columns.resolve_header(schema.names).items():
        name = schema.names[index]
        if column.role != UNUSED or _can_profile_column(schema, name):
            names_by_column[column] = name
    reference_factories = {
        column: create_reference_factory(name)
        for column, name in names_by_column.items()
        if create_reference_factory and column.role == "image" and column not in columns.field_paths
    }
    class_names = _read_class_names(schema, names_by_column)

    first_index = 0
    for record_batch in read_record_batches(list(dict.fromkeys(names_by_column.values()))):
        cells: dict[Column, Sequence[Any]] = {}
        for column, name in names_by_column.items():
            if column in reference_factories:
                cells[column] = _convert_image_cells(record_batch[name], first_index, reference_factories[column])
            elif not columns.is_discarded(column):
                cells[column] = record_batch[name].to_pylist()
        yield CellBatch(range(first_index + 1, first_index + len(record_batch) + 1), cells, class_names=class_names)
        first_index += len(record_batch)


def read_arrow_file(path: Path, columns: ColumnResolver, inline_images: bool) -> Iterator[CellBatch]:
    """Reads the Parquet or Arrow file `path`. With `inline_images`, cells hold bytes and not references."""

    def create_reference_factory(column_name: str) -> ImageReferenceFactory:
        return partial(StoredImage, ImageColumn(path, column_name))

    with _convert_read_errors(path):
        schema = pq.read_schema(path) if _is_parquet(path) else _map_arrow_file(path).schema
        read_record_batches = partial(_iterate_record_batches, path)
        yield from _read_batches(
            schema, columns, read_record_batches, None if inline_images else create_reference_factory
        )


def read_arrow_table(table: pa.Table, columns: ColumnResolver, inline_images: bool) -> Iterator[CellBatch]:
    """Reads the in-memory `table`. With `inline_images`, cells hold bytes and not references."""

    def create_reference_factory(column_name: str) -> ImageReferenceFactory:
        images = table[column_name]
        return lambda row_index, _size: MemoryImage(partial(_read_image, images, row_index))

    def read_record_batches(column_names: list[str]) -> Iterable[pa.RecordBatch]:
        return table.select(column_names).to_reader(ROWS_PER_BATCH)

    with _convert_read_errors(columns.table_name):
        yield from _read_batches(
            table.schema, columns, read_record_batches, None if inline_images else create_reference_factory
        )
