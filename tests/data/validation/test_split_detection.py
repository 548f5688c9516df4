"""Rows that are marked as held out are never trained on, and other columns are not taken for splits."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.formats.batch import ROWS_PER_BATCH
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import DataError
from tests.support.data_builders import (
    make_solid_image,
    read_test_dataset,
    write_csv,
    write_file,
    write_jsonl,
    write_labeled_csv,
)


def write_table(path, **columns):
    """Row n has the text n, and the labels alternate. Each value of `columns` is repeated for two rows."""
    row_count = 2 * len(next(iter(columns.values())))
    table = {
        "text": list(map(str, range(row_count))),
        "label": ["a", "b"] * (row_count // 2),
        "image": [""] * row_count,
    }
    table |= {name: [value for value in values for _ in range(2)] for name, values in columns.items()}
    rows = pa.table(table).to_pylist()
    if path.suffix == ".parquet":
        pq.write_table(pa.table(table), path)
        return path
    return write_jsonl(path, rows) if path.suffix == ".jsonl" else write_csv(path, [table, *map(dict.values, rows)])


def get_texts(dataset):
    return {name: "".join(split.texts) for name, split in dataset.splits.items()}


def write_images(directory, *names):
    for name in names:
        write_file(directory / name, make_solid_image(1))
    return directory


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"set": ["train", "train", "test"]},
        {"anything": ["Training", "TRAIN", "PublicTest"]},
        {"subset": ["trainval", "train2017", "test set"]},
        {"partition": ["tr", "tr", "te"]},
        {"usage": [None, None, "holdout"]},
        {"is_test": [False, False, True]},
        {"isTest": [0.0, None, 1.0]},
        {"is_test": ["0", "NA", "1"]},
        {"is_training_image": [1, 1, 0]},
        {"istest": [0, 0, 1]},
        {"conjunto": ["entrenamiento", "entrenamiento", "prueba"]},
        {"划分": ["训练集", "训练集", "测试集"]},
        {"source": ["train.csv", "train.csv", "test.csv"]},
        {"usage": ["train", "train", "test-dev"]},
        {"in_train": ["yes", "yes", "no"], "set": ["train", "train", "test"]},
    ],
    ids=str,
)
def test_split_column_is_detected_by_its_values(tmp_path, suffix, columns):
    path = write_table(tmp_path / f"all.{suffix}", **columns)
    dataset = read_test_dataset(path)
    assert (get_texts(dataset), dataset.bad_rows) == ({"train": "0123", "test": "45"}, ())
    assert "The splits are read from the column" in dataset.describe()
    assert get_texts(read_dataset(DatasetOptions(data=path), classes=("a", "b"), only_split="test")) == {"test": "45"}
    assert get_texts(read_test_dataset(path, split_column=next(iter(columns)))) == get_texts(dataset)
    for settings in ({"split_column": ""}, {"reader_version": 1}):
        assert get_texts(read_test_dataset(path, **settings)) == {"train": "012345"}


def test_flag_columns_are_combined(tmp_path):
    path = write_table(tmp_path / "all.csv", is_test=[0, 0, 1], is_val=[0, 1, 0], is_train=[1, 0, 0])
    assert get_texts(read_test_dataset(path)) == {"train": "01", "val": "23", "test": "45"}


def test_split_key_that_first_appears_after_several_batches(tmp_path):
    rows = [{"image": None, "text": "t", "label": index % 2} for index in range(2 * ROWS_PER_BATCH)]
    dataset = read_test_dataset(
        write_jsonl(tmp_path / "all.jsonl", [*rows, {"text": "last", "label": 0, "is_test": True}])
    )
    assert (len(dataset.splits["train"]), dataset.splits["test"].texts) == (2 * ROWS_PER_BATCH, ["last"])


@pytest.mark.parametrize(
    "columns",
    [
        {"vehicle": ["train", "bus", "car"]},
        {"product": ["train set", "test kit", "doll"]},
        {"team": ["dev", "sales", "sales"]},
        {"covid_test": [0, 1, 0]},
        {"is_valid": [1, 1, 0]},
        {"language": ["tr", "te", "en"]},
        {"set": ["Base", "Jungle", "Fossil"]},
        {"fold": [0, 1, 2]},
        {"status": ["valid", "valid", None]},
        {"topic": ["unit test", "dev build", "unit test"]},
        {"covid.test": [0, 1, 0]},
        {"department": ["training", "dev", "sales", "legal"]},
    ],
    ids=str,
)
def test_other_columns_are_listed_as_unused(tmp_path, columns):
    dataset = read_test_dataset(write_table(tmp_path / "all.csv", **columns))
    assert list(dataset.splits) == ["train"]
    assert f"Columns not used: {next(iter(columns))}\n" in dataset.describe() + "\n"


@pytest.mark.parametrize(
    ("values", "split_values"),
    [
        (["train", "restval", "test"], "restval=train"),
        ([0, 0, 1], "0=train,1=test"),
        (["learn", "learn", "test"], "learn=train"),
        (["train", "train", None], "=test"),
    ],
)
def test_ambiguous_split_column_is_resolved_by_flags(tmp_path, values, split_values):
    path = write_table(tmp_path / "all.csv", partition=values)
    with pytest.raises(DataError, match=r"(?s)all.csv, line 6: .*--split-column partition.*--split-values"):
        read_test_dataset(path)
    dataset = read_test_dataset(path, split_column="partition", split_values=split_values)
    assert get_texts(dataset) == {"train": "0123", "test": "45"}


@pytest.mark.parametrize(
    "columns",
    [
        {"is_test": ["nein", "nein", "ja"]},
        {"train_test": [0, 0, 1]},
        {"eval_set": ["prior", "prior", "test"]},
        {"usage": ["train", "train", "not_train"]},
        {"train": [0, 0, 1]},
    ],
    ids=str,
)
def test_possible_split_column_is_reported(tmp_path, columns):
    path = write_table(tmp_path / "all.csv", **columns)
    with pytest.raises(DataError, match=f"--split-column {next(iter(columns))}.*--split-column ''"):
        read_test_dataset(path)
    assert get_texts(read_test_dataset(path, split_column="")) == {"train": "012345"}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_split_field_of_an_unused_object(tmp_path, suffix):
    path = write_table(tmp_path / f"all.{suffix}", meta=[{"is_test": value} for value in (False, False, True)])
    assert get_texts(read_test_dataset(path)) == {"train": "0123", "test": "45"}


def test_split_field_is_detected_in_object_with_text_field(tmp_path):
    fields = [{"text": text, "set": split, "author": "a"} for text, split in zip("xy", ["train", "test"], strict=True)]
    dataset = read_test_dataset(write_table(tmp_path / "all.jsonl", data=fields), text_column="data.text")
    assert (get_texts(dataset), dataset.unused_columns) == ({"train": "xx", "test": "yy"}, ("text", "data.author"))


def test_split_column_may_hold_out_an_entire_class(tmp_path):
    rows = [["text", "label", "set"], ["0", "a", "train"], ["1", "b", "train"], ["2", "c", "test"]]
    dataset = read_test_dataset(write_csv(tmp_path / "all.csv", rows), image_column="")
    assert (dataset.classes, [row.line for row in dataset.bad_rows]) == (("a", "b"), [4])


def test_conflicting_split_columns_are_reported(tmp_path):
    with pytest.raises(DataError, match=r"(?s)line 4: 'test / train'.*'first'.*'second'.*--split-column"):
        read_test_dataset(
            write_table(tmp_path / "all.csv", first=["train", "test", "test"], second=["train", "train", "test"])
        )


def test_training_table_supplies_only_splits_without_a_table(tmp_path):
    write_labeled_csv(tmp_path / "test.csv", "a")
    write_table(tmp_path / "train.csv", subset=["train", "val"])
    assert get_texts(read_test_dataset(tmp_path)) == {"train": "01", "val": "23", "test": "t"}
    assert get_texts(read_dataset(DatasetOptions(data=tmp_path), classes=("a", "b"), only_split="val")) == {"val": "23"}
    write_table(tmp_path / "train.csv", subset=["train", "test"])
    with pytest.raises(DataError, match=r"(?s)train.csv, line 4: 'test'.*--split-column ''"):
        read_test_dataset(tmp_path)
    write_table(tmp_path / "test.csv", subset=["train", "test"])  # both were drawn from an earlier partition
    assert get_texts(read_test_dataset(tmp_path)) == {"train": "0123", "test": "0123"}


@pytest.mark.parametrize("name", ["metadata.csv", "items.csv"])
@pytest.mark.parametrize("template", ["{}/1.png", "data/{}_images/x/1.png", "/test/{}/1.png", "seg_{}/1.png"])
def test_splits_in_image_paths(tmp_path, name, template):
    path = write_table(tmp_path / name, image=[template.format(split) for split in ("train", "val", "test")])
    assert get_texts(read_test_dataset(path)) == {"train": "01", "val": "23", "test": "45"}
    assert get_texts(read_test_dataset(path, split_column="")) == {"train": "012345"}


def test_class_directories_in_image_paths_are_not_splits(tmp_path):
    rows = [[f"{label}/{index}.png", label] for label in ("train", "test", "bus") for index in range(2)]
    assert len(read_test_dataset(write_csv(tmp_path / "all.csv", [["image", "label"], *rows])).splits["train"]) == 6


def test_test_directory_at_class_level_is_reported(tmp_path):
    write_images(tmp_path, "cat/1.png", "dog/1.png", "test/1.png")
    with pytest.raises(DataError, match=f"--test {tmp_path}/test; .* --keep-labels=test"):
        read_test_dataset(tmp_path)
    assert read_test_dataset(tmp_path, keep_labels="test").classes == ("cat", "dog", "test")
    dataset = read_test_dataset(tmp_path, test=tmp_path / "test")
    assert (dataset.classes, dataset.splits["test"].ids) == (("cat", "dog"), ["1.png"])


def test_test_directory_that_holds_the_same_classes(tmp_path):
    dataset = read_test_dataset(write_images(tmp_path, "cat/1.png", "dog/1.png", "test/cat/2.png"))
    assert {name: split.ids for name, split in dataset.splits.items()} == {
        "train": ["cat/1.png", "dog/1.png"],
        "test": ["cat/2.png"],
    }


def test_valid_is_a_class_if_invalid_is_one(tmp_path):
    assert read_test_dataset(write_images(tmp_path, "valid/1.png", "invalid/1.png")).classes == ("invalid", "valid")


def test_qualified_split_names(tmp_path):
    for name in ("shop_train", "shop_validate", "shop_test_public"):
        write_csv(tmp_path / f"{name}.csv", [["text", "label"], [name, "a"]])
    assert get_texts(read_test_dataset(tmp_path)) == {
        "train": "shop_train",
        "val": "shop_validate",
        "test": "shop_test_public",
    }
    assert list(read_test_dataset(tmp_path, reader_version=1, check_files=False).splits) == ["train"]
    write_labeled_csv(tmp_path / "shop_test_private.csv", "a")
    with pytest.raises(DataError, match=r"(?s)test_private.csv would be left out.*test_public.csv would be left out"):
        read_test_dataset(tmp_path)


def test_group_values_are_normalized(tmp_path):
    path = write_table(tmp_path / "all.csv", patient=["7.0", "7", "7e+00", "007", "7.5"])
    assert read_test_dataset(path, group_column="patient").splits["train"].groups[::2] == ["7", "7", "7", "007", "7.5"]
    assert read_test_dataset(path, group_column="patient", reader_version=1).splits["train"].groups[0] == "7.0"
