"""Whole runs of MoRA and DCP: their recipes, optimizer steps, resuming and prediction."""

import shutil

import pytest

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.batching.packer import make_placeholder_dropout_key
from muap_fast.config.resolve import (
    BackboneMetadata,
    DatasetMetadata,
    apply_recipe,
    resolve_backbone_name,
    resolve_config,
)
from muap_fast.config.training import TrainOptions
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.training import probe as probe_module
from tests.support.parity import build_dual_encoder_model
from tests.support.reference_adapters import ReferenceAdapter
from tests.support.run_comparison import assert_runs_identical, load_weights, read_losses
from tests.support.training_reference import make_reference_settings, train_reference_model

AUTHORS_SETTINGS = {"lr": 1e-2, "epochs": 20, "batch_size": 256, "weight_decay": 0.02, "label_smoothing": 0.0}
AUTHORS_SETTINGS |= {"classifier_lr_scale": 1.0, "backbone_dropout": 0.0, "missing": "both", "missing_rate": 0.7}
AUTHORS_SETTINGS |= {"start_from_probe": False}
DCP_SETTINGS = {"lr_decay": "linear", "prompt_length": 12, "prompt_layers": 6, "first_prompt_layer": 0}
MORA_SETTINGS = {"lr_decay": "cosine", "mora_layers": 2, "mora_dropout": 0.1, "mora_rank": 4}


@pytest.fixture(
    params=[("mora", "siglip", False), ("dcp", "clip", False), ("mora", "clip", None), ("dcp", "siglip", None)], ids=str
)
def settings(request, tiny_settings):
    method, family, start_from_probe = request.param
    backbone = request.getfixturevalue(f"tiny_{family}")
    return tiny_settings | {"method": method, "backbone": backbone, "lr": 1e-3, "start_from_probe": start_from_probe}


@pytest.mark.parametrize(
    ("method", "benchmark_name", "expected"),
    [
        ("dcp", "mmimdb", DCP_SETTINGS),
        ("dcp", "food101", DCP_SETTINGS),
        ("dcp", "hateful_memes", DCP_SETTINGS),
        ("mora", "mmimdb", MORA_SETTINGS | {"mora_targets": "query,key", "mora_alpha": 0.001}),
        ("mora", "food101", MORA_SETTINGS | {"mora_targets": "query,value", "mora_alpha": 0.01}),
        (
            "mora",
            "hateful_memes",
            MORA_SETTINGS
            | {"mora_targets": "key,value", "mora_alpha": 0.1, "mora_rank": 8}
            | {"epochs": 5, "batch_size": 16, "weight_decay": 0.1},
        ),
    ],
)
def test_benchmark_gets_the_authors_recipe(tiny_clip, method, benchmark_name, expected):
    options = TrainOptions(method=method)
    assert resolve_backbone_name(options, benchmark_name) == "openai/clip-vit-base-patch16"
    family_defaults = build_dual_encoder_model(tiny_clip).backbone.get_defaults(options.model)
    config = resolve_config(
        options,
        DatasetMetadata(benchmark_name, "accuracy", is_binary=False, has_class_names=False, text_length=None),
        BackboneMetadata("clip", False, family_defaults, norm_epsilon=1e-5, max_text_length=77),
        "fp32",
    )
    expected = AUTHORS_SETTINGS | expected
    assert {name: config.to_flat_dict()[name] for name in expected} == expected


@pytest.mark.parametrize(
    "method_settings",
    [{"method": "mora", "mora_dropout": 0.0, "lr_decay": "cosine", "weight_decay": 0.1}, {"method": "dcp"}],
    ids=["mora", "dcp"],
)
def test_ten_steps_match_reference_model(tiny_settings, towers, tmp_path, device, method_settings):
    settings = make_reference_settings(tiny_settings, tmp_path) | method_settings
    settings |= {"backbone": towers, "lr": 1e-3, "label_smoothing": 0.1, "start_from_probe": False}
    initial_adapter = load_adapter(str(muap_fast.train(**settings, max_steps=0).folder))
    run = muap_fast.train(**settings, max_steps=10, resume=True)
    expected, losses = train_reference_model(settings, initial_adapter, 10, ReferenceAdapter)
    assert read_losses(run.folder) == pytest.approx(losses, rel=1e-4)
    actual = load_weights(run)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        update = tensor - initial_adapter.tensors[name]
        assert update.any(), name
        assert (actual[name] - tensor).norm() <= 1e-3 * update.norm(), name


def test_resumed_run_is_bit_identical_and_predicts_its_scores(settings, tiny_data, tmp_path, device):
    expected = muap_fast.train(**settings | {"output": tmp_path / "uninterrupted"})
    muap_fast.train(**settings, max_steps=5)
    run = muap_fast.train(output=settings["output"], resume=True)
    assert_runs_identical(run, expected)
    (result,) = muap_fast.evaluate(run, data=tiny_data, precision="fp32", resamples=0)["results"]
    assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)


def test_result_is_independent_of_token_budget_and_cache(settings, tmp_path):
    expected = muap_fast.train(**settings, max_steps=4)
    for name, overrides in {"budget": {"row_budget": 40}, "uncached": {"cache": False}}.items():
        actual = muap_fast.train(**settings | overrides | {"output": tmp_path / name}, max_steps=4)
        assert read_losses(actual.folder) == pytest.approx(read_losses(expected.folder), rel=1e-5)


def test_fp16_run_tracks_float32_losses(settings, tmp_path, device):
    expected = muap_fast.train(**settings, max_steps=4)
    actual = muap_fast.train(**settings | {"precision": "fp16", "output": tmp_path / "fp16"}, max_steps=4)
    assert read_losses(actual.folder) == pytest.approx(read_losses(expected.folder), rel=0.03)


def test_probe_baseline_is_the_probe_method(settings, tmp_path):
    probe = muap_fast.train(**settings | {"method": "probe", "start_from_probe": None, "output": tmp_path / "probe"})
    baseline = muap_fast.train(**settings, max_steps=1).metrics["baselines"]["probe"]
    assert baseline["test"]["loss"] == pytest.approx(probe.metrics["test"]["loss"], rel=1e-3)


def test_mora_on_custom_data_starts_as_the_probe(tiny_settings, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setattr(probe_module, "INVERSE_STRENGTHS", (probe_module.INITIAL_INVERSE_STRENGTH,))
    settings = tiny_settings | {"backbone": tiny_siglip, "calibrate": False}
    expected = muap_fast.train(**settings | {"method": "probe", "output": tmp_path / "probe"})
    run = muap_fast.train(**settings, method="mora", mora_alpha=0.0, max_steps=0)
    assert run.metrics["test"]["loss"] == pytest.approx(expected.metrics["test"]["loss"], rel=1e-4)


@pytest.mark.parametrize("method", ["mora", "dcp"])
def test_run_from_before_start_from_probe_keeps_the_authors_head(method, tiny_settings, tiny_clip, tmp_path):
    settings = tiny_settings | {"method": method, "backbone": tiny_clip, "start_from_probe": False}
    expected = muap_fast.train(**settings | {"output": tmp_path / "uninterrupted"}, max_steps=4)
    directory = muap_fast.train(**settings, max_steps=2).folder
    adapter_directory = shutil.copytree(directory, tmp_path / "copy")  # Resuming refuses to replace an edited adapter.
    for path in (directory / "settings.json", adapter_directory / "adapter.json"):
        content = read_json_object(path)
        del content["start_from_probe"]
        write_json(path, content)
    sources = [
        {"data": settings["data"], "init_from": adapter_directory},
        {"config": directory / "settings.json"},
        read_json_object(directory / "settings.json"),
    ]
    for index, source in enumerate(sources):
        new_run = muap_fast.train(**source, output=tmp_path / f"new{index}", max_steps=0)
        assert load_adapter(str(new_run.folder)).options.start_from_probe is False
    run = muap_fast.train(output=directory, resume=True, max_steps=4)
    assert read_losses(run.folder) == read_losses(expected.folder)


def test_recipe_does_not_add_a_backbone_to_a_pair_of_encoders():
    options = TrainOptions(method="mora", text_backbone="a/text", image_backbone="a/image")
    assert apply_recipe(options, "food101").backbone is None


def test_placeholder_gets_new_dropout_masks_in_each_step():
    assert len({make_placeholder_dropout_key(seed, step) for seed in range(3) for step in range(3)}) == 9
