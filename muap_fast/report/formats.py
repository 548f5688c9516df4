"""Formats a table as Markdown or CSV, with users' text escaped."""

import csv
import io

from muap_fast.report.layout import TableLayout, compute_mean
from muap_fast.report.table import Cell, Entry, Table
from muap_fast.storage.escaping import escape_formula, escape_markdown
from muap_fast.storage.markdown import format_markdown_table


def _format_markdown_cell(cell: Cell, annotation_name: str) -> str:
    text = escape_markdown(cell.text)
    if cell.is_best:
        text = f"**{text}**"
    if cell.annotation:
        text += f" ({annotation_name} {cell.annotation})"
    return text


def format_markdown(layout: TableLayout) -> str:
    """Returns the table of `layout`, followed by its notes."""
    label_column_count = len(layout.row_dimensions)
    rows = []
    for labels, cells in layout.rows:
        texts = [_format_markdown_cell(cell, layout.annotation_name) for cell in cells]
        rows.append([*map(escape_markdown, labels), *texts])
    padding = [""] * (label_column_count - 1)  # A Markdown cell can't span columns.
    for label, texts in layout.footer:
        rows.append([escape_markdown(text) for text in (label, *padding, *texts)])
    header = [escape_markdown(title) for title in (*layout.row_dimensions, *layout.columns)]
    table = format_markdown_table(header, rows, label_column_count)
    return "\n".join([table, "", *map(escape_markdown, layout.notes), ""])


def _get_csv_values(table: Table, entry: Entry) -> dict[str, object]:
    """Returns the CSV columns that follow the labels of `entry`."""
    values: dict[str, object] = {"mean": entry.mean, "std": entry.standard_deviation, "seeds": len(entry.values)}
    if entry.interval:
        values["low"], values["high"] = entry.interval
        return values
    published = entry.published
    values["published"] = published.value if published else ""
    values["published_in"] = published.citation if published else ""
    values["not_comparable_because"] = "; ".join(published.departures) if published else ""
    if table.shows_costs:
        values["trainable_weights"] = compute_mean(run.trainable_weights for run in entry.runs)
        values["training_seconds"] = compute_mean(run.training_seconds for run in entry.runs)
    return values


def format_csv(table: Table) -> str:
    """Returns one row for each entry of `table`, with unrounded values."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_formula, [*table.dimensions, *_get_csv_values(table, table.entries[0])]))
    for entry in table.entries:
        writer.writerow([*map(escape_formula, entry.labels.values()), *_get_csv_values(table, entry).values()])
    return buffer.getvalue()
