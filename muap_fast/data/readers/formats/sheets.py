"""Reads Excel workbooks with openpyxl. Each cell but a feature's float becomes the text of a CSV export."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from muap_fast.data.readers.cells import restore_integer
from muap_fast.data.readers.columns import ColumnResolver
from muap_fast.data.readers.formats.batch import CellBatch, group_into_batches
from muap_fast.data.readers.formats.header import MAX_HEADER_OFFSET, align_rows_with_header, find_header_index
from muap_fast.data.readers.profile import TextRow
from muap_fast.errors import DataError, MuapError


class _Sheet(NamedTuple):
    title: str
    header: list[str]
    rows: Iterator[TextRow]  # below the header


class _FloatText(str):
    """The text of a cell that the workbook stores as a number with decimals."""

    __slots__ = ()


def _restore_feature_floats(batch: CellBatch) -> CellBatch:
    """As a text, the number 1.125 would be 1125 in a feature column that has decimal commas."""
    for column, cells in batch.cells.items():
        convert = float if column.role == "feature" else str
        batch.cells[column] = [convert(cell) if isinstance(cell, _FloatText) else cell for cell in cells]
    return batch


def _format_cell(cell: Any) -> str:
    value = restore_integer(cell.value)
    if isinstance(value, str):
        return unescape(value)  # Excel stores a carriage return as _x000D_.
    if type(value) is int and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))  # The number 7 in the format 000 is the id 007.
    if isinstance(value, float):
        return _FloatText(value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _select_cell(value_cell: Any, formula_cell: Any) -> Any:
    """A library that writes "=..." stores no result. Such a cell is nearly always a text, and is never empty."""
    has_no_result = value_cell.value is None and value_cell.data_type == "n"
    return formula_cell if has_no_result else value_cell


def _iterate_rows(value_sheet: Any, formula_sheet: Any) -> Iterator[TextRow]:
    """Yields the rows from the first non-empty one. `formula_sheet` is `value_sheet` with formulas for results."""
    # Some writers declare too small a range.
    value_sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    has_started = False
    row_pairs = zip(value_sheet.iter_rows(), formula_sheet.iter_rows(), strict=True)
    for line, (value_row, formula_row) in enumerate(row_pairs, 1):
        cells = [_format_cell(_select_cell(*pair)) for pair in zip(value_row, formula_row, strict=True)]
        if "".join(cells).strip():
            has_started = True
            yield line, cells
        elif has_started:
            yield line, None


def _open_sheet(title: str, rows: Iterator[TextRow], columns: ColumnResolver) -> _Sheet | None:
    """Reads `rows` up to the header. Returns None for an empty sheet."""
    leading_rows = list(islice(rows, MAX_HEADER_OFFSET))
    filled_rows = [(offset, cells) for offset, (_, cells) in enumerate(leading_rows) if cells]
    if not filled_rows:
        return None
    header_offset, header = filled_rows[find_header_index([cells for _, cells in filled_rows], columns)]
    return _Sheet(title, header, chain(leading_rows[header_offset + 1 :], rows))


def _read_sample_sheet(path: Path, columns: ColumnResolver, stack: ExitStack) -> Iterator[CellBatch]:
    """Reads the visible sheet that has an image or text column, or else the first that is not empty."""
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        values = stack.enter_context(closing(load_workbook(path, read_only=True, data_only=True)))
        formulas = stack.enter_context(closing(load_workbook(path, read_only=True, data_only=False)))
    sheets = []
    for worksheet in values.worksheets:
        if worksheet.sheet_state == "visible":
            rows = _iterate_rows(worksheet, formulas[worksheet.title])
            if sheet := _open_sheet(worksheet.title, rows, columns):
                sheets.append(sheet)
    if not sheets:
        return
    sample_sheets = [sheet for sheet in sheets if columns.has_modality(sheet.header)]
    if len(sample_sheets) > 1:
        titles = ", ".join(sheet.title for sheet in sample_sheets)
        raise DataError(
            f"{path} has samples on several sheets ({titles}): save each as a separate file, or hide all but one"
        )
    _, header, rows = (sample_sheets or sheets)[0]
    column_indices = columns.resolve_header(header)
    batches = group_into_batches(align_rows_with_header(header, rows, "give the last ones a header"), column_indices)
    yield from map(_restore_feature_floats, batches)


def read_workbook(path: Path, columns: ColumnResolver) -> Iterator[CellBatch]:
    try:
        with ExitStack() as stack:
            yield from _read_sample_sheet(path, columns, stack)
    except (MuapError, MemoryError):
        raise
    except Exception as error:  # openpyxl propagates whatever its zip and XML parsers raise
        raise DataError(f"can't read {path} as an Excel workbook: {error}") from None
