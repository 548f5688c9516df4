"""Hateful Memes, MM-IMDb and UPMC Food-101, as downloaded and as Arrow files."""

import json
from itertools import starmap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from muap_fast.config.data import DatasetOptions, TableOptions
from muap_fast.data.hold_out import hold_out_validation
from muap_fast.data.missing import draw_missing_mask, resolve_missing_mask
from muap_fast.data.readers.layouts.benchmarks import GENRES
from muap_fast.embedding.stream import stream_table
from muap_fast.errors import DataError
from tests.support.data_builders import (
    FakeEmbedder,
    attach_prepared_images,
    get_red_levels,
    load_test_dataset,
    make_fake_embedding,
    make_solid_image,
    read_test_dataset,
    write_csv,
    write_file,
    write_jsonl,
)
from tests.support.sample_tables import (
    write_hateful_memes,
)


def write_mmimdb(directory, json_directory="dataset", image_directory="dataset"):
    ids = [f"{index:07}" for index in range(22)]
    for index, imdb_id in enumerate(ids):
        genres = ["Short", "Comedy"] if index % 2 else ["Drama", "News"]
        if index == 21:
            genres = ["Adult"]  # not one of the 23 classes
        write_file(
            directory / json_directory / f"{imdb_id}.json",
            json.dumps({"plot": ["short", "the longest"], "genres": genres}),
        )
        write_file(directory / image_directory / f"{imdb_id}.jpeg", make_solid_image(index))
    write_file(directory / "split.json", json.dumps({"train": ids[:20], "test": ids[20:]}))


def write_food101(directory):
    for split, indices in {"train": (1, 2), "test": (3,)}.items():
        rows = [
            [f"{class_name}_{index}.jpg", f"{class_name}, no. {index}", class_name]
            for class_name in ("pho", "apple_pie")
            for index in indices
        ]
        write_csv(directory / f"texts/{split}_titles.csv", rows)
        for name, title, class_name in rows:
            write_file(directory / "images" / split / class_name / name, make_solid_image(int(title[-1])))


def write_arrow(path, **columns):
    table = pa.table(columns)
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def test_hateful_memes_first_release_has_unlabeled_test_split(tmp_path):
    write_hateful_memes(tmp_path / "data", ["train", "dev", "test"])
    dataset, _ = load_test_dataset(tmp_path)
    assert (dataset.benchmark, dataset.classes, get_red_levels(dataset.splits["val"])) == (
        "hateful_memes",
        ("0", "1"),
        [10, 11],
    )
    assert dataset.splits["test"].labels is None
    assert "test_seen.jsonl" in dataset.describe()
    with pytest.raises(DataError, match=r"no labels.*test_seen"):
        dataset.encode_targets("test")
    (chunk,) = starmap(
        attach_prepared_images, stream_table(tmp_path / "data/test.jsonl", TableOptions(), make_fake_embedding(), 8)
    )
    assert (chunk.ids, get_red_levels(chunk)) == (["20", "21"], [20, 21])


def test_hateful_memes_prefers_seen_splits(tmp_path):
    write_hateful_memes(tmp_path, ["train", "dev_unseen", "dev_seen", "test", "test_unseen", "test_seen"])
    assert [split.texts[0] for split in read_test_dataset(tmp_path).splits.values()] == [
        "train",
        "dev_seen",
        "test_seen",
    ]


def test_other_json_lines_are_not_detected_as_hateful_memes(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"img": "img/cat.png", "text": "a", "label": 1}])
    assert read_test_dataset(tmp_path).benchmark is None


@pytest.mark.parametrize("directory_names", [("dataset", "dataset"), ("labels", "images")])
def test_mmimdb_is_read_in_both_distributions(tmp_path, directory_names):
    write_mmimdb(tmp_path, *directory_names)
    dataset, _ = load_test_dataset(tmp_path)
    test = dataset.splits["test"]
    assert (dataset.benchmark, dataset.multilabel, dataset.classes) == ("mmimdb", True, GENRES)
    assert (test.ids, test.texts, get_red_levels(test)) == (["0000020", "0000021"], ["the longest"] * 2, [20, 21])
    assert np.argwhere(dataset.encode_targets("train")[:2]).tolist() == [[0, 0], [1, 1], [1, 21]]
    assert dataset.encode_targets("test").sum(1).tolist() == [1, 0]


def test_plots_of_one_record_share_image_missing_mask_and_split(tmp_path):
    write_mmimdb(tmp_path)
    embedder = FakeEmbedder()
    dataset, _ = load_test_dataset(tmp_path, embedder, plots="all")
    train = dataset.splits["train"]
    assert (train.texts[:2], len(set(train.ids)), embedder.image_count) == (["short", "the longest"], 40, 22)
    mask_by_record = draw_missing_mask(read_test_dataset(tmp_path).splits["train"], "both", 0.7, 0)
    assert draw_missing_mask(train, "both", 0.7, 0).tolist() == mask_by_record.repeat(2).tolist()
    splits = hold_out_validation(dataset, 0.2, 0).splits
    assert len(splits["val"]) == 8
    assert not set(splits["val"].image_indices) & set(splits["train"].image_indices)


@pytest.mark.parametrize("content", ["{", "[" * 100_000, "1" * 5000], ids=["truncated", "deep", "long number"])
def test_invalid_mmimdb_json_file_is_a_bad_row(tmp_path, content):
    write_mmimdb(tmp_path)
    write_file(tmp_path / "dataset/0000003.json", content)
    with pytest.raises(DataError, match=r"1 bad row:\n.*0000003.json.*not valid JSON"):
        load_test_dataset(tmp_path)


def test_food101_as_downloaded(tmp_path):
    write_food101(tmp_path)
    dataset, _ = load_test_dataset(tmp_path)
    assert (dataset.benchmark, dataset.classes) == ("food101", ("apple_pie", "pho"))
    assert (dataset.splits["train"].texts[0], get_red_levels(dataset.splits["test"])) == ("pho, no. 1", [3, 3])
    (chunk,) = starmap(
        attach_prepared_images,
        stream_table(tmp_path / "texts/test_titles.csv", TableOptions(), make_fake_embedding(), 8),
    )
    assert (chunk.ids, get_red_levels(chunk)) == (["pho_3.jpg", "apple_pie_3.jpg"], [3, 3])


def test_food101_with_mpvr_split_file(tmp_path):
    write_food101(tmp_path)
    names_by_split = {
        split: [f"pho_{index}.jpg", f"apple_pie_{index}.jpg"] for index, split in enumerate(["train", "val", "test"], 1)
    }
    titles = {name: "title" for names in names_by_split.values() for name in names if name != "pho_2.jpg"}
    for name, content in {"split": names_by_split, "text": titles, "class_idx": {"apple_pie": 1, "pho": 0}}.items():
        write_file(tmp_path / f"{name}.json", json.dumps(content))
    dataset, _ = load_test_dataset(tmp_path)
    assert (dataset.classes, get_red_levels(dataset.splits["val"])) == (("pho", "apple_pie"), [2, 2])
    torch.save(torch.tensor([2.0]), tmp_path / "food101_val_missing_both_07.pt")
    assert resolve_missing_mask(dataset, "val", DatasetOptions(missing_tables=tmp_path), "both", 0.7, 0).tolist() == [
        1,
        2,
    ]


def test_mpvr_arrow_files_of_hateful_memes_and_food101(tmp_path):
    columns = {
        "image": [make_solid_image(1), make_solid_image(2), make_solid_image(3)],
        "text": [["a"], ["b"], ["c"]],
        "label": [1, 0, 1],
    }
    for name in ("train", "dev"):
        write_arrow(tmp_path / f"hatememes_{name}.arrow", **columns, split=[name] * 3)
    dataset, _ = load_test_dataset(tmp_path)
    val = dataset.splits["val"]
    assert (dataset.benchmark, val.texts, get_red_levels(val)) == ("hateful_memes", ["a", "b", "c"], [1, 2, 3])
    write_arrow(
        tmp_path / "food101_train.arrow", **columns, image_id=["apple_pie_1.jpg", "pho_1.jpg", "apple_pie_2.jpg"]
    )
    with pytest.raises(DataError, match="several benchmarks"):
        read_test_dataset(tmp_path)
    dataset = read_test_dataset(tmp_path / "food101_train.arrow")
    assert (dataset.classes, dataset.encode_targets("train").tolist()) == (("pho", "apple_pie"), [1, 0, 1])


@pytest.fixture
def mmimdb_arrow_dataset(tmp_path):
    write_arrow(
        tmp_path / "mmimdb_train.arrow",
        image=[make_solid_image(1), b"junk", make_solid_image(3), make_solid_image(4)],
        plots=[["a", "bb"], ["c"], ["d"], ["e"]],
        label=np.eye(23, dtype=int)[[22, 0, 1, 1]].tolist(),
        genres=[["Film-Noir"], ["Drama"], ["Comedy"], ["Comedy"]],
        image_id=["0000001", "0000002", "0000003", "0000004"],
    )
    return load_test_dataset(tmp_path, plots="all", on_bad_rows="skip")[0]


def test_missing_table_is_indexed_by_arrow_row(tmp_path, mmimdb_arrow_dataset):
    assert mmimdb_arrow_dataset.encode_targets("train").argmax(1).tolist() == [22, 22, 1, 1]
    torch.save(torch.tensor([2.0, 2.0, 1.0, 0.0]), tmp_path / "mmimdb_train_missing_both_07.pt")
    missing_mask = resolve_missing_mask(
        mmimdb_arrow_dataset, "train", DatasetOptions(missing_tables=tmp_path), "both", 0.7, 0
    )
    assert (missing_mask.tolist(), missing_mask.dtype) == ([2, 2, 1, 0], np.uint8)


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_invalid_missing_tables_are_rejected(tmp_path, mmimdb_arrow_dataset):
    options = DatasetOptions(missing_tables=tmp_path)
    tables = {
        "3 values.*4 rows": torch.zeros(3),
        "0, 1 and 2": torch.full((4,), 3),
        "never run": FileCreatingPickle(tmp_path / "ran"),
    }
    for message, table in tables.items():
        torch.save(table, tmp_path / "mmimdb_train_missing_text_05.pt")
        with pytest.raises(DataError, match=message):
            resolve_missing_mask(mmimdb_arrow_dataset, "train", options, "text", 0.5, 0)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(DataError, match=r"no .*text_03.pt.*text_05.pt"):
        resolve_missing_mask(mmimdb_arrow_dataset, "train", options, "text", 0.3, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"train": [], "dev": [], "val": []}', "keep one list each"),
        ('{"train": [], "eval": []}', "has train, eval"),
        ('{"train": [], "train": []}', "given twice"),
        pytest.param("[" * 100_000, "levels deep", id="deep"),
    ],
)
def test_split_file_with_unreadable_list_is_rejected(tmp_path, content, message):
    write_mmimdb(tmp_path)
    write_file(tmp_path / "split.json", content)
    with pytest.raises(DataError, match=message):
        read_test_dataset(tmp_path)


def test_gzipped_benchmark_split_is_reported_as_unread(tmp_path):
    write_hateful_memes(tmp_path, ["train", "dev"])
    write_file(tmp_path / "test_seen.jsonl.gz", "")
    with pytest.raises(DataError, match=r"test_seen.jsonl.gz would be left out"):
        read_test_dataset(tmp_path)
