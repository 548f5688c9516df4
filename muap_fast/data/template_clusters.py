"""Splits clusters of distinct images that share a template, such as noisy scans or forms with few entries.

Two such images differ no more than two encodings of one image do, but one image rarely has that many encodings.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from muap_fast.data.groups import CLASS_TEMPLATE_FRACTION, MAX_RARE_COUNT, compute_key_statistics
from muap_fast.data.hashes import NULL_HASH
from muap_fast.data.split import Split

# A placeholder image is recognized only next to this many other images. Fewer images are the values of a category.
MIN_OTHER_IMAGES = 3


def count_distinct_signatures(split: Split, sample_indices: np.ndarray) -> int:
    """Counts the signatures of one cluster's `sample_indices`. A cluster of region features has only exact copies."""
    if split.signatures is None:
        return 1
    signatures = split.signatures.table[np.unique(split.signatures.indices[sample_indices])]
    return len(set(map(bytes, signatures)))


def _find_template_clusters(split: Split) -> Iterator[np.uint64]:
    """Yields the hash of each frequent cluster in which most samples have a signature of their own."""
    cluster_hashes = split.near_hashes.images
    has_other_images = len(np.unique(cluster_hashes[cluster_hashes != NULL_HASH])) > MIN_OTHER_IMAGES
    for cluster in compute_key_statistics(split, cluster_hashes, MAX_RARE_COUNT):
        if not cluster.has_mixed_labels and cluster.class_fraction <= CLASS_TEMPLATE_FRACTION:
            continue
        is_majority = 2 * cluster.sample_count > np.count_nonzero(cluster_hashes)
        if cluster.has_mixed_labels and has_other_images and is_majority:
            continue  # It may be a placeholder image, which `find_placeholder_images` reports as ambiguous.
        if count_distinct_signatures(split, cluster.sample_indices) > max(MAX_RARE_COUNT, cluster.sample_count / 2):
            yield cluster.key


def split_template_clusters(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Returns `splits` in which two images of a template's cluster are near-duplicates only with equal signatures."""
    template_hashes: list[np.uint64] = []
    for split in splits.values():
        if split.labels is not None and split.signatures:
            template_hashes += _find_template_clusters(split)
    if not template_hashes:
        return dict(splits)

    hash_by_signature: dict[bytes, np.uint64] = {}
    updated_splits = {}
    for name, split in splits.items():
        assert split.signatures is not None
        cluster_hashes = split.near_hashes.images.copy()
        for index in np.flatnonzero(np.isin(cluster_hashes, np.array(template_hashes, np.uint64))).tolist():
            signature = split.signatures.table[split.signatures.indices[index]].tobytes()
            cluster_hashes[index] = hash_by_signature.setdefault(signature, split.hashes.images[index])
        identity = replace(split.get_identity(), near_hashes=replace(split.near_hashes, images=cluster_hashes))
        updated_splits[name] = replace(split, identity=identity)
    return updated_splits
