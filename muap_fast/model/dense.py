"""The dense tensors that a method can give the towers, and where they are in `EncoderParameters.dense`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from muap_fast.backbones.tower import Layer
from muap_fast.config.model import Projection
from muap_fast.model.low_rank import LowRankTarget


class WeightUpdate(NamedTuple):
    """What is added to a projection's pretrained weight and bias, in float32."""

    weight: Tensor  # [output size, input size]
    bias: Tensor | None = None  # [output size]


class PromptAttention(NamedTuple):
    """Adds `softmax(queries @ tokens.T) @ tokens @ projection.T` to a sequence's last prompt tokens, in float32.

    `tokens` is [input tokens, hidden_size], and the prompt is that of the first prompted layer.
    """

    queries: Tensor  # [cases, query count, hidden_size]
    projection: Tensor  # [hidden_size, hidden_size]


class DenseSlot(NamedTuple):
    """Locates one tensor in `EncoderParameters.dense`."""

    offset: int
    shape: torch.Size

    def select_view(self, dense: Tensor) -> Tensor:
        return dense[self.offset : self.offset + self.shape.numel()].view(self.shape)


class UpdateSlots(NamedTuple):
    weight: DenseSlot
    bias: DenseSlot | None


@dataclass(frozen=True)
class DenseLayout:
    """The slots of the tensors of `list_dense_tensors`."""

    updates: Mapping[LowRankTarget, UpdateSlots] = field(default_factory=dict)
    prompt_attention: Mapping[str, tuple[DenseSlot, DenseSlot]] = field(default_factory=dict)  # by `Tower.name`
    weight_dropout: float = 0.0  # as in `PromptMethod`

    def __bool__(self) -> bool:
        return bool(self.updates or self.prompt_attention)


def list_dense_tensors(
    updates: Mapping[LowRankTarget, WeightUpdate], prompt_attention: Mapping[str, PromptAttention]
) -> list[Tensor]:
    """Returns the tensors in the order in which `EncoderParameters.dense` concatenates them."""
    return [tensor for pair in (*updates.values(), *prompt_attention.values()) for tensor in pair if tensor is not None]


def build_dense_layout(
    updates: Mapping[LowRankTarget, WeightUpdate],
    prompt_attention: Mapping[str, PromptAttention],
    weight_dropout: float,
) -> DenseLayout:
    value_count = 0

    def allocate_slot(tensor: Tensor) -> DenseSlot:
        nonlocal value_count
        value_count += tensor.numel()
        return DenseSlot(value_count - tensor.numel(), tensor.shape)

    update_slots = {
        target: UpdateSlots(allocate_slot(weight), None if bias is None else allocate_slot(bias))
        for target, (weight, bias) in updates.items()
    }
    attention_slots = {
        name: (allocate_slot(queries), allocate_slot(projection))
        for name, (queries, projection) in prompt_attention.items()
    }
    return DenseLayout(update_slots, attention_slots, weight_dropout)


def divide_by_scale(values: Tensor, scale: Tensor) -> Tensor:
    """Divides `values` by a folded `scale`, which broadcasts against them. The result is 0 where that is 0."""
    return values * torch.where(scale == 0, 0.0, scale.reciprocal())


def compute_pretrained_weight(layer: Layer, projection: Projection) -> Tensor:
    """Returns the checkpoint's weight [output size, input size], as float32 on the CPU.

    `layer` has it only with the preceding norm or a LayerScale folded in, and rounded to the run's precision.
    """
    weight = layer.get_linear(projection).weight.to("cpu", torch.float32, copy=True)
    if projection in layer.output_scales:
        weight = divide_by_scale(weight, layer.output_scales[projection].cpu()[:, None])
    norm = layer.get_folded_norm(projection)
    return weight if norm is None else divide_by_scale(weight, norm[0].cpu())
