"""Named ranges for Nsight Systems and torch's profiler, and a timer for the time spent waiting on an iterator."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def trace_range(name: str) -> Iterator[None]:
    """Opens an NVTX range and a `record_function`. The latter costs 10 µs, so it is opened only under the profiler."""
    nvtx_range = torch.cuda.nvtx.range("{}", name) if torch.cuda.is_initialized() else nullcontext()
    profiler_range = torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else nullcontext()
    with nvtx_range, profiler_range:
        yield


class WaitTimer:
    def __init__(self) -> None:
        self._total_seconds = 0.0

    def time_items[T](self, items: Iterator[T]) -> Iterator[T]:
        """Yields `items`, and adds the wait for each one to the total."""
        start_time = time.perf_counter()
        for item in items:
            self._total_seconds += time.perf_counter() - start_time
            yield item
            start_time = time.perf_counter()

    def pop_seconds(self) -> float:
        """Returns the total wait in seconds, and resets it to 0."""
        seconds = self._total_seconds
        self._total_seconds = 0.0
        return seconds
