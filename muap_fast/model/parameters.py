"""The values that a method gives the frozen encoder in one step. Their gradients have the same types."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from muap_fast.model.dense import PromptAttention


class EncoderParameters(NamedTuple):
    """The prompts, the low-rank factors and the dense tensors of all towers.

    They are three float32 tensors, so that few launches copy them into a CUDA graph or sum their gradients.
    """

    prompt_table: Tensor  # [entries, prompted layers, prompt length, hidden_size], with entries as in `Prompts`
    low_rank: Tensor  # every factor, flattened and concatenated. `TowerPlan.factor_slots` locates them.
    dense: Tensor  # likewise every `WeightUpdate` and `PromptAttention`. A `DenseLayout` locates them.

    def detach(self) -> "EncoderParameters":
        return EncoderParameters(*(tensor.detach() for tensor in self))


@dataclass(frozen=True)
class TowerParameters:
    """One tower's slice of the prompt table. Its factors and weight updates reach it through `MergedTower` instead.

    Layers are counted from the start of `TowerPlan.tower`.
    """

    prompts: Tensor | None = None  # [entries, len(prompt_layers), prompt length, hidden_size]
    prompt_layers: range = range(0)
    # The backward pass ends at this layer, and no activation is saved below it. None if nothing trains.
    first_trainable_layer: int | None = None
    prompt_attention: PromptAttention | None = None

    def get_layer_prompts(self, layer_index: int) -> Tensor | None:
        """Returns a view [entries, prompt length, hidden_size], if that layer has prompts."""
        if self.prompts is None or layer_index not in self.prompt_layers:
            return None
        return self.prompts[:, layer_index - self.prompt_layers.start]
