"""`evaluate` and `predict` read the files that the run read, or raise an error."""

import shutil

import numpy as np
import pytest

import muap_fast
from muap_fast.errors import DataError
from muap_fast.inference.reading_defaults import AmbiguousImageDirectoryError
from muap_fast.storage.files import read_json_object, write_json
from tests.support import tiny


@pytest.fixture
def run(tiny_settings, tmp_path):
    """A run that read its images from `images`. Its tables are in `tables`, with other images of the same names."""
    image_dir = tiny.write_data(tmp_path / "images")
    tables = shutil.copytree(image_dir, tmp_path / "tables")
    rng = np.random.default_rng(1)
    for path in tables.glob("*.png"):
        tiny.make_image(rng).save(path)
    return muap_fast.train(**tiny_settings | {"data": tables, "epochs": 1}, image_dir=image_dir, baselines=False)


def compute_loss(run, data, **options):
    return muap_fast.evaluate(run, data=data, precision="fp32", resamples=0, **options)["results"][0]["loss"]


def copy_adapter(run, directory):
    directory.mkdir()
    for name in ("adapter.json", "adapter.safetensors"):
        shutil.copy(run.folder / name, directory)
    return directory


def test_training_tables_use_the_recorded_image_dir(run, tmp_path):
    expected = pytest.approx(run.metrics["test"]["loss"], rel=1e-5)
    tables = tmp_path / "tables"
    for adapter in (run, copy_adapter(run, tmp_path / "copy")):
        assert compute_loss(adapter, tables) == expected
    assert compute_loss(run, tables / "test.csv") == expected != compute_loss(run, tables, image_dir=tables)
    predictor = muap_fast.load(run)
    assert predictor.predict(data=tables / "test.csv") == predictor.predict(data=tmp_path / "images/test.csv")
    assert str(tmp_path) not in (run.folder / "adapter.json").read_text()


def test_another_table_uses_the_only_directory_that_has_its_images(run, tmp_path):
    expected = pytest.approx(run.metrics["test"]["loss"], rel=1e-5)
    (tmp_path / "new").mkdir()
    assert compute_loss(run, shutil.copy(tmp_path / "tables/test.csv", tmp_path / "new")) == expected
    assert compute_loss(run, shutil.copytree(tmp_path / "images", tmp_path / "identical")) == expected
    other_table = tiny.write_data(tmp_path / "other-names", splits={"extra": 15}) / "extra.csv"
    assert compute_loss(run, other_table, check_overlap=False) != expected


def test_another_table_whose_names_match_both_directories_is_rejected(run, tmp_path):
    table = shutil.copy(tmp_path / "tables/test.csv", tmp_path / "tables/new.csv")
    with pytest.raises(AmbiguousImageDirectoryError, match="Pass image_dir"):
        compute_loss(run, table)
    with pytest.raises(AmbiguousImageDirectoryError, match="Pass image_dir"):
        muap_fast.load(run).predict(data=table)


def test_image_dir_is_required_without_the_data_record(run, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "other-cache"))
    for adapter in (run, copy_adapter(run, tmp_path / "copy")):
        with pytest.raises(AmbiguousImageDirectoryError, match="Pass image_dir"):
            compute_loss(adapter, tmp_path / "tables", backbone=tiny_backbone)
        loss = compute_loss(adapter, tmp_path / "tables", backbone=tiny_backbone, image_dir=tmp_path / "images")
        assert loss == pytest.approx(run.metrics["test"]["loss"], rel=1e-5)


def test_settings_file_cannot_choose_the_files(tiny_run, tiny_data, tmp_path):
    shared = copy_adapter(tiny_run, tmp_path / "shared")
    table = shutil.copy(tiny_data / "test.csv", tmp_path)
    settings = read_json_object(tiny_run.folder / "settings.json")
    write_json(shared / "settings.json", settings | {"data": table, "image_dir": str(tiny_data), "on_bad_rows": "skip"})
    with pytest.raises(DataError, match="image not found"):
        compute_loss(shared, table)


def test_recorded_test_table_replaces_the_test_split_of_data(tiny_settings, tmp_path):
    other = tiny.write_data(tmp_path / "other", splits={"test": 7})
    run = muap_fast.train(**tiny_settings, test=other / "test.csv", max_steps=0)
    (result,) = muap_fast.evaluate(run, data=tiny_settings["data"], check_overlap=False)["results"]
    assert result["samples"] == run.metrics["test"]["samples"] == 7
