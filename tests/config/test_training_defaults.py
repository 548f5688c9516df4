"""How training settings are validated, and how their defaults resolve."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.config.resolve import apply_recipe, merge_overrides
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError, OutputError


@pytest.mark.parametrize(
    ("overrides", "benchmark_name", "train", "test"),
    [
        ({}, None, ("auto", 0), ("auto", 0)),
        ({}, "food101", ("both", 0.7), ("both", 0.7)),
        ({"missing_rate": 0}, None, ("both", 0), ("both", 0)),
        ({"missing_rate": np.float32(0.25), "seed": np.int64(1)}, None, ("both", 0.25), ("both", 0.25)),
        ({"missing_rate": 0.3}, None, ("both", 0.3), ("both", 0.3)),
        ({"missing": "text", "missing_rate": 0}, None, ("text", 0), ("text", 0)),
        ({"missing": "none", "test_missing": "image"}, "mmimdb", ("none", 0), ("image", 0.7)),
        ({"missing": "text", "test_missing_rate": 0.2}, None, ("text", 0.7), ("text", 0.2)),
        ({"test_missing_rate": 0.2}, None, ("auto", 0), ("both", 0.2)),
    ],
)
def test_missing_specs_resolve_per_split(overrides, benchmark_name, train, test):
    settings = apply_recipe(TrainOptions(**overrides), benchmark_name)
    assert [settings.missing.get_spec(split) for split in ("train", "val", "test")] == [train, train, test]
    assert apply_recipe(settings, benchmark_name) == settings


def test_benchmark_recipe_yields_to_explicit_settings():
    values = apply_recipe(TrainOptions(lr=0.5), "hateful_memes").to_flat_dict()
    names = "lr", "batch_size", "max_text_len", "validations", "backbone_dropout", "shuffle"
    assert [values[name] for name in names] == [0.5, 256, 128, 5, 0.1, "uniform"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epoch": 3}, "unknown setting: epoch"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"lr": float("nan")}, "lr must be at least 0"),
        ({"fusion": "both"}, "fusion must be one of head, cross"),
        ({"method": "unregistered"}, "method must be one of"),
        ({"missing": "none", "missing_rate": 0.5}, "missing_rate needs"),
        ({"text_step": False, "image_step": False, "alignment_steps": 0}, "no phase"),
        ({"missing": "auto", "missing_rate": 0}, "missing_rate needs"),
        ({"level": "attention"}, "no effect with method='muap'"),
        ({"method": "mpvr", "fusion": "cross"}, "no effect with method='mpvr'"),
        ({"output": ""}, "can't be empty"),
        ({"prompt_layers": 5}, "the backbone's 4 layers"),
        ({"method": "mpvr", "level": "attention"}, "even prompt_length"),
        ({"fp8_backward": True}, "needs precision='bf16'"),
        ({"profile": True}, "profile=True needs 15 steps"),
    ],
)
def test_invalid_setting_is_named_and_no_run_is_written(tiny_settings, overrides, message):
    with pytest.raises(ConfigError, match=message):
        muap_fast.train(**tiny_settings | overrides)
    assert not (tiny_settings["output"] / "settings.json").exists()


def test_unwritable_output_is_rejected(tiny_settings):
    with pytest.raises(OutputError, match="output can't be written"):
        muap_fast.train(**tiny_settings | {"output": __file__ + "/run"})


def test_authors_prompt_init_sets_prompts_and_norm_epsilon(tiny_settings):
    run = muap_fast.train(**tiny_settings, prompt_init="authors", max_steps=0)
    tensors = load_file(run.folder / "adapter.safetensors")
    assert torch.equal(tensors["prompts.text"], torch.tensor([0.0, 0, 1])[:, None].expand(2, 3, 48))
    assert torch.equal(tensors["prompts.image"], torch.tensor([0.0, 1, 0])[:, None].expand(2, 3, 48))
    assert load_adapter(str(run.folder)).options.norm_epsilon == 1e-6


@pytest.mark.parametrize(
    ("original", "overrides", "equivalent"),
    [
        ({"missing": "both"}, {"missing": "text", "missing_rate": 0.2}, {"missing": "text", "missing_rate": 0.2}),
        ({"missing": "both"}, {"missing": "none"}, {"missing": "none"}),
        ({}, {"missing": "both"}, {"missing": "both"}),
        ({}, {"missing_rate": 0.5}, {"missing_rate": 0.5}),
        (
            {"missing": "text", "test_missing": "image"},
            {"missing": "both"},
            {"missing": "both", "test_missing": "image"},
        ),
        ({"norm_epsilon": 1e-12}, {"prompt_init": "authors"}, {"prompt_init": "authors"}),
        ({"fusion": "cross"}, {"method": "mpvr"}, {"method": "mpvr"}),
    ],
)
def test_overrides_of_saved_settings_update_derived_settings(original, overrides, equivalent):
    saved = apply_recipe(TrainOptions(**original), None).to_saved_dict()
    assert apply_recipe(TrainOptions(**merge_overrides(saved, overrides)), None) == apply_recipe(
        TrainOptions(**equivalent), None
    )
