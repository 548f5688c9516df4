"""`muap audit`: from the user's settings to the ranked rows, the CSV file and the page."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muap_fast.auditing.findings import COLUMN_NAMES, AuditRow, Findings, collect_findings
from muap_fast.auditing.inputs import load_audit_inputs
from muap_fast.auditing.label_errors import MIN_CLASS_GROUPS
from muap_fast.auditing.page import render_page
from muap_fast.auditing.paths import resolve_output_paths
from muap_fast.config.audit import AuditOptions
from muap_fast.config.data import extract_in_memory_tables
from muap_fast.data.dataset import format_name_list
from muap_fast.errors import ConfigError
from muap_fast.inference.prediction_csv import write_rows_with_ids
from muap_fast.runtime.console import logger
from muap_fast.storage.escaping import escape_formula
from muap_fast.storage.outputs import write_output

ISSUE_SEPARATOR = "|"


def _summarize_findings(findings: Findings) -> list[str]:
    counts = {kind: int(mask.sum()) for kind, mask in findings.get_issue_masks().items()}
    lines = [
        f"Of {len(findings.inputs.split):,} samples, likely label errors: {counts['label_error']:,}; near-duplicates "
        f"with different labels: {counts['conflicting_duplicate']:,}; outliers: {counts['outlier']:,}."
    ]
    class_names = findings.inputs.labels.names
    if unchecked_names := [class_names[index] for index in findings.label_errors.unchecked_classes]:
        lines.append(
            f"These labels are not checked, because fewer than {MIN_CLASS_GROUPS} independent training samples have "
            f"them: {format_name_list(unchecked_names)}"
        )
    if np.isnan(findings.label_errors.probabilities).all():
        lines.append("No label is checked, because the features predict the labels no better than chance does.")
    return lines


def _format_cell(value: Any, separator: str) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    return escape_formula(value if isinstance(value, str) else separator.join(value))


def _write_table(rows: Iterable[AuditRow], label_separator: str, path: Path) -> None:
    separators = dict.fromkeys(COLUMN_NAMES[1:], label_separator) | {"issues": ISSUE_SEPARATOR}
    cells = (
        [row["id"], *(_format_cell(row[name], separator) for name, separator in separators.items())] for row in rows
    )
    write_rows_with_ids(list(COLUMN_NAMES), cells, path, delimiter=",", is_gzipped=False)


def audit_dataset(overrides: Mapping[str, Any], output: str | os.PathLike[str] | None) -> list[AuditRow]:
    """Returns the rows, worst first, and writes them to `output` unless it is None.

    `overrides` holds the settings of `AuditOptions`.
    """
    settings, tables = extract_in_memory_tables(overrides)
    options = AuditOptions(**settings)
    if options.dataset.source is None:
        raise ConfigError("--data is needed: the labeled samples to audit")
    paths = None if output is None else resolve_output_paths(output, options.dataset)
    settings.pop("all_rows", None)
    findings = collect_findings(load_audit_inputs(settings, tables))
    rows = findings.build_rows(options.all_rows)
    summary_lines = _summarize_findings(findings)
    logger.info("\n".join(summary_lines))
    if paths:
        with write_output(paths.table, "audit") as table_path, write_output(paths.page, "audit") as page_path:
            _write_table(rows.values(), options.dataset.label_separator, table_path)
            page_path.write_text(render_page(findings, rows, summary_lines), encoding="utf-8", errors="replace")
    return list(rows.values())
