"""Checks and reports each step's statistics. They are read a few steps late, so the device's queue is never empty."""

import math
import resource
import time
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muap_fast.errors import NumericalError
from muap_fast.runtime.console import Progress
from muap_fast.runtime.device_config import DeviceConfig
from muap_fast.training.monitoring.log import RunLog
from muap_fast.training.step.loader import StepBatch
from muap_fast.training.step.schedule import Schedule
from muap_fast.training.step.train_step import StepStats

MAX_PENDING_STEPS = 2  # The number of steps that the host may queue beyond the last one that it has read.
MIN_LOSS_SCALE = 2.0**-10  # Below this scale, an fp16 overflow is an error instead of a skipped step.
THROUGHPUT_WINDOW_STEPS = 20  # The progress bar averages the throughput over this many steps.


class Timestamp:
    """A point in the device's work: a CUDA event on a GPU, and the current time on a CPU."""

    def __init__(self, on_gpu: bool) -> None:
        self._host_time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        if self._event is not None:
            self._event.record()

    def measure_seconds_since(self, start: "Timestamp") -> float:
        """Waits for the device to reach this timestamp, and returns the time since `start`."""
        if self._event is None or start._event is None:
            return self._host_time - start._host_time
        self._event.synchronize()
        return start._event.elapsed_time(self._event) / 1000


class _PendingStep(NamedTuple):
    batch: StepBatch
    stats: Tensor  # The target of an asynchronous copy. It is valid once the device reaches `end_time`.
    start_time: Timestamp
    end_time: Timestamp
    data_seconds: float


def _flatten_validation_scores(scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the overall scores and those of the mixture, under their keys in log.jsonl."""
    flat_scores = {f"val_{name}": value for name, value in scores.items() if isinstance(value, float)}
    for name, value in scores.get("mixture", {}).items():
        if name != "samples":
            flat_scores[f"val_mixture_{name}"] = value
    return flat_scores


class Monitor:
    """Reports steps to `progress` and to `log`, which is None on all ranks except the main one."""

    def __init__(
        self,
        device_config: DeviceConfig,
        schedule: Schedule,
        log: RunLog | None,
        progress: Progress,
        training_seconds: float,
    ) -> None:
        self._device_config = device_config
        self._schedule = schedule
        self._log = log
        self._progress = progress
        self._pending_steps: deque[_PendingStep] = deque()
        self._recent_sample_counts: deque[int] = deque(maxlen=THROUGHPUT_WINDOW_STEPS)
        self._recent_seconds: deque[float] = deque(maxlen=THROUGHPUT_WINDOW_STEPS)
        self.training_seconds = training_seconds
        self.stop_after_step = math.inf  # The step count by which every rank will have seen a request to stop.
        self.restart_clock()

    def restart_clock(self) -> None:
        """Excludes the time since the last step, such as a validation, from the next step's duration."""
        self._last_timestamp = Timestamp(self._device_config.on_gpu)

    def add_step(self, batch: StepBatch, stats: Tensor, data_seconds: float) -> None:
        """Registers a queued step, whose `StepStats` will be in the device tensor `stats`."""
        host_stats = stats.to("cpu", non_blocking=True)
        end_time = Timestamp(self._device_config.on_gpu)
        self._pending_steps.append(_PendingStep(batch, host_stats, self._last_timestamp, end_time, data_seconds))
        self._last_timestamp = end_time
        while len(self._pending_steps) > MAX_PENDING_STEPS:
            self._report_step(self._pending_steps.popleft(), {})

    def check_pending_steps(self) -> None:
        """Waits for the pending steps, and raises `NumericalError` if one of them had a non-finite gradient."""
        for step in self._pending_steps:
            self._wait_for_stats(step)

    def drain_pending_steps(self, validation_scores: dict[str, Any]) -> None:
        """Reports the pending steps. The record of the last one includes `validation_scores`."""
        while self._pending_steps:
            step = self._pending_steps.popleft()
            is_last = not self._pending_steps
            self._report_step(step, validation_scores if is_last else {})

    def _wait_for_stats(self, step: _PendingStep) -> tuple[StepStats, float]:
        """Returns the statistics of `step` and its duration in seconds."""
        seconds = step.end_time.measure_seconds_since(step.start_time)
        stats = StepStats(*step.stats.tolist())
        is_fp16 = self._device_config.precision == "fp16"
        can_skip_overflow = is_fp16 and stats.loss_scale >= MIN_LOSS_SCALE
        if not math.isfinite(stats.gradient_norm) and not can_skip_overflow:
            quantity = "gradient" if math.isfinite(stats.task_loss + stats.kl + stats.method_loss) else "loss"
            hint = "use --precision bf16 or fp32" if is_fp16 else "try a lower --lr"
            raise NumericalError(
                f"the {quantity} of step {step.batch.step_index + 1} isn't finite (task loss {stats.task_loss:.4g}, "
                f"KL {stats.kl:.4g}). The weights were not updated. In a new run, {hint}."
            )
        return stats, seconds

    def _get_peak_memory_gib(self) -> float:
        if self._device_config.on_gpu:
            # `max_memory_allocated` would first flatten and sort over a hundred other statistics.
            return torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    def _report_step(self, step: _PendingStep, validation_scores: dict[str, Any]) -> None:
        stats, seconds = self._wait_for_stats(step)
        batch = step.batch
        step_count = batch.step_index + 1
        if stats.stop_votes:
            self.stop_after_step = min(self.stop_after_step, step_count + MAX_PENDING_STEPS)
        self.training_seconds += seconds
        self._recent_sample_counts.append(batch.sample_count)
        self._recent_seconds.append(seconds)

        phase = self._schedule.get_phase(batch.step_index)
        epoch = self._schedule.get_epoch(batch.step_index) + 1
        loss = stats.task_loss + phase.kl_weight * stats.kl + stats.method_loss
        throughput = sum(self._recent_sample_counts) / sum(self._recent_seconds)
        self._progress.advance(
            1,
            f"epoch {epoch}/{self._schedule.epoch_count}  {phase.name:9}  loss {loss:.3f}  {throughput:,.1f} samples/s",
        )
        if self._log:
            record = {
                "step": step_count,
                "epoch": epoch,
                "phase": phase.name,
                "loss": loss,
                "task_loss": stats.task_loss,
                "kl": stats.kl,
                "method_loss": stats.method_loss,
                "gradient_norm": stats.gradient_norm,
                "loss_scale": stats.loss_scale,
                "lr": self._schedule.get_lr(batch.step_index),
                "samples_per_second": batch.sample_count / seconds,
                "tflops": batch.flops / seconds / 1e12,
                "memory_gib": self._get_peak_memory_gib(),
                "data_seconds": step.data_seconds,
            }
            self._log.write_record(record | _flatten_validation_scores(validation_scores))
