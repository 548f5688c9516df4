"""`DecodeConfig.uncropped_side`, compared with transformers' image processor of DINOv2."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from transformers import BitImageProcessorPil

from muap_fast.modalities.image.preprocessing import decode_image
from muap_fast.modalities.image.resizing import StagedImages
from muap_fast.modalities.image.sizing import DecodeConfig
from tests.support.image_decoding import make_noise


@pytest.mark.parametrize(("mode", "size"), [("crop", {"shortest_edge": 32}), ("square", {"height": 32, "width": 32})])
def test_host_and_device_match_transformers(device, mode, size):
    config = DecodeConfig(28, 14, mode, uncropped_side=32)
    processor = BitImageProcessorPil(size=size, crop_size=28, do_rescale=False, do_normalize=False)
    rng = np.random.default_rng(0)
    device_count = 0
    for image_size in [(28, 28), (32, 32), (28, 41), (57, 30), (9, 12), (33, 32), (200, 150)]:
        image = Image.fromarray(make_noise(rng, *image_size))
        expected = np.asarray(processor(image).pixel_values[0]).transpose(1, 2, 0)
        np.testing.assert_array_equal(decode_image(image, config).pixels, expected)
        pixels, target_size, _ = decode_image(image, replace(config, on_device=True))
        device_count += pixels.shape[:2] != target_size
        (actual,) = StagedImages([pixels], target_size, config, device).resize_on_device()
        np.testing.assert_array_equal(actual.cpu(), expected)
    assert device_count >= 3
