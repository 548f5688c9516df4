"""Missing shards and unread tables are reported."""

import re

import pytest

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import DataError
from muap_fast.storage.outputs import write_output
from tests.support.data_builders import read_test_dataset, write_file, write_labeled_csv


def write_tables(directory, *names):
    for name in names:
        write_labeled_csv(directory / name, "a", "b")
    return directory


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("00000-of-00003 00002-of-00003", "one of 3 shards, and only 2 are there: fetch number 1,"),
        ("00001-of-00003", "fetch number 0, 2,"),
        ("1-of-3 3-of-3", "fetch number 2,"),
        ("0-of-99999999999", r"fetch number 1, 2, 3, 4, 5, \.\.\."),
        ("0-of-1 0-of-2 1-of-2", "several versions"),
        ("0-of-1-ab12 0-of-1-cd34", "several versions"),
        ("0-of-2 2-of-2", "several versions"),
    ],
)
def test_shards_must_be_one_complete_set(tmp_path, shards, message):
    write_tables(tmp_path, *(f"data/train-{shard}.csv" for shard in shards.split()))
    with pytest.raises(DataError, match=f"{message}.*--no-check-files"):
        read_test_dataset(tmp_path)
    assert len(read_test_dataset(tmp_path, check_files=False).splits["train"]) == 2 * len(shards.split())


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_count_from_zero_or_one(tmp_path, first_index):
    assert (
        len(
            read_test_dataset(
                write_tables(tmp_path, *(f"train-{first_index + index}-of-3.csv" for index in range(3)))
            ).splits["train"]
        )
        == 6
    )


@pytest.mark.parametrize(
    "name",
    [
        *("test.csv.bz2", "Test.xls", "val.zip", "eval.csv", "hold-out.jsonl", "test_data.csv", "testset.csv"),
        *("myTest.csv", "test (1).csv", "train2.csv", "train_part_2.csv", "train-1-of-2.feather"),
        *("data/test.csv", "test/metadata.jsonl", "data/validation/0000.parquet"),
        *("tests.csv", "test_images.csv", "test_images.csv.gz"),
    ],
)
def test_unread_table_named_for_a_split_is_reported(tmp_path, name):
    write_tables(tmp_path, "train.csv", name)
    with pytest.raises(DataError, match=re.escape(name) + " would be left out.*--no-check-files"):
        read_test_dataset(tmp_path)
    assert list(read_test_dataset(tmp_path, check_files=False).splits) == ["train"]


def test_only_unread_tables_are_logged(tmp_path, capfd):
    unread_names = ["contest.csv", "test_predictions.csv", "train.csv.gz"]
    write_tables(tmp_path, "train.csv", "test.csv", *unread_names, "._val.csv", "~$val.xlsx", "val/1.jpg", "val/1.txt")
    assert list(read_test_dataset(tmp_path).splits) == ["train", "test"]
    assert capfd.readouterr().err == f"Not read, in {tmp_path}: {', '.join(unread_names)}\n"


@pytest.mark.parametrize(
    "name", ["test_predictions.csv", "eval_results.json", "requirements-dev.txt", "test_images.zip"]
)
def test_non_sample_file_is_logged_without_error(tmp_path, capfd, name):
    assert list(read_test_dataset(write_tables(tmp_path, "train.csv", name)).splits) == ["train"]
    assert capfd.readouterr().err == f"Not read, in {tmp_path}: {name}\n"


def test_output_in_data_directory_is_ignored_until_modified(tmp_path):
    with write_output(write_tables(tmp_path, "train.csv", "test.csv") / "evaluation.json", "evaluate") as partial:
        write_file(partial, "{}")
    assert list(read_test_dataset(tmp_path).splits) == ["train", "test"]
    write_file(tmp_path / "evaluation.json", '{"text": "t", "label": "a"}')
    with pytest.raises(DataError, match=r"evaluation\.json would be left out"):
        read_test_dataset(tmp_path)


def test_split_from_split_column_counts_as_present(tmp_path):
    write_file(write_tables(tmp_path, "test_old.csv") / "train.csv", "text,label,split\na,x,train\nb,x,test")
    assert list(read_test_dataset(tmp_path).splits) == ["train", "test"]


def test_evaluation_checks_only_the_evaluated_split(tmp_path):
    options = DatasetOptions(data=write_tables(tmp_path, "train-0-of-2.csv", "val.csv", "test.csv.xz"))
    assert len(read_dataset(options, classes=("a", "b"), multilabel=False, only_split="val").splits["val"]) == 2
    with pytest.raises(DataError, match=r"test.csv.xz would be left out"):
        read_dataset(options, classes=("a", "b"), multilabel=False, only_split="test")
