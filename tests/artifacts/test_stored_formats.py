"""Stored files of every format load in this release. Never regenerate a directory in tests/formats; add one.

Each is a run stopped after 3 of its 8 steps, with its data and backbone, and `expected.json` from that release.
`python -m tests.formats.write_fixture` writes the current format's.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import muap_fast
from muap_fast.artifacts import checkpoint
from muap_fast.artifacts.format_version import FORMAT_VERSION
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_json
from tests.support import tiny
from tests.support.predictions import drop_confidence

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=[*range(1, FORMAT_VERSION + 1), "2-ma"])
def stored_run(request, tmp_path):
    directory = shutil.copytree(FORMATS / str(request.param), tmp_path / "run")
    return directory, json.loads((directory / "expected.json").read_text())


def test_adapter_reproduces_stored_predictions(stored_run):
    directory, expected = stored_run
    image = directory / "data" / "train0.png"
    rows = muap_fast.load(directory, precision="fp32", decoder="pillow").predict(
        ["one two", None, "ten"], [image, image, None]
    )
    assert drop_confidence(rows) == [pytest.approx(row, abs=1e-5) for row in expected["predictions"]]


def test_resumed_run_matches_uninterrupted_run(stored_run):
    directory, expected = stored_run
    run = muap_fast.train(output=directory, resume=True, data=directory / "data", backbone=directory / "backbone")
    assert [record["loss"] for record in tiny.read_log(directory)] == pytest.approx(expected["losses"], rel=1e-4)
    assert run.metrics["best_step"] == expected["best_step"]


def test_stored_fusion_search_is_not_repeated(tmp_path):
    directory = shutil.copytree(FORMATS / "2-ma", tmp_path / "run")
    run = muap_fast.train(
        output=directory, resume=True, data=directory / "data", backbone=directory / "backbone", max_steps=3
    )
    assert run.metrics["fusion_search"] == read_json_object(FORMATS / "2-ma/fusion-search/scores.json")["runs"]
    assert "fusion layer 1" in (directory / "README.md").read_text()


def test_format_1_run_keeps_its_split_and_fingerprints(tmp_path):
    """Such a run held out ungrouped rows, and fingerprinted its images by name and size."""
    directory = shutil.copytree(FORMATS / "1", tmp_path / "run")
    for index in (1, 2, 4, 5, 7, 8):
        shutil.copy(directory / f"data/train{index // 3 * 3}.png", directory / f"data/train{index}.png")
    paths = {"data": directory / "data", "backbone": directory / "backbone"}
    assert muap_fast.evaluate(directory, data=directory / "data/train.csv")["results"][0]["overlap"] is None
    table = (directory / "data/train.csv").read_text()
    (directory / "data/train.csv").write_text(table.replace("ten", "two", 1))
    with pytest.raises(ArtifactError, match="the data set changed"):
        muap_fast.train(output=directory, resume=True, **paths)
    (directory / "data/train.csv").write_text(table)
    for steps in (5, None):
        assert muap_fast.train(output=directory, resume=True, max_steps=steps, **paths).metrics["val"]["samples"] == 2
    new_run = muap_fast.train(config=directory / "settings.json", output=tmp_path / "new", **paths)
    assert new_run.metrics["val"]["samples"] == 3


def test_image_digests_in_format_1_files_still_match(tmp_path):
    """`1-additions.json` has what the same run's adapter and checkpoint gained once images had digests."""
    directory = shutil.copytree(FORMATS / "1", tmp_path / "run")
    additions = read_json_object(FORMATS / "1-additions.json")
    content = read_json_object(directory / "adapter.json") | {"trained_on": additions["trained_on"]}
    content["backbone"]["tokenizer"] = additions["fingerprints"]["tokenizer"]
    write_json(directory / "adapter.json", content)
    (result,) = muap_fast.evaluate(directory, data=directory / "data", split="train")["results"]
    assert (result["overlap"]["samples"], result["overlap"]["whole"]) == (7, 7)
    path = directory / "checkpoint.safetensors"
    replace(checkpoint.load_checkpoint(path), fingerprints=additions["fingerprints"]).save(path)
    run = muap_fast.train(output=directory, resume=True, data=directory / "data", backbone=directory / "backbone")
    assert run.metrics["steps"] == 8


@pytest.mark.parametrize(
    ("run_name", "setting", "source"), [("grid", "resnet", "resnet"), ("files", "region_features", "features")]
)
def test_visualbert_run_predicts_and_resumes(run_name, setting, source, tmp_path):
    """Both runs share one backbone, and the data of format 2."""
    fixture_directory = FORMATS / "2-visualbert"
    data = FORMATS / "2/data"
    directory = shutil.copytree(fixture_directory / run_name, tmp_path / "run")
    regions = {setting: fixture_directory / source}
    load_options = regions if run_name == "grid" else {}
    predict_options = regions if run_name == "files" else {}
    model = muap_fast.load(
        directory, backbone=fixture_directory / "backbone", precision="fp32", decoder="pillow", **load_options
    )
    rows = model.predict(["one two", None, "ten"], [data / "train0.png"] * 2 + [None], **predict_options)
    expected = read_json_object(directory / "expected.json")
    assert drop_confidence(rows) == [pytest.approx(row, abs=1e-5) for row in expected["predictions"]]
    run = muap_fast.train(output=directory, resume=True, data=data, backbone=fixture_directory / "backbone", **regions)
    assert [record["loss"] for record in tiny.read_log(directory)] == pytest.approx(expected["losses"], rel=1e-4)
    assert run.metrics["best_step"] == expected["best_step"]
