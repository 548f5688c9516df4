"""Joined labels, strays and non-sample rows do not become classes, and valid labels are accepted."""

import re
from collections import Counter
from itertools import combinations

import pytest

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import DataError
from tests.support.data_builders import make_solid_image, read_test_dataset, write_csv, write_file, write_labeled_csv
from tests.support.sample_tables import (
    get_joined_labels,
)

TAG_SETS = [tags for count in range(4) for tags in combinations(["road", "water", "farm"], count)]
WORDS = [first + second for first in ("ka", "lo", "mi", "nu", "pe", "ro") for second in ("bar", "den", "fil", "gon")]


@pytest.mark.parametrize("separator", ["/", "+", " & ", "#", "，", "、", " and ", "::", " > ", " or ", "_", "\\", "和"])
def test_joined_classes_are_reported_with_their_separator(tmp_path, separator):
    path = write_labeled_csv(tmp_path / "a.csv", "cat", "dog", f"cat{separator}dog")
    with pytest.raises(DataError, match=r"(?s)a.csv, line 4: 'cat.*--task multilabel --label-separator '") as error:
        read_test_dataset(path)
    suggested = re.search("--label-separator '(.*)'", str(error.value))[1]
    assert get_joined_labels(read_test_dataset(path, task="multilabel", label_separator=suggested)) == [
        "cat",
        "dog",
        "cat+dog",
    ]
    assert len(read_test_dataset(path, task="multiclass").classes) == 3


@pytest.mark.parametrize(
    "cells",
    [
        ["cat", "dog", "cat;indoor"],
        ["cat;indoor", "dog;indoor", "cat;outdoor"],
        ["cat", "dog", "cat, indoor"],
        ["cat", "dog", "cat+indoor"],
        ["cat", "cat;indoor", "bird;flying", "fish;wet"],
        [*["cat", "dog"] * 2, "Cat/Dog", "AC/DC", "t-shirt/top", "I/O", "TCP/IP"],
        ["cat", "dog", "cat/indoor", "dog/indoor"],
        [*["cat", "dog"] * 3, "cat/indoor"],
        [*["cat", "dog"] * 3, "cat & indoor"],
        [" ".join([sky, "forest", *tags]) for sky in ("clear", "haze") for tags in TAG_SETS],
    ],
    ids=str,
)
def test_joined_labels_are_reported_if_a_component_is_not_a_class(tmp_path, cells):
    with pytest.raises(DataError, match="look like several labels"):
        read_test_dataset(write_labeled_csv(tmp_path / "a.csv", *cells))


@pytest.mark.parametrize("separator", "#;|，")
def test_conclusive_list_separator_is_applied_in_training_and_evaluation(tmp_path, separator):
    write_labeled_csv(tmp_path / "train.csv", "a", "b", "c", f"a{separator}b", f"c{separator}b")
    write_labeled_csv(tmp_path / "test.csv", f"a{separator}c")
    dataset = read_test_dataset(tmp_path)
    assert (dataset.multilabel, get_joined_labels(dataset)) == (True, ["a", "b", "c", "a+b", "b+c"])
    evaluated = read_dataset(DatasetOptions(data=tmp_path), classes=dataset.classes, multilabel=True, only_split="test")
    assert get_joined_labels(evaluated, "test") == get_joined_labels(dataset, "test") == ["a+c"]


@pytest.mark.parametrize(
    "counts",
    [
        {"AC/DC": 5, "Queen": 5, "R&D": 5, "Sales": 5},
        {"C": 5, "C++": 5, "C#": 5, "F#": 5, "Objective-C": 5},
        {"Home": 5, "Home & Garden": 5, "Home & Kitchen": 5, "Kitchen & Dining": 5, "Toys": 5},
        {"t-shirt/top": 5, "shirt": 5, "ankle boot": 5},
        {"Men/Shoes": 5, "Women/Shoes": 5, "Men/Tops": 5, "Women/Tops": 5},
        {"Paris, France": 5, "Lyon, France": 5, "Room #1": 5, "Room #2": 5},
        {"maillot": 5, "maillot, tank suit": 5, "tench, Tinca tinca": 5, "goldfish, Carassius auratus": 5},
        {"cat": 50, "dog": 50, "axolotl": 1, "unknown": 30, "test": 20},
        {"1": 2, "2": 5, "3": 30, "4": 60, "5": 40, "6+": 3},
        {"0": 50, "1": 50, "2": 1},
        {"blue": 5, "green": 5, "blue-green": 4},
        {"A": 5, "A+": 5, "A-": 5, "AB+": 1},
        {"0": 20, "1": 20, "9": 20},
        {"200": 50, "404": 5, "500": 1},
        {str(index): 3 for index in range(100)},
        dict.fromkeys([*"23456789JQKA", "10"], 4),
        dict.fromkeys("NTFYE", 3),
        {"yes": 50, "no": 30, "maybe": 8},
        {"Pepper,_bell___healthy": 5, "Pepper,_bell___Bacterial_spot": 5, "Potato___healthy": 5},
        {"Men": 5, "Men > Shoes": 5, "Women": 5, "Women > Shoes": 5},
        {"3+3": 5, "3+4": 5, "4+3": 5, "4+4": 5},
        {"Home": 20, "Home & Garden": 5, "Toys": 20},
        {"M": 5, "MM": 5, "S": 5, "SS": 5},
        {f"{color} {item}": 2 for color in ("red", "dark red", "blue", "light blue") for item in WORDS[:6]},
        {"black": 9, "white": 9, "black and white": 2, "1": 9, "2": 9, "1/2": 1, "unknown": 1, "total": 1}
        | {word: 1 + index % 3 * 4 for index, word in enumerate(WORDS)},
    ],
    ids=lambda counts: ",".join(counts)[:30],
)
def test_valid_classes_are_read_unchanged(tmp_path, counts):
    dataset = read_test_dataset(write_labeled_csv(tmp_path / "a.csv", *Counter(counts).elements()))
    assert (Counter(get_joined_labels(dataset)), dataset.bad_rows) == (counts, ())


@pytest.mark.parametrize(
    ("classes", "stray", "count"),
    [
        ("01", "unknown", 2),
        ("01", "maybe", 3),
        ("01", "99", 1),
        ("01", "99", 10),
        ("12345", "9", 2),
        ("01", "57", 1),
        ("01", "1x", 2),
        ("01", "-2", 1),
        ("ab", "20", 1),
        ("ab", "Class", 1),
        ("ab", "todo", 9),
        ("ab", "no_label", 9),
        ("ab", "Total", 1),
        (["yes", "no"], "unsure", 2),
        (["yes", "no"], "maybe", 2),
        (["cat", "dog"], "unknown", 2),
    ],
)
def test_stray_label_is_reported_and_resolved_by_flags(tmp_path, classes, stray, count):
    path = write_labeled_csv(tmp_path / "a.csv", *[stray] * count, *list(classes) * 10)
    with pytest.raises(DataError, match=f"line 2: '{stray}'\n.*--unlabelled={stray} .*--keep-labels={stray}"):
        read_test_dataset(path)
    assert set(read_test_dataset(path, unlabelled=stray).classes) == set(classes)
    assert set(read_test_dataset(path, keep_labels=stray).classes) == {*classes, stray}


def test_boolean_spellings_are_two_classes_with_true_last(tmp_path):
    write_labeled_csv(tmp_path / "train.csv", "Yes", "Yes", "no", "no", "Y", "N", "TRUE")
    write_labeled_csv(tmp_path / "test.csv", "n", "1")
    dataset = read_test_dataset(tmp_path)
    assert (dataset.classes, dataset.encode_targets("train").tolist()) == (("no", "Yes"), [1, 1, 0, 0, 1, 0, 1])
    evaluated = read_dataset(
        DatasetOptions(data=tmp_path), classes=dataset.classes, multilabel=False, only_split="test"
    )
    assert evaluated.encode_targets("test").tolist() == dataset.encode_targets("test").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ID,Text,Label,Note", "the header again"),
        ("Total,4,1,", "a totals row"),
        ("9,red, round,1", "shifted cells: the label is 'round'"),
        ("9,red, round,1,", "shifted cells"),
        ("9,rooms: 2,0,1,", "shifted cells: more cells than the header's 4"),
        (",Total: 8 rows,1,", "a totals row"),
    ],
)
def test_non_sample_row_is_a_bad_row_and_no_class(tmp_path, line, cause):
    rows = [f"{index},t{index},{index % 2}," for index in range(8)]
    path = write_file(tmp_path / "a.csv", "\n".join(["id,text,label,note", *rows, line]))
    dataset = read_test_dataset(path, image_column="")
    (bad_row,) = dataset.bad_rows
    assert (dataset.classes, len(dataset.splits["train"]), bad_row.line) == (("0", "1"), 8, 10)
    assert cause in str(bad_row.cause)
    assert len(read_test_dataset(path, image_column="", reader_version=1).splits["train"]) == 9


def test_trailing_delimiter_on_every_row_is_not_a_shift(tmp_path):
    dataset = read_test_dataset(
        write_file(tmp_path / "a.csv", "text,label,note\nt,a,,\nu,b,checked,\n"), image_column=""
    )
    assert (get_joined_labels(dataset), dataset.bad_rows) == (["a", "b"], ())


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["male", "female", "M", "F"], "abbreviations"),
        (["ja", "nein", "J", "N"], "abbreviations"),
        (["cat", "dog", "{cat,dog}"], "look like lists"),
        (["cat", "dog", "(cat, dog)"], "look like lists"),
    ],
    ids=str,
)
def test_abbreviations_and_unquoted_lists_are_reported(tmp_path, cells, cause):
    path = write_labeled_csv(tmp_path / "a.csv", *cells)
    with pytest.raises(DataError, match=f"{cause}.*--label-spelling keep"):
        read_test_dataset(path)
    assert get_joined_labels(read_test_dataset(path, label_spelling="keep")) == cells


def test_few_conflicting_repeats_are_reported_unless_most_repeats_agree(tmp_path):
    rows = [["image", "label"], *([f"{index}.png", "a"] for index in range(1000))]
    rows += [[f"{index}.png", "b"] for index in range(10)]
    with pytest.raises(DataError, match="10 samples have several rows"):
        read_test_dataset(write_csv(tmp_path / "a.csv", rows))
    assert len(read_test_dataset(write_csv(tmp_path / "a.csv", rows + rows[100:120])).splits["train"]) == 1030


def test_second_annotation_column_is_not_a_shift(tmp_path):
    rows = [["t", label, label] for label in "ababab"]
    dataset = read_test_dataset(
        write_csv(tmp_path / "a.csv", [["text", "label", "second"], *rows, ["t", "rare", "a"]]), image_column=""
    )
    assert (dataset.classes, dataset.bad_rows) == (("a", "b", "rare"), ())


@pytest.mark.parametrize("has_ids", [False, True])
def test_one_row_per_label_is_merged_with_multilabel_task(tmp_path, has_ids):
    pairs = [("1", "cat"), ("2", "hot dog"), ("1", "hot dog"), ("3", "cat"), ("2", "sofa")]
    rows = [[name, f"{name}.png", label] for name, label in pairs]
    path = write_csv(tmp_path / "a.csv", [["id" if has_ids else "", "image", "label"], *rows])
    with pytest.raises(DataError, match=r"(?s)line 2: 'cat'\n.*line 4: 'hot dog'.*--task multilabel"):
        read_test_dataset(path)
    merged = read_test_dataset(path, task="multilabel")
    assert (get_joined_labels(merged), merged.bad_rows) == (["cat+hot dog", "hot dog+sofa", "cat"], ())
    evaluated = read_dataset(DatasetOptions(data=path), classes=merged.classes, multilabel=True, only_split="test")
    assert get_joined_labels(evaluated, "test") == get_joined_labels(merged)


def test_several_questions_about_one_image_are_separate_samples(tmp_path):
    rows = [[f"{index // 2}.png", f"question {index}", "ab"[index % 2]] for index in range(8)]
    assert (
        len(read_test_dataset(write_csv(tmp_path / "a.csv", [["image", "text", "label"], *rows])).splits["train"]) == 8
    )


@pytest.mark.parametrize(
    ("uncertain", "expected"), [("negative", ["a", "b", "", ""]), ("positive", ["a", "a+b", "a", ""])]
)
def test_blank_and_uncertain_indicators_follow_their_flags(tmp_path, uncertain, expected):
    write_file(tmp_path / "train.csv", "text,a,b\nt,1.0,\nt,-1.0,1.0\nt,-1.0,\nt,,")
    write_file(tmp_path / "test.csv", "text,a,b\nt,,")
    dataset = read_test_dataset(tmp_path, label_column=["a", "b"], uncertain_labels=uncertain, blank_labels="auto")
    assert (get_joined_labels(dataset), dataset.bad_rows, dataset.splits["test"].labels) == (expected, (), None)
    assert len(read_test_dataset(tmp_path, label_column=["a", "b"], blank_labels="missing").bad_rows) == 3


def test_separator_splits_the_items_of_a_list(tmp_path):
    path = write_labeled_csv(tmp_path / "a.csv", '["Kitchen >> Kettles"]', '["Kitchen >> Pans"]')
    assert get_joined_labels(read_test_dataset(path, task="multilabel", label_separator=">>")) == [
        "Kettles+Kitchen",
        "Kitchen+Pans",
    ]


def test_unlabeled_directory_is_skipped(tmp_path):
    for name in ("cat/1.png", "dog/1.png", "no_label/1.png"):
        write_file(tmp_path / name, make_solid_image(1))
    dataset = read_test_dataset(tmp_path)
    assert (get_joined_labels(dataset), dataset.bad_rows) == (["cat", "dog"], ())
    assert "1 images in no_label" in dataset.describe()
    assert read_test_dataset(tmp_path, keep_labels="no_label").classes == ("cat", "dog", "no_label")


def test_shard_directories_are_not_classes(tmp_path):
    for name in ("00000/000000001.jpg", "00001/000010001.jpg"):
        write_file(tmp_path / name, make_solid_image(1))
    with pytest.raises(DataError, match="shards of a download"):
        read_test_dataset(tmp_path)


def test_all_findings_are_reported_at_once(tmp_path):
    labels = ["cat", "dog", "Cat", "cat/dog", "nan", "cat"]
    rows = [["t", label, index % 2] for index, label in enumerate(labels)]
    write_csv(tmp_path / "train.csv", [["text", "label", "partition"], *rows, ["t", "cat", 0, "extra"]])
    write_labeled_csv(tmp_path / "eval.csv", "cat")
    with pytest.raises(DataError, match="5 problems") as error:
        read_test_dataset(tmp_path, image_column="")
    expected = [
        "--split-values",
        "eval.csv",
        "line 4: 'Cat'",
        "line 5: 'cat/dog'",
        "line 6: 'nan'",
        "line 8: unreadable",
    ]
    assert [text for text in expected if text not in str(error.value)] == []
