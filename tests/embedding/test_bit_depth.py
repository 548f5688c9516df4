"""Fitting one bit depth to a data set's 16-bit images, and storing it in the adapter."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import muap_fast
from muap_fast.config.images import ImageOptions
from muap_fast.embedding import bit_depth
from muap_fast.errors import DataError
from tests.support.data_builders import encode_image, load_test_dataset, write_brightness_data, write_split
from tests.support.image_files import RAMP, draw_logo


@pytest.mark.parametrize(
    ("peak_values", "expected"), [([0, 0], 0), ([0, 255, 3], 8), ([1023, 200], 10), ([4095, 300], 12), ([40000], 16)]
)
def test_fitted_depth_holds_every_image(peak_values, expected):
    assert bit_depth.choose_image_bits(np.array(peak_values)) == expected


def test_mixed_depths_raise():
    with pytest.raises(DataError, match=r"2 of 3 end at 4,095.*--image-bits 0.*--image-bits 16"):
        bit_depth.choose_image_bits(np.array([4095, 4000, 65535]))


@pytest.mark.parametrize(
    ("peak_values", "expected"), [([0], 0), ([255, 90], 0), ([0, 4095, 3900], 1024), ([4095, 300], 150)]
)
def test_min_peak_value_is_far_below_every_training_image(peak_values, expected):
    assert bit_depth.compute_min_peak_value(np.array(peak_values)) == expected


@pytest.mark.parametrize("shallow_split", ["train", "test"])
def test_splits_with_different_depths_raise(tmp_path, shallow_split):
    for name in ("train", "test"):
        files = [
            encode_image(Image.fromarray((RAMP - RAMP // n) << (2 if name == shallow_split else 4))) for n in (8, 9)
        ]
        write_split(tmp_path, name, files, ["one", "two"])
    with pytest.raises(DataError, match=f"in the {shallow_split} split. Pass --image-bits 0"):
        load_test_dataset(tmp_path)
    assert not load_test_dataset(tmp_path, image_options=ImageOptions(image_bits=0))[1]


@pytest.mark.parametrize("cache", [True, False])
def test_run_on_12_bit_images_equals_run_on_8_bit_images(tiny_settings, tmp_path, cache):
    settings = tiny_settings | {"val_fraction": 0, "cache": cache, "epochs": 1}
    data = write_brightness_data(tmp_path / "8", 0)
    deep_data = write_brightness_data(tmp_path / "12", 4)
    expected = muap_fast.train(**settings | {"data": data})
    # This fills the cache with the same files at another depth.
    other = muap_fast.train(**settings | {"data": deep_data, "output": tmp_path / "other"}, image_bits=16)
    run = muap_fast.train(**settings | {"data": deep_data, "output": tmp_path / "deep"})
    expected_loss = pytest.approx(expected.metrics["test"]["loss"], rel=1e-5)
    assert run.metrics["test"]["loss"] == expected_loss != other.metrics["test"]["loss"]
    assert muap_fast.evaluate(run, data=deep_data, precision="fp32")["results"][0]["loss"] == expected_loss
    assert json.loads((run.folder / "adapter.json").read_text())["image_bits"] == 12
    assert json.loads((run.folder / "settings.json").read_text())["image_bits"] is None
    predictor = muap_fast.load(run, precision="fp32")
    assert predictor.predict(images=[deep_data / "test0.png"]) == predictor.predict(images=[data / "test0.png"])
    overridden = muap_fast.load(run, precision="fp32", image_bits=16)
    expected_predictions = predictor.predict(images=[Image.fromarray(RAMP << 4)])
    assert overridden.predict(images=[Image.fromarray(RAMP << 8)]) == expected_predictions


def test_warm_cache_reads_no_peak_value(tiny_settings, tmp_path, monkeypatch):
    settings = tiny_settings | {"data": write_brightness_data(tmp_path / "data", 2), "max_steps": 0}
    muap_fast.train(**settings)
    monkeypatch.delattr(bit_depth, "read_peak_value")
    run = muap_fast.train(**settings | {"output": tmp_path / "warm"})
    assert json.loads((run.folder / "adapter.json").read_text())["image_bits"] == 10


@pytest.mark.parametrize("version", ["1", "2"])
def test_stored_adapter_keeps_its_preprocessing(version, tmp_path):
    run_directory = shutil.copytree(Path(__file__).parents[1] / "formats" / version, tmp_path / "run")
    predictor = muap_fast.load(run_directory, precision="fp32")
    expected = [Image.fromarray((RAMP >> 4).astype(np.uint8)), Image.new("RGB", (64, 64), "white")]
    actual = predictor.predict(images=[Image.fromarray(RAMP << 4), draw_logo("white")])
    assert actual == predictor.predict(images=expected)
