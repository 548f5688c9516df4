"""What MoRA and DCP share: both need a text tower and an image tower, and their authors' head is one Linear."""

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.errors import ConfigError
from muap_fast.model.heads import INITIAL_STD, Head, NamedTensors


def require_two_towers(backbone: Backbone, method_name: str) -> None:
    if not backbone.is_cacheable:
        raise ConfigError(
            f"--method {method_name} needs a text tower and an image tower, as SigLIP and CLIP have, and this backbone "
            f"is a {backbone.family.display_name}: choose another --method or --backbone"
        )
    for tower in backbone.towers:
        if tower.frozen_reason:
            raise ConfigError(
                f"--method {method_name} adapts both towers, and the {tower.name} encoder serves only as frozen "
                f"features, because {tower.frozen_reason}: choose another --method or --{tower.name}-backbone"
            )


class ConcatenationHead(Head):
    """One Linear on the concatenated outputs of all towers."""

    def __init__(self, backbone: Backbone, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(sum(tower.output_size for tower in backbone.towers), class_count)
        nn.init.normal_(self.classifier.weight, std=INITIAL_STD)
        nn.init.zeros_(self.classifier.bias)

    def get_output_layers(self) -> list[nn.Linear]:
        return [self.classifier]

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        return self.classifier(torch.cat(list(features.values()), dim=1))
