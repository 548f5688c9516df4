"""Our reading of Ma et al. (2022), "Are Multimodal Transformers Robust to Missing Modality?".

A sample runs as up to three views: image and text, the image alone, and the text alone. Each view has its own class
token and head. Below the fusion layer, the image and the text of the joint view do not attend to each other.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.tower import Tower
from muap_fast.batching.sequence_format import SequenceFormat, View
from muap_fast.config.model import MaOptions
from muap_fast.errors import ConfigError
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.model.heads import INITIAL_STD, Head, NamedTensors, build_default_head
from muap_fast.model.methods.base import PromptMethod, Prompts
from muap_kernels.dispatch.dispatcher import KernelDispatcher

VIEWS = (View("joint", (IMAGE, TEXT)), View("image", (IMAGE,)), View("text", (TEXT,)))
# The class token is a prompt, so it comes last. The text precedes it, because they share a segment until the fusion.
SEQUENCE_FORMAT = SequenceFormat((IMAGE, TEXT), readout="prompt", views=VIEWS)


class ViewHeads(Head):
    """Has a head for each view. Training averages their losses, and prediction uses the first view that ran."""

    def __init__(self, backbone: Backbone, class_count: int) -> None:
        super().__init__()
        for view in VIEWS:
            self.add_module(view.name, build_default_head(backbone, class_count))

    def get_output_layers(self) -> list[nn.Linear]:
        return [layer for head in self.children() for layer in cast(Head, head).get_output_layers()]

    def _compute_view_logits(self, features: NamedTensors, present: NamedTensors) -> dict[str, Tensor]:
        return {name: head({name: features[name]}, {name: present[name]}) for name, head in self.named_children()}

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        logits = self._compute_view_logits(features, present)
        unimodal_logits = logits["image"].where(present["image"][:, None], logits["text"])
        return logits["joint"].where(present["joint"][:, None], unimodal_logits)

    def compute_losses(
        self, features: NamedTensors, present: NamedTensors, loss_function: Callable[[Tensor], Tensor]
    ) -> Tensor:
        logits = self._compute_view_logits(features, present)
        losses = torch.stack([loss_function(view_logits) for view_logits in logits.values()])
        has_run = torch.stack([present[name] for name in logits])
        return (losses * has_run).sum(0) / has_run.sum(0)


class Ma(PromptMethod, name="ma"):
    """A class token is a prompt of length 1 in the first layer, and the table has an entry for each view."""

    Options = MaOptions

    def __init__(self, options: MaOptions, width: int) -> None:
        super().__init__(options, width)
        self.first_prompt_layer = 0
        self.tokens = nn.Parameter(torch.randn(len(VIEWS), width) * INITIAL_STD)

    @classmethod
    def validate_backbone(cls, backbone: Backbone) -> None:
        if len(backbone.towers) > 1:
            raise ConfigError(
                "--method ma needs a ViLT: it fuses text and image in one tower, and this backbone has two"
            )

    @classmethod
    def build_head(cls, options: MaOptions, backbone: Backbone, class_count: int) -> Head:
        return ViewHeads(backbone, class_count)

    def adapt_tower(self, tower: Tower, options: MaOptions) -> Tower:
        fusion_layer = options.fusion_layer or 0  # It is None until the search has chosen it.
        if fusion_layer >= tower.depth:
            raise ConfigError(
                f"--fusion-layer must be from 0 to {tower.depth - 1} for this backbone, not {fusion_layer}"
            )
        order = [tower.modalities.index(modality) for modality in SEQUENCE_FORMAT.modalities]
        modality_embeddings = tower.modality_embeddings[order]
        return replace(
            tower, format=SEQUENCE_FORMAT, modality_embeddings=modality_embeddings, fusion_layer=fusion_layer
        )

    def forward(self, run: KernelDispatcher) -> Prompts:
        return Prompts(self.tokens[:, None, None])
