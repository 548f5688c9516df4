"""Formats a table as LaTeX floats, each of which fits a page, with users' text escaped."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from muap_fast.report.layout import TableLayout
from muap_fast.report.table import SCORE_NAME, Cell

_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After `\\`, they would be parsed as its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "\N{MINUS SIGN}": "$-$",
}
PREAMBLE = r"% Needs \usepackage{booktabs,graphicx}. Labels in other scripts than Latin need XeLaTeX or LuaLaTeX."
MAX_FLOAT_LINES = 32
MAX_FLOAT_COLUMNS = 8
# Widths in characters.
LABEL_WIDTH = 28
HEADER_WIDTH = 12
PAGE_COLUMN_WIDTH = 60  # A wider table spans both columns of a two-column page.


def _escape_text(text: str) -> str:
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    escaped = printable.translate(str.maketrans(_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # Two adjacent hyphens would become a dash.


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=len(text) > 2 * width) or [""]


def _format_wrapped_cell(text: str, width: int, alignment: Literal["l", "r"], anchor: Literal["t", "b"]) -> str:
    """Returns `text`, in a nested tabular if it is longer than `width`. Its top or bottom line is the `anchor`."""
    lines = [_escape_text(line) for line in _wrap_text(text, width)]
    if len(lines) == 1:
        return lines[0]
    body = r" \\ ".join(lines)
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{alignment}@{{}}}}{body}\end{{tabular}}"


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_score_cell(cell: Cell) -> str:
    if cell.is_best:
        return rf"{{\bfseries\boldmath {_escape_text(cell.text)}}}"
    return _escape_text(cell.text or "-")


def _format_row(labels: list[str], cells: list[Cell], annotation_name: str) -> str:
    """Returns a row. The annotations of its `cells` follow on a second line, in a smaller font."""
    label_cells = [_format_wrapped_cell(label, LABEL_WIDTH, "l", "t") for label in labels]
    line = _join_cells([*label_cells, *map(_format_score_cell, cells)])
    if not any(cell.annotation for cell in cells):
        return line
    name_cell = rf"\multicolumn{{{len(labels)}}}{{r}}{{\scriptsize\itshape {_escape_text(annotation_name)}}}"
    annotations = [rf"{{\scriptsize {_escape_text(cell.annotation)}}}" for cell in cells]
    return f"{line}[-2pt]\n{_join_cells([name_cell, *annotations])}[2pt]"


def _iter_body_lines(layout: TableLayout) -> Iterator[str]:
    """Rows that share their first label form a block, which shows that label and the score's name only once."""
    has_blocks = len({labels[:1] for labels, _ in layout.rows}) < len(layout.rows)
    previous_labels: tuple[str, ...] = ()
    for labels, cells in layout.rows:
        visible_labels = list(labels)
        if has_blocks and labels[:1] == previous_labels[:1]:
            for index, dimension in enumerate(layout.row_dimensions):
                if (index == 0 or dimension == SCORE_NAME) and labels[index] == previous_labels[index]:
                    visible_labels[index] = ""
        elif has_blocks and previous_labels:
            yield r"\midrule"
        yield _format_row(visible_labels, cells, layout.annotation_name)
        previous_labels = labels


def _iter_footer_lines(layout: TableLayout) -> Iterator[str]:
    if layout.footer:
        yield r"\midrule"
    for label, texts in layout.footer:
        wrapped_label = _format_wrapped_cell(label, 2 * LABEL_WIDTH, "l", "t")
        label_cell = rf"\multicolumn{{{len(layout.row_dimensions)}}}{{l}}{{{wrapped_label}}}"
        yield _join_cells([label_cell, *(_escape_text(text or "-") for text in texts)])


def _estimate_width(layout: TableLayout) -> int:
    """Returns the table's width in characters."""
    text_rows = [[*layout.row_dimensions, *layout.columns]]
    text_rows += [[*labels, *(cell.text for cell in cells)] for labels, cells in layout.rows]
    return sum(2 + max(map(len, column)) for column in zip(*text_rows, strict=True))


def _format_float(layout: TableLayout, caption: str) -> str:
    environment = "table*" if _estimate_width(layout) > PAGE_COLUMN_WIDTH else "table"
    alignments = "l" * len(layout.row_dimensions) + "r" * len(layout.columns)
    header = [_format_wrapped_cell(dimension, HEADER_WIDTH, "l", "b") for dimension in layout.row_dimensions]
    header += [_format_wrapped_cell(column, HEADER_WIDTH, "r", "b") for column in layout.columns]
    lines = [
        rf"\begin{{{environment}}}",
        r"\centering\small",
        r"\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        _join_cells(header),
        r"\midrule",
        *_iter_body_lines(layout),
        *_iter_footer_lines(layout),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{_escape_text(caption)}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _split_into_slices(sizes: Sequence[int], max_total: int) -> Iterator[slice]:
    """Yields consecutive slices of `sizes`, each of which has one item or sums to at most `max_total`."""
    start = 0
    for end in range(1, len(sizes) + 1):
        if end == len(sizes) or sum(sizes[start : end + 1]) > max_total:
            yield slice(start, end)
            start = end


def _count_lines(labels: Sequence[str], cells: Sequence[Cell]) -> int:
    line_count = max((len(_wrap_text(label, LABEL_WIDTH)) for label in labels), default=1)
    has_annotations = any(cell.annotation for cell in cells)
    return line_count + 1 if has_annotations else line_count


def _slice_layout(layout: TableLayout, row_slice: slice, column_slice: slice) -> TableLayout:
    """`row_slice` indexes the rows of `layout` followed by its footer."""
    body_row_count = len(layout.rows)
    footer_slice = slice(max(0, row_slice.start - body_row_count), max(0, row_slice.stop - body_row_count))
    return replace(
        layout,
        columns=layout.columns[column_slice],
        rows=[(labels, cells[column_slice]) for labels, cells in layout.rows[row_slice]],
        footer=[(label, texts[column_slice]) for label, texts in layout.footer[footer_slice]],
    )


def format_latex(layout: TableLayout) -> str:
    """Returns one float, or several if `layout` is too long or too wide. The first caption has the notes."""
    line_counts = [_count_lines(labels, cells) for labels, cells in layout.rows] + [1] * len(layout.footer)
    caption = " ".join([f"{layout.title}.", *layout.notes])
    floats = []
    for column_slice in _split_into_slices([1] * len(layout.columns), MAX_FLOAT_COLUMNS):
        for row_slice in _split_into_slices(line_counts, MAX_FLOAT_LINES):
            floats.append(_format_float(_slice_layout(layout, row_slice, column_slice), caption))
            caption = f"{layout.title}, continued."
    return "\n".join([PREAMBLE, *floats])
