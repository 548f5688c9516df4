"""The block sizes, launcher and Triton functions that the forward and backward attention kernels share.

Each program processes one block of tokens of one head and sample: its program ids are the block, head and sample.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import Int, cdiv, launch_kernel
from muap_kernels.dispatch.operation import Implementations
from muap_kernels.primitives.varlen import VarlenMetadata

LOG2_E = tl.constexpr(1.4426950408889634)


class AttentionConfig(NamedTuple):
    BLOCK_M: int  # the tokens of one program: queries, or keys in the kernel for dk and dv
    BLOCK_N: int  # the tokens of one loop iteration: keys, or queries in the kernel for dk and dv
    num_warps: int
    num_stages: int

    @property
    def name(self) -> str:
        """The implementation's name in the autotune cache."""
        return f"triton-{self.BLOCK_M}x{self.BLOCK_N}-w{self.num_warps}-s{self.num_stages}"


# Samples have about 160 to 340 tokens. At those lengths, large blocks waste more at a sample's end than they gain.
HOPPER = AttentionConfig(64, 32, num_warps=4, num_stages=3)  # the fastest in every call on an H200
TENSOR_CORES = (HOPPER, AttentionConfig(64, 64, num_warps=4, num_stages=2))
NO_TENSOR_CORES = AttentionConfig(32, 32, num_warps=4, num_stages=1)
INTERPRETER = AttentionConfig(128, 128, num_warps=4, num_stages=1)


def _select_configs(qkv: Tensor, varlen: VarlenMetadata) -> tuple[AttentionConfig, ...]:
    if hardware.INTERPRETED:
        return (INTERPRETER,)
    if not hardware.has_tensor_cores_for(qkv.dtype):
        return (NO_TENSOR_CORES,)
    # With a causal mask the wider block spills registers on Ampere. Causal samples are short texts in any case.
    if hardware.get_hardware().capability == hardware.HOPPER_CAPABILITY or varlen.causal:
        return (HOPPER,)
    return TENSOR_CORES


def bind_configs[R](launcher: Callable[..., R], qkv: Tensor, varlen: VarlenMetadata) -> Implementations[R]:
    """Returns `launcher` bound to each config that supports this device and these operands."""
    return {config.name: partial(launcher, config=config) for config in _select_configs(qkv, varlen)}


def launch_per_head(
    kernel: Any,
    config: AttentionConfig,
    max_length: int,
    qkv: Tensor,
    varlen: VarlenMetadata,
    head_count: int,
    prefix_kv: Tensor | None,
    *kernel_arguments: Any,
) -> None:
    """Launches one program of `kernel` for each block of `max_length` tokens, each head and each sample.

    The blocks of one head are adjacent in the grid, so they share the L2 cache. `kernel_arguments` are the kernel's
    arguments after `prefix_length`.
    """
    token_count, qkv_size = qkv.shape
    hidden_size = qkv_size // 3
    entry_stride = 0
    prefix_length = 0
    if prefix_kv is not None:
        entry_stride = prefix_kv.stride(0)
        prefix_length = prefix_kv.shape[1] // 2
    grid = (cdiv(max_length, config.BLOCK_M), head_count, varlen.sample_count)
    launch_kernel(
        kernel,
        grid,
        qkv,
        varlen.cu_seqlens,
        varlen.table_index,
        token_count,
        prefix_kv,
        entry_stride,
        prefix_length,
        *kernel_arguments,
        HIDDEN_SIZE=hidden_size,
        HEAD_DIM=hidden_size // head_count,
        BLOCK_M=config.BLOCK_M,
        BLOCK_N=config.BLOCK_N,
        CAUSAL=varlen.causal,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


@triton.constexpr_function
def pad_dot_size(size: int) -> int:
    """Rounds `size` up to a length that `tl.dot` accepts: a power of two that is at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load_head(
    head_ptr: tl.tensor, positions: tl.tensor, length: Int, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Loads one head of the tokens at `positions`, which are STRIDE elements apart.

    The result is [len(positions), pad_dot_size(HEAD_DIM)], with zeros from position `length` and column HEAD_DIM on.
    """
    column_indices = tl.arange(0, pad_dot_size(HEAD_DIM))[None, :]
    mask = (positions < length)[:, None] & (column_indices < HEAD_DIM)
    return tl.load(head_ptr + positions[:, None] * STRIDE + column_indices, mask=mask, other=0.0)


@triton.jit
def store_head(
    head_ptr: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    position_mask: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Stores the first HEAD_DIM columns of `values` for those `positions` that `position_mask` selects."""
    column_indices = tl.arange(0, values.shape[1])[None, :]
    pointers = head_ptr + positions[:, None] * STRIDE + column_indices
    tl.store(pointers, values, mask=position_mask[:, None] & (column_indices < HEAD_DIM))


@triton.jit
def count_visible_keys(key_count: Int, BLOCK_M: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tensor:
    """Returns how many of the keys this program's queries attend to. A causal mask hides every later block."""
    return tl.minimum(key_count, (tl.program_id(0) + 1) * BLOCK_M) if CAUSAL else key_count


@triton.jit
def compute_key_mask(
    key_positions: tl.tensor, key_count: Int, BLOCK_M: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tensor:
    """Returns which of `key_positions` each of this program's queries attends to, broadcastable to [BLOCK_M, keys]."""
    mask = (key_positions < key_count)[None, :]
    if CAUSAL:
        mask &= key_positions[None, :] <= (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    return mask
