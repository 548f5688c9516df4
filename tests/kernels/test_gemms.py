"""The `LINEAR`, `MLP` and `MLP_BACKWARD` operations, and their activation functions."""

from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch
import triton
import triton.language as tl

from muap_kernels.backends import torch_private
from muap_kernels.dispatch import hardware
from muap_kernels.ops import linear, mlp
from muap_kernels.ops.linear import LINEAR
from muap_kernels.ops.mlp import MLP, MLP_BACKWARD
from muap_kernels.primitives import gemm
from muap_kernels.primitives.fp8 import FP8_MAX, quantize_rows
from muap_kernels.primitives.gelu import MAX_GELU_GRAD, compute_activation_and_grad
from muap_kernels.primitives.mlp_epilogue import decode_grad, encode_grad
from muap_kernels.primitives.weights import Activation, FrozenLinear
from tests.support.operands import (
    HALF_DTYPE,
    TOLERANCES,
    OperandFactory,
    make_gelu_grad,
    parametrize_dtypes,
    requires_fp8,
)

FORMULAS = {
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
BYTE_TOLERANCE = 0.00251  # half a step of the byte encoding of `gelu_grad`

parametrize_activations = pytest.mark.parametrize("activation", get_args(Activation))
parametrize_shapes = pytest.mark.parametrize(("M", "K", "N"), [(1, 48, 80), (131, 37, 51), (517, 144, 272)])
parametrize_mlp_variants = pytest.mark.parametrize(("dropout_rate", "save_grad"), [(0, False), (0, True), (0.3, True)])


@parametrize_dtypes
@parametrize_shapes
@pytest.mark.parametrize(("has_bias", "has_residual"), [(False, False), (True, False), (True, True)])
def test_linear_matches_reference(factory, M, K, N, has_bias, has_residual):
    x = factory.make_normal(M, K)
    projection = factory.make_linear(N, K, has_bias)
    residual = factory.make_normal(M, N) if has_residual else None
    factory.check_implementations(LINEAR, x, projection, residual)


@parametrize_dtypes
@parametrize_shapes
@parametrize_mlp_variants
def test_mlp_matches_reference(factory, M, K, N, dropout_rate, save_grad):
    x = factory.make_normal(M, K, scale=2)
    factory.check_implementations(MLP, x, factory.make_linear(N, K), factory.make_dropout(M, dropout_rate), save_grad)


@parametrize_dtypes
@pytest.mark.parametrize("activation", ["gelu_tanh", "quick_gelu"])
@parametrize_mlp_variants
def test_mlp_with_approximate_gelu_matches_reference(factory, activation, dropout_rate, save_grad):
    up = factory.make_linear(51, 37, activation=activation)
    x = factory.make_normal(131, 37, scale=2)
    factory.check_implementations(MLP, x, up, factory.make_dropout(131, dropout_rate), save_grad)


@parametrize_shapes
def test_cpu_libraries_match_reference_in_bf16(M, K, N):
    factory = OperandFactory("cpu", torch.bfloat16)
    x = factory.make_normal(M, K)
    up = factory.make_linear(N, K, activation="gelu_tanh")
    for operation, *arguments in [
        (LINEAR, x, up, factory.make_normal(M, N)),
        (MLP, x, up, None, False),
        (MLP, x, up, None, True),
    ]:
        factory.check_implementations(operation, *arguments, implementations=operation.get_libraries(*arguments))


def test_check_is_skipped_if_reference_is_only_implementation(monkeypatch):
    monkeypatch.setattr(torch_private, "is_onednn_supported", lambda dtype: False)
    factory = OperandFactory("cpu", torch.float32)
    x = factory.make_normal(3, 8)
    projection = factory.make_linear(8, 8)
    for operation, *arguments in [(LINEAR, x, projection), (MLP, x, projection, None, True)]:
        with pytest.raises(pytest.skip.Exception):
            factory.check_implementations(operation, *arguments, implementations=operation.get_libraries(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear_reference_matches_float64(factory):
    x = factory.make_normal(131, 37)
    projection = factory.make_linear(51, 37)
    residual = factory.make_normal(131, 51)
    expected = x.double() @ projection.weight.double().T + projection.bias.double() + residual.double()
    actual = LINEAR.reference(x, projection, residual).double()
    assert (actual - expected).norm() / expected.norm() <= TOLERANCES[factory.dtype]


@parametrize_activations
def test_cpu_libraries_apply_requested_activation(activation):
    x = torch.linspace(-6, 6, 640).view(20, 32)
    identity = FrozenLinear(torch.eye(32), activation=activation)
    for library in MLP.get_libraries(x, identity, None, False).values():
        actual, _ = library(x, identity, None, False)
        torch.testing.assert_close(actual, FORMULAS[activation](x.double()).float())


@parametrize_activations
def test_mlp_references_match_autograd(factory, activation):
    up = factory.make_linear(48, 32, activation=activation)
    down = factory.make_linear(32, 48)
    dropout = factory.make_dropout(20, 0.3)
    x = factory.make_normal(20, 32, scale=2)
    grad_output = factory.make_normal(20, 32)
    preactivation = LINEAR.reference(x, up).double().requires_grad_()
    expected = FORMULAS[activation](preactivation) * dropout.compute_factors(48)
    (expected @ down.weight.double().T).backward(grad_output.double())

    actual, gelu_grad = MLP.reference(x, up, dropout, True)
    torch.testing.assert_close(actual, expected.float())
    actual_gradient = MLP_BACKWARD.reference(grad_output, down.transposed, gelu_grad, dropout)
    torch.testing.assert_close(actual_gradient, preactivation.grad.float())


def test_activations_are_separate_variants(factory):
    variants = {}
    for activation in (None, *get_args(Activation)):
        variants[activation] = MLP.get_variant(None, factory.make_linear(8, 8, activation=activation), None, True)
    assert variants[None] == variants["gelu"]
    assert len(set(variants.values())) == 3


@parametrize_dtypes
@parametrize_shapes
@pytest.mark.parametrize("dropout_rate", [0, 0.3])
def test_mlp_backward_matches_reference(factory, M, K, N, dropout_rate):
    down_transposed = factory.make_linear(K, N).transposed
    grad_output = factory.make_normal(M, K)
    gelu_grad = make_gelu_grad(factory, M, N)
    dropout = factory.make_dropout(M, dropout_rate)
    factory.check_implementations(MLP_BACKWARD, grad_output, down_transposed, gelu_grad, dropout)


def test_byte_encoding_covers_derivative_range_with_exact_zero_and_one():
    derivatives = torch.cat([torch.linspace(-0.129, 1.129, 1000), torch.tensor([0.0, 1.0])])
    encoded = encode_grad(derivatives * 2, 2.0, torch.bfloat16)
    assert encoded.dtype == torch.uint8
    assert (decode_grad(encoded, 1.0) - derivatives).abs().max() < BYTE_TOLERANCE
    assert decode_grad(encoded, 2.0)[-2:].tolist() == [0, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize(("M", "K", "N"), [(1, 768, 3072), (129, 768, 3072), (7001, 768, 3072), (3000, 384, 1536)])
def test_gluon_kernel_matches_reference(factory, M, K, N):
    if hardware.get_hardware().capability != hardware.HOPPER_CAPABILITY:
        pytest.skip("needs a Hopper GPU")
    x = factory.make_normal(M, K)
    up = factory.make_linear(N, K)
    dropout = factory.make_dropout(M, 0.1)
    down_transposed = factory.make_linear(K, N).transposed
    gelu_grad = make_gelu_grad(factory, M, N)
    for operation, *arguments in [
        (MLP, x, up, None, False),
        (MLP, x, up, None, True),
        (MLP, x, up, dropout, False),
        (MLP, x, up, dropout, True),
        (MLP, x, replace(up, activation="gelu_tanh"), None, True),
        (MLP, x, replace(up, activation="quick_gelu"), dropout, True),
        (MLP_BACKWARD, x, down_transposed, gelu_grad, dropout),
        (MLP_BACKWARD, quantize_rows(x, x.dtype), down_transposed, gelu_grad, dropout),
    ]:
        implementations = {"gluon": operation.get_kernels(*arguments)[mlp.GLUON]}
        factory.check_implementations(operation, *arguments, implementations=implementations)


def make_fp8_gradient(factory, token_count, hidden_size):
    """The tokens' gradients have very different magnitudes, and one is zero."""
    magnitudes = torch.logspace(-2, 2, token_count, device=factory.device)
    magnitudes[1] = 0
    gradient = factory.make_normal(token_count, hidden_size, dtype=torch.float32) * magnitudes[:, None]
    return quantize_rows(gradient, factory.dtype)


@requires_fp8
@pytest.mark.parametrize("dtype", [HALF_DTYPE], ids=str)
def test_fp8_gemms_match_reference(factory):
    grad_output = make_fp8_gradient(factory, 150, 160)
    transposed = factory.make_linear(160, 96).transposed
    factory.check_implementations(LINEAR, grad_output, transposed)
    gelu_grad = make_gelu_grad(factory, 150, 96)
    factory.check_implementations(MLP_BACKWARD, grad_output, transposed, gelu_grad, factory.make_dropout(150, 0.1))


def test_fp8_bound_is_tight_for_gradient_parallel_to_weight_row(factory):
    down_transposed = factory.make_linear(32, 48).transposed
    dropout = factory.make_dropout(48, 0.2)
    grad_output = quantize_rows(down_transposed.weight, factory.dtype)
    max_gelu_grad = torch.full((48, 48), 1.129 / 0.8, device=factory.device)
    unquantized = LINEAR.reference(grad_output, down_transposed) * max_gelu_grad
    quantized = MLP_BACKWARD.reference(grad_output, down_transposed, max_gelu_grad, dropout)
    range_fraction = (unquantized.abs().amax(1) / (quantized.scale * FP8_MAX.value)).max()
    assert 0.95 < range_fraction < 1.05  # FP8's rounding error is up to 6%.


@pytest.mark.skipif(not hardware.INTERPRETED, reason="on a GPU, the other tests run these configs")
@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize(
    "config",
    [gemm.PERSISTENT, gemm.PAIRED, gemm.SMALL, *gemm.AMPERE, gemm.NO_TENSOR_CORES],
    ids=lambda config: config.name,
)
def test_gpu_configs_match_reference_in_interpreter(factory, config, monkeypatch):
    monkeypatch.setattr(hardware, "get_hardware", lambda: hardware.Hardware(90, multiprocessor_count=3))
    M, K, N = 133, 80, 272
    x = factory.make_normal(M, K)
    projection = factory.make_linear(N, K)
    residual = factory.make_normal(M, N).clamp(-1, 1)
    gelu_grad = make_gelu_grad(factory, M, N)
    for operation, launcher, arguments in [
        (LINEAR, linear.launch_forward, (x, projection, residual)),
        (MLP, mlp.launch_forward, (x, projection, factory.make_dropout(M, 0.1), True)),
        (MLP_BACKWARD, mlp.launch_backward, (x, factory.make_linear(N, K, bias=False), gelu_grad, None)),
        (MLP_BACKWARD, mlp.launch_backward, (make_fp8_gradient(factory, M, K), projection, gelu_grad, None)),
    ]:
        implementations = {config.name: partial(launcher, config=config)}
        factory.check_implementations(operation, *arguments, implementations=implementations)


@triton.jit
def gelu_kernel(x_ptr, values_ptr, grads_ptr, SIZE: tl.constexpr, ACTIVATION: tl.constexpr, FAST_TANH: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    values, grads = compute_activation_and_grad(tl.load(x_ptr + offsets), ACTIVATION, FAST_TANH)
    tl.store(values_ptr + offsets, values)
    tl.store(grads_ptr + offsets, grads)


# The tolerances distinguish the erf and tanh forms, which differ by 5e-4.
@pytest.mark.parametrize(
    ("activation", "fast_tanh", "value_tolerance", "grad_tolerance"),
    [
        ("gelu", False, 1e-6, 1e-6),
        ("gelu_tanh", False, 1e-6, 3e-6),
        ("quick_gelu", False, 1e-6, 3e-6),
        ("gelu", True, 4e-5, 1.5e-4),
        ("gelu_tanh", True, 4e-5, 1.5e-4),
        ("quick_gelu", True, 4e-5, 1.5e-4),
    ],
)
def test_triton_activation_matches_formula(device, activation, fast_tanh, value_tolerance, grad_tolerance):
    if fast_tanh and 0 < hardware.get_hardware().capability < hardware.AMPERE_CAPABILITY:
        pytest.skip("this GPU always uses the exact tanh")
    x = torch.cat([torch.linspace(-12, 12, 4092), torch.tensor([0, -100, 6e4, -6e4])]).to(device)
    values = torch.empty_like(x)
    grads = torch.empty_like(x)
    gelu_kernel[(1,)](x, values, grads, 4096, activation, fast_tanh)

    x_float64 = x.double().requires_grad_()
    expected = FORMULAS[activation](x_float64)
    expected.sum().backward()
    torch.testing.assert_close(values.double(), expected, atol=value_tolerance, rtol=1e-6)
    torch.testing.assert_close(grads.double(), x_float64.grad, atol=grad_tolerance, rtol=0)
    assert values[-3] == grads[-3] == 0  # Dropout relies on this result at -100.
    # The bound in the FP8 scale holds and is tight, and every derivative is within the byte encoding's range.
    margin = 0.04 if activation == "quick_gelu" else 0.01
    assert MAX_GELU_GRAD - margin < grads.abs().max() < MAX_GELU_GRAD
    assert (decode_grad(encode_grad(grads, 1.0, torch.bfloat16), 1.0) - grads).abs().max() < BYTE_TOLERANCE
