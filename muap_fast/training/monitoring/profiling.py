"""Implements --profile: marks one window of warm steps for nsys, and records the next with torch's profiler.

There are two windows because the two profilers cannot subscribe to the device at the same time.
"""

import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from muap_fast.artifacts.run_directory import write_editable_output
from muap_fast.runtime.console import logger
from muap_fast.storage.markdown import format_markdown_table

WARMUP_STEPS = 5
WINDOW_STEPS = 5  # One cycle of MuAP's phases.
MIN_PROFILED_STEPS = WARMUP_STEPS + 2 * WINDOW_STEPS
MAX_TABLE_ROWS = 25
MAX_NAME_LENGTH = 90


def _format_step_milliseconds(window_microseconds: float) -> str:
    return f"{window_microseconds / WINDOW_STEPS / 1000:.3f}"


def _format_table(title: str, microseconds_by_name: dict[str, float], total_microseconds: float) -> str:
    rows = []
    longest_first = sorted(microseconds_by_name.items(), key=lambda item: -item[1])
    for name, microseconds in longest_first[:MAX_TABLE_ROWS]:
        cell = name[:MAX_NAME_LENGTH].replace("|", "/")
        rows.append([cell, _format_step_milliseconds(microseconds), f"{microseconds / total_microseconds:.1%}"])
    return format_markdown_table([title, "ms a step", "Share"], rows)


def _is_region(event: Any) -> bool:
    """Returns whether `event` is a traced range within a step. torch's own annotations have a "#" in their name."""
    return event.is_user_annotation and not event.name.endswith(" step") and "#" not in event.name


def _is_inside_region(event: Any) -> bool:
    """Returns whether a region encloses `event`, as a validation encloses its layers. Its time must not count twice."""
    parent = event.cpu_parent
    return parent is not None and (_is_region(parent) or _is_inside_region(parent))


def format_time_tables(events: Any, on_gpu: bool) -> str:
    """Returns Markdown tables of the time by region, with all layers summed, and by kernel or operator."""
    region_microseconds: dict[str, float] = defaultdict(float)
    operator_microseconds: dict[str, float] = defaultdict(float)
    for event in events:
        is_host_event = event.device_type == torch.autograd.DeviceType.CPU
        if event.is_user_annotation:
            if not on_gpu:
                operator_microseconds["Python, between operators"] += event.self_cpu_time_total
            if is_host_event and _is_region(event) and not _is_inside_region(event):
                name_without_index = " ".join(word for word in event.name.split() if not word.isdigit())
                region_microseconds[name_without_index] += event.device_time_total if on_gpu else event.cpu_time_total
        elif on_gpu and not is_host_event:
            operator_microseconds[event.name] += event.self_device_time_total
        elif not on_gpu and is_host_event:
            operator_microseconds[event.name] += event.self_cpu_time_total
    total_microseconds = sum(operator_microseconds.values()) or 1.0
    device_name = "Device" if on_gpu else "CPU"
    step_milliseconds = _format_step_milliseconds(total_microseconds)
    sections = [
        f"{device_name} time over {WINDOW_STEPS} warm steps: {step_milliseconds} ms a step.",
        _format_table("Region", region_microseconds, total_microseconds),
        _format_table("Kernel" if on_gpu else "Operator", operator_microseconds, total_microseconds),
    ]
    return "\n\n".join(sections) + "\n"


class Profiler:
    """Opens and closes the two windows as steps complete, and writes torch's profile to `output_directory`."""

    def __init__(self, output_directory: Path, on_gpu: bool) -> None:
        self._output_directory = output_directory
        self._on_gpu = on_gpu
        self._completed_steps = 0
        self._window = ExitStack()
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        is_under_nsys = "NSYS_PROFILING_SESSION_ID" in os.environ
        self._torch_profiler = None if is_under_nsys else profile(activities=activities)

    def record_step(self) -> None:
        """Must be called after each step."""
        self._completed_steps += 1
        if self._completed_steps == WARMUP_STEPS:
            self._close_window()
            if self._on_gpu:
                self._window.enter_context(torch.cuda.profiler.profile())
        elif self._completed_steps == WARMUP_STEPS + WINDOW_STEPS:
            self._close_window()
            if self._torch_profiler:
                self._window.enter_context(self._torch_profiler)
        elif self._completed_steps == MIN_PROFILED_STEPS:
            self._close_window()
            if self._torch_profiler:
                self._write_profile(self._torch_profiler)

    def close(self) -> None:
        self._window.close()

    def _close_window(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        self._window.close()

    def _write_profile(self, torch_profiler: profile) -> None:
        table_path = self._output_directory / "steps.md"
        with write_editable_output(self._output_directory / "trace.json") as temporary_path:
            torch_profiler.export_chrome_trace(str(temporary_path))
        with write_editable_output(table_path) as temporary_path:
            temporary_path.write_text(format_time_tables(torch_profiler.events(), self._on_gpu), encoding="utf-8")
        logger.info(f"Profile: {table_path}, and trace.json in the same directory")
