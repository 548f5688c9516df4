"""The backward pass of `ATTENTION`. One kernel computes dq, and another dk and dv, so no sum needs atomics.

The operation takes the forward pass's arguments, its `output`, and `grad_context` [tokens, hidden_size]. It returns the
gradient of `qkv`, and each sample's gradient of `prefix_kv`, [samples, 2 * prefix_length, hidden_size].

With `tail_length`, only that many tokens at the end of each sample get a gradient, so `grad_qkv` is
[samples * tail_length, 3 * hidden_size]. That suffices at the first prompted layer, where only the prompts need one.
Without `tail_length`, an `fp8_scale` [tokens] that is constant within each sample selects FP8 for `grad_qkv`.

`delta` is the dot product of a query's context and its gradient, which the softmax's backward pass subtracts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.backends import attention_cpu
from muap_kernels.dispatch.launching import Int
from muap_kernels.dispatch.operation import Implementations, Operation
from muap_kernels.ops.attention import AttentionOutput, bind_cpu_libraries, get_variant, iter_sample_inputs, split_heads
from muap_kernels.primitives.attention_blocks import (
    LOG2_E,
    AttentionConfig,
    bind_configs,
    compute_key_mask,
    count_visible_keys,
    launch_per_head,
    load_head,
    store_head,
)
from muap_kernels.primitives.fp8 import FP8, Operand, QuantizedMatrix, quantize_with_scale
from muap_kernels.primitives.varlen import VarlenMetadata, load_sample_range

type AttentionGradients = tuple[Operand, Tensor | None]  # of `qkv` and of `prefix_kv`


def _allocate_gradients(
    qkv: Tensor, varlen: VarlenMetadata, prefix_kv: Tensor | None, tail_length: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    token_count = qkv.shape[0] if tail_length is None else varlen.sample_count * tail_length
    grad_qkv = qkv.new_empty(token_count, qkv.shape[1], dtype=dtype)
    if prefix_kv is None:
        return grad_qkv, None
    return grad_qkv, prefix_kv.new_empty(varlen.sample_count, *prefix_kv.shape[1:])


def _compute_sample(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    context: Tensor,
    lse: Tensor,
    grad_context: Tensor,
    first_position: int,
) -> tuple[Tensor, ...]:
    """Returns one sample's dq, dk and dv from `first_position` on."""
    scale = q.shape[2] ** -0.5
    delta = torch.linalg.vecdot(context, grad_context)
    score_offsets = lse[..., None] if mask is None else lse[..., None] - mask
    probabilities = torch.baddbmm(score_offsets, q, k.mT, beta=-1, alpha=scale).exp_()
    grad_scores = torch.baddbmm(delta[..., None], grad_context, v.mT, beta=-scale, alpha=scale).mul_(probabilities)
    dq = grad_scores[:, first_position:] @ k
    dk = grad_scores[..., first_position:].mT @ q
    dv = probabilities[..., first_position:].mT @ grad_context
    return dq, dk, dv


def compute_reference(
    qkv: Tensor,
    varlen: VarlenMetadata,
    head_count: int,
    prefix_kv: Tensor | None,
    output: AttentionOutput,
    grad_context: Tensor,
    tail_length: int | None,
    fp8_scale: Tensor | None = None,
    *,
    compute_sample: attention_cpu.SampleBackward = _compute_sample,
) -> AttentionGradients:
    dtype = qkv.dtype if fp8_scale is None else torch.float32
    grad_qkv, grad_prefix = _allocate_gradients(qkv, varlen, prefix_kv, tail_length, dtype)
    samples = iter_sample_inputs(qkv, varlen, head_count, prefix_kv)
    for sample_index, (token_slice, q, k, v, mask) in enumerate(samples):
        seqlen = q.shape[1]
        if tail_length is None:
            grad_length = seqlen
            grad_slice = token_slice
        else:
            grad_length = tail_length
            grad_slice = slice(sample_index * tail_length, (sample_index + 1) * tail_length)
        context = split_heads(output.context[token_slice], head_count)
        lse = output.lse[:, token_slice]
        sample_grad_context = split_heads(grad_context[token_slice], head_count)
        dq, dk, dv = compute_sample(q, k, v, mask, context, lse, sample_grad_context, seqlen - grad_length)

        destinations = grad_qkv[grad_slice].unflatten(1, (3, head_count, -1)).unbind(1)
        for destination, gradient in zip(destinations, (dq, dk, dv), strict=True):
            destination.copy_(gradient[:, :grad_length].transpose(0, 1))
        if grad_prefix is not None:
            grad_prefix_by_head = torch.cat([dk[:, grad_length:], dv[:, grad_length:]], dim=1)
            grad_prefix[sample_index] = grad_prefix_by_head.transpose(0, 1).flatten(1)

    if fp8_scale is not None:
        return quantize_with_scale(grad_qkv, fp8_scale, qkv.dtype), grad_prefix
    return grad_qkv, grad_prefix


@triton.jit
def _load_inverse_scale(fp8_scale_ptr: tl.tensor, sample_start: tl.tensor) -> tl.tensor:
    """Returns the factor by which a sample's gradients are multiplied before they are stored."""
    return 1.0 if fp8_scale_ptr is None else 1.0 / tl.load(fp8_scale_ptr + sample_start)


@triton.jit
def _locate_gradient(
    sample_start: tl.tensor, seqlen: tl.tensor, sample_index: tl.tensor, tail_length: Int
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sample's first position that gets a gradient, and the index in `grad_qkv` of its position 0."""
    first_position = 0
    grad_start = sample_start
    if tail_length is not None:
        first_position = seqlen - tail_length
        grad_start = sample_index * tail_length - first_position
    return first_position, grad_start


@triton.jit
def _accumulate_dq(
    dq: tl.tensor,
    query_block: tl.tuple,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    key_count: Int,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Returns `dq` plus the contribution of `key_count` keys, without the softmax scale."""
    QK_SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    q, grad_context, lse_log2, delta = query_block
    for key_start in range(0, count_visible_keys(key_count, q.shape[0], CAUSAL), BLOCK_N):
        key_positions = key_start + tl.arange(0, BLOCK_N)
        k = load_head(k_ptr, key_positions, key_count, STRIDE, HEAD_DIM)
        v = load_head(v_ptr, key_positions, key_count, STRIDE, HEAD_DIM)
        scores = tl.dot(q, k.T, input_precision="ieee")
        mask = compute_key_mask(key_positions, key_count, q.shape[0], CAUSAL)
        probabilities = tl.exp2(tl.where(mask, scores * QK_SCALE - lse_log2[:, None], float("-inf")))
        grad_scores = probabilities * (tl.dot(grad_context, v.T, input_precision="ieee") - delta[:, None])
        dq = tl.dot(grad_scores.to(q.dtype), k, dq, input_precision="ieee")
    return dq


@triton.jit(do_not_specialize=["token_count"])
def attention_dq_kernel(
    qkv_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    table_index_ptr: tl.tensor,
    token_count: Int,
    prefix_kv_ptr: tl.tensor,
    entry_stride: Int,
    prefix_length: Int,
    context_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_context_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_qkv_ptr: tl.tensor,
    tail_length: Int,
    fp8_scale_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """Computes dq. It also stores every query's `delta`, [heads, tokens], for `attention_dkdv_kernel`."""
    QKV_STRIDE: tl.constexpr = 3 * HIDDEN_SIZE
    head_index = tl.program_id(1)
    sample_index = tl.program_id(2)
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, sample_index)
    if tl.program_id(0) * BLOCK_M >= seqlen:
        return
    positions = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    grad_context_ptr = grad_context_ptr + sample_start * HIDDEN_SIZE + head_index * HEAD_DIM
    grad_context = load_head(grad_context_ptr, positions, seqlen, HIDDEN_SIZE, HEAD_DIM)
    context_ptr = context_ptr + sample_start * HIDDEN_SIZE + head_index * HEAD_DIM
    context = load_head(context_ptr, positions, seqlen, HIDDEN_SIZE, HEAD_DIM)
    delta = tl.sum(grad_context.to(tl.float32) * context.to(tl.float32), 1)
    tl.store(delta_ptr + head_index * token_count + sample_start + positions, delta, mask=positions < seqlen)

    first_position, grad_start = _locate_gradient(sample_start, seqlen, sample_index, tail_length)
    if (tl.program_id(0) + 1) * BLOCK_M <= first_position:
        return
    q_ptr = qkv_ptr + sample_start * QKV_STRIDE + head_index * HEAD_DIM
    q = load_head(q_ptr, positions, seqlen, QKV_STRIDE, HEAD_DIM)
    lse = tl.load(lse_ptr + head_index * token_count + sample_start + positions, mask=positions < seqlen, other=0.0)
    query_block = (q, grad_context, lse * LOG2_E, delta)

    dq = tl.zeros(q.shape, tl.float32)
    k_ptr = q_ptr + HIDDEN_SIZE
    v_ptr = q_ptr + 2 * HIDDEN_SIZE
    dq = _accumulate_dq(dq, query_block, k_ptr, v_ptr, seqlen, QKV_STRIDE, HEAD_DIM, BLOCK_N, CAUSAL)
    if prefix_kv_ptr is not None:
        prefix_k_ptr = prefix_kv_ptr + tl.load(table_index_ptr + sample_index) * entry_stride + head_index * HEAD_DIM
        prefix_v_ptr = prefix_k_ptr + prefix_length * HIDDEN_SIZE
        dq = _accumulate_dq(
            dq, query_block, prefix_k_ptr, prefix_v_ptr, prefix_length, HIDDEN_SIZE, HEAD_DIM, BLOCK_N, CAUSAL=False
        )

    mask = (positions >= first_position) & (positions < seqlen)
    scale = HEAD_DIM**-0.5 * _load_inverse_scale(fp8_scale_ptr, sample_start)
    dq_ptr = grad_qkv_ptr + grad_start * QKV_STRIDE + head_index * HEAD_DIM
    store_head(dq_ptr, dq * scale, positions, mask, QKV_STRIDE, HEAD_DIM)


@triton.jit(do_not_specialize=["token_count"])
def attention_dkdv_kernel(
    qkv_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    table_index_ptr: tl.tensor,
    token_count: Int,
    prefix_kv_ptr: tl.tensor,
    entry_stride: Int,
    prefix_length: Int,
    lse_ptr: tl.tensor,
    grad_context_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    tail_length: Int,
    fp8_scale_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """Computes dk and dv into `grad_ptr`: of the prefix if there is a `prefix_kv_ptr`, and otherwise of the tokens.

    Scores are transposed here: [keys, queries].
    """
    QK_SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    QKV_STRIDE: tl.constexpr = 3 * HIDDEN_SIZE
    KV_STRIDE: tl.constexpr = QKV_STRIDE if prefix_kv_ptr is None else HIDDEN_SIZE
    IS_MASKED: tl.constexpr = CAUSAL and prefix_kv_ptr is None  # The causal mask does not apply to the prefix.
    head_index = tl.program_id(1)
    sample_index = tl.program_id(2)
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, sample_index)
    q_ptr = qkv_ptr + sample_start * QKV_STRIDE + head_index * HEAD_DIM
    if prefix_kv_ptr is None:
        first_position, grad_start = _locate_gradient(sample_start, seqlen, sample_index, tail_length)
        key_count = seqlen
        k_ptr = q_ptr + HIDDEN_SIZE
        v_offset = HIDDEN_SIZE  # from a key to its value
        dk_ptr = grad_ptr + grad_start * KV_STRIDE + HIDDEN_SIZE + head_index * HEAD_DIM
    else:
        first_position = 0
        key_count = prefix_length
        v_offset = prefix_length * HIDDEN_SIZE
        k_ptr = prefix_kv_ptr + tl.load(table_index_ptr + sample_index) * entry_stride + head_index * HEAD_DIM
        dk_ptr = grad_ptr + sample_index * 2 * v_offset + head_index * HEAD_DIM
    key_start = first_position + tl.program_id(0) * BLOCK_M
    if key_start >= key_count:
        return

    key_positions = key_start + tl.arange(0, BLOCK_M)
    k = load_head(k_ptr, key_positions, key_count, KV_STRIDE, HEAD_DIM)
    v = load_head(k_ptr + v_offset, key_positions, key_count, KV_STRIDE, HEAD_DIM)
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(k.shape, tl.float32)
    # Under the causal mask, no query before `key_start` attends to these keys.
    for query_start in range(key_start if IS_MASKED else 0, seqlen, BLOCK_N):
        positions = query_start + tl.arange(0, BLOCK_N)
        # Queries past the sample's end are zeros with a zero gradient, so they contribute nothing.
        q = load_head(q_ptr, positions, seqlen, QKV_STRIDE, HEAD_DIM)
        grad_head_ptr = grad_context_ptr + sample_start * HIDDEN_SIZE + head_index * HEAD_DIM
        grad_context = load_head(grad_head_ptr, positions, seqlen, HIDDEN_SIZE, HEAD_DIM)
        lse_pointers = lse_ptr + head_index * token_count + sample_start + positions
        lse_log2 = tl.load(lse_pointers, mask=positions < seqlen, other=0.0) * LOG2_E
        delta_pointers = delta_ptr + head_index * token_count + sample_start + positions
        delta = tl.load(delta_pointers, mask=positions < seqlen, other=0.0)

        probabilities = tl.exp2(tl.dot(k, q.T, input_precision="ieee") * QK_SCALE - lse_log2[None, :])
        if IS_MASKED:
            probabilities = tl.where(key_positions[:, None] <= positions[None, :], probabilities, 0.0)
        dv = tl.dot(probabilities.to(grad_context.dtype), grad_context, dv, input_precision="ieee")
        grad_scores = probabilities * (tl.dot(v, grad_context.T, input_precision="ieee") - delta[None, :])
        dk = tl.dot(grad_scores.to(q.dtype), q, dk, input_precision="ieee")

    scale = _load_inverse_scale(fp8_scale_ptr, sample_start)
    store_head(dk_ptr, dk * (HEAD_DIM**-0.5 * scale), key_positions, key_positions < key_count, KV_STRIDE, HEAD_DIM)
    store_head(dk_ptr + v_offset, dv * scale, key_positions, key_positions < key_count, KV_STRIDE, HEAD_DIM)


def launch_backward(
    qkv: Tensor,
    varlen: VarlenMetadata,
    head_count: int,
    prefix_kv: Tensor | None,
    output: AttentionOutput,
    grad_context: Tensor,
    tail_length: int | None,
    fp8_scale: Tensor | None = None,
    *,
    config: AttentionConfig,
) -> AttentionGradients:
    dtype = qkv.dtype if fp8_scale is None else FP8
    grad_qkv, grad_prefix = _allocate_gradients(qkv, varlen, prefix_kv, tail_length, dtype)
    delta = torch.empty_like(output.lse)
    batch = (qkv, varlen, head_count)
    inputs = (output.lse, grad_context, delta)
    outputs = (grad_qkv, tail_length, fp8_scale)

    launch_per_head(
        attention_dq_kernel, config, varlen.max_seqlen, *batch, prefix_kv, output.context, *inputs, *outputs
    )
    if tail_length != 0:
        max_key_count = varlen.max_seqlen if tail_length is None else tail_length
        launch_per_head(attention_dkdv_kernel, config, max_key_count, *batch, None, *inputs, *outputs)
    if prefix_kv is not None:
        prefix_length = prefix_kv.shape[1] // 2
        prefix_outputs = (grad_prefix, None, None)  # The prefix has no tail, and its gradient is never FP8.
        launch_per_head(attention_dkdv_kernel, config, prefix_length, *batch, prefix_kv, *inputs, *prefix_outputs)

    if fp8_scale is not None:
        return QuantizedMatrix(grad_qkv, fp8_scale, qkv.dtype), grad_prefix
    return grad_qkv, grad_prefix


def _get_kernels(qkv: Tensor, varlen: VarlenMetadata, *_: Any) -> Implementations[AttentionGradients]:
    return bind_configs(launch_backward, qkv, varlen)


def _get_libraries(qkv: Tensor, *_: Any) -> Implementations[AttentionGradients]:
    if qkv.is_cuda:  # The GPU libraries accumulate with atomics, so their results are not deterministic.
        return {}
    return bind_cpu_libraries(compute_reference, attention_cpu.BACKWARD_LIBRARIES)


ATTENTION_BACKWARD: Operation[..., AttentionGradients] = Operation(
    "attention backward", compute_reference, _get_kernels, _get_libraries, get_variant
)
