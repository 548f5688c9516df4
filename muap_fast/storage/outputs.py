"""An output replaces only a file that the same command wrote, and that is unmodified since.

The digest of each output is stored in a subdirectory next to it, so the rule holds on any machine and after the
directory has moved.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal, get_args

from muap_fast.errors import OutputError
from muap_fast.storage.files import atomic_write, require_writable, write_text
from muap_fast.storage.run_files import ADAPTER, CHECKPOINT, PREDICTIONS, RESERVED_NAMES

DIGEST_DIRECTORY = ".muap"
Command = Literal["train", "predict", "evaluate", "sweep", "report", "export", "audit", "embed"]
# The file formats that a user might expect of `muap report` or `muap export`, which write directories.
FILE_SUFFIXES = (
    *(".html", ".htm", ".pdf", ".md", ".tex", ".png", ".svg", ".csv", ".json", ".xlsx"),
    *(".onnx", ".pt", ".pth", ".safetensors", ".zip", ".tar", ".gz", ".tgz"),
)


def _get_digest_path(path: Path) -> Path:
    return path.parent / DIGEST_DIRECTORY / f"{path.name}.sha256"


def _read_digests(path: Path, command: Command) -> list[str]:
    """Returns the digests of the contents that `command` wrote to `path`."""
    writers = [command]
    if command == "predict" and path.name == PREDICTIONS:
        writers.append("train")  # `predict` may replace a run's predictions for its unlabeled test split.
    try:
        lines = _get_digest_path(path).read_text(errors="replace").splitlines()
    except OSError:
        return []
    entries = (line.partition(" ") for line in lines)
    return [digest for writer, _, digest in entries if writer in writers]


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_protection_reason(path: Path, command: Command) -> str | None:
    """Returns why `command` must not replace `path`, or None if it may."""
    if not os.path.lexists(path):
        return None
    if path.is_symlink() or not path.is_file():
        return "isn't a regular file"
    if path.stat().st_size == 0:
        return None
    digests = _read_digests(path, command)
    if not digests:
        return f"isn't known as a result of `muap {command}`"
    if _compute_digest(path) not in digests:
        return "has been changed since it was written"
    return None


def is_replaceable(path: Path, command: Command) -> bool:
    """Returns whether `path` is missing, empty, or an unmodified output of `command`."""
    return _get_protection_reason(path, command) is None


def _is_output_of(path: Path, command: Command) -> bool:
    return bool(_read_digests(path, command)) and is_replaceable(path, command)


def is_unmodified_output(path: Path) -> bool:
    """Returns whether any command wrote `path`, and it is unmodified since."""
    return any(_is_output_of(path, command) for command in get_args(Command))


def require_replaceable(path: Path, command: Command) -> None:
    if reason := _get_protection_reason(path, command):
        raise OutputError(f"this would overwrite {path}, which {reason}: move it away, or choose another --output")


def record_digests(path: Path, command: Command, *content_paths: Path) -> None:
    """Lets `command` replace `path` while it equals one of `content_paths`. Without a digest it is never replaced."""
    lines = [f"{command} {_compute_digest(source)}\n" for source in content_paths if source.is_file()]
    with suppress(OSError):
        write_text(_get_digest_path(path), "".join(lines))


@contextmanager
def write_output(path: Path, command: Command) -> Iterator[Path]:
    """Like `atomic_write`, but raises OutputError unless `command` may replace `path`.

    The check runs at the end, since the file may appear or change during the work.
    """
    with atomic_write(path) as partial_path:
        yield partial_path
        require_replaceable(path, command)
        # Both the new and the old digest are recorded, since the process may be killed before the rename.
        record_digests(path, command, partial_path, path)


def remove_output(path: Path, command: Command) -> None:
    """Deletes `path` only if it is an unmodified output of `command`."""
    if _is_output_of(path, command):
        path.unlink(missing_ok=True)
        _get_digest_path(path).unlink(missing_ok=True)


def _iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yields `path`, and then name.2.ext, name.3.ext and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}.{number}")


def find_replaceable_path(path: Path, command: Command) -> Path:
    """Returns the first of `path`, name.2.ext, name.3.ext and so on that `command` may replace."""
    return next(candidate for candidate in _iter_numbered_paths(path) if is_replaceable(candidate, command))


def rename_if_protected(path: Path, command: Command) -> None:
    """Renames `path` to the first unused name.N.ext, which no report reads, unless `command` may replace it."""
    if not is_replaceable(path, command):
        path.rename(next(candidate for candidate in _iter_numbered_paths(path) if not os.path.lexists(candidate)))


def require_directory_name(path: Path) -> None:
    """Refuses a new output directory if the suffix of `path` suggests that the user expects a file."""
    if path.suffix.lower() in FILE_SUFFIXES and not path.is_dir():
        raise OutputError(
            f"--output {path} names a {path.suffix} file, but this command writes a directory of several files: "
            f"pass a directory, such as --output {path.with_suffix('')}"
        )


def resolve_output_file(output: str | os.PathLike[str], data: str | os.PathLike[str], command: Command) -> Path:
    """Checks the `output` of a `command` that reads `data`, before any work is done. Resolves a symbolic link."""
    path = Path(output).expanduser()
    data_path = Path(data).expanduser()
    if path.is_dir():
        raise OutputError(f"--output {path} is a directory: name a file")
    if path.exists() and data_path.exists() and path.samefile(data_path):
        raise OutputError(f"--output {path} is the input, which would be lost")
    if path.is_symlink() and (path.is_file() or not path.exists()):
        path = Path(os.path.realpath(path))
    is_in_run_directory = any(path.with_name(name).exists() for name in (ADAPTER, CHECKPOINT))
    if is_in_run_directory and path.name in RESERVED_NAMES and path.name != PREDICTIONS:
        raise OutputError(f"--output {path} is one of the run's own files, which would be lost")
    require_replaceable(path, command)
    require_writable(path.parent)
    return path
