"""Writes predictions as CSV or TSV, for `muap predict` and for a run directory.

An id or label that a spreadsheet would run as a formula is escaped and never rejected, so writing cannot fail on it.
"""

import csv
import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TextIO

from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.readers.formats import csv_reader
from muap_fast.evaluation.decisions import DecisionRule, PredictionBatch
from muap_fast.inference.predictions import iter_table_rows
from muap_fast.runtime.console import logger
from muap_fast.storage.escaping import escape_formula, is_formula

EXACT_ID_COLUMN = "id_json"
GZIP_LEVEL = 6
PROBABILITY_FORMAT = "%.8g"
MAX_CACHED_CELLS = 2**16


def open_text(path: Path, mode: Literal["rt", "wt"], is_gzipped: bool) -> TextIO:
    # An unpaired surrogate is written as \udcXX, which is its exact encoding in JSON.
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    return gzip.open(path, mode, GZIP_LEVEL, **options) if is_gzipped else path.open(mode, **options)


def _format_probabilities(probabilities: Sequence[float]) -> list[str]:
    # One format operation for the row is several times as fast as one for each number.
    template = ",".join([PROBABILITY_FORMAT] * len(probabilities))
    return (template % tuple(probabilities)).split(",") if probabilities else []


def _encode_exact_id(sample_id: str) -> str:
    """Returns `sample_id` as a JSON string without literal semicolons, at which a spreadsheet could start a cell."""
    return json.dumps(sample_id).replace(";", "\\u003b")


def write_rows_with_ids(
    header: list[str], rows: Iterator[list[Any]], path: Path, delimiter: str, is_gzipped: bool
) -> None:
    """Writes `rows`, each of which starts with its exact id.

    At the first id that is a formula, the file is rewritten with escaped ids and the column `EXACT_ID_COLUMN`.
    """
    with open_text(path, "wt", is_gzipped) as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(header)
        for row in rows:
            if is_formula(row[0]):
                break
            writer.writerow(row)
        else:
            return
    logger.info(
        f"Ids such as {truncate_middle(row[0])!r} would run as formulas in a spreadsheet, so they have an apostrophe "
        f"in the column id. Join on the column {EXACT_ID_COLUMN}, which has every exact id as a JSON string."
    )
    with open_text(path, "rt", is_gzipped) as previous_file:
        path.unlink()  # The open file stays readable.
        previous_rows = csv_reader.reader(previous_file, delimiter=delimiter)
        with open_text(path, "wt", is_gzipped) as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow([*next(previous_rows), EXACT_ID_COLUMN])
            for sample_id, *cells in chain(previous_rows, [row], rows):
                writer.writerow([escape_formula(sample_id), *cells, _encode_exact_id(sample_id)])


def write_predictions(
    batches: Iterable[PredictionBatch],
    rule: DecisionRule,
    separator: str,
    path: Path,
    true_labels: Sequence[Sequence[str]] | None = None,
    extra_columns: Mapping[str, Sequence[object]] = MappingProxyType({}),
    *,
    delimiter: str = ",",
    is_gzipped: bool = False,
) -> None:
    """Streams `batches`, which `rule` made, to `path`, with formulas escaped.

    `separator` joins the labels in one cell. `true_labels` has each row's labels, and becomes the column `truth`.
    Each item of `extra_columns` is a column name with one value for each row, and follows the probabilities.
    """
    format_by_type: dict[type, Callable[[Any], str]] = {
        str: lru_cache(MAX_CACHED_CELLS)(escape_formula),
        float: lambda value: PROBABILITY_FORMAT % value,
        bool: lambda value: "true" if value else "false",
        type(None): lambda value: "",
    }

    def iter_rows() -> Iterator[list[Any]]:
        table_rows = chain.from_iterable(iter_table_rows(batch, separator) for batch in batches)
        for index, ((sample_id, *values), probabilities) in enumerate(table_rows):
            if true_labels is not None:
                values.insert(0, separator.join(true_labels[index]))
            cells = [format_by_type[type(value)](value) for value in values]
            extra_cells = [column[index] for column in extra_columns.values()]
            yield [sample_id, *cells, *_format_probabilities(probabilities), *extra_cells]

    header = [*map(escape_formula, rule.column_types), *extra_columns]
    if true_labels is not None:
        header.insert(1, "truth")
    write_rows_with_ids(header, iter_rows(), path, delimiter, is_gzipped)
