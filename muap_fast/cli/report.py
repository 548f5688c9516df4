"""The `muap report` command."""

import argparse
from pathlib import Path

from muap_fast.errors import ConfigError
from muap_fast.runtime.console import logger

SUMMARY = "turn a run or a sweep into one HTML page, with tables and charts beside it"
USAGE = "muap report DIR [--output DIR] [--baseline NAME] [--errors N] [--data DIR] [--image-dir DIR]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="DIR", help="run, sweep or directory of runs")
    parser.add_argument("--output", type=Path, metavar="DIR", help="report directory (default: DIR/report)")
    parser.add_argument(
        "--baseline", metavar="NAME", help="label that the other runs are compared with (default: the sweep's)"
    )
    group = parser.add_argument_group("Report of a single run")
    group.add_argument(
        "--errors", type=int, default=24, metavar="N", help="misclassified samples to show (default: 24)"
    )
    group.add_argument("--data", metavar="DIR", help="the run's data or scored table, if it has moved or was in memory")
    group.add_argument("--image-dir", metavar="DIR", help="directory that its image paths are relative to")


def run_command(arguments: argparse.Namespace) -> None:
    from muap_fast.report.page import PAGE, write_report
    from muap_fast.storage.outputs import require_directory_name

    if arguments.errors < 0:
        raise ConfigError(f"--errors must be at least 0, not {arguments.errors}")
    data_locations = {name: path for name in ("data", "image_dir") if (path := getattr(arguments, name))}
    source = arguments.source.expanduser()
    output_directory = (arguments.output or source / "report").expanduser()
    require_directory_name(output_directory)
    study = write_report(source, output_directory, arguments.baseline, arguments.errors, data_locations)
    for run_name, problem in study.problems_by_run.items():
        logger.info(f"{run_name}: {problem}")
    for notice in study.notices:
        logger.info(notice)
    print(output_directory / PAGE)
