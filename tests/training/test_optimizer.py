"""--optimizer apex, tested with a mock that reproduces the behavior of apex's FusedAdam."""

import sys
import types
from itertools import cycle, islice

import pytest
import torch
from safetensors.torch import load_file

import muap_fast
from muap_fast.errors import DeviceError
from muap_fast.training.step import optimizer
from tests.support.parity import build_model


class FusedAdam(torch.optim.Optimizer):
    """Increments the step of a group without gradients, and pairs the groups by position with an internal list."""

    def __init__(self, groups, **defaults):
        super().__init__(groups, defaults)
        self._masters = [list(group["params"]) for group in self.param_groups]

    @torch.no_grad()
    def step(self):
        for group, masters in zip(self.param_groups, self._masters, strict=False):
            group["step"] = group.get("step", 0) + 1
            (beta1, beta2) = group["betas"]
            step = group["step"]
            for weight, _ in zip(group["params"], masters, strict=False):
                if weight.grad is not None:
                    state = self.state[weight]
                    exp_avg = state.setdefault("exp_avg", torch.zeros_like(weight)).lerp_(weight.grad, 1 - beta1)
                    exp_avg_sq = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(
                        weight.grad**2, 1 - beta2
                    )
                    update = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + group["eps"])
                    weight -= group["lr"] * (update + group["weight_decay"] * weight)


@pytest.fixture
def mock_apex(monkeypatch):
    """Installs the mock modules, and returns the mock of `multi_tensor_applier`."""
    mock_apex = types.SimpleNamespace(available=True)
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=FusedAdam))
    monkeypatch.setitem(sys.modules, "apex.multi_tensor_apply", types.SimpleNamespace(multi_tensor_applier=mock_apex))
    return mock_apex


@pytest.mark.parametrize("order", [1, -1], ids=["prompts last", "prompts first"])
def test_apex_matches_torch_with_frozen_prompts_overflow_and_reload(tiny_backbone, mock_apex, monkeypatch, order):
    build_groups = optimizer._build_parameter_groups
    monkeypatch.setattr(optimizer, "_build_parameter_groups", lambda *args: build_groups(*args)[::order])

    def run_steps(implementation):
        trainables = build_model(tiny_backbone).trainables.cpu()
        generator = torch.Generator().manual_seed(0)
        adam = optimizer.Optimizer(trainables, implementation, scales_loss=True)
        for step, frozen_prompt in enumerate(islice(cycle(["image", "text", None]), 9)):
            for parameter in trainables.parameters():
                parameter.grad = torch.randn(parameter.shape, generator=generator) * (torch.inf if step == 2 else 1)
            adam.prepare_step(1e-2, frozen_prompt)
            adam.torch_optimizer.step()
            if step == 4:
                state = adam.export_state()
                adam = optimizer.Optimizer(trainables, implementation, scales_loss=True)
                adam.load_state(state)
        return trainables.copy_tensors() | adam.export_state()

    actual = run_steps("apex")
    assert [int(actual[f"{name}/step"]) for name in ("method.text", "method.image", "method.weight")] == [5, 5, 8]
    torch.testing.assert_close(actual, run_steps("torch"), atol=1e-6, rtol=0)  # a ten-thousandth of a step


def test_apex_run_matches_torch_run(tiny_settings, mock_apex, tmp_path):
    def train_to_checkpoint(implementation, *step_limits):
        for max_steps in step_limits:
            settings = {
                "output": tmp_path / implementation,
                "optimizer": implementation,
                "max_steps": max_steps,
                "lr": 1e-3,
            }
            muap_fast.train(**tiny_settings | settings, resume=True)
        return load_file(tmp_path / implementation / "checkpoint.safetensors")

    actual = train_to_checkpoint("apex", 6, 9)
    expected = train_to_checkpoint("torch", 9)
    assert actual.keys() == expected.keys() >= {"weights/prompts.text", "weights/prompts.image"}
    for name in (name for name in actual if name.startswith("weights/")):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-5, rtol=0)  # a hundredth of a step


def test_apex_without_extensions_fails_before_writing_output(tiny_settings, mock_apex):
    mock_apex.available = False
    with pytest.raises(DeviceError, match="built without its CUDA extensions"):
        muap_fast.train(**tiny_settings, optimizer="apex")
    assert not tiny_settings["output"].exists()


def test_missing_apex_raises_device_error(tiny_settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    with pytest.raises(DeviceError, match="needs NVIDIA's apex"):
        muap_fast.train(**tiny_settings, optimizer="apex")
