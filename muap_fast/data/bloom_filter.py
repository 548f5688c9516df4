"""A Bloom filter of 64-bit keys that is stored as JSON. Adapters contain it, so its hash functions must not change."""

import math
from base64 import b64decode, b64encode

import numpy as np
from pydantic import Field

from muap_fast.config.base import StoredModel
from muap_fast.data.hashes import get_distinct_hashes, hash_with_salt

MAX_FILTER_BYTES = 2**20
MAX_PROBES = 16
SIGNIFICANCE_LEVEL = 1e-3
BASE64_PATTERN = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def _compute_bit_indices(keys: np.ndarray, probe_index: int, bit_count: int) -> np.ndarray:
    return hash_with_salt(keys, f"probe {probe_index}") % np.uint64(bit_count)


def _is_significant(match_count: int, query_count: int, false_positive_rate: float) -> bool:
    """Whether false positives are unlikely to explain `match_count`, by Chernoff's bound on the binomial tail."""
    if not match_count or match_count <= false_positive_rate * query_count:
        return False
    divergence = match_count * math.log(match_count / query_count / false_positive_rate)
    if miss_count := query_count - match_count:
        divergence += miss_count * math.log(miss_count / query_count / (1 - false_positive_rate))
    return math.exp(-divergence) < SIGNIFICANCE_LEVEL


class BloomFilter(StoredModel):
    bits: str = Field(min_length=4, max_length=2 * MAX_FILTER_BYTES, pattern=BASE64_PATTERN)  # most significant first
    probes: int = Field(ge=1, le=MAX_PROBES)  # the number of hash functions

    @classmethod
    def from_keys(cls, keys: np.ndarray, bits_per_key: int, max_probes: int = MAX_PROBES) -> "BloomFilter":
        """Builds a filter of the uint64 `keys`, with the probe count that minimizes false positives."""
        key_count = max(1, len(keys))
        bits = np.zeros(min(bits_per_key * key_count, 8 * MAX_FILTER_BYTES), bool)
        probe_count = min(max_probes, max(1, round(len(bits) / key_count * math.log(2))))
        for probe_index in range(probe_count):
            bits[_compute_bit_indices(keys, probe_index, len(bits))] = True
        return cls(bits=b64encode(np.packbits(bits).data).decode(), probes=probe_count)

    def _unpack_bits(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(b64decode(self.bits), np.uint8)).view(bool)

    def select_matches(self, keys: np.ndarray) -> np.ndarray:
        """Returns those of `keys` whose bits are all set, including false positives."""
        bits = self._unpack_bits()
        for probe_index in range(self.probes):
            keys = keys[bits[_compute_bit_indices(keys, probe_index, len(bits))]]
        return keys

    def contains_keys(self, keys: np.ndarray) -> np.ndarray:
        """Returns bool [keys], which is all False unless more `keys` match than false positives can explain."""
        distinct_keys = get_distinct_hashes(keys)
        matches = self.select_matches(distinct_keys)
        false_positive_rate = float(self._unpack_bits().mean()) ** self.probes
        if not _is_significant(len(matches), len(distinct_keys), false_positive_rate):
            return np.zeros(len(keys), bool)
        return np.isin(keys, matches)
