"""Computes the signatures of image files and their clusters, or reads them from the cache."""

import hashlib
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch

from muap_fast.cache.directory import CLUSTER_STORE, SIGNATURE_STORE, get_image_cache_directory
from muap_fast.cache.metadata import load_or_compute_entries
from muap_fast.cache.store import KEY_DTYPE, EntryData, open_store
from muap_fast.data.near_duplicates import CLUSTERING_VERSION, cluster_images
from muap_fast.data.signatures import LUMA_SIDE, SIGNATURE_BYTES, compute_signatures
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause
from muap_fast.modalities.image.decoding import get_decoder
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.modalities.image.sources import BadImageError, ImageSource
from muap_fast.runtime.distributed import get_distributed_context

SIGNATURES_PER_MESSAGE = 2**14  # This bounds the device memory of an exchange between ranks.


class DecodedSignatures:
    """Collects the signatures of the images that were decoded for the model, so that none is decoded twice."""

    def __init__(self) -> None:
        self.by_image: dict[int, bytes] = {}  # by the index among the distinct images

    def add_thumbnails(self, thumbnails_by_image: dict[int, np.ndarray]) -> None:
        if thumbnails_by_image:
            signatures = compute_signatures(np.stack(list(thumbnails_by_image.values())))
            self.by_image.update(zip(thumbnails_by_image, map(bytes, signatures), strict=True))

    def synchronize_ranks(self) -> None:
        """Gives every rank the signatures of all ranks. All ranks must call this."""
        distributed = get_distributed_context()
        messages = list(batched(self.by_image.items(), SIGNATURES_PER_MESSAGE))
        round_count = max(distributed.gather_objects(len(messages)))
        for index in range(round_count):
            for message in distributed.gather_objects(messages[index] if index < len(messages) else ()):
                self.by_image.update(message)


def decode_signatures(sources: Sequence[ImageSource]) -> tuple[np.ndarray, dict[int, Cause]]:
    """Returns uint8 [sources, SIGNATURE_BYTES], and the errors by index. It uses Pillow regardless of --decoder."""
    decoder = get_decoder("pillow", torch.device("cpu"))
    thumbnails = np.zeros((len(sources), LUMA_SIDE, LUMA_SIDE, 3), np.uint8)
    errors_by_index = {}
    for index, result in enumerate(decoder(sources, DecodeConfig(LUMA_SIDE, 1, "thumbnail"))):
        if isinstance(result, BadImageError):
            errors_by_index[index] = result.cause
        else:
            thumbnails[index] = result.pixels
    return compute_signatures(thumbnails), errors_by_index


def load_signatures(
    sources: Sequence[ImageSource],
    digests: np.ndarray | None,
    read_order: np.ndarray,
    known_signatures: list[bytes | None],
) -> np.ndarray:
    """Returns uint8 [sources, SIGNATURE_BYTES] for `sources`, which have all been decoded successfully before.

    `digests`, KEY_DTYPE [sources], are sorted and distinct, or None to bypass the cache. An image is decoded again only
    if neither the cache nor `known_signatures` [sources] has its signature.
    """

    def compute_entries(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_known = np.array([known_signatures[index] is not None for index in indices.tolist()], bool)
        decoded, errors_by_index = decode_signatures([sources[index] for index in indices[~is_known].tolist()])
        if errors_by_index:
            raise DataError(f"an image can no longer be decoded: {next(iter(errors_by_index.values()))}")
        known_bytes = b"".join(known_signatures[index] or b"" for index in indices.tolist())
        known = np.frombuffer(known_bytes, np.uint8).reshape(-1, SIGNATURE_BYTES)
        return np.concatenate([indices[is_known], indices[~is_known]]), np.vstack([known, decoded])

    return load_or_compute_entries(
        SIGNATURE_STORE, digests, read_order, SIGNATURE_BYTES, compute_entries, "Comparing images"
    )


def load_clusters(signatures: np.ndarray, digests: np.ndarray | None) -> np.ndarray:
    """Returns `cluster_images(signatures)`, cached under all `digests`, KEY_DTYPE [images], unless they are None."""
    if digests is None or not len(digests):
        return cluster_images(signatures)
    key = hashlib.sha256(b"%d:" % CLUSTERING_VERSION + digests.tobytes()).digest()[: KEY_DTYPE.itemsize]
    directory = get_image_cache_directory() / CLUSTER_STORE
    with open_store(directory, "{}", np.dtype(np.int64).itemsize, np.array([key], KEY_DTYPE)) as store:
        if store.counts[0]:
            return store.map_data()[store.starts[0] :].view(np.int64).ravel().copy()
        clusters = cluster_images(signatures)
        if store.is_writable:
            data = EntryData.from_items(np.array([len(clusters)]), clusters[:, None].view(np.uint8))
            store.add_entries(np.zeros(1, np.int64), data)
        return clusters
