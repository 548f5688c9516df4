"""Reads CSV and TSV files with Python's csv reader.

Arrow's reader reports no line numbers, and silently reads an unclosed quote as a text up to the end of the file.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from muap_fast.data.bad_rows import MAX_LISTED_PER_CATEGORY
from muap_fast.data.readers.columns import Column, ColumnResolver
from muap_fast.data.readers.formats import csv_reader
from muap_fast.data.readers.formats.batch import CellBatch, group_into_batches
from muap_fast.data.readers.formats.header import MAX_HEADER_OFFSET, align_rows_with_header, find_header_index
from muap_fast.data.readers.formats.merged_rows import MergedRowDetector
from muap_fast.data.readers.formats.text import make_encoding_error, open_text
from muap_fast.data.readers.profile import AFTER_LABEL, TextRow
from muap_fast.errors import DataError

MAX_LABEL_SHIFT = 3  # the number of columns after the label column that are profiled
_DELIMITERS = ",;\t|"
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)


class QuotingError(DataError):
    """A delimited file has a stray or unclosed quote."""


class Dialect(NamedTuple):
    delimiter: str
    skipped_line_count: int = 0  # the lines above the header
    quoting: int = csv.QUOTE_MINIMAL

    def create_reader(self, lines: Iterable[str], *, strict: bool) -> Any:
        return csv_reader.reader(
            lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict, quoting=self.quoting
        )


class _InvalidRow(NamedTuple):
    first_line: int
    last_line: int
    message: str


def _require_field_limit(path: Path, dialect: Dialect, invalid_rows: Sequence[_InvalidRow]) -> None:
    """Raises DataError if one of `invalid_rows` has a cell over the length limit.

    The csv module has one exception class for that and for broken quoting. A non-strict reader accepts any quoting,
    so the length is the cause if that reader fails too.
    """
    with open_text(path) as file:
        consumed_count = 0
        for row in invalid_rows:
            lines = islice(file, row.first_line - 1 - consumed_count, row.last_line - consumed_count)
            try:
                deque(dialect.create_reader(lines, strict=False), maxlen=0)
            except csv_reader.Error:
                raise DataError(
                    f"{path}, line {row.first_line}: a cell is longer than the limit of "
                    f"{csv_reader.MAX_FIELD_LENGTH:,} characters. If no quote is left open there, shorten it, or save "
                    "the table as .jsonl or .parquet"
                ) from None
            consumed_count = row.last_line


def _make_quoting_error(path: Path, invalid_rows: Sequence[_InvalidRow]) -> QuotingError:
    listed_rows = invalid_rows[:MAX_LISTED_PER_CATEGORY]
    lines = [f"{path}, line {row.first_line}: {row.message}" for row in listed_rows]
    if len(invalid_rows) > len(listed_rows):
        lines.append(f"and {len(invalid_rows) - len(listed_rows):,} more")
    lines.append("Quote each such cell as a whole, and double the quotes inside it")
    return QuotingError("\n".join(lines))


def read_delimited_rows(path: Path, dialect: Dialect, check_quotes: bool) -> Iterator[TextRow]:
    """Yields the rows of `path` from the first non-empty one.

    After a row with broken quoting, the remaining rows are read only to list every such row in a QuotingError. With
    `check_quotes`, that includes rows that two stray quotes have merged.
    """
    skipped_line_count = dialect.skipped_line_count
    invalid_rows: list[_InvalidRow] = []
    detector: MergedRowDetector | None = None  # created at the first non-empty row
    with open_text(path, skipped_line_count) as file:
        reader = dialect.create_reader(file, strict=True)
        first_line = skipped_line_count + 1
        while True:  # The reader resumes at the next line after an error.
            try:
                for cells in reader:
                    last_line = skipped_line_count + reader.line_num
                    if "".join(cells).strip():
                        if detector is None:
                            detector = MergedRowDetector(path, dialect.delimiter, len(cells), skipped_line_count)
                        if last_line > first_line and check_quotes and detector.is_merged_row(cells):
                            message = (
                                f"a quote opens here and closes on line {last_line}, around what look like whole rows; "
                                "if it is one text, pass --no-check-quotes"
                            )
                            invalid_rows.append(_InvalidRow(first_line, last_line, message))
                        if not invalid_rows:
                            yield first_line, cells
                    elif detector and not invalid_rows and (len(cells) > 1 or detector.column_count == 1):
                        yield first_line, None  # A line without delimiters is a row only in a table of one column.
                    first_line = last_line + 1
                break
            except csv_reader.Error as error:
                last_line = skipped_line_count + reader.line_num
                location = f" on line {last_line}" if last_line > first_line else ""
                invalid_rows.append(_InvalidRow(first_line, last_line, f"broken quoting ({error}{location})"))
                first_line = last_line + 1
    if invalid_rows:
        _require_field_limit(path, dialect, invalid_rows)
        raise _make_quoting_error(path, invalid_rows)


def _is_unquoted_tsv(path: Path, dialect: Dialect, check_quotes: bool) -> bool:
    """Whether the TSV file `path` was written without quoting: every line is a full row, and its quotes are broken."""
    with open_text(path, dialect.skipped_line_count) as file:
        if not any('"' in line for line in file):
            return False
    with open_text(path, dialect.skipped_line_count) as file:
        if len({line.count("\t") for line in file if line.strip()}) > 1:
            return False
    try:
        deque(read_delimited_rows(path, dialect, check_quotes), maxlen=0)
    except QuotingError:
        return True
    return False


def _split_line(line: str, delimiters: str, columns: ColumnResolver) -> tuple[str, list[str]]:
    """Returns the one of `delimiters` that gives the most known column names, or else the most cells, and the cells."""
    cells_by_delimiter = {delimiter: next(csv_reader.reader([line], delimiter=delimiter)) for delimiter in delimiters}
    scores = {delimiter: len(columns.find_indices(cells)) for delimiter, cells in cells_by_delimiter.items()}
    if not any(scores.values()):
        scores = {delimiter: len(cells) for delimiter, cells in cells_by_delimiter.items()}
    best_delimiter = max(scores, key=scores.__getitem__)
    return best_delimiter, cells_by_delimiter[best_delimiter]


def _read_leading_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the first lines that have a non-empty cell, each with its index in the file."""
    with open_text(path) as file:
        filled_lines = ((index, line) for index, line in enumerate(file) if line.strip(',;|" \t\n'))
        return [(index, line[: csv_reader.MAX_FIELD_LENGTH]) for index, line in islice(filled_lines, MAX_HEADER_OFFSET)]


def _detect_dialect(path: Path, columns: ColumnResolver, check_quotes: bool) -> Dialect:
    leading_lines = _read_leading_lines(path)
    delimiters = _DELIMITERS
    if leading_lines:
        _, first_line = leading_lines[0]
        if "\0" in first_line:  # UTF-16 without a byte-order mark
            raise make_encoding_error(path)
        declaration = _EXCEL_SEPARATOR_LINE.fullmatch(first_line)
        if declaration and declaration[1] not in '" ':
            delimiters = declaration[1]
            del leading_lines[0]
    if not leading_lines:
        raise DataError(f"{path} has no rows")

    split_lines = [_split_line(line, delimiters, columns) for _, line in leading_lines]
    header_index = find_header_index([cells for _, cells in split_lines], columns)
    skipped_line_count, header_line = leading_lines[header_index]
    delimiter, _ = split_lines[header_index]
    dialect = Dialect(delimiter, skipped_line_count)
    if delimiter == "\t" and '"' not in header_line and _is_unquoted_tsv(path, dialect, check_quotes):
        return dialect._replace(quoting=csv.QUOTE_NONE)
    return dialect


def _find_columns_after_label(column_indices: dict[Column, int], column_count: int) -> dict[Column, int]:
    """Returns the columns into which an unquoted delimiter would shift the label, named by their number from 1."""
    label_indices = [index for column, index in column_indices.items() if column.role == "label"]
    if len(label_indices) != 1:
        return {}
    indices = range(label_indices[0] + 1, column_count)[:MAX_LABEL_SHIFT]
    return {Column(AFTER_LABEL, explicit_name=str(index + 1)): index for index in indices}


def read_delimited(path: Path, columns: ColumnResolver, check_quotes: bool) -> Iterator[CellBatch]:
    dialect = _detect_dialect(path, columns, check_quotes)
    rows = read_delimited_rows(path, dialect, check_quotes)
    _, header = next(rows, (0, None))
    if header is None:
        return
    column_indices = columns.resolve_header(header)
    if columns.profile is not None:
        column_indices |= _find_columns_after_label(column_indices, len(header))
        rows = columns.profile.record_cell_counts(rows)
    records = align_rows_with_header(header, rows, f"quote a text that holds {dialect.delimiter!r}")
    yield from group_into_batches(records, column_indices)
