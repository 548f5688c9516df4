"""The `muap evaluate` command."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import muap_fast
from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.inference import EvaluateOptions
from muap_fast.config.signatures import MissingPattern
from muap_fast.errors import OutputError
from muap_fast.storage.files import write_json
from muap_fast.storage.outputs import resolve_output_file, write_output

SUMMARY = "score an adapter under any number of missing patterns and rates"
USAGE = "muap evaluate RUN --data DIR [--missing PATTERN ...] [--missing-rate R ...] [--output FILE.json] [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="run directory or hub id of the adapter")
    parser.add_argument(
        "--missing",
        nargs="+",
        action="extend",
        choices=get_args(MissingPattern),
        help="missing patterns to score (default: that of the run's test split)",
    )
    parser.add_argument(
        "--missing-rate",
        nargs="+",
        action="extend",
        type=float,
        metavar="R",
        help="missing rates to score (default: that of the run's test split)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="file for all scores, with those by class")
    add_options(parser, EvaluateOptions)


def _print_evaluation(evaluation: Mapping[str, Any]) -> None:
    from muap_fast.evaluation.descriptions import describe_details, format_overlap, format_scores

    primary_metric = evaluation["headline"]
    for result in evaluation["results"]:
        title = "As found" if result["missing"] == "none" else f"Missing {result['missing']} {result['missing_rate']:g}"
        if evaluation["used_for_selection"]:
            title += " (used for selection)"
        print(f"{title}, {format_scores(result, primary_metric)}")
        for line in describe_details(result):
            print(f"  {line}")
        overlap = result["overlap"]
        if overlap and overlap["samples"]:
            print(f"  {format_overlap(overlap, primary_metric)}")
    for pattern, drop in evaluation["mean_drop"].items():
        print(
            f"Mean drop between rates, missing {pattern}: {drop['absolute']:.4f} ({drop['relative']:.2%} of the score)"
        )


def run_command(arguments: argparse.Namespace) -> None:
    settings = get_explicit_settings(arguments)
    options = EvaluateOptions(**settings)  # rejects invalid values before torch loads
    output_path = None
    if arguments.output:
        output_path = resolve_output_file(arguments.output, options.dataset.source or "", "evaluate")
        if arguments.output.suffix != ".json":
            raise OutputError(f"--output must name a .json file, not {arguments.output}")
    evaluation = muap_fast.evaluate(
        arguments.run, missing=arguments.missing, missing_rate=arguments.missing_rate, **settings
    )
    _print_evaluation(evaluation)
    if output_path:
        with write_output(output_path, "evaluate") as partial_path:
            write_json(partial_path, evaluation)
