"""The `muap predict` command."""

import argparse
import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import muap_fast
from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.inference import PredictOptions
from muap_fast.inference.output_formats import FORMAT_NAMES, get_output_format
from muap_fast.storage.outputs import resolve_output_file

SUMMARY = "write a table's predictions to a CSV, JSON, Parquet, Arrow or Excel file"
USAGE = "muap predict RUN --data FILE --output FILE [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="run directory or hub id of the adapter")
    parser.add_argument("--data", required=True, metavar="FILE", help="table or directory of images; needs no labels")
    parser.add_argument(
        "--output", required=True, metavar="FILE", help=f"output file, whose suffix selects the format: {FORMAT_NAMES}"
    )
    add_options(parser, PredictOptions)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports create many long-lived objects, which the collector would traverse repeatedly, and again at exit."""
    was_enabled = gc.isenabled()
    gc.disable()
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def run_command(arguments: argparse.Namespace) -> None:
    options = PredictOptions(**get_explicit_settings(arguments))  # rejects invalid values before torch loads
    resolve_output_file(arguments.output, arguments.data, "predict")
    get_output_format(arguments.output)
    with _pause_garbage_collection():
        predictor = muap_fast.load(arguments.run, **options.load.to_flat_dict())
    table_settings = options.table.model_dump(exclude_unset=True)  # The adapter supplies the others.
    settings = table_settings | options.decisions.to_flat_dict()
    prediction_count = predictor.predict_file(arguments.data, arguments.output, **settings)
    print(f"{prediction_count:,} predictions in {arguments.output}")
