"""Counter-based dropout, in PyTorch and in Triton.

Whether an element is dropped is a hash of its token's key, the dropout site and its column. The backward pass therefore
recomputes the mask, and the mask does not depend on how samples are batched.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch.launching import Int

# The hash's constants are below 2³¹, so that torch's int32 and Triton's uint32 products have the same bits.
COUNTER_STRIDE = tl.constexpr(0x61C88647)
FIRST_MULTIPLIER = tl.constexpr(0x21F0AAAD)
SECOND_MULTIPLIER = tl.constexpr(0x735A2D97)


def _hash_inplace(words: Tensor) -> Tensor:
    """Applies `_hash_words` to int32 `words`. The masks clear the sign bits that an int32 shift copies."""
    words.bitwise_xor_((words >> 16).bitwise_and_(0xFFFF)).mul_(FIRST_MULTIPLIER.value)
    words.bitwise_xor_((words >> 15).bitwise_and_(0x1FFFF)).mul_(SECOND_MULTIPLIER.value)
    return words.bitwise_xor_((words >> 15).bitwise_and_(0x1FFFF))


@dataclass(frozen=True)
class Dropout:
    keys: Tensor  # int32 [tokens]. They are in device memory, so that a CUDA graph does not capture their values.
    site: int  # identifies this dropout among those of the model
    rate: float

    def compute_factors(self, column_count: int) -> Tensor:
        """Returns float32 [tokens, column_count]: 0 for a dropped element, and 1 / (1 - rate) for the others."""
        _, salt, threshold, scale = get_dropout_arguments(self)
        pair_indices = torch.arange((column_count + 1) // 2, dtype=torch.int32, device=self.keys.device)
        counters = _hash_inplace(self.keys ^ salt)[:, None] + pair_indices * COUNTER_STRIDE.value
        random_values = _hash_inplace(counters).view(torch.int16)[:, :column_count]
        return torch.where(random_values >= threshold - 2**15, scale, 0.0)


class DropoutArguments(NamedTuple):
    """A `Dropout` as a kernel takes it."""

    keys: Tensor | None  # None disables dropout
    salt: int  # derived from the site
    threshold: int  # the rate, in units of 2⁻¹⁶
    scale: float


NO_DROPOUT = DropoutArguments(keys=None, salt=0, threshold=0, scale=1.0)


def apply_dropout(values: Tensor, dropout: Dropout | None) -> Tensor:
    """`values` and the result are float32 [tokens, columns]."""
    return values if dropout is None else values * dropout.compute_factors(values.shape[1])


def get_dropout_scale(dropout: Dropout | None) -> float:
    return 1.0 if dropout is None else 1 / (1 - dropout.rate)


def get_dropout_arguments(dropout: Dropout | None) -> DropoutArguments:
    if dropout is None:
        return NO_DROPOUT
    salt = (dropout.site + 1) * FIRST_MULTIPLIER.value % 2**31
    return DropoutArguments(dropout.keys, salt, round(dropout.rate * 2**16), get_dropout_scale(dropout))


@triton.jit
def _hash_words(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * FIRST_MULTIPLIER
    words = (words ^ (words >> 15)) * SECOND_MULTIPLIER
    return words ^ (words >> 15)


@triton.jit
def compute_keep_mask(salted_keys: tl.tensor, pair_indices: tl.tensor, threshold: Int) -> tl.tensor:
    """Returns bool [tokens, 2 * pairs] for `salted_keys` [tokens, 1] and `pair_indices` [1, pairs].

    One 32-bit hash gives a 16-bit random value to each of two adjacent columns. The function is elementwise, so a Gluon
    kernel can call it.
    """
    key_hashes = _hash_words(salted_keys.to(tl.uint32, bitcast=True))
    words = _hash_words(key_hashes + pair_indices.to(tl.uint32) * COUNTER_STRIDE)
    # Each random value is moved to a word's upper half, where the lower half cannot change the comparison.
    return tl.interleave(words << 16, words).to(tl.int32, bitcast=True) >= (threshold - 32768) << 16


@triton.jit
def load_keep_mask(
    keys_ptr: tl.tensor,
    salt: Int,
    threshold: Int,
    token_indices: tl.tensor,
    token_count: Int,
    column_start: Int,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns bool [len(token_indices), BLOCK_N] for the columns from `column_start`, which must be even."""
    salted_keys = tl.load(keys_ptr + token_indices, mask=token_indices < token_count, other=0) ^ salt
    return compute_keep_mask(salted_keys[:, None], (column_start // 2 + tl.arange(0, BLOCK_N // 2))[None, :], threshold)
