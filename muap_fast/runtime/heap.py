"""Keeps freed memory in the process while a model runs on a CPU.

By default glibc returns each large block to the kernel, and the page faults on reusing it cost a quarter of a step.
"""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext

from muap_fast.runtime.overrides import Override, SharedOverrides

# The parameters of mallopt, from <malloc.h>.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4

RETAINING_PARAMETERS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# The values at which glibc's dynamic tuning converges.
DEFAULT_PARAMETERS = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 * 2**20, M_TRIM_THRESHOLD: 64 * 2**20}


def _set_retention(is_enabled: bool) -> None:
    libc = ctypes.CDLL(None)
    for parameter, value in (RETAINING_PARAMETERS if is_enabled else DEFAULT_PARAMETERS).items():
        libc.mallopt(parameter, value)
    if not is_enabled:
        libc.malloc_trim(0)


# glibc has no getter for its parameters, so they are assumed to be the defaults.
_RETENTION = SharedOverrides(Override(lambda: False, _set_retention, True))


def retain_freed_memory() -> AbstractContextManager[None]:
    """Disables `mmap` allocations and heap trimming until the last thread exits. Only glibc supports that."""
    return _RETENTION if platform.libc_ver()[0] == "glibc" else nullcontext()
