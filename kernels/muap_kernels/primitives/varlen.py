"""Locates each sample's tokens in a packed [tokens, hidden_size] matrix of variable-length samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

CASE_COUNT = 3  # the values of the missing mask: 0 is complete, 1 has the text missing, and 2 the image


@dataclass(frozen=True)
class VarlenMetadata:
    """The tensors are int32, are on the device, and start on a 16-byte boundary.

    Attributes:
        cu_seqlens: [samples + 1], the cumulative lengths. Sample i has the tokens `cu_seqlens[i]:cu_seqlens[i + 1]`.
        host_cu_seqlens: A copy of `cu_seqlens` on the host, for the references.
        max_seqlen: An upper bound on the length of a sample.
        table_index: [samples], each sample's entry in the prompt table.
        source_indices: [tokens], only at a layer that inserts prompts. It has each token's index in the concatenation
            of the layer's input tokens and all samples' prompt tokens. It is an arbitrary permutation, so prompts may
            be anywhere in a sample.
        causal: Whether a query attends only to the keys up to its own position.
    """

    cu_seqlens: Tensor
    host_cu_seqlens: np.ndarray
    max_seqlen: int
    table_index: Tensor
    source_indices: Tensor | None = None
    causal: bool = False

    @property
    def sample_count(self) -> int:
        return len(self.host_cu_seqlens) - 1

    def iter_sample_slices(self) -> Iterator[slice]:
        """Yields the slice of each sample's tokens."""
        return (slice(start, end) for start, end in pairwise(self.host_cu_seqlens.tolist()))


@triton.jit
def load_sample_range(cu_seqlens_ptr: tl.tensor, sample_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index of the sample's first token, and the sample's length."""
    sample_start = tl.load(cu_seqlens_ptr + sample_index)
    return sample_start, tl.load(cu_seqlens_ptr + sample_index + 1) - sample_start
