"""The two sublayers of a transformer layer on packed tokens, each with its forward pass beside its backward pass.

The backward passes are written out instead of being left to autograd. A layer therefore saves only what it needs, the
lowest prompted layer computes gradients only for its prompt tokens, and gradients can pass between kernels in FP8.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from muap_fast.backbones.tower import ATTENTION_SUBLAYER, MLP_SUBLAYER, Layer
from muap_fast.engine.attention import FullAttention, PooledAttention
from muap_fast.engine.mean_readout import TokenMean
from muap_fast.engine.projection_dropout import ProjectionDropout
from muap_fast.engine.trainable_linear import is_trainable, write_gradients
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.linear import LINEAR
from muap_kernels.ops.mlp import MLP, MLP_BACKWARD
from muap_kernels.ops.prompt_input import PROMPT_INPUT, PROMPT_INPUT_BACKWARD
from muap_kernels.ops.residual_norm import RESIDUAL_NORM, RESIDUAL_NORM_BACKWARD, NormOutput
from muap_kernels.primitives.dropout import Dropout
from muap_kernels.primitives.fp8 import Operand
from muap_kernels.primitives.varlen import VarlenMetadata
from muap_kernels.primitives.weights import FrozenLinear


class HiddenState(NamedTuple):
    """The state between sublayers, `residual + dropout(update)`. The next norm's kernel does that addition."""

    residual: Tensor  # [tokens, hidden_size]
    update: Tensor | None


class HiddenStateGradient(NamedTuple):
    residual: Tensor
    update: Operand


def _project_output(
    dispatcher: KernelDispatcher, inputs: Tensor, linear: FrozenLinear, residual: Tensor, has_dropout: bool
) -> HiddenState:
    """Without dropout, the matrix product adds its result to `residual` itself."""
    if has_dropout:
        return HiddenState(residual, dispatcher(LINEAR, inputs, linear))
    return HiddenState(dispatcher(LINEAR, inputs, linear, residual), None)


def _scatter_tokens(values: Tensor, token_indices: Tensor, like: Tensor) -> Tensor:
    """Returns the gradient of `like.index_select(0, token_indices)`."""
    return torch.zeros_like(like).index_add_(0, token_indices, values)


@dataclass
class AttentionSublayer:
    """Inserts any prompts, normalizes, attends and projects. One object serves one micro-batch."""

    input_dispatcher: KernelDispatcher  # tuned for the number of input tokens
    output_dispatcher: KernelDispatcher  # tuned for the number of output tokens
    layer: Layer
    head_count: int
    epsilon: float
    varlen: VarlenMetadata  # after this layer's insertion
    attention_varlen: VarlenMetadata  # the same, or segments of it that do not attend to each other
    input_dropout: Dropout | None
    has_dropout: bool
    projection_dropout: ProjectionDropout | None
    prompts: Tensor | None  # [entries, prompt length, hidden_size]
    inserts_prompts: bool  # Otherwise any prompts are prefix keys and values.
    output_tokens: Tensor | None  # the only tokens that later layers need, or None for all
    is_readout: bool  # whether `output_tokens` has one token for each sequence
    is_pool: bool  # A pool is a readout without a residual connection.

    def forward(self, state: HiddenState) -> HiddenState:
        prefix_kv = None
        if self.prompts is not None and self.inserts_prompts:
            residual, self._normalized = self.input_dispatcher(
                PROMPT_INPUT, state.residual, state.update, self.input_dropout, self.epsilon, self.prompts, self.varlen
            )
        else:
            residual, self._normalized = self.input_dispatcher(
                RESIDUAL_NORM, state.residual, state.update, self.input_dropout, self.epsilon
            )
            if self.prompts is not None:
                prefix_kv = self.prompts.to(residual.dtype).contiguous()
        inputs = self._normalized.values
        residual = self.layer.select_residual(ATTENTION_SUBLAYER, residual, inputs)

        arguments = self.output_dispatcher, self.layer, inputs, self.attention_varlen, self.head_count, prefix_kv
        self._attention: FullAttention | PooledAttention
        if self.is_readout:
            assert self.output_tokens is not None
            self._attention = PooledAttention(*arguments, self.projection_dropout, self.output_tokens)
        else:
            self._attention = FullAttention(*arguments, self.projection_dropout)
        if self.output_tokens is not None:
            residual = residual.index_select(0, self.output_tokens)
        if self.is_pool:
            residual.zero_()
        return _project_output(self.output_dispatcher, self._get_context(), self.layer.out, residual, self.has_dropout)

    def average_normalized_inputs(self) -> Tensor:
        """Returns the mean over each sequence's tokens in the last `forward`, as float32 [sequences, hidden_size]."""
        return TokenMean(self.input_dispatcher, self._normalized.values, self.varlen, self.head_count).output

    def _get_context(self) -> Tensor:
        """Returns the input [output tokens, hidden_size] of the output projection."""
        if self.output_tokens is None or self.is_readout:
            return self._attention.context
        return self._attention.context.index_select(0, self.output_tokens)

    def _write_output_gradients(self, d_update: Operand) -> None:
        if is_trainable(self.layer.out):
            write_gradients(self.layer.out, self._get_context(), d_update)

    def _backpropagate_to_norm(
        self, d_state: HiddenStateGradient, tail_length: int | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the gradients of the residual, of the normalized inputs, and of each sequence's prefix.

        `tail_length` is as in `FullAttention.backward`. A readout ignores it.
        """
        d_residual, d_update = d_state
        inputs = self._normalized.values
        self._write_output_gradients(d_update)
        d_context = self.output_dispatcher(LINEAR, d_update, self.layer.out.transposed)
        if self.is_pool:
            d_residual = torch.zeros_like(inputs)
        elif self.output_tokens is not None:
            d_residual = _scatter_tokens(d_residual, self.output_tokens, inputs)
        if isinstance(self._attention, PooledAttention):
            return d_residual, *self._attention.backward(d_context)
        if self.output_tokens is not None:
            d_context = _scatter_tokens(d_context, self.output_tokens, inputs)
        return d_residual, *self._attention.backward(d_context, d_update, tail_length)

    def backward(self, d_state: HiddenStateGradient, quantize: bool) -> tuple[HiddenStateGradient, Tensor | None]:
        """Returns the gradients of the input state and of each sequence's prompts [sequences, length, hidden_size].

        With `quantize`, the gradient of the input's update is FP8.
        """
        d_residual, d_normalized, d_prefix_kv = self._backpropagate_to_norm(d_state, None)
        d_residual, d_normalized = self.layer.backpropagate_residual(ATTENTION_SUBLAYER, d_residual, d_normalized)
        normalized, dropout = self._normalized, self.input_dropout
        if self.prompts is None or not self.inserts_prompts:
            d_residual, d_update = self.input_dispatcher(
                RESIDUAL_NORM_BACKWARD, d_residual, d_normalized, normalized, dropout, quantize
            )
            return HiddenStateGradient(d_residual, d_update), d_prefix_kv
        prompt_length = self.prompts.shape[1]
        d_residual, d_update, d_prompts = self.input_dispatcher(
            PROMPT_INPUT_BACKWARD, d_residual, d_normalized, normalized, dropout, quantize, prompt_length, self.varlen
        )
        return HiddenStateGradient(d_residual, d_update), d_prompts

    def backpropagate_to_parameters(
        self, d_state: HiddenStateGradient, prompt_tokens: Tensor | None, last_segments: Tensor | None
    ) -> Tensor | None:
        """The backward pass of the lowest trainable layer, which returns only the gradient of the prompts.

        `prompt_tokens` and `last_segments` are sections of `PackedSequences`. The first is None unless this layer
        inserts prompts, and the second is None unless `attention_varlen` has segments.
        """
        trains_qkv = is_trainable(self.layer.qkv)
        if self.prompts is None and not trains_qkv:
            self._write_output_gradients(d_state.update)
            return None
        if prompt_tokens is None:
            tail_length = None if self.varlen.causal and not trains_qkv else 0
            return self._backpropagate_to_norm(d_state, tail_length)[2]

        assert self.prompts is not None
        prompt_length = self.prompts.shape[1]
        computes_tail = not (self.varlen.causal or self.is_readout or trains_qkv)
        d_residual, d_normalized, _ = self._backpropagate_to_norm(d_state, prompt_length if computes_tail else None)
        if not computes_tail:
            d_normalized = d_normalized.index_select(0, prompt_tokens)
        elif last_segments is not None:  # Every segment has a tail, but only a sequence's last one ends in its prompt.
            d_normalized = d_normalized.index_select(0, last_segments)
        d_residual, d_normalized = self.layer.backpropagate_residual(
            ATTENTION_SUBLAYER, d_residual.index_select(0, prompt_tokens), d_normalized
        )
        normalized = NormOutput(*(tensor.index_select(0, prompt_tokens) for tensor in self._normalized))
        d_prompts, _ = self.input_dispatcher(RESIDUAL_NORM_BACKWARD, d_residual, d_normalized, normalized, None, False)
        return d_prompts.unflatten(0, (-1, prompt_length))


@dataclass
class MlpSublayer:
    """Normalizes, projects up, applies the GELU and projects down. One object serves one micro-batch."""

    dispatcher: KernelDispatcher
    layer: Layer
    epsilon: float
    input_dropout: Dropout | None
    activation_dropout: Dropout | None
    saves_gelu_grad: bool  # for a backward pass

    def forward(self, state: HiddenState) -> HiddenState:
        residual, self._normalized = self.dispatcher(
            RESIDUAL_NORM, state.residual, state.update, self.input_dropout, self.epsilon
        )
        inputs = self._normalized.values
        residual = self.layer.select_residual(MLP_SUBLAYER, residual, inputs)
        activations, self._gelu_grad = self.dispatcher(
            MLP, inputs, self.layer.up, self.activation_dropout, self.saves_gelu_grad
        )
        self._activations = activations if self.saves_gelu_grad and is_trainable(self.layer.down) else None
        has_dropout = self.activation_dropout is not None
        return _project_output(self.dispatcher, activations, self.layer.down, residual, has_dropout)

    def backward(self, d_state: HiddenStateGradient, quantize: bool) -> HiddenStateGradient:
        """Returns the gradient of the input state. With `quantize`, that of its update is FP8."""
        assert self._gelu_grad is not None
        d_residual, d_update = d_state
        if self._activations is not None:
            write_gradients(self.layer.down, self._activations, d_update)
            self._activations = None  # This frees them before a gradient of the same size is allocated.
        d_pre_activations = self.dispatcher(
            MLP_BACKWARD, d_update, self.layer.down.transposed, self._gelu_grad, self.activation_dropout
        )
        write_gradients(self.layer.up, self._normalized.values, d_pre_activations)
        d_normalized = self.dispatcher(LINEAR, d_pre_activations, self.layer.up.transposed)
        d_residual, d_normalized = self.layer.backpropagate_residual(MLP_SUBLAYER, d_residual, d_normalized)
        gradients = self.dispatcher(
            RESIDUAL_NORM_BACKWARD, d_residual, d_normalized, self._normalized, self.input_dropout, quantize
        )
        return HiddenStateGradient(*gradients)
