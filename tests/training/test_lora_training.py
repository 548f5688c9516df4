"""Whole runs of LoRA: optimizer steps, resuming, initial adapters, merging and the tower cache."""

import pytest
import torch

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.engine.merged_weights import MergedTower
from muap_fast.errors import ConfigError
from tests.support.reference_lora import inject_peft_lora, inject_reference_lora, make_lora_reference
from tests.support.run_comparison import assert_runs_identical, load_weights, read_losses
from tests.support.training_reference import make_reference_settings, train_reference_model

LORA_SETTINGS = {"method": "lora", "lora_rank": 4, "lora_alpha": 6.0, "lora_layers": 2}


@pytest.fixture
def settings(tiny_settings, tiny_siglip):
    return tiny_settings | LORA_SETTINGS | {"backbone": tiny_siglip}


@pytest.mark.parametrize(
    ("family", "method", "inject_lora"),
    [
        ("vilt", "muap-lora", inject_peft_lora),
        ("siglip", "lora", inject_reference_lora),
        ("clip", "lora", inject_peft_lora),
    ],
)
def test_ten_steps_match_reference_model(settings, family, family_backbone, tmp_path, device, method, inject_lora):
    settings = make_reference_settings(settings, tmp_path) | {"backbone": family_backbone, "method": method}
    settings |= {"lr": 1e-3, "classifier_lr_scale": 3.0, "label_smoothing": 0.1}
    initial_adapter = load_adapter(str(muap_fast.train(**settings, max_steps=0).folder))
    run = muap_fast.train(**settings, max_steps=10, resume=True)
    expected, losses = train_reference_model(settings, initial_adapter, 10, make_lora_reference(family, inject_lora))
    assert read_losses(run.folder) == pytest.approx(losses, rel=1e-4)
    actual = load_weights(run)
    for name, tensor in expected.items():
        update = tensor - initial_adapter.tensors[name]
        assert (actual[name] - tensor).norm() <= 1e-3 * update.norm(), name
        assert (actual[name] - tensor).abs().max() <= 1e-4, name


@pytest.mark.parametrize(("family", "method"), [("vilt", "lora"), ("siglip", "muap-lora"), ("clip", "lora")])
def test_resumed_run_is_bit_identical(settings, family_backbone, tmp_path, device, method):
    settings |= {"backbone": family_backbone, "method": method, "backbone_dropout": 0.1}
    expected = muap_fast.train(**settings | {"output": tmp_path / "uninterrupted"})
    muap_fast.train(**settings, max_steps=5)
    assert_runs_identical(muap_fast.train(output=settings["output"], resume=True), expected)


@pytest.mark.parametrize("overrides", [{"row_budget": 40}, {"cache": False}], ids=str)
def test_result_is_independent_of_token_budget_and_cache(settings, tmp_path, overrides):
    settings |= {"max_steps": 4, "lr": 1e-3}
    expected = muap_fast.train(**settings)
    actual = muap_fast.train(**settings | overrides | {"output": tmp_path / "other"})
    assert read_losses(actual.folder) == pytest.approx(read_losses(expected.folder), rel=1e-5)


def test_fp16_run_tracks_float32_losses(settings, tiny_backbone, tmp_path, device):
    settings |= {"backbone": tiny_backbone, "max_steps": 6, "lr": 1e-3}
    expected = muap_fast.train(**settings)
    actual = muap_fast.train(**settings | {"precision": "fp16", "output": tmp_path / "fp16"})
    assert read_losses(actual.folder) == pytest.approx(read_losses(expected.folder), rel=0.03)


def test_init_from_copies_factors_and_their_settings(settings, tiny_backbone, tiny_data, tmp_path):
    source = muap_fast.train(**settings | {"backbone": tiny_backbone})
    new_settings = {"data": tiny_data, "init_from": source.folder, "precision": "fp32", "calibrate": False}
    run = muap_fast.train(**new_settings, output=tmp_path / "new", max_steps=0)
    assert load_weights(source)["lora.joint.3.query.b"].any()
    torch.testing.assert_close(load_weights(run), load_weights(source), rtol=0, atol=0)
    with pytest.raises(ConfigError, match="lora_rank is 8, and was 4"):
        muap_fast.train(**new_settings, output=tmp_path / "conflict", lora_rank=8)


def test_init_from_probe_starts_with_zero_updates(settings, tiny_settings, tiny_backbone, tmp_path):
    probe = muap_fast.train(**tiny_settings | {"method": "probe", "output": tmp_path / "probe"})
    run = muap_fast.train(
        **settings | {"backbone": tiny_backbone}, init_from=probe.folder, calibrate=False, max_steps=0
    )
    assert run.metrics["test"]["loss"] == pytest.approx(probe.metrics["test"]["loss"], rel=1e-5)


@pytest.fixture
def text_tower_merges(monkeypatch):
    """A list that gains an item whenever factors are merged into a text tower."""
    merges = []
    merge_parameters = MergedTower.merge_parameters

    def record_merge(self, parameters):
        if parameters.low_rank.numel() and self.tower.name == "text":
            merges.append(parameters.low_rank)
        merge_parameters(self, parameters)

    monkeypatch.setattr(MergedTower, "merge_parameters", record_merge)
    return merges


def test_training_merges_once_for_each_step_and_validation(settings, tmp_path, text_tower_merges):
    settings |= {"row_budget": 40, "missing": "auto", "missing_rate": None}  # several micro-batches, and three cases
    merge_counts = []
    for epochs in (1, 2):
        muap_fast.train(**settings | {"epochs": epochs, "output": tmp_path / str(epochs)})
        merge_counts.append(len(text_tower_merges))
        text_tower_merges.clear()
    assert merge_counts[1] - merge_counts[0] == 4 + 1  # An epoch has four steps and one validation.


def test_predictor_merges_once_and_matches_training_scores(settings, tiny_data, text_tower_merges):
    run = muap_fast.train(**settings)
    predictor = muap_fast.load(run, row_budget=40, precision="fp32", kernels="torch")
    text_tower_merges.clear()
    assert predictor.predict(data=tiny_data / "test.csv") == predictor.predict(data=tiny_data / "test.csv")
    assert len(text_tower_merges) == 1
    (result,) = muap_fast.evaluate(run, data=tiny_data, precision="fp32", resamples=0)["results"]
    assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)


def test_tower_cache_holds_only_frozen_outputs(settings, tiny_settings, tmp_path, monkeypatch):
    """A probe and LoRA, which split the towers at the same layer, train in both orders on separate caches."""
    probe_settings = tiny_settings | {"backbone": settings["backbone"], "method": "probe"}
    settings_by_method = {"probe": probe_settings, "lora": settings}
    losses = []
    for methods in (("probe", "lora"), ("lora", "probe")):
        directory = tmp_path / methods[0]
        monkeypatch.setenv("MUAP_CACHE", str(directory / "cache"))
        runs = {name: muap_fast.train(**settings_by_method[name] | {"output": directory / name}) for name in methods}
        muap_fast.evaluate(runs["lora"], data=settings["data"], precision="fp32", resamples=0)
        (probe_result,) = muap_fast.evaluate(runs["probe"], data=settings["data"], precision="fp32", resamples=0)[
            "results"
        ]
        losses.append({name: run.metrics["test"]["loss"] for name, run in runs.items()})
        assert probe_result["loss"] == pytest.approx(losses[-1]["probe"], rel=1e-4)
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0]["lora"] != pytest.approx(losses[0]["probe"], rel=1e-2)
