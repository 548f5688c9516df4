"""Computes `dropout(x + offset) - offset` for `x` [tokens, hidden_size] and a float32 `offset` [hidden_size].

A Linear with a folded LayerNorm reads normalized tokens. With the norm's shift over its scale as `offset`, this is
dropout on the input that the Linear would have without the folding. With `offset` None, it is its own backward pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch.launching import Int
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.ops.residual_norm import get_token_block, launch_per_token_block
from muap_kernels.primitives.dropout import Dropout, apply_dropout, get_dropout_arguments, load_keep_mask


def compute_reference(x: Tensor, offset: Tensor | None, dropout: Dropout) -> Tensor:
    if offset is None:
        return apply_dropout(x.float(), dropout).to(x.dtype)
    return apply_dropout(x + offset, dropout).sub_(offset).to(x.dtype)


@triton.jit(do_not_specialize=["token_count", "dropout_salt"])
def offset_dropout_kernel(
    x_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    output_ptr: tl.tensor,
    dropout_keys_ptr: tl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    token_count: Int,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token_indices, column_indices, mask = get_token_block(token_count, HIDDEN_SIZE, BLOCK_M, BLOCK_N)
    element_indices = token_indices[:, None] * HIDDEN_SIZE + column_indices
    x = tl.load(x_ptr + element_indices, mask=mask, other=0.0).to(tl.float32)
    keep_mask = load_keep_mask(
        dropout_keys_ptr, dropout_salt, dropout_threshold, token_indices, token_count, 0, BLOCK_N
    )
    if offset_ptr is None:
        x = tl.where(keep_mask, x * dropout_scale, 0.0)
    else:
        offset = tl.load(offset_ptr + column_indices, mask=column_indices < HIDDEN_SIZE, other=0.0)
        x = tl.where(keep_mask, (x + offset) * dropout_scale, 0.0) - offset
    tl.store(output_ptr + element_indices, x, mask=mask)


def launch_forward(x: Tensor, offset: Tensor | None, dropout: Dropout) -> Tensor:
    output = torch.empty_like(x)
    launch_per_token_block(offset_dropout_kernel, x.shape, x, offset, output, *get_dropout_arguments(dropout))
    return output


OFFSET_DROPOUT = make_untuned_operation("offset dropout", compute_reference, launch_forward)
