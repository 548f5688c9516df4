"""Runs the decoders in tests, and gives transformers' image processors as their reference."""

import time

import numpy as np
import pytest
from PIL import Image
from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

from muap_fast.modalities.image.dali import get_dali_version
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.modalities.image.workers import Worker

needs_dali = pytest.mark.skipif(get_dali_version() is None, reason="DALI is not installed")
PROCESSOR_CONFIGS = [
    DecodeConfig(56, 8, mode, filter=name) for mode in ("square", "crop") for name in ("bicubic", "bilinear")
]


def make_noise(rng, height, width):
    """Returns uint8 [height, width, 3]. Half of the results are black and white, which makes a filter overshoot."""
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    return pixels if rng.integers(2) else (pixels > 127) * np.uint8(255)


def get_processor_pixels(image, config):
    """Returns the pixels of CLIP's image processor for a crop, and those of SigLIP's for a square."""
    side = config.image_size
    resample = {"bicubic": Image.BICUBIC, "bilinear": Image.BILINEAR}[config.filter]
    if config.mode == "crop":
        processor = CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side, resample=resample)
    else:
        processor = SiglipImageProcessorPil(size={"height": side, "width": side}, resample=resample)
    (pixels,) = processor(image, do_rescale=False, do_normalize=False).pixel_values
    return np.asarray(pixels).transpose(1, 2, 0)


def decode_in_worker(files, config):
    """Decodes `files` in a new worker process."""
    worker = Worker()
    while not worker.has_started():
        time.sleep(0.01)
    images = worker.decode_images(files, config)
    worker.terminate()
    return images
