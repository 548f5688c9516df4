"""Attention with one query for each sample and head, for a layer of which only one output token is read.

The caller multiplies the key projection into the queries, and applies the value projection to the result. The operation
therefore needs no keys or values: it averages the hidden states `x` [tokens, hidden_size] of each sample with the
weights `softmax(x @ query)`. `queries` and the averages are [samples, heads, hidden_size].
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import cdiv, launch_kernel, next_power_of_2
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.primitives.tiles import Tile, load_tile, mask_first_column_tile, store_tile
from muap_kernels.primitives.varlen import VarlenMetadata, load_sample_range

# A tile of `x` has BLOCK_M tokens and BLOCK_N columns.
BLOCK_M = tl.constexpr(64 if hardware.INTERPRETED else 32)
BLOCK_N = tl.constexpr(128 if hardware.INTERPRETED else 64)


class PooledAttentionOutput(NamedTuple):
    average: Tensor  # [samples, heads, hidden_size]
    lse: Tensor  # float32 [samples, heads]: the log-sum-exp of each query's scores
    scores: Tensor  # float32 [tokens, heads]


def compute_reference(x: Tensor, queries: Tensor, varlen: VarlenMetadata) -> PooledAttentionOutput:
    averages = []
    lses = []
    scores = []
    for token_slice, sample_queries in zip(varlen.iter_sample_slices(), queries.float(), strict=True):
        hidden_states = x[token_slice].float()
        sample_scores = hidden_states @ sample_queries.T
        averages.append(sample_scores.softmax(0).T @ hidden_states)
        lses.append(sample_scores.logsumexp(0))
        scores.append(sample_scores)
    return PooledAttentionOutput(torch.stack(averages).to(x.dtype), torch.stack(lses), torch.cat(scores))


def _compute_delta(output: PooledAttentionOutput, grad_average: Tensor, grad_lse: Tensor) -> Tensor:
    """Returns [samples, heads]: the term that the softmax's backward pass subtracts from each weight's gradient."""
    return (output.average.float() * grad_average).sum(2) - grad_lse


def compute_backward_reference(
    x: Tensor,
    queries: Tensor,
    varlen: VarlenMetadata,
    output: PooledAttentionOutput,
    grad_average: Tensor,
    grad_lse: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and `queries`."""
    grad_x = torch.empty_like(x)
    grad_queries = torch.empty_like(queries)
    delta = _compute_delta(output, grad_average, grad_lse)
    for sample_index, token_slice in enumerate(varlen.iter_sample_slices()):
        hidden_states = x[token_slice].float()
        sample_grad_average = grad_average[sample_index].float()
        probabilities = (output.scores[token_slice] - output.lse[sample_index]).exp()
        grad_scores = probabilities * (hidden_states @ sample_grad_average.T - delta[sample_index])
        grad_x[token_slice] = probabilities @ sample_grad_average + grad_scores @ queries[sample_index].float()
        grad_queries[sample_index] = grad_scores.T @ hidden_states
    return grad_x, grad_queries


@triton.jit
def pooled_scores_kernel(
    x_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Each program computes `x @ queries.T` for BLOCK_M tokens of one sample. BLOCK_H is the padded HEAD_COUNT."""
    sample_index = tl.program_id(1)
    block_start = tl.program_id(0) * BLOCK_M
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, sample_index)
    if block_start >= seqlen:
        return
    scores = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
    for column_start in range(0, HIDDEN_SIZE, BLOCK_N):
        x_tile = Tile(block_start, column_start, seqlen, HIDDEN_SIZE)
        x = load_tile(x_ptr + sample_start * HIDDEN_SIZE, x_tile, BLOCK_M, BLOCK_N)
        query_tile = Tile(0, column_start, HEAD_COUNT, HIDDEN_SIZE)
        queries = load_tile(queries_ptr + sample_index * (HEAD_COUNT * HIDDEN_SIZE), query_tile, BLOCK_H, BLOCK_N)
        scores = tl.dot(x, queries.T, scores, input_precision="ieee")
    store_tile(scores_ptr + sample_start * HEAD_COUNT, Tile(block_start, 0, seqlen, HEAD_COUNT), scores)


@triton.jit
def pooled_average_kernel(
    x_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    average_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Each program computes BLOCK_N columns of one sample's averages, with an online softmax over its tokens."""
    sample_index = tl.program_id(1)
    column_start = tl.program_id(0) * BLOCK_N
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, sample_index)
    accumulator = tl.zeros((BLOCK_H, BLOCK_N), tl.float32)
    max_scores = tl.full((BLOCK_H,), float("-inf"), tl.float32)
    exp_sums = tl.zeros((BLOCK_H,), tl.float32)
    for block_start in range(0, seqlen, BLOCK_M):
        score_tile = Tile(block_start, 0, seqlen, HEAD_COUNT)
        scores = load_tile(scores_ptr + sample_start * HEAD_COUNT, score_tile, BLOCK_M, BLOCK_H).T
        scores = tl.where((block_start + tl.arange(0, BLOCK_M) < seqlen)[None, :], scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        exp_scores = tl.exp(scores - new_max_scores[:, None])
        correction = tl.exp(max_scores - new_max_scores)
        x_tile = Tile(block_start, column_start, seqlen, HIDDEN_SIZE)
        x = load_tile(x_ptr + sample_start * HIDDEN_SIZE, x_tile, BLOCK_M, BLOCK_N)
        accumulator = tl.dot(exp_scores.to(x.dtype), x, accumulator * correction[:, None], input_precision="ieee")
        exp_sums = exp_sums * correction + tl.sum(exp_scores, 1)
        max_scores = new_max_scores

    average_tile = Tile(0, column_start, HEAD_COUNT, HIDDEN_SIZE)
    store_tile(average_ptr + sample_index * (HEAD_COUNT * HIDDEN_SIZE), average_tile, accumulator / exp_sums[:, None])
    head_indices = tl.arange(0, BLOCK_H)
    tl.store(
        lse_ptr + sample_index * HEAD_COUNT + head_indices,
        max_scores + tl.log(exp_sums),
        mask=mask_first_column_tile(head_indices, HEAD_COUNT, column_start),
    )


@triton.jit
def pooled_backward_kernel(
    x_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_average_ptr: tl.tensor,
    grad_probabilities_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_queries_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Each program computes BLOCK_N columns of one sample's gradients of `x` and `queries`."""
    sample_index = tl.program_id(1)
    column_start = tl.program_id(0) * BLOCK_N
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, sample_index)
    query_offset = sample_index * (HEAD_COUNT * HIDDEN_SIZE)
    query_tile = Tile(0, column_start, HEAD_COUNT, HIDDEN_SIZE)
    queries = load_tile(queries_ptr + query_offset, query_tile, BLOCK_H, BLOCK_N)
    grad_average = load_tile(grad_average_ptr + query_offset, query_tile, BLOCK_H, BLOCK_N)
    lse = load_tile(lse_ptr + sample_index * HEAD_COUNT, Tile(0, 0, 1, HEAD_COUNT), 1, BLOCK_H)
    delta = load_tile(delta_ptr + sample_index * HEAD_COUNT, Tile(0, 0, 1, HEAD_COUNT), 1, BLOCK_H)

    grad_queries = tl.zeros((BLOCK_H, BLOCK_N), tl.float32)
    for block_start in range(0, seqlen, BLOCK_M):
        score_tile = Tile(block_start, 0, seqlen, HEAD_COUNT)
        scores = load_tile(scores_ptr + sample_start * HEAD_COUNT, score_tile, BLOCK_M, BLOCK_H)
        token_mask = (block_start + tl.arange(0, BLOCK_M) < seqlen)[:, None]
        probabilities = tl.exp(tl.where(token_mask, scores - lse, float("-inf")))
        grad_probabilities = load_tile(grad_probabilities_ptr + sample_start * HEAD_COUNT, score_tile, BLOCK_M, BLOCK_H)
        grad_scores = (probabilities * (grad_probabilities - delta)).to(queries.dtype)

        x_tile = Tile(block_start, column_start, seqlen, HIDDEN_SIZE)
        grad_x = tl.dot(probabilities.to(queries.dtype), grad_average, input_precision="ieee")
        grad_x = tl.dot(grad_scores, queries, grad_x, input_precision="ieee")
        store_tile(grad_x_ptr + sample_start * HIDDEN_SIZE, x_tile, grad_x)
        x = load_tile(x_ptr + sample_start * HIDDEN_SIZE, x_tile, BLOCK_M, BLOCK_N)
        grad_queries = tl.dot(grad_scores.T, x, grad_queries, input_precision="ieee")
    store_tile(grad_queries_ptr + query_offset, query_tile, grad_queries)


def _launch_per_sample(
    kernel: Any, block_count: int, query_shape: torch.Size, x: Tensor, varlen: VarlenMetadata, *tensors: Tensor
) -> None:
    """Launches `block_count` programs for each sample. `tensors` are the kernel's arguments after `cu_seqlens_ptr`."""
    sample_count, head_count, hidden_size = query_shape
    launch_kernel(
        kernel,
        (block_count, sample_count, 1),
        x,
        varlen.cu_seqlens,
        *tensors,
        HIDDEN_SIZE=hidden_size,
        HEAD_COUNT=head_count,
        BLOCK_H=max(16, next_power_of_2(head_count)),
    )


def _compute_scores(x: Tensor, queries: Tensor, varlen: VarlenMetadata) -> Tensor:
    """Returns float32 [tokens, heads]: the dot product of each token with its sample's `queries`."""
    scores = x.new_empty(len(x), queries.shape[1], dtype=torch.float32)
    block_count = cdiv(varlen.max_seqlen, BLOCK_M.value)
    _launch_per_sample(pooled_scores_kernel, block_count, queries.shape, x, varlen, queries, scores)
    return scores


def launch_forward(x: Tensor, queries: Tensor, varlen: VarlenMetadata) -> PooledAttentionOutput:
    scores = _compute_scores(x, queries, varlen)
    average = torch.empty_like(queries)
    lse = scores.new_empty(queries.shape[:2])
    block_count = cdiv(x.shape[1], BLOCK_N.value)
    _launch_per_sample(pooled_average_kernel, block_count, queries.shape, x, varlen, scores, average, lse)
    return PooledAttentionOutput(average, lse, scores)


def launch_backward(
    x: Tensor,
    queries: Tensor,
    varlen: VarlenMetadata,
    output: PooledAttentionOutput,
    grad_average: Tensor,
    grad_lse: Tensor,
) -> tuple[Tensor, Tensor]:
    grad_probabilities = _compute_scores(x, grad_average, varlen)
    delta = _compute_delta(output, grad_average, grad_lse)
    grad_x = torch.empty_like(x)
    grad_queries = torch.empty_like(queries)
    block_count = cdiv(x.shape[1], BLOCK_N.value)
    inputs = (queries, output.scores, output.lse, grad_average, grad_probabilities, delta)
    _launch_per_sample(pooled_backward_kernel, block_count, queries.shape, x, varlen, *inputs, grad_x, grad_queries)
    return grad_x, grad_queries


POOLED_ATTENTION = make_untuned_operation("pooled attention", compute_reference, launch_forward)
POOLED_ATTENTION_BACKWARD = make_untuned_operation(
    "pooled attention backward", compute_backward_reference, launch_backward
)
