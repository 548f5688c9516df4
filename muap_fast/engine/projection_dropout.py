"""Dropout on the inputs of a layer's updated query, key and value projections, each with a mask of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from muap_fast.config.model import Projection
from muap_fast.engine.dense_weights import DenseLinear
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.offset_dropout import OFFSET_DROPOUT
from muap_kernels.primitives.dropout import Dropout


@dataclass(frozen=True)
class ProjectionDropout:
    """Inputs and gradients are [tokens, hidden_size]. Those of a projection without dropout are returned unchanged."""

    dispatcher: KernelDispatcher
    qkv: DenseLinear
    dropouts: Mapping[Projection, Dropout]  # for each of `qkv.projections`

    def select_query_tokens(self, token_indices: Tensor) -> "ProjectionDropout":
        """Returns the dropout for a query projection that reads only the tokens `token_indices`."""
        if "query" not in self.dropouts:
            return self
        query_dropout = replace(self.dropouts["query"], keys=self.dropouts["query"].keys.index_select(0, token_indices))
        return replace(self, dropouts={**self.dropouts, "query": query_dropout})

    def drop_inputs(self, projection: Projection, normalized: Tensor) -> Tensor:
        if projection not in self.dropouts:
            return normalized
        return self.dispatcher(OFFSET_DROPOUT, normalized, self.qkv.dropout_offset, self.dropouts[projection])

    def backpropagate_dropout(self, projection: Projection, d_inputs: Tensor) -> Tensor:
        if projection not in self.dropouts:
            return d_inputs
        return self.dispatcher(OFFSET_DROPOUT, d_inputs.contiguous(), None, self.dropouts[projection])
