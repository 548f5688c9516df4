"""The mode "crop", compared with transformers' CLIP image processor."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessorPil

from muap_fast.modalities.image.decoding import get_decoder
from muap_fast.modalities.image.preprocessing import MAX_UNCROPPED_PIXELS, decode_image
from muap_fast.modalities.image.sizing import DecodeConfig
from tests.support.data_builders import encode_image
from tests.support.image_decoding import (
    make_noise,
)
from tests.support.image_files import (
    make_decoding_cases,
)

CROP_CONFIG = DecodeConfig(224, 32, "crop")


def get_clip_pixels(image, side=224):
    processor = CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
    (pixels,) = processor(image, do_rescale=False, do_normalize=False).pixel_values
    return np.asarray(pixels).transpose(1, 2, 0)


def test_crop_matches_clip_at_any_size():
    rng = np.random.default_rng(0)
    sizes = [(224, 224), (224, 225), (227, 224), (1, 1), (3, 80), (240, 30_000), *rng.integers(9, 700, (30, 2))]
    for size in sizes:
        image = Image.fromarray(make_noise(rng, *size))
        pixels, target_size, _ = decode_image(image, CROP_CONFIG)
        assert np.array_equal(pixels, get_clip_pixels(image)), size
        assert CROP_CONFIG.count_patches(*target_size) == CROP_CONFIG.max_patch_count == 49


def test_every_encoding_is_cropped_after_orientation_and_compositing():
    cases = make_decoding_cases()
    images = get_decoder("pillow", torch.device("cpu"))([content for content, _, _ in cases.values()], CROP_CONFIG)
    for (name, (_, expected, _)), image in zip(cases.items(), images, strict=True):
        assert np.array_equal(image.pixels, get_clip_pixels(expected)), name


@pytest.mark.parametrize("size", [(1, 101), (200, 2), (7, 1000), (1501, 13), (150, 14_001), (14_000, 150)], ids=str)
def test_thin_image_matches_clip_within_rounding(size):
    image = Image.fromarray(make_noise(np.random.default_rng(0), *size))
    difference = np.abs(decode_image(image, CROP_CONFIG).pixels.astype(int) - get_clip_pixels(image))
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.mark.parametrize("transposed", [False, True])
def test_very_thin_image_is_cropped_before_enlargement(transposed, monkeypatch):
    middle = make_noise(np.random.default_rng(0), 1, 41)
    line = np.pad(middle, [(0, 0), (500_000, 500_000), (0, 0)])  # 200 GB at a height of 224
    if transposed:
        middle, line = middle.swapaxes(0, 1), line.swapaxes(0, 1)
    middle, line = Image.fromarray(middle), Image.fromarray(line)
    resize = Image.Image.resize

    def resize_with_size_check(image, size, *rest, **keywords):
        assert size[0] * size[1] <= MAX_UNCROPPED_PIXELS
        return resize(image, size, *rest, **keywords)

    monkeypatch.setattr(Image.Image, "resize", resize_with_size_check)
    assert np.array_equal(decode_image(encode_image(line), CROP_CONFIG).pixels, get_clip_pixels(middle))
