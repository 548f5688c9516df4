"""A run's held-out samples and placeholder images, through training, resuming and prediction."""

import json
import shutil

import pytest
from PIL import Image

import muap_fast
from muap_fast.errors import ArtifactError
from muap_fast.training import stored_split
from tests.support import tiny
from tests.support.data_builders import encode_image, write_csv, write_file
from tests.support.sample_images import COPY_FUNCTIONS, make_icon, make_natural_image

LEGACY_VALIDATION_IDS = [2, 5, 6, 9, 23, 30, 52, 61, 64]  # from a release that wrote no split.json


def write_table(directory, placeholder_count=0):
    """Writes 20 images in two encodings each, followed by `placeholder_count` rows that share one image."""
    files = [
        encode(make_natural_image(seed)) for seed in range(20) for encode in (encode_image, COPY_FUNCTIONS["jpeg"])
    ]
    rows = [["id", "image", "text", "label"]]
    for index, content in enumerate(files + [encode_image(make_icon(0))] * placeholder_count):
        text = f"{tiny.WORDS[index // 10]} {tiny.WORDS[index % 10]}"
        rows.append([index, write_file(directory / f"{index}.png", content).name, text, "ab"[index // 2 % 2]])
    return write_csv(directory / "table.csv", rows)


def read_validation_ids(run):
    return [int(row["id"]) for row in tiny.read_csv(run.folder / "val_predictions.csv")]


def test_resume_reads_split_from_file_and_rejects_corrupt_indices(tiny_settings, tmp_path, monkeypatch):
    run = muap_fast.train(**tiny_settings | {"data": write_table(tmp_path, 50)}, max_steps=1)
    ids = read_validation_ids(run)
    natural_image_ids = {index for index in ids if index < 40}
    assert natural_image_ids and natural_image_ids == {index ^ 1 for index in natural_image_ids}
    monkeypatch.delattr(stored_split, "hold_out_validation")
    monkeypatch.delattr(stored_split, "find_placeholder_images")
    resumed = muap_fast.train(output=run.folder, resume=True, max_steps=2)
    assert (read_validation_ids(resumed), resumed.metrics["fingerprints"]) == (ids, run.metrics["fingerprints"])

    path = run.folder / "split.json"
    content = json.loads(path.read_text())
    for indices in ([-1], [90]):
        path.write_text(json.dumps(content | {"held_out_indices": indices}))
        with pytest.raises(ArtifactError, match=r"split\.json is corrupt"):
            muap_fast.train(output=run.folder, resume=True)


def test_resume_without_split_file_recomputes_same_split(tiny_settings, tmp_path):
    run = muap_fast.train(**tiny_settings | {"data": write_table(tmp_path, 50)}, max_steps=1)
    copy = shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("split.json", ".muap"))
    resumed = muap_fast.train(output=copy, resume=True, max_steps=2)
    assert resumed.metrics["fingerprints"] == run.metrics["fingerprints"]
    assert (copy / "split.json").read_text() == (run.folder / "split.json").read_text()


def test_legacy_run_without_split_file_resumes_with_legacy_grouping(tiny_settings, tmp_path):
    settings = tiny_settings | {"data": write_table(tmp_path, 50), "repeated_image": "keep", "reader_version": 1}
    run = muap_fast.train(**settings, max_steps=1)
    (run.folder / "split.json").unlink()
    for max_steps in (2, 3):
        resumed = muap_fast.train(output=run.folder, resume=True, max_steps=max_steps)
        assert read_validation_ids(resumed) == LEGACY_VALIDATION_IDS
    assert resumed.metrics["overlap"]["val"]["samples"] == sum(
        index < 40 and index ^ 1 not in LEGACY_VALIDATION_IDS for index in LEGACY_VALIDATION_IDS
    )


def test_adapter_treats_its_placeholder_image_as_missing(tiny_settings, tmp_path):
    settings = tiny_settings | {"missing": "none", "missing_rate": None, "max_steps": 2}
    run = muap_fast.train(**settings | {"data": write_table(tmp_path, 50)})
    copy = write_file(tmp_path / "copy.jpg", COPY_FUNCTIONS["stretched jpeg"](make_icon(0)))
    with Image.open(copy) as opened:
        images = [None, tmp_path / "40.png", copy, opened, make_icon(1)]
        without_image, *placeholders, with_other_image = muap_fast.load(run, precision="fp32").predict(
            ["one two"] * 5, images
        )
    for row in placeholders:
        assert (row["case"], row["p_a"]) == (without_image["case"], pytest.approx(without_image["p_a"], abs=1e-5))
    assert with_other_image["case"] != without_image["case"]

    rows = [["image", "text", "label"], [copy.name, "ten ten one", "a"], ["0.png", "ten ten two", "b"]]
    with_copy = write_csv(tmp_path / "with_copy.csv", rows)
    rows[1][0] = ""
    (actual,), (expected,) = (
        muap_fast.evaluate(run, data=table, precision="fp32")["results"]
        for table in (with_copy, write_csv(tmp_path / "without.csv", rows))
    )
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    continued = muap_fast.train(
        init_from=run.folder, data=write_table(tmp_path / "few", 2), output=tmp_path / "next", max_steps=0
    )
    assert muap_fast.load(continued).predict(["one two"], [copy])[0]["case"] == without_image["case"]
