"""Variable-length attention on a packed batch, with optional prefix keys and values from the prompt table.

`qkv` is [tokens, 3 * hidden_size]. `prefix_kv` is None or [entries, 2 * prefix_length, hidden_size], with the keys
before the values; `varlen.table_index` selects each sample's entry. With `varlen.causal`, a query attends to the keys
up to its own position, and to the full prefix.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.backends import attention_cpu, torch_private
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import Int
from muap_kernels.dispatch.operation import Implementations, Operation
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
from muap_kernels.primitives.varlen import VarlenMetadata, load_sample_range


class AttentionOutput(NamedTuple):
    context: Tensor  # [tokens, hidden_size]
    lse: Tensor  # float32 [heads, tokens]: the log-sum-exp of each query's scores


class SampleInputs(NamedTuple):
    """One sample's attention inputs, in float32. Its prefix keys and values follow those of its tokens."""

    token_slice: slice  # the sample's tokens in the packed batch
    q: Tensor  # [heads, queries, head_dim]
    k: Tensor  # [heads, keys, head_dim]
    v: Tensor  # [heads, keys, head_dim]
    mask: Tensor | None  # [queries, keys], added to the scores


def split_heads(hidden_states: Tensor, head_count: int) -> Tensor:
    """Converts [tokens, hidden_size] to float32 [heads, tokens, head_dim]."""
    return hidden_states.float().unflatten(1, (head_count, -1)).transpose(0, 1)


def iter_sample_inputs(
    qkv: Tensor, varlen: VarlenMetadata, head_count: int, prefix_kv: Tensor | None
) -> Iterator[SampleInputs]:
    for sample_index, token_slice in enumerate(varlen.iter_sample_slices()):
        q, k, v = (split_heads(chunk, head_count) for chunk in qkv[token_slice].chunk(3, dim=1))
        if prefix_kv is not None:
            # Indexing with a one-element tensor does not synchronize with the device, as a scalar would.
            sample_prefix = prefix_kv[varlen.table_index[sample_index, None]][0]
            prefix_k, prefix_v = split_heads(sample_prefix, head_count).chunk(2, dim=1)
            k = torch.cat([k, prefix_k], dim=1)
            v = torch.cat([v, prefix_v], dim=1)
        mask = None
        if varlen.causal:
            seqlen = q.shape[1]
            causal_mask = q.new_full((seqlen, seqlen), -torch.inf).triu_(1)
            mask = F.pad(causal_mask, (0, k.shape[1] - seqlen))
        yield SampleInputs(token_slice, q, k, v, mask)


def _allocate_output(qkv: Tensor, head_count: int) -> AttentionOutput:
    token_count, qkv_size = qkv.shape
    context = qkv.new_empty(token_count, qkv_size // 3)
    return AttentionOutput(context, qkv.new_empty(head_count, token_count, dtype=torch.float32))


def _compute_sample(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = (q * q.shape[2] ** -0.5) @ k.mT
    if mask is not None:
        scores = scores + mask
    return scores.softmax(2) @ v, scores.logsumexp(2)


def compute_reference(
    qkv: Tensor,
    varlen: VarlenMetadata,
    head_count: int,
    prefix_kv: Tensor | None,
    *,
    compute_sample: attention_cpu.SampleForward = _compute_sample,
) -> AttentionOutput:
    """Calls `compute_sample` for each sample. The CPU's library implementations replace only that function."""
    context, lse = _allocate_output(qkv, head_count)
    context_by_head = context.unflatten(1, (head_count, -1)).transpose(0, 1)
    for token_slice, q, k, v, mask in iter_sample_inputs(qkv, varlen, head_count, prefix_kv):
        context_by_head[:, token_slice], lse[:, token_slice] = compute_sample(q, k, v, mask)
    return AttentionOutput(context, lse)


@triton.jit
def _update_online_softmax(
    state: tl.tuple,
    q: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    key_count: Int,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns `state` after `key_count` more keys. Scores are in base 2.

    For each query, `state` has the unnormalized context, the maximum score, and the sum of `exp2(score - maximum)`.
    """
    QK_SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    accumulator, max_scores, exp_sums = state
    for key_start in range(0, count_visible_keys(key_count, q.shape[0], CAUSAL), BLOCK_N):
        key_positions = key_start + tl.arange(0, BLOCK_N)
        k = load_head(k_ptr, key_positions, key_count, STRIDE, HEAD_DIM)
        scores = tl.dot(q, k.T, input_precision="ieee")
        scores = tl.where(compute_key_mask(key_positions, key_count, q.shape[0], CAUSAL), scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1) * QK_SCALE)
        exp_scores = tl.exp2(scores * QK_SCALE - new_max_scores[:, None])
        correction = tl.exp2(max_scores - new_max_scores)
        exp_sums = exp_sums * correction + tl.sum(exp_scores, 1)
        v = load_head(v_ptr, key_positions, key_count, STRIDE, HEAD_DIM)
        accumulator = tl.dot(exp_scores.to(q.dtype), v, accumulator * correction[:, None], input_precision="ieee")
        max_scores = new_max_scores
    return accumulator, max_scores, exp_sums


@triton.jit(do_not_specialize=["token_count"])
def attention_kernel(
    qkv_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    table_index_ptr: tl.tensor,
    token_count: Int,
    prefix_kv_ptr: tl.tensor,
    entry_stride: Int,
    prefix_length: Int,
    context_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    QKV_STRIDE: tl.constexpr = 3 * HIDDEN_SIZE
    head_index = tl.program_id(1)
    sample_index = tl.program_id(2)
    sample_start, seqlen = load_sample_range(cu_seqlens_ptr, sample_index)
    if tl.program_id(0) * BLOCK_M >= seqlen:
        return
    query_positions = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    q_ptr = qkv_ptr + sample_start * QKV_STRIDE + head_index * HEAD_DIM
    q = load_head(q_ptr, query_positions, seqlen, QKV_STRIDE, HEAD_DIM)

    max_scores = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    exp_sums = tl.zeros((BLOCK_M,), tl.float32)
    state = (tl.zeros(q.shape, tl.float32), max_scores, exp_sums)
    k_ptr = q_ptr + HIDDEN_SIZE
    v_ptr = q_ptr + 2 * HIDDEN_SIZE
    state = _update_online_softmax(state, q, k_ptr, v_ptr, seqlen, QKV_STRIDE, HEAD_DIM, BLOCK_N, CAUSAL)
    if prefix_kv_ptr is not None:
        prefix_k_ptr = prefix_kv_ptr + tl.load(table_index_ptr + sample_index) * entry_stride + head_index * HEAD_DIM
        prefix_v_ptr = prefix_k_ptr + prefix_length * HIDDEN_SIZE
        state = _update_online_softmax(
            state, q, prefix_k_ptr, prefix_v_ptr, prefix_length, HIDDEN_SIZE, HEAD_DIM, BLOCK_N, CAUSAL=False
        )

    accumulator, max_scores, exp_sums = state
    context_ptr = context_ptr + sample_start * HIDDEN_SIZE + head_index * HEAD_DIM
    context = accumulator * (1.0 / exp_sums)[:, None]
    store_head(context_ptr, context, query_positions, query_positions < seqlen, HIDDEN_SIZE, HEAD_DIM)
    lse_pointers = lse_ptr + head_index * token_count + sample_start + query_positions
    tl.store(lse_pointers, (max_scores + tl.log2(exp_sums)) / LOG2_E, mask=query_positions < seqlen)


def launch_forward(
    qkv: Tensor, varlen: VarlenMetadata, head_count: int, prefix_kv: Tensor | None, *, config: AttentionConfig
) -> AttentionOutput:
    output = _allocate_output(qkv, head_count)
    launch_per_head(
        attention_kernel, config, varlen.max_seqlen, qkv, varlen, head_count, prefix_kv, output.context, output.lse
    )
    return output


def _run_flash_varlen(qkv: Tensor, varlen: VarlenMetadata, head_count: int, prefix_kv: None) -> AttentionOutput:
    q, k, v = qkv.unflatten(1, (3, head_count, -1)).unbind(1)
    context, lse = torch_private.run_flash_varlen(q, k, v, varlen.cu_seqlens, varlen.max_seqlen, varlen.causal)
    return AttentionOutput(context.flatten(1).contiguous(), lse.contiguous())


def bind_cpu_libraries[R](
    reference: Callable[..., R], libraries: Mapping[str, Callable[..., Any]]
) -> Implementations[R]:
    """Returns `reference` itself, and `reference` with each of `libraries` as its `compute_sample`."""
    implementations = {"torch": reference}
    for name, compute_sample in libraries.items():
        implementations[name] = partial(reference, compute_sample=compute_sample)
    return implementations


def _get_kernels(qkv: Tensor, varlen: VarlenMetadata, *_: Any) -> Implementations[AttentionOutput]:
    return bind_configs(launch_forward, qkv, varlen)


def _get_libraries(
    qkv: Tensor, varlen: VarlenMetadata, head_count: int, prefix_kv: Tensor | None
) -> Implementations[AttentionOutput]:
    if not qkv.is_cuda:
        return bind_cpu_libraries(compute_reference, attention_cpu.FORWARD_LIBRARIES)
    if prefix_kv is None and hardware.has_tensor_cores_for(qkv.dtype):
        return {"flash-varlen": _run_flash_varlen}
    return {}


def get_variant(qkv: Tensor, varlen: VarlenMetadata, head_count: int, prefix_kv: Tensor | None, *_: Any) -> str:
    """Returns a name such as "12x64 prefix", for the forward and the backward operation."""
    variant = f"{head_count}x{qkv.shape[1] // 3 // head_count}"
    if prefix_kv is not None:
        variant += " prefix"
    if varlen.causal:
        variant += " causal"
    return variant


ATTENTION: Operation[[Tensor, VarlenMetadata, int, Tensor | None], AttentionOutput] = Operation(
    "attention", compute_reference, _get_kernels, _get_libraries, get_variant
)
