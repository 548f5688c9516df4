"""Temporary `.partial` directories next to an output, and the removal of those that killed processes left.

The process that owns one holds an `flock` on a file in it. The kernel releases that lock however the process ends, so
a directory whose lock can be taken is stale.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

LOCK_FILE = ".muap.lock"
SUFFIX = ".muap.partial"
MAX_PREFIX_LENGTH = 48  # characters of up to 4 bytes, in a file name of at most 255 bytes
_PARTIAL_NAME = re.compile(rf"\..+\.[a-z0-9_]{{8}}{re.escape(SUFFIX)}", re.DOTALL)


@contextmanager
def _open_lock_file(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory / LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_current_lock_file(descriptor: int, directory: Path) -> bool:
    """Returns False if another process deleted the lock file between this one's `open` and its `flock`."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), (directory / LOCK_FILE).stat())
    return False


def _remove_if_unlocked(directory: Path) -> None:
    with _open_lock_file(directory) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_current_lock_file(descriptor, directory):
            shutil.rmtree(directory, ignore_errors=True)
    directory.rmdir()  # NFS keeps a deleted file in its directory until it is closed.


def remove_stale_partials(parent: Path) -> None:
    """Deletes the partial directories in `parent`, except those that are locked or that this user may not delete."""
    try:
        names = os.listdir(parent)  # noqa: PTH208 (several times as fast as iterdir in a large directory)
    except OSError:
        return
    for name in names:
        if name.endswith(SUFFIX) and _PARTIAL_NAME.fullmatch(name):
            with suppress(OSError):
                if not (parent / name).is_symlink():
                    _remove_if_unlocked(parent / name)


@contextmanager
def create_partial_directory(target: Path) -> Iterator[Path]:
    """Yields a new directory next to `target` that holds only LOCK_FILE, and deletes it afterwards."""
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_partials(target.parent)
    while True:  # Another process may remove the directory as stale until it is locked.
        directory = Path(mkdtemp(SUFFIX, f".{target.name[:MAX_PREFIX_LENGTH]}.", target.parent))
        try:
            with ExitStack() as stack:
                try:
                    descriptor = stack.enter_context(_open_lock_file(directory))
                except FileNotFoundError:
                    continue
                with suppress(OSError):  # On a file system without flock, no other process can lock and remove it.
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                if _is_current_lock_file(descriptor, directory):
                    yield directory
                    return
        finally:
            shutil.rmtree(directory, ignore_errors=True)
