"""Writes predictions as an Excel workbook, in which ids and labels are text cells that keep their exact value."""

import re
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from muap_fast.data.bad_rows import truncate_middle
from muap_fast.errors import OutputError
from muap_fast.evaluation.decisions import DecisionRule, PredictionBatch
from muap_fast.inference.predictions import iter_table_rows

# Excel's limits.
MAX_SHEET_ROWS = 2**20
MAX_SHEET_COLUMNS = 2**14
MAX_CELL_CHARACTERS = 2**15 - 1
# XML has no control characters or surrogates, and normalizes carriage returns. A workbook stores them as _xHHHH_.
_ESCAPED_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_INSIDE_LITERAL_ESCAPE = re.compile(r"(?<=_)(?=x[0-9A-Fa-f]{4})")


def _require_within_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise OutputError(f"an Excel sheet has at most {limit:,} {unit}: give --output the suffix .csv or .parquet")


def validate_column_count(rule: DecisionRule) -> None:
    """Raises `OutputError` if a sheet has too few columns for the predictions of `rule`."""
    _require_within_limit(len(rule.column_types), MAX_SHEET_COLUMNS, "columns (see --top-k)")


def _encode_text(value: str) -> list[str]:
    """Returns `value` as rich-text segments. A literal _xHHHH_ spans two segments, so that no reader decodes it."""
    segments = [
        _ESCAPED_CHARACTER.sub(lambda match: f"_x{ord(match[0]):04X}_", segment)
        for segment in _INSIDE_LITERAL_ESCAPE.split(value)
    ]
    character_count = sum(map(len, segments))
    _require_within_limit(character_count, MAX_CELL_CHARACTERS, f"characters in a cell ({truncate_middle(value)!r})")
    return segments


def write_workbook(batches: Iterable[PredictionBatch], rule: DecisionRule, separator: str, path: Path) -> None:
    """Streams `batches` to `path`. `separator` joins the labels of a multilabel prediction."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.rich_text import CellRichText

    def make_text_cell(value: str) -> Any:
        segments = _encode_text(value)
        cell = WriteOnlyCell(sheet, CellRichText(segments) if len(segments) > 1 else segments[0])
        # The cell never becomes a formula or an error value, even after it is edited in Excel.
        cell.data_type = "s"
        cell.quotePrefix = True
        return cell

    workbook = Workbook(write_only=True)
    with closing(workbook.create_sheet("predictions")) as sheet:
        sheet.append([make_text_cell(name) for name in rule.column_types])
        rows = chain.from_iterable(iter_table_rows(batch, separator) for batch in batches)
        for row_count, (values, probabilities) in enumerate(rows, 2):  # The count includes the header.
            _require_within_limit(row_count, MAX_SHEET_ROWS, "rows")
            cells = [make_text_cell(value) if isinstance(value, str) else value for value in values]
            sheet.append(cells + probabilities)
    workbook.save(path)
