"""Runs on in-memory tables and on several text or label columns: what they record, resume and predict."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from PIL import Image

import muap_fast
from muap_fast.cli.main import main
from muap_fast.config.data import IN_MEMORY, DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import ArtifactError, ConfigError, DataError
from muap_fast.sweep.grid import read_sweep
from muap_fast.sweep.validation import validate_trial
from muap_fast.training import resource_cache
from tests.support import tiny
from tests.support.sample_tables import set_label_feature


@pytest.fixture(scope="module")
def tables(tiny_data):
    """The tiny dataset as Arrow tables, with each text divided into two columns."""

    def read_table(split):
        rows = tiny.read_csv(tiny_data / f"{split}.csv")
        for row in rows:
            row["title"], _, row["body"] = row.pop("text").partition(" ")
        return pa.Table.from_pylist(rows)

    return {split: read_table(split) for split in tiny.SPLIT_SIZES}


def read_json(directory, name):
    return json.loads((directory / name).read_text())


def test_run_on_in_memory_tables_matches_run_on_files(tiny_run, tiny_settings, tiny_data, tables, tmp_path):
    overrides = {"data": tables, "image_dir": tiny_data, "text_column": ["title", "body"]}
    directory = muap_fast.train(**tiny_settings | overrides, max_steps=5).folder
    assert read_json(directory, "settings.json")["data"] == "<in memory>"
    for rerun_settings in (
        {"resume": True, "output": directory},
        {"config": directory / "settings.json", "output": tmp_path / "b"},
    ):
        with pytest.raises(ConfigError, match="data was a table in memory"):
            muap_fast.train(**rerun_settings)
    with pytest.raises(ArtifactError, match="the data set changed"):
        muap_fast.train(resume=True, output=directory, data=tables | {"train": tables["train"].slice(1)})
    run = muap_fast.train(resume=True, output=directory, **overrides)
    assert (run.metrics["test"], run.metrics["fingerprints"]) == (
        tiny_run.metrics["test"],
        tiny_run.metrics["fingerprints"],
    )

    recorded = read_json(directory, "adapter.json")["data"]
    assert recorded["text_column"] == ["title", "body"] and str(tiny_data) not in json.dumps(recorded)
    model = muap_fast.load(run, precision="fp32")
    assert model.predict(tables, image_dir=tiny_data) == model.predict(data=tiny_data / "test.csv")
    scores = muap_fast.evaluate(run, data=tables["test"], image_dir=tiny_data, precision="fp32", resamples=0)
    assert (scores["data"], scores["fingerprint"]) == ("<in memory>", run.metrics["fingerprints"]["test split"])


def test_split_and_column_flags_work_in_train_resume_and_evaluate(tiny_settings, tiny_data, tables, tmp_path):
    for table in tables.values():
        label_columns = {name: pa.compute.equal(table["label"], name) for name in "cab"}
        pa.csv.write_csv(pa.table(table.to_pydict() | label_columns), tmp_path / f"{len(table)}.csv")
    settings = tiny_settings | {"data": None, "train": tmp_path / "29.csv", "image_dir": tiny_data, "max_steps": 1}
    columns = ["--text-column=title", "--text-column=body", "--label-column=c", "--label-column=a"]
    main(["train", *tiny.to_flags(settings), *columns])
    directory = settings["output"]
    assert [read_json(directory, "adapter.json")[key] for key in ("labels", "multilabel")] == [["c", "a"], True]
    main(["train", "--resume", f"--output={directory}", "--max-steps=2", *columns])
    assert read_json(directory, "metrics.json")["steps"] == 2
    main(["evaluate", str(directory), f"--test={tmp_path}/15.csv", f"--image-dir={tiny_data}", "--resamples=0"])
    other = {"data": tiny_data, "text_column": "text", "label_column": "label", "output": tmp_path / "other"}
    repeated = muap_fast.train(config=directory / "settings.json", max_steps=0, **other)
    assert [read_json(repeated.folder, "settings.json")[key] for key in ("train", "image_dir")] == [None, None]


def test_legacy_run_keeps_numeric_class_labels(tiny_settings, tmp_path):
    table = pa.table({"text": tiny.WORDS, "label": [0, 1] * 5})
    pq.write_table(set_label_feature(table, {"names": ["1", "0"]}), path := tmp_path / "a.parquet")
    directory = muap_fast.train(**tiny_settings | {"data": path}, class_names=False, max_steps=1).folder
    settings = read_json(directory, "settings.json")
    del settings["class_names"]
    (directory / "settings.json").write_text(json.dumps(settings))
    copy = shutil.copytree(directory, tmp_path / "copy")
    metadata = read_json(directory, "adapter.json")
    del metadata["data"]["class_names"]
    metadata["format_version"] = 1
    (copy / "adapter.json").write_text(json.dumps(metadata))
    assert muap_fast.train(resume=True, output=directory, max_steps=2).metrics["steps"] == 2
    by_default, with_numbers, with_names = (
        muap_fast.evaluate(copy, data=path, split="train", resamples=0, **overrides)["fingerprint"]
        for overrides in ({}, {"class_names": False}, {"class_names": True})
    )
    assert by_default == with_numbers != with_names


@pytest.mark.parametrize(
    "entry", [{"image_dir": "/"}, {"test": "a.csv"}, {"text_column": [["a"]]}, {"label_column": ["a"] * 10_001}]
)
def test_adapter_data_settings_reject_paths_and_unbounded_columns(tiny_run, tmp_path, entry):
    copy = shutil.copytree(tiny_run.folder, tmp_path / "copy")
    metadata = read_json(tiny_run.folder, "adapter.json")
    (copy / "adapter.json").write_text(json.dumps(metadata | {"data": metadata["data"] | entry}))
    with pytest.raises(ArtifactError, match=next(iter(entry))):
        muap_fast.load(copy)


def test_predict_applies_on_bad_rows_to_corrupt_image(tiny_run, tiny_data):
    model = muap_fast.load(tiny_run, precision="fp32")
    path = tiny_data / "test0.png"
    with path.open("rb") as file:
        texts = ["one", "one", "two", None]
        images = [np.asarray(Image.open(path)), file, b"junk", "gone.png"]
        with pytest.raises(DataError, match=r"images\[2\]: broken image"):
            model.predict(texts, images)
        assert model.predict(texts, images, on_bad_rows="skip") == model.predict(texts[:2], [path, path])
        assert model.predict(texts, images, on_bad_rows="missing") == model.predict(texts[:3], [path, path, None])


def test_sweep_accepts_column_lists_and_requires_data_with_split_file(tiny_data, tmp_path):
    (path := tmp_path / "sweep.yaml").write_text("settings: {text_column: [title, body]}")
    (trial,) = read_sweep(str(path), {"train": str(tiny_data / "train.csv")}).trials
    assert trial.overrides["text_column"] == ("title", "body")
    with pytest.raises(ConfigError, match="a sweep needs --data"):
        validate_trial(trial)


def test_ranks_with_differently_ordered_tables_are_rejected(tiny_data, tables, monkeypatch):
    digests = []  # Each call simulates another rank.
    distributed = SimpleNamespace(world_size=2, gather_objects=lambda digest: digests.append(digest) or digests)
    monkeypatch.setattr(resource_cache, "get_distributed_context", lambda: distributed)
    options = DatasetOptions(data=IN_MEMORY, image_dir=tiny_data, id_column="", text_column="body")
    first, same, other = (
        read_dataset(options, tables={"data": tables["val"].take(rows)}) for rows in ([0, 3], [0, 3], [3, 0])
    )
    resource_cache._require_same_rows_on_all_ranks(first)
    resource_cache._require_same_rows_on_all_ranks(same)
    with pytest.raises(DataError, match="different rows"):
        resource_cache._require_same_rows_on_all_ranks(other)
