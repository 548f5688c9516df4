"""The CPU's blockwise tanh GELU against torch's, in float64."""

import pytest
import torch
import torch.nn.functional as F

from muap_kernels.backends import mlp_cpu
from muap_kernels.primitives.weights import FrozenLinear


@pytest.mark.parametrize("save_grad", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("token_count", [0, 1, 37])
def test_projection_matches_float64(monkeypatch, token_count, has_bias, save_grad):
    monkeypatch.setattr(mlp_cpu, "VALUES_PER_THREAD", 100)
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(token_count, 8, generator=generator), torch.randn(23, 8, generator=generator)
    bias = torch.randn(23, generator=generator) if has_bias else None
    preactivation = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    expected = F.gelu(preactivation.requires_grad_(), approximate="tanh")
    (expected_grad,) = torch.autograd.grad(expected.sum(), preactivation)
    actual = mlp_cpu.compute_tanh_gelu_projection(x, FrozenLinear(weight, bias, "gelu_tanh"), save_grad)
    torch.testing.assert_close(actual, (expected.detach().float(), expected_grad.float() if save_grad else None))


def test_large_preactivations_do_not_overflow():
    x = torch.tensor([[-1e30], [-100.0], [0.0], [100.0], [1e30]])
    up = FrozenLinear(torch.ones(1, 1), None, "gelu_tanh")
    assert torch.equal(mlp_cpu.compute_tanh_gelu_projection(x, up, save_grad=False)[0], x.clamp(min=0))


def test_derivative_saturates_at_large_preactivations():
    x = torch.tensor([[-1e18], [-100.0], [0.0], [100.0], [1e18]])
    up = FrozenLinear(torch.ones(1, 1), None, "gelu_tanh")
    assert mlp_cpu.compute_tanh_gelu_projection(x, up, save_grad=True)[1].flatten().tolist() == [0, 0, 0.5, 1, 1]
