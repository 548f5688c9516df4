"""The cache directory, atomic writes, and reading JSON within limits."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from muap_fast.errors import ArtifactError, MuapError, OutputError
from muap_fast.storage.partials import LOCK_FILE, create_partial_directory

MAX_JSON_BYTES = 2**28
MAX_NESTING_DEPTH = 32  # of JSON or YAML


def get_cache_root() -> Path:
    """Returns the directory for reproducible files: image embeddings, autotuning results and the demo."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "muap-fast"
    return Path(os.environ.get("MUAP_CACHE") or default)


def sync_to_disk(path: Path) -> None:
    """Flushes the content of the file at `path`, or the entries of the directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a new directory, which is renamed to `path` once it is complete."""
    # The temporary path has a directory to itself, since some writers put temporary files next to their target.
    with create_partial_directory(path) as directory:
        partial_path = directory / path.name
        yield partial_path
        if not partial_path.is_dir():
            sync_to_disk(partial_path)
            # safetensors creates private files. The lock file has the mode that the umask gives.
            shutil.copymode(directory / LOCK_FILE, partial_path)
        partial_path.replace(path)


def write_text(path: Path, text: str) -> None:
    """Atomically replaces `path` with `text` in UTF-8."""
    with atomic_write(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Atomically replaces `path` with `content` as indented JSON. Raises ValueError for NaN and infinity."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_bytes(path: Path, max_bytes: int, error_type: type[MuapError] = ArtifactError) -> bytes:
    """Returns the content of `path`. Raises `error_type` if it is unreadable or exceeds `max_bytes`."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size <= max_bytes:
                content = file.read(max_bytes + 1)  # A pipe reports no size, so the read is limited too.
                if len(content) <= max_bytes:
                    return content
    except OSError as error:
        raise error_type(f"can't read {path}: {error.strerror}") from error
    raise error_type(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB")


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises ValueError for a repeated key, of which `json` would keep the last value."""
    content = dict(pairs)
    if len(content) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:80]!r} is given twice")
    return content


def _is_within_max_depth(content: Any) -> bool:
    values = [content]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [value for value in values if type(value) in (dict, list)]
        if not containers:
            return True
        values = []
        for container in containers:
            values.extend(container.values() if isinstance(container, dict) else container)
    return False


def parse_json(text: str | bytes) -> Any:
    """Parses `text` into a value that is shallow enough for any recursive use. Every error is a ValueError."""
    with suppress(RecursionError):
        content = json.loads(text, object_pairs_hook=reject_duplicate_keys)
        if _is_within_max_depth(content):
            return content
    raise ValueError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")


def read_json_object(path: Path, error_type: type[MuapError] = ArtifactError) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises `error_type` if the file holds anything else."""
    try:
        content = parse_json(read_bytes(path, MAX_JSON_BYTES, error_type))
    except ValueError as error:
        raise error_type(f"{path} isn't valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise error_type(f"{path} must hold one JSON object")
    return content


def read_untrusted_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty dict if the file is missing or invalid."""
    with suppress(ArtifactError):
        if path.is_file():
            return read_json_object(path)
    return {}


def require_writable(directory: Path) -> None:
    """Checks an output `directory`, which need not exist yet, before any work is done."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise OutputError(f"--output can't be written: {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OutputError(f"--output can't be written: {nearest} is read-only")
