"""Groups, overlap and the adapter's sketch, for samples with feature columns."""

import numpy as np

from muap_fast.config.data import DatasetOptions
from muap_fast.data.groups import find_groups
from muap_fast.data.hashes import NULL_HASH, ContentHashes, hash_strings
from muap_fast.data.overlap import TrainingSketch, find_overlap
from muap_fast.data.readers.reading import read_dataset


def build_split(texts, prices):
    """The samples have no image, and their labels alternate."""
    rows = [
        {"text": text, "price": price, "label": "ab"[index % 2]}
        for index, (text, price) in enumerate(zip(texts, prices, strict=True))
    ]
    options = DatasetOptions(train="<in memory>", image_column="", feature_column="price:number")
    split = read_dataset(options, tables={"train": rows}).splits["train"]
    hashes = ContentHashes(np.full(len(split), NULL_HASH), hash_strings(split.texts))
    return split.with_image_hashes(hashes, hashes, None)


def test_a_stock_text_with_other_features_is_neither_linked_nor_a_duplicate():
    texts = [f"type{index // 12}" for index in range(300)]
    train, test = build_split(texts, range(300)), build_split(texts, range(300, 600))
    assert len(np.unique(find_groups(train))) == 300
    assert not find_overlap(train, test).is_seen.any()
    assert not TrainingSketch.from_split(train).find_overlap(test).is_seen.any()


def test_an_identifying_text_is_a_duplicate_only_with_the_same_features():
    texts = [f"title{index}" for index in range(40)]
    train = build_split(texts, range(40))
    copied, repriced = build_split(texts, list(map(str, range(40)))), build_split(texts, range(40, 80))
    for find_split_overlap in (lambda split: find_overlap(train, split), TrainingSketch.from_split(train).find_overlap):
        assert find_split_overlap(copied).is_duplicate.all()
        assert find_split_overlap(repriced).is_seen.all()
        assert not find_split_overlap(repriced).is_duplicate.any()


def test_copies_that_have_only_features_are_linked_if_those_identify_samples():
    train = build_split([None] * 40, [*range(20), *range(20)])
    groups = find_groups(train)
    assert len(np.unique(groups)) == 20 and (groups[:20] == groups[20:]).all()
    assert find_overlap(train, build_split([None] * 2, [3, 99])).is_seen.tolist() == [True, False]

    coarse_train = build_split([None] * 40, [index % 8 for index in range(40)])
    assert len(np.unique(find_groups(coarse_train))) == 40
    assert not find_overlap(coarse_train, coarse_train).is_seen.any()
