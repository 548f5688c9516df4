"""The `muap sweep` command."""

import argparse
import sys
from pathlib import Path

from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError
from muap_fast.runtime.console import logger

SUMMARY = "train a grid of settings and seeds, from a YAML file or a recipe for one of the papers' studies"
USAGE = "muap sweep FILE|RECIPE [--data DIR ...] [--backbone NAME ...] [--output DIR] [--seeds N ...] [train's flags]"
TRAIN_ONLY_FLAGS = ("--config", "--resume", "--profile")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE|RECIPE", help="sweep file, or a recipe such as demo; an unknown name lists the recipes"
    )
    add_options(parser, TrainOptions)
    # These replace the flags of `muap train` that have the same names.
    group = parser.add_argument_group("Sweep", conflict_handler="resolve")
    group.add_argument(
        "--data", dest="datasets", nargs="+", action="extend", default=[], metavar="DIR", help="one or more datasets"
    )
    group.add_argument(
        "--backbone",
        dest="backbones",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="one or more backbones, as directories or hub ids",
    )
    group.add_argument(
        "--seeds",
        "--seed",
        nargs="+",
        action="extend",
        default=[],
        type=int,
        metavar="N",
        help="seeds that replace those in the file",
    )
    group.add_argument(
        "--output", type=Path, metavar="DIR", help="sweep directory (default: the file's name, under runs/)"
    )
    group.add_argument("--workers", type=int, metavar="N", help="concurrent runs (default: one per GPU, or 1)")
    group.add_argument("--no-estimate", action="store_true", help="start without timing a few steps first")
    group.add_argument("--dry-run", action="store_true", help="validate, estimate and list the pending runs, and stop")
    for flag in TRAIN_ONLY_FLAGS:
        group.add_argument(flag, dest="train_only_flag", action="store_const", const=flag, help=argparse.SUPPRESS)


def run_command(arguments: argparse.Namespace) -> None:
    from muap_fast.sweep.grid import read_sweep

    if arguments.train_only_flag:
        raise ConfigError(f"{arguments.train_only_flag} is for `muap train`; a sweep resumes automatically")
    if arguments.workers is not None and arguments.workers < 1:
        raise ConfigError(f"--workers must be at least 1, not {arguments.workers}")
    sweep = read_sweep(
        arguments.file, get_explicit_settings(arguments), arguments.datasets, arguments.seeds, arguments.backbones
    )
    sweep_directory = (arguments.output or Path("runs", Path(arguments.file).stem)).expanduser()

    from muap_fast.sweep.runner import run_sweep  # imports torch, so the file is validated first

    failures = run_sweep(
        sweep,
        sweep_directory,
        worker_count=arguments.workers,
        estimate=not arguments.no_estimate,
        dry_run=arguments.dry_run,
    )
    if failures:
        logger.warning(f"{len(failures)} of {len(sweep.trials)} runs failed. The same command retries them.")
        for run_directory, cause in failures.items():
            logger.warning(f"  {run_directory.name}: {cause}")
        sys.exit(1)
    if not arguments.dry_run:
        logger.info(f"Done. For tables and charts: muap report {sweep_directory}")
