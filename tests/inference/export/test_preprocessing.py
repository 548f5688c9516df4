"""The predict.py in an export reads texts and images as `predict` does, for new adapters and stored ones."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import muap_fast
from muap_fast.errors import DataError
from tests.support import tiny
from tests.support.data_builders import write_brightness_data
from tests.support.exports import assert_same_predictions, encode_image, write_random_adapter

pytestmark = pytest.mark.usefixtures("cached_conversion")

STORED_RUNS = Path(__file__).parents[2] / "formats"
TEXTS = ["NA", " NULL ", "\\N", "[]", "#REF!", "['one', 'two']", "Na", "one"]


def make_images():
    """Returns 16-bit files with 10-bit and 12-bit values, and a white logo on a transparent background."""
    rng = np.random.default_rng(0)
    logo = Image.new("RGBA", (24, 24))
    ImageDraw.Draw(logo).ellipse((4, 4, 20, 20), fill="white")
    gray_images = [Image.fromarray(rng.integers(0, 2**bits, (12, 12), np.uint16)) for bits in (10, 12)]
    return [encode_image(gray_images[0]), encode_image(gray_images[1], "TIFF"), encode_image(logo)]


def load_script(run, output_directory, **options):
    return runpy.run_path(str(muap_fast.export(run, output_directory, **options) / "predict.py"))["Predictor"]()


def assert_same_as_predict(run, output_directory, **options):
    """Returns one row for each of `TEXTS`, followed by one for each of `make_images()`."""
    images = make_images()
    texts = TEXTS + ["one"] * len(images)
    images = images[:1] * len(TEXTS) + images
    expected = muap_fast.load(run, precision="fp32", decoder="pillow", **options).predict(texts, images)
    assert_same_predictions(load_script(run, output_directory, **options).predict(texts, images), expected)
    return expected


@pytest.mark.parametrize("options", [{}, {"image_bits": 12}, {"image_bits": 16, "background": "white"}], ids=str)
def test_null_markers_16_bit_images_and_transparency_match_predict(tiny_backbone, tmp_path, options):
    rows = assert_same_as_predict(write_random_adapter(tmp_path / "run", tiny_backbone, **options), tmp_path / "out")
    assert [row["case"] for row in rows[: len(TEXTS)]] == ["text_missing"] * 5 + ["complete"] * 3


@pytest.mark.parametrize("version", ["1", "2"])
def test_stored_adapter_keeps_its_preprocessing(tmp_path, version):
    run = STORED_RUNS / version
    rows = assert_same_as_predict(run, tmp_path, backbone=run / "backbone")
    assert {row["case"] for row in rows} == {"complete"}


@pytest.mark.parametrize("modality", ["text", "image"])
def test_untrained_modality_is_ignored(tiny_settings, tmp_path, modality):
    untrained = {"text": "image", "image": "text"}[modality]
    run = muap_fast.train(
        **tiny_settings | {f"{untrained}_column": "", "missing": "auto", "missing_rate": None}, max_steps=1
    )
    script = load_script(run, tmp_path / "out")
    inputs = {"texts": ["one"], "images": make_images()[:1]}
    expected = muap_fast.load(run, precision="fp32", decoder="pillow").predict(**inputs)
    assert expected[0]["case"] == f"{untrained}_missing"
    assert_same_predictions(script.predict(**inputs), expected)
    with pytest.raises(ValueError, match=f"sample 0 has no {modality}"):
        script.predict(**inputs | {f"{modality}s": None})


def test_placeholder_image_counts_as_missing(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 40})
    placeholder = Image.new("RGB", (96, 96), "silver")
    ImageDraw.Draw(placeholder).ellipse((20, 20, 76, 76), fill="navy")
    for index in range(30):
        placeholder.save(data / f"train{index}.png")
    run = muap_fast.train(**tiny_settings | {"data": data, "missing": "auto", "missing_rate": None}, max_steps=1)
    copies = [data / "train0.png", encode_image(placeholder.resize((80, 80)), "JPEG", quality=90), placeholder]
    texts = ["one"] * 4 + [None]
    images = [*copies, data / "train39.png", placeholder]
    expected = muap_fast.load(run, precision="fp32", decoder="pillow").predict(texts, images)
    assert [row["case"] for row in expected] == ["image_missing"] * 3 + ["complete", "text_missing"]
    assert_same_predictions(load_script(run, tmp_path / "out").predict(texts, images), expected)
    assert "scipy" in (tmp_path / "out/requirements.txt").read_text()


def test_lower_bit_depth_than_in_training_is_rejected(tiny_settings, tmp_path):
    data = write_brightness_data(tmp_path / "16", 8)
    data_12_bit = write_brightness_data(tmp_path / "12", 4)
    run = muap_fast.train(**tiny_settings | {"data": data, "missing": "auto", "missing_rate": None}, max_steps=1)
    script = load_script(run, tmp_path / "out")
    images = [data / "test0.png", data / "test1.png"]
    images_12_bit = [data_12_bit / "test0.png", data_12_bit / "test1.png"]
    expected = muap_fast.load(run, precision="fp32").predict(images=images)
    assert_same_predictions(script.predict(images=images), expected)
    with pytest.raises(ValueError, match="--image-bits 12 if it has that depth"):
        script.predict(images=images_12_bit[1:])
    with pytest.raises(DataError, match="image_bits=12 if it has that depth"):
        muap_fast.load(run).predict(images=images_12_bit[1:])
    assert muap_fast.load(run, precision="fp32", image_bits=12).predict(images=images_12_bit) == expected
    # This also caches the embeddings of the dark images, which the next call must not use.
    muap_fast.evaluate(run, data=data_12_bit, image_bits=16, check_overlap=False)
    with pytest.raises(DataError, match="does not match image_bits"):
        muap_fast.evaluate(run, data=data_12_bit, check_overlap=False)
