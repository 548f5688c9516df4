"""Read-only directories that are read-only for root too."""

import ctypes
import os

LINUX_CAPABILITY_VERSION_3 = 0x20080522


def drop_capabilities():
    """Makes file permissions apply to this thread and those that it starts. Call it first in a subprocess."""
    header = (ctypes.c_uint32 * 2)(LINUX_CAPABILITY_VERSION_3, 0)
    empty_sets = (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, empty_sets) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def make_read_only(directory):
    for path in [directory, *directory.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
