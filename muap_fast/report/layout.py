"""Arranges a table as rows of cells, with the training cost of each score. Every format but CSV prints a layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean

from muap_fast.report.results import RunResult
from muap_fast.report.table import SCORE_NAME, Cell, Entry, Table, format_label

TRAINING_TIME_NOTE = "Training time is a run's mean, without loading, caching and the validation between steps."


@dataclass(frozen=True)
class TableLayout:
    title: str
    row_dimensions: list[str]  # the headers of the label columns
    columns: list[str]  # the headers of the score columns
    rows: list[tuple[tuple[str, ...], list[Cell]]]  # each row's labels and cells
    footer: list[tuple[str, list[str]]]  # each row has one label, which spans the label columns
    annotation_name: str  # what the cells' annotations are
    notes: list[str]


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of those `values` that aren't None, or None if there are none."""
    known_values = [value for value in values if value is not None]
    return mean(known_values) if known_values else None


def _format_weight_count(runs: Sequence[RunResult]) -> str:
    weight_count = compute_mean(run.trainable_weights for run in runs)
    return "" if weight_count is None else f"{weight_count:,.0f}"


def _format_training_time(runs: Sequence[RunResult]) -> str:
    seconds = compute_mean(run.training_seconds for run in runs)
    if seconds is None:
        return ""
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 100:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"


COST_FORMATTERS: dict[str, Callable[[Sequence[RunResult]], str]] = {
    "trainable weights": _format_weight_count,
    "training time": _format_training_time,
}


def _collect_runs(entries: Iterable[Entry | None]) -> list[RunResult]:
    return [run for entry in entries if entry for run in entry.runs]


def _group_entries(table: Table, dimensions: list[str]) -> dict[tuple[str, ...], dict[str, list[Entry]]]:
    """Groups the entries of `table` by their formatted labels on `dimensions`, and then by column."""
    groups: dict[tuple[str, ...], dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in table.entries:
        labels = tuple(format_label(dimension, entry.labels[dimension]) for dimension in dimensions)
        groups[labels][entry.labels[table.column_dimension]].append(entry)
    return groups


def _get_workload_key(entry: Entry) -> tuple[object, ...]:
    run = entry.runs[0]
    return run.data_source, run.settings["backbone"], run.metrics["steps"], run.trainable_weights


def _has_uniform_workloads(table: Table, dimensions: list[str]) -> bool:
    """Returns whether all entries that share a column and their labels on `dimensions` have the same workload."""
    return all(
        len(set(map(_get_workload_key, entries))) == 1
        for entries_by_column in _group_entries(table, dimensions).values()
        for entries in entries_by_column.values()
    )


def _build_footer(table: Table) -> list[tuple[str, list[str]]]:
    """Returns each column's costs. Rows with the same data, backbone, steps and weight count share a footer row."""
    dimensions = table.row_dimensions
    for dropped in reversed(table.row_dimensions):
        remaining = [dimension for dimension in dimensions if dimension != dropped]
        if _has_uniform_workloads(table, remaining):
            dimensions = remaining

    footer = []
    for cost_name, format_cost in COST_FORMATTERS.items():
        for labels, entries_by_column in _group_entries(table, dimensions).items():
            texts = [format_cost(_collect_runs(entries_by_column[column])) for column in table.columns]
            footer.append((", ".join([cost_name, *labels]), texts))
    return footer


def build_layout(table: Table) -> TableLayout:
    """Lays out `table`. Its costs are extra columns if a row has one score, and otherwise a footer."""
    has_cost_columns = table.shows_costs and table.column_dimension == SCORE_NAME
    cost_columns = COST_FORMATTERS if has_cost_columns else {}
    rows = []
    for labels, entries in table.rows:
        cells = [table.format_cell(entry) for entry in entries]
        cells += [Cell(format_cost(_collect_runs(entries))) for format_cost in cost_columns.values()]
        rows.append((labels, cells))
    return TableLayout(
        title=table.title,
        row_dimensions=table.row_dimensions,
        columns=[*(format_label(table.column_dimension, label) for label in table.columns), *cost_columns],
        rows=rows,
        footer=_build_footer(table) if table.shows_costs and not has_cost_columns else [],
        annotation_name="95% interval" if table.entries[0].interval else "published",
        notes=[*table.notes, TRAINING_TIME_NOTE] if table.shows_costs else table.notes,
    )
