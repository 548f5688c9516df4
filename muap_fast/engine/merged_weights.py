"""Adds low-rank and dense updates to copies of a tower's weights, so that the usual kernels run the adapted layers.

The copies are overwritten in place, once for each value of the factors. Their addresses never change, so CUDA graphs
and TMA descriptors stay valid. All layers of a tower are merged by the same batched launches.

Where launches cost nothing, as on a CPU, all layers can instead share one copy. A layer's factors are then merged
before its forward pass and again before its backward pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from muap_fast.backbones.tower import ATTENTION_INPUTS, Layer, Tower
from muap_fast.config.model import Projection
from muap_fast.engine.dense_weights import DenseLinear, build_dense_linear
from muap_fast.engine.merged_linear import FoldedFactors, MergedLinear, SharedLinear, WeightBuffer
from muap_fast.engine.trainable_linear import TrainableLinear
from muap_fast.model.encoder import Encoder, FactorSlot, TowerPlan
from muap_fast.model.parameters import EncoderParameters

# By field of `Layer`: the projections whose outputs that Linear concatenates.
PROJECTIONS_BY_LINEAR: Mapping[str, tuple[Projection, ...]] = {
    "qkv": ATTENTION_INPUTS,
    "out": ("output",),
    "up": ("up",),
    "down": ("down",),
}

type WeightBuffers = dict[tuple[str, torch.Size], WeightBuffer]  # by field of `Layer`, and the weight's shape


class _LinearStack:
    """The Linear `name` of each of `layers` that has factors in `slots`. Each tensor has a leading axis of layers.

    A layer's rank is the sum of its slots' ranks, padded with zeros to the largest such sum.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        name: str,
        slots: Sequence[FactorSlot],
        needs_contiguous: bool,
        buffers: WeightBuffers | None,
    ) -> None:
        self.name = name
        self._projections = PROJECTIONS_BY_LINEAR[name]
        self._slots_by_layer: dict[int, list[FactorSlot]] = {}
        for slot in slots:
            self._slots_by_layer.setdefault(slot.layer, []).append(slot)
        frozen_linears = [getattr(layers[index], name) for index in self._slots_by_layer]
        self._frozen_weights = [linear.weight for linear in frozen_linears]
        self._frozen_biases = torch.stack([linear.bias for linear in frozen_linears])
        self._weights = torch.stack(self._frozen_weights) if buffers is None else None
        self._biases = self._frozen_biases.clone()
        norms = [layers[index].get_folded_norm(self._projections[0]) for index in self._slots_by_layer]
        existing_norms = [norm for norm in norms if norm is not None]
        # The scales and the shifts, each float32 [layers, 1, input size].
        self._norms = torch.stack(existing_norms).chunk(2, dim=1) if existing_norms else None
        scales = [layers[index].output_scales.get(self._projections[0]) for index in self._slots_by_layer]
        existing_scales = [scale for scale in scales if scale is not None]
        self._output_scales = torch.stack(existing_scales)[:, None] if existing_scales else None

        self._rank = max(sum(slot.rank for slot in layer_slots) for layer_slots in self._slots_by_layer.values())
        self._factors = self._allocate_factors()
        self._gradients = self._allocate_factors()
        self.value_count = self._factors.a.numel() + self._factors.b_transposed.numel()
        self.linears_by_layer: dict[int, MergedLinear] = {}
        for index, (layer_index, frozen) in enumerate(zip(self._slots_by_layer, frozen_linears, strict=True)):
            fields: dict[str, Any] = {
                "bias": self._biases[index],
                "activation": frozen.activation,
                "factors": self._factors.select_layer(index),
                "gradients": self._gradients.select_layer(index),
                "needs_contiguous": needs_contiguous,
            }
            if self._weights is not None:
                self.linears_by_layer[layer_index] = MergedLinear(self._weights[index], **fields)
                continue
            assert buffers is not None
            buffer = buffers.setdefault((name, frozen.weight.shape), WeightBuffer(torch.empty_like(frozen.weight)))
            self.linears_by_layer[layer_index] = SharedLinear(
                buffer.values, frozen_weight=frozen.weight, buffer=buffer, **fields
            )

    def _allocate_factors(self) -> FoldedFactors:
        layer_count, prototype = len(self._frozen_weights), self._frozen_weights[0]
        output_size, input_size = prototype.shape
        return FoldedFactors(
            a=prototype.new_zeros(layer_count, self._rank, input_size),
            a_bias=None if self._norms is None else prototype.new_zeros(layer_count, self._rank),
            b_transposed=prototype.new_zeros(layer_count, self._rank, output_size),
        )

    def _split_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns views of `values` [value_count] as A and as B transposed."""
        a, b_transposed = values.tensor_split([self._factors.a.numel()])
        return a.view(self._factors.a.shape), b_transposed.view(self._factors.b_transposed.shape)

    def compute_source_indices(self) -> Tensor:
        """Returns int32 [value_count] on the CPU: each value's index in `EncoderParameters.low_rank`, or -1 for 0."""
        indices = torch.full((self.value_count,), -1, dtype=torch.int32)
        a_indices, b_indices = self._split_values(indices)
        input_size = a_indices.shape[2]
        b_indices_by_projection = dict(zip(self._projections, b_indices.chunk(len(self._projections), 2), strict=True))
        for index, slots in enumerate(self._slots_by_layer.values()):
            rank_offset = 0
            for _, projection, offset, rank in slots:
                ranks = slice(rank_offset, rank_offset + rank)
                b_block = b_indices_by_projection[projection][index, ranks]
                b_offset = offset + rank * input_size
                a_indices[index, ranks] = torch.arange(offset, b_offset).view(rank, input_size)
                b_block.copy_(torch.arange(b_offset, b_offset + b_block.numel()).view(-1, rank).T)
                rank_offset += rank
        return indices

    def merge_factors(self, values: Tensor) -> None:
        """`values` is float32 [value_count]."""
        a, b_transposed = self._split_values(values)
        if self._output_scales is not None:
            b_transposed = b_transposed * self._output_scales
        factors = self._factors
        factors.b_transposed.copy_(b_transposed)
        if self._norms is None:
            factors.a.copy_(a)
        else:
            assert factors.a_bias is not None
            scales, shifts = self._norms
            torch.mul(a, scales, out=factors.a)
            a_bias = (a * shifts).sum(2)
            factors.a_bias.copy_(a_bias)
            torch.add(self._frozen_biases, (b_transposed * a_bias[..., None]).sum(1), out=self._biases)
        if self._weights is not None:
            torch.stack(self._frozen_weights, out=self._weights)
            self._weights.baddbmm_(factors.b_transposed.mT, factors.a)

    def unfold_gradients(self) -> list[Tensor]:
        """Returns the gradient of the `values` of `merge_factors`, in two flat float32 parts."""
        d_a, d_a_bias, d_b_transposed = self._gradients
        if self._norms is not None:
            assert d_a_bias is not None
            scales, shifts = self._norms
            d_a = (d_a * scales).addcmul_(d_a_bias[..., None], shifts)
        if self._output_scales is not None:
            d_b_transposed = d_b_transposed * self._output_scales
        return [d_a.float().flatten(), d_b_transposed.float().flatten()]


def _build_dense_linears(plan: TowerPlan, needs_contiguous: bool) -> dict[tuple[int, str], DenseLinear]:
    """Returns the Linears that have weight updates, by layer index and field of `Layer`."""
    linears = {}
    for layer_index, layer in enumerate(plan.tower.layers):
        for name, projections in PROJECTIONS_BY_LINEAR.items():
            slots_by_projection = {
                target.projection: slots
                for target, slots in plan.dense_layout.updates.items()
                if target.layer == layer_index and target.projection in projections
            }
            if slots_by_projection:
                frozen = getattr(layer, name)
                linears[layer_index, name] = build_dense_linear(layer, frozen, slots_by_projection, needs_contiguous)
    return linears


class MergedTower:
    """`tower` is that of `plan`, with a `TrainableLinear` in place of each Linear that has factors or updates."""

    def __init__(self, plan: TowerPlan, needs_contiguous: bool = True, buffers: WeightBuffers | None = None) -> None:
        """With `buffers`, which it adds to, each Linear with factors is a `SharedLinear`."""
        self._stacks: list[_LinearStack] = []
        for name, projections in PROJECTIONS_BY_LINEAR.items():
            if slots := [slot for slot in plan.factor_slots if slot.projection in projections]:
                self._stacks.append(_LinearStack(plan.tower.layers, name, slots, needs_contiguous, buffers))
        self._dense_linears = _build_dense_linears(plan, needs_contiguous)
        self._linears: dict[tuple[int, str], TrainableLinear] = dict(self._dense_linears)
        for stack in self._stacks:
            self._linears |= {(index, stack.name): linear for index, linear in stack.linears_by_layer.items()}

        layers = list(plan.tower.layers)
        for (layer_index, name), linear in self._linears.items():
            layers[layer_index] = replace(layers[layer_index], **{name: linear})  # type: ignore[arg-type]
        self.tower: Tower = replace(plan.tower, layers=tuple(layers)) if self._linears else plan.tower
        if not self._stacks:
            return

        # The value at `_flat_indices[i]` in `EncoderParameters.low_rank` is at `_stack_indices[i]` in the stacks.
        source_indices = torch.cat([stack.compute_source_indices() for stack in self._stacks])
        stack_indices = (source_indices >= 0).nonzero()[:, 0]
        device = plan.tower.modality_embeddings.device
        self._flat_indices = source_indices[stack_indices].to(device)
        self._stack_indices = stack_indices.to(device, torch.int32)

    def _merge_factors(self, low_rank: Tensor) -> None:
        value_counts = [stack.value_count for stack in self._stacks]
        values = low_rank.new_zeros(sum(value_counts))
        values.index_add_(0, self._stack_indices, low_rank.index_select(0, self._flat_indices))
        for stack, stack_values in zip(self._stacks, values.split(value_counts), strict=True):
            stack.merge_factors(stack_values)

    @torch.no_grad()
    def merge_parameters(self, parameters: EncoderParameters) -> None:
        """Overwrites the weights of `tower` with the frozen ones plus the updates in `parameters`."""
        if self._stacks:
            self._merge_factors(parameters.low_rank)
        for dense_linear in self._dense_linears.values():
            dense_linear.merge_updates(parameters.dense)
        for (layer_index, name), linear in self._linears.items():
            if isinstance(linear, SharedLinear):
                linear.buffer.release_owner()
                continue
            linear.refresh_copies()
            if name == "qkv":
                for part in self.tower.layers[layer_index].query_key_value:
                    part.refresh_copies()

    def add_gradients(self, gradients: EncoderParameters) -> None:
        """Adds the gradients of the last backward pass through `tower` to `gradients`."""
        if self._stacks:
            values = torch.cat([part for stack in self._stacks for part in stack.unfold_gradients()])
            gradients.low_rank.index_add_(0, self._flat_indices, values.index_select(0, self._stack_indices))
        for linear in self._dense_linears.values():
            linear.add_gradients(gradients.dense)


class MergedWeights:
    """A `MergedTower` for each tower of `encoder`. Only the CPU's libraries do not need contiguous weights."""

    def __init__(self, encoder: Encoder, needs_contiguous: bool = True, shares_memory: bool = False) -> None:
        assert not (shares_memory and needs_contiguous), "a contiguous transpose would be one more copy in each layer"
        buffers: WeightBuffers | None = {} if shares_memory else None
        self.towers = tuple(MergedTower(plan, needs_contiguous, buffers) for plan in encoder.plans)
        self._merged: EncoderParameters | None = None

    def merge_parameters(self, parameters: EncoderParameters) -> None:
        """Does nothing if the updates are the tensor objects of the previous call, so callers must not modify them."""
        merged = self._merged
        if merged is not None and parameters.low_rank is merged.low_rank and parameters.dense is merged.dense:
            return
        self.invalidate_merge()  # An interrupted merge leaves weights that match no tensor.
        for tower in self.towers:
            tower.merge_parameters(parameters)
        self._merged = parameters

    def invalidate_merge(self) -> None:
        """Makes the next `merge_parameters` take effect, whatever its argument is."""
        self._merged = None
