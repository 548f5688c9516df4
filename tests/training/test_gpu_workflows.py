"""What users do on a GPU, for each kind of model: train, resume, predict, evaluate, embed and export."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import muap_fast
from muap_fast.training import logistic_regression
from muap_fast.training.auto import kernel_ridge, member_fitting, selection
from tests.support import catalog, reference_visualbert, tiny
from tests.support.predictions import get_probabilities

pytestmark = pytest.mark.gpu

# `backbone` and `data` are the names that `get_backbone_settings` and `write_data` take.
SETTINGS_BY_NAME = {
    "auto": {"backbone": "siglip"},
    "auto-multilabel": {"backbone": "clip", "data": "multilabel", "class_weight": "balanced"},
    "auto-columns": {"backbone": "siglip", "data": "catalog"},
    "auto-pair": {"backbone": "sentence+dinov2", "cache": False},
    "auto-frozen-models": {"backbone": "t5+resnet"},
    "auto-torch-kernels": {"backbone": "siglip", "kernels": "torch"},
    "lora-augmented": {"backbone": "siglip", "method": "lora", "augment": "crop-flip", "precision": "fp16"},
    "lora-vilt": {"backbone": "vilt", "method": "lora"},
    "muap-cross": {"backbone": "vilt", "fusion": "cross", "prompt_layers": 2, "backbone_dropout": 0.1},
    "muap-towers": {"backbone": "clip", "method": "muap"},
    "mpvr": {"backbone": "vilt", "method": "mpvr", "prompt_layers": 2, "graphs": False},
    "ma": {"backbone": "vilt", "method": "ma"},
    "mora": {"backbone": "roberta+vit", "method": "mora"},
    "dcp": {"backbone": "siglip", "method": "dcp", "prompt_layers": 2},
    "probe-visualbert": {"backbone": "visualbert", "method": "probe"},
}


@pytest.fixture(autouse=True)
def shorten_fits(monkeypatch):
    """Selects every member of `auto`, and fits the kernel regression as for a large data set."""
    monkeypatch.setattr(logistic_regression, "MAX_ITERATIONS", 3)
    monkeypatch.setattr(member_fitting, "SUFFICIENT_SAMPLES", 0)
    monkeypatch.setattr(kernel_ridge, "MAX_LANDMARKS", 18)
    monkeypatch.setattr(selection, "is_significantly_better", lambda *_: True)


def get_backbone_settings(name, request, directory):
    if name == "visualbert":
        backbone = reference_visualbert.write_visualbert(directory / "visualbert")
        return {"backbone": backbone, "resnet": reference_visualbert.write_resnet(directory / "resnet")}
    if "+" in name:
        text_name, image_name = name.split("+")
        encoders = request.getfixturevalue("tiny_encoders")
        return {"text_backbone": encoders[text_name], "image_backbone": encoders[image_name]}
    return {"backbone": request.getfixturevalue("tiny_backbone" if name == "vilt" else f"tiny_{name}")}


def write_data(name, directory):
    """Returns the settings that read the data."""
    directory.mkdir()
    if name == "catalog":
        columns = {"feature_column": catalog.FEATURE_COLUMNS, "image_column": ["image", "back"]}
        return {"data": catalog.write_catalog(directory), **columns}
    if name == "multilabel":
        return {"data": tiny.write_data(directory, lambda index: ["a|b", "b", "c|a"][index % 3]), "task": name}
    return {"data": tiny.write_data(directory)}


@pytest.fixture(params=SETTINGS_BY_NAME)
def settings(request, tmp_path):
    settings = dict(SETTINGS_BY_NAME[request.param])
    backbone_settings = get_backbone_settings(settings.pop("backbone"), request, tmp_path)
    data_settings = write_data(settings.pop("data", None), tmp_path / "data")
    return settings | backbone_settings | data_settings | {"missing": "both", "batch_size": 10, "epochs": 2}


def test_adapter_trained_on_a_gpu_gives_equal_predictions_on_every_device(settings, tmp_path):
    run = muap_fast.train(**settings, output=tmp_path / "run")
    table = settings["data"] / "train.csv"
    expected = get_probabilities(muap_fast.load(run, device="cpu").predict(data=table))
    # With several small micro-batches, the prediction prefetches and replays graphs.
    predictor = muap_fast.load(run, precision="fp32", decoder="pillow", row_budget=100)
    np.testing.assert_allclose(get_probabilities(predictor.predict(data=table)), expected, atol=2e-3)
    (scores,) = muap_fast.evaluate(run, data=settings["data"], resamples=0)["results"]
    assert scores["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=0.05)


@pytest.mark.parametrize("settings", ["auto", "lora-augmented", "muap-cross", "dcp"], indirect=True)
def test_resumed_run_is_bit_identical(settings, tmp_path):
    expected = muap_fast.train(**settings, output=tmp_path / "whole")
    muap_fast.train(**settings, output=tmp_path / "resumed", max_steps=3)
    run = muap_fast.train(output=tmp_path / "resumed", resume=True)
    actual_tensors = load_file(run.folder / "adapter.safetensors")
    expected_tensors = load_file(expected.folder / "adapter.safetensors")
    torch.testing.assert_close(actual_tensors, expected_tensors, atol=0, rtol=0)


@pytest.mark.parametrize("settings", ["auto"], indirect=True)
def test_adapter_embeds_exports_and_starts_another_run(settings, tmp_path):
    run = muap_fast.train(**settings, output=tmp_path / "run")
    inputs = ["one two"], [settings["data"] / "test0.png"]
    expected = muap_fast.load(run, device="cpu").embed(*inputs)
    actual = muap_fast.load(run, precision="fp32", decoder="pillow").embed(*inputs)
    for name in ("text_embedding", "image_embedding"):
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-3)
    assert load_file(muap_fast.export(run, tmp_path / "peft", format="peft") / "adapter_model.safetensors")
    data = tiny.write_data(tmp_path / "more", lambda index: "abcd"[index % 4])
    next_run = muap_fast.train(data=data, init_from=run.folder, output=tmp_path / "next")
    assert list(muap_fast.load(next_run).labels) == list("abcd")


@pytest.mark.parametrize("settings", ["auto", "auto-columns", "muap-cross"], indirect=True)
def test_single_predictions_replay_the_head_and_equal_eager_ones(settings, tmp_path, monkeypatch):
    run = muap_fast.train(**settings, output=tmp_path / "run", baselines=False)
    rows = tiny.read_csv(settings["data"] / "test.csv")[:6]
    for row in rows:
        row.update({name: str(settings["data"] / row[name]) for name in ("image", "back") if row.get(name)})
    eager_predictor = muap_fast.load(run, precision="fp32", graphs=False)
    expected = [get_probabilities(eager_predictor.predict(data=[row])) for row in rows]
    predictor = muap_fast.load(run, precision="fp32")
    for _ in range(2):  # The second call captures the graph.
        predictor.predict(data=rows[:1])
    monkeypatch.setattr(predictor.model, "compute_logits", lambda _: pytest.fail("the head ran eagerly"))
    np.testing.assert_allclose([get_probabilities(predictor.predict(data=[row])) for row in rows], expected, atol=1e-4)
