"""The `muap doctor` command."""

import argparse

from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.compute import ComputeOptions

SUMMARY = "show which device, kernels and libraries a run would use"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, ComputeOptions)


def run_command(arguments: argparse.Namespace) -> None:
    from muap_fast.training.environment import describe_environment

    options = ComputeOptions(**get_explicit_settings(arguments))
    for component, status in describe_environment(options).items():
        print(f"{component:14}{status}")
