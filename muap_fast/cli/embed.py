"""The `muap embed` command."""

import argparse

import muap_fast
from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.inference import EmbedOptions
from muap_fast.inference.output_formats import require_parquet_suffix
from muap_fast.storage.outputs import resolve_output_file

SUMMARY = "write the feature vectors of a table's texts and images to a Parquet file"
USAGE = "muap embed RUN --data FILE --output FILE.parquet [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="run directory or hub id of the adapter that computes the features")
    parser.add_argument("--data", required=True, metavar="FILE", help="table or directory of images to embed")
    parser.add_argument("--output", required=True, metavar="FILE.parquet", help="file for the ids and the vectors")
    add_options(parser, EmbedOptions)


def run_command(arguments: argparse.Namespace) -> None:
    options = EmbedOptions(**get_explicit_settings(arguments))  # rejects invalid values before torch loads
    require_parquet_suffix(arguments.output)
    resolve_output_file(arguments.output, arguments.data, "embed")
    predictor = muap_fast.load(arguments.run, **options.load.to_flat_dict())
    row_count = predictor.embed_file(arguments.data, arguments.output, **options.table.model_dump(exclude_unset=True))
    print(f"The features of {row_count:,} samples are in {arguments.output}")
