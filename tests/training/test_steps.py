"""Optimizer steps under DeepSpeed, compared with a reference model under torch's AdamW."""

import pytest
import torch

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.engine.executor import Executor
from tests.support import tiny
from tests.support.parity import METHOD_SETTINGS
from tests.support.run_comparison import load_weights, read_losses
from tests.support.training_reference import make_reference_settings, train_reference_model


@pytest.fixture
def settings(tiny_settings, tmp_path):
    return make_reference_settings(tiny_settings, tmp_path)


@pytest.mark.parametrize(
    ("method", "dropout"), [*((method, 0.0) for method in METHOD_SETTINGS), ("head", 0.1), ("probe", 0.1)]
)
def test_ten_steps_match_reference_model(settings, device, method, dropout):
    settings |= METHOD_SETTINGS[method] | {"backbone_dropout": dropout, "lr": 1e-3}
    initial_adapter = load_adapter(str(muap_fast.train(**settings, max_steps=0).folder))
    run = muap_fast.train(**settings, max_steps=10, resume=True)
    expected, losses = train_reference_model(settings, initial_adapter, steps=10)
    assert read_losses(run.folder) == pytest.approx(losses, rel=1e-4)
    for name, tensor in load_weights(run).items():
        update = expected[name] - initial_adapter.tensors[name]
        assert (tensor - expected[name]).norm() <= 1e-3 * update.norm(), name
        assert (tensor - expected[name]).abs().max() <= 1e-4, name


def test_frozen_prompt_and_its_adam_state_stay_unchanged(settings, device):
    def train_to_state(max_steps):
        muap_fast.train(**settings, phase_steps=2, max_steps=max_steps, resume=True)
        checkpoint = load_checkpoint(settings["output"] / "checkpoint.safetensors")
        return checkpoint.weights | checkpoint.optimizer

    def find_unchanged_names(before, after):
        return {name for name in before if torch.equal(before[name], after[name])} - {"loss_scale", "good_steps"}

    def get_prompt_names(modality):
        return {f"prompts.{modality}", *(f"method.{modality}/{key}" for key in ("exp_avg", "exp_avg_sq", "step"))}

    # The second cycle, where both prompts have momentum.
    aligned, after_text, after_image, realigned = map(train_to_state, (10, 12, 14, 15))
    assert find_unchanged_names(aligned, after_text) == get_prompt_names("image")
    assert find_unchanged_names(after_text, after_image) == get_prompt_names("text")
    assert find_unchanged_names(after_image, realigned) == set()


def train_and_read_results(settings, name, **overrides):
    run = muap_fast.train(**settings | {"output": settings["output"] / name, "lr": 1e-3} | overrides)
    return read_losses(run.folder), load_weights(run)


@pytest.mark.parametrize(
    "overrides", [{"row_budget": 1}, {"row_budget": 70}, {"kernels": "triton"}, {"cache": False}], ids=str
)
def test_result_is_independent_of_token_budget_kernels_and_cache(settings, device, overrides):
    settings |= {"backbone_dropout": 0.2, "max_steps": 4, "kernels": "torch"}
    losses, weights = train_and_read_results(settings, "reference")
    other_losses, other_weights = train_and_read_results(settings, "other", **overrides)
    assert other_losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(other_weights, weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_float32_weights_and_tracks_float32_losses(settings, device, precision):
    losses, _ = train_and_read_results(settings, "reference", max_steps=6)
    half_losses, weights = train_and_read_results(settings, "half", max_steps=6, precision=precision)
    assert half_losses != losses
    assert half_losses == pytest.approx(losses, rel=0.03)
    assert all(tensor.dtype == torch.float32 for tensor in weights.values())
    assert not torch.equal(weights["prompts.text"], weights["prompts.text"].bfloat16().float())


def test_probe_encodes_samples_only_once(tiny_settings, monkeypatch):
    batch_sizes = []
    compute_features = Executor.compute_features
    monkeypatch.setattr(
        Executor, "compute_features", lambda *args: batch_sizes.append(len(args[1])) or compute_features(*args)
    )
    muap_fast.train(**tiny_settings, method="probe")
    assert sum(batch_sizes) == sum(tiny.SPLIT_SIZES.values())
