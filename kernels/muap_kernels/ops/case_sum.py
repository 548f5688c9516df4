"""Sums the samples' prompt gradients for each case of the missing mask, in a deterministic order.

`gradients` is [samples, prompt_length, hidden_size], and `missing_mask` is int32 [samples]. The result is float32
[CASE_COUNT, prompt_length, hidden_size].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import Int, cdiv, launch_kernel
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.primitives.varlen import CASE_COUNT


def compute_reference(gradients: Tensor, missing_mask: Tensor) -> Tensor:
    is_in_case = torch.arange(CASE_COUNT, device=missing_mask.device)[:, None] == missing_mask  # [cases, samples]
    return torch.einsum("cs,sth->cth", is_in_case.float(), gradients.float())


@triton.jit(do_not_specialize=["sample_count"])
def case_sum_kernel(
    gradients_ptr: tl.tensor,
    missing_mask_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    sample_count: Int,
    element_count: Int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program sums BLOCK_N of the `element_count` elements of a gradient for one case."""
    case = tl.program_id(1)
    element_indices = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block_start in range(0, sample_count, BLOCK_M):
        sample_indices = block_start + tl.arange(0, BLOCK_M)
        is_in_case = tl.load(missing_mask_ptr + sample_indices, mask=sample_indices < sample_count, other=-1) == case
        mask = is_in_case[:, None] & (element_indices < element_count)[None, :]
        pointers = gradients_ptr + sample_indices[:, None] * element_count + element_indices[None, :]
        accumulator += tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    sum_pointers = sums_ptr + case * element_count + element_indices
    tl.store(sum_pointers, tl.sum(accumulator, 0), mask=element_indices < element_count)


def launch_forward(gradients: Tensor, missing_mask: Tensor) -> Tensor:
    sample_count, prompt_length, hidden_size = gradients.shape
    element_count = prompt_length * hidden_size
    sums = gradients.new_empty(CASE_COUNT, prompt_length, hidden_size, dtype=torch.float32)
    block_n = 1024 if hardware.INTERPRETED else 128
    grid = (cdiv(element_count, block_n), CASE_COUNT, 1)
    launch_kernel(
        case_sum_kernel, grid, gradients, missing_mask, sums, sample_count, element_count, BLOCK_M=32, BLOCK_N=block_n
    )
    return sums


CASE_SUM = make_untuned_operation("case sum", compute_reference, launch_forward)
