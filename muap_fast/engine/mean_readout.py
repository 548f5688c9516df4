"""The mean over each sequence's tokens, and the scaling of an output to length 1, each with its backward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.pooled_attention import POOLED_ATTENTION, POOLED_ATTENTION_BACKWARD
from muap_kernels.primitives.varlen import VarlenMetadata

MIN_LENGTH = 1e-12  # as in `F.normalize`


class TokenMean:
    """`output` is float32 [sequences, hidden_size], for `inputs` [tokens, hidden_size]."""

    def __init__(self, dispatcher: KernelDispatcher, inputs: Tensor, varlen: VarlenMetadata, head_count: int) -> None:
        # Under queries of zeros, attention weights all tokens equally. Only the first head is read, but the tower's
        # `head_count` selects a kernel that is already compiled.
        queries = inputs.new_zeros(varlen.sample_count, head_count, inputs.shape[1])
        self._dispatcher = dispatcher
        self._arguments = inputs, queries, varlen
        self._pooled = dispatcher(POOLED_ATTENTION, *self._arguments)
        self.output = self._pooled.average[:, 0].float()

    def backward(self, d_output: Tensor) -> Tensor:
        """Returns the gradient of `inputs`."""
        d_average = torch.zeros_like(self._pooled.average)
        d_average[:, 0] = d_output
        d_lse = torch.zeros_like(self._pooled.lse)
        d_inputs, _ = self._dispatcher(POOLED_ATTENTION_BACKWARD, *self._arguments, self._pooled, d_average, d_lse)
        return d_inputs


def backpropagate_normalization(inputs: Tensor, d_output: Tensor) -> Tensor:
    """Returns the gradient of `inputs` [sequences, size], given that of `F.normalize(inputs)`."""
    unit_vectors = F.normalize(inputs, dim=1)
    d_tangent = d_output - unit_vectors * (unit_vectors * d_output).sum(1, keepdim=True)
    return d_tangent / inputs.norm(dim=1, keepdim=True).clamp(min=MIN_LENGTH)
