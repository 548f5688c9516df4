"""Digests of the images' bytes, by which the cache, the groups and the fingerprints identify an image."""

import hashlib
from collections.abc import Sequence

import numpy as np

from muap_fast.cache.directory import DIGEST_STORE
from muap_fast.cache.metadata import load_or_compute_entries, run_on_reader_threads
from muap_fast.cache.store import KEY_DTYPE
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.preprocessing import check_header
from muap_fast.modalities.image.sources import KEY_BYTES, BadImageError, EncodedImage, make_bad_image_error, open_source

READ_BYTES = 2**20
HEADER_CHECK_BYTES = 2**26  # After this many bytes the header is checked, so that a video is not read to its end.


def compute_digest(source: EncodedImage) -> bytes:
    """Returns the first KEY_BYTES bytes of the SHA-256 of `source`, or raises BadImageError."""
    digest = hashlib.sha256()
    byte_count = 0
    try:
        with open_source(source) as file:
            while block := file.read(READ_BYTES):
                digest.update(block)
                byte_count += len(block)
                if byte_count == HEADER_CHECK_BYTES:
                    check_header(source)
    except OSError as error:
        raise make_bad_image_error(source, CauseKind.UNREADABLE_IMAGE, error.strerror) from None
    return digest.digest()[:KEY_BYTES]


def load_image_digests(
    sources: Sequence[EncodedImage], file_keys: np.ndarray, read_order: np.ndarray, *, cache: bool
) -> tuple[np.ndarray, dict[int, Cause]]:
    """Returns the digests of `sources`, KEY_DTYPE [sources], and the errors of the unreadable ones by index.

    `file_keys` [sources] are sorted and distinct. With `cache`, each digest is stored under its file key, so a file is
    read only if that key has changed.
    """
    digests = np.zeros(len(sources), KEY_DTYPE)
    errors_by_index: dict[int, Cause] = {}

    def read_digest(index: int) -> None:
        try:
            digests[index] = compute_digest(sources[index])
        except BadImageError as error:
            errors_by_index[index] = error.cause

    def compute_entries(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        run_on_reader_threads(read_digest, indices, "digest")
        readable_indices = indices[digests[indices] != b""]
        return readable_indices, digests[readable_indices].view(np.uint8).reshape(-1, KEY_BYTES)

    keys = file_keys if cache else None
    values = load_or_compute_entries(DIGEST_STORE, keys, read_order, KEY_BYTES, compute_entries, "Reading images")
    return values.view(KEY_DTYPE).ravel(), errors_by_index
