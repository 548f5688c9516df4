"""Streams `muap predict`'s rows to a file, in the format that the file's suffix selects."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from muap_fast.evaluation.decisions import DecisionRule, PredictionBatch
from muap_fast.inference.output_formats import get_output_format, is_gzipped
from muap_fast.inference.prediction_csv import open_text, write_predictions
from muap_fast.inference.prediction_xlsx import validate_column_count, write_workbook
from muap_fast.inference.predictions import Prediction, iter_rows

# A row group of a columnar file ends with the batch that reaches either limit.
MAX_ROW_GROUP_ROWS = 2**16
MAX_ROW_GROUP_CELLS = 2**24


def _write_json_lines(rows: Iterable[Prediction], path: Path, is_gzipped: bool) -> None:
    with open_text(path, "wt", is_gzipped) as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _write_json_array(rows: Iterable[Prediction], path: Path, is_gzipped: bool) -> None:
    with open_text(path, "wt", is_gzipped) as file:
        file.write("[")
        for index, row in enumerate(rows):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(row, ensure_ascii=False))
        file.write("\n]\n")


def _write_columnar(batches: Iterable[PredictionBatch], rule: DecisionRule, path: Path, is_parquet: bool) -> None:
    """Writes a Parquet file if `is_parquet`, and otherwise an Arrow IPC file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrow_types = {str: pa.string(), list: pa.list_(pa.string()), float: pa.float32(), bool: pa.bool_()}
    schema = pa.schema((name, arrow_types[value_type]) for name, value_type in rule.column_types.items())
    max_group_rows = min(MAX_ROW_GROUP_ROWS, MAX_ROW_GROUP_CELLS // len(schema))
    # A dictionary of a column's distinct probabilities would be as large as the column, and takes most of the time.
    text_columns = [name for name, value_type in rule.column_types.items() if value_type is str]
    text_columns.append("prediction.list.element")

    def convert_batch(batch: PredictionBatch) -> pa.RecordBatch:
        columns = [*batch.columns, *np.ascontiguousarray(batch.probabilities.T)]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    writer = (
        pq.ParquetWriter(path, schema, use_dictionary=text_columns) if is_parquet else pa.ipc.new_file(path, schema)
    )
    with writer:
        row_group = []
        for batch in batches:
            row_group.append(convert_batch(batch))
            if sum(map(len, row_group)) >= max_group_rows:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group.clear()
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))


def select_writer(
    output: str | os.PathLike[str], rule: DecisionRule, separator: str
) -> Callable[[Iterable[PredictionBatch], Path], int]:
    """Returns a function that writes batches of `rule` to a path in the format of `output`, and returns the row count.

    `separator` joins the labels of a multilabel prediction in the formats that have no lists. An unknown format, or
    one that has too few columns for `rule`, raises here, before any row is computed.
    """
    output_format = get_output_format(output)
    use_gzip = is_gzipped(output)
    if output_format == "xlsx":
        validate_column_count(rule)

    def write_batches(batches: Iterable[PredictionBatch], path: Path) -> int:
        row_count = 0

        def count_rows() -> Iterator[PredictionBatch]:
            nonlocal row_count
            for batch in batches:
                row_count += len(batch.probabilities)
                yield batch

        match output_format:
            case "csv":
                write_predictions(count_rows(), rule, separator, path, is_gzipped=use_gzip)
            case "tsv":
                write_predictions(count_rows(), rule, separator, path, delimiter="\t", is_gzipped=use_gzip)
            case "jsonl":
                _write_json_lines(iter_rows(count_rows()), path, use_gzip)
            case "json":
                _write_json_array(iter_rows(count_rows()), path, use_gzip)
            case "parquet" | "arrow":
                _write_columnar(count_rows(), rule, path, is_parquet=output_format == "parquet")
            case "xlsx":
                write_workbook(count_rows(), rule, separator, path)
        return row_count

    return write_batches
