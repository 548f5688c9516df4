"""Draws the engine's speedup over each baseline, with one panel for each device."""

import json
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from bench.parts import CPU_BASELINES, GPU_BASELINES, VILT_WORKLOADS
from bench.targets import Results, get_metric

# From the Okabe-Ito palette, which is distinguishable with color vision deficiencies.
COLOR_BY_BASELINE = {
    "published": "#0072b2",
    "eager SDPA": "#56b4e9",
    "compiled": "#e69f00",
    "sorted": "#009e73",
    "packed": "#cc79a7",
}
BAR_SPACING = 0.21
type Speedups = dict[str, dict[str, dict[str, float]]]  # by device, workload and baseline


def collect_speedups(device_results: list[Results]) -> Speedups:
    """Omits each device, workload and baseline that has no measurement."""
    speedups: Speedups = {}
    for results in device_results:
        name_template = "compare/{}/head" if results["on_gpu"] else "step/{}"
        baselines = GPU_BASELINES if results["on_gpu"] else CPU_BASELINES
        for workload, baseline in product(VILT_WORKLOADS, baselines):
            if speedup := get_metric(results, name_template.format(workload), "speedup", "engine", baseline):
                speedups.setdefault(results["device"], {}).setdefault(workload, {})[baseline] = speedup
    return speedups


def draw_chart(speedups: Speedups, path: Path) -> None:
    """Writes a PNG file to `path`. Its metadata holds `speedups`, so that a test can detect a stale chart."""
    panel_widths = [1 + len(workloads) for workloads in speedups.values()]
    figure = Figure(figsize=(max(6, 1.5 * sum(panel_widths)), 3.4), layout="constrained")
    panels = figure.subplots(1, len(speedups), squeeze=False, sharey=True, width_ratios=panel_widths)[0]
    bar_by_baseline = {}
    for axes, (device, workloads) in zip(panels, speedups.items(), strict=True):
        for group_index, speedup_by_baseline in enumerate(workloads.values()):
            for bar_index, (baseline, speedup) in enumerate(speedup_by_baseline.items()):
                center = group_index + BAR_SPACING * (bar_index - (len(speedup_by_baseline) - 1) / 2)
                bar = axes.bar(center, speedup, 0.92 * BAR_SPACING, color=COLOR_BY_BASELINE[baseline])
                axes.bar_label(bar, fmt="{:.1f}\N{MULTIPLICATION SIGN}", padding=2, fontsize=8)
                bar_by_baseline[baseline] = bar
        axes.axhline(1, color="gray", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_xticks(range(len(workloads)), list(workloads))
        axes.set(title=device, xlim=(-0.6, len(workloads) - 0.4), ymargin=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speedup")
    figure.legend(
        bar_by_baseline.values(),
        bar_by_baseline.keys(),
        frameon=False,
        loc="outside lower center",
        ncols=len(bar_by_baseline),
    )
    figure.savefig(path, dpi=110, metadata={"Description": json.dumps(speedups)})
