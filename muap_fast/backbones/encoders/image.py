"""Loads an image encoder: on the fused kernels if they support it, and otherwise as frozen features."""

from typing import Any

import numpy as np
from PIL import Image

from muap_fast.backbones.conversion import UnsupportedArchitectureError
from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.encoders.encoder import ImageEncoder
from muap_fast.backbones.encoders.frozen import wrap_image_model
from muap_fast.backbones.encoders.vit import convert_vit
from muap_fast.backbones.image_processor import (
    ImageGeometry,
    ImagePreprocessing,
    get_pixel_statistics,
    get_resize_filter,
    read_image_processor,
)
from muap_fast.modalities.image.preprocessing import decode_image
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.runtime.device_config import DeviceConfig

# ConvNeXt's processor, which ResNet uses too, crops only below this size.
MIN_UNCROPPED_CONVNEXT_SIZE = 384
# The mean difference from the processor's result, on the scale of 0 to 255. Its torchvision backend rounds differently.
MAX_PIXEL_ERROR = 1.0


def _get_square_side(size: dict[str, int]) -> int:
    if size.keys() != {"height", "width"} or size["height"] != size["width"]:
        raise ValueError(f"its image processor yields the size {size}, and must yield a square")
    return size["height"]


def _read_geometry(processor: Any) -> tuple[ImageGeometry, bool]:
    """Also returns whether the aspect ratio is kept, as in `ImagePreprocessing.crop`."""
    size = dict(processor.size)
    keeps_aspect_ratio = size.keys() == {"shortest_edge"}
    if keeps_aspect_ratio and getattr(processor, "crop_pct", None):
        side = size["shortest_edge"]
        if side >= MIN_UNCROPPED_CONVNEXT_SIZE:
            return ImageGeometry(side), False
        return ImageGeometry(side, int(side / processor.crop_pct)), True
    if not getattr(processor, "do_center_crop", False):
        return ImageGeometry(_get_square_side(size)), False
    uncropped_side = size["shortest_edge"] if keeps_aspect_ratio else _get_square_side(size)
    side = _get_square_side(dict(processor.crop_size))
    if uncropped_side < side:
        raise ValueError(f"its image processor crops {side} pixels from a side of {uncropped_side}")
    return ImageGeometry(side, uncropped_side if uncropped_side > side else None), keeps_aspect_ratio


def _require_same_pixels(processor: Any, preprocessing: ImagePreprocessing, geometry: ImageGeometry) -> None:
    """Detects any step of `processor` that its known attributes do not describe, such as a swap of the channels."""
    noise = np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8)
    image = Image.fromarray(noise).resize((2 * geometry.image_size + 9, geometry.image_size + 5))
    config = DecodeConfig(
        image_size=geometry.image_size,
        patch_size=geometry.image_size,
        mode="crop" if preprocessing.crop else "square",
        filter=preprocessing.filter,
        uncropped_side=geometry.uncropped_side,
    )
    actual = decode_image(image, config).pixels.transpose(2, 0, 1)[None]
    normalized = processor(image, return_tensors="pt").pixel_values.numpy()
    mean, std = (np.reshape(values, (3, 1, 1)) for values in (preprocessing.mean, preprocessing.std))
    if normalized.shape != actual.shape or np.abs(normalized * std + mean - actual).mean() > MAX_PIXEL_ERROR:
        raise ValueError(f"its {type(processor).__name__} does more than resize, crop the center and normalize")


def load_image_encoder(checkpoint: Checkpoint, device_config: DeviceConfig) -> ImageEncoder:
    """Raises ValueError, with a message that completes "can't load the image backbone: ", if it is unusable."""
    checkpoint.require_processor_files()
    processor = read_image_processor(checkpoint.directory)
    geometry, keeps_aspect_ratio = _read_geometry(processor)
    mean, std = get_pixel_statistics(processor)
    preprocessing = ImagePreprocessing(keeps_aspect_ratio, get_resize_filter(processor), mean, std)
    _require_same_pixels(processor, preprocessing, geometry)
    model = checkpoint.read_model()
    try:
        return convert_vit(checkpoint, model, preprocessing, geometry, device_config)
    except UnsupportedArchitectureError as error:
        return wrap_image_model(checkpoint, model, preprocessing, geometry, device_config, reason=str(error))
