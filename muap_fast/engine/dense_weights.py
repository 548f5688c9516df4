"""Adds dense updates to copies of a tower's weights, in place as `merged_weights` does, and unfolds their gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from muap_fast.backbones.tower import ATTENTION_INPUTS, Layer
from muap_fast.config.model import Projection
from muap_fast.engine.trainable_linear import TrainableLinear
from muap_fast.model.dense import UpdateSlots, divide_by_scale
from muap_kernels.primitives.weights import FrozenLinear


class UpdatedProjection(NamedTuple):
    """One projection of a `DenseLinear` that has an update. Each backward pass overwrites its two gradients."""

    rows: slice  # of the Linear's weight
    slots: UpdateSlots
    d_weight: Tensor  # [output size, input size], of the weight with its norm folded in
    d_bias: Tensor  # float32 [output size]

    def write_gradients(self, inputs: Tensor, d_outputs: Tensor) -> None:
        """`inputs` is [tokens, input size], and `d_outputs` is [tokens, the whole Linear's output size]."""
        d_outputs = d_outputs[:, self.rows]
        torch.mm(d_outputs.T, inputs, out=self.d_weight)
        torch.sum(d_outputs, 0, dtype=torch.float32, out=self.d_bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseLinear(TrainableLinear):
    """The Linear `frozen`, with dense updates of some of the projections whose outputs it concatenates."""

    frozen: FrozenLinear
    projections: Mapping[Projection, UpdatedProjection]
    norm: Tensor | None  # float32 [scale and shift, input size]: the norm that is folded into `frozen`
    dropout_offset: Tensor | None  # float32 [input size]: the `offset` of `OFFSET_DROPOUT` for that norm
    output_scale: Tensor | None  # float32 [output size]: the LayerScale that is folded into `frozen`

    def _scale_rows(self, values: Tensor) -> Tensor:
        """Applies `output_scale` to `values`, which is [output size] or [output size, input size]."""
        return values if self.output_scale is None else (values.t() * self.output_scale).t()

    def merge_updates(self, dense: Tensor) -> None:
        """Overwrites the weight and the bias with the frozen ones plus the updates in `EncoderParameters.dense`."""
        assert self.bias is not None and self.frozen.bias is not None
        for rows, slots, _, _ in self.projections.values():
            update = self._scale_rows(slots.weight.select_view(dense))
            bias = self.frozen.bias[rows].float()
            if slots.bias is not None:
                bias = bias + self._scale_rows(slots.bias.select_view(dense))
            if self.norm is None:
                torch.add(self.frozen.weight[rows], update, out=self.weight[rows])
            else:
                scale, shift = self.norm
                torch.addcmul(self.frozen.weight[rows], update, scale, out=self.weight[rows])
                bias = bias + (update * shift).sum(1)
            self.bias[rows].copy_(bias)

    def write_gradients(self, inputs: Tensor, d_outputs: Tensor) -> None:
        for projection in self.projections.values():
            projection.write_gradients(inputs, d_outputs)

    def write_weight_gradients(self, d_weight: Tensor, d_bias: Tensor) -> None:
        for projection in self.projections.values():
            projection.d_weight.copy_(d_weight[projection.rows])
            projection.d_bias.copy_(d_bias[projection.rows])

    def add_gradients(self, d_dense: Tensor) -> None:
        """Adds the updates' gradients from the last backward pass to their slots of `d_dense`."""
        for _, slots, d_weight, d_bias in self.projections.values():
            d_update = slots.weight.select_view(d_dense)
            if self.norm is None:
                d_update.add_(self._scale_rows(d_weight))
            else:
                scale, shift = self.norm
                d_update.addcmul_(d_weight, scale).addcmul_(d_bias[:, None], shift)
            if slots.bias is not None:
                slots.bias.select_view(d_dense).add_(self._scale_rows(d_bias))


def build_dense_linear(
    layer: Layer, frozen: FrozenLinear, slots_by_projection: Mapping[Projection, UpdateSlots], needs_contiguous: bool
) -> DenseLinear:
    """`frozen` is the Linear of `layer` that computes the projections in `slots_by_projection`."""
    assert frozen.bias is not None
    projections = {}
    for projection, slots in slots_by_projection.items():
        output_size = slots.weight.shape[0]
        first_row = output_size * ATTENTION_INPUTS.index(projection) if projection in ATTENTION_INPUTS else 0
        projections[projection] = UpdatedProjection(
            rows=slice(first_row, first_row + output_size),
            slots=slots,
            d_weight=frozen.weight.new_zeros(slots.weight.shape),
            d_bias=frozen.weight.new_zeros(output_size, dtype=torch.float32),
        )
    any_projection = next(iter(projections))
    norm = layer.get_folded_norm(any_projection)
    return DenseLinear(
        frozen.weight.clone(),
        frozen.bias.clone(),
        frozen.activation,
        needs_contiguous=needs_contiguous,
        frozen=frozen,
        projections=projections,
        norm=norm,
        dropout_offset=None if norm is None else divide_by_scale(norm[1], norm[0]),
        output_scale=layer.output_scales.get(any_projection),
    )
