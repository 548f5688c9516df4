import shutil
import subprocess
from itertools import product

import pytest

from muap_fast.report.latex import MAX_FLOAT_LINES, format_latex
from muap_fast.report.layout import TableLayout
from muap_fast.report.page import write_report
from muap_fast.report.table import Cell
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.sweep.grid import Sweep, Trial
from muap_fast.sweep.manifest import write_manifest
from tests.support.fake_runs import MARKUP_TEXT, update_metrics, write_run
from tests.support.tiny import read_csv

pytestmark = pytest.mark.usefixtures("without_charts")


def test_best_score_is_bold_within_missing_pattern(tmp_path):
    scores = {("text", "probe"): 0.5, ("text", "muap"): 0.6, ("image", "probe"): 0.8, ("image", "muap"): 0.7}
    trials = [Trial({"missing": missing, "method": method}, {"seed": 0}) for missing, method in scores]
    for trial, (seconds, score) in zip(trials, enumerate(scores.values(), 1), strict=True):
        weight_count = 1000 if trial.labels["method"] == "probe" else 25_000
        run = write_run(tmp_path / trial.name, score, None, **trial.labels)
        update_metrics(run, trainable_weights=weight_count, training_seconds=40 * seconds)
    write_manifest(tmp_path, Sweep("", trials))
    write_report(tmp_path, tmp_path)
    assert (tmp_path / "scores.md").read_text().splitlines()[2:6] == [
        "| text | 50.00 | **60.00** |",
        "| image | **80.00** | 70.00 |",
        "| trainable weights | 1,000 | 25,000 |",
        "| training time | 80.0 s | 2.0 min |",
    ]
    assert r"text & 50.00 & {\bfseries\boldmath 60.00}" in (tmp_path / "scores.tex").read_text()
    page = (tmp_path / "report.html").read_text()
    assert "<b>80.00</b>" in page and "<b>70.00" not in page
    assert [row["training_seconds"] for row in read_csv(tmp_path / "scores.csv")] == ["40", "80", "120", "160"]


@pytest.mark.parametrize(
    ("name", "values", "split"), [("label_column", ("size", "color"), "test"), ("val_fraction", (0.1, 0.2), "val")]
)
def test_scores_on_different_labels_or_samples_are_not_ranked(tmp_path, name, values, split):
    for value, score in zip(values, (0.5, 0.9), strict=True):
        write_run(tmp_path / str(score), score, None, split, **{name: value})
    write_report(tmp_path, tmp_path)
    table = (tmp_path / "scores.md").read_text()
    assert "90.00" in table and "**" not in table


def test_rows_with_different_weight_counts_have_separate_costs(tmp_path):
    trials = [Trial({"length": length, "lr": lr}, {"seed": 0}) for length, lr in product("48", "12")]
    for trial in trials:
        update_metrics(write_run(tmp_path / trial.name, 0.5, None), trainable_weights=int(trial.labels["length"]))
    write_manifest(tmp_path, Sweep("", trials))
    write_report(tmp_path, tmp_path)
    assert "| trainable weights, length 8 | 8 | 8 |" in (tmp_path / "scores.md").read_text()


def test_uncounted_weights_are_read_from_adapter(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("*.csv"))
    metrics = read_json_object(run / "metrics.json")
    metrics = {name: value for name, value in metrics.items() if name not in ("trainable_weights", "baselines")}
    expected_count = tiny_run.metrics["trainable_weights"]
    metrics["test"] = {name: metrics["test"][name] for name in ("samples", "accuracy", "loss", "by_case", "by_class")}
    write_json(run / "metrics.json", metrics)
    assert write_report(run, tmp_path, max_error_count=5).notices == []
    assert read_csv(tmp_path / "scores.csv")[0]["trainable_weights"] == str(expected_count)


def test_footer_continues_in_next_float():
    rows = [((str(index),), [Cell("1.00")]) for index in range(MAX_FLOAT_LINES)]
    _, first, second = format_latex(TableLayout("T", ["n"], ["a"], rows, [("weights", ["77"])], "", [])).split(
        r"\toprule"
    )
    assert first.count("1.00") == MAX_FLOAT_LINES and "77" in second and "77" not in first


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_large_table_with_markup_compiles_and_fits_page(tmp_path, columns):
    rows = [MARKUP_TEXT, "[1] *a* -- `b` ~^\x07", "Crème brûlée " * 8, *(f"row {index}" for index in range(30))]
    labels = [{"kind": row, "size": "[0]"} for row in rows] + [{"kind": "x", "size": f"% {n}"} for n in range(9)]
    trials = [Trial(trial_labels, {"seed": 0}) for trial_labels in labels]
    for index, trial in enumerate(trials):
        write_run(tmp_path / trial.name, index / 100)
    write_manifest(tmp_path, Sweep("", trials))
    write_report(tmp_path, tmp_path)
    document = r"\documentclass[%s]{article}\usepackage{booktabs,graphicx}\begin{document}\input{scores}\end{document}"
    (tmp_path / "paper.tex").write_text(document % columns)
    log = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"").stdout
    assert b"Output written" in log and b"Overfull" not in log and b"too large" not in log
    assert all(f"{index}.00" in (tmp_path / "scores.tex").read_text() for index in range(len(trials)))
