"""Runs one micro-batch through the layers of one tower, forward and backward."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.backbones.tower import ATTENTION_INPUTS, Tower
from muap_fast.batching.batch import PackedSequences
from muap_fast.batching.placement import PromptPlacement
from muap_fast.engine.dense_weights import DenseLinear
from muap_fast.engine.layer import AttentionSublayer, HiddenState, HiddenStateGradient, MlpSublayer
from muap_fast.engine.mean_readout import TokenMean, backpropagate_normalization
from muap_fast.engine.merged_linear import load_shared_weights
from muap_fast.engine.projection_dropout import ProjectionDropout
from muap_fast.engine.prompt_attention import PromptAttentionPass
from muap_fast.model.parameters import TowerParameters
from muap_fast.runtime.tracing import trace_range
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.case_sum import CASE_SUM
from muap_kernels.ops.residual_norm import RESIDUAL_NORM, RESIDUAL_NORM_BACKWARD
from muap_kernels.primitives.dropout import Dropout

DROPOUT_SITES_PER_TOWER = 1024
FIRST_PROJECTION_DROPOUT_SITE = 512  # within a tower's sites. Each layer has one for each of `ATTENTION_INPUTS`.


class DropoutSite(IntEnum):
    """Where a layer applies dropout. A mask depends on the token's key, the tower, the layer and this site."""

    INPUT = 0  # on the embeddings, or on the output of the previous layer's MLP
    ATTENTION_OUTPUT = 1
    ACTIVATION = 2


class TowerPass:
    """One pass of `sequences` through `tower`. The constructor runs the forward pass.

    `output` is float32 [sequences, output_size], or [tokens, hidden_size] under the readout "all". With `training`,
    the layers from `parameters.first_trainable_layer` on keep their activations for `backward`.
    `weight_dropout_rate` is `PromptMethod.weight_dropout`.
    """

    def __init__(
        self,
        tower: Tower,
        dispatcher: KernelDispatcher,
        sequences: PackedSequences,
        parameters: TowerParameters = TowerParameters(),  # noqa: B008 (it is immutable)
        placement: PromptPlacement = PromptPlacement(),  # noqa: B008
        *,
        tower_index: int = 0,
        dropout_rate: float = 0.0,
        weight_dropout_rate: float = 0.0,
        training: bool = False,
    ) -> None:
        self._tower = tower
        self._sequences = sequences
        self._parameters = parameters
        self._placement = placement
        self._dispatcher = dispatcher
        self._readout_dispatcher = dispatcher.with_token_count(1)
        self._dropout_rate = dropout_rate
        self._weight_dropout_rate = weight_dropout_rate
        self._first_dropout_site = tower_index * DROPOUT_SITES_PER_TOWER
        self._layer_features: list[Tensor] = []
        self._saved_layers: dict[int, tuple[AttentionSublayer, MlpSublayer]] = {}

        # The readout layer computes one token for each sequence. Under "all" and "mean" there is no such layer.
        self._readout_layer = len(tower.layers) - (tower.format.readout not in ("all", "mean"))
        self._is_averaged = tower.format.readout == "mean"
        self._output_dispatcher = dispatcher if self._is_averaged else self._readout_dispatcher
        self._readout_tokens = sequences["readout_tokens"]
        # A pool or a mean ignores prompts, so the layer before it discards their tokens after its attention.
        self._is_pooled = tower.format.readout in ("pool", "mean")
        self._prompt_removal_layer = self._readout_layer - 1 if self._is_pooled and placement.insertion_count else None

        insertion_counts = range(placement.insertion_count + 1)
        self._varlen_by_insertions = [sequences.get_varlen_metadata(count) for count in insertion_counts]
        self._segmented_varlen = sequences.get_segmented_varlen_metadata() if tower.fusion_layer else None
        if dropout_rate or weight_dropout_rate:
            self._keys_by_insertions = [sequences[f"dropout_keys {count}"] for count in insertion_counts]
        if dropout_rate:
            readout_layer_keys = self._keys_by_insertions[self._count_insertions(self._readout_layer)]
            self._readout_keys = readout_layer_keys.index_select(0, self._readout_tokens)
        self._overwriting_layers = parameters.prompt_layers[1:] if placement.overwritten_length else range(0)
        if self._overwriting_layers:
            self._overwritten_tokens = sequences["overwritten_tokens"].long()
        self._prompt_attention = None
        if parameters.prompt_attention is not None:
            self._prompt_attention = PromptAttentionPass(
                dispatcher, parameters.prompt_attention, sequences.hidden_states, self._varlen_by_insertions[0]
            )

        first_saved_layer = parameters.first_trainable_layer if training else None
        modality_embeddings = tower.modality_embeddings.index_select(0, sequences["modality_index"])
        state = HiddenState(modality_embeddings, sequences.hidden_states)
        del modality_embeddings  # so that the first layer can free it
        for layer_index in range(len(tower.layers)):
            with trace_range(f"layer {layer_index}"):
                is_saved = first_saved_layer is not None and layer_index >= first_saved_layer
                state = self._run_layer(layer_index, state, is_saved)
        self.output = self._compute_output(state)
        if self._layer_features:
            self.output = torch.cat([self.output, *self._layer_features], dim=1)

    def _count_insertions(self, layer_index: int, site: DropoutSite = DropoutSite.INPUT) -> int:
        """Returns how many insertions of prompts the sequences contain at that site."""
        if self._prompt_removal_layer is not None and (layer_index, site) > (self._prompt_removal_layer, 0):
            return 0
        prompted_layer_count = max(0, layer_index + 1 - self._parameters.prompt_layers.start)
        return min(prompted_layer_count, self._placement.insertion_count)

    def _get_dropout(self, layer_index: int, site: DropoutSite) -> Dropout | None:
        if not self._dropout_rate:
            return None
        if layer_index == 0 and site == DropoutSite.INPUT and not self._tower.takes_embeddings:
            return None
        if (layer_index, site) > (self._readout_layer, DropoutSite.INPUT):
            keys = self._readout_keys
        else:
            keys = self._keys_by_insertions[self._count_insertions(layer_index, site)]
        return Dropout(keys, self._first_dropout_site + layer_index * len(DropoutSite) + site, self._dropout_rate)

    def _get_projection_dropout(self, layer_index: int) -> ProjectionDropout | None:
        qkv = self._tower.layers[layer_index].qkv
        if not (self._weight_dropout_rate and isinstance(qkv, DenseLinear)):
            return None
        keys = self._keys_by_insertions[self._count_insertions(layer_index)]
        first_site = self._first_dropout_site + FIRST_PROJECTION_DROPOUT_SITE + layer_index * len(ATTENTION_INPUTS)
        dropouts = {
            name: Dropout(keys, first_site + ATTENTION_INPUTS.index(name), self._weight_dropout_rate)
            for name in qkv.projections
        }
        return ProjectionDropout(self._dispatcher, qkv, dropouts)

    def _overwrite_prompts(self, state: HiddenState, prompts: Tensor) -> None:
        """Overwrites tokens of `state` in place, from `prompts` [entries, prompt length, hidden_size]."""
        prompts = prompts[:, : self._placement.overwritten_length].to(state.residual.dtype)
        tokens = prompts.index_select(0, self._sequences["table_index"]).flatten(0, 1)
        state.residual.index_copy_(0, self._overwritten_tokens, tokens)
        if state.update is not None:
            state.update.index_fill_(0, self._overwritten_tokens, 0)

    def _backpropagate_overwrite(self, d_state: HiddenStateGradient) -> Tensor:
        """Returns each sequence's gradient [sequences, overwritten length, hidden_size], and zeroes it in `d_state`."""
        d_tokens = d_state.residual.index_select(0, self._overwritten_tokens)
        d_state.residual.index_fill_(0, self._overwritten_tokens, 0)
        if d_state.update is not d_state.residual:
            assert isinstance(d_state.update, Tensor)
            d_state.update.index_fill_(0, self._overwritten_tokens, 0)
        return d_tokens.unflatten(0, (-1, self._placement.overwritten_length))

    def _run_layer(self, layer_index: int, state: HiddenState, is_saved: bool) -> HiddenState:
        tower = self._tower
        layer = tower.layers[layer_index]
        load_shared_weights(layer)
        is_readout = layer_index == self._readout_layer
        output_dispatcher = self._readout_dispatcher if is_readout else self._dispatcher
        varlen = attention_varlen = self._varlen_by_insertions[self._count_insertions(layer_index)]
        if self._segmented_varlen is not None and layer_index < tower.fusion_layer:
            attention_varlen = self._segmented_varlen
        output_tokens = None
        if is_readout:
            output_tokens = self._readout_tokens
        elif layer_index == self._prompt_removal_layer:
            output_tokens = self._sequences["input_tokens"]
        prompts = self._parameters.get_layer_prompts(layer_index)
        if prompts is not None and layer_index in self._overwriting_layers:
            self._overwrite_prompts(state, prompts)
            prompts = None
        elif prompts is not None and self._prompt_attention and layer_index == self._parameters.prompt_layers.start:
            prompts, varlen = self._prompt_attention.condition_prompts(prompts, varlen)

        attention = AttentionSublayer(
            input_dispatcher=self._dispatcher,
            output_dispatcher=output_dispatcher,
            layer=layer,
            head_count=tower.head_count,
            epsilon=tower.epsilon,
            varlen=varlen,
            attention_varlen=attention_varlen,
            input_dropout=self._get_dropout(layer_index, DropoutSite.INPUT),
            has_dropout=self._dropout_rate > 0,
            projection_dropout=self._get_projection_dropout(layer_index),
            prompts=prompts,
            inserts_prompts=self._placement.inserted_length > 0,
            output_tokens=output_tokens,
            is_readout=is_readout,
            is_pool=is_readout and self._is_pooled,
        )
        mlp = MlpSublayer(
            dispatcher=output_dispatcher,
            layer=layer,
            epsilon=tower.epsilon,
            input_dropout=self._get_dropout(layer_index, DropoutSite.ATTENTION_OUTPUT),
            activation_dropout=self._get_dropout(layer_index, DropoutSite.ACTIVATION),
            saves_gelu_grad=is_saved,
        )
        if is_saved:
            self._saved_layers[layer_index] = attention, mlp
        state = attention.forward(state)
        if layer_index in tower.tapped_layers:
            self._layer_features.append(attention.average_normalized_inputs())
        return mlp.forward(state)

    def _compute_output(self, state: HiddenState) -> Tensor:
        tower = self._tower
        if tower.format.readout == "all":
            return state.residual if state.update is None else state.residual + state.update
        if tower.format.readout == "input":
            return self._sequences.hidden_states.index_select(0, self._readout_tokens).float()
        self._output_dropout = self._get_dropout(len(tower.layers), DropoutSite.INPUT)
        residual, self._normalized_output = self._output_dispatcher(
            RESIDUAL_NORM, state.residual, state.update, self._output_dropout, tower.epsilon
        )
        if tower.final_norm is None:
            return residual.float()
        normalized = self._normalized_output.values
        if self._is_averaged:
            self._mean = TokenMean(self._dispatcher, normalized, self._varlen_by_insertions[0], tower.head_count)
            normalized = self._mean.output
        scale, shift = tower.final_norm
        output = torch.addcmul(shift, normalized.float(), scale)
        self._readout = tower.projection(output) if tower.projection else output
        return F.normalize(self._readout, dim=1) if tower.normalizes_output else self._readout

    def _backpropagate_output(self, d_output: Tensor) -> HiddenStateGradient:
        tower = self._tower
        zeros = torch.zeros_like(self._normalized_output.values)
        if tower.normalizes_output:
            d_output = backpropagate_normalization(self._readout, d_output)
        if tower.projection:
            d_output = d_output @ tower.projection.weight
        if tower.final_norm is None:
            d_residual, d_normalized = d_output.type_as(zeros), zeros
        else:
            scale, _ = tower.final_norm
            d_residual, d_normalized = zeros, (d_output * scale).type_as(zeros)
        if self._is_averaged:
            d_normalized = self._mean.backward(d_normalized)
        gradients = self._output_dispatcher(
            RESIDUAL_NORM_BACKWARD, d_residual, d_normalized, self._normalized_output, self._output_dropout, False
        )
        return HiddenStateGradient(*gradients)

    def backward(self, d_output: Tensor, gradients: TowerParameters, fp8: bool) -> None:
        """Adds the prompts' gradients to `gradients`, and overwrites those of each `TrainableLinear` of the tower.

        It frees the activations, so it can run only once.
        """
        if not self._saved_layers:
            return
        d_state = self._backpropagate_output(d_output[:, : self._tower.readout_size].contiguous())
        for layer_index in sorted(self._saved_layers, reverse=True):
            with trace_range(f"layer {layer_index} backward"):
                d_state = self._backpropagate_layer(layer_index, d_state, gradients, fp8)

    def _backpropagate_layer(
        self, layer_index: int, d_state: HiddenStateGradient, gradients: TowerParameters, fp8: bool
    ) -> HiddenStateGradient:
        """Returns the gradient of the layer's input, except in the lowest trainable layer, where none is needed."""
        attention, mlp = self._saved_layers.pop(layer_index)
        load_shared_weights(attention.layer)
        d_state = mlp.backward(d_state, quantize=fp8 and attention.output_tokens is None)
        del mlp
        if self._saved_layers:
            d_state, d_sequence_prompts = attention.backward(d_state, quantize=fp8)
        else:
            has_prompt_tokens = attention.prompts is not None and attention.inserts_prompts
            d_sequence_prompts = attention.backpropagate_to_parameters(
                d_state,
                prompt_tokens=self._sequences["prompt_tokens"] if has_prompt_tokens else None,
                last_segments=None if self._segmented_varlen is None else self._sequences["last_segments"],
            )
        d_prompts = gradients.get_layer_prompts(layer_index)
        if d_prompts is None:
            return d_state
        if layer_index in self._overwriting_layers:
            d_sequence_prompts = self._backpropagate_overwrite(d_state)
            d_prompts = d_prompts[:, : self._placement.overwritten_length]
        assert d_sequence_prompts is not None
        self._add_prompt_gradients(d_sequence_prompts, d_prompts)
        if self._prompt_attention and layer_index == self._parameters.prompt_layers.start:
            assert gradients.prompt_attention is not None
            self._prompt_attention.add_gradients(d_sequence_prompts, gradients.prompt_attention)
        return d_state

    def _add_prompt_gradients(self, d_sequence_prompts: Tensor, d_prompts: Tensor) -> None:
        """Adds each sequence's gradient to that of its table entry in `d_prompts`, in a deterministic order."""
        table_index = self._varlen_by_insertions[0].table_index
        if self._placement.per_sample:  # Only padding sequences share an entry, and their gradients are zero.
            d_prompts.index_add_(0, table_index, d_sequence_prompts.float())
        else:
            d_prompts += self._dispatcher(CASE_SUM, d_sequence_prompts, table_index)
