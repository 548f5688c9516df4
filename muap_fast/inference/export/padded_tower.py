"""A tower's forward pass on a padded batch, in plain PyTorch operators. The engine computes it on packed tokens.

Prompt tokens are inserted at the start of a sequence, so that the padding stays where it is. Position embeddings have
been added by then, so the order of tokens matters only in a causal tower, where the engine also puts prompts first.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.backbones.tower import ATTENTION_SUBLAYER, MLP_SUBLAYER, Layer, Tower
from muap_fast.batching.placement import PromptPlacement
from muap_fast.model.dense import PromptAttention
from muap_fast.model.encoder import TowerPlan
from muap_fast.model.parameters import TowerParameters
from muap_kernels.primitives.gelu import QUICK_GELU_FACTOR
from muap_kernels.primitives.weights import Activation, FrozenLinear

MASKED_SCORE = -1e9  # This is added to the attention score of a key that the query must not attend to.


def _apply_activation(values: Tensor, activation: Activation | None) -> Tensor:
    if activation == "quick_gelu":
        return values * (values * QUICK_GELU_FACTOR.value).sigmoid()
    return F.gelu(values, approximate="tanh" if activation == "gelu_tanh" else "none")


def _gather_tokens(hidden_states: Tensor, token_indices: Tensor) -> Tensor:
    """Returns [samples, 1, hidden_size]: each sample's token at `token_indices` [samples]."""
    return hidden_states.gather(1, token_indices[:, None, None].expand(-1, 1, hidden_states.shape[2]))


class _TransposedLinear(nn.Module):
    """Stores the weight as ONNX's MatMul takes it, so that onnxruntime does not transpose it at every load."""

    def __init__(self, linear: FrozenLinear) -> None:
        super().__init__()
        assert linear.bias is not None
        self.weight = nn.Buffer(linear.weight.cpu().T.contiguous())  # [input_size, output_size]
        self.bias = nn.Buffer(linear.bias.clone())  # `torch.cond` rejects buffers that share their storage.

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight + self.bias


class PaddedLayer(nn.Module):
    """One transformer layer of `tower`. An attention pool (`is_pool`) has no residual around its attention."""

    def __init__(self, tower: Tower, layer: Layer, is_pool: bool) -> None:
        super().__init__()
        self.head_count = tower.head_count
        self.head_size = tower.hidden_size // tower.head_count
        self.activation = layer.up.activation
        self.is_pool = is_pool
        # The norms' scales and shifts are folded into the linear layers, so this one keeps its identity weights.
        self.norm = nn.LayerNorm(tower.hidden_size, tower.epsilon, bias=False)
        self.post_norms = None if layer.post_norms is None else nn.Buffer(layer.post_norms)
        self.query, self.key, self.value = map(_TransposedLinear, layer.query_key_value)
        self.out = _TransposedLinear(layer.out)
        self.up = _TransposedLinear(layer.up)
        self.down = _TransposedLinear(layer.down)

    def _compute_residual(self, sublayer: int, hidden_states: Tensor, normalized: Tensor) -> Tensor:
        """Returns what the output of `sublayer` is added to. In a post-norm layer, that is the norm's output."""
        if self.post_norms is None:
            return hidden_states
        return normalized * self.post_norms[sublayer, 0] + self.post_norms[sublayer, 1]

    def _compute_attention(
        self, query_states: Tensor, key_states: Tensor, attention_bias: Tensor, prefix: Tensor | None
    ) -> Tensor:
        queries = self.query(query_states)
        keys = self.key(key_states)
        values = self.value(key_states)
        if prefix is not None:
            prefix_length = prefix.shape[1] // 2
            keys = torch.cat([prefix[:, :prefix_length], keys], 1)
            values = torch.cat([prefix[:, prefix_length:], values], 1)
            attention_bias = F.pad(attention_bias, (prefix_length, 0))
        head_shape = (self.head_count, self.head_size)
        queries = queries.unflatten(2, head_shape).permute(0, 2, 1, 3)  # [samples, heads, queries, head_size]
        keys = keys.unflatten(2, head_shape).permute(0, 2, 3, 1)  # [samples, heads, head_size, keys]
        values = values.unflatten(2, head_shape).permute(0, 2, 1, 3)  # [samples, heads, keys, head_size]
        weights = (queries @ keys * self.head_size**-0.5 + attention_bias).softmax(3)
        return self.out((weights @ values).permute(0, 2, 1, 3).flatten(2))

    def forward(
        self, hidden_states: Tensor, attention_bias: Tensor, prefix: Tensor | None, query_indices: Tensor | None
    ) -> Tensor:
        """Returns the output for `hidden_states` [samples, tokens, hidden_size].

        `attention_bias` broadcasts to [samples, heads, queries, tokens]. `prefix` [samples, 2 * length, hidden_size]
        holds additional keys and then their values. With `query_indices` [samples], only that token of each sample is
        a query, and the output is [samples, 1, hidden_size].
        """
        key_states = self.norm(hidden_states)
        query_states = key_states
        if query_indices is not None:
            hidden_states = _gather_tokens(hidden_states, query_indices)
            query_states = _gather_tokens(key_states, query_indices)
        attention_output = self._compute_attention(query_states, key_states, attention_bias, prefix)
        if self.is_pool:
            hidden_states = attention_output
        else:
            hidden_states = self._compute_residual(ATTENTION_SUBLAYER, hidden_states, query_states) + attention_output
        normalized = self.norm(hidden_states)
        mlp_output = self.down(_apply_activation(self.up(normalized), self.activation))
        return self._compute_residual(MLP_SUBLAYER, hidden_states, normalized) + mlp_output


class _PaddedPromptAttention(nn.Module):
    def __init__(self, attention: PromptAttention, prompt_length: int) -> None:
        super().__init__()
        self.queries = nn.Buffer(attention.queries.clone())
        self.projection = nn.Buffer(attention.projection.T.contiguous())
        self.unchanged_length = prompt_length - attention.queries.shape[1]

    def forward(self, hidden_states: Tensor, is_valid: Tensor, prompt_indices: Tensor) -> Tensor:
        """Returns what is added to the first prompted layer's prompts, [samples, prompt length, hidden_size]."""
        scores = self.queries.index_select(0, prompt_indices) @ hidden_states.transpose(1, 2)
        weights = (scores + torch.where(is_valid[:, None], 0.0, MASKED_SCORE)).softmax(2)
        return F.pad(weights @ hidden_states @ self.projection, (0, 0, self.unchanged_length, 0))


class PaddedTower(nn.Module):
    """The frozen prefix and the tower of `plan`, with the prompts of `parameters`."""

    def __init__(self, plan: TowerPlan, parameters: TowerParameters, placement: PromptPlacement) -> None:
        super().__init__()
        tower = plan.tower
        self.readout = tower.format.readout
        self.normalizes_output = tower.normalizes_output
        self.is_causal = tower.format.causal
        self.fusion_layer = tower.fusion_layer
        self.epsilon = tower.epsilon
        self.inserted_length = placement.inserted_length
        self.overwritten_length = placement.overwritten_length
        layers = [] if plan.frozen_prefix is None else list(plan.frozen_prefix.layers)
        self.prompt_layers = tuple(len(layers) + index for index in parameters.prompt_layers)
        self.tapped_layers = tuple(len(layers) + index for index in tower.tapped_layers)
        # [entries, prompted layers, prompt length, hidden_size]
        self.prompt_table = None if parameters.prompts is None else nn.Buffer(parameters.prompts.clone())
        self.prefix_depth = len(layers)
        self.prompt_attention = None
        if parameters.prompt_attention is not None:
            self.prompt_attention = _PaddedPromptAttention(parameters.prompt_attention, self.inserted_length)
        layers += tower.layers
        self.layers = nn.ModuleList(
            PaddedLayer(tower, layer, is_pool=self.readout == "pool" and index == len(layers) - 1)
            for index, layer in enumerate(layers)
        )
        self.final_norm: nn.Module = nn.Identity()
        if tower.final_norm is not None:
            scale, shift = tower.final_norm
            self.final_norm = nn.LayerNorm(tower.hidden_size, tower.epsilon)
            self.final_norm.load_state_dict({"weight": scale, "bias": shift})
        self.projection = deepcopy(tower.projection) or nn.Identity()

    def _find_readout_indices(self, is_valid: Tensor, prompt_token_count: int) -> Tensor:
        """Returns [samples]: the index of the token whose final state is the tower's output."""
        if self.readout == "last":
            return (torch.arange(is_valid.shape[1]) * is_valid).argmax(1)
        # A pool's query is a constant, so any token serves as its index.
        index = self.inserted_length - 1 if self.readout == "prompt" else prompt_token_count
        return torch.full((is_valid.shape[0],), index)

    def _find_visible_keys(self, layer_index: int, is_valid: Tensor, segment_ids: Tensor | None) -> Tensor:
        """Returns bool [samples, 1, queries or 1, tokens], which is True where a query attends to a key."""
        is_visible = is_valid[:, None, None]
        # The last layer of a causal tower has one query, the last token, which attends to every token.
        if self.is_causal and layer_index < len(self.layers) - 1:
            positions = torch.arange(is_valid.shape[1])
            is_visible = is_visible & (positions <= positions[:, None])
        if segment_ids is not None and layer_index < self.fusion_layer:
            is_visible = is_visible & (segment_ids[:, None, None] == segment_ids[:, None, :, None])
        return is_visible

    def forward(
        self, hidden_states: Tensor, is_valid: Tensor, prompt_indices: Tensor, segment_ids: Tensor | None = None
    ) -> Tensor:
        """Returns [samples, output_size] for the embeddings `hidden_states` [samples, tokens, hidden_size].

        `is_valid` [samples, tokens] is False for padding. `prompt_indices` [samples] selects each sample's entry of
        the prompt table. In the layers below the tower's `fusion_layer`, a token attends only to those with its value
        of `segment_ids` [samples, tokens]. Prompt tokens belong to segment 0.
        """
        prompt_token_count = 0
        layer_features = []
        for layer_index, layer in enumerate(self.layers):
            if self.prompt_attention is not None and layer_index == self.prefix_depth:
                prompt_offsets = self.prompt_attention(hidden_states, is_valid, prompt_indices)
            prefix = None
            if self.prompt_table is not None and layer_index in self.prompt_layers:
                prompts = self.prompt_table[:, layer_index - self.prompt_layers[0]].index_select(0, prompt_indices)
                is_first = layer_index == self.prompt_layers[0]
                if self.prompt_attention is not None and is_first:
                    prompts = prompts + prompt_offsets
                if self.overwritten_length and not is_first:
                    length = self.overwritten_length
                    hidden_states = torch.cat([prompts[:, :length], hidden_states[:, length:]], 1)
                elif self.inserted_length:
                    hidden_states = torch.cat([prompts, hidden_states], 1)
                    is_valid = F.pad(is_valid, (self.inserted_length, 0), value=True)
                    if segment_ids is not None:
                        segment_ids = F.pad(segment_ids, (self.inserted_length, 0))
                    prompt_token_count += self.inserted_length
                else:
                    prefix = prompts
            if layer.is_pool:  # Prompts are never pooled.
                hidden_states = hidden_states[:, prompt_token_count:]
                is_valid = is_valid[:, prompt_token_count:]
                prompt_token_count = 0
            if layer_index in self.tapped_layers:
                token_weights = is_valid.float() / is_valid.float().sum(1, keepdim=True)
                normalized = F.layer_norm(hidden_states, hidden_states.shape[2:], eps=self.epsilon)
                layer_features.append((token_weights[:, None] @ normalized)[:, 0])
            is_readout = layer_index == len(self.layers) - 1 and self.readout != "mean"
            query_indices = self._find_readout_indices(is_valid, prompt_token_count) if is_readout else None
            attention_bias = torch.where(self._find_visible_keys(layer_index, is_valid, segment_ids), 0.0, MASKED_SCORE)
            hidden_states = layer(hidden_states, attention_bias, prefix, query_indices)
        if self.readout == "mean":  # Prompts are never pooled.
            token_weights = is_valid[:, prompt_token_count:].float()
            token_weights = token_weights / token_weights.sum(1, keepdim=True)
            readout = (token_weights[:, None] @ self.final_norm(hidden_states[:, prompt_token_count:]))[:, 0]
        else:
            readout = self.final_norm(hidden_states[:, 0])
        readout = self.projection(readout)
        if self.normalizes_output:
            readout = F.normalize(readout, dim=1)
        return torch.cat([readout, *layer_features], 1)
