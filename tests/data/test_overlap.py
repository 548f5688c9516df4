"""The overlap of a split with training, computed exactly and from a sketch."""

import numpy as np
import pytest

from muap_fast.data.bloom_filter import MAX_FILTER_BYTES
from muap_fast.data.hashes import ContentHashes
from muap_fast.data.overlap import TrainingSketch, find_overlap
from tests.support.split_builders import make_names, make_split, make_split_from_hashes


def test_overlap_matches_by_image_text_or_group():
    train = make_split(["x", "y", None], ["1", "2", "3"], groups=["ann", None, None])
    images = ["x", "y", None, None, "new", None, "other"]
    texts = ["1", "new", "3", "2", "1", "new", None]
    overlap = find_overlap(train, make_split(images, texts, groups=[None] * 6 + ["ann"]))
    assert overlap.is_duplicate.tolist() == [True, False, True, True, False, False, False]
    assert overlap.is_seen.tolist() == [True, True, True, True, True, False, True]


@pytest.mark.parametrize("images", [make_names("p", 3000), [None] * 3000, ["none yet"] * 3000])
def test_sketch_matches_any_training_subset_and_no_other_samples(images):
    train = make_split(images)
    sketch = TrainingSketch.from_split(train)
    for size in (5, 50, 3000):
        assert sketch.find_overlap(train.take(np.arange(size)[::-1])).is_duplicate.all()
        for trial in range(20):
            others = [name and name.replace("p", f"q{trial}/") for name in images[:size]]
            assert not sketch.find_overlap(make_split(others, make_names(f"new {trial}/", size))).is_seen.any()


def test_sketch_finds_one_known_image_but_confirms_no_single_text():
    sketch = TrainingSketch.from_split(make_split(make_names("p", 3000)))
    overlap = sketch.find_overlap(make_split(["p7", *make_names("q", 5000)], make_names("new", 5001)))
    assert np.flatnonzero(overlap.is_seen).tolist() == [0]
    assert not sketch.find_overlap(make_split([None], ["text 7"])).is_seen.any()
    # Together with known texts the matches are significant, and they include the false positives.
    is_false_positive = sketch.find_overlap(make_split([None] * 6000, make_names("text ", 6000))).is_seen[3000:]
    assert 0.04 < is_false_positive.mean() < 0.08


def test_sketch_at_its_size_limit_still_matches_training_samples():
    rng = np.random.default_rng(0)
    others = make_split(["p"] * 10**3)
    hashes = ContentHashes(*rng.integers(2**64, size=(2, 10**6), dtype=np.uint64))
    sketch = TrainingSketch.from_split(make_split_from_hashes(hashes))
    assert max(len(sketch.pictures.bits), len(sketch.contents.bits)) <= MAX_FILTER_BYTES * 4 / 3 + 4
    assert sketch.find_overlap(make_split_from_hashes(hashes.take(np.arange(100)))).is_duplicate.all()
    assert not sketch.find_overlap(others).is_seen.any()
