"""The common output of all formats: batches of rows, stored by column."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from muap_fast.data.readers.columns import Column
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind

ROWS_PER_BATCH = 256
EMPTY_ROW_CAUSE = Cause(CauseKind.NO_MODALITY, "the row is empty")

# A line number with the cells of its row, or with the cause of a row that cannot be read. None is an empty row.
type Record = tuple[int, Sequence[Any] | Cause | None]


@dataclass
class CellBatch:
    """Consecutive rows of a table, stored by column.

    Cells are Python values, because a column of JSON, of a sheet or of a data frame may mix types.
    """

    lines: Sequence[int]  # from 1; row numbers in a source that has no lines
    cells: dict[Column, Sequence[Any]]
    errors_by_index: dict[int, Cause] = field(default_factory=dict)
    class_names: Mapping[Column, Sequence[str]] = field(default_factory=dict)  # of Hugging Face ClassLabel columns

    def get_columns(self, role: str) -> list[Sequence[Any]]:
        """Returns the cells of each column of `role`."""
        return [cells for column, cells in self.cells.items() if column.role == role]


def make_unreadable_record(line: int, detail: str) -> Record:
    return line, Cause(CauseKind.UNREADABLE_ROW, detail)


def _filter_empty_rows(records: Iterable[Record], has_id_column: bool) -> Iterator[tuple[int, Sequence[Any] | Cause]]:
    """Drops the empty rows, except those on which the index of a later row, and therefore its id, depends."""
    pending_lines: list[int] = []
    for line, cells in records:
        if cells is None:
            if not has_id_column:
                pending_lines.append(line)
            continue
        if pending_lines:
            for empty_line in pending_lines:
                yield empty_line, EMPTY_ROW_CAUSE
            pending_lines = []
        yield line, cells


def group_into_batches(records: Iterable[Record], column_indices: Mapping[Column, int]) -> Iterator[CellBatch]:
    """Transposes `records` to batches. `column_indices` holds the index of each column in a record's cells."""
    cell_count = max(column_indices.values()) + 1
    has_id_column = any(column.role == "id" for column in column_indices)
    lines: list[int] = []
    flat_cells: list[Any] = []  # A list for each row would make the garbage collector run twice as often.
    errors_by_index: dict[int, Cause] = {}

    def build_batch() -> CellBatch:
        cells: dict[Column, Sequence[Any]] = {
            column: flat_cells[index::cell_count] for column, index in column_indices.items()
        }
        return CellBatch(lines, cells, errors_by_index)

    try:
        for line, cells in _filter_empty_rows(records, has_id_column):
            if isinstance(cells, Cause):
                errors_by_index[len(lines)] = cells
                cells = [None] * cell_count
            lines.append(line)
            flat_cells += cells if len(cells) == cell_count else cells[:cell_count]
            if len(lines) == ROWS_PER_BATCH:
                yield build_batch()
                lines = []
                flat_cells = []
                errors_by_index = {}
    except DataError:
        yield build_batch()  # so that a streaming consumer encounters errors in the order of the file
        raise
    yield build_batch()
