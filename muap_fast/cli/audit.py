"""The `muap audit` command."""

import argparse

import muap_fast
from muap_fast.auditing.paths import resolve_output_paths
from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.audit import AuditOptions

SUMMARY = "rank a data set's likely label errors, conflicting near-duplicates and outliers"
USAGE = "muap audit --data DIR --output FILE.csv [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", required=True, metavar="FILE.csv", help="file for the ranked samples; FILE.html shows them"
    )
    add_options(parser, AuditOptions)


def run_command(arguments: argparse.Namespace) -> None:
    settings = get_explicit_settings(arguments)
    paths = resolve_output_paths(arguments.output, AuditOptions(**settings).dataset)  # before torch loads
    rows = muap_fast.audit(output=arguments.output, **settings)
    print(f"{len(rows):,} samples in {paths.table}. Open {paths.page} to see them.")
