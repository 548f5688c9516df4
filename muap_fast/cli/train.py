"""The `muap train` command."""

import argparse

import muap_fast
from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.resolve import build_options
from muap_fast.config.training import TrainOptions

SUMMARY = "train a classifier on a frozen backbone; without --data, on a demo that needs no download"
USAGE = "muap train [--data DIR] [--backbone DIR|HUB_ID] [--output RUN] [--fusion head|cross] [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, TrainOptions)


def run_command(arguments: argparse.Namespace) -> None:
    # Invalid values are rejected here, before torch loads. Where stored settings complete the flags, the combination
    # can only be validated later.
    settings = TrainOptions.validate_individually(get_explicit_settings(arguments))
    if settings.keys().isdisjoint(("config", "resume", "init_from")):
        build_options(settings)
    muap_fast.train(**settings)
