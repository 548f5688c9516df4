"""Writes a study's page, tables and charts into a directory. Imports no torch."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from muap_fast.errors import ArtifactError, ConfigError, MuapError, OutputError
from muap_fast.report.axes import find_implied_settings
from muap_fast.report.charts import render_charts
from muap_fast.report.comparison import Comparison, compare_with_baseline
from muap_fast.report.confusion import build_confusion_matrix
from muap_fast.report.formats import format_csv, format_markdown
from muap_fast.report.gallery import Gallery, build_gallery
from muap_fast.report.latex import format_latex
from muap_fast.report.layout import build_layout
from muap_fast.report.loading import load_study
from muap_fast.report.metadata import describe_origin, iter_warnings, summarize_runs, summarize_settings
from muap_fast.report.paths import redact_directories
from muap_fast.report.results import Study
from muap_fast.report.score_tables import build_tables
from muap_fast.report.scored_samples import load_scored_samples
from muap_fast.report.table import Table
from muap_fast.storage.outputs import remove_output, require_replaceable, write_output

PAGE = "report.html"


def _compare_runs(study: Study, requested_baseline: str | None) -> Comparison:
    """Compares with `requested_baseline`, or with the sweep's baseline if that is None. An empty name disables both.

    A requested baseline must give a table. The sweep's need not, since its runs may not have been trained yet.
    """
    baseline = study.baseline if requested_baseline is None else requested_baseline
    if not baseline:
        return Comparison(None, [])
    try:
        comparison = compare_with_baseline(study, baseline)
    except MuapError as error:
        comparison = Comparison(None, [f"Nothing is compared, as {error}"])
    if requested_baseline and comparison.table is None:
        notice = comparison.notices[0]
        raise ConfigError(notice[0].lower() + notice[1:])
    return comparison


def _load_gallery(study: Study, max_count: int, data_locations: Mapping[str, str]) -> tuple[Gallery | None, list[str]]:
    """Returns the gallery of a study that has one run with scores, and notices about what it lacks."""
    run = study.only_run
    if run is None or not run.scores:
        if data_locations:
            raise ConfigError("--data and --image-dir are for the errors in the report of one run with scores")
        return None, []
    try:
        scored = load_scored_samples(run)
    except ArtifactError as error:
        # A run stores its predictions together with `reliability`. Without either, nothing has been lost.
        is_expected = bool(data_locations) or "reliability" in run.scores
        return None, [f"The errors aren't shown, as {error}"] if is_expected else []
    gallery = build_gallery(run, scored, max_count, data_locations)
    return gallery, [gallery.notice] if gallery.notice else []


def _render_page(**variables: Any) -> str:
    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    environment.filters["redact_directories"] = redact_directories
    return environment.get_template("report.html.jinja").render(variables)


def _has_departures(table: Table) -> bool:
    return any(entry.published and entry.published.departures for entry in table.entries)


def _render_files(study: Study, differences: Table | None, gallery: Gallery | None) -> dict[str, bytes]:
    """Returns the content of each of the report's files, by name."""
    runs = [run for _, run in study.runs]
    tables = build_tables(study)
    if differences:  # It follows the scores.
        tables = {"scores": tables["scores"], differences.name: differences} | tables
    origin = describe_origin(runs)
    warnings = list(iter_warnings(runs, len(study.problems_by_run)))
    if implied_settings := find_implied_settings(runs, study.axes):
        warnings.append(f"These settings also differ, together with the labels shown: {', '.join(implied_settings)}.")

    texts = {}
    layouts = {name: build_layout(table) for name, table in tables.items()}
    for name, layout in layouts.items():
        standalone_layout = replace(layout, notes=[*layout.notes, origin, *warnings])
        texts[f"{name}.md"] = format_markdown(standalone_layout)
        texts[f"{name}.tex"] = format_latex(standalone_layout)
        texts[f"{name}.csv"] = format_csv(tables[name])

    if any(map(_has_departures, tables.values())):
        warnings.append("This is not a reproduction of the paper: see the note marked † below the scores.")
    charts = render_charts(study, tables, origin)
    texts[PAGE] = _render_page(
        study=study,
        summary=summarize_runs(runs),
        warnings=warnings,
        layouts=layouts,
        charts=charts,
        settings=summarize_settings(runs),
        run=study.only_run,
        confusion=build_confusion_matrix(study.only_run.scores) if study.only_run else None,
        gallery=gallery,
    )

    files = {}
    for chart in charts:
        files[f"{chart.name}.png"] = chart.png
        files[f"{chart.name}.pdf"] = chart.pdf
    return files | {name: text.encode(errors="replace") for name, text in texts.items()}


def _write_files(files: Mapping[str, bytes], directory: Path) -> None:
    """Writes `files`, and removes an earlier report's other files. Touches only unmodified outputs of a report."""
    if directory.is_file():
        raise OutputError(f"--output {directory} is a file, and a report needs a directory")
    for name in files:
        require_replaceable(directory / name, "report")
    for path in directory.glob("*"):
        if path.name not in files:
            remove_output(path, "report")
    for name, content in files.items():
        with write_output(directory / name, "report") as partial_path:
            partial_path.write_bytes(content)


def write_report(
    source: Path,
    output_directory: Path,
    baseline: str | None = None,
    max_error_count: int = 0,
    data_locations: Mapping[str, str] | None = None,
) -> Study:
    """Writes the report on `source`, which is a run, a sweep or a directory of runs. Returns its study.

    `baseline` is the label to compare the runs with. A report on one run shows up to `max_error_count` misclassified
    samples, and `data_locations` may give a new `data` or `image_dir` to read them from.
    """
    study = load_study(source)
    comparison = _compare_runs(study, baseline)
    gallery, gallery_notices = _load_gallery(study, max_error_count, data_locations or {})
    study = replace(study, notices=[*study.notices, *comparison.notices, *gallery_notices])
    _write_files(_render_files(study, comparison.table, gallery), output_directory)
    return study
