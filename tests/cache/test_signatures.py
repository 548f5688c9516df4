"""Signatures reuse the decoding for the model, and are the same however an image is decoded."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from muap_fast.cache import signatures as signature_cache
from muap_fast.cache.signatures import decode_signatures
from muap_fast.config.images import ImageOptions
from muap_fast.data.signatures import compute_signatures
from muap_fast.embedding import image_embedding
from muap_fast.modalities.image import preprocessing
from muap_fast.modalities.image.decoding import get_decoder
from muap_fast.modalities.image.sizing import DecodeConfig
from tests.support.data_builders import encode_image, load_test_dataset, write_split
from tests.support.image_decoding import (
    decode_in_worker,
    needs_dali,
)
from tests.support.image_files import (
    RAMP,
    draw_logo,
    encode_deep_files,
)
from tests.support.sample_images import COPY_FUNCTIONS, make_natural_image


def make_files():
    image = make_natural_image(0).resize((640, 480))
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = 6
    files = [
        encode_image(image, "JPEG"),
        encode_image(image, "JPEG", exif=exif),
        encode_image(image, "TIFF", exif=exif),
    ]
    files += [
        encode_image(draw_logo("white")),
        encode_image(draw_logo("white").quantize()),
        encode_image(image.convert("L")),
    ]
    return files + list(encode_deep_files(RAMP << 2).values())


def load_train(directory, files, **settings):
    write_split(directory, "train", files, [f"text {index}" for index in range(len(files))])
    return load_test_dataset(directory, **settings)[0].splits["train"]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("options", [{}, {"image_bits": 16, "background": "white"}], ids=str)
def test_threads_and_workers_give_the_same_signature_under_any_options(on_device, options):
    files = make_files()
    config = DecodeConfig(16, 4, "crop", on_device, with_thumbnail=True, **options)
    from_worker = decode_in_worker(files, config)
    for decoded in (from_worker, [preprocessing.decode_image(content, config) for content in files]):
        signatures = compute_signatures(np.stack([image.thumbnail for image in decoded]))
        assert np.array_equal(signatures, decode_signatures(files)[0])


@pytest.mark.parametrize("prefetch_depth", [0, 2])
@pytest.mark.parametrize("cache", [True, False])
def test_cold_cache_decodes_every_image_once(tmp_path, monkeypatch, cache, prefetch_depth):
    files = [encode(make_natural_image(index)) for index in range(20) for encode in COPY_FUNCTIONS.values()]
    expected, _ = decode_signatures(files)
    modes = []
    decoder = get_decoder("pillow", torch.device("cpu"))
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(image_embedding.PREFETCH_DEPTH_BY_DEVICE, "cpu", prefetch_depth)

    def record_modes(sources, config):
        modes.extend([config.mode] * len(sources))
        return decode_with_pillow(sources, config)

    decode_with_pillow = decoder._pillow
    monkeypatch.setattr(decoder, "_pillow", record_modes)
    signatures = load_train(tmp_path, files, cache=cache, decoder="pillow").signatures
    assert modes == ["square"] * len(files)
    assert np.array_equal(signatures.table[signatures.indices], expected)


@pytest.mark.parametrize("decoder", ["pillow", pytest.param("dali", marks=needs_dali)])
def test_signatures_depend_on_no_setting(tmp_path, decoder):
    files = make_files()
    options = ImageOptions(background="white")
    signatures = load_train(
        tmp_path, files, cache=False, decoder=decoder, image_options=options, repeated_image="keep"
    ).signatures
    assert np.array_equal(signatures.table[signatures.indices], decode_signatures(files)[0])


def test_clusters_are_cached_for_one_set_of_images(tmp_path, monkeypatch):
    files = [encode(make_natural_image(index)) for index in range(4) for encode in COPY_FUNCTIONS.values()]
    expected = load_train(tmp_path, files).near_hashes.images
    assert len(set(load_train(tmp_path, files[4:]).near_hashes.images)) == 3
    monkeypatch.delattr(signature_cache, "cluster_images")
    assert np.array_equal(load_train(tmp_path, files).near_hashes.images, expected) and len(set(expected)) == 4


def test_16_bit_color_has_signature_of_its_8_bit_version():
    files = [encode_image(Image.fromarray(RAMP.astype(np.uint8))), *encode_deep_files(RAMP).values()]
    signatures = decode_signatures(files)[0]
    assert (signatures == signatures[0]).all()
