"""Renders results and targets as Markdown tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bench import targets
from bench.targets import Results, Target, get_metric
from muap_fast.storage.markdown import format_markdown_table

SCALE_AND_UNIT_BY_SECTION = {
    "samples_per_second": (1, "samples/s"),
    "seconds": (1, "s"),
    "one_sample_seconds": (1000, "ms a sample"),
    "peak_gib": (1, "GiB"),
    "peak_host_gib": (1, "GiB of host memory at most"),
}
ENGINE_PREFIX = "engine:"  # of the engine's implementations in the kernel benchmarks


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Omits each row that has only its label, and each empty column. Returns "" if no row remains."""
    nonempty_rows = [row for row in rows if any(row[1:])]
    if not nonempty_rows:
        return ""
    column_indices = [index for index in range(len(header)) if any(row[index] for row in nonempty_rows)]
    header_cells, *row_cells = ([row[index] for index in column_indices] for row in (header, *nonempty_rows))
    return format_markdown_table(header_cells, row_cells, label_column_count=None)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _format_goal(target: Target) -> str:
    goal = re.sub(r":\.\df", ":g", target.format_string).format(target.goal)  # `g` omits trailing zeros.
    return f"at most {goal}" if target.is_upper_bound else goal


def _format_speedup_goals() -> str:
    workloads_by_goal: dict[tuple[str, float], list[str]] = defaultdict(list)
    for workload, goals in targets.SPEEDUP_GOALS.items():
        for baseline, goal in goals.items():
            workloads_by_goal[baseline, goal].append(workload)
    descriptions = []
    for (baseline, goal), workloads in sorted(workloads_by_goal.items()):
        description = f"{goal:g}\N{MULTIPLICATION SIGN} {baseline}"
        if len(workloads) < len(targets.SPEEDUP_GOALS):
            description += f" on {' and '.join(workloads)}"
        descriptions.append(description)
    return ", ".join(descriptions)


def render_targets_table() -> str:
    rows = [("Each workload and fusion, with the same dropout on both sides", _format_speedup_goals())]
    rows += [(target.label, _format_goal(target)) for target in targets.iter_gpu_targets()]
    for target in targets.iter_siglip_targets(on_gpu=True):
        if target.goal:
            rows.append((f"SigLIP. {target.label}", _format_goal(target)))
    for target in targets.iter_lora_targets(on_gpu=True):
        if target.goal:
            rows.append((f"LoRA on SigLIP. {target.label}", _format_goal(target)))
    rows += [(target.label, _format_goal(target)) for target in targets.iter_adapter_targets(True) if target.goal]
    return _render_table((f"On one {' or '.join(targets.TARGET_GPUS)}", "Target"), rows)


def _format_cell(target: Target, results: Results) -> str:
    """Formats the measured value, followed by its goal if that applies to the device."""
    value = target.get_value(results)
    if value is None:
        return ""
    cell = target.format_string.format(value)
    is_target_device = not results["on_gpu"] or any(name in results["device"] for name in targets.TARGET_GPUS)
    if target.goal is None or not is_target_device:
        return cell
    if not target.is_met(value):
        cell += ", **missed**"
    return f"{cell} (target {_format_goal(target)})"


def _render_measured_targets(title: str, rows: Iterable[Target], results: Results) -> str:
    return _render_table((title, "Measured"), [(target.label, _format_cell(target, results)) for target in rows])


def _render_comparison_table(results: Results) -> str:
    if results["on_gpu"]:
        title = "bf16, batch 256"
        targets_by_row = targets.get_gpu_comparisons()
    else:
        title = "float32, batch 8, head fusion"
        targets_by_row = targets.get_cpu_comparisons()
    column_labels = [target.label for target in next(iter(targets_by_row.values()))]
    rows = []
    for row_label, row_targets in targets_by_row.items():
        cells = {target.label: _format_cell(target, results) for target in row_targets}
        rows.append([row_label, *(cells.get(label, "") for label in column_labels)])
    return _render_table([title, *column_labels], rows)


def _iter_breakdown_rows(results: Results) -> Iterator[list[str]]:
    for name in results["measurements"]:
        for variant, breakdown in (get_metric(results, name, "breakdown") or {}).items():
            durations = [_format_number(1000 * breakdown[key]) for key in ("step", "kernels", "host", "loader")]
            yield [f"{name}: {variant}", *durations, f"{breakdown['idle_share']:.0%}"]


def _iter_median_rows(results: Results) -> Iterator[tuple[str, str]]:
    """Yields a row for every timing that the comparison table lacks."""
    for name in results["measurements"]:
        if name.startswith("compare/") or (name.startswith("step/") and not results["on_gpu"]):
            continue
        for section, (scale, unit) in SCALE_AND_UNIT_BY_SECTION.items():
            if values := get_metric(results, name, section):
                cells = [f"{variant}: {_format_number(value * scale)}" for variant, value in values.items()]
                yield f"{name}, {unit}", "; ".join(cells)


def _find_fastest(timings: Iterable[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    return min(timings, key=lambda timing: timing["seconds"], default=None)


def _format_timing(timing: Mapping[str, Any] | None, with_name: bool = False) -> str:
    if timing is None:
        return ""
    milliseconds = _format_number(timing["seconds"] * 1000)
    return f"{milliseconds} ({timing['contender'].removeprefix(ENGINE_PREFIX)})" if with_name else milliseconds


def _iter_kernel_rows(results: Results) -> Iterator[list[str]]:
    timings_by_row: dict[str, dict[str, Any]] = defaultdict(dict)  # by row label, then by implementation
    for name in results["measurements"]:
        if name.startswith("kernels/"):
            shape = name.split("/")[1]
            for timing in (get_metric(results, name, "passed") or {}).values():
                timings_by_row[f"{timing['operation']}, {shape}"][timing["contender"]] = timing

    for label, timings in timings_by_row.items():
        eager = timings.pop("eager", None)
        compiled = timings.pop("compiled", None)
        engine = _find_fastest(timing for name, timing in timings.items() if name.startswith(ENGINE_PREFIX))
        library = _find_fastest(timing for name, timing in timings.items() if not name.startswith(ENGINE_PREFIX))
        achieved_rate = ""
        if engine:
            achieved_rate = (
                f"{_format_number(engine['achieved'])} of {_format_number(engine['ceiling'])} {engine['unit']}"
            )
        yield [
            label,
            _format_timing(engine, with_name=True),
            achieved_rate,
            _format_timing(eager),
            _format_timing(compiled),
            _format_timing(library, with_name=True),
        ]


def _iter_provenance_lines(results: Results) -> Iterator[str]:
    """Yields each commit with its library versions. If there are several, each line names its measurements."""
    names_by_provenance: dict[str, list[str]] = defaultdict(list)
    for name, entry in results["measurements"].items():
        versions = ", ".join(f"{library} {version}" for library, version in entry["versions"].items() if version)
        commit = f"Commit {entry['commit']}" if entry.get("commit") else "An unrecorded commit"
        names_by_provenance[f"{commit}; {versions}"].append(f"`{name}`")
    for provenance, names in names_by_provenance.items():
        yield f"{provenance}: {', '.join(names)}." if len(names_by_provenance) > 1 else f"{provenance}."


def _iter_device_blocks(results: Results) -> Iterator[str]:
    on_gpu = results["on_gpu"]
    yield f"### {results['device']}"
    yield from _iter_provenance_lines(results)
    yield _render_comparison_table(results)
    yield _render_measured_targets(
        "Figure", targets.iter_gpu_targets() if on_gpu else targets.iter_cpu_targets(), results
    )
    yield _render_measured_targets("SigLIP", targets.iter_siglip_targets(on_gpu), results)
    yield _render_measured_targets("LoRA on SigLIP", targets.iter_lora_targets(on_gpu), results)
    yield _render_measured_targets("MoRA and DCP", targets.iter_adapter_targets(on_gpu), results)
    breakdown_header = "A step, ms", "Whole", "Kernels", "Host", "Of it, the loader", "Idle"
    yield _render_table(breakdown_header, _iter_breakdown_rows(results))
    yield _render_table(("Measurement", "Medians"), _iter_median_rows(results))
    kernel_header = "Operation, shape", "Engine, ms", "Achieved", "Eager", "Compiled", "Best other library"
    yield _render_table(kernel_header, _iter_kernel_rows(results))
    entries = results["measurements"]
    if unfinished := [f"`{name}` ({entry['status']})" for name, entry in entries.items() if entry["status"] != "done"]:
        yield f"These didn't end cleanly, and show only what they had measured: {', '.join(unfinished)}."


def render_markdown(device_results: list[Results]) -> str:
    return "\n\n".join(block for results in device_results for block in _iter_device_blocks(results) if block)
