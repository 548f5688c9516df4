"""LoRA (Hu et al., 2021): a trainable low-rank update (alpha / rank) B A of frozen projections."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.config.model import LoraOptions, MuapLoraOptions
from muap_fast.model.low_rank import LowRankFactors, LowRankTarget
from muap_fast.model.methods.base import PromptMethod
from muap_fast.model.methods.muap import Muap


def _list_weight_shapes(options: LoraOptions, backbone: Backbone) -> dict[LowRankTarget, torch.Size]:
    """Returns the shape [output size, input size] of each projection that `options` selects."""
    shapes = {}
    for tower in backbone.towers:
        for layer_index in range(max(0, tower.depth - options.lora_layer_count), tower.depth):
            for projection in options.list_lora_targets():
                weight = tower.layers[layer_index].get_linear(projection).weight
                shapes[LowRankTarget(tower.name, layer_index, projection)] = weight.shape
    return shapes


def get_module_names(backbone: Backbone) -> dict[LowRankTarget, str]:
    """Returns the name in transformers' model of each projection that LoRA can adapt."""
    return {
        LowRankTarget(tower.name, layer_index, projection): module_name
        for tower in backbone.towers
        for layer_index in range(tower.depth)
        for projection, module_name in tower.layers[layer_index].module_names.items()
    }


class LoraFactors(nn.Module):
    """Holds all factors in one parameter, so that a step's host time does not grow with their number.

    A is initialized as peft initializes it, and B is zero, so training starts from the frozen model.
    """

    def __init__(self, options: LoraOptions, backbone: Backbone) -> None:
        super().__init__()
        self._rank = options.lora_rank
        self._weight_shapes = _list_weight_shapes(options, backbone)
        value_count = sum(self._rank * sum(shape) for shape in self._weight_shapes.values())
        self.values = nn.Parameter(torch.zeros(value_count))
        self.scales = nn.Buffer(torch.ones(value_count), persistent=False)
        for factors in self.split_factors(self.values.detach()).values():
            nn.init.kaiming_uniform_(factors.a, a=math.sqrt(5))
        for factors in self.split_factors(self.scales).values():
            factors.b.fill_(options.lora_scale)

    def split_factors(self, values: Tensor) -> dict[LowRankTarget, LowRankFactors]:
        """Returns views of `values`, which has the layout of `self.values`."""
        factors = {}
        offset = 0
        for target, (output_size, input_size) in self._weight_shapes.items():
            a, b = values[offset : offset + self._rank * (input_size + output_size)].tensor_split(
                [self._rank * input_size]
            )
            factors[target] = LowRankFactors(a.view(self._rank, input_size), b.view(output_size, self._rank))
            offset += a.numel() + b.numel()
        return factors

    def compute_scaled_values(self) -> Tensor:
        """Returns the factors with each B multiplied by alpha / rank."""
        return self.values * self.scales

    def get_adapter_tensors(self) -> dict[str, Tensor]:
        """Returns views of the unscaled factors, under their names in the adapter."""
        tensors = {}
        for (tower, layer, projection), (a, b) in self.split_factors(self.values).items():
            tensors[f"lora.{tower}.{layer}.{projection}.a"] = a
            tensors[f"lora.{tower}.{layer}.{projection}.b"] = b
        return tensors


class _LoraMixin(nn.Module):
    """Adds `LoraFactors` to a `PromptMethod`."""

    lora: LoraFactors

    @classmethod
    def build_method(cls, options: LoraOptions, backbone: Backbone) -> Self:
        method = cls(options, backbone.hidden_size)
        method.lora = LoraFactors(options, backbone)
        return method

    def get_low_rank_factors(self) -> Mapping[LowRankTarget, LowRankFactors]:
        return self.lora.split_factors(self.lora.compute_scaled_values())

    def flatten_low_rank_factors(self) -> Tensor:
        return self.lora.compute_scaled_values()


class Lora(_LoraMixin, PromptMethod, name="lora"):
    Options = LoraOptions
    has_prompts = False

    def public_tensors(self) -> dict[str, Tensor]:
        return self.lora.get_adapter_tensors()


class MuapLora(_LoraMixin, Muap, name="muap-lora"):
    """Trains the factors together with MuAP's prompts, under MuAP's schedule. The factors train in every phase."""

    Options = MuapLoraOptions

    def public_tensors(self) -> dict[str, Tensor]:
        return super().public_tensors() | self.lora.get_adapter_tensors()
