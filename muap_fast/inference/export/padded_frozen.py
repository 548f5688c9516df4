"""The encoders that serve as frozen features, as embedders that yield one token on a padded batch."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from muap_fast.backbones.frozen_embedders import FrozenImageEmbedder, FrozenTextEmbedder
from muap_fast.inference.export.padded_embedders import PaddedInputs, PaddedSequences


def _wrap_as_token(features: torch.Tensor) -> PaddedSequences:
    return PaddedSequences(features[:, None], torch.ones(features.shape[0], 1, dtype=torch.bool))


class PaddedFrozenTextEmbedder(nn.Module):
    def __init__(self, embedder: FrozenTextEmbedder) -> None:
        super().__init__()
        self.model = deepcopy(embedder.model)

    def forward(self, inputs: PaddedInputs) -> PaddedSequences:
        is_valid = torch.arange(inputs.input_ids.shape[1]) < inputs.lengths[:, None]
        return _wrap_as_token(self.model(inputs.input_ids, is_valid))


class PaddedFrozenImageEmbedder(nn.Module):
    def __init__(self, embedder: FrozenImageEmbedder) -> None:
        super().__init__()
        self.model = deepcopy(embedder.model)
        self.image_size = embedder.image_size

    def forward(self, inputs: PaddedInputs) -> PaddedSequences:
        # The images already have this size. The resize makes it a constant, which many models need for tracing.
        pixels = F.interpolate(inputs.pixels.permute(0, 3, 1, 2).float(), (self.image_size, self.image_size))
        return _wrap_as_token(self.model(pixels))
