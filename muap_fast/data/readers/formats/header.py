"""Finds the header of a delimited file or a sheet, and aligns the rows with it."""

from collections.abc import Iterable, Iterator, Sequence

from muap_fast.data.readers.columns import ColumnResolver
from muap_fast.data.readers.formats.batch import Record, make_unreadable_record
from muap_fast.data.readers.profile import TextRow

MAX_HEADER_OFFSET = 30  # the number of rows that are searched for the header


def find_header_index(rows: Sequence[Sequence[str]], columns: ColumnResolver) -> int:
    """Returns the index of the header in a table's first non-empty `rows`. A title or notes may precede it."""
    known_counts = [len(columns.find_indices(row)) if columns.has_modality(row) else 0 for row in rows]
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    for index, known_count in enumerate(known_counts):
        if known_count > 1:
            return index
    for index, filled_count in enumerate(filled_counts):
        # A row with one known name may also be a sample whose cell is the word `text`.
        is_widest_so_far = filled_count > max(filled_counts[:index], default=-1)
        if known_counts[index] and (is_widest_so_far or filled_count == 1):
            return index
    # No name is known. The error message lists the first row that is not a title.
    return next((index for index, filled_count in enumerate(filled_counts) if filled_count > 1), 0)


def align_rows_with_header(header: list[str], rows: Iterable[TextRow], extra_cells_hint: str) -> Iterator[Record]:
    """Pads the `rows` that are shorter than `header`. A repeated header or a row with extra cells is unreadable."""
    column_count = len(header)
    for line, cells in rows:
        if cells is None or (len(cells) == column_count and cells != header):
            yield line, cells
        elif len(cells) > column_count and "".join(cells[column_count:]).strip():
            yield make_unreadable_record(line, f"{len(cells)} cells under {column_count} columns; {extra_cells_hint}")
        elif cells == header:
            yield make_unreadable_record(line, "the header again")
        else:  # Spreadsheets may omit a row's trailing empty cells.
            yield line, cells + [""] * (column_count - len(cells))
