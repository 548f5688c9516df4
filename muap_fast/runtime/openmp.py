"""Configures OpenMP before torch loads it. This module does not import torch."""

import os
from contextlib import AbstractContextManager, nullcontext

from muap_fast.runtime.overrides import Override, SharedOverrides

SPIN_COUNT_VARIABLE = "GOMP_SPINCOUNT"
SPIN_COUNT = "3000"  # GNU OpenMP's default is 300,000.


def _set_spin_count(value: str | None) -> None:
    if value is None:
        del os.environ[SPIN_COUNT_VARIABLE]
    else:
        os.environ[SPIN_COUNT_VARIABLE] = value


_SPIN_COUNT_OVERRIDE = SharedOverrides(
    Override(lambda: os.environ.get(SPIN_COUNT_VARIABLE), _set_spin_count, SPIN_COUNT)
)


def limit_thread_spinning() -> AbstractContextManager[None]:
    """Gives an OpenMP runtime that loads in this context `SPIN_COUNT`, unless the environment sets a wait policy.

    By default a waiting thread spins for milliseconds. If other processes use the cores, that keeps the thread that it
    waits for from running, and every small operation takes that long.
    """
    spin_count = os.environ.get(SPIN_COUNT_VARIABLE, SPIN_COUNT)
    return _SPIN_COUNT_OVERRIDE if spin_count == SPIN_COUNT and "OMP_WAIT_POLICY" not in os.environ else nullcontext()
