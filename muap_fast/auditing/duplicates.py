"""Finds near-duplicates whose labels differ."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from muap_fast.data.groups import (
    MAX_RARE_COUNT,
    compute_key_statistics,
    drop_uninformative_keys,
    find_linking_texts,
    hash_all_modalities,
)
from muap_fast.data.split import Split

# If more samples than this fraction share one modality but not their label, that modality does not determine the
# label, as with several questions about one image.
MAX_CONFLICT_FRACTION = 0.1


class Conflict(NamedTuple):
    """A sample whose label is not the single most common one in its cluster of near-duplicates."""

    other_index: int  # a sample of the cluster with the most common of the other labels
    disagreement: float  # the fraction of the cluster that has another label
    is_outvoted: bool  # whether the label of `other_index` is on more than half of the cluster


def _iter_conflicts(split: Split, keys: np.ndarray) -> Iterator[tuple[int, Conflict]]:
    """Yields sample indices with their conflicts. Samples with equal `keys`, uint64 [samples], are a cluster."""
    assert split.labels is not None
    for cluster in compute_key_statistics(split, keys, count_threshold=1):
        label_by_index = {index: frozenset(split.labels[index]) for index in cluster.sample_indices.tolist()}
        counts = Counter(label_by_index.values())
        if len(counts) == 1:
            continue
        first_index_by_label = {label: index for index, label in reversed(label_by_index.items())}
        (first_label, _), (second_label, _) = counts.most_common(2)
        for index, label in label_by_index.items():
            other_label = second_label if label == first_label else first_label
            if counts[label] <= counts[other_label]:
                disagreement = 1 - counts[label] / cluster.sample_count
                is_outvoted = 2 * counts[other_label] > cluster.sample_count
                yield index, Conflict(first_index_by_label[other_label], disagreement, is_outvoted)


def find_conflicts(split: Split) -> dict[int, Conflict]:
    """Returns the conflicts by sample index. A match of the whole sample takes precedence over one of a modality."""
    conflicts: dict[int, Conflict] = {}
    image_keys = [drop_uninformative_keys(split, keys) for keys in split.near_image_hashes]
    for keys in (find_linking_texts(split), *image_keys):
        modality_conflicts = dict(_iter_conflicts(split, keys))
        if len(modality_conflicts) <= max(MAX_RARE_COUNT, MAX_CONFLICT_FRACTION * len(split)):
            conflicts |= modality_conflicts
    return conflicts | dict(_iter_conflicts(split, drop_uninformative_keys(split, hash_all_modalities(split))))
