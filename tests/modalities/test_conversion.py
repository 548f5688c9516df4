"""The conversion of 16-bit values and of transparency, in every decoder."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from muap_fast.modalities.image import preprocessing
from muap_fast.modalities.image.conversion import convert_to_rgb
from muap_fast.modalities.image.decoding import get_decoder
from muap_fast.modalities.image.serialization import migrate_memory_images
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.modalities.image.sources import MemoryImage
from tests.support.data_builders import encode_image
from tests.support.image_decoding import (
    decode_in_worker,
    needs_dali,
)
from tests.support.image_files import (
    RAMP,
    draw_logo,
    encode_deep_files,
    encode_png,
    encode_rgb_tiff,
)

DECODE_CONFIG = DecodeConfig(16, 4, "square")


@pytest.mark.parametrize("image_bits", [8, 10, 12, 14, 16])
def test_deep_files_span_the_full_range(image_bits):
    values = RAMP << (image_bits - 8)
    for name, content in encode_deep_files(values).items():
        assert preprocessing.read_peak_value(content) == values.max(), name
        opened = Image.open(io.BytesIO(content))
        for source in (content, opened, opened, preprocessing.encode_pil_image(opened)):
            for config in (DECODE_CONFIG, replace(DECODE_CONFIG, image_bits=image_bits)):
                assert np.array_equal(preprocessing.decode_image(source, config).pixels, np.dstack([RAMP] * 3)), name


def test_deep_color_keeps_its_channels():
    values = np.random.default_rng(0).integers(0, 4096, (16, 16, 3), np.uint16)
    for content in (encode_png(values), encode_rgb_tiff(values, "<", True)):
        assert np.array_equal(preprocessing.decode_image(content, DECODE_CONFIG).pixels, values >> 4)


def test_dark_image_widened_from_8_bits_stays_dark():
    assert np.asarray(convert_to_rgb(Image.fromarray(RAMP // 16 * 257))).max() == 15


def test_hot_pixels_are_clipped_and_deeper_image_is_rejected():
    values = RAMP << 4
    values[0, 0] = 65535
    assert np.asarray(convert_to_rgb(Image.fromarray(values), 12))[0, :3, 0].tolist() == [255, 1, 2]
    (error,) = get_decoder("pillow", torch.device("cpu"))(
        [encode_png(RAMP[..., None] << 8)], replace(DECODE_CONFIG, image_bits=12)
    )
    assert "--image-bits" in str(error) and "65,280" in str(error)


@pytest.mark.parametrize("side", [64, 700])
@pytest.mark.parametrize(
    ("colors", "outline", "expected"),
    [
        (["white"], None, 0),
        (["#f0f0e0"], None, 0),
        (["#ffffff60"], None, 0),
        (["red", "white"], None, 0),
        (["black", "white"], None, 128),
        (["black"], None, 255),
        (["yellow", "blue"], None, 255),
        (["white"], "black", 255),
        ([], None, 255),
    ],
)
def test_background_keeps_content_visible(colors, outline, expected, side):
    logo = draw_logo(*colors, outline=outline, side=side)
    for image in (
        logo,
        logo.quantize(method=Image.Quantize.FASTOCTREE),
        Image.open(io.BytesIO(preprocessing.encode_pil_image(logo))),
    ):
        assert convert_to_rgb(image).getpixel((0, 0)) == (expected,) * 3
        assert convert_to_rgb(image, background="white").getpixel((0, 0)) == (255,) * 3


@pytest.mark.parametrize("decoder", ["pillow", "worker", pytest.param("dali", marks=needs_dali)])
@pytest.mark.parametrize(
    "config", [replace(DECODE_CONFIG, image_bits=14), replace(DECODE_CONFIG, image_bits=16, background="white")]
)
def test_every_decoder_applies_the_conversion(decoder, config):
    files = [*encode_deep_files(RAMP << 4).values(), encode_image(draw_logo("white", side=16))]
    if decoder == "worker":
        decoded = decode_in_worker(files, config)
    else:
        decoded = get_decoder(decoder, torch.device("cpu"))(files, config)
    *deep_images, logo = (np.asarray(image.pixels) for image in decoded)
    assert all(np.array_equal(pixels[..., 1], RAMP >> (config.image_bits - 12)) for pixels in deep_images)
    assert logo.min() == (255 if config.background == "white" else 0)


def test_migration_restores_format_2_bytes_of_in_memory_images():
    images = [Image.fromarray(RAMP << 4), draw_logo("white", side=16)]
    deep, logo = migrate_memory_images(
        [MemoryImage(preprocessing.encode_pil_image(image).__bytes__) for image in images]
    )
    assert deep.read() == b"P6 16 16 255\n" + np.dstack([RAMP >> 4] * 3).astype(np.uint8).tobytes()
    assert logo.read() == b"P6 16 16 255\n" + b"\xff" * 768
