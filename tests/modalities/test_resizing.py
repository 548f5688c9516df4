"""Resizing on the device, compared with Pillow and with transformers' image processors."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from muap_fast.modalities.image.preprocessing import decode_image
from muap_fast.modalities.image.resizing import StagedImages
from muap_fast.modalities.image.sizing import DecodeConfig, get_intermediate_size
from tests.support.image_decoding import (
    PROCESSOR_CONFIGS,
    get_processor_pixels,
    make_noise,
)


def assert_matches_pillow(images, target_size, device):
    resized = (
        StagedImages(images, target_size, DecodeConfig(384, 32, "aspect"), device).resize_on_device().cpu().numpy()
    )
    for image, actual in zip(images, resized, strict=True):
        expected = Image.fromarray(image).resize(target_size[::-1], Image.Resampling.BICUBIC)
        assert np.array_equal(actual, expected), (image.shape, target_size)


@pytest.mark.parametrize("seed", range(20))
def test_mixed_sizes_match_pillow_exactly(seed, device):
    rng = np.random.default_rng(seed)
    target_size = tuple(rng.integers(1, 60, 2).tolist())
    sizes = rng.integers(1, 3 * np.array(target_size) + 1, (rng.integers(1, 20), 2))
    sizes = [
        (h, w) for h, w in sizes if get_intermediate_size(h, w, target_size) == (h, target_size[1]) and h <= 100 * w
    ]
    assert_matches_pillow([make_noise(rng, *size) for size in sizes or [target_size]], target_size, device)


@pytest.mark.parametrize(
    "sizes", [[(64, 64)] * 2, [(384, 384)] * 2, [(600, 800), (384, 1), (1, 1152), (192, 768), (800, 600)]], ids=str
)
def test_backbone_size_matches_pillow_exactly(sizes, device):
    rng = np.random.default_rng(0)
    assert_matches_pillow([make_noise(rng, *size) for size in sizes], (384, 384), device)


@pytest.mark.parametrize(
    "config", [*PROCESSOR_CONFIGS, DecodeConfig(224, 32, "crop"), DecodeConfig(224, 16, "square", filter="bilinear")]
)
def test_host_and_device_match_image_processors(config, device):
    rng = np.random.default_rng(0)
    side = config.image_size
    sizes = [
        (side, side),
        (side, side + 1),
        (side + 3, side),
        (1, 1),
        (3, 80),
        *rng.integers(9, 3 * side + 20, (15, 2)),
    ]
    images = [Image.fromarray(make_noise(rng, *size)) for size in sizes]
    host_pixels = [decode_image(image, replace(config, on_device=True)).pixels for image in images]
    assert sum(pixels.shape[:2] != (side, side) for pixels in host_pixels) >= 8
    resized = StagedImages(host_pixels, (side, side), config, device).resize_on_device().cpu()
    for image, actual in zip(images, resized, strict=True):
        expected = get_processor_pixels(image, config)
        assert np.array_equal(decode_image(image, config).pixels, expected), image.size
        assert np.array_equal(actual, expected), image.size


@pytest.mark.parametrize("filter_name", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(1, 101), (200, 2)], ids=str)
def test_thin_image_is_cropped_on_host_with_configured_filter(size, filter_name):
    image = Image.fromarray(make_noise(np.random.default_rng(0), *size))
    config = DecodeConfig(224, 32, "crop", True, filter_name)
    difference = np.abs(decode_image(image, config).pixels.astype(int) - get_processor_pixels(image, config))
    assert difference.max() <= 1 and difference.mean() < 0.01


def test_only_small_images_are_resized_on_device():
    def get_decoded_size(*size):
        return decode_image(Image.new("RGB", size), DecodeConfig(384, 32, "square", on_device=True)).pixels.shape[:2]

    assert [get_decoded_size(800, 600), get_decoded_size(1100, 1100), get_decoded_size(2000, 100)] == [
        (600, 800),
        (384, 384),
        (384, 384),
    ]
