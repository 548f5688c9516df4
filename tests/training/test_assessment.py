"""The assessment after training: predictions, missing cases, the temperature, and the selection of weights."""

import shutil

import numpy as np
import pytest
import torch

import muap_fast
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.errors import ConfigError
from muap_fast.evaluation.selection import Validation
from muap_fast.training.scoring import Scorer
from tests.formats.write_release_runs import FORMATS
from tests.support import tiny
from tests.support.run_comparison import load_weights
from tests.support.sample_tables import write_hateful_memes

AUTO_MISSING = {"missing": "auto", "missing_rate": None}


@pytest.fixture(scope="module")
def auto_settings(tiny_backbone, tiny_data):
    return tiny.SETTINGS | AUTO_MISSING | {"data": tiny_data, "backbone": tiny_backbone}


@pytest.fixture(scope="module")
def auto_run(auto_settings, tmp_path_factory):
    return muap_fast.train(**auto_settings, output=tmp_path_factory.mktemp("auto"))


@pytest.mark.parametrize("split", ["val", "test"])
def test_stored_predictions_match_loaded_adapter(tiny_run, tiny_data, split):
    rows = tiny.read_csv(tiny_run.folder / f"{split}_predictions.csv")
    input_rows = tiny.read_csv(tiny_data / f"{split}.csv")
    assert [(row["id"], row["truth"]) for row in rows] == [(row["id"], row["label"]) for row in input_rows]
    texts = [
        None if row["case"] == "text_missing" else input_row["text"]
        for row, input_row in zip(rows, input_rows, strict=True)
    ]
    images = [None if row["case"] == "image_missing" else tiny_data / f"{row['id']}.png" for row in rows]
    for row, prediction in zip(rows, muap_fast.load(tiny_run, precision="fp32").predict(texts, images), strict=True):
        assert [float(row[f"p_{name}"]) for name in "abc"] == pytest.approx(
            [prediction[f"p_{name}"] for name in "abc"], abs=1e-5
        )
    pairs = [(row["truth"], row["prediction"]) for row in rows]
    assert tiny_run.metrics[split]["confusion"] == [
        [pairs.count((target, predicted)) for predicted in "abc"] for target in "abc"
    ]


def test_true_labels_are_escaped_for_spreadsheets(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", lambda index: ["=a|b", "b"][index % 2], {"train": 4, "test": 2})
    run = muap_fast.train(**tiny_settings | {"data": data}, task="multilabel", max_steps=0, baselines=False)
    assert [row["truth"] for row in tiny.read_csv(run.folder / "test_predictions.csv")] == ["'=a|b", "b"]


def test_complete_samples_are_also_scored_with_one_modality_removed(auto_run, tiny_data):
    scores = auto_run.metrics["test"]
    assert scores["samples"] == scores["by_case"]["complete"]["samples"] == 15
    patterns = {"missing": ["none", "text", "image"], "missing_rate": 1, "resamples": 0, "precision": "fp32"}
    results = muap_fast.evaluate(auto_run, data=tiny_data, **patterns)["results"]
    for actual, expected in zip((scores, scores["without"]["text"], scores["without"]["image"]), results, strict=True):
        assert actual["samples"] == 15 and actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "expected_step"),
    [({}, 4), ({"class_weight": "balanced"}, 8), ({"metric": "loss"}, 4), ({"metric": "f1_macro"}, 8)],
)
def test_selection_metric_on_mixture_determines_best_step(
    auto_settings, tmp_path, monkeypatch, overrides, expected_step
):
    mixtures = iter(
        {"accuracy": accuracy, "f1_macro": f1, "loss": -accuracy} for accuracy, f1 in [(0.9, 0), (0, 0.9), (0.1, 0.1)]
    )
    monkeypatch.setattr(
        Scorer,
        "validate_weights",
        lambda _: Validation({"accuracy": 1, "f1_macro": 1, "loss": 0, "mixture": next(mixtures)}, None),
    )
    assert (
        muap_fast.train(**auto_settings, **overrides, output=tmp_path, baselines=False).metrics["best_step"]
        == expected_step
    )


def test_auroc_requires_two_classes(tiny_settings):
    with pytest.raises(ConfigError, match="metric='auroc' needs two classes"):
        muap_fast.train(**tiny_settings, metric="auroc")


def test_temperature_is_folded_into_output_layer_once(auto_run, auto_settings, tmp_path):
    uncalibrated = muap_fast.train(**auto_settings, output=tmp_path / "raw", calibrate=False)
    temperature = auto_run.metrics["temperature"]
    assert abs(np.log(temperature)) > 0.05 and uncalibrated.metrics["temperature"] == 1
    expected = {
        name: tensor / temperature if ".out." in name else tensor for name, tensor in load_weights(uncalibrated).items()
    }
    torch.testing.assert_close(load_weights(auto_run), expected)
    assert auto_run.metrics["test"]["confusion"] == uncalibrated.metrics["test"]["confusion"]
    for max_steps in (5, None, None):
        resumed = muap_fast.train(**auto_settings, output=tmp_path / "parts", max_steps=max_steps, resume=True)
    torch.testing.assert_close(load_weights(resumed), load_weights(auto_run), atol=0, rtol=0)


def test_benchmarks_and_format_1_runs_disable_calibration_and_baselines(tiny_backbone, tmp_path):
    write_hateful_memes(tmp_path / "memes", ["train", "dev", "test_seen"])
    benchmark_run = muap_fast.train(
        data=tmp_path / "memes", backbone=tiny_backbone, prompt_layers=1, epochs=1, output=tmp_path / "new"
    )
    directory = shutil.copytree(FORMATS / "1", tmp_path / "early")
    format_1_run = muap_fast.train(
        output=directory, resume=True, data=directory / "data", backbone=directory / "backbone"
    )
    for result in (benchmark_run, format_1_run):
        assert result.metrics["temperature"] == 1 and "baselines" not in result.metrics
        assert not result.metrics["val"].keys() & {"mixture", "without"}
        assert load_settings(result.folder / "settings.json").effective["calibrate"] is False
