"""The backbone's embedders as modules on a padded batch, with shapes that stay symbolic under `torch.export`."""

from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.backbones.embedders import PatchEmbedder, TextEmbedder
from muap_fast.modalities.modality import IMAGE, Modality


class PaddedInputs(NamedTuple):
    """The inputs of the ONNX graph. The field names are its input names."""

    input_ids: Tensor  # int64 [samples, tokens]
    lengths: Tensor  # int64 [samples]: the number of tokens before the padding
    pixels: Tensor  # uint8 [samples, height, width, 3]
    cases: Tensor  # int64 [samples]: the missing mask

    def is_present(self, modality: Modality) -> Tensor:
        """Returns bool [samples], which is True for the samples that have `modality`."""
        return (self.cases & modality.bit) == 0


class PaddedSequences(NamedTuple):
    embeddings: Tensor  # [samples, tokens, hidden_size]
    is_valid: Tensor  # bool [samples, tokens], which is False for padding


class PaddedTextEmbedder(nn.Module):
    def __init__(self, embedder: TextEmbedder) -> None:
        super().__init__()
        self.word_embeddings = nn.Buffer(embedder.words)
        self.position_embeddings = nn.Buffer(embedder.positions)
        self.norm = deepcopy(embedder.norm)

    def forward(self, inputs: PaddedInputs) -> PaddedSequences:
        positions = torch.arange(inputs.input_ids.shape[1])
        embeddings = F.embedding(inputs.input_ids, self.word_embeddings)
        embeddings = embeddings + F.embedding(positions, self.position_embeddings)
        return PaddedSequences(self.norm(embeddings), positions < inputs.lengths[:, None])


class PaddedPatchEmbedder(nn.Module):
    """If `drops_missing_patches`, a missing image has only its class tokens, and its patches are padding."""

    def __init__(self, embedder: PatchEmbedder, drops_missing_patches: bool) -> None:
        super().__init__()
        self.patch_size = embedder.patch_size
        self.drops_missing_patches = drops_missing_patches
        self.pixel_mean = nn.Buffer(embedder.pixel_mean)
        self.projection = nn.Buffer(embedder.projection)
        self.bias = nn.Buffer(embedder.bias)
        self.class_embeddings = nn.Buffer(embedder.class_embeddings)
        grid_size = embedder.image_size // embedder.patch_size
        self.position_grid = nn.Buffer(embedder.positions.T.reshape(1, -1, grid_size, grid_size).contiguous())
        self.norm = deepcopy(embedder.norm) or nn.Identity()

    def forward(self, inputs: PaddedInputs) -> PaddedSequences:
        centered_pixels = inputs.pixels.permute(0, 3, 1, 2).float() - self.pixel_mean
        # [samples, hidden_size, grid_height, grid_width]
        patch_grid = F.conv2d(centered_pixels, self.projection, self.bias, stride=self.patch_size)
        position_grid = F.interpolate(self.position_grid, patch_grid.shape[2:], mode="bilinear", align_corners=True)
        embeddings = (patch_grid + position_grid).flatten(2).transpose(1, 2)
        class_token_count = len(self.class_embeddings)
        if class_token_count:
            embeddings = torch.cat([self.class_embeddings.expand(embeddings.shape[0], -1, -1), embeddings], 1)

        if self.drops_missing_patches:
            is_class_token = torch.arange(embeddings.shape[1]) < class_token_count
            is_valid = is_class_token | inputs.is_present(IMAGE)[:, None]
        else:
            is_valid = torch.ones(embeddings.shape[:2], dtype=torch.bool)
        return PaddedSequences(self.norm(embeddings), is_valid)
