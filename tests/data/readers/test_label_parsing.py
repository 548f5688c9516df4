"""Label cells are read as single labels, lists of classes or multi-hot vectors."""

import pytest

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import DataError
from tests.support.data_builders import (
    read_test_dataset,
    write_jsonl,
    write_labeled_csv,
)


@pytest.mark.parametrize(
    ("labels", "overrides", "classes", "targets"),
    [
        ([10, 2, "1.0", -1], {"keep_labels": "-1"}, ("-1", "1", "2", "10"), [3, 2, 1, 0]),
        (["a|b", "c"], {"task": "multiclass"}, ("a|b", "c"), [0, 1]),
        (["b | a", "b"], {"task": "multilabel"}, ("a", "b"), [[1, 1], [0, 1]]),
        (["b;a", "b"], {"task": "multilabel", "label_separator": ";"}, ("a", "b"), [[1, 1], [0, 1]]),
        ([["b", "a"], [], ["a"]], {}, ("a", "b"), [[1, 1], [0, 0], [1, 0]]),
        (["['b', 'a']", "['a' 'b']", '["b"]'], {}, ("a", "b"), [[1, 1], [1, 1], [0, 1]]),
        ([[0, 1, 1], [1, 0, 0]], {}, ("0", "1", "2"), [[0, 1, 1], [1, 0, 0]]),
        (["[0 1 0]", "[1. 1.\n 0.]", "[]"], {}, ("0", "1", "2"), [[0, 1, 0], [1, 1, 0], [0, 0, 0]]),
        (["[0 1]", "[1 0]"], {"task": "multiclass"}, ("0", "1"), [1, 0]),
        (["[ 2 10]", "[5]"], {}, ("2", "5", "10"), [[1, 0, 1], [0, 1, 0]]),
        ([[True, False], "[false,true]", "[ True  True]"], {}, ("0", "1"), [[1, 0], [0, 1], [1, 1]]),
        (["[np.int64(0), np.int64(1)]", "array([1., 1.], dtype=float32)"], {}, ("0", "1"), [[0, 1], [1, 1]]),
        (["('a',)", "{'a', 'b c'}", "set()"], {}, ("a", "b c"), [[1, 0], [1, 1], [0, 0]]),
        (["[18-25]", "(1)"], {"task": "multiclass"}, ("(1)", "[18-25]"), [1, 0]),
    ],
)
def test_label_cells_give_classes_and_targets(tmp_path, labels, overrides, classes, targets):
    dataset = read_test_dataset(
        write_jsonl(tmp_path / "a.jsonl", [{"text": "t", "label": label} for label in labels]), **overrides
    )
    assert (dataset.classes, dataset.encode_targets("train").tolist()) == (classes, targets)


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        (["[0 1 ... 0 1]"], "[]", "looks like a list"),
        (["[cat, dog]"], "[]", "looks like a list"),
        (["[0 1 0]", "[1 0 0]", "[1 0]"], "[]", r"\[1, 0\] doesn't fit"),
        (["[0 1 0]", "[1 0 -1]"], "[]", r"\[1, 0, -1\] doesn't fit"),
        (["[0 1 0]", "[1 0 1]"], "[0 2]", r"\[0, 2\] doesn't fit"),
        (["[0 1]", "[2]"], "[0 1 0]", r"\[0, 1, 0\] doesn't fit"),
    ],
)
def test_inconsistent_or_invalid_label_lists_are_rejected(tmp_path, train, val, message):
    write_labeled_csv(tmp_path / "train.csv", *train)
    write_labeled_csv(tmp_path / "val.csv", val)
    with pytest.raises(DataError, match=message):
        read_test_dataset(tmp_path)


def read_test_targets(directory, classes):
    return read_dataset(
        DatasetOptions(data=directory), classes=classes, multilabel=True, only_split="test"
    ).encode_targets("test")


@pytest.mark.parametrize(
    ("train", "test", "target"),
    [(["[0,1]", "[1,2]", "[0,2]"], "[0,1]", [1, 1, 0]), (["[1,0,0]", "[0,1,0]"], "[0,1,1]", [0, 1, 1])],
)
def test_training_split_determines_list_interpretation(tmp_path, train, test, target):
    write_labeled_csv(tmp_path / "train.csv", *train)
    write_labeled_csv(tmp_path / "test.csv", test)
    dataset = read_test_dataset(tmp_path)
    assert dataset.encode_targets("test").tolist() == read_test_targets(tmp_path, dataset.classes).tolist() == [target]


def test_ambiguous_label_list_is_rejected_in_evaluation(tmp_path):
    write_labeled_csv(tmp_path / "test.csv", "[0,1]")
    with pytest.raises(DataError, match="both classes or only the second"):
        read_test_targets(tmp_path, ("0", "1"))


def test_empty_multilabel_cell_error_suggests_empty_list(tmp_path):
    dataset = read_test_dataset(write_labeled_csv(tmp_path / "a.csv", "a|b", "", "[]"), task="multilabel")
    assert [str(row.cause) for row in dataset.bad_rows] == ["no label: write [] for a sample that has none"]
    assert dataset.encode_targets("train").tolist() == [[1, 1], [0, 0]]
