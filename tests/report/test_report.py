import hashlib
import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from muap_fast.errors import ArtifactError, OutputError
from muap_fast.report.page import write_report
from muap_fast.report.published import find_published_score
from muap_fast.storage.files import write_json
from muap_fast.sweep.grid import Sweep, Trial
from muap_fast.sweep.manifest import write_manifest
from tests.support.fake_runs import (
    MARKUP_TEXT,
    VISUALBERT_FINGERPRINTS,
    resolve_settings,
    update_metrics,
    write_run,
    write_scored_run,
)
from tests.support.tiny import read_csv


@pytest.mark.parametrize(
    ("benchmark_name", "overrides", "expected"),
    [
        ("hateful_memes", {}, 65.09),
        ("hateful_memes", {"missing": "both"}, 64.76),
        ("mmimdb", {"method": "mpvr", "level": "attention", "missing": "text"}, 38.13),
        ("food101", {"method": "probe", "prompt_length": 4}, 76.93),
        ("hateful_memes", {"fusion": "cross", "image_step": False}, 64.56),
        ("hateful_memes", {"kl_text": 0.7}, 66.01),
        ("hateful_memes", {"fusion": "cross", "prompt_length": 8, "missing": "both"}, 62.70),
        ("hateful_memes", {"missing": "none", "test_missing": "text", "test_missing_rate": 0.5}, 68.18),
        (None, {}, None),
        ("mmimdb", {"text_step": False}, None),
        ("hateful_memes", {"method": "mine"}, None),
        ("hateful_memes", {"missing_rate": 0.5}, None),
        ("hateful_memes", {"test_missing": "text"}, None),
        ("hateful_memes", {"alignment_steps": 1}, None),
        ("hateful_memes", {"method": "mpvr", "first_prompt_layer": 2}, None),
    ],
)
def test_published_score_needs_same_experiment(benchmark_name, overrides, expected):
    published = find_published_score(benchmark_name, resolve_settings(benchmark_name, **overrides), 1000)
    assert (published.value if published else None) == expected


def test_runs_with_different_grouping_are_not_averaged(tmp_path, without_charts):
    write_run(tmp_path / "later", 0.6, seed=1)
    settings_path = write_run(tmp_path / "early", 0.9, seed=0) / "settings.json"
    write_json(
        settings_path,
        {name: value for name, value in json.loads(settings_path.read_text()).items() if name != "group_column"},
    )
    write_report(tmp_path, tmp_path / "report")
    table = (tmp_path / "report" / "scores.md").read_text()
    assert "90.00" in table and "60.00" in table and "75.00" not in table


def test_seeds_that_selected_different_fusion_layers_are_averaged(tmp_path, without_charts):
    for seed, layer in enumerate([2, 7]):
        run = write_run(tmp_path / str(seed), 0.6, method="ma", fusion_layer=layer, seed=seed)
        update_metrics(run, fusion_search=[{"layer": layer, "steps": 1, "training_seconds": 1, "val": {"samples": 1}}])
    update_metrics(
        write_run(tmp_path / "regions", 0.6, method="probe"),
        fingerprints=VISUALBERT_FINGERPRINTS,
    )
    write_report(tmp_path, tmp_path / "report")
    rows = read_csv(tmp_path / "report" / "scores.csv")
    assert [(row["seeds"], row["published"]) for row in rows] == [("2", "63.56"), ("1", "61.98")]
    assert all("our reading" in row["not_comparable_because"] for row in rows)


def test_only_seeds_are_averaged(tmp_path, without_charts):
    for seed, score in enumerate([0.60, 0.62, 0.67]):
        write_run(tmp_path / f"seed{seed}", score, seed=seed)
    write_run(tmp_path / "longer", 0.5, prompt_length=20)
    write_run(tmp_path / "short", 0.0, seed=3, steps=3)
    (write_run(tmp_path / "corrupt", 0.0, seed=4) / "settings.json").write_text("{")
    assert write_report(tmp_path, tmp_path / "report").problems_by_run.keys() == {"short", "corrupt"}
    table = (tmp_path / "report" / "scores.md").read_text()
    assert "| 16 | **63.00 ± 3.61** (published 65.09) |" in table and "| 20 | 50.00 (n=1) (published 65.01) |" in table
    assert "Runs that failed or aren't finished: 2" in table and "†" not in table


@pytest.mark.parametrize(
    ("data", "plots", "samples", "is_departure"),
    [
        ("hateful_memes", "all", 1000, False),
        ("hateful_memes", "all", 2000, True),
        ("food101", "all", 22716, False),
        ("food101", "all", 500, True),
        ("mmimdb", "all", 15000, False),
        ("mmimdb", "all", 7798, True),
        ("mmimdb", "longest", 7799, False),
        ("mmimdb", "longest", 7800, True),
    ],
)
def test_different_test_size_is_departure(data, plots, samples, is_departure):
    departures = find_published_score(data, resolve_settings(data, plots=plots), samples).departures
    assert any(f"the test has {samples:,} samples" in departure for departure in departures) == is_departure


def test_departure_of_one_seed_applies_to_mean(tmp_path, without_charts):
    for seed, samples in enumerate([1000, 990, 1000]):
        write_run(tmp_path / str(seed), 0.6, seed=seed, samples=samples)
    write_report(tmp_path, tmp_path / "report")
    (row,) = read_csv(tmp_path / "report" / "scores.csv")
    assert row["not_comparable_because"] == "the test has 990 samples, not 1,000"


def test_early_stopped_run_has_separate_row(tmp_path, without_charts):
    trials = [Trial({}, {"seed": 0}), Trial({}, {"seed": 1, "max_steps": 2})]
    write_run(tmp_path / trials[0].name, 0.6)
    write_run(tmp_path / trials[1].name, 0.5, steps=2, seed=1)
    write_manifest(tmp_path, Sweep("", trials))
    write_report(tmp_path, tmp_path / "report")
    table = (tmp_path / "report" / "scores.md").read_text()
    assert "| at the end | **60.00** (published 65.09) |" in table
    assert "| early, at step 2 | 50.00 (published 65.09†) |" in table


@pytest.mark.parametrize("data", ["/memes", None])
@pytest.mark.parametrize(
    ("changes", "notice"),
    [({}, ""), ({"adapter_sha256": "0"}, "adapter"), ({"data": "/else"}, "other data"), ({"data": None}, "other data")],
)
def test_stale_evaluation_is_excluded(tmp_path, without_charts, data, changes, notice):
    run = write_run(tmp_path / "run", 0.6, data=data)
    (run / "adapter.safetensors").write_bytes(b"weights")
    evaluation = {"adapter_sha256": hashlib.sha256(b"weights").hexdigest(), "data": data or str(run / "demo" / "data")}
    results = [{"missing": "text", "missing_rate": 0.5, "auroc": 0.4, "samples": 1000}]
    write_json(run / "evaluation.json", evaluation | {"split": "test", "results": results} | changes)
    notices = write_report(run, tmp_path).notices
    if notice:
        assert len(notices) == 1 and notice in notices[0]
    else:
        assert notices == []
    assert (tmp_path / "scores.csv").exists() and (tmp_path / "rates.csv").exists() == (not notice)
    assert ("evaluation.json is left out" in (tmp_path / "report.html").read_text()) == bool(notice)


@pytest.mark.parametrize("added_labels", [None, {"lr": "0.01"}, {"kind": "Plain"}])
def test_repeated_seed_counts_once(tmp_path, without_charts, added_labels):
    trials = [Trial({}, {"seed": 0}), Trial(added_labels or {"again": "1"}, {"seed": 0})]
    for trial, row_budget in zip(trials, (64, 128), strict=True):
        write_run(tmp_path / trial.name, 0.6, row_budget=row_budget)
    if added_labels:
        write_manifest(tmp_path, Sweep("", trials))
    (notice,) = write_report(tmp_path, tmp_path / "report").notices
    assert notice == f"seed=0 is left out: it repeats the settings and seed of {trials[1].name}"
    assert [row["seeds"] for row in read_csv(tmp_path / "report" / "scores.csv")] == ["1"]


def test_nested_sweep_is_named_in_notice(tmp_path, without_charts):
    write_run(tmp_path / "study" / "seed=0", 0.6)
    write_manifest(tmp_path / "study", Sweep("", [Trial({}, {"seed": 0})]))
    notice = f"study is not included. For its own report: muap report {tmp_path / 'study'}"
    with pytest.raises(ArtifactError, match="study is not included"):
        write_report(tmp_path, tmp_path / "report")
    write_run(tmp_path / "run", 0.6)
    assert write_report(tmp_path, tmp_path / "report").notices == [notice]


def test_backbone_departure_appears_in_every_format(tmp_path, without_charts):
    write_report(write_run(tmp_path / "run", 0.6, backbone="/models/standin", epochs=1), tmp_path)
    for name in ("report.html", "scores.md", "scores.tex", "scores.csv"):
        text = (tmp_path / name).read_text()
        assert "65.09" in text and "/standin, not" in text and "epochs is 1, not 20" in text


def test_validation_score_has_no_published_counterpart(tmp_path, without_charts):
    write_report(write_run(tmp_path / "run", 0.6, split="val"), tmp_path)
    (row,) = read_csv(tmp_path / "scores.csv")
    assert (row["score"], row["published"]) == ("validation AUROC (used for selection)", "")


def test_user_text_is_escaped_in_every_format(tmp_path):
    trials = [Trial({"kind": label}, {"seed": 0}) for label in (MARKUP_TEXT, "_other")]
    for trial in trials:
        write_run(tmp_path / trial.name, 0.6, None, label=MARKUP_TEXT, data="/" + MARKUP_TEXT.replace("/", ""))
    write_manifest(tmp_path, Sweep(MARKUP_TEXT, trials))
    write_report(tmp_path, tmp_path)  # mathtext would raise on the label

    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda *tag: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert MARKUP_TEXT in texts and not {"script", "link", "a"} & {name for name, _ in tags}
    assert {dict(attributes)["src"][:15] for name, attributes in tags if name == "img"} == {"data:image/png;"}
    assert read_csv(tmp_path / "classes.csv")[0]["class"] == "'" + MARKUP_TEXT
    assert (
        r"| =\<script\>x\</script\> \$\\broken\{\$ \| a\_b \& \[c\](d) 100% |" in (tmp_path / "scores.md").read_text()
    )
    assert r"\$\textbackslash{}broken\{\$ \textbar{} a\_b \& {[}c{]}(d)" in (tmp_path / "scores.tex").read_text()


def test_report_contains_no_absolute_path(tmp_path, without_charts):
    home = tmp_path / "Jane Doe, PhD"
    for year in ("2025", "2026"):
        paths = {name: str(home / name) for name in ("backbone", "init_from", "image_dir")}
        write_run(home / "runs" / year, 0.6, data=str(home / year / "memes"), **paths)
    (home / "runs/2025/error.txt").write_text(f"{home}/a b/train.csv names '{home}/1.png', which is absent")
    write_run(home / "runs/more/seed=0", 0.6)
    write_report(home / "runs", tmp_path / "all")
    run = write_scored_run(home / "one", [[1, 0]], np.ones(1, int), data=str(home / "gone"))
    assert (
        str(home) in write_report(run, tmp_path / "one", max_error_count=1).notices[0]
    )  # The console shows the full path.
    files = {path: path.read_text() for path in tmp_path.glob("[ao]*/*.*") if path.is_file()}
    assert [path for path, text in files.items() if "Doe" in text or tmp_path.name in text] == []
    assert [row["data"] for row in read_csv(tmp_path / "all/scores.csv")] == ["2025/memes", "2026/memes"]
    assert "…/train.csv names &#39;…/1.png&#39;, which is absent" in files[tmp_path / "all/report.html"]


@pytest.mark.filterwarnings("error")  # matplotlib warns of each missing glyph
def test_missing_glyphs_get_placeholders_and_legend(tmp_path):
    trials = [Trial({"種類": label}, {"seed": 0}) for label in ("Crème α", "食品 2", "नए कपड़े")]
    for trial in trials:
        (write_run(tmp_path / trial.name, 0.6, None, data="/食品") / "log.jsonl").unlink()
    write_manifest(tmp_path, Sweep("", trials))
    write_report(tmp_path, tmp_path)
    assert "[#1] is 種類; [#2] is 食品; [#3] is नए कपड़े." in (tmp_path / "report.html").read_text()
    assert [row["種類"] for row in read_csv(tmp_path / "scores.csv")] == [trial.labels["種類"] for trial in trials]


def test_charts_render_without_importing_torch(tmp_path):
    for rate, length in [(0.3, 4), (0.7, 4), (0.7, 16)]:
        write_run(tmp_path / f"{rate}-{length}", rate, missing_rate=rate, prompt_length=length)
    code = "import sys; from muap_fast.cli.main import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", tmp_path], check=True)
    images = {path.stem: path.read_bytes()[:4] for path in tmp_path.glob("report/*.png")}
    assert images == dict.fromkeys(["missing-rate", "heat-map", "cases", "loss", "validation"], b"\x89PNG")
    documents = {path.stem: path.read_bytes() for path in tmp_path.glob("report/*.pdf")}
    assert documents.keys() == images.keys()
    assert all(content.startswith(b"%PDF") and b"/Type3" not in content for content in documents.values())


def test_report_replaces_only_its_unmodified_files(tmp_path, without_charts):
    run = write_run(tmp_path / "run", 0.6)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "scores.csv").write_text("edited")
    with pytest.raises(OutputError, match=r"would overwrite .*scores\.csv"):
        write_report(run, output_directory)
    (output_directory / "scores.csv").rename(output_directory / "rates.csv")
    write_report(run, output_directory)
    (run / "metrics.json").unlink()
    write_report(run, output_directory)
    assert {path.name for path in output_directory.glob("[!.]*")} == {"rates.csv", "report.html"}
    assert (output_directory / "rates.csv").read_text() == "edited" and "no scores yet" in (
        output_directory / "report.html"
    ).read_text()


def test_directory_without_runs_is_refused(tmp_path):
    with pytest.raises(ArtifactError, match="is not a run, a sweep or a directory of runs"):
        write_report(tmp_path, tmp_path / "report")
