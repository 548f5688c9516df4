"""FP8 (e4m3) matrices with one scale for each matrix row, for the GEMMs of the backward pass."""

from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(448.0)
MIN_SCALE = tl.constexpr(1e-30)  # prevents a division by zero for a row of zeros


@dataclass(frozen=True)
class QuantizedMatrix:
    """Represents the matrix `values * scale[:, None]`."""

    values: Tensor  # FP8 [M, N]
    scale: Tensor  # float32 [M]
    dtype: torch.dtype  # of the matrix before quantization
    # float32 [M]: each row's Euclidean norm, which bounds the elements of a product before they are computed
    row_norm: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __getitem__(self, row_indices: slice | Tensor) -> "QuantizedMatrix":
        row_norm = None if self.row_norm is None else self.row_norm[row_indices]
        return QuantizedMatrix(self.values[row_indices], self.scale[row_indices], self.dtype, row_norm)

    def float(self) -> Tensor:
        """Dequantizes the matrix. The name matches `Tensor.float`, so that a caller can convert any `Operand`."""
        return self.values.float() * self.scale[:, None]


Operand = Tensor | QuantizedMatrix


def compute_scale(max_magnitudes: Tensor) -> Tensor:
    """Returns the scales that map `max_magnitudes` to the largest FP8 value."""
    return (max_magnitudes / FP8_MAX.value).clamp(min=MIN_SCALE.value)


def quantize_rows(matrix: Tensor, dtype: torch.dtype, bound: Tensor | None = None) -> QuantizedMatrix:
    """Quantizes `matrix` [M, N], and records `dtype` as its original dtype.

    `bound` [M] is an upper bound on the magnitudes in each row. Without it, the scale comes from each row's largest
    magnitude, and the result has a `row_norm`.
    """
    matrix = matrix.float()
    if bound is not None:
        return quantize_with_scale(matrix, compute_scale(bound), dtype)
    quantized = quantize_with_scale(matrix, compute_scale(matrix.abs().amax(1)), dtype)
    return replace(quantized, row_norm=matrix.norm(dim=1))


def quantize_with_scale(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> QuantizedMatrix:
    """Quantizes `matrix` [M, N] by `scale` [M]. Values out of range saturate, as in the hardware's conversion."""
    values = (matrix / scale[:, None]).clamp(-FP8_MAX.value, FP8_MAX.value).to(FP8)
    return QuantizedMatrix(values, scale, dtype)


def make_empty_quantized(shape: torch.Size, like: Operand, *, with_row_norm: bool) -> QuantizedMatrix:
    """Returns an uninitialized matrix of `shape`, with the device and original dtype of `like`."""
    scale = torch.empty(shape[0], dtype=torch.float32, device=like.device)
    values = torch.empty(shape, dtype=FP8, device=like.device)
    row_norm = torch.empty_like(scale) if with_row_norm else None
    return QuantizedMatrix(values, scale, like.dtype, row_norm)
