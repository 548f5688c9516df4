"""Clusters near-duplicate images and texts, in time that is nearly linear in their number."""

import unicodedata
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy  # It loads each submodule on first use, so prediction does not wait for them.

from muap_fast.data.components import label_components
from muap_fast.data.hashes import hash_strings
from muap_fast.data.signatures import compute_descriptors, match_signatures
from muap_fast.runtime.launch import get_launch_environment

CLUSTERING_VERSION = 1  # This is part of the key of cached clusters. Increase it when `cluster_images` changes results.
# Each round divides PAIR_BUDGET among its images, within these bounds on the neighbor count of one image.
PAIR_BUDGET = 2**16
MIN_NEIGHBORS = 4
MAX_NEIGHBORS = 256
# The approximate search is faster. It still finds any neighbor that is 1 + SEARCH_EPSILON times nearer than the others.
SEARCH_EPSILON = 6.0
# The descriptors of near-duplicates are within both MAX_DISTANCE and a linear function of the image's contrast.
MAX_DISTANCE = 9.0
MAX_DISTANCE_PER_CONTRAST = 0.04
MAX_DISTANCE_WITHOUT_CONTRAST = 1.0
MAX_ROUNDS = 8
PAIRS_PER_BATCH = 256  # The planes of one batch fit in a core's cache.
ZERO_WIDTH_CHARACTERS = "\u00ad\u200b\u2060\ufeff"


def _normalize_text(text: str) -> str:
    normalized = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    for character in ZERO_WIDTH_CHARACTERS:
        normalized = normalized.replace(character, "")
    return normalized


def hash_normalized_texts(texts: Sequence[str | None]) -> np.ndarray:
    """Returns uint64 [texts], equal for texts that differ only in case, spacing or Unicode form. Adapters store it."""
    return hash_strings([None if text is None else _normalize_text(text) for text in texts])


def find_neighbors(descriptors: np.ndarray, neighbor_count: int, max_distance: float) -> tuple[np.ndarray, np.ndarray]:
    """Pairs each of `descriptors` [images, DESCRIPTOR_SIZE] with up to `neighbor_count` others within `max_distance`.

    Returns the index pairs, int [2, pairs], and their distances, [pairs].
    """
    tree = scipy.spatial.KDTree(descriptors, leafsize=32)
    query_order = tree.indices  # Consecutive queries then read the same leaves.
    distances, neighbors = tree.query(
        descriptors[query_order],
        neighbor_count + 1,
        eps=SEARCH_EPSILON,
        distance_upper_bound=max_distance * (1 + SEARCH_EPSILON),  # SciPy prunes at this bound divided by 1 + eps.
        workers=get_launch_environment().count_rank_cores(),
    )
    queries, ranks = np.nonzero((distances <= max_distance) & (neighbors != query_order[:, None]))
    return np.stack([query_order[queries], neighbors[queries, ranks]]), distances[queries, ranks]


def _select_matches(signatures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns those of `pairs`, int [2, pairs], whose `signatures` match."""
    batches = np.array_split(pairs, 1 + pairs.shape[1] // PAIRS_PER_BATCH, axis=1)
    with ThreadPoolExecutor(get_launch_environment().count_rank_cores(), "signatures") as pool:
        is_match = list(pool.map(lambda batch: match_signatures(*signatures[batch]), batches))
    return pairs[:, np.concatenate(is_match)]


def _pair_equal_signatures(signatures: np.ndarray) -> np.ndarray:
    """Returns int [2, pairs] that link equal `signatures`. A k-d tree would take quadratic time on equal points."""
    checksums = np.fromiter(map(zlib.crc32, signatures), np.uint32, len(signatures))
    order = checksums.argsort(kind="stable")
    adjacent_pairs = np.stack([order[:-1], order[1:]])
    return _select_matches(signatures, adjacent_pairs[:, np.diff(checksums[order]) == 0])


def _find_cluster_roots(image_count: int, edges: np.ndarray) -> np.ndarray:
    """Returns int64 [image_count]: the lowest index in each image's component under `edges`, int [2, edges]."""
    components = label_components(image_count, edges)
    _, first_images = np.unique(components, return_index=True)
    return first_images[components]


def cluster_images(signatures: np.ndarray) -> np.ndarray:
    """Returns int64 [images]: the lowest index among each image's near-duplicates.

    `signatures` is uint8 [images, SIGNATURE_BYTES].
    """
    image_count = len(signatures)
    if not image_count:
        return np.zeros(0, np.int64)
    descriptors, contrasts = compute_descriptors(signatures, np.arange(image_count))
    edges = _pair_equal_signatures(signatures)
    roots = _find_cluster_roots(image_count, edges)
    candidates = np.unique(roots)
    tested_pairs = np.zeros(0, np.int64)  # each encoded as first * image_count + second
    # An image's nearest neighbors may all be copies in one encoding, so later rounds compare the roots of the clusters.
    for _ in range(MAX_ROUNDS):
        neighbor_count = int(np.clip(PAIR_BUDGET // len(candidates), MIN_NEIGHBORS, MAX_NEIGHBORS))
        candidate_pairs, distances = find_neighbors(descriptors[candidates], neighbor_count, MAX_DISTANCE)
        pairs = np.sort(candidates[candidate_pairs], axis=0)
        is_near = distances <= MAX_DISTANCE_PER_CONTRAST * contrasts[pairs].max(0) + MAX_DISTANCE_WITHOUT_CONTRAST
        new_pairs = np.setdiff1d(pairs[0, is_near] * image_count + pairs[1, is_near], tested_pairs)
        matches = _select_matches(signatures, np.stack(np.divmod(new_pairs, image_count)))
        if not matches.size:
            break
        tested_pairs = np.concatenate([tested_pairs, new_pairs])
        edges = np.hstack([edges, matches])
        roots = _find_cluster_roots(image_count, edges)
        candidates = np.unique(roots[pairs])
    return roots
