"""Decoding with Pillow and with DALI."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from muap_fast.errors import DeviceError
from muap_fast.modalities.causes import CauseKind
from muap_fast.modalities.image import decoding, preprocessing
from muap_fast.modalities.image.dali import DaliPipeline, is_dali_compatible_with_driver
from muap_fast.modalities.image.decoding import ImageDecoder, get_decoder
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.modalities.image.sources import BadImageError
from muap_fast.runtime.console import duplicate_filter
from tests.support.data_builders import encode_image, make_solid_image
from tests.support.image_decoding import (
    PROCESSOR_CONFIGS,
    get_processor_pixels,
    make_noise,
    needs_dali,
)
from tests.support.image_files import (
    make_decoding_cases,
)

CPU = torch.device("cpu")
SQUARE = DecodeConfig(96, 8, "square")
ASPECT = DecodeConfig(96, 8, "aspect")
DALI_DEVICES = [
    pytest.param("cpu", marks=needs_dali),
    pytest.param("cuda", marks=[pytest.mark.gpu, needs_dali]),
]


def get_host_pixels(image):
    return image.pixels.cpu().numpy() if torch.is_tensor(image.pixels) else image.pixels


def iter_mean_differences(decoder, config):
    """Yields the name of each decoding case, and the mean difference of its pixels from the expected ones."""
    cases = make_decoding_cases()
    images = decoder([case.content for case in cases.values()], config)
    for (name, case), image in zip(cases.items(), images, strict=True):
        size = config.get_target_size(case.expected.height, case.expected.width)[::-1]
        expected = np.asarray(case.expected.convert("RGB").resize(size, Image.Resampling.BICUBIC))
        yield name, np.abs(get_host_pixels(image).astype(int) - expected).mean()


@pytest.mark.parametrize("config", [SQUARE, ASPECT])
def test_pillow_returns_upright_image_over_white(config):
    assert [name for name, difference in iter_mean_differences(get_decoder("pillow", CPU), config) if difference] == []


@pytest.mark.parametrize("case_name", ["exif 6", "exif png", "exif with a mistyped tag"])
def test_pil_source_is_oriented_without_being_modified(case_name):
    content = make_decoding_cases()[case_name].content
    image, untouched = (Image.open(io.BytesIO(content)) for _ in range(2))
    for _ in range(2):
        assert np.array_equal(
            preprocessing.decode_image(image, ASPECT).pixels, preprocessing.decode_image(content, ASPECT).pixels
        )
    assert np.array_equal(image, untouched) and image.info == untouched.info and image.getexif() == untouched.getexif()


@pytest.mark.parametrize("device", DALI_DEVICES)
@pytest.mark.parametrize("config", [SQUARE, ASPECT])
def test_dali_matches_pillow(device, config, monkeypatch):
    decoded = []
    decode_batch = DaliPipeline.decode_batch

    def record_decoded_images(*arguments):
        decoded.extend(decode_batch(*arguments))
        return decoded

    monkeypatch.setattr(DaliPipeline, "decode_batch", record_decoded_images)
    difference_by_name = dict(iter_mean_differences(get_decoder("dali", torch.device(device)), config))
    assert max(difference_by_name.values()) <= 1, difference_by_name
    assert [image.device.type for image in decoded] == [device] * sum(
        is_for_dali for _, _, is_for_dali in make_decoding_cases().values()
    )


@pytest.mark.parametrize("device", DALI_DEVICES)
@pytest.mark.parametrize(
    "config", [*PROCESSOR_CONFIGS, DecodeConfig(224, 32, "crop"), DecodeConfig(224, 16, "square", filter="bilinear")]
)
def test_dali_matches_image_processors(device, config):
    rng = np.random.default_rng(0)
    files = make_decoding_cases()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        # With an odd margin, a crop before the rotation is off by a pixel.
        for size in [(56, 71), (71, 56), rng.integers(90, 360, 2)]:
            content = encode_image(Image.fromarray(make_noise(rng, *size)), "JPEG", exif=exif)
            files[f"{size}, {orientation}"] = content, ImageOps.exif_transpose(Image.open(io.BytesIO(content))), True
    thin = Image.fromarray(make_noise(rng, 20, 90))
    files["thin"] = encode_image(thin), thin, config.mode != "crop"
    for side in (4, 12, 16):
        board = Image.fromarray(np.indices((side, side)).sum(0) % 2 == 1).convert("RGB")
        files[f"chessboard {side}"] = encode_image(board), board, side == 16
    actual = get_decoder("dali", torch.device(device))([content for content, _, _ in files.values()], config)
    for (name, (_, image, is_for_dali)), decoded in zip(files.items(), actual, strict=True):
        difference = np.abs(get_host_pixels(decoded).astype(int) - get_processor_pixels(image, config)).mean()
        assert torch.is_tensor(decoded.pixels) == is_for_dali, name
        assert difference <= (1 if is_for_dali else 0), name


@pytest.mark.parametrize("device", DALI_DEVICES)
def test_dali_recovers_after_broken_files(device):
    jpeg, png = make_decoding_cases()["jpeg"].content, make_decoding_cases()["png"].content
    broken = [jpeg[: len(jpeg) // 2], b"junk", png[:200] + bytes(900) + png[1100:]]
    decoder = get_decoder("dali", torch.device(device))
    *errors, valid_image = decoder([*broken, make_solid_image(7)], SQUARE)
    assert [error.cause.kind for error in errors] == [CauseKind.BROKEN_IMAGE] * 3
    assert (
        valid_image.pixels[0, 0].tolist()
        == decoder([make_solid_image(7)], SQUARE)[0].pixels[0, 0].tolist()
        == [7, 0, 0]
    )


@needs_dali
def test_decoder_mismatch_raises(monkeypatch):
    decode_batch = DaliPipeline.decode_batch
    monkeypatch.setattr(
        DaliPipeline, "decode_batch", lambda *arguments: [image + 2 for image in decode_batch(*arguments)]
    )
    with pytest.raises(DeviceError, match="--decoder pillow"):
        ImageDecoder(True, CPU)([make_solid_image(7)], SQUARE)


@needs_dali
def test_fallback_from_dali_is_logged(monkeypatch, capsys):
    monkeypatch.setattr(DaliPipeline, "decode_batch", lambda *_: None)
    duplicate_filter.logged_messages.clear()
    assert ImageDecoder(True, CPU)([make_solid_image(7)], SQUARE)[0].pixels[0, 0].tolist() == [7, 0, 0]
    assert "DALI refused" in capsys.readouterr().err


def test_without_dali_auto_uses_pillow_and_dali_raises(monkeypatch):
    monkeypatch.setattr(decoding, "get_dali_version", lambda: None)
    assert "DALI" not in get_decoder("auto", torch.device("cuda")).name
    with pytest.raises(DeviceError, match="needs NVIDIA DALI"):
        get_decoder("dali", CPU)


@needs_dali
def test_auto_uses_pillow_if_dali_needs_newer_cuda(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    assert is_dali_compatible_with_driver()
    monkeypatch.setattr(torch.version, "cuda", "11.8")
    assert "DALI" not in get_decoder("auto", torch.device("cuda")).name
    assert "Pillow decodes" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["LOCAL_SIZE", "LOCAL_WORLD_SIZE"])
def test_ranks_share_the_cores(name, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    for variable, value in {"RANK": "0", "WORLD_SIZE": "8", name: "8"}.items():
        monkeypatch.setenv(variable, value)
    assert ImageDecoder(False, CPU).thread_count == 2


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_oversized_image_is_rejected_by_its_header(side):
    png = make_solid_image(1)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (error,) = get_decoder("pillow", CPU)(
        [png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]], SQUARE
    )
    assert isinstance(error, BadImageError)
    assert error.cause.kind == CauseKind.IMAGE_TOO_LARGE


def test_huge_images_are_in_separate_dali_batches():
    side = int((preprocessing.MAX_PIXELS * 0.6) ** 0.5)
    headers = dict(enumerate(preprocessing.ImageHeader((n, n), 1) for n in (side, 10, side, side)))
    assert list(decoding._split_into_dali_batches(headers)) == [[0, 1], [2], [3]]


@pytest.mark.parametrize(
    ("size", "target_size"),
    [
        ((500, 500), (384, 384)),
        ((480, 640), (384, 512)),
        ((6918, 4667), (544, 384)),
        ((1080, 1920), (352, 608)),
        ((1, 5000), (32, 608)),
    ],
)
def test_aspect_mode_matches_mpvr_sizes(size, target_size):
    config = DecodeConfig(384, 32, "aspect")
    assert config.get_target_size(*size) == target_size
    assert config.count_patches(*target_size) <= config.max_patch_count == 12 * 19
