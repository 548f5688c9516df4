"""The GELU in its erf, tanh and sigmoid (QuickGELU) forms, with their derivatives, in PyTorch and in Triton."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch import hardware
from muap_kernels.primitives.weights import Activation

MAX_GELU_GRAD = 1.13  # bounds the derivative: it reaches 1.129 for the erf and tanh forms, and 1.100 for QuickGELU
QUICK_GELU_FACTOR = tl.constexpr(1.702)  # QuickGELU is x * sigmoid(1.702 * x).
INTERPRETED = tl.constexpr(hardware.INTERPRETED)


def get_gelu_approximation(activation: Activation | None) -> str:
    """Returns the `approximate` argument of `F.gelu` for an `activation` other than QuickGELU."""
    return "tanh" if activation == "gelu_tanh" else "none"


def apply_gelu(values: Tensor, activation: Activation | None = None) -> Tensor:
    """Applies `activation`, by default the erf form, to `values`, which has at least two dimensions."""
    if activation == "quick_gelu":
        return values * (values * QUICK_GELU_FACTOR.value).sigmoid()
    # The transposition prevents torch from calling oneDNN, whose GELU measured half as fast as torch's own.
    return F.gelu(values.mT, approximate=get_gelu_approximation(activation)).mT


def compute_gelu_grad(values: Tensor, factors: Tensor | None = None, activation: Activation | None = None) -> Tensor:
    """Returns the derivative of `activation` at `values`, multiplied elementwise by `factors`."""
    if factors is None:
        factors = values.new_ones(()).expand_as(values)
    if activation == "quick_gelu":
        return torch.ops.aten.silu_backward(factors, values * QUICK_GELU_FACTOR.value)
    return torch.ops.aten.gelu_backward(factors.mT, values.mT, approximate=get_gelu_approximation(activation)).mT


@triton.jit
def compute_erf_gelu_and_grad(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the erf GELU of `x` and its derivative.

    The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, whose error of 7.5e-8 is within
    float32's rounding. It is a multiple of the density, which the derivative needs too, so one exponential serves both.
    """
    pdf = tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361592)
    denominator = 1.0 + 0.2316419 * tl.abs(x)
    t = tl.rsqrt(denominator * denominator)  # This is one instruction, whereas a division takes several.
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail_probability = pdf * series
    cdf = tl.where(x < 0, tail_probability, 1.0 - tail_probability)
    return x * cdf, cdf + x * pdf


@triton.jit
def _compute_tanh(x: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    if INTERPRETED or not FAST_TANH:  # The interpreter does not support inline assembly.
        result = 1.0 - 2.0 / (tl.exp2(tl.minimum(x, 40.0) * 2.8853900817779268) + 1.0)
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def _evaluate_polynomial(
    x_squared: tl.tensor, ACTIVATION: tl.constexpr, X2_FACTOR: tl.constexpr, X4_FACTOR: tl.constexpr
) -> tl.tensor:
    """Returns p(x²), with the terms in x² and x⁴ multiplied by X2_FACTOR and X4_FACTOR.

    With the factors 3 and 5, the result is the derivative of x p(x²).
    """
    if ACTIVATION == "quick_gelu":
        result = QUICK_GELU_FACTOR / 2
    elif ACTIVATION == "gelu_tanh":
        result = 0.7978845608 + x_squared * (X2_FACTOR * 0.7978845608 * 0.044715)
    else:  # These coefficients fit the erf form within 3e-5. The tanh form differs from it by 5e-4.
        result = 0.797507884 + x_squared * (X2_FACTOR * 0.0370056460 + x_squared * (X4_FACTOR * -3.51516789e-4))
    return result


@triton.jit
def compute_activation_and_grad(
    x: tl.tensor, ACTIVATION: tl.constexpr, FAST_TANH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns ACTIVATION of `x` and its derivative.

    Each form can be written as x (1 + tanh(x p(x²))) / 2 for a polynomial p. FAST_TANH computes the tanh in one
    approximate instruction, which is precise enough for 16-bit results.
    """
    if ACTIVATION == "gelu" and not FAST_TANH:
        value, grad = compute_erf_gelu_and_grad(x)
    else:
        x_squared = tl.minimum(x * x, 50.0)
        tanh = _compute_tanh(x * _evaluate_polynomial(x_squared, ACTIVATION, 1, 1), FAST_TANH)
        cdf = 0.5 + 0.5 * tanh
        value = x * cdf
        grad = cdf + (value - value * tanh) * _evaluate_polynomial(x_squared, ACTIVATION, 3, 5)
    return value, grad
