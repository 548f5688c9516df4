"""Finds the fastest implementation of a call by timing all candidates."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from muap_kernels.backends.torch_private import spin_gpu
from muap_kernels.dispatch.agreement import KernelMismatchError, require_agreement

ROUND_COUNT = 5
# From round FIRST_PRUNING_ROUND on, a candidate that is PRUNE_FACTOR times slower than the fastest is dropped.
FIRST_PRUNING_ROUND = 2
PRUNE_FACTOR = 1.5
GPU_REPEAT_COUNT = 8
GPU_SPIN_CYCLES = 2_000_000

logger = logging.getLogger(__name__)


def make_timer(call: Callable[[], Any], on_gpu: bool) -> Callable[[], float]:
    """Returns a function that measures the duration of `call` in seconds: on the device if `on_gpu`."""

    def measure_host_seconds() -> float:
        start_time = time.perf_counter()
        call()
        return time.perf_counter() - start_time

    def measure_device_seconds() -> float:
        start_event = torch.cuda.Event(enable_timing=True)
        end_event = torch.cuda.Event(enable_timing=True)
        # In a training step the host runs ahead of the device. Keeping the device busy while the calls are queued
        # excludes their launch cost here too.
        spin_gpu(GPU_SPIN_CYCLES)
        start_event.record()
        for _ in range(GPU_REPEAT_COUNT):
            call()
        end_event.record()
        end_event.synchronize()
        return start_event.elapsed_time(end_event) / 1000 / GPU_REPEAT_COUNT

    return measure_device_seconds if on_gpu else measure_host_seconds


def _make_timers_for_correct_calls(
    operation_name: str, calls: Mapping[str, Callable[[], Any]], expected: Any, on_gpu: bool
) -> dict[str, Callable[[], float]]:
    """Returns a timer for each of `calls` that returns `expected`, and logs a warning for each of the others."""
    timers = {}
    failures = []
    for name, call in calls.items():
        try:
            require_agreement("the result", call(), expected)
            timers[name] = make_timer(call, on_gpu)
        except Exception as error:  # A tile may not fit this device, or a library may not support this shape.
            reason = " ".join(str(error).split()) or type(error).__name__
            failures.append(f"{name}: {reason}")
            logger.warning("%s is tuned without %s: %s", operation_name, name, reason)
    if not timers:
        raise KernelMismatchError(f"no implementation of {operation_name} works ({'; '.join(failures)})")
    return timers


def find_fastest(operation_name: str, calls: Mapping[str, Callable[[], Any]], expected: Any, on_gpu: bool) -> str:
    """Returns the name of the fastest of `calls` that returns `expected`, by the medians of interleaved timings."""
    timers = _make_timers_for_correct_calls(operation_name, calls, expected, on_gpu)
    durations_by_name: dict[str, list[float]] = {name: [] for name in timers}
    for round_index in range(ROUND_COUNT):
        if round_index >= FIRST_PRUNING_ROUND:
            max_duration = PRUNE_FACTOR * min(min(durations) for durations in durations_by_name.values())
            durations_by_name = {
                name: durations for name, durations in durations_by_name.items() if min(durations) <= max_duration
            }
        if len(durations_by_name) == 1:
            return next(iter(durations_by_name))
        for name, durations in durations_by_name.items():
            durations.append(timers[name]())
    return min(durations_by_name, key=lambda name: statistics.median(durations_by_name[name]))
