"""Finds placeholder ("no photo") images: one image, or near-duplicates of it, that many rows use for a missing one.

A cluster of near-duplicates is identified by its value in `Split.near_hashes.images`.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from muap_fast.config.base import StoredModel
from muap_fast.data.dataset import Dataset
from muap_fast.data.groups import MAX_RARE_COUNT, compute_key_statistics
from muap_fast.data.hashes import NULL_HASH
from muap_fast.data.signatures import BATCH_SIZE, SIGNATURE_BYTES, match_signatures
from muap_fast.data.split import Split
from muap_fast.data.template_clusters import MIN_OTHER_IMAGES, count_distinct_signatures
from muap_fast.errors import DataError

MIN_TRAINING_ROW_COUNT = 6
MAX_PLACEHOLDERS_PER_SPLIT = 3
# These are ratios of a cluster's row count to that of the most frequent ordinary image.
PLACEHOLDER_RATIO = 5
AMBIGUOUS_RATIO = 2
# A placeholder that is on at most half of the rows with an image must be on this fraction of them, with mixed labels.
MIN_FRACTION_WITH_MIXED_LABELS = 0.2
# Its split must also have this many other distinct images for each row with an image.
MIN_OTHER_IMAGE_FRACTION = 0.1

_BASE64_DIGIT_COUNT = -(-4 * SIGNATURE_BYTES // 3)
_BASE64_PADDING_COUNT = -SIGNATURE_BYTES % 3
SIGNATURE_PATTERN = rf"^[A-Za-z0-9+/]{{{_BASE64_DIGIT_COUNT}}}={{{_BASE64_PADDING_COUNT}}}$"
HASH_PATTERN = r"^[0-9a-f]{16}$"


class PlaceholderImage(StoredModel):
    """An image that counts as missing."""

    hashes: list[Annotated[str, Field(pattern=HASH_PATTERN)]]  # the first 8 bytes of the SHA-256 of each of its files
    signature: str | None = Field(pattern=SIGNATURE_PATTERN)  # base64; None for region features


def match_placeholder_hashes(placeholders: Sequence[PlaceholderImage], hashes: np.ndarray) -> np.ndarray:
    """Returns bool [images]: whether each of `hashes`, uint64 [images], is of a file of one of `placeholders`."""
    known_hashes = bytes.fromhex("".join(value for placeholder in placeholders for value in placeholder.hashes))
    return np.isin(hashes, np.frombuffer(known_hashes, "<u8"))


def match_placeholder_signatures(placeholders: Sequence[PlaceholderImage], signatures: np.ndarray) -> np.ndarray:
    """Returns bool [images]: whether each of `signatures`, uint8 [images, SIGNATURE_BYTES], matches a placeholder."""
    is_match = np.zeros(len(signatures), bool)
    for placeholder in placeholders:
        if not placeholder.signature:
            continue
        known_signature = np.frombuffer(b64decode(placeholder.signature), np.uint8)
        for start in range(0, len(signatures), BATCH_SIZE):
            batch = signatures[start : start + BATCH_SIZE]
            is_match[start : start + BATCH_SIZE] |= match_signatures(
                batch, np.broadcast_to(known_signature, batch.shape)
            )
    return is_match


def _format_hashes(hashes: np.ndarray) -> list[str]:
    return [value.to_bytes(8, "little").hex() for value in np.unique(hashes).tolist()]


def _find_cluster_samples(split: Split, cluster: np.uint64) -> np.ndarray:
    return np.flatnonzero(split.near_hashes.images == cluster)


def _build_placeholder(dataset: Dataset, cluster: np.uint64) -> PlaceholderImage:
    """Records every file of `cluster`, and its most frequent signature in the first split that has it."""
    hashes = []
    signature = None
    for split in dataset.splits.values():
        sample_indices = _find_cluster_samples(split, cluster)
        hashes.append(split.hashes.images[sample_indices])
        if signature is None and len(sample_indices) and split.signatures:
            signature_indices, counts = np.unique(split.signatures.indices[sample_indices], return_counts=True)
            signature = b64encode(split.signatures.table[signature_indices[counts.argmax()]].tobytes()).decode()
    return PlaceholderImage(hashes=_format_hashes(np.concatenate(hashes)), signature=signature)


def _count_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct non-null values of `hashes`, uint64 [samples], and their counts, most frequent first."""
    distinct_hashes, counts = np.unique(hashes[hashes != NULL_HASH], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct_hashes[order], counts[order]


def _has_many_distinct_signatures(split: Split, cluster: np.uint64) -> bool:
    """Whether most samples of `cluster` have their own signature. They may then be distinct, very similar images."""
    sample_indices = _find_cluster_samples(split, cluster)
    return 2 * count_distinct_signatures(split, sample_indices) > len(sample_indices)


def _make_ambiguity_error(split_name: str, split: Split, cluster: np.uint64, reason: str) -> DataError:
    sample_indices = _find_cluster_samples(split, cluster)
    source = split.images[sample_indices[0]]
    image_name = source if isinstance(source, str) else f"the image of sample {split.ids[sample_indices[0]]}"
    return DataError(
        f"{len(sample_indices):,} of the {len(split):,} {split_name} samples show one image, {image_name}, but "
        f"{reason}. Pass --repeated-image missing if it stands for 'no photo', or --repeated-image keep if it is a "
        "real image"
    )


def _find_mixed_label_clusters(split: Split, row_count: int) -> set[np.uint64]:
    """Returns the frequent clusters that do not predict the label. `row_count` counts the rows with an image."""
    if split.labels is None:
        return set()
    count_threshold = max(MAX_RARE_COUNT, MIN_FRACTION_WITH_MIXED_LABELS * row_count)
    frequent_clusters = compute_key_statistics(split, split.near_hashes.images, count_threshold)
    return {cluster.key for cluster in frequent_clusters if cluster.has_mixed_labels}


def _detect_placeholder_clusters(split_name: str, split: Split) -> Iterator[np.uint64]:
    """Yields the clusters that are far more frequent than the other images of `split`. One may be yielded twice."""
    clusters, counts = _count_hashes(split.near_hashes.images)
    # A small validation or test split may consist mostly of the questions about one real image.
    min_row_count = MIN_TRAINING_ROW_COUNT if split_name == "train" else MAX_RARE_COUNT + 1
    if not len(counts) or counts[0] < min_row_count:
        return
    row_count = int(counts.sum())
    mixed_label_clusters = _find_mixed_label_clusters(split, row_count)
    # There is a gap after each cluster that is far more frequent than the next. The outliers precede the last gap.
    gap_indices = np.flatnonzero((counts[:-1] >= PLACEHOLDER_RATIO * counts[1:])[:MAX_PLACEHOLDERS_PER_SPLIT])
    outlier_count = int(gap_indices[-1]) + 1 if len(gap_indices) else 0
    other_count = len(counts) - max(1, outlier_count)

    if 2 * counts[0] > row_count:  # A cluster that is on most rows may be a placeholder whatever its labels are.
        distinct_files, _ = _count_hashes(split.hashes.images)
        is_only_image = split_name == "train" and len(distinct_files) == 1 and row_count > MAX_RARE_COUNT
        has_other_images = other_count >= MIN_OTHER_IMAGES
        has_mixed_labels = clusters[0] in mixed_label_clusters
        is_outlier = 0 in gap_indices or (outlier_count > 0 and has_mixed_labels)
        if is_only_image or (has_other_images and is_outlier):
            if _has_many_distinct_signatures(split, clusters[0]):
                raise _make_ambiguity_error(split_name, split, clusters[0], "its copies differ slightly")
            yield clusters[0]
        elif has_other_images and has_mixed_labels and counts[0] >= AMBIGUOUS_RATIO * counts[1]:
            raise _make_ambiguity_error(split_name, split, clusters[0], "other images are repeated often too")

    if other_count >= max(MAX_RARE_COUNT, MIN_OTHER_IMAGE_FRACTION * row_count):
        for cluster in clusters[:outlier_count]:
            if cluster in mixed_label_clusters and not _has_many_distinct_signatures(split, cluster):
                yield cluster


def _find_most_frequent_cluster(dataset: Dataset) -> list[np.uint64]:
    """Returns a list of that one cluster, or an empty list if no image of `dataset` is repeated."""
    clusters, counts = _count_hashes(np.concatenate([split.near_hashes.images for split in dataset.splits.values()]))
    return list(clusters[counts > 1][:1])


def _find_copies(dataset: Dataset, known: Sequence[PlaceholderImage]) -> list[str]:
    """Returns the hashes of the files in `dataset` that are near-duplicates of the `known` placeholders."""
    hashes = [np.zeros(0, np.uint64)]
    for split in dataset.splits.values():
        if split.signatures:
            matches = np.flatnonzero(match_placeholder_signatures(known, split.signatures.table))
            hashes.append(split.hashes.images[np.isin(split.signatures.indices, matches)])
    return _format_hashes(np.concatenate(hashes))


def find_placeholder_images(
    dataset: Dataset, repeated_image: str, known: Sequence[PlaceholderImage] = ()
) -> list[PlaceholderImage]:
    """Returns the placeholders of `dataset` under --repeated-image, including the `known` ones of an adapter.

    "keep" finds none. "missing" takes the most frequent image if none is known. "auto" detects them by their
    frequency, except in a benchmark.
    """
    if repeated_image == "keep":
        return []
    placeholders = list(known)
    if known and (copy_hashes := _find_copies(dataset, known)):
        placeholders.append(PlaceholderImage(hashes=copy_hashes, signature=None))
    clusters = []
    if repeated_image == "missing":
        clusters = [] if known else _find_most_frequent_cluster(dataset)
    elif not dataset.benchmark:
        for name, split in dataset.splits.items():
            is_known = match_placeholder_hashes(placeholders, split.hashes.images)
            clusters += _detect_placeholder_clusters(name, split.drop_images(np.flatnonzero(is_known)))
    return placeholders + [_build_placeholder(dataset, cluster) for cluster in dict.fromkeys(clusters)]
