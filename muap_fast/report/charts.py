"""Selects a study's charts, and renders them as PNG and PDF."""

import io
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.figure import Figure

from muap_fast.report.figures import draw_forest_plot, draw_heat_map, draw_reliability_diagram, draw_series_figure
from muap_fast.report.glyph_fallback import GlyphFallback
from muap_fast.report.results import Study
from muap_fast.report.score_tables import build_curves
from muap_fast.report.table import CASE, STEP, TEST_RATE, Table, is_numeric

STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 160,
    "savefig.bbox": "tight",
    "savefig.pad_inches": 0.08,
}
CHARTED_TABLES = ("scores", "differences", "rates", "cases")
FOOTNOTE_CHARACTERS_PER_INCH = 17


@dataclass(frozen=True)
class Chart:
    name: str  # the stem of its files
    caption: str
    section: str  # the name of the table that it follows on the page, or "training" or "reliability"
    glyph_legend: str  # the words that it shows as numbers
    png: bytes
    pdf: bytes


class _CaptionedFigure(NamedTuple):
    name: str
    caption: str
    section: str
    figure: Figure


def _iter_score_figures(scores: Table, study_axes: list[str]) -> Iterator[_CaptionedFigure]:
    numeric_axes = [axis for axis in study_axes if is_numeric(scores.get_labels(axis))]
    for axis in numeric_axes:
        if axis.endswith("missing_rate"):
            caption = "Score against missing rate, with a run for each rate"
            figure = draw_series_figure(scores, axis, study_axes)
            yield _CaptionedFigure(axis.replace("_", "-"), caption, "scores", figure)
    if "prompt_length" in numeric_axes or len(numeric_axes) > 1:
        column_axis = "prompt_length" if "prompt_length" in numeric_axes else numeric_axes[-1]
        figure = draw_heat_map(replace(scores, column_dimension=column_axis))
        yield _CaptionedFigure("heat-map", f"Mean score by {column_axis}", "scores", figure)


def _iter_figures(study: Study, tables: dict[str, Table], fallback: GlyphFallback) -> Iterator[_CaptionedFigure]:
    tables = {name: fallback.replace_in_table(table) for name, table in tables.items() if name in CHARTED_TABLES}
    study_axes = [fallback.replace_in_text(axis) for axis in study.axes]
    if "scores" in tables:
        yield from _iter_score_figures(tables["scores"], study_axes)
    if "differences" in tables:
        figure = draw_forest_plot(tables["differences"])
        yield _CaptionedFigure("differences", tables["differences"].title, "differences", figure)
    if "rates" in tables:
        figure = draw_series_figure(tables["rates"], TEST_RATE, study_axes)
        yield _CaptionedFigure("rates", "Score against the test's missing rate", "rates", figure)
    if study.only_run and study.only_run.scores.get("reliability"):
        figure = draw_reliability_diagram(study.only_run.scores["reliability"])
        yield _CaptionedFigure("reliability", "How often the model is right, by its confidence", "reliability", figure)
    if "cases" in tables:
        figure = draw_series_figure(tables["cases"], CASE, study_axes, "points")
        yield _CaptionedFigure("cases", "Score by what a sample lacks", "cases", figure)
    for curve in build_curves(study):
        if curve.entries:
            figure = draw_series_figure(fallback.replace_in_table(curve), STEP, study_axes, "curve")
            yield _CaptionedFigure(curve.name, curve.title, "training", figure)


def _encode_figure(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, **options)
    return buffer.getvalue()


def render_charts(study: Study, tables: dict[str, Table], origin: str) -> list[Chart]:
    """Renders the charts of `tables`. `origin` is each one's footnote, so that a copy still names its data."""
    charts = []
    with style.context(["default", STYLE]):
        fallback = GlyphFallback()
        for name, caption, section, figure in _iter_figures(study, tables, fallback):
            footnote = fallback.replace_in_text(origin)
            if fallback.legend:
                footnote += " The report's page has the key to [#]."
            footnote = textwrap.fill(footnote, int(figure.get_figwidth() * FOOTNOTE_CHARACTERS_PER_INCH))
            figure.text(0.005, -0.01, footnote, va="top", color="#666", size=7.5)
            png = _encode_figure(figure, format="png")
            pdf = _encode_figure(figure, format="pdf", metadata={"CreationDate": None})
            charts.append(Chart(name, caption, section, fallback.legend, png, pdf))
    return charts
