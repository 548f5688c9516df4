"""The stratified hold-out of a validation split."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from muap_fast.data.dataset import Dataset
from muap_fast.data.hold_out import hold_out_validation
from tests.support.split_builders import make_split_from_mask

fast_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def make_dataset(labels):
    return Dataset({"train": make_split_from_mask([0] * len(labels), labels)}, ("a", "b", "c", "d"), False)


def test_hold_out_takes_every_class_in_proportion():
    dataset = make_dataset([("a",)] * 100 + [("b",)] * 30 + [("c",)])
    val = hold_out_validation(dataset, 0.1, 0).splits["val"]
    assert Counter(val.labels) == {("a",): 10, ("b",): 3}
    assert val.ids == hold_out_validation(dataset, 0.1, 0).splits["val"].ids
    assert val.ids != hold_out_validation(dataset, 0.1, 1).splits["val"].ids
    assert list(hold_out_validation(dataset, 0, 0).splits) == ["train"]


@fast_settings
@given(st.lists(st.sets(st.sampled_from("abcd")).map(sorted).map(tuple), min_size=1), st.floats(0, 0.99))
def test_hold_out_loses_no_sample_and_no_class(labels, fraction):
    dataset = make_dataset(labels)
    splits = hold_out_validation(dataset, fraction, 0).splits
    assert sorted(name for split in splits.values() for name in split.ids) == sorted(dataset.splits["train"].ids)
    assert set().union(*splits["train"].labels) == set().union(*labels)


def test_description_warns_about_validation_split_with_one_class():
    splits = {"train": make_split_from_mask([0, 0], [("a",), ("b",)]), "val": make_split_from_mask([0], [("b",)])}
    assert "val split has only one class (b): AUROC has no meaning" in Dataset(splits, ("a", "b"), False).describe()
