"""Draws of the missing mask."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muap_fast.data.missing import draw_missing_mask
from tests.support.split_builders import make_split_from_mask

fast_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
missing_masks = st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=1, max_size=60)


@pytest.mark.parametrize(
    ("count", "rate", "missing_count"), [(10, 0.7, 7), (100, 0.29, 29), (100, 0.58, 58), (9, 1.0, 9)]
)
def test_missing_count_is_exact(count, rate, missing_count):
    assert np.count_nonzero(draw_missing_mask(make_split_from_mask([0] * count), "image", rate, 0)) == missing_count


@fast_settings
@given(
    missing_masks,
    st.sampled_from(["text", "image", "both"]),
    st.integers(0, 100),
    st.integers(0, 100),
    st.integers(0, 9),
)
def test_draws_are_exact_nested_and_independent_of_order(cases, pattern, percent, other_percent, seed):
    split = make_split_from_mask(cases)
    drawn = draw_missing_mask(split, pattern, percent / 100, seed)
    assert drawn.dtype == np.uint8
    is_complete = split.missing_mask == 0
    missing_count = percent * int(is_complete.sum()) // 100
    expected = {
        "text": [missing_count, 0],
        "image": [0, missing_count],
        "both": [(missing_count + 1) // 2, missing_count // 2],
    }[pattern]
    assert np.bincount(drawn[is_complete], minlength=3)[1:].tolist() == expected
    assert (drawn[~is_complete] == split.missing_mask[~is_complete]).all()
    larger = draw_missing_mask(split, pattern, max(percent, other_percent) / 100, seed, epoch=3)
    assert (larger[drawn != 0] == drawn[drawn != 0]).all()
    reversed_split = split.take(np.arange(len(split))[::-1])
    assert (draw_missing_mask(reversed_split, pattern, percent / 100, seed)[::-1] == drawn).all()


def test_seeds_draw_independently():
    split = make_split_from_mask([0] * 4000)
    first, second = (draw_missing_mask(split, "text", 0.5, seed) for seed in (0, 1))
    assert 900 < np.count_nonzero(first & second) < 1100


@fast_settings
@given(missing_masks, st.integers(0, 9))
def test_auto_raises_both_missing_cases_to_15_percent(cases, epoch):
    split = make_split_from_mask(cases)
    drawn = draw_missing_mask(split, "auto", 0.7, 0, epoch=epoch)
    min_count = math.ceil(len(cases) * 15 / 100)
    expected = [max(min_count, cases.count(case)) for case in (1, 2)]
    if sum(expected) <= len(cases):
        assert np.bincount(drawn, minlength=3)[1:].tolist() == expected
    else:
        assert drawn.all()
    assert (drawn[split.missing_mask != 0] == split.missing_mask[split.missing_mask != 0]).all()


def test_auto_depends_on_epoch_and_is_inactive_without_one():
    split = make_split_from_mask([0] * 100)
    first, repeated, second = (draw_missing_mask(split, "auto", 0, 0, epoch=epoch).tolist() for epoch in (0, 0, 1))
    assert first == repeated != second
    assert not draw_missing_mask(split, "auto", 0.7, 0).any()
    assert not draw_missing_mask(split, "none", 0.7, 0, epoch=0).any()
