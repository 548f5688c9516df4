"""On a dual encoder, the probe may replace the default method, but never a method that the user named."""

from dataclasses import replace

import pytest

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.sweep.jobs import RunJob
from muap_fast.training.resource_cache import ResourceCache


@pytest.fixture
def settings(tiny_settings, tiny_siglip):
    """The learning rate makes the prompts diverge, so the probe validates better."""
    return tiny_settings | {"backbone": tiny_siglip, "lr": 100.0, "epochs": 2, "batch_size": 29, "metric": "loss"}


def get_method(run_directory):
    return load_adapter(str(run_directory)).options.method


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "probe"),
        ({"method": "muap"}, "muap"),
        ({"method": "mpvr"}, "mpvr"),
        ({"fusion": "head"}, "muap"),
        ({"kl_text": 0.5}, "muap"),
        ({"method": "muap", "probe_fallback": True}, "probe"),
    ],
)
def test_probe_replaces_only_an_unnamed_method(settings, overrides, expected, capfd):
    run = muap_fast.train(**settings, **overrides)
    metrics = run.metrics
    is_probe = expected == "probe"
    assert get_method(run.folder) == metrics["method"] == expected
    assert (metrics["probe"]["validated_better"], metrics["probe"]["won"]) == (True, is_probe)
    assert (metrics["test"]["loss"] == metrics["baselines"]["probe"]["test"]["loss"]) == is_probe
    for text in (capfd.readouterr().err, (run.folder / "README.md").read_text()):
        assert "The probe did better on validation" in text
        assert ("scores are the probe's" if is_probe else f"scores are {expected}'s") in text


@pytest.mark.parametrize(("overrides", "expected"), [({}, "probe"), ({"method": "muap"}, "muap")])
def test_fallback_setting_persists_through_resume_and_config(settings, tmp_path, overrides, expected):
    directory = muap_fast.train(**settings, **overrides, max_steps=1, baselines=False).folder
    resumed = muap_fast.train(output=directory, resume=True)
    repeated = muap_fast.train(config=directory / "settings.json", output=tmp_path / "repeated")
    named = muap_fast.train(config=directory / "settings.json", output=tmp_path / "named", fusion="cross")
    assert [get_method(run.folder) for run in (resumed, repeated, named)] == [expected, expected, "muap"]


def test_naming_the_method_on_resume_selects_its_best_weights(settings, tmp_path):
    expected = muap_fast.train(**settings | {"output": tmp_path / "named"}, method="muap", baselines=False)
    directory = muap_fast.train(**settings, baselines=False).folder
    assert muap_fast.train(output=directory, resume=True, method="muap").metrics["test"] == expected.metrics["test"]


def test_sweep_run_keeps_the_default_method(settings):
    RunJob(settings["output"], settings, [])(ResourceCache())
    assert get_method(settings["output"]) == "muap"


def test_checkpoint_with_probe_as_best_weights_resumes(settings):
    expected = muap_fast.train(**settings, baselines=False)
    path = expected.folder / "checkpoint.safetensors"
    checkpoint = load_checkpoint(path)
    best = {"step": 0, "scores": expected.metrics["probe"]["val"], "is_probe": True}
    replace(checkpoint, best=best, best_weights=load_adapter(str(expected.folder)).tensors).save(path)
    assert muap_fast.train(output=expected.folder, resume=True).metrics["test"] == expected.metrics["test"]
    named = muap_fast.train(output=expected.folder, resume=True, method="muap")
    assert (get_method(named.folder), named.metrics["best_step"]) == ("muap", 2)
