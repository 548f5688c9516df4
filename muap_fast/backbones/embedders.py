"""Token, patch and region embeddings, before dropout and the modality embedding. They are computed in float32."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.backbones.frozen_embedders import IEEE_CONVOLUTIONS, FrozenImageEmbedder


@dataclass(frozen=True, eq=False)
class TextEmbedder:
    words: Tensor  # [vocabulary, hidden_size]
    positions: Tensor  # [positions, hidden_size]
    norm: nn.Module
    dtype: torch.dtype

    @property
    def max_length(self) -> int:
        return len(self.positions)

    def interpolate_positions(self, max_length: int) -> "TextEmbedder":
        """Returns an embedder with a position for each of `max_length` tokens."""
        if max_length <= len(self.positions):
            return self
        positions = F.interpolate(self.positions.T[None], size=max_length, mode="linear", align_corners=False)
        return replace(self, positions=positions[0].T.contiguous())

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Embeds `token_ids` [tokens] at `positions` [tokens] as [tokens, hidden_size]."""
        summed = self.words.index_select(0, token_ids).add_(self.positions.index_select(0, positions))
        return self.norm(summed).to(self.dtype)


@dataclass(frozen=True, eq=False)
class PatchEmbedder:
    pixel_mean: Tensor  # [3, 1, 1], on the scale of 0 to 255
    projection: Tensor  # [hidden_size, 3, patch, patch], divided by the pixels' standard deviation
    bias: Tensor  # [hidden_size]
    class_embeddings: Tensor  # [class tokens, hidden_size], with their positions added
    positions: Tensor  # [patches, hidden_size]
    image_size: int
    fingerprint: str
    dtype: torch.dtype
    norm: nn.Module | None = None
    crop: bool = False  # whether the square is cropped from an image's center, instead of resized from all of it
    filter: Literal["bicubic", "bilinear"] = "bicubic"
    uncropped_side: int | None = None  # as in `DecodeConfig`

    @property
    def patch_size(self) -> int:
        return self.projection.shape[2]

    @property
    def hidden_size(self) -> int:
        return len(self.projection)

    @property
    def device(self) -> torch.device:
        return self.projection.device

    def _interpolate_positions(self, grid_height: int, grid_width: int) -> Tensor:
        """Returns [patches, hidden_size] for a grid of that many patches."""
        side = self.image_size // self.patch_size
        if (grid_height, grid_width) == (side, side):
            return self.positions
        grid = self.positions.T.unflatten(1, (side, side))[None]
        resized = F.interpolate(grid, size=(grid_height, grid_width), mode="bilinear", align_corners=True)
        return resized[0].flatten(1).T

    def __call__(self, pixels: Tensor) -> Tensor:
        """Embeds uint8 `pixels` [images, 3, height, width] as [images, class tokens + patches, hidden_size].

        It uses a matrix product, because cuDNN would run a convolution in TF32.
        """
        patch_size = self.patch_size
        patches = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).permute(0, 2, 3, 1, 4, 5)
        image_count, grid_height, grid_width = patches.shape[:3]
        patch_count = grid_height * grid_width
        # Each `out` argument changes the memory layout or the dtype in the same launch.
        centered = torch.sub(patches, self.pixel_mean, out=self.bias.new_empty(patches.shape))
        projected = F.linear(centered.view(image_count, patch_count, -1), self.projection.flatten(1), self.bias)
        class_token_count = len(self.class_embeddings)
        dtype = torch.float32 if self.norm else self.dtype
        tokens = self.bias.new_empty(image_count, class_token_count + patch_count, self.hidden_size, dtype=dtype)
        tokens[:, :class_token_count] = self.class_embeddings
        torch.add(projected, self._interpolate_positions(grid_height, grid_width), out=tokens[:, class_token_count:])
        return self.norm(tokens).to(self.dtype) if self.norm else tokens


@dataclass(frozen=True, eq=False)
class RegionEmbedder:
    projection: Tensor  # [hidden_size, features]
    bias: Tensor  # [hidden_size], with the regions' position and segment added
    fingerprint: str
    dtype: torch.dtype

    @property
    def feature_size(self) -> int:
        return self.projection.shape[1]

    @property
    def hidden_size(self) -> int:
        return len(self.projection)

    @property
    def device(self) -> torch.device:
        return self.projection.device

    def __call__(self, regions: Tensor) -> Tensor:
        """Embeds float32 `regions` […, features] as […, hidden_size]."""
        return F.linear(regions, self.projection, self.bias).to(self.dtype)


@dataclass(frozen=True, eq=False)
class GridEmbedder:
    """Takes pixels as a `PatchEmbedder` does, and embeds each cell of a ResNet's last feature map as a region."""

    resnet: nn.Module
    pixel_mean: Tensor  # [3, 1, 1], on the scale of 0 to 255
    pixel_std: Tensor
    regions: RegionEmbedder
    fingerprint: str
    image_size: ClassVar[int] = 224
    patch_size: ClassVar[int] = 32
    crop: ClassVar[bool] = False  # A detector sees the uncropped image too.
    filter: ClassVar[Literal["bicubic"]] = "bicubic"
    uncropped_side: ClassVar[None] = None
    class_embeddings: ClassVar[tuple[()]] = ()

    @property
    def hidden_size(self) -> int:
        return self.regions.hidden_size

    @property
    def device(self) -> torch.device:
        return self.regions.device

    @property
    def dtype(self) -> torch.dtype:
        return self.regions.dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        """Embeds uint8 `pixels` [images, 3, 224, 224] as [images, 49, hidden_size]."""
        with IEEE_CONVOLUTIONS:
            grid = self.resnet((pixels - self.pixel_mean) / self.pixel_std, return_dict=True).last_hidden_state
        return self.regions(grid.flatten(2).mT)


PixelEmbedder = PatchEmbedder | GridEmbedder | FrozenImageEmbedder
ImageEmbedder = PixelEmbedder | RegionEmbedder
