"""Attention, from a layer's normalized input [tokens, hidden_size] to the context before its output projection.

Each object is one forward pass, and holds what its backward pass needs. `prefix_kv` is
[entries, keys + values, hidden_size]: attention-level prompts, which every query can attend to.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.backbones.tower import ATTENTION_INPUTS, Layer
from muap_fast.engine.projection_dropout import ProjectionDropout
from muap_fast.engine.trainable_linear import TrainableLinear, is_trainable, write_gradients
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.attention import ATTENTION
from muap_kernels.ops.attention_backward import ATTENTION_BACKWARD
from muap_kernels.ops.linear import LINEAR
from muap_kernels.ops.pooled_attention import POOLED_ATTENTION, POOLED_ATTENTION_BACKWARD
from muap_kernels.ops.sample_scale import SAMPLE_SCALE
from muap_kernels.primitives.fp8 import Operand, QuantizedMatrix
from muap_kernels.primitives.varlen import VarlenMetadata


class FullAttention:
    """Every token is a query. `context` is [tokens, hidden_size]."""

    def __init__(
        self,
        dispatcher: KernelDispatcher,
        layer: Layer,
        inputs: Tensor,
        varlen: VarlenMetadata,
        head_count: int,
        prefix_kv: Tensor | None,
        dropout: ProjectionDropout | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._layer = layer
        self._inputs = inputs
        self._varlen = varlen
        self._dropout = dropout
        if dropout is None:
            qkv = dispatcher(LINEAR, inputs, layer.qkv)
        else:
            self._dropped_inputs = {name: dropout.drop_inputs(name, inputs) for name in ATTENTION_INPUTS}
            parts = [
                dispatcher(LINEAR, self._dropped_inputs[name], layer.get_linear(name)) for name in ATTENTION_INPUTS
            ]
            qkv = torch.cat(parts, dim=1)
        self._arguments = qkv, varlen, head_count, prefix_kv
        self._output = dispatcher(ATTENTION, *self._arguments)
        self.context = self._output.context

    def backward(self, d_context: Tensor, d_update: Operand, tail_length: int | None) -> tuple[Tensor, Tensor | None]:
        """Returns the gradients of the inputs and of each sequence's `prefix_kv`.

        With `tail_length`, the first covers only that many tokens at the end of each sequence, which may be 0.
        `d_update` is the gradient that `d_context` was computed from. If it is FP8, so is a full QKV gradient.
        """
        dispatcher = self._dispatcher
        fp8_scale = None
        if isinstance(d_update, QuantizedMatrix) and tail_length is None:
            assert d_update.row_norm is not None
            weight_norm = self._layer.out.transposed.max_row_norm
            fp8_scale = dispatcher(SAMPLE_SCALE, d_update.row_norm, weight_norm, self._varlen)
        is_adapted = is_trainable(self._layer.qkv)
        assert not (is_adapted and tail_length)
        computed_tail = None if is_adapted else tail_length  # A weight's gradient needs every token's gradient.
        d_qkv, d_prefix_kv = dispatcher(
            ATTENTION_BACKWARD, *self._arguments, self._output, d_context, computed_tail, fp8_scale
        )
        if self._dropout is None:
            write_gradients(self._layer.qkv, self._inputs, d_qkv)
        else:
            assert isinstance(d_qkv, Tensor)
            for name, projection in self._dropout.qkv.projections.items():
                projection.write_gradients(self._dropped_inputs[name], d_qkv)
        if tail_length == 0:
            return d_context[:0], d_prefix_kv
        return self._backpropagate_projections(d_qkv), d_prefix_kv

    def _backpropagate_projections(self, d_qkv: Operand) -> Tensor:
        if self._dropout is None:
            return self._dispatcher(LINEAR, d_qkv, self._layer.qkv.transposed)
        assert isinstance(d_qkv, Tensor)
        terms = []
        for name, d_outputs in zip(ATTENTION_INPUTS, d_qkv.chunk(3, dim=1), strict=True):
            d_inputs = self._dispatcher(LINEAR, d_outputs.contiguous(), self._layer.get_linear(name).transposed)
            terms.append(self._dropout.backpropagate_dropout(name, d_inputs))
        return terms[0].add_(terms[1]).add_(terms[2])


def _multiply_by_head(vectors: Tensor, weights: Tensor) -> Tensor:
    """Multiplies `vectors` [sequences, heads, m] by `weights` [heads, m, n], giving [sequences, heads, n]."""
    return (vectors.to(weights.dtype).transpose(0, 1) @ weights).transpose(0, 1).contiguous()


def _sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Sums over the sequences of `left` [sequences, heads, m] and `right` [sequences, heads, n]: [heads * m, n]."""
    return torch.einsum("shm,shn->hmn", left.float(), right.float()).flatten(0, 1)


class _PrefixSoftmax:
    """Merges attention over a sequence's tokens with attention over its prefix.

    The tokens count as one key, whose score is their log-sum-exp and whose value is their context.
    """

    def __init__(self, queries: Tensor, key_bias: Tensor, context: Tensor, lse: Tensor, prefix_kv: Tensor) -> None:
        prefix_keys, prefix_values = prefix_kv.float().unflatten(2, queries.shape[1:]).transpose(1, 2).chunk(2, dim=2)
        self._queries = queries
        # Both are [sequences, heads, 1 + prefix length, head size]. The tokens' scores omit the key bias, which does
        # not cancel against a prefix, so it serves as their key.
        self._keys = torch.cat([key_bias.float().expand_as(queries)[:, :, None], prefix_keys], dim=2)
        self._values = torch.cat([context[:, :, None], prefix_values], dim=2)
        scores = (self._keys * queries[:, :, None]).sum(3)
        scores[:, :, 0] += lse
        self._weights = scores.softmax(2)
        self.context = (self._weights[..., None] * self._values).sum(2)

    def backward(self, d_context: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the gradients of `queries`, `context`, `lse` and `prefix_kv`."""
        d_weights = (self._values * d_context[:, :, None]).sum(3)
        d_scores = self._weights * (d_weights - (self._weights * d_weights).sum(2, keepdim=True))
        d_queries = (d_scores[..., None] * self._keys).sum(2)
        d_keys = d_scores[..., None] * self._queries[:, :, None]
        d_values = self._weights[..., None] * d_context[:, :, None]
        d_prefix_kv = torch.cat([d_keys[:, :, 1:], d_values[:, :, 1:]], dim=2).transpose(1, 2).flatten(2).contiguous()
        return d_queries, d_values[:, :, 0], d_scores[:, :, 0], d_prefix_kv


class PooledAttention:
    """Only the token `query_tokens[i]` of sequence i is a query. `context` is [sequences, hidden_size].

    The query is multiplied by the key weights, the inputs are scored against the result and averaged, and only the
    average is multiplied by the value weights. No key or value is ever computed for a token.

    Under `dropout` the keys and the values have different inputs. Those are concatenated along the columns, so that
    the first half is scored and the average of the second half is used.
    """

    def __init__(
        self,
        dispatcher: KernelDispatcher,
        layer: Layer,
        inputs: Tensor,
        varlen: VarlenMetadata,
        head_count: int,
        prefix_kv: Tensor | None,
        dropout: ProjectionDropout | None,
        query_tokens: Tensor,
    ) -> None:
        self._dispatcher = dispatcher
        self._qkv = layer.qkv
        self._query_tokens = query_tokens
        self._query_linear, key_linear, value_linear = layer.query_key_value
        assert key_linear.bias is not None and value_linear.bias is not None
        self._key_weights = key_linear.weight.unflatten(0, (head_count, -1))  # [heads, head size, hidden_size]
        self._value_weights = value_linear.weight.unflatten(0, (head_count, -1))
        self._scale = self._key_weights.shape[1] ** -0.5

        self._query_inputs = inputs.index_select(0, query_tokens)
        self._dropout = None if dropout is None else dropout.select_query_tokens(query_tokens)
        if self._dropout is not None:
            self._query_inputs = self._dropout.drop_inputs("query", self._query_inputs)
        queries = dispatcher(LINEAR, self._query_inputs, self._query_linear)
        self._queries = queries.unflatten(1, (head_count, -1)).float() * self._scale
        absorbed_queries = _multiply_by_head(self._queries, self._key_weights)
        hidden_size = inputs.shape[1]
        if dropout is not None:
            inputs = torch.cat([dropout.drop_inputs("key", inputs), dropout.drop_inputs("value", inputs)], dim=1)
            absorbed_queries = F.pad(absorbed_queries, (0, hidden_size))
        self._arguments = inputs, absorbed_queries, varlen
        self._output = dispatcher(POOLED_ATTENTION, *self._arguments)
        self._average = self._output.average[..., -hidden_size:]
        context = _multiply_by_head(self._average, self._value_weights.mT).float()
        context = context + value_linear.bias.view(head_count, -1)
        self._prefix = None
        if prefix_kv is not None:
            key_bias = key_linear.bias.view(head_count, -1)
            sequence_prefixes = prefix_kv.index_select(0, varlen.table_index)
            self._prefix = _PrefixSoftmax(self._queries, key_bias, context, self._output.lse, sequence_prefixes)
            context = self._prefix.context
        self.context = context.flatten(1).to(inputs.dtype)

    def backward(self, d_context: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the gradients of the inputs and of each sequence's `prefix_kv`."""
        d_context = d_context.float().view_as(self._queries)
        d_prefix_kv = None
        if self._prefix is None:
            d_queries = torch.zeros_like(d_context)
            d_lse = torch.zeros_like(self._output.lse)
        else:
            d_queries, d_context, d_lse, d_prefix_kv = self._prefix.backward(d_context)
        d_average = _multiply_by_head(d_context, self._value_weights)
        dropout, hidden_size = self._dropout, d_average.shape[2]
        if dropout is not None:
            d_average = F.pad(d_average, (hidden_size, 0))
        d_inputs, d_absorbed_queries = self._dispatcher(
            POOLED_ATTENTION_BACKWARD, *self._arguments, self._output, d_average, d_lse
        )
        if dropout is not None:
            d_absorbed_queries = d_absorbed_queries[..., :hidden_size]
            d_key_inputs, d_value_inputs = d_inputs.chunk(2, dim=1)
            d_inputs = dropout.backpropagate_dropout("key", d_key_inputs)
            d_inputs = d_inputs + dropout.backpropagate_dropout("value", d_value_inputs)
        d_queries = (d_queries + _multiply_by_head(d_absorbed_queries, self._key_weights.mT)) * self._scale
        d_queries = d_queries.flatten(1).to(d_inputs.dtype)

        if isinstance(self._qkv, TrainableLinear):
            d_weights = [
                d_queries.float().T @ self._query_inputs.float(),
                _sum_outer_products(self._queries, d_absorbed_queries),
                _sum_outer_products(d_context, self._average),
            ]
            # The key bias adds the same amount to each token's score, as it would to their log-sum-exp.
            d_biases = [d_queries.float(), (self._queries * d_lse[..., None]).flatten(1), d_context.flatten(1)]
            self._qkv.write_weight_gradients(torch.cat(d_weights), torch.cat(d_biases, dim=1).sum(0))

        d_query_inputs = self._dispatcher(LINEAR, d_queries, self._query_linear.transposed)
        if dropout is not None:
            d_query_inputs = dropout.backpropagate_dropout("query", d_query_inputs)
        return d_inputs.index_add_(0, self._query_tokens, d_query_inputs), d_prefix_kv
