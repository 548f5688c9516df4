"""The predict.py in an export runs by itself, resizes images as `predict` does, and validates its input."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import muap_fast
from muap_fast.modalities.image.preprocessing import decode_image
from muap_fast.modalities.image.sizing import DecodeConfig
from tests.support import docs, tiny
from tests.support.exports import IMAGES, assert_same_predictions, encode_image, link_packages, script


def test_script_runs_in_any_directory_with_only_its_four_packages(export_directory, tiny_run, tiny_data, tmp_path):
    packages = link_packages(tmp_path / "packages", ("onnxruntime", "tokenizers", "numpy", "pillow"))
    moved_export = shutil.copytree(export_directory, tmp_path / "moved")
    image = tiny_data / "test0.png"

    def run_python(*arguments, cwd=tmp_path):
        command = [sys.executable, "-S", *arguments]  # -S omits site-packages.
        return subprocess.run(command, cwd=cwd, env={"PYTHONPATH": str(packages)}, capture_output=True, text=True)

    for name in ("torch", "transformers", "muap_fast"):
        assert "ModuleNotFoundError" in run_python("-c", f"import {name}").stderr

    process = run_python(moved_export / "predict.py", "--text", "one two", "--image", image)
    assert (process.returncode, process.stderr) == (0, "")
    expected = muap_fast.load(tiny_run, precision="fp32").predict(["one two"], [image])
    assert_same_predictions([json.loads(process.stdout)], expected)

    process = run_python(moved_export / "predict.py", "--image", "nonexistent.png")
    assert process.returncode == 2
    assert "nonexistent.png" in process.stderr and "Traceback" not in process.stderr

    shutil.copy(image, moved_export / "flag.png")
    example = docs.read_python_example("guides/export.md", "from predict import")
    program = f"{example}\nimport os; print(len(rows), os.environ['ORT_DISABLE_TELEMETRY'])"
    process = run_python("-c", program, cwd=moved_export)
    assert process.stdout == "2 1\n", process.stderr


def iter_edge_case_images():
    """Yields encoded images in unusual modes, orientations and sizes."""
    rng = np.random.default_rng(1)
    rgb = tiny.make_image(rng, (19, 14))
    gray_16_bit = Image.fromarray(rng.integers(0, 4, (14, 19), np.uint16) * 20_000)
    rgba = Image.fromarray(rng.integers(0, 256, (14, 19, 4), np.uint8))
    for image in (rgba, rgba.convert("LA"), rgb.convert("1"), rgb.convert("L"), rgb.quantize(8), gray_16_bit):
        yield encode_image(image)
    yield encode_image(gray_16_bit, transparency=20_000)
    yield encode_image(rgb.quantize(8), "GIF", transparency=2)
    yield encode_image(rgb.convert("CMYK"), "JPEG")
    yield encode_image(rgb, "JPEG", exif=b"Exif\0\0corrupt")
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        for format in ("JPEG", "PNG", "WEBP", "TIFF"):
            yield encode_image(rgb, format, exif=exif)
    for size in [(1, 1), (3, 9000), (9001, 2), *rng.integers(1, 200, (30, 2)).tolist()]:
        yield encode_image(tiny.make_image(rng, size))


@pytest.mark.parametrize(("mode", "filter"), [("square", "bilinear"), ("aspect", "bicubic"), ("crop", "bicubic")])
def test_script_pixels_equal_predict_pixels(mode, filter):
    decode_config = DecodeConfig(48, 4, mode, filter=filter)
    for content in iter_edge_case_images():
        expected = decode_image(content, decode_config).pixels
        for source in (content, io.BytesIO(content), Image.open(io.BytesIO(content))):
            image = script.open_image(script.read_source(source))
            image = script.convert_to_rgb(image, decode_config.image_bits, decode_config.background)
            np.testing.assert_array_equal(script.resize_image(image, 48, 4, mode, filter), expected)


def test_script_reads_png_with_large_metadata(export_directory):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    content = encode_image(IMAGES[0], pnginfo=metadata)
    predictor = script.Predictor(export_directory)
    assert predictor.predict(None, [content, bytearray(content)]) == predictor.predict(None, [IMAGES[0]] * 2)


@pytest.mark.parametrize(
    ("texts", "images", "message"),
    [
        (None, None, "give a list"),
        ("one", None, "give a list"),
        ({"one": 1}, None, "give a list"),
        (["one"], [None, None], "with one length"),
        (["one"] * 20 + [" "], None, "sample 20 has neither"),
        ([3], None, r"texts\[0\] must be a string"),
        ([np.float32("nan")], None, "sample 0 has neither"),
        (None, [np.zeros((3, 3), np.uint8)], "give a path, .* not ndarray"),
        (None, [b"junk"], r"images\[0\] can't be read"),
        (None, [encode_image(IMAGES[1])[:200]], "truncated"),
        (None, [encode_image(IMAGES[0], "EPS")], "cannot identify"),
        (None, [Image.new("F", (3, 3))], "8 or 16 bits"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_script_rejects_invalid_input(export_directory, texts, images, message):
    with pytest.raises(ValueError, match=message):
        script.Predictor(export_directory).predict(texts, images)


def test_script_accepts_dataframe_columns(export_directory):
    pandas = pytest.importorskip("pandas")
    predictor = script.Predictor(export_directory)
    images = pandas.Series([float("nan"), encode_image(IMAGES[0])], index=[7, 3])
    rows = predictor.predict(pandas.Series(["one", None], dtype="string"), images)
    assert rows == predictor.predict(["one", None], [None, IMAGES[0]])
    assert predictor.predict([], []) == []
