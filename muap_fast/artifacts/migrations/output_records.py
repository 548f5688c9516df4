"""Migrates a run directory that has no digests of its results: an early run's, or a copy without `.muap`."""

from collections.abc import Iterable
from pathlib import Path

from muap_fast.storage.files import write_text
from muap_fast.storage.outputs import DIGEST_DIRECTORY, record_digests

_MARKER = Path(DIGEST_DIRECTORY, "run")


def has_output_records(run_directory: Path) -> bool:
    return (run_directory / _MARKER).exists()


def migrate_output_records(run_directory: Path, file_names: Iterable[str]) -> None:
    """Records the present content of `file_names` as written by `train`, unless the directory has records."""
    if not has_output_records(run_directory):
        for name in file_names:
            record_digests(run_directory / name, "train", run_directory / name)
        write_text(run_directory / _MARKER, "")
