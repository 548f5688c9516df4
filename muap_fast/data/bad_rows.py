"""Table rows that cannot be used: their location and cause, the --on-bad-rows policy, and how they are reported."""

import csv
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.storage.escaping import escape_formula
from muap_fast.storage.files import atomic_write

NO_MODALITY_CAUSE = Cause(CauseKind.NO_MODALITY)
MAX_LISTED_PER_CATEGORY = 20
# The number of characters of a table cell, and of a cause, that a message quotes.
MAX_CELL_LENGTH = 80
MAX_CAUSE_LENGTH = 400


def truncate_middle(text: str, limit: int = MAX_CELL_LENGTH) -> str:
    """Shortens `text` to `limit` characters. It keeps both ends, because the end of a path is informative too."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2 - 2]}...{text[1 - limit // 2 :]}"


class BadRow(NamedTuple):
    """One unusable row. The field names are the header of the CSV file that `write_bad_rows` writes."""

    file: str
    line: int  # 1-based; the index of the row or entry in a file format that has no lines
    id: str
    cause: Cause

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {truncate_middle(str(self.cause), MAX_CAUSE_LENGTH)}"


def format_bad_rows(bad_rows: Sequence[BadRow]) -> str:
    """Lists `bad_rows` in one message. Each `CauseKind` has its own limit, so a common one cannot hide a rare one."""
    noun = "row" if len(bad_rows) == 1 else "rows"
    lines = [f"{len(bad_rows):,} bad {noun}:"]
    counts_by_kind: Counter[CauseKind] = Counter()
    for row in bad_rows:
        counts_by_kind[row.cause.kind] += 1
        if counts_by_kind[row.cause.kind] <= MAX_LISTED_PER_CATEGORY:
            lines.append(f"  {row}")
    for kind, count in counts_by_kind.items():
        if count > MAX_LISTED_PER_CATEGORY:
            lines.append(f"  and {count - MAX_LISTED_PER_CATEGORY:,} more: {kind}")
    hint = "--on-bad-rows skip leaves them out; --on-bad-rows missing also keeps the text of an unreadable image"
    if CauseKind.INVALID_FEATURE in counts_by_kind:
        hint += ", and reads an invalid feature as blank. In training, --feature-column NAME:category accepts any value"
    if CauseKind.NO_MODALITY in counts_by_kind:
        hint += "; --literal-texts keeps a text such as NA or None"
    return "\n".join([*lines, hint])


def make_bad_rows_error(bad_rows: Sequence[BadRow]) -> DataError:
    return DataError(format_bad_rows(bad_rows))


def enforce_bad_row_policy(
    bad_rows: Sequence[BadRow],
    on_bad_rows: str,
    *,
    is_split_empty: bool = False,
    format_message: Callable[[Sequence[BadRow]], str] = format_bad_rows,
) -> None:
    """Raises DataError with `format_message(bad_rows)` unless the caller may continue without `bad_rows`.

    It may not if `on_bad_rows` is "stop", or under any policy if `is_split_empty` says that no usable row remains.
    """
    if bad_rows and (on_bad_rows == "stop" or is_split_empty):
        raise DataError(format_message(bad_rows))


def write_bad_rows(bad_rows: Sequence[BadRow], path: str | Path) -> None:
    """Writes `bad_rows` to the CSV file `path`, escaped so that a spreadsheet evaluates no cell as a formula."""
    with (
        atomic_write(Path(path)) as partial_path,
        partial_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(BadRow._fields)
        for row in bad_rows:
            writer.writerow(escape_formula(str(value)) for value in row)
