"""Files and directories are assigned to splits by their names."""

import gzip

import pytest

from muap_fast.config.data import DatasetOptions, TableOptions
from muap_fast.data.readers.layouts.discovery import read_rows_to_predict
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.readers.tables import TableReader
from muap_fast.errors import DataError
from tests.support.data_builders import (
    get_red_levels,
    load_test_dataset,
    make_solid_image,
    read_test_dataset,
    write_csv,
    write_file,
    write_jsonl,
)


def write_tables(directory, *names):
    """Writes a table for each of `names`, with that name as its texts."""
    for name in names:
        content = f"text,label\n{name},a\n{name},b\n".encode()
        write_file(directory / name, gzip.compress(content) if name.endswith(".gz") else content)
    return directory


def get_table_names(dataset):
    return {name: split.texts[0] for name, split in dataset.splits.items()}


@pytest.mark.parametrize(
    "names",
    [
        "task_2_train.tsv task_2_dev.tsv task_2_test.tsv",
        "train_data.csv val_data.csv test_data.csv",
        "shopTrain.csv shopVal.csv shopTest.csv",
        "train.csv.gz val.csv test.csv",
        "train.csv val.csv test.csv.gz",
        "train/items.csv valid/items.csv test/items.csv",
        "data/x-train-0-of-1.csv data/x-dev-0-of-1.csv data/x-test-0-of-1.csv",
    ],
)
def test_tables_are_assigned_to_splits_by_name(tmp_path, names):
    write_tables(tmp_path, *names.split(), "train_results.csv")
    assert get_table_names(read_test_dataset(tmp_path)) == dict(
        zip(["train", "val", "test"], names.split(), strict=True)
    )


def test_gzipped_table_adds_no_split_without_check_files_or_with_split_column(tmp_path):
    write_tables(tmp_path, "train.csv", "train.csv.gz", "test.csv.gz")
    assert get_table_names(read_test_dataset(tmp_path, check_files=False)) == {"train": "train.csv"}
    write_file(tmp_path / "train.csv", "text,label,split\na,x,train\nb,x,test")
    assert get_table_names(read_test_dataset(tmp_path)) == {"train": "a", "test": "b"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a_train.csv a_test.csv b_train.csv", r"several sets of splits \(a_train.csv, b_train.csv\).*--train"),
        ("task1_train.csv task2_test.csv", "task2_test.csv would be left out.*--test"),
        ("train_val.csv", "no train, val or test table"),
        ("train/a.csv train/b.csv", "several tables"),
        ("0000001.json 0000001.jpeg", "looks like MM-IMDb.*split.json"),
        ("labels.csv train/cat/1.png train/dog/2.png", "no train, val or test table.*labels.csv"),
        ("a/1.png b/2.png a/metadata.csv", "a/metadata.csv would be left out"),
        ("images/1.png more_images/2.png", "no class directories"),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        read_test_dataset(write_tables(tmp_path, *names.split()))


def test_split_flags_override_discovered_tables(tmp_path):
    write_tables(tmp_path, "train.csv", "test.csv", "other/b.csv")
    split_paths = {"train": tmp_path / "test.csv", "val": tmp_path / "other/b.csv"}
    assert get_table_names(read_test_dataset(None, **split_paths)) == {"train": "test.csv", "val": "other/b.csv"}
    expected = {"train": "train.csv", "test": "other/b.csv"}
    for data in (tmp_path, tmp_path / "train.csv"):
        options = DatasetOptions(data=data, test=tmp_path / "other")
        assert get_table_names(read_dataset(options)) == expected
        assert get_table_names(read_dataset(options, classes=("a", "b"), only_split="test")) == {"test": "other/b.csv"}
    with pytest.raises(DataError, match=r"--val .*gone.csv doesn't exist"):
        read_test_dataset(tmp_path, val=tmp_path / "gone.csv")


@pytest.mark.parametrize("prefix", ["", "train/", "seg_train/"])
def test_class_directories_give_labels(tmp_path, capfd, prefix):
    for red_level, name in enumerate(["cat/1.PNG", "cat/more/1.jpg", "dog/1.png", "dog/._1.png", "dog/notes.txt"]):
        write_file(tmp_path / prefix / name, make_solid_image(red_level))
    train = load_test_dataset(tmp_path)[0].splits["train"]
    assert (train.ids, get_red_levels(train)) == (["cat/1.PNG", "cat/more/1.jpg", "dog/1.png"], [0, 1, 2])
    assert (train.labels, train.texts) == ([("cat",), ("cat",), ("dog",)], [None] * 3)
    assert ": dog/notes.txt" in capfd.readouterr().err


def test_class_directory_may_be_named_train(tmp_path):
    for name in ("train/1.png", "bus/1.png"):
        write_file(tmp_path / name, make_solid_image(1))
    assert read_test_dataset(tmp_path).classes == ("bus", "train")


def test_directory_of_unlabeled_images_can_be_predicted(tmp_path):
    for name in ("train/cat/1.png", "train/dog/2.png", "test/3.png"):
        write_file(tmp_path / name, make_solid_image(1))
    assert read_test_dataset(tmp_path).splits["test"].labels is None
    for data in (tmp_path, tmp_path / "test"):
        assert [row.sample_id for row in read_rows_to_predict(data, TableReader(TableOptions()))] == ["3.png"]


def test_imagefolder_with_metadata_per_split(tmp_path):
    for red_level, split in enumerate(["train", "validation"]):
        write_file(tmp_path / split / "1.png", make_solid_image(red_level))
        write_jsonl(
            tmp_path / split / "metadata.jsonl", [{"file_name": "1.png", "text": "t", "label": label} for label in "ab"]
        )
    assert {name: get_red_levels(split) for name, split in load_test_dataset(tmp_path)[0].splits.items()} == {
        "train": [0, 0],
        "val": [1, 1],
    }


@pytest.mark.parametrize("prefix", ["", "data/"])
@pytest.mark.parametrize("image_dir", [None, "/"])
def test_single_metadata_file_takes_splits_from_image_paths(tmp_path, prefix, image_dir):
    rows = [[f"{prefix}{split}/1.png", "a"] for split in ("train", "test")]
    write_csv(tmp_path / "metadata.csv", [["file_name", "label"], *rows])
    for dataset in (
        read_test_dataset(tmp_path, image_dir=image_dir),
        read_test_dataset(None, train=tmp_path, image_dir=image_dir),
    ):
        assert {name: split.ids for name, split in dataset.splits.items()} == {"train": ["0"], "test": ["1"]}
    assert list(read_test_dataset(tmp_path, split_column="").splits) == ["train"]


def test_split_directories_inside_class_directories(tmp_path):
    write_tables(tmp_path, "cat/train/1.png", "cat/test/1.png", "dog/train/1.png")
    actual = {name: split.ids for name, split in read_test_dataset(tmp_path).splits.items()}
    assert actual == {"train": ["cat/train/1.png", "dog/train/1.png"], "test": ["cat/test/1.png"]}


@pytest.mark.parametrize("names", ["train-0-of-1.parquet test-0-of-1.parquet", "train/cat/1.png test/cat/1.png"])
def test_directory_of_splits_is_rejected_as_one_split(tmp_path, names):
    with pytest.raises(DataError, match=r"holds several splits.*--data"):
        read_test_dataset(None, train=write_tables(tmp_path, *names.split()))


@pytest.mark.parametrize(
    ("names", "message"),
    [("train.csv new.csv", "no test split, only train"), ("test.csv test2.csv", "test2.csv would be left out")],
)
def test_predicting_a_directory_requires_a_complete_test_split(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        read_rows_to_predict(write_tables(tmp_path, *names.split()), TableReader(TableOptions()))
