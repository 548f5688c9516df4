"""Finds groups of samples that must stay in one split, because the label of one would leak those of the others.

A *key* is the 64-bit hash of a sample's image, text or whole content. Samples that share a key are linked, and a group
is a connected component. A key is *dropped* by replacing it with NULL_HASH, which links nothing.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from muap_fast.data.components import label_components
from muap_fast.data.hashes import NULL_HASH, combine_column_hashes, get_distinct_hashes, hash_strings
from muap_fast.data.split import Split

MAX_RARE_COUNT = 10  # A key that is on at most this many samples, or in this many named groups, is never dropped.
FREQUENT_KEY_FRACTION = 0.05  # A key is frequent if it is on more than this fraction of the samples.
CLASS_TEMPLATE_FRACTION = 1 / 3  # A key on more than this fraction of a class describes the class, not a sample.
MAX_COMPONENT_FRACTION = 0.2  # Texts may link at most this fraction of the samples into one component.
MAX_COMPONENT_GROWTH = 1.25  # They may always enlarge the largest group within a component by this factor.
DROPPED_COUNT_RATIO = 0.75  # An oversized component drops the texts that reach this fraction of its highest count.
MIN_DISTINCT_FEATURE_FRACTION = 0.5  # With fewer distinct rows of feature cells, samples share a row by chance.


class KeyStatistics(NamedTuple):
    """Describes the samples that share one key, relative to their most common label."""

    key: np.uint64
    sample_indices: np.ndarray
    has_mixed_labels: bool  # The label's frequency among them is closer to its overall frequency than to 1.
    class_fraction: float  # The fraction of all samples with that label that have this key.

    @property
    def sample_count(self) -> int:
        return len(self.sample_indices)


def compute_key_statistics(split: Split, keys: np.ndarray, count_threshold: float) -> Iterator[KeyStatistics]:
    """Yields the statistics of each of `keys`, uint64 [samples], that is on more than `count_threshold` samples."""
    assert split.labels is not None
    order = keys.argsort(kind="stable")
    distinct_keys, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    is_frequent = (counts > count_threshold) & (distinct_keys != NULL_HASH)
    if not is_frequent.any():
        return
    overall_label_counts = Counter(split.labels)
    for key, start, count in zip(
        distinct_keys[is_frequent], starts[is_frequent].tolist(), counts[is_frequent].tolist(), strict=True
    ):
        sample_indices = order[start : start + count]
        label_counts = Counter(split.labels[index] for index in sample_indices.tolist())
        label, label_count = label_counts.most_common(1)[0]
        overall_frequency = overall_label_counts[label] / len(split)
        has_mixed_labels = label_count / count < (1 + overall_frequency) / 2
        yield KeyStatistics(key, sample_indices, has_mixed_labels, label_count / overall_label_counts[label])


def _drop_keys(keys: np.ndarray, dropped_keys: list[np.uint64] | np.ndarray) -> np.ndarray:
    return np.where(np.isin(keys, np.array(dropped_keys, np.uint64)), NULL_HASH, keys)


def drop_uninformative_keys(split: Split, keys: np.ndarray) -> np.ndarray:
    """Returns `keys`, uint64 [samples], without each frequent key that has mixed labels or is on most samples."""
    count_threshold = max(MAX_RARE_COUNT, FREQUENT_KEY_FRACTION * len(split))
    dropped_keys = [
        statistics.key
        for statistics in compute_key_statistics(split, keys, count_threshold)
        if statistics.has_mixed_labels or 2 * statistics.sample_count > len(split)
    ]
    return _drop_keys(keys, dropped_keys)


def _drop_boilerplate_texts(split: Split, text_keys: np.ndarray) -> np.ndarray:
    """Drops texts that have mixed labels, such as "no description", or name a class, such as "a photo of a cat"."""
    dropped_keys = [
        statistics.key
        for statistics in compute_key_statistics(split, text_keys, MAX_RARE_COUNT)
        if statistics.has_mixed_labels or statistics.class_fraction > CLASS_TEMPLATE_FRACTION
    ]
    return _drop_keys(text_keys, dropped_keys)


def drop_keys_of_many_groups(keys: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
    """Returns `keys` without those that occur in many named groups, which they would chain into one.

    `keys` and `group_hashes`, the hashes of the --group-column values, are uint64 [samples].
    """
    is_named = group_hashes != NULL_HASH
    _, distinct_pair_indices = np.unique(keys[is_named] ^ group_hashes[is_named], return_index=True)
    distinct_keys, group_counts = np.unique(keys[is_named][distinct_pair_indices], return_counts=True)
    return _drop_keys(keys, distinct_keys[group_counts > MAX_RARE_COUNT])


def _link_equal_keys(keys: np.ndarray) -> np.ndarray:
    """Returns int [2, edges], which form one path through the samples of each key in `keys` [..., samples]."""
    sample_count = keys.shape[-1]
    keys = keys.ravel()
    indices = np.flatnonzero(keys != NULL_HASH)
    indices = indices[keys[indices].argsort()]
    adjacent_pairs = np.stack([indices[:-1], indices[1:]])
    return adjacent_pairs[:, keys[indices[:-1]] == keys[indices[1:]]] % max(1, sample_count)


def connect_samples(sample_count: int, *key_columns: np.ndarray) -> np.ndarray:
    """Returns the component index, [samples], of samples linked by `key_columns`, each uint64 [..., samples]."""
    return label_components(sample_count, np.hstack([_link_equal_keys(keys) for keys in key_columns]))


def _compute_component_maxima(components: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns [samples]: the maximum of `values` [samples] over each sample's component in `components` [samples]."""
    maxima = np.zeros(len(components), values.dtype)
    np.maximum.at(maxima, components, values)
    return maxima[components]


def _merge_groups_by_text(base_groups: np.ndarray, text_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merges those of `base_groups` [samples] that share a text. Returns the groups and the remaining `text_keys`.

    Questions that are each asked about several images would chain all images into one component. A component that is
    too large to hold out therefore drops its most frequent texts until it is not. Other components keep their texts.
    """
    base_sizes = np.bincount(base_groups)
    max_size = max(MAX_RARE_COUNT, MAX_COMPONENT_FRACTION * len(text_keys))
    _, text_indices, counts = np.unique(text_keys, return_inverse=True, return_counts=True)
    text_counts = np.where(text_keys == NULL_HASH, 0, counts[text_indices])  # [samples], 0 for a dropped text
    edges = _link_equal_keys(text_keys)
    while True:
        edges = edges[:, text_counts[edges[0]] > 0]
        groups = label_components(len(base_sizes), base_groups[edges])[base_groups]
        largest_base_sizes = _compute_component_maxima(groups, base_sizes[base_groups])
        is_oversized = np.bincount(groups)[groups] > np.maximum(max_size, MAX_COMPONENT_GROWTH * largest_base_sizes)
        if not is_oversized.any():
            return groups, np.where(text_counts > 0, text_keys, NULL_HASH)
        is_frequent = text_counts >= DROPPED_COUNT_RATIO * _compute_component_maxima(groups, text_counts)
        text_counts[is_oversized & is_frequent] = 0


def mix_extra_modalities(split: Split, keys: np.ndarray, extra_image_keys: np.ndarray | None) -> np.ndarray:
    """Mixes the feature cells and `extra_image_keys` [extra image columns, samples] into `keys`, uint64 [samples].

    A sample without extra modalities keeps its key. One that has only feature cells gets NULL_HASH.
    """
    columns = [] if extra_image_keys is None else list(extra_image_keys)
    has_content = np.any(np.stack([keys, *columns]) != NULL_HASH, axis=0)
    if split.extras.features:
        columns.append(split.extras.feature_hashes)
    return np.where(has_content, keys ^ combine_column_hashes(columns, len(split)), NULL_HASH)


def hash_all_modalities(split: Split) -> np.ndarray:
    """Returns uint64 [samples], equal for near-duplicates. Equal feature cells alone make no duplicate."""
    return mix_extra_modalities(split, split.near_hashes.contents, split.extras.near_image_hashes)


def hash_feature_only_samples(split: Split, judged_split: Split) -> np.ndarray:
    """Returns uint64 [samples]: keys for the samples of `split` that have only feature cells, and else NULL_HASH.

    All are NULL_HASH unless the feature cells identify the samples of `judged_split`.
    """
    if split.extras.features:
        hashes = judged_split.extras.feature_hashes
        if len(get_distinct_hashes(hashes)) >= MIN_DISTINCT_FEATURE_FRACTION * np.count_nonzero(hashes):
            return np.where(hash_all_modalities(split) == NULL_HASH, split.extras.feature_hashes, NULL_HASH)
    return np.full(len(split), NULL_HASH)


def _find_groups_and_linking_texts(split: Split) -> tuple[np.ndarray, np.ndarray]:
    hashes = split.near_hashes
    group_hashes = hash_strings(split.groups or [None] * len(split))
    record_hashes = hash_strings(split.record_ids or [])
    image_keys = np.stack(
        [
            drop_keys_of_many_groups(drop_uninformative_keys(split, keys), group_hashes)
            for keys in split.near_image_hashes
        ]
    )
    content_keys = hash_all_modalities(split) | hash_feature_only_samples(split, split)
    content_keys = drop_keys_of_many_groups(drop_uninformative_keys(split, content_keys), group_hashes)
    text_keys = drop_keys_of_many_groups(_drop_boilerplate_texts(split, hashes.texts), group_hashes)
    base_groups = connect_samples(len(split), group_hashes, record_hashes, image_keys, content_keys)
    return _merge_groups_by_text(base_groups, text_keys)


def find_groups(split: Split) -> np.ndarray:
    """Returns group indices [samples]. A shared image, text, record id or --group-column value links two samples."""
    return _find_groups_and_linking_texts(split)[0]


def find_linking_texts(split: Split) -> np.ndarray:
    """Returns uint64 [samples]: the hash of each normalized text, or NULL_HASH if it does not identify its samples."""
    return _find_groups_and_linking_texts(split)[1]


def is_grouping_enabled(group_column: str | None) -> bool:
    """`--group-column ''` disables all grouping. Without the flag, samples are still grouped by their content."""
    return group_column != ""


def resolve_groups(split: Split, group_column: str | None) -> np.ndarray:
    """Returns `find_groups(split)`, or a separate group for each sample if `group_column` disables grouping."""
    return find_groups(split) if is_grouping_enabled(group_column) else np.arange(len(split))
