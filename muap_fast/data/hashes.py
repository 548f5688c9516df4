"""64-bit hashes, which represent ids, texts and images in random draws and in comparisons."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

NULL_HASH = np.uint64(0)  # the hash of a missing text, image or name


def hash_strings(strings: Sequence[str | None]) -> np.ndarray:
    """Returns uint64 [strings], with NULL_HASH for None."""
    digests = (
        b"" if string is None else hashlib.blake2b(string.encode(), digest_size=8).digest() for string in strings
    )
    return np.fromiter(digests, "S8", len(strings)).view("<u8")


def format_short_hash(value: int | np.integer) -> str:
    """Returns the first eight hexadecimal digits of `value`, which suffice to detect that a row has changed."""
    return f"{int(value):016x}"[:8]


def hash_with_salt(hashes: np.ndarray, salt: str) -> np.ndarray:
    """Mixes the uint64 `hashes` with `salt`. It uses SplitMix64's finalizer, so distinct hashes stay distinct."""
    mixed = hashes ^ hash_strings([salt])
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)


def combine_column_hashes(columns: Iterable[np.ndarray], sample_count: int) -> np.ndarray:
    """Returns uint64 [samples] for `columns`, each uint64 [samples]. It is NULL_HASH where every column is."""
    combined = np.full(sample_count, NULL_HASH)
    for index, hashes in enumerate(columns):
        combined ^= np.where(hashes == NULL_HASH, NULL_HASH, hash_with_salt(hashes, f"column {index}"))
    return combined


def get_distinct_hashes(*hash_arrays: np.ndarray) -> np.ndarray:
    """Returns the distinct values of the uint64 `hash_arrays`, sorted and without NULL_HASH."""
    sorted_hashes = np.sort(np.concatenate([[NULL_HASH], *hash_arrays]))
    return sorted_hashes[1:][sorted_hashes[1:] != sorted_hashes[:-1]]


@dataclass(frozen=True, eq=False)
class ContentHashes:
    """Hashes of the samples' content, independent of their ids and file names."""

    images: np.ndarray  # uint64 [samples]
    texts: np.ndarray  # uint64 [samples]

    @property
    def contents(self) -> np.ndarray:
        """The hashes of image and text together. A sample with one modality has that modality's hash."""
        return self.images ^ self.texts

    def take(self, indices: np.ndarray) -> "ContentHashes":
        return ContentHashes(self.images[indices], self.texts[indices])

    def drop_images(self, is_dropped: np.ndarray) -> "ContentHashes":
        return ContentHashes(np.where(is_dropped, NULL_HASH, self.images), self.texts)
