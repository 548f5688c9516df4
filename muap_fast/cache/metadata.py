"""Caches one small value of a fixed size for each image, such as its digest or its signature."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from muap_fast.cache.directory import get_image_cache_directory
from muap_fast.cache.store import EntryData, open_store
from muap_fast.runtime.console import show_progress
from muap_fast.runtime.launch import get_launch_environment

FILES_PER_BATCH = 4096
MAX_READER_THREADS = 8  # They hide a network's latency, and SHA-256 reads only 1.5 GB/s on one core.


def run_on_reader_threads(read_file: Callable[[int], None], indices: np.ndarray, thread_name: str) -> None:
    """Calls `read_file` with each of `indices`. Each thread takes one contiguous range of them."""

    def read_files(thread_indices: np.ndarray) -> None:
        for index in thread_indices.tolist():
            read_file(index)

    thread_count = min(MAX_READER_THREADS, get_launch_environment().count_rank_cores())
    with ThreadPoolExecutor(thread_count, thread_name) as pool:
        list(pool.map(read_files, np.array_split(indices, thread_count)))


def _iter_batches_with_progress(indices: np.ndarray, title: str) -> Iterator[np.ndarray]:
    if not len(indices):
        return
    with show_progress(title, len(indices)) as progress_bar:
        for start in range(0, len(indices), FILES_PER_BATCH):
            batch = indices[start : start + FILES_PER_BATCH]
            yield batch
            progress_bar.advance(len(batch))


def load_or_compute_entries(
    store_name: str,
    keys: np.ndarray | None,
    read_order: np.ndarray,
    value_bytes: int,
    compute_entries: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    title: str,
) -> np.ndarray:
    """Returns uint8 [entries, value_bytes]: each entry's value from the store `store_name`, or else newly computed.

    `keys` [entries] are sorted and distinct, or None to bypass the cache. `read_order` is a permutation of the entries.
    `compute_entries(indices)` returns the indices for which it succeeded, and their values. The others remain zero.
    """
    values = np.zeros((len(read_order), value_bytes), np.uint8)
    if keys is None:
        for batch in _iter_batches_with_progress(read_order, title):
            computed_indices, computed_values = compute_entries(batch)
            values[computed_indices] = computed_values
        return values

    with open_store(get_image_cache_directory() / store_name, "{}", value_bytes, keys) as store:
        is_computed = np.zeros(len(read_order), bool)
        for batch in _iter_batches_with_progress(store.select_missing(read_order), title):
            with store.lock():  # Only one of the ranks on a machine then reads each file.
                computed_indices, computed_values = compute_entries(store.select_missing(batch))
                values[computed_indices] = computed_values
                is_computed[computed_indices] = True
                if store.is_writable:
                    data = EntryData.from_items(np.ones_like(computed_indices), values[computed_indices])
                    store.add_entries(computed_indices, data)
        stored_indices = np.flatnonzero((store.counts > 0) & ~is_computed)
        stored_values = store.map_data()
        for start in range(0, len(stored_indices), FILES_PER_BATCH):
            batch = stored_indices[start : start + FILES_PER_BATCH]
            values[batch] = stored_values[store.starts[batch]]
    return values
