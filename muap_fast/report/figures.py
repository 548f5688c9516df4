"""Draws tables as matplotlib figures."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from muap_fast.report.table import SCORE_NAME, Entry, Table, format_label, sort_labels

# Okabe and Ito's palette, which is safe for color blindness.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#555555")
MARKERS = "osD^vPX*"
MAX_PANEL_COLUMNS = 3
MAX_PANEL_COUNT = 24

# "line" has markers and "curve" has none. "points" has error bars over a categorical x axis.
SeriesStyle = Literal["line", "curve", "points"]


def _create_panels(
    entries: Sequence[Entry], dimensions: Sequence[str], panel_size: tuple[float, float], max_column_count: int
) -> tuple[Figure, list[tuple[Axes, list[Entry]]]]:
    """Returns a figure, and a panel with its `entries` for each score name and combination of labels on `dimensions`.

    `panel_size` is the width and height in inches.
    """
    entries_by_panel = defaultdict(list)
    for entry in entries:
        labels = [format_label(name, entry.labels[name]) for name in dimensions if name != SCORE_NAME]
        entries_by_panel[", ".join(labels), entry.labels[SCORE_NAME]].append(entry)
    panel_count = min(len(entries_by_panel), MAX_PANEL_COUNT)
    column_count = min(panel_count, max_column_count)
    if panel_count == 4 and column_count > 1:
        column_count = 2
    row_count = math.ceil(panel_count / column_count)

    width, height = panel_size
    figure = Figure((max(6.0, width * column_count), height * row_count + 0.5), layout="constrained")
    if panel_count < len(entries_by_panel):
        figure.supxlabel(f"The first {panel_count} of {len(entries_by_panel)} panels")
    panels: list[tuple[Axes, list[Entry]]] = []
    for (title, _), panel_entries in list(entries_by_panel.items())[:panel_count]:
        axes = figure.add_subplot(row_count, column_count, len(panels) + 1, title=textwrap.fill(title, 44))
        panels.append((axes, panel_entries))
    return figure, panels


def _draw_series(axes: Axes, entries: list[Entry], positions: np.ndarray, index: int, style: SeriesStyle) -> Any:
    """Draws `entries` at the x `positions` [entries], as the series number `index`. Returns its legend handle."""
    means = np.array([entry.mean for entry in entries], float)
    deviations = np.array([entry.standard_deviation or 0.0 for entry in entries])
    color = COLORS[index % len(COLORS)]
    line_style: dict[str, Any] = {"color": color, "markersize": 4.5, "linewidth": 1.4}
    if style != "curve" or len(entries) == 1:
        line_style["marker"] = MARKERS[index % len(MARKERS)]
    if style == "points":
        return axes.errorbar(positions, means, deviations, linestyle="", **line_style)
    axes.fill_between(positions, means - deviations, means + deviations, color=color, alpha=0.13, linewidth=0)
    return axes.plot(positions, means, **line_style)[0]


def _choose_series_dimension(study_axes: Sequence[str], x_dimension: str) -> str:
    candidates = [axis for axis in study_axes if axis != x_dimension]
    if "method" in candidates:
        return "method"
    return candidates[-1] if candidates else SCORE_NAME


def draw_series_figure(
    table: Table, x_dimension: str, study_axes: Sequence[str], style: SeriesStyle = "line"
) -> Figure:
    """Draws scores against `x_dimension`, with a series for each method, or else each label of the last axis."""
    series_dimension = _choose_series_dimension(study_axes, x_dimension)
    series_labels = sort_labels(table.get_labels(series_dimension))
    x_labels = table.get_labels(x_dimension)
    panel_dimensions = [name for name in table.dimensions if name not in (x_dimension, series_dimension)]
    figure, panels = _create_panels(table.entries, panel_dimensions, (3.5, 2.9), MAX_PANEL_COLUMNS)

    legend_handles = {}
    first_axes_by_scale: dict[tuple[str | None, str], Axes] = {}
    for axes, panel_entries in panels:
        for index, label in enumerate(series_labels):
            entries = [entry for entry in panel_entries if entry.labels[series_dimension] == label]
            if style == "points":
                offset = (index - (len(series_labels) - 1) / 2) * 0.5 / len(series_labels)
                positions = np.array([x_labels.index(entry.labels[x_dimension]) + offset for entry in entries])
                axes.set(xticks=range(len(x_labels)), xticklabels=x_labels, xlim=(-0.5, len(x_labels) - 0.5))
            else:
                entries.sort(key=lambda entry: float(entry.labels[x_dimension]))
                positions = np.array([float(entry.labels[x_dimension]) for entry in entries])
                axes.set_xlabel(x_dimension.replace("_", " "))
            if entries:
                handle = _draw_series(axes, entries, positions, index, style)
                legend_handles[format_label(series_dimension, label)] = handle
        score_name = panel_entries[0].labels[SCORE_NAME]
        axes.set_ylabel(score_name if score_name.endswith("loss") else f"{score_name} (%)")
        axes.grid(axis="y")
        # Panels with the same data and score share their y axis.
        first_axes = first_axes_by_scale.setdefault((panel_entries[0].labels.get("data"), score_name), axes)
        if first_axes is not axes:
            axes.sharey(first_axes)
            axes.autoscale(axis="y")
    if series_dimension != SCORE_NAME:
        column_count = min(5, len(series_labels))
        figure.legend(legend_handles.values(), legend_handles.keys(), loc="outside upper center", ncols=column_count)
    return figure


def draw_heat_map(table: Table) -> Figure:
    """Draws the means in `table`, with a panel for each data set and score, since those share no scale."""
    panel_dimensions = [name for name in table.row_dimensions if name in ("data", SCORE_NAME)]
    panel_height = 1.0 + 0.4 * min(len(table.rows), 20)
    figure, panels = _create_panels(table.entries, panel_dimensions, (7.0, panel_height), 1)
    for axes, entries in panels:
        panel = replace(table, entries=entries)
        row_titles = []
        for row_labels, _ in panel.rows:
            pairs = zip(panel.row_dimensions, row_labels, strict=True)
            titles = [format_label(name, label) for name, label in pairs if name not in panel_dimensions]
            row_titles.append(", ".join(titles))
        means = np.array([[entry.mean if entry else np.nan for entry in cells] for _, cells in panel.rows])
        image = axes.imshow(means, cmap="Blues", aspect="auto")
        shades = np.asarray(image.norm(means))  # from 0 to 1
        for (row, column), value in np.ndenumerate(means):
            if not np.isnan(value):
                color = "white" if shades[row, column] > 0.6 else "black"
                axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=color)
        x_title = table.column_dimension.replace("_", " ")
        axes.set(xticks=range(len(panel.columns)), xticklabels=panel.columns, xlabel=x_title)
        axes.set(yticks=range(len(row_titles)), yticklabels=row_titles)
        figure.colorbar(image, label=f"{entries[0].labels[SCORE_NAME]} (%)")
    return figure


def draw_forest_plot(table: Table) -> Figure:
    """Draws each difference in `table` with its interval, on one line for each label of the baseline's axis."""
    axis = table.baseline_axis
    labels = sort_labels(table.get_labels(axis))
    tick_labels = [textwrap.fill(format_label(axis, label), 28, max_lines=2) for label in labels]
    panel_dimensions = [name for name in table.dimensions if name != axis]
    figure, panels = _create_panels(table.entries, panel_dimensions, (3.5, 0.9 + 0.3 * len(labels)), MAX_PANEL_COLUMNS)
    for axes, entries in panels:
        positions = [labels.index(entry.labels[axis]) for entry in entries]
        lows, highs = np.transpose([entry.interval or () for entry in entries])
        axes.axvline(0, color="#888", linewidth=0.8)
        axes.hlines(positions, lows, highs, color=COLORS[0])
        axes.plot([entry.mean for entry in entries], positions, "o", color=COLORS[0], markersize=4.5)
        axes.set(yticks=range(len(labels)), yticklabels=tick_labels, ylim=(len(labels) - 0.5, -0.5))
        subplot_spec = axes.get_subplotspec()
        assert subplot_spec is not None
        axes.tick_params(labelleft=subplot_spec.is_first_col())
        axes.set_xlabel(f"{entries[0].labels[SCORE_NAME]} (points)")
    return figure


def draw_reliability_diagram(bins: list[dict[str, Any]]) -> Figure:
    """Draws accuracy against confidence, above a histogram of the decisions in each of `bins`."""
    figure = Figure((4.6, 4.6), layout="constrained")
    curve_axes, histogram_axes = figure.subplots(2, sharex=True, height_ratios=(3.5, 1))

    filled_bins = [statistics for statistics in bins if statistics["samples"]]
    confidence = np.array([100 * statistics["confidence"] for statistics in filled_bins])
    accuracy = np.array([100 * statistics["accuracy"] for statistics in filled_bins])
    sizes = np.array([statistics["samples"] for statistics in filled_bins])
    curve_axes.plot([0, 100], [0, 100], "--", color="#888", linewidth=0.9, label="perfectly calibrated")
    curve_axes.plot(confidence, accuracy, color=COLORS[0], linewidth=0.9, label="this model")
    curve_axes.scatter(confidence, accuracy, 4 + 70 * sizes / sizes.max(), COLORS[0], clip_on=False)
    curve_axes.set(xlim=(0, 100), ylim=(0, 100), ylabel="decisions that were right (%)")
    curve_axes.grid()
    curve_axes.legend(loc="upper left")

    counts = [statistics["samples"] for statistics in bins]
    bin_width = 100 / len(bins)
    bars = histogram_axes.bar((np.arange(len(bins)) + 0.5) * bin_width, counts, 0.9 * bin_width, color=COLORS[5])
    histogram_axes.bar_label(bars, [f"{count:,}" if count else "" for count in counts], size=7)
    histogram_axes.set(xlabel="confidence (%)", ylabel="decisions", yticks=[], ylim=(0, 1.3 * max(counts)))
    return figure
