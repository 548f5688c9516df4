"""The FP8 scale of attention's gradients, which must be known in advance because a program sees only one head.

The scale comes from a bound on the norm of any column of a sample's context gradient: the norm of the sample's gradient
at the output projection's result, times `max_weight_norm`, the largest row norm of the transposed projection. On
trained weights the largest gradient is a small fraction of that bound, which FP8's exponent range absorbs. A gradient
that exceeds the bound saturates.

`token_norms` has the norm of each token's gradient. It and the result are float32 [tokens], and the result is constant
within each sample.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch.launching import launch_kernel
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.primitives.fp8 import FP8_MAX, MIN_SCALE, compute_scale
from muap_kernels.primitives.varlen import VarlenMetadata, load_sample_range


def compute_reference(token_norms: Tensor, max_weight_norm: Tensor, varlen: VarlenMetadata) -> Tensor:
    norms_by_sample = [token_norms[token_slice] for token_slice in varlen.iter_sample_slices()]
    sample_norms = torch.cat([norms.norm().expand_as(norms) for norms in norms_by_sample])
    return compute_scale(sample_norms * max_weight_norm)


@triton.jit
def sample_scale_kernel(
    token_norms_ptr: tl.tensor,
    max_weight_norm_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, tl.program_id(0))
    squared_norms = tl.zeros((BLOCK,), tl.float32)
    for block_start in range(0, seqlen, BLOCK):
        positions = block_start + tl.arange(0, BLOCK)
        norms = tl.load(token_norms_ptr + sample_start + positions, mask=positions < seqlen, other=0.0)
        squared_norms += norms * norms
    scale = tl.maximum(tl.sqrt(tl.sum(squared_norms, 0)) * tl.load(max_weight_norm_ptr) / FP8_MAX, MIN_SCALE)
    for block_start in range(0, seqlen, BLOCK):
        positions = block_start + tl.arange(0, BLOCK)
        tl.store(scales_ptr + sample_start + positions, scale, mask=positions < seqlen)


def launch_forward(token_norms: Tensor, max_weight_norm: Tensor, varlen: VarlenMetadata) -> Tensor:
    scales = torch.empty_like(token_norms)
    grid = (varlen.sample_count, 1, 1)
    launch_kernel(sample_scale_kernel, grid, token_norms, max_weight_norm, varlen.cu_seqlens, scales, BLOCK=256)
    return scales


SAMPLE_SCALE = make_untuned_operation("sample scale", compute_reference, launch_forward)
