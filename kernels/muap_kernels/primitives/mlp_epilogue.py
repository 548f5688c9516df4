"""The elementwise steps that the MLP's GEMMs apply to a float32 tile. The Triton and Gluon kernels share them.

The forward pass saves `gelu_grad` for the backward pass: the GELU's derivative, or 0 for a dropped element. In float32
it is saved multiplied by the dropout's scale. In a 16-bit dtype it is saved as the byte 26 + 200 * derivative, which
covers the range of every GELU form, [-0.13, 1.13], and represents 0 and 1 exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.primitives.fp8 import FP8_MAX, MIN_SCALE
from muap_kernels.primitives.gelu import compute_activation_and_grad

BYTE_SCALE = tl.constexpr(200.0)
BYTE_ZERO_POINT = tl.constexpr(26.0)
# Adding 2²³ to a small float32 rounds it and leaves the integer in the lowest bits, faster than a conversion does.
ROUNDING_OFFSET = tl.constexpr(2.0**23)
ROUNDING_OFFSET_BITS = tl.constexpr(0x4B000000)


def get_gelu_grad_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which `gelu_grad` is saved when the model computes in `dtype`."""
    return torch.uint8 if dtype.itemsize == 2 else dtype


def encode_grad(scaled_grad: Tensor, dropout_scale: float, dtype: torch.dtype) -> Tensor:
    """Returns the saved form of `scaled_grad`, the float32 derivative times `dropout_scale`, for a model in `dtype`."""
    if get_gelu_grad_dtype(dtype) != torch.uint8:
        return scaled_grad
    return (scaled_grad * (BYTE_SCALE.value / dropout_scale)).add_(BYTE_ZERO_POINT.value).round_().to(torch.uint8)


def decode_grad(gelu_grad: Tensor, dropout_scale: float) -> Tensor:
    """Inverts `encode_grad`."""
    if gelu_grad.dtype != torch.uint8:
        return gelu_grad
    return gelu_grad.float().sub_(BYTE_ZERO_POINT.value).mul_(dropout_scale / BYTE_SCALE.value)


@triton.jit
def apply_activation(
    preactivation: tl.tensor,
    keep_mask: tl.tensor,
    dropout_scale: float,
    ACTIVATION: tl.constexpr,
    FAST_TANH: tl.constexpr,
    GRAD_AS_BYTES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns dropout(GELU(`preactivation`)) and the encoded `gelu_grad`. `keep_mask` is None without dropout."""
    if keep_mask is not None:
        # At -100, the GELU and its derivative are both exactly 0. Masking first frees the mask's registers.
        preactivation = tl.where(keep_mask, preactivation, -100.0)
    value, grad = compute_activation_and_grad(preactivation, ACTIVATION, FAST_TANH)
    if keep_mask is not None:
        value *= dropout_scale
    if GRAD_AS_BYTES:
        grad = (grad * BYTE_SCALE + (ROUNDING_OFFSET + BYTE_ZERO_POINT)).to(tl.int32, bitcast=True).to(tl.uint8)
    elif keep_mask is not None:
        grad *= dropout_scale
    return value, grad


@triton.jit
def multiply_by_gelu_grad(values: tl.tensor, gelu_grad: tl.tensor, dropout_scale: float) -> tl.tensor:
    """Returns `values * decode_grad(gelu_grad, dropout_scale)`."""
    if gelu_grad.dtype == tl.uint8:
        offset_bytes = (gelu_grad.to(tl.int32) | ROUNDING_OFFSET_BITS).to(tl.float32, bitcast=True)
        gelu_grad = (offset_bytes - (ROUNDING_OFFSET + BYTE_ZERO_POINT)) * (dropout_scale / BYTE_SCALE)
    return values * gelu_grad


@triton.jit
def compute_fp8_scale(x_row_norms: tl.tensor, max_weight_norm_ptr: tl.tensor, max_gelu_grad: float) -> tl.tensor:
    """Returns the FP8 scale of each row of the backward GEMM's result.

    A tile never covers a full row of the result, so the scale comes from the Cauchy-Schwarz bound: the norm of the
    row of `x`, times the largest norm of a weight row, times `max_gelu_grad`.
    """
    return tl.maximum(x_row_norms * tl.load(max_weight_norm_ptr) * max_gelu_grad / FP8_MAX, MIN_SCALE)
