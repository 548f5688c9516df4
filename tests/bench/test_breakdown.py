import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import DeviceType

from bench import breakdown, steps
from muap_fast.engine.executor import Executor
from muap_fast.runtime.threads import prefetch_items


def make_event(start, end, device_type=DeviceType.CUDA, is_user_annotation=False):
    time_range = SimpleNamespace(start=start, end=end)
    return SimpleNamespace(time_range=time_range, device_type=device_type, is_user_annotation=is_user_annotation)


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_intervals_count_once(seed):
    rng = np.random.default_rng(seed)
    intervals = [(start, start + rng.integers(12)) for start in rng.integers(100, size=20)]
    covered_points = {point for interval in intervals for point in range(*interval)}
    assert breakdown.compute_union_length(intervals) == len(covered_points)


def test_kernel_time_excludes_launches_and_annotations(monkeypatch):
    non_kernel_events = [make_event(0, 900, DeviceType.CPU), make_event(0, 800, is_user_annotation=True)]
    kernel_events = [make_event(10, 40), make_event(30, 50), make_event(70, 80)]
    monkeypatch.setattr(torch.profiler.profile, "events", lambda _: non_kernel_events + kernel_events)
    monkeypatch.setattr(breakdown, "ProfilerActivity", SimpleNamespace(CUDA=torch.profiler.ProfilerActivity.CPU))
    assert breakdown.measure_kernel_seconds(lambda: None, on_gpu=True) == pytest.approx(50e-6)
    kernel_events.clear()
    with pytest.raises(RuntimeError, match="no kernel"):
        breakdown.measure_kernel_seconds(lambda: None, on_gpu=True)


def test_host_time_includes_both_threads_and_excludes_synchronization(monkeypatch):
    seconds_by_thread = Counter()

    def advance_clock(seconds):
        seconds_by_thread[threading.get_ident()] += seconds

    fake_time = SimpleNamespace(
        thread_time=lambda: seconds_by_thread[threading.get_ident()],
        clock_gettime=seconds_by_thread.__getitem__,
        pthread_getcpuclockid=lambda thread_id: thread_id,
    )
    monkeypatch.setattr(breakdown, "time", fake_time)
    monkeypatch.setattr(breakdown, "synchronize_device", lambda: advance_clock(100))
    load_permits = threading.Semaphore(1)

    def iter_batches():
        for _ in range(5):
            load_permits.acquire()
            advance_clock(3)
            yield

    batches = prefetch_items(iter_batches(), depth=1)
    next(batches)

    def run_steps(drain_queue):
        assert not torch.autograd.is_multithreading_enabled()
        for _ in range(4):
            load_permits.release()
            next(batches)
            drain_queue()
            advance_clock(5)

    assert breakdown.measure_host_seconds(run_steps) == (4 * 5, 4 * 3)


def test_breakdown_runs_after_all_timed_rounds(job, monkeypatch):
    calls = []
    compute_gradients = Executor.compute_gradients
    record_rates = steps.record_rates

    def record_launch(*arguments):
        calls.append("launch")
        return compute_gradients(*arguments)

    def record_fake_rates(job, rates):
        calls[:] = [call for call in calls if call != "launch"] + ["timed"]
        record_rates(job, {name: [2.0] for name in rates})

    def get_fake_host_seconds(run_steps):
        run_steps(lambda: calls.append("drain"))
        return 0.5, 0.25

    def get_fake_kernel_seconds(*_):
        calls.append("profiled")
        return 6.0

    monkeypatch.setattr(Executor, "compute_gradients", record_launch)
    monkeypatch.setattr(steps, "record_rates", record_fake_rates)
    monkeypatch.setattr(steps, "measure_host_seconds", get_fake_host_seconds)
    monkeypatch.setattr(steps, "measure_kernel_seconds", get_fake_kernel_seconds)
    steps.measure_steps(job, "memes", {"one micro-batch": {}, "one sample each": {"row_budget": 1}})
    assert calls == ["timed", *["drain", "launch"] * (2 + 16), "profiled", "profiled"]
    expected = {"step": 4.0, "kernels": 3.0, "host": 0.375, "loader": 0.125, "idle_share": 0.25, "host_share": 0.125}
    assert job.metrics["breakdown"] == {"one micro-batch": expected, "one sample each": expected}


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_gpu_step_has_kernel_time(job, graphs):
    steps.measure_steps(job, "memes", {"engine": {"graphs": graphs}})
    assert "errors" not in job.metrics
    assert job.metrics["breakdown"]["engine"]["kernels"] > 0
