"""Two stray quotes merge the rows between them into one valid CSV row. This distinguishes it from a multiline text."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from muap_fast.data.readers.file_names import IMAGE_NAME
from muap_fast.data.readers.formats import csv_reader
from muap_fast.data.readers.formats.text import open_text

SAMPLED_ROW_COUNT = 1000
_PUNCTUATION = re.compile(r"[,;|](?!\S)")


def _get_cell_pattern(cell: str) -> str:
    """Returns a key that is equal for all image names, and for ids that differ only in their digits."""
    cell = cell.strip()
    return ".jpg" if IMAGE_NAME.fullmatch(cell) else re.sub(r"\d+", "0", cell)


class MergedRowDetector:
    """For the delimited file `path`, whose header has `column_count` cells and follows `skipped_line_count` lines."""

    def __init__(self, path: Path, delimiter: str, column_count: int, skipped_line_count: int) -> None:
        self.column_count = column_count
        self._path = path
        self._delimiter = delimiter
        self._skipped_line_count = skipped_line_count

    def is_merged_row(self, cells: list[str]) -> bool:
        """Whether the `cells` of a row that spans several lines appear to be several rows."""
        if self.column_count == 1:
            return False
        content = "\n".join(cells)
        quoted_delimiter_count = content.count(self._delimiter)
        if not self._allows_space_after_delimiter:
            quoted_delimiter_count -= content.count(f"{self._delimiter} ")
        # Two merged rows have this many cells, because the line break joins a cell of each.
        if quoted_delimiter_count + max(len(cells), self.column_count) < 2 * self.column_count - 1:
            return False
        if self._has_majority_of_full_rows(cells):
            return True
        return any(
            self._contains_other_columns(column_index, cell)
            for column_index, cell in enumerate(cells[: self.column_count])
            if "\n" in cell
        )

    @cached_property
    def _patterns_by_column(self) -> dict[int, set[str]]:
        """The cell patterns in the first rows, by column index."""
        patterns = defaultdict(set)
        with open_text(self._path, self._skipped_line_count) as file, suppress(csv_reader.Error):
            reader = csv_reader.reader(file, delimiter=self._delimiter, skipinitialspace=True)
            for cells in islice(reader, SAMPLED_ROW_COUNT):
                for column_index, cell in enumerate(cells):
                    patterns[column_index].add(_get_cell_pattern(cell))
        return patterns

    @cached_property
    def _allows_space_after_delimiter(self) -> bool:
        """Whether a delimiter that precedes a space may separate cells. Otherwise it is punctuation."""
        if self._delimiter == "\t":
            return True
        with open_text(self._path, self._skipped_line_count) as file:
            header_line = next(line for line in file if line.strip())
        return f"{self._delimiter} " in header_line

    @cached_property
    def _cell_boundary(self) -> re.Pattern[str]:
        """Matches a delimiter that separates cells, which the comma in 1,000 does not."""
        pattern = r"(?!(?<=\d),\d{3}\b)" + re.escape(self._delimiter)
        if not self._allows_space_after_delimiter:
            pattern += "(?! )"
        return re.compile(pattern)

    def _has_majority_of_full_rows(self, cells: list[str]) -> bool:
        """Whether most lines of `cells` have as many delimiters as the header."""
        content = self._delimiter.join(_PUNCTUATION.sub("", cell) for cell in cells)
        lines = [line for line in content.split("\n") if line.strip()]
        full_row_count = sum(line.count(self._delimiter) == self.column_count - 1 for line in lines)
        # One comma in a text of two lines is too common to be evidence.
        min_count = 2 if self._delimiter == "\t" or self.column_count > 2 else 3
        return full_row_count >= min_count and 2 * full_row_count > len(lines)

    def _contains_other_columns(self, column_index: int, cell: str) -> bool:
        """Whether the first line of `cell` ends as a row would, or its last line starts as one."""
        first_line_cells = self._cell_boundary.split(cell.partition("\n")[0])
        last_line_cells = self._cell_boundary.split(cell.rpartition("\n")[2])
        if len(first_line_cells) < self.column_count - column_index or len(last_line_cells) <= column_index:
            return False
        # Each pairs a column index with the cell that this column would have.
        preceding_cells = enumerate(last_line_cells[:column_index])
        following_cells = zip(range(self.column_count - 1, column_index, -1), reversed(first_line_cells), strict=False)
        return any(
            other_cell.strip() and _get_cell_pattern(other_cell) in self._patterns_by_column[index]
            for index, other_cell in (*preceding_cells, *following_cells)
        )
