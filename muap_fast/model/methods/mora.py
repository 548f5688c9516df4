"""MoRA: low-rank updates of the last layers' attention, one of which the two towers share.

A projection's weight W0 becomes m_s * N(W0 + alpha * shared update) + m_p * N(W0 + alpha * its update). N scales each
column to length 1, and the vectors m_s and m_p then give it a learned length.
"""

from collections.abc import Mapping
from itertools import product
from typing import Self, cast

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.tower import ATTENTION_INPUTS, Tower
from muap_fast.config.model import MoraOptions
from muap_fast.errors import ConfigError
from muap_fast.model.dense import WeightUpdate, compute_pretrained_weight
from muap_fast.model.heads import Head, build_default_head
from muap_fast.model.low_rank import LowRankTarget
from muap_fast.model.methods.base import PromptMethod
from muap_fast.model.methods.two_towers import ConcatenationHead, require_two_towers

MIN_COLUMN_NORM = 1e-5


def _rescale_columns(weights: Tensor, magnitudes: Tensor) -> Tensor:
    """Gives the columns of `weights` [..., output size, input size] the lengths `magnitudes` [..., input size]."""
    norms = torch.linalg.vector_norm(weights, dim=-2).clamp(min=MIN_COLUMN_NORM)
    return weights * (magnitudes / norms).unsqueeze(-2)


class _TowerFactors(nn.Module):
    """One tower's parameters. They are stacked over its layers and projections, so that each launch serves them all."""

    def __init__(self, options: MoraOptions, tower: Tower) -> None:
        super().__init__()
        assert options.mora_rank is not None and options.mora_alpha is not None and options.mora_targets is not None
        self._alpha = options.mora_alpha
        rank, hidden_size = options.mora_rank, tower.hidden_size
        layer_indices = range(tower.depth - options.mora_layers, tower.depth)
        projections = [name for name in ATTENTION_INPUTS if name in options.mora_targets.split(",")]
        stack_shape = len(layer_indices), len(projections)
        self.targets = [LowRankTarget(tower.name, index, name) for index, name in product(layer_indices, projections)]

        weights = [compute_pretrained_weight(tower.layers[index], name) for _, index, name in self.targets]
        self.pretrained = nn.Buffer(torch.stack(weights).unflatten(0, stack_shape), persistent=False)
        self.shared = nn.Parameter(torch.randn(len(layer_indices), hidden_size, rank) * rank**-0.5)
        self.a = nn.Parameter(torch.randn(*stack_shape, hidden_size, rank) * rank**-0.5)
        self.b = nn.Parameter(torch.zeros(*stack_shape, rank, hidden_size))
        # The probe was fitted on W0, so its two terms must sum to that. In the authors' model they sum to 2 W0.
        magnitudes = torch.linalg.vector_norm(self.pretrained, dim=-2) / (2 if options.start_from_probe else 1)
        self.shared_magnitude = nn.Parameter(magnitudes.clone())
        self.projection_magnitude = nn.Parameter(magnitudes.clone())

    def forward(self, other_shared: Tensor) -> Tensor:
        """Returns W - W0 as [targets, hidden_size, hidden_size], given the other tower's `shared`."""
        shared_update = self.shared @ (other_shared.mT @ other_shared) @ self.shared.mT
        shared_weights = self.pretrained.add(shared_update[:, None], alpha=self._alpha)
        projection_weights = self.pretrained.add(self.b.mT @ self.a.mT, alpha=self._alpha)
        weights = _rescale_columns(shared_weights, self.shared_magnitude)
        weights = weights + _rescale_columns(projection_weights, self.projection_magnitude)
        return (weights - self.pretrained).flatten(0, 1)


class Mora(PromptMethod, name="mora"):
    Options = MoraOptions
    has_prompts = False
    is_static = True

    def __init__(self, options: MoraOptions, backbone: Backbone) -> None:
        super().__init__(options, backbone.hidden_size)
        self.weight_dropout = options.mora_dropout
        self.encodes_placeholders = not options.start_from_probe  # The probe's head ignores a missing modality.
        for tower in backbone.towers:
            if options.mora_layers > tower.depth:
                raise ConfigError(
                    f"--mora-layers must be at most {tower.depth}, the depth of the {tower.name} tower, "
                    f"not {options.mora_layers}"
                )
            self.add_module(tower.name, _TowerFactors(options, tower))

    @classmethod
    def validate_backbone(cls, backbone: Backbone) -> None:
        require_two_towers(backbone, "mora")

    @classmethod
    def build_method(cls, options: MoraOptions, backbone: Backbone) -> Self:
        return cls(options, backbone)

    @classmethod
    def build_head(cls, options: MoraOptions, backbone: Backbone, class_count: int) -> Head:
        build_head = build_default_head if options.start_from_probe else ConcatenationHead
        return build_head(backbone, class_count)

    def get_weight_updates(self) -> Mapping[LowRankTarget, WeightUpdate]:
        towers = cast(list[_TowerFactors], list(self.children()))
        return {
            target: WeightUpdate(update)
            for factors, other in zip(towers, reversed(towers), strict=True)
            for target, update in zip(factors.targets, factors(other.shared).unbind(), strict=True)
        }
