"""Holds the token embeddings of indexed entries, such as images: on the device, or in the cache's memory map."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from muap_fast.cache.store import CacheStore
from muap_fast.runtime.ragged import compute_start_offsets, concat_ranges
from muap_fast.runtime.transfers import synchronize_stream, to_device

TRAINING_BYTES = 14 * 2**30  # of device memory that no store may take
ENTRIES_PER_UPLOAD = 256


def record_stream(tensor: Tensor) -> Tensor:
    """Keeps the allocator from reusing `tensor`, which another stream allocated, while this stream still reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def get_spare_device_bytes(device: torch.device) -> int:
    """Returns the free memory that training does not need. It is 0 on a CPU, which reads the memory map directly."""
    if device.type != "cuda":
        return 0
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes - min(TRAINING_BYTES, total_bytes * 3 // 4)


class EmbeddingStore(Protocol):
    @property
    def token_counts(self) -> np.ndarray:
        """The number of tokens of each entry, as [entries]."""

    def fetch_embeddings(self, entry_indices: np.ndarray, /) -> Tensor:
        """Returns the tokens of those entries on the device, concatenated as [tokens, hidden_size]."""


def _locate_tokens(
    offsets: np.ndarray, token_counts: np.ndarray, entry_indices: np.ndarray, device: torch.device
) -> Tensor:
    """Returns the indices [tokens] of those entries' tokens, on `device`."""
    return to_device(torch.from_numpy(concat_ranges(offsets[entry_indices], token_counts[entry_indices])), device)


class DeviceStore:
    """`embeddings` is [sum(token_counts), hidden_size], in the order of the entries."""

    def __init__(self, embeddings: Tensor, token_counts: np.ndarray) -> None:
        synchronize_stream(embeddings.device)
        self.token_counts = token_counts
        self._embeddings = embeddings
        self._offsets = compute_start_offsets(token_counts)

    def fetch_embeddings(self, entry_indices: np.ndarray) -> Tensor:
        token_indices = _locate_tokens(self._offsets, self.token_counts, entry_indices, self._embeddings.device)
        return record_stream(self._embeddings).index_select(0, token_indices)

    def locate_embeddings(self, entry_indices: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Returns all embeddings, and the offsets [entries] of those entries in them."""
        return record_stream(self._embeddings), self._offsets[entry_indices]


class MappedStore:
    """`prototype` is a matrix with the hidden size, the dtype and the device of the embeddings."""

    def __init__(self, store: CacheStore, prototype: Tensor) -> None:
        self.token_counts = store.counts
        self._bytes = store.map_data()
        self._offsets = store.starts
        self._prototype = prototype

    def fetch_embeddings(self, entry_indices: np.ndarray) -> Tensor:
        prototype = self._prototype
        token_indices = concat_ranges(self._offsets[entry_indices], self.token_counts[entry_indices])
        staged = torch.empty(
            len(token_indices), prototype.shape[1], dtype=prototype.dtype, pin_memory=prototype.is_cuda
        )
        # This one call releases the GIL. Any mode but "raise" writes directly into `out`.
        np.take(self._bytes, token_indices, axis=0, out=staged.view(torch.uint8).numpy(), mode="clip")
        return staged.to(prototype.device, non_blocking=True)


class StoreBuilder:
    """Chooses the location of entries with `token_counts` [entries] tokens each: the device, if they fit there.

    `prototype` is as in `MappedStore`. Entries that are passed to `copy_entries` are not read back from the cache.
    """

    def __init__(self, token_counts: np.ndarray, prototype: Tensor) -> None:
        self._token_counts = token_counts
        self._offsets = compute_start_offsets(token_counts)
        self._prototype = prototype
        self._is_on_device = np.zeros(len(token_counts), bool)
        shape = int(token_counts.sum()), prototype.shape[1]
        has_space = math.prod(shape) * prototype.itemsize <= get_spare_device_bytes(prototype.device)
        self._embeddings = prototype.new_empty(shape) if has_space else None

    def copy_entries(self, entry_indices: np.ndarray, embeddings: Tensor) -> None:
        """`embeddings` has the tokens of those entries, concatenated as [tokens, hidden_size]."""
        if self._embeddings is not None:
            token_indices = _locate_tokens(self._offsets, self._token_counts, entry_indices, embeddings.device)
            self._embeddings.index_copy_(0, token_indices, embeddings)
            self._is_on_device[entry_indices] = True

    def build_store(self, cache_store: CacheStore) -> EmbeddingStore:
        """`cache_store` must have every entry."""
        mapped_store = MappedStore(cache_store, self._prototype)
        if self._embeddings is None:
            return mapped_store
        remaining_indices = np.flatnonzero(~self._is_on_device)
        for start in range(0, len(remaining_indices), ENTRIES_PER_UPLOAD):
            entry_indices = remaining_indices[start : start + ENTRIES_PER_UPLOAD]
            self.copy_entries(entry_indices, mapped_store.fetch_embeddings(entry_indices))
        return DeviceStore(self._embeddings, self._token_counts)
