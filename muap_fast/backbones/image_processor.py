"""Reads how a checkpoint's image processor resizes and normalizes images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from muap_fast.backbones.embedders import PatchEmbedder
from muap_fast.backbones.pretrained import silence_transformers
from muap_fast.runtime.device_config import DeviceConfig

ResizeFilter = Literal["bicubic", "bilinear"]
FILTERS: dict[int, ResizeFilter] = {Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}


def read_image_processor(directory: Path) -> Any:
    from transformers import AutoImageProcessor

    with silence_transformers():
        return AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)


def get_pixel_statistics(processor: Any) -> tuple[list[float], list[float]]:
    """Returns the mean and the standard deviation of each channel, on the scale of 0 to 255."""
    scale = processor.rescale_factor if processor.do_rescale else 1.0

    def convert_to_pixel_scale(values: Any) -> list[float]:
        return torch.tensor(values, dtype=torch.float64).expand(3).div(scale).float().tolist()

    if not processor.do_normalize:
        return convert_to_pixel_scale(0.0), convert_to_pixel_scale(1.0)
    return convert_to_pixel_scale(processor.image_mean), convert_to_pixel_scale(processor.image_std)


@dataclass(frozen=True)
class ImagePreprocessing:
    """The names and the order of the fields are part of backbone fingerprints."""

    crop: bool  # whether the shorter side is resized and the center cropped, instead of resizing both sides
    filter: ResizeFilter
    mean: list[float]  # of each channel, on the scale of 0 to 255
    std: list[float]


class ImageGeometry(NamedTuple):
    """The fields are those of `DecodeConfig`, and their order is part of encoder fingerprints."""

    image_size: int
    uncropped_side: int | None = None


def get_resize_filter(processor: Any) -> ResizeFilter:
    if processor.resample not in FILTERS:
        raise ValueError("its image processor resizes with another filter than bicubic or bilinear")
    return FILTERS[processor.resample]


def read_image_preprocessing(directory: Path, image_size: int) -> ImagePreprocessing:
    """Raises ValueError unless the processor in `directory` yields squares of `image_size` pixels."""
    processor = read_image_processor(directory)
    square = {"height": image_size, "width": image_size}
    size = dict(processor.size)
    if getattr(processor, "do_center_crop", False):
        is_supported = size in (square, {"shortest_edge": image_size}) and dict(processor.crop_size) == square
    else:
        is_supported = size == square
    if not is_supported:
        raise ValueError(
            f"its image processor neither resizes to {image_size} pixels square, nor crops that from such a side"
        )
    mean, std = get_pixel_statistics(processor)
    return ImagePreprocessing(size != square, get_resize_filter(processor), mean, std)


def build_patch_embedder(
    convolution: nn.Conv2d,
    positions: Tensor,
    class_embedding: Tensor | None,
    preprocessing: ImagePreprocessing,
    image_size: int,
    fingerprint: str,
    device_config: DeviceConfig,
    norm: nn.Module | None = None,
) -> PatchEmbedder:
    """Builds the embedder of a vision transformer from modules and tensors that are already on the device.

    `positions` is [class tokens + patches, hidden_size], and `class_embedding` is [hidden_size] if there is one.
    """
    mean = torch.tensor(preprocessing.mean, device=device_config.device)[:, None, None]
    std = torch.tensor(preprocessing.std, device=device_config.device)[:, None, None]
    class_embeddings = positions[:0] if class_embedding is None else positions[:1] + class_embedding
    return PatchEmbedder(
        pixel_mean=mean,
        projection=convolution.weight / std,
        bias=torch.zeros_like(positions[0]) if convolution.bias is None else convolution.bias,
        class_embeddings=class_embeddings,
        positions=positions[len(class_embeddings) :],
        image_size=image_size,
        fingerprint=fingerprint,
        dtype=device_config.dtype,
        norm=norm,
        crop=preprocessing.crop,
        filter=preprocessing.filter,
    )
