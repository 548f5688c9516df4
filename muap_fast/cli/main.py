"""The `muap` command. Subcommands import torch only when they run, so that help and usage errors return at once."""

import argparse
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import muap_fast
from muap_fast.cli import audit, cache, doctor, embed, evaluate, export, predict, push, report, serve, sweep, train
from muap_fast.cli.flags import Parser
from muap_fast.cli.log_handler import log_through_rich
from muap_fast.config.keywords import keep_flags_in_errors
from muap_fast.errors import MuapError, Stopped
from muap_fast.runtime.launch import get_launch_environment
from muap_fast.runtime.openmp import limit_thread_spinning

# Each module has `SUMMARY`, `add_arguments` and `run_command`, and may have `USAGE`.
COMMAND_MODULES = {
    "train": train,
    "audit": audit,
    "evaluate": evaluate,
    "predict": predict,
    "embed": embed,
    "export": export,
    "serve": serve,
    "push": push,
    "cache": cache,
    "doctor": doctor,
    "sweep": sweep,
    "report": report,
}
# SIGTERM unwinds only these. Training and sweeps handle it themselves, and a rank blocked in NCCL must die of it.
SINGLE_PROCESS_COMMANDS = ("audit", "evaluate", "predict", "embed", "export", "report")
SECONDARY_RANK_ERROR_DELAY_SECONDS = 5
ERROR_EXIT_STATUS = 2


def build_parser() -> Parser:
    parser = Parser(
        prog="muap", description="Trains image-and-text classifiers on frozen backbones, with missing images or texts."
    )
    parser.add_argument("--version", action="version", version=f"muap-fast {muap_fast.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command_name", required=True)
    # DeepSpeed's launcher passes --local_rank before the first argument. The rank is read from the environment.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    for name, module in COMMAND_MODULES.items():
        subparser = subparsers.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, usage=getattr(module, "USAGE", None)
        )
        subparser.add_argument("--local_rank", help=argparse.SUPPRESS)
        module.add_arguments(subparser)
        subparser.set_defaults(command=module.run_command)
    return parser


def _is_first_local_rank() -> bool:
    try:
        launch = get_launch_environment()
    except MuapError:
        return True  # The invalid launch environment is the error to print.
    return launch.local_rank == 0 or launch.world_size == 1


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM unwind the stack, as Ctrl-C does, so that the command deletes its `.partial` directories."""

    def raise_stopped(signal_number: int, _frame: object) -> None:
        raise Stopped("Terminated.", signal_number)

    previous_handler = signal.signal(signal.SIGTERM, raise_stopped)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_command(arguments: argparse.Namespace) -> None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    with limit_thread_spinning(), keep_flags_in_errors(), log_through_rich(), ExitStack() as stack:
        if is_main_thread and arguments.command_name in SINGLE_PROCESS_COMMANDS:
            stack.enter_context(_raise_on_sigterm())
        arguments.command(arguments)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv` (default: `sys.argv[1:]`). Invalid input exits with a message, not a traceback."""
    try:
        _run_command(build_parser().parse_args(argv))
    except (MuapError, OSError) as error:
        if not _is_first_local_rank():
            # If rank 0 has the same error, the launcher ends this rank before it prints a second copy.
            time.sleep(SECONDARY_RANK_ERROR_DELAY_SECONDS)
        print(f"muap: {error}", file=sys.stderr)
        sys.exit(ERROR_EXIT_STATUS)
    except KeyboardInterrupt as interrupt:
        if _is_first_local_rank():
            print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(interrupt.exit_status if isinstance(interrupt, Stopped) else 128 + signal.SIGINT)
