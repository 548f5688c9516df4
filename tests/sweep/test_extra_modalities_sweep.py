"""Sweeps over data with feature columns and several images."""

import json

import pandas as pd
import pytest

from muap_fast.cli.main import main
from muap_fast.errors import ConfigError
from muap_fast.sweep import runner
from muap_fast.sweep.grid import read_sweep
from muap_fast.sweep.manifest import EVALUATION_FILE
from muap_fast.sweep.validation import validate_trial
from tests.support import catalog, tiny
from tests.support.sweep_jobs import InProcessPool

FEATURE_FLAGS = ["--feature-column", "brand", "--feature-column", "price"]


def write_sweep_file(directory, text):
    path = directory / "sweep.yaml"
    path.write_text(text)
    return str(path)


def test_sweep_without_a_method_trains_auto_and_scores_unseen_labels(tiny_encoders, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "WorkerPool", InProcessPool)
    data = catalog.write_catalog(tmp_path)
    frame = pd.read_csv(data / "test.csv")
    frame.loc[:2, "label"] = "new"
    frame.to_csv(data / "test.csv", index=False)
    path = write_sweep_file(
        tmp_path, "grid: {image_column: [image, [image, back]]}\nevaluate: {missing: [features], missing_rate: [0]}"
    )
    output = tmp_path / "runs"
    settings = {"data": data, "output": output, "precision": "fp32"}
    settings |= {"text_backbone": tiny_encoders["bert"], "image_backbone": tiny_encoders["vit"]}
    main(["sweep", path, *tiny.to_flags(settings), *FEATURE_FLAGS, "--no-baselines"])
    main(["report", str(output)])

    metrics_paths = list(output.glob("*/metrics.json"))
    assert len(metrics_paths) == 2
    for metrics_path in metrics_paths:
        metrics = json.loads(metrics_path.read_text())
        (result,) = json.loads(metrics_path.with_name(EVALUATION_FILE).read_text())["results"]
        assert metrics["method"] == "auto"
        assert result["unseen_labels"] == {"new": 3}
        assert 0.7 < result["accuracy"] == metrics["test"]["accuracy"] <= 42 / 45


def test_runs_with_and_without_extra_modalities_share_the_default_method(tmp_path):
    path = write_sweep_file(tmp_path, "grid: {feature_column: [null, price]}")
    assert [trial.overrides["method"] for trial in read_sweep(path, data=["shop"]).trials] == ["auto", "auto"]


def test_run_that_inherits_its_method_does_not_share_the_default(tmp_path):
    path = write_sweep_file(tmp_path, "grid: {model: {new: {feature_column: price}, old: {init_from: earlier}}}")
    assert [trial.overrides.get("method") for trial in read_sweep(path, data=["shop"]).trials] == ["auto", None]


def test_a_method_for_two_modalities_is_refused_before_any_run(tmp_path):
    path = write_sweep_file(tmp_path, "grid: {method: [probe, lora]}")
    probe_trial, lora_trial = read_sweep(path, {"feature_column": "price"}, data=[str(tmp_path)]).trials
    validate_trial(probe_trial)
    with pytest.raises(ConfigError, match="lora takes 2 modalities"):
        validate_trial(lora_trial)
