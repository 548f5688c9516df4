"""Which samples form a group, and that the hold-out never divides one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muap_fast.data.dataset import Dataset
from muap_fast.data.groups import find_groups, resolve_groups
from muap_fast.data.hold_out import hold_out_validation
from muap_fast.data.overlap import find_overlap
from muap_fast.errors import DataError
from tests.support.data_builders import load_test_dataset, make_solid_image, read_test_dataset, write_csv, write_file
from tests.support.split_builders import make_names, make_split


def hold_out_splits(train, fraction=0.1, seed=0, by_group=True):
    return hold_out_validation(Dataset({"train": train}, ("a", "b"), False), fraction, seed, by_group=by_group).splits


def make_captioned_split(image_count, caption_count):
    indices = np.repeat(np.arange(image_count), caption_count)
    return make_split([f"p{index}" for index in indices], labels=["ab"[index % 2] for index in indices])


def make_captioned_rows(caption_count, images_per_caption):
    """Returns rows of (image, text, label), in which only the caption predicts the label."""
    return [(f"p{n}/{copy}", f"t{n}", "ab"[n % 2]) for n in range(caption_count) for copy in range(images_per_caption)]


def make_split_from_rows(rows):
    return make_split(*map(list, zip(*rows, strict=True)))


@pytest.mark.parametrize("seed", range(5))
def test_all_captions_of_an_image_stay_in_one_split(seed):
    splits = hold_out_splits(make_captioned_split(60, 5), seed=seed)
    assert not set(splits["train"].images) & set(splits["val"].images)
    assert sorted(splits["val"].labels) == [("a",)] * 15 + [("b",)] * 15


@pytest.mark.parametrize("seed", range(3))
def test_all_images_of_a_caption_stay_in_one_split(seed):
    indices = np.repeat(np.arange(60), 5)
    splits = hold_out_splits(
        make_split(make_names("p", 300), [f"t{n}" for n in indices], ["ab"[n % 2] for n in indices]), seed=seed
    )
    assert not set(splits["train"].texts) & set(splits["val"].texts)
    assert len(splits["val"]) == 30


@pytest.mark.parametrize(
    "extra_rows",
    [
        [(f"new {n}", "stock", "a") for n in range(12)],
        [(f"new {n}", "stock", "ab"[n % 2]) for n in range(12)],
        [(f"p{2 * n}/0", "stock", "a") for n in range(12)],
        [(f"new {n}", "stock", "a") for n in range(300)],
        [(f"new {n}", f"question {(n + offset) % 50}", "ab"[n % 2]) for n in range(100) for offset in range(3)],
    ],
    ids=["one label", "mixed labels", "on captioned images", "on most rows", "chained questions"],
)
def test_frequent_texts_do_not_disable_grouping_by_other_texts(extra_rows):
    train = make_split_from_rows(make_captioned_rows(40, 4) + extra_rows)
    groups = find_groups(train)[:160].reshape(40, 4)
    assert (groups == np.arange(40)[:, None]).all()
    splits = hold_out_splits(train)
    assert not {text for text in splits["val"].texts if text[0] == "t"} & set(splits["train"].texts)


@pytest.mark.parametrize(("caption_count", "images_per_caption"), [(10, 20), (15, 11), (100, 30)])
def test_caption_with_many_images_is_one_group(caption_count, images_per_caption):
    assert np.bincount(
        find_groups(make_split_from_rows(make_captioned_rows(caption_count, images_per_caption)))
    ).tolist() == ([images_per_caption] * caption_count)


@pytest.mark.parametrize("class_count", [2, 30])
def test_class_template_text_forms_no_group(class_count):
    rows = [(f"p{n}", f"a photo of {n % class_count}", str(n % class_count)) for n in range(20 * class_count)]
    assert len(hold_out_splits(make_split_from_rows(rows))["val"]) == 2 * class_count


@pytest.mark.parametrize("question_count", [3, 20, 150])
def test_visual_questions_get_a_validation_split(question_count):
    rng = np.random.default_rng(0)
    rows = [(f"p{n // 3}", f"q{rng.integers(question_count)}", "ab"[rng.integers(2)]) for n in range(600)]
    splits = hold_out_splits(make_split_from_rows(rows))
    assert 45 <= len(splits["val"]) <= 75
    assert not set(splits["val"].images) & set(splits["train"].images)


def test_questions_shared_by_many_images_do_not_chain_them():
    indices = np.repeat(np.arange(100), 3)
    questions = [f"q{(index + offset) % 50}" for index in range(100) for offset in range(3)]
    assert find_groups(make_split([f"p{index}" for index in indices], questions)).max() == 99


@pytest.mark.parametrize("image_count", [4, 5, 12])
def test_few_images_with_many_captions_are_groups(image_count):
    splits = hold_out_splits(make_captioned_split(image_count, 50))
    assert not set(splits["train"].images) & set(splits["val"].images)
    assert len(splits["val"]) == 50


def test_logs_when_no_group_can_be_held_out(capsys):
    assert list(hold_out_splits(make_captioned_split(2, 50))) == ["train"]
    assert "No validation split" in capsys.readouterr().err


def test_singleton_groups_give_the_ungrouped_hold_out():
    train = make_split(make_names("p", 97))
    assert hold_out_splits(train)["val"].ids == hold_out_splits(train, by_group=False)["val"].ids


@pytest.mark.parametrize("placeholder_count", [20, 100, 180, 200])
def test_placeholder_image_causes_no_group_and_no_overlap(placeholder_count):
    train = make_split(["none yet"] * placeholder_count + make_names("p", 200 - placeholder_count))
    splits = hold_out_splits(train)
    assert splits["val"].ids == hold_out_splits(train, by_group=False)["val"].ids
    assert not find_overlap(splits["train"], splits["val"]).is_seen.any()


def test_majority_placeholder_with_one_label_forms_no_group():
    val = hold_out_splits(make_split(["none yet"] * 120 + make_names("p", 80), labels="a" * 120 + "b" * 80))["val"]
    assert sorted(val.labels) == [("a",)] * 12 + [("b",)] * 8


def test_groups_link_through_images_texts_and_group_names():
    images = ["x", "x", "y", "z", None, None, None, "w"]
    texts = ["1", "2", "3", "4", "same", "same", "5", "same"]
    groups = [None, "ann", "ann", None, None, None, "bob", None]
    assert find_groups(make_split(images, texts, groups=groups)).tolist() == [0, 0, 0, 1, 2, 2, 3, 2]


def test_image_in_many_named_groups_does_not_chain_them():
    authors = [f"author {index // 20}" for index in range(400)]
    images = ["avatar" if index % 20 == 0 else f"p{index}" for index in range(400)]
    assert len(hold_out_splits(make_split(images, groups=authors))["val"]) == 40


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.sampled_from("ab")), min_size=1, max_size=10),
    st.floats(0, 0.99),
)
def test_hold_out_divides_no_image_or_group_and_keeps_every_class(rows, fraction):
    images, groups, labels = ([str(cell) for cell in column] for column in zip(*rows, strict=True))
    splits = hold_out_splits(make_split(images, labels=labels, groups=groups), fraction)
    assert sum(map(len, splits.values())) == len(rows)
    assert {label for (label,) in splits["train"].labels} == set(labels)
    if val := splits.get("val"):
        assert not set(val.images) & set(splits["train"].images) and not set(val.groups) & set(splits["train"].groups)


@pytest.mark.parametrize("cache", [True, False])
def test_copies_with_different_file_names_form_one_group(tmp_path, cache):
    rows = [
        [write_file(tmp_path / f"{n}.png", make_solid_image(n // 2)), f"text {n}", "ab"[n % 2], patient]
        for n, patient in enumerate("uvwxxy")
    ]
    write_csv(tmp_path / "train.csv", [["image", "text", "label", "Patient"], *rows])
    write_csv(tmp_path / "test.csv", [["image", "text", "label"], rows[0][:3]])
    for column, groups in ((None, [0, 0, 1, 1, 2, 2]), ("patient", [0, 0, 1, 1, 1, 1])):
        dataset, _ = load_test_dataset(tmp_path, cache=cache, group_column=column)
        assert find_groups(dataset.splits["train"]).tolist() == groups
        assert resolve_groups(dataset.splits["train"], column).tolist() == groups
        assert resolve_groups(dataset.splits["train"], "").tolist() == list(range(6))
    with pytest.raises(DataError, match=r"train\.csv .*'author'.*--group-column"):
        read_test_dataset(tmp_path, group_column="author")
