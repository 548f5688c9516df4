"""The `muap push` command."""

import argparse

import muap_fast

SUMMARY = "upload a run's adapter and model card to a private repository on the Hugging Face Hub"
USAGE = "muap push RUN OWNER/NAME [--public] [--card FILE]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="directory of a finished run")
    parser.add_argument("repo_id", metavar="OWNER/NAME", help="repository, which is created if it is missing")
    parser.add_argument("--public", action="store_true", help="create a public repository, or upload to one")
    parser.add_argument("--card", metavar="FILE", help="model card to upload in place of the generated one")


def run_command(arguments: argparse.Namespace) -> None:
    print(muap_fast.push_to_hub(arguments.run, arguments.repo_id, private=not arguments.public, card=arguments.card))
