"""The frozen towers of a model, with the layers that its method adapts. `engine` runs this description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from muap_fast.backbones.tower import Tower
from muap_fast.batching.features import FeatureSpec, get_feature_spec
from muap_fast.batching.placement import PromptPlacement
from muap_fast.config.model import PROJECTIONS, Projection
from muap_fast.errors import ConfigError
from muap_fast.model.dense import DenseLayout, PromptAttention
from muap_fast.model.low_rank import LowRankFactors, LowRankTarget
from muap_fast.model.parameters import EncoderParameters, TowerParameters
from muap_kernels.primitives.mlp_epilogue import get_gelu_grad_dtype


class FactorSlot(NamedTuple):
    """Locates the two factors of one projection in `EncoderParameters.low_rank`."""

    layer: int  # in `TowerPlan.tower`
    projection: Projection
    offset: int  # of A, which B follows
    rank: int


@dataclass(frozen=True)
class TowerPlan:
    """One tower, split into the layers that never change and those that a method adapts.

    The frozen prefix is a tower of the lowest layers. It is unrelated to the prefix keys and values of attention.
    """

    tower: Tower  # the layers that run at every step
    frozen_prefix: Tower | None  # the layers below those, if their output can be cached
    prompt_layers: range  # in `tower`
    factor_slots: tuple[FactorSlot, ...] = ()
    dense_layout: DenseLayout = DenseLayout()  # with only this tower's slots, and layers as in `tower`
    first_prompt_column: int = 0  # in the prompt table

    @cached_property
    def first_trainable_layer(self) -> int | None:
        """The lowest layer of `tower` that has prompts, low-rank factors or weight updates."""
        return min([*self.prompt_layers, *(layer for layer, _ in self._adapted_projections)], default=None)

    @property
    def _adapted_projections(self) -> list[tuple[int, Projection]]:
        """The layer and the name of each projection that has factors or a weight update."""
        factored = [(slot.layer, slot.projection) for slot in self.factor_slots]
        return factored + [(target.layer, target.projection) for target in self.dense_layout.updates]

    def select_parameters(self, parameters: EncoderParameters) -> TowerParameters:
        """Returns views, so that writing to them changes `parameters`."""
        prompts = attention = None
        if self.prompt_layers:
            prompts = parameters.prompt_table.narrow(3, self.first_prompt_column, self.tower.hidden_size)
        if slots := self.dense_layout.prompt_attention.get(self.tower.name):
            attention = PromptAttention(*(slot.select_view(parameters.dense) for slot in slots))
        return TowerParameters(prompts, self.prompt_layers, self.first_trainable_layer, attention)

    def get_saved_bytes_per_token(self) -> int:
        """Estimates the peak memory of a training pass.

        A layer saves two normalized inputs, the QKV, the context and the GELU's derivative. It also saves the input of
        a down projection that trains, and each projection's input that has dropout. One more layer is in flight.
        """
        layers = self.tower.layers
        if not layers:
            return self.tower.modality_embeddings.nbytes
        mlp_size = len(layers[0].up.weight)
        dtype = layers[0].up.weight.dtype
        attention_bytes = 6 * self.tower.hidden_size * dtype.itemsize
        layer_bytes = attention_bytes + mlp_size * get_gelu_grad_dtype(dtype).itemsize
        saving_layer_count = 1 if self.first_trainable_layer is None else len(layers) - self.first_trainable_layer
        updates = self.dense_layout.updates
        mlp_activation_count = 1 + sum(projection == "down" for _, projection in self._adapted_projections)
        dropped_input_count = len(updates) if self.dense_layout.weight_dropout else 0
        input_size = mlp_activation_count * mlp_size + dropped_input_count * self.tower.hidden_size
        return layer_bytes * saving_layer_count + attention_bytes + input_size * dtype.itemsize

    @cached_property
    def _layer_weight_count(self) -> int:
        return sum(self.tower.layers[0].get_linear(projection).weight.numel() for projection in PROJECTIONS)

    def count_flops(self, sequence_lengths: np.ndarray, placement: PromptPlacement) -> float:
        """Counts a training pass over sequences with these final lengths. The last layer is negligible."""
        if not self.tower.layers:
            return 0.0
        layer_indices = np.arange(len(self.tower.layers) - 1)
        inserting_layers = np.array(self.prompt_layers[: placement.insertion_count])
        later_token_counts = placement.inserted_length * (inserting_layers[None] > layer_indices[:, None]).sum(1)
        lengths = sequence_lengths[sequence_lengths > 0].astype(float) - later_token_counts[:, None]
        first_layer = self.first_trainable_layer
        has_backward = layer_indices >= (len(layer_indices) if first_layer is None else first_layer)
        linear_flops = 2 * (1 + has_backward) * self._layer_weight_count * lengths.sum(1)
        attention_flops = (4 + 8 * has_backward) * self.tower.hidden_size * (lengths * lengths).sum(1)
        return float((linear_flops + attention_flops).sum())


@dataclass(frozen=True)
class Encoder:
    """Maps a sample's token embeddings to its `Features`. `plans` has an entry for each tower of the backbone."""

    plans: tuple[TowerPlan, ...]
    placement: PromptPlacement
    encodes_placeholders: bool = False  # as in `PromptMethod`, if the towers are unimodal

    @cached_property
    def towers(self) -> tuple[Tower, ...]:
        """The layers that run at every step."""
        return tuple(plan.tower for plan in self.plans)

    @cached_property
    def frozen_prefixes(self) -> tuple[Tower, ...]:
        """One for each tower, or none if the backbone is not cacheable."""
        return tuple(plan.frozen_prefix for plan in self.plans if plan.frozen_prefix is not None)

    @cached_property
    def is_adapted(self) -> bool:
        """Whether anything trains inside the towers. Otherwise a sample's features never change."""
        return any(plan.first_trainable_layer is not None for plan in self.plans)

    @cached_property
    def feature_specs(self) -> tuple[FeatureSpec, ...]:
        """One for each tower, or for each view."""
        specs = []
        for tower in self.towers:
            view_specs = [FeatureSpec(view.name, view.modalities, tower.output_size) for view in tower.format.views]
            specs += view_specs or [get_feature_spec(tower)]
        return tuple(specs)

    def get_saved_bytes_per_token(self) -> int:
        return max(plan.get_saved_bytes_per_token() for plan in self.plans)

    def count_flops(self, sequence_lengths: np.ndarray) -> float:
        """Counts the useful arithmetic of a training pass, for the result of `Packer.get_sequence_lengths`."""
        total = 0.0
        inserted_length = self.placement.inserted_length
        for plan, lengths in zip(self.plans, np.split(sequence_lengths, len(self.plans)), strict=True):
            total += plan.count_flops(lengths.ravel(), self.placement)
            if plan.tower.fusion_layer:
                # Below the fusion layer, the two segments of the first view do not attend to each other.
                joint_lengths, first_lengths, second_lengths = lengths.astype(float)
                pair_count = 2 * float(((joint_lengths > 0) * (first_lengths - inserted_length) * second_lengths).sum())
                total -= 12 * plan.tower.hidden_size * plan.tower.fusion_layer * pair_count
        return total


def resolve_first_prompt_layer(first_layer: int, layer_count: int, depth: int) -> int:
    """Returns the index from 0 of `first_layer`, which counts from the end of the tower if it is negative."""
    index = first_layer if first_layer >= 0 else depth + first_layer
    if layer_count and not 0 <= index <= depth - layer_count:
        raise ConfigError(
            f"--prompt-layers {layer_count} from layer {first_layer} is more than the backbone's {depth} layers: "
            "lower that, or --first-prompt-layer"
        )
    return min(max(index, 0), depth - 1)


def _locate_factors(
    tower_name: str, factors: Mapping[LowRankTarget, LowRankFactors], prefix_depth: int
) -> tuple[FactorSlot, ...]:
    slots = []
    offset = 0
    for target, (a, b) in factors.items():
        if target.tower == tower_name:
            slots.append(FactorSlot(target.layer - prefix_depth, target.projection, offset, rank=len(a)))
        offset += a.numel() + b.numel()
    return tuple(slots)


def _select_dense_layout(tower_name: str, layout: DenseLayout, prefix_depth: int) -> DenseLayout:
    updates = {
        target._replace(layer=target.layer - prefix_depth): slots
        for target, slots in layout.updates.items()
        if target.tower == tower_name
    }
    attention = {name: slots for name, slots in layout.prompt_attention.items() if name == tower_name}
    return DenseLayout(updates, attention, layout.weight_dropout)


def plan_encoder(
    towers: Sequence[Tower],
    placement: PromptPlacement,
    first_prompt_layer: int,
    factors: Mapping[LowRankTarget, LowRankFactors],
    prefix_depths: Sequence[int] | None = None,
    *,
    dense_layout: DenseLayout,
    shares_prompts: bool,
    encodes_placeholders: bool,
) -> Encoder:
    """Splits each tower below its first adapted or tapped layer, or at `prefix_depths`, if all are unimodal.

    A method without prompts or factors splits at `first_prompt_layer`, to share the cache with one that has prompts.
    `shares_prompts` and `encodes_placeholders` are as in `PromptMethod`.
    """
    is_cacheable = all(tower.is_unimodal for tower in towers)
    plans = []
    for tower_index, tower in enumerate(towers):
        if not tower.layers:
            plans.append(TowerPlan(tower, tower.split_at_layer(0)[0], prompt_layers=range(0)))
            continue
        prompt_start = resolve_first_prompt_layer(first_prompt_layer, placement.layer_count, tower.depth)
        adapted_layers = [target.layer for target in (*factors, *dense_layout.updates) if target.tower == tower.name]
        if placement.layer_count:
            adapted_layers.append(prompt_start)
        frozen_prefix = None
        prefix_depth = 0
        if is_cacheable:
            prefix_depth = (
                prefix_depths[tower_index]
                if prefix_depths
                else min([*adapted_layers, *tower.tapped_layers], default=prompt_start)
            )
            frozen_prefix, tower = tower.split_at_layer(prefix_depth)
        prompt_layers = range(prompt_start - prefix_depth, prompt_start - prefix_depth + placement.layer_count)
        factor_slots = _locate_factors(tower.name, factors, prefix_depth)
        tower_layout = _select_dense_layout(tower.name, dense_layout, prefix_depth)
        first_column = 0 if shares_prompts else sum(other.prompt_size for other in towers[:tower_index])
        plans.append(TowerPlan(tower, frozen_prefix, prompt_layers, factor_slots, tower_layout, first_column))
    return Encoder(tuple(plans), placement, encodes_placeholders and is_cacheable)
