"""Computes a `PromptAttention` on packed tokens, forward and backward."""

from dataclasses import replace

import torch
from torch import Tensor

from muap_fast.model.dense import PromptAttention
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.case_sum import CASE_SUM
from muap_kernels.ops.pooled_attention import POOLED_ATTENTION, POOLED_ATTENTION_BACKWARD
from muap_kernels.primitives.varlen import VarlenMetadata


class PromptAttentionPass:
    """One pass over `tokens` [input tokens, hidden_size], whose sequences `varlen` delimits."""

    def __init__(
        self, dispatcher: KernelDispatcher, attention: PromptAttention, tokens: Tensor, varlen: VarlenMetadata
    ) -> None:
        self._dispatcher = dispatcher
        self._projection = attention.projection
        self._query_count = attention.queries.shape[1]
        self._table_index = varlen.table_index
        queries = attention.queries.to(tokens.dtype).index_select(0, varlen.table_index)
        self._arguments = tokens, queries, varlen
        self._output = dispatcher(POOLED_ATTENTION, *self._arguments)

    def condition_prompts(self, prompts: Tensor, varlen: VarlenMetadata) -> tuple[Tensor, VarlenMetadata]:
        """Returns `prompts` [entries, length, hidden_size] with an entry for each sequence, and `varlen` for those."""
        sequence_prompts = prompts.index_select(0, self._table_index)
        sequence_prompts[:, -self._query_count :].add_(self._output.average.float() @ self._projection.T)
        table_index = torch.arange(len(sequence_prompts), dtype=torch.int32, device=prompts.device)
        return sequence_prompts, replace(varlen, table_index=table_index)

    def add_gradients(self, d_sequence_prompts: Tensor, gradients: PromptAttention) -> None:
        """`d_sequence_prompts` is the gradient of the prompts that `condition_prompts` returned."""
        average = self._output.average
        d_projected = d_sequence_prompts[:, -self._query_count :].flatten(0, 1).float()
        gradients.projection.add_(d_projected.T @ average.flatten(0, 1).float())
        d_average = (d_projected @ self._projection).to(average.dtype).view_as(average)
        _, d_queries = self._dispatcher(
            POOLED_ATTENTION_BACKWARD, *self._arguments, self._output, d_average, torch.zeros_like(self._output.lse)
        )
        gradients.queries.add_(self._dispatcher(CASE_SUM, d_queries, self._table_index))
