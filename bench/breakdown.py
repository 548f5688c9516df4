"""Divides a training step's duration into kernel time on the device and CPU time on the host."""

import threading
import time
from collections.abc import Callable, Iterable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.timing import synchronize_device


def compute_union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Returns the length of the union of the (start, end) `intervals`, so that overlapping streams count once."""
    length = 0.0
    covered_until = float("-inf")
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return length


def measure_kernel_seconds(run_steps: Callable[[], object], on_gpu: bool) -> float:
    """Returns the time during which the device runs any kernel or copy of `run_steps`, or on a CPU any torch operator.

    The profiler slows every later launch of its process, so call this after all other timings.
    """
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    device_type = DeviceType.CUDA if on_gpu else DeviceType.CPU
    synchronize_device()
    with profile(activities=[activity]) as profiler:
        run_steps()
        synchronize_device()
    kernels = [
        event for event in profiler.events() if event.device_type == device_type and not event.is_user_annotation
    ]
    if not kernels:
        raise RuntimeError("torch's profiler recorded no kernel")
    microseconds = compute_union_length((event.time_range.start, event.time_range.end) for event in kernels)
    return microseconds / 1e6


def _get_loader_cpu_times() -> dict[threading.Thread, float]:
    return {
        thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        for thread in threading.enumerate()
        if thread.ident and thread.name.startswith("loader")
    }


def measure_host_seconds(run_steps: Callable[[Callable[[], None]], object]) -> tuple[float, float]:
    """Returns the CPU time that `run_steps` takes on this thread, and on the loader's threads.

    A thread spins while the launch queue is full, which would count as CPU time. `run_steps` therefore receives a
    callback to call before each micro-batch. It drains the queue, and its own duration is subtracted.
    """
    drain_seconds = 0.0

    def drain_queue() -> None:
        nonlocal drain_seconds
        drain_start_time = time.thread_time()
        synchronize_device()
        drain_seconds += time.thread_time() - drain_start_time

    synchronize_device()
    loader_start_times = _get_loader_cpu_times()
    start_time = time.thread_time()
    with torch.autograd.set_multithreading_enabled(False):  # Otherwise a GPU's backward passes run on a third thread.
        run_steps(drain_queue)
    main_seconds = time.thread_time() - start_time - drain_seconds
    loader_seconds = sum(
        end_time - loader_start_times.get(thread, 0.0) for thread, end_time in _get_loader_cpu_times().items()
    )
    return main_seconds, loader_seconds
