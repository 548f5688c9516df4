"""Checks that an implementation's result equals the reference's, up to rounding."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from muap_kernels.primitives.fp8 import FP8, Operand, QuantizedMatrix

# Relative errors: a few times the rounding error on trained weights, and far below the error of a wrong index or mask.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2, FP8: 1e-1}
# Lower bound on the denominator of a relative error, as a fraction of the largest norm among a result's tensors.
MIN_NORM_FRACTION = 1e-3
MIN_NORM = 1e-30


class KernelMismatchError(RuntimeError):
    """An implementation's result differs from the reference's by more than the tolerance."""


def iter_tensors(result: Any) -> Iterator[Operand]:
    """Yields every tensor and quantized matrix in `result`, which may consist of nested tuples."""
    if isinstance(result, Tensor | QuantizedMatrix):
        yield result
    elif isinstance(result, tuple):
        for element in result:
            yield from iter_tensors(element)


def compute_relative_error(actual: Operand, expected: Operand, min_norm: float = MIN_NORM) -> float:
    """Returns `|actual - expected| / max(|expected|, min_norm)` in the Euclidean norm.

    Matrix rows in which `expected` itself overflowed, as it may in fp16, are excluded. A different shape or dtype is
    an infinite error.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    expected_values = expected.float()
    error_norm = _compute_finite_norm(actual.float() - expected_values, expected_values)
    return error_norm / max(_compute_finite_norm(expected_values, expected_values), min_norm)


def _compute_finite_norm(values: Tensor, expected: Tensor) -> float:
    """Returns the norm of `values`.

    If that is not finite, it covers only the matrix rows in which `expected` is finite. If there are no such rows, it
    covers the elements at which `expected` is finite.
    """
    norm = values.norm().item()
    if math.isfinite(norm):
        return norm
    is_finite = expected.isfinite()
    is_row_finite = is_finite.all(-1)
    mask = is_row_finite if is_finite.ndim > 1 and is_row_finite.any() else is_finite
    return values[mask].double().norm().item()


def _get_tolerance(tensor: Operand) -> float:
    return TOLERANCES[FP8 if isinstance(tensor, QuantizedMatrix) else tensor.dtype]


def require_agreement(name: str, actual: Any, expected: Any) -> None:
    """Raises `KernelMismatchError`, naming `name`, unless each tensor in `actual` matches that in `expected`."""
    float_tensors = [tensor for tensor in iter_tensors(expected) if tensor.dtype.is_floating_point]
    tolerance = max(map(_get_tolerance, float_tensors))

    # A tensor that is exactly zero, such as a normalized constant prompt, is measured against the other tensors.
    max_norm = 0.0
    for tensor in float_tensors:
        values = tensor.float()
        max_norm = max(max_norm, _compute_finite_norm(values, values))
    min_norm = MIN_NORM + MIN_NORM_FRACTION * max_norm

    for actual_tensor, expected_tensor in zip(iter_tensors(actual), iter_tensors(expected), strict=True):
        error = compute_relative_error(actual_tensor, expected_tensor, min_norm)
        if math.isnan(error) or error > tolerance:
            raise KernelMismatchError(f"{name} differs from its reference by {error:.2g} (tolerance: {tolerance:g})")
