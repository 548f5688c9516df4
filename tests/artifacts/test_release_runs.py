"""Runs that earlier releases wrote predict, resume and appear in reports. Never regenerate tests/formats/releases."""

import shutil
from pathlib import Path

import pytest

import muap_fast
from muap_fast.artifacts.stored_metrics import load_metrics
from muap_fast.report import page
from muap_fast.storage.files import read_json_object, write_json
from tests.formats.write_release_runs import FORMATS, IMAGES, TEXTS, get_run_settings
from tests.support import tiny
from tests.support.predictions import drop_confidence

RUN_DIRECTORIES = sorted(path.parent for path in FORMATS.glob("releases/*/*/expected.json"))


@pytest.fixture(params=RUN_DIRECTORIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def run_directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def get_model_paths(run_directory):
    settings = get_run_settings(run_directory.name)
    return {name: value for name, value in settings.items() if isinstance(value, Path) and name != "data"}


def test_every_release_has_runs():
    assert {path.parent.name for path in RUN_DIRECTORIES} >= {"34f2d76", "209359a", "0.3.0", "0.4.0", "0.5.0"}


def test_adapter_reproduces_stored_predictions(run_directory):
    expected = read_json_object(run_directory / "expected.json")["predictions"]
    predictor = muap_fast.load(run_directory, precision="fp32", decoder="pillow", **get_model_paths(run_directory))
    actual = predictor.predict(TEXTS, IMAGES)
    if "confidence" not in expected[0]:
        actual = drop_confidence(actual)
    assert actual == [pytest.approx(row, abs=1e-5) for row in expected]


def test_resumed_run_matches_uninterrupted_run(run_directory):
    expected = read_json_object(run_directory / "expected.json")
    data = get_run_settings(run_directory.name)["data"]
    run = muap_fast.train(output=run_directory, resume=True, data=data, **get_model_paths(run_directory))
    assert [record["loss"] for record in tiny.read_log(run_directory)] == pytest.approx(expected["losses"], rel=1e-4)
    assert run.metrics["best_step"] == expected["best_step"]
    assert run.metrics["test"]["loss"] == pytest.approx(expected["test_loss"], rel=1e-3)


def test_metrics_migrate_and_appear_in_report(run_directory, tmp_path, monkeypatch):
    stored = read_json_object(run_directory / "metrics.json")
    metrics = load_metrics(run_directory)
    assert metrics["test"] == stored["test"]
    assert metrics["estimate"]["value"] == pytest.approx(stored["test"]["accuracy"])
    assert metrics["trainable_weights"] > 0

    # A report skips a run that stopped before its last step.
    write_json(run_directory / "metrics.json", stored | {"total_steps": stored["steps"]})
    monkeypatch.setattr(page, "render_charts", lambda *_: [])
    assert page.write_report(run_directory, tmp_path / "report").problems_by_run == {}
    (row,) = tiny.read_csv(tmp_path / "report/scores.csv")
    assert float(row["mean"]) == pytest.approx(100 * stored["test"]["accuracy"])
