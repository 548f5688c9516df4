"""Chooses, checks and locks the directory that a training run writes to."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from muap_fast.artifacts.migrations.output_records import has_output_records, migrate_output_records
from muap_fast.artifacts.stored_metrics import load_metrics
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.config.data import IN_MEMORY, PATH_SETTINGS
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ArtifactError, OutputError
from muap_fast.runtime.console import logger
from muap_fast.storage.outputs import find_replaceable_path, require_replaceable, write_output
from muap_fast.storage.run_files import ADAPTER, ADAPTER_TENSORS, CHECKPOINT, METRICS, RESERVED_NAMES, SETTINGS

DEFAULT_PARENT = Path("runs")
# These files are loaded by name, so a new version can't be written next to an edited one.
FIXED_NAME_OUTPUTS = (ADAPTER, ADAPTER_TENSORS, METRICS)
MODEL_SETTINGS = ("backbone", *ENCODER_SETTINGS, "resnet")  # whose values are directories or hub ids
# These paths may change when a run resumes, since the checkpoint has fingerprints of their contents.
RELOCATABLE_SETTINGS = (*PATH_SETTINGS, *MODEL_SETTINGS)


@dataclass(frozen=True)
class RunPlan:
    """Where one invocation of training writes, and with which settings."""

    directory: Path
    settings: TrainOptions
    stored_settings_bytes: bytes | None = None  # the content of `settings.json`, if the invocation resumes a run


def _get_directory_stem(data_source: str | None) -> str:
    if data_source is None:
        return "demo"
    if data_source == IN_MEMORY:
        return "table"
    return Path(data_source).expanduser().resolve().stem


def _find_last_run_number(stem: str) -> int:
    """Returns the highest N for which runs/`stem`-N holds a run, or 0."""
    names = (path.parent.name.rpartition("-") for path in DEFAULT_PARENT.glob(f"*/{SETTINGS}"))
    return max((int(suffix) for prefix, _, suffix in names if prefix == stem and suffix.isdecimal()), default=0)


def find_last_run_directory(data_source: str | None) -> Path:
    """Returns the default directory of the latest run on `data_source`, which is None for the demo."""
    stem = _get_directory_stem(data_source)
    run_number = _find_last_run_number(stem)
    if run_number == 0:
        raise ArtifactError(f"--resume found no run {DEFAULT_PARENT / stem}-N: pass its directory as --output")
    return DEFAULT_PARENT / f"{stem}-{run_number}"


def create_default_directory(data_source: str | None) -> Path:
    """Creates the next numbered directory for a run on `data_source`, so that no concurrent run takes that number."""
    stem = _get_directory_stem(data_source)
    run_number = _find_last_run_number(stem)
    while True:
        run_number += 1
        directory = DEFAULT_PARENT / f"{stem}-{run_number}"
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            return directory


def remove_if_empty(plan: RunPlan) -> None:
    """Removes the directory of `plan` if `create_default_directory` created it and the run wrote nothing."""
    if plan.settings.invocation.output is None:
        with suppress(OSError):
            plan.directory.rmdir()


def load_resume_settings(directory: Path) -> dict[str, Any]:
    """Returns the validated settings that the run in `directory` used, including migrated values."""
    return TrainOptions(**load_settings(directory / SETTINGS).effective).to_saved_dict()


def read_settings_bytes(directory: Path) -> bytes | None:
    """Returns the content of the `settings.json` in `directory`, or None if no run has started there."""
    path = directory / SETTINGS
    return path.read_bytes() if path.exists() else None


def _has_trained_adapter(directory: Path) -> bool:
    """Returns False for the adapter that --max-steps 0 leaves, unless that run fitted a probe."""
    if not (directory / ADAPTER_TENSORS).exists():
        return False
    if not (directory / METRICS).exists():
        return True
    metrics = load_metrics(directory)
    return metrics["steps"] > 0 or "probe" in metrics


def require_resumable(directory: Path) -> None:
    """Raises if resuming the run in `directory` would discard a trained adapter or replace an edited file."""
    if not (directory / CHECKPOINT).exists() and _has_trained_adapter(directory):
        raise ArtifactError(f"{directory} has no checkpoint, and training from the start would replace its adapter")
    if has_output_records(directory):
        for name in FIXED_NAME_OUTPUTS:
            require_replaceable(directory / name, "train")


def require_unused(directory: Path) -> None:
    """Raises if a new run in `directory` would overwrite anything."""
    if (directory / SETTINGS).exists():
        raise OutputError(f"{directory} already holds a run: choose another --output, or continue it with --resume")
    for name in RESERVED_NAMES:
        if os.path.lexists(directory / name):
            raise OutputError(f"a run would overwrite {directory / name}: choose another --output")


def acquire_lock(path: Path, error_message: str) -> AbstractContextManager[object]:
    """Locks the file `path`, or raises OutputError with `error_message` if another process holds the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        raise OutputError(error_message) from None


@contextmanager
def lock_run_directory(plan: RunPlan) -> Iterator[None]:
    """Keeps other processes out of the directory of `plan` while the run writes to it."""
    directory = plan.directory
    with acquire_lock(directory / ".lock", f"another process is training in {directory}"):
        # The plan was made before the data was read, and without the lock, so its checks are repeated.
        if plan.settings.invocation.resume and read_settings_bytes(directory) != plan.stored_settings_bytes:
            raise OutputError(f"another process wrote {directory / SETTINGS} while this one was loading: try again")
        if plan.stored_settings_bytes is None:
            require_unused(directory)
        require_resumable(directory)
        migrate_output_records(directory, FIXED_NAME_OUTPUTS)
        yield


@contextmanager
def write_editable_output(path: Path) -> Iterator[Path]:
    """Like `write_output`, but if the user has edited `path`, keeps it and writes name.2.ext or a later number."""
    target = find_replaceable_path(path, "train")
    if target != path:
        logger.info(f"{path} may hold your edits, and is kept. The new one is {target.name}.")
    with write_output(target, "train") as partial_path:
        yield partial_path
