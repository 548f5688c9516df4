"""A stack of frozen transformer layers, as plain data.

Each LayerNorm's scale and shift are folded into the Linear that follows it, so the kernels normalize without weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.config.model import Projection
from muap_fast.modalities.modality import Modality
from muap_kernels.primitives.weights import FrozenLinear

ATTENTION_INPUTS: tuple[Projection, ...] = ("query", "key", "value")
ATTENTION_SUBLAYER, MLP_SUBLAYER = range(2)


@dataclass(frozen=True)
class Layer:
    qkv: FrozenLinear
    out: FrozenLinear
    up: FrozenLinear  # with its activation
    down: FrozenLinear
    # float32 [sublayers, scale and shift, hidden_size]: the norms that are folded into `qkv` and `up`.
    norms: Tensor
    # A post-norm layer adds each sublayer's output to the output of its norm, and a pre-norm layer to the input.
    is_post_norm: bool = False
    module_names: Mapping[Projection, str] = field(default_factory=dict)  # in transformers' model, for peft's format
    # LayerScale, float32 [hidden_size], which is folded into "output" and "down". It scales their low-rank updates too.
    output_scales: Mapping[Projection, Tensor] = field(default_factory=dict)

    @cached_property
    def post_norms(self) -> Tensor | None:
        """`norms` in the weights' dtype for a post-norm layer, and otherwise None."""
        return self.norms.to(self.qkv.weight.dtype) if self.is_post_norm else None

    @cached_property
    def query_key_value(self) -> tuple[FrozenLinear, ...]:
        """The three parts of `qkv`, which share its memory."""
        assert self.qkv.bias is not None
        return tuple(map(FrozenLinear, self.qkv.weight.chunk(3), self.qkv.bias.chunk(3)))

    def get_linear(self, projection: Projection) -> FrozenLinear:
        if projection in ATTENTION_INPUTS:
            return self.query_key_value[ATTENTION_INPUTS.index(projection)]
        linears: Mapping[str, FrozenLinear] = {"output": self.out, "up": self.up, "down": self.down}
        return linears[projection]

    def get_folded_norm(self, projection: Projection) -> Tensor | None:
        """Returns the scale and shift [2, hidden_size] that are folded into `projection`, if a norm precedes it."""
        if projection in ATTENTION_INPUTS:
            return self.norms[ATTENTION_SUBLAYER]
        return self.norms[MLP_SUBLAYER] if projection == "up" else None

    def select_residual(self, sublayer: int, norm_input: Tensor, normalized: Tensor) -> Tensor:
        """Returns the tensor [tokens, hidden_size] that the output of `sublayer` is added to."""
        if self.post_norms is None:
            return norm_input
        scale, shift = self.post_norms[sublayer]
        return torch.addcmul(shift, normalized, scale)

    def backpropagate_residual(self, sublayer: int, d_residual: Tensor, d_normalized: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients [tokens, hidden_size] of the `norm_input` and `normalized` of `select_residual`.

        `d_normalized` is the part that came through the sublayer itself.
        """
        if self.post_norms is None:
            return d_residual, d_normalized
        scale, _ = self.post_norms[sublayer]
        return torch.zeros_like(d_residual), torch.addcmul(d_normalized, d_residual, scale)


@dataclass(frozen=True)
class Tower:
    """A transformer encoder. It implements `FeatureEncoder`."""

    fingerprint: str
    format: SequenceFormat
    modality_embeddings: Tensor  # [modalities, hidden_size], added after the dropout of the embeddings
    layers: tuple[Layer, ...]
    head_count: int
    epsilon: float  # of every LayerNorm
    final_norm: tuple[Tensor, Tensor] | None  # float32 scale and shift
    projection: nn.Linear | None = None  # float32, after the final norm
    takes_embeddings: bool = True  # Otherwise the input is the output of a frozen prefix, and gets no dropout.
    fusion_layer: int = 0  # With views, a token attends only to its own modality in the layers below this one.
    # The output continues with the mean over the tokens of each of these layers' normalized input. It has no gradient.
    tapped_layers: tuple[int, ...] = ()
    normalizes_output: bool = False  # whether the readout is scaled to length 1, after any projection
    frozen_reason: str | None = None  # why the kernels cannot run the model, if the tower therefore has no layers

    @property
    def name(self) -> str:
        """The name of its one modality, or "joint"."""
        return self.modalities[0].name if self.is_unimodal else "joint"

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return self.format.modalities

    @property
    def is_unimodal(self) -> bool:
        """Such a tower does not run for a sample that lacks its modality. Any other reads a placeholder there."""
        return len(self.modalities) == 1

    @property
    def hidden_size(self) -> int:
        return self.modality_embeddings.shape[1]

    @property
    def prompt_size(self) -> int:
        """How many columns of a prompt token it reads."""
        return self.hidden_size if self.layers else 0

    @property
    def readout_size(self) -> int:
        return self.projection.out_features if self.projection else self.hidden_size

    @property
    def output_size(self) -> int:
        return self.readout_size + len(self.tapped_layers) * self.hidden_size

    @property
    def depth(self) -> int:
        """The number of layers that a method can adapt, which excludes a pool."""
        return len(self.layers) - 1 if self.format.readout == "pool" else len(self.layers)

    def split_at_layer(self, layer_index: int) -> tuple["Tower", "Tower"]:
        """Returns the layers below `layer_index` as a tower that outputs every token, and the remaining layers."""
        prefix = replace(
            self,
            format=replace(self.format, readout="all"),
            layers=self.layers[:layer_index],
            final_norm=None,
            projection=None,
            normalizes_output=False,
            tapped_layers=(),
        )
        assert all(index >= layer_index for index in self.tapped_layers)
        tapped_layers = tuple(index - layer_index for index in self.tapped_layers)
        return prefix, replace(
            self, layers=self.layers[layer_index:], takes_embeddings=False, tapped_layers=tapped_layers
        )
