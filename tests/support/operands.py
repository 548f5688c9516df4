"""Random arguments for operations, and the check of an operation's implementations against its reference."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch

from muap_fast.batching.indices import RangeTable
from muap_fast.batching.sequence_packing import make_insertion_indices
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.agreement import compute_relative_error, iter_tensors
from muap_kernels.primitives.dropout import Dropout
from muap_kernels.primitives.fp8 import QuantizedMatrix
from muap_kernels.primitives.mlp_epilogue import encode_grad
from muap_kernels.primitives.varlen import CASE_COUNT, VarlenMetadata
from muap_kernels.primitives.weights import FrozenLinear

CAPABILITY = hardware.get_hardware().capability
DTYPES = [torch.float32, torch.float16]
if CAPABILITY >= hardware.AMPERE_CAPABILITY:  # Triton's interpreter computes bf16 incorrectly.
    DTYPES.append(torch.bfloat16)
HALF_DTYPE = torch.float16 if hardware.INTERPRETED else torch.bfloat16
# Relative errors in the Euclidean norm, of a few roundings to the dtype. FP8 has three mantissa bits, and the
# implementation and the reference round independently.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2, "fp8": 6e-2}

parametrize_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
requires_fp8 = pytest.mark.skipif(0 < CAPABILITY < hardware.HOPPER_CAPABILITY, reason="FP8 needs Hopper")


def expand_ranges(ranges, device="cpu"):
    """Returns the indices that `ranges` encodes, as a tensor on `device`."""
    table = RangeTable({"ranges": ranges})
    return table.upload_indices(torch.device(device), {})[table.sections["ranges"]]


def make_gelu_grad(factory, token_count, intermediate_size):
    """Returns a random `gelu_grad`, encoded for the dtype of `factory`."""
    derivatives = factory.make_normal(token_count, intermediate_size, dtype=torch.float32).clamp(-0.13, 1.13)
    return encode_grad(derivatives, 1.0, factory.dtype)


def is_reference(implementation, operation):
    """Whether `implementation` is the reference of `operation`, unbound or bound to its default arguments."""
    if not isinstance(implementation, partial):
        return implementation is operation.reference
    if implementation.func is not operation.reference:
        return False
    parameters = inspect.signature(operation.reference).parameters
    return all(value is parameters[name].default for name, value in implementation.keywords.items())


class OperandFactory:
    """Creates reproducible random arguments on `device` and in `dtype`."""

    def __init__(self, device, dtype, seed=0):
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def make_normal(self, *shape, scale=1.0, dtype=None):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, dtype or self.dtype)

    def make_indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def make_linear(self, out_features, in_features, bias=True, activation=None):
        weight = self.make_normal(out_features, in_features, scale=in_features**-0.5)
        return FrozenLinear(weight, self.make_normal(out_features) if bias else None, activation)

    def make_dropout(self, token_count, rate):
        """Returns None if `rate` is 0."""
        keys = torch.randint(-(2**31), 2**31, (token_count,), dtype=torch.int32, generator=self.generator)
        return Dropout(keys.to(self.device), site=7, rate=rate) if rate else None

    def make_varlen(self, lengths, prompt_length=0, causal=False):
        """Describes samples of `lengths` tokens, after `prompt_length` more are inserted into each."""
        cu_seqlens = np.cumsum([0, *np.add(lengths, prompt_length)])
        source_indices = None
        if prompt_length:
            source_indices = expand_ranges(make_insertion_indices(np.array(lengths), prompt_length), self.device)
        return VarlenMetadata(
            cu_seqlens=self.make_indices(cu_seqlens),
            host_cu_seqlens=cu_seqlens,
            max_seqlen=max(lengths) + prompt_length,
            table_index=self.make_indices([(2 + index) % CASE_COUNT for index in range(len(lengths))]),
            source_indices=source_indices,
            causal=causal,
        )

    def check_implementations(self, operation, *arguments, implementations=None):
        """Asserts that each implementation matches the reference, is deterministic and does not modify `arguments`.

        `implementations` defaults to all kernels and libraries of `operation`.
        """
        original_inputs = [tensor.float().clone() for tensor in iter_tensors(arguments)]
        expected_outputs = list(iter_tensors(operation.reference(*arguments)))
        if implementations is None:
            implementations = operation.get_kernels(*arguments) | operation.get_libraries(*arguments)
        names = [name for name in implementations if not is_reference(implementations[name], operation)]
        if not names:
            pytest.skip(f"{operation.name} has no implementation besides its reference on this processor")

        uses_fp8 = any(isinstance(tensor, QuantizedMatrix) for tensor in iter_tensors((arguments, *expected_outputs)))
        for name in names:
            first_outputs = list(iter_tensors(implementations[name](*arguments)))
            second_outputs = list(iter_tensors(implementations[name](*arguments)))
            outputs = zip(first_outputs, second_outputs, expected_outputs, strict=True)
            for index, (actual, repeated, expected) in enumerate(outputs):
                assert expected.float().isfinite().all()
                assert compute_relative_error(actual, expected) <= self._get_tolerance(expected, uses_fp8), (
                    name,
                    index,
                )
                assert torch.equal(actual.float(), repeated.float()), (name, index)
        for original, current in zip(original_inputs, iter_tensors(arguments), strict=True):
            assert torch.equal(original, current.float())

    def _get_tolerance(self, expected, uses_fp8):
        tolerance = TOLERANCES["fp8" if isinstance(expected, QuantizedMatrix) else self.dtype]
        if uses_fp8 and self.device.type == "cuda":  # Tensor cores accumulate FP8 products with reduced precision.
            return max(tolerance, TOLERANCES[torch.bfloat16])
        return tolerance
