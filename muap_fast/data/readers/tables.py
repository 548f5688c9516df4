"""Reads a table of samples, from a file of any supported format or from memory."""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from muap_fast.config.data import TableOptions
from muap_fast.data.readers.captions import find_caption_file, read_caption
from muap_fast.data.readers.cells import INDICATOR_VALUES, decode_class_label
from muap_fast.data.readers.columns import OPTIONAL_ROLES, Column, ColumnResolver, PreferredColumns, normalize_name
from muap_fast.data.readers.file_names import (
    ARROW_SUFFIXES,
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    SUPPORTED_FORMATS,
    get_table_suffix,
)
from muap_fast.data.readers.formats.arrow import read_arrow_file
from muap_fast.data.readers.formats.batch import CellBatch
from muap_fast.data.readers.formats.delimited import read_delimited
from muap_fast.data.readers.formats.json_rows import is_json_text, read_json
from muap_fast.data.readers.formats.memory import read_in_memory_table
from muap_fast.data.readers.image_cells import ImageResolver
from muap_fast.data.readers.image_directory import infer_image_directory, list_relative_image_names, resolve_image_root
from muap_fast.data.readers.nested import get_field, split_fields
from muap_fast.data.readers.profile import AFTER_LABEL, UNUSED, TableProfile
from muap_fast.data.readers.rows import Row, convert_batches
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.errors import DataError
from muap_fast.runtime.console import logger


def _move_unused_cells_to_profile(batch: CellBatch, columns: ColumnResolver, profile: TableProfile) -> None:
    """Moves the cells that no role reads, including the other fields of objects. Call it before `_extract_fields`."""
    unused_cells: dict[str, Sequence[Any]] = {}
    used_fields = {f"{columns.matched_names[column]}.{path[0]}" for column, path in columns.field_paths.items()}
    for column in list(batch.cells):
        column_name = column.explicit_name or ""
        if column.role == AFTER_LABEL:
            profile.values_after_label[column_name] += batch.cells.pop(column)
        elif column.role == UNUSED:
            column_cells = batch.cells.pop(column)
            if cells_by_field := split_fields(column_name, column_cells):
                unused_cells.update(cells_by_field)
            else:
                unused_cells[column_name] = column_cells
        elif column in columns.field_paths:
            for field_name, cells in split_fields(columns.matched_names[column], batch.cells[column]).items():
                if normalize_name(field_name) not in used_fields:
                    profile.unused_columns[field_name] = None
                    unused_cells[field_name] = cells
    profile.add_batch(batch.lines, unused_cells)


def _extract_fields(batch: CellBatch, columns: ColumnResolver) -> set[Column]:
    """Replaces the cells of each column with a dotted name by that field. Returns the columns that have a value."""
    for column, path in columns.field_paths.items():
        batch.cells[column] = [get_field(cell, path) for cell in batch.cells[column]]
    return {column for column in columns.field_paths if any(cell is not None for cell in batch.cells[column])}


def _require_fields(columns: ColumnResolver, columns_with_values: set[Column]) -> None:
    for column, path in columns.field_paths.items():
        if column not in columns_with_values and column.role not in OPTIONAL_ROLES:
            raise DataError(
                f"{columns.table_name} has no field {'.'.join(path)!r} in the column "
                f"{columns.matched_names[column]!r} (--{column.role}-column)"
            )


def _add_captions(batch: CellBatch, resolver: ImageResolver) -> bool:
    """Makes the caption files of the images in `batch` its text column. Returns whether there are any."""
    resolver = copy(resolver)  # so that the cells with several images are not counted twice

    def find_file(cell: Any) -> str | None:
        image = resolver.resolve_cell(cell) if isinstance(cell, str | int) else None
        return find_caption_file(image, os.path.isfile) if isinstance(image, str) else None

    caption_files = [find_file(cell) for cell in batch.get_columns("image")[0]]
    if not any(caption_files):
        return False
    batch.cells = {column: cells for column, cells in batch.cells.items() if column.role != "text"}
    batch.cells[Column("text")] = [read_caption(Path(file)) if file else None for file in caption_files]
    return True


@dataclass
class TableReader:
    """Converts tables to `Row`s. `options` selects the column of each role, such as the text or the label."""

    options: TableOptions
    inline_images: bool = False  # Rows hold the bytes of their images, as streaming needs, and not references.
    preferred_columns: PreferredColumns = field(default_factory=dict)
    use_class_names: bool = False  # A ClassLabel in the label column is read as its names.
    class_order: dict[str, int] = field(default_factory=dict)  # receives the index of each of those names
    profiles: dict[str, TableProfile] | None = None  # unless None, receives the profile of each table by its name

    def read_rows(self, source: Any, table_name: str = "") -> Iterator[Row]:
        """Yields the rows of `source`, a Path or an in-memory table that messages call `table_name`.

        An error in the table as a whole raises DataError. An error in one row is that row's `read_error`.
        """
        table_name = table_name or str(source)
        rules = get_reader_rules(self.options)
        image_root = resolve_image_root(table_name, self.options)
        resolver = ImageResolver(image_root, rules, inline_images=self.inline_images)
        profile = None if self.profiles is None else TableProfile()
        columns = ColumnResolver(table_name, self.options, self.preferred_columns, profile)

        # An in-memory table is unrelated to an images/ in the working directory.
        should_infer_directory = isinstance(source, Path) or bool(self.options.image_dir)
        should_read_captions = rules.reads_captions and self.options.text_column is None
        columns_with_values: set[Column] = set()
        row_count = 0
        for batch in self._read_batches(source, columns):
            is_first_batch = row_count == 0
            self._decode_class_labels(batch, is_first_batch)
            if profile is not None:
                _move_unused_cells_to_profile(batch, columns, profile)
            columns_with_values |= _extract_fields(batch, columns)
            if should_infer_directory and (image_columns := batch.get_columns("image")):
                image_names = list_relative_image_names(list(chain(*image_columns)))
                if image_names:
                    resolver.directory = infer_image_directory(image_root, table_name, image_names, rules)
                    should_infer_directory = False
            if should_read_captions and all(column.role != "text" for column in columns.matched_names):
                has_captions = _add_captions(batch, resolver)
                if is_first_batch and not has_captions:
                    should_read_captions = False
            has_plots = "plots" in columns.matched_names.values() or getattr(self.options, "plots", None) == "all"
            yield from convert_batches(
                table_name, [batch], resolver.resolve_cell, self.options, first_index=row_count, has_plots=has_plots
            )
            row_count += len(batch.lines)

        if row_count == 0:
            raise DataError(f"{table_name} has no rows")
        _require_fields(columns, columns_with_values)
        if self.profiles is not None and profile is not None:
            self.profiles[table_name] = profile
        if resolver.multi_image_cell_count:
            logger.info(
                f"{table_name}: of several images in a cell, the first is used "
                f"({resolver.multi_image_cell_count:,} of {row_count:,} rows)"
            )

    def _read_batches(self, source: Any, columns: ColumnResolver) -> Iterator[CellBatch]:
        if not isinstance(source, Path):
            return read_in_memory_table(source, columns, self.inline_images)
        if source.is_dir():
            raise DataError(f"{source} is a directory, not a table")
        if not source.is_file():
            raise DataError(f"{source} doesn't exist")
        suffix = get_table_suffix(source.name).removesuffix(".gz")
        if suffix in JSON_SUFFIXES or (suffix == ".txt" and is_json_text(source)):
            return read_json(source, columns)
        if suffix in DELIMITED_SUFFIXES:
            return read_delimited(source, columns, self.options.check_quotes)
        if suffix in ARROW_SUFFIXES:
            return read_arrow_file(source, columns, self.inline_images)
        if suffix == ".xlsx":
            from muap_fast.data.readers.formats.sheets import read_workbook  # openpyxl is slow to import

            return read_workbook(source, columns)
        raise DataError(f"{source} is not a table that can be read: save it as {SUPPORTED_FORMATS}")

    def _decode_class_labels(self, batch: CellBatch, is_first_batch: bool) -> None:
        """Replaces the integers of each ClassLabel column in `batch` by their names, where its role needs names."""
        has_indicator_columns = len(batch.get_columns("label")) > 1
        for column, class_names in batch.class_names.items():
            if column.role != "label":
                should_decode = column.role in ("text", "feature", "split", UNUSED)
            elif has_indicator_columns:
                should_decode = all(name.lower() in INDICATOR_VALUES for name in class_names)  # "yes" may be 0
            else:
                should_decode = self.use_class_names
                if should_decode and is_first_batch:
                    for name in class_names:
                        self.class_order.setdefault(name, len(self.class_order))
            if should_decode:
                batch.cells[column] = [decode_class_label(class_names, cell) for cell in batch.cells[column]]
