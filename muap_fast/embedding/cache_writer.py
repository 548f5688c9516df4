"""Computes the embeddings that a store of the cache lacks, and writes them to it."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muap_fast.cache.directory import get_image_cache_directory
from muap_fast.cache.store import CacheStore, EntryData, open_store
from muap_fast.runtime.console import logger, show_progress
from muap_fast.runtime.distributed import get_distributed_context
from muap_fast.runtime.transfers import HostCopy

ENTRIES_PER_BATCH = 64
MAX_PENDING_BATCHES = 4  # that are computed, and not yet written

# Takes batches of entry indices. Yields each batch with its token counts [entries] and its hidden states
# [sum(token counts), hidden_size].
Producer = Callable[[Iterator[np.ndarray]], Generator[tuple[np.ndarray, np.ndarray, Tensor]]]


def split_into_batches(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + ENTRIES_PER_BATCH] for start in range(0, len(indices), ENTRIES_PER_BATCH)]


def deduplicate_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the sorted distinct non-empty `keys`, the index of each one's first occurrence, and the inverse mapping.

    The inverse is int64 [keys]: an index into the distinct keys, or -1 for an empty key.
    """
    present_indices = np.flatnonzero(keys != b"")
    distinct_keys, first_occurrences, present_inverse = np.unique(
        keys[present_indices], return_index=True, return_inverse=True
    )
    inverse = np.full(len(keys), -1, np.int64)
    inverse[present_indices] = present_inverse
    return distinct_keys, present_indices[first_occurrences], inverse


def locate_store(settings: Mapping[str, object], prototype: Tensor) -> tuple[Path, str]:
    """Returns the directory and the JSON description of the store for `settings`.

    `prototype` [any, hidden_size] has the dtype, device and hidden size of the stored embeddings.
    """
    tensor_settings = {
        "precision": str(prototype.dtype).removeprefix("torch."),
        "device": prototype.device.type,
        "width": prototype.shape[1],
    }
    settings_json = json.dumps({**settings, **tensor_settings}, indent=2)
    return get_image_cache_directory() / hashlib.sha256(settings_json.encode()).hexdigest()[:16], settings_json


@contextmanager
def open_tensor_store(settings: Mapping[str, object], prototype: Tensor, keys: np.ndarray) -> Iterator[CacheStore]:
    """Opens the store of `locate_store`. `settings` must have everything but its key that determines an entry."""
    directory, settings_json = locate_store(settings, prototype)
    with open_store(directory, settings_json, prototype.shape[1] * prototype.itemsize, keys) as store:
        if store.corrupt_count:
            logger.info(f"Corrupt in the cache, and embedded again: {store.corrupt_count:,} entries")
        yield store


def _order_batches_for_rank(batches: list[np.ndarray]) -> list[np.ndarray]:
    """Returns this rank's shard of `batches`, followed by all the others."""
    distributed = get_distributed_context()
    rank, world_size = distributed.rank, distributed.world_size
    # Each rank has another order for the others, so that ranks that share a disk rarely compute the same batch.
    shuffled_indices = np.random.default_rng(rank).permutation(len(batches))
    return batches[rank::world_size] + [batches[index] for index in shuffled_indices if index % world_size != rank]


def _wait_for_entry_data(token_counts: np.ndarray, host_copy: HostCopy) -> EntryData:
    return EntryData.from_items(token_counts, host_copy.wait_for_result().contiguous().view(torch.uint8).numpy())


def fill_store(
    store: CacheStore, order: np.ndarray, produce: Producer, *, max_token_counts: int | np.ndarray, title: str
) -> None:
    """Calls `produce` for those entries of `order` that `store` lacks, and stores the results.

    A rank computes its shard, and then whatever the other ranks have not written to its disk, so none waits for
    another. `max_token_counts`, a scalar or [entries], bounds the size of each entry for the check of free space.
    """
    missing_indices = store.select_missing(order)
    if not len(missing_indices):
        return
    store.check_space(int(np.broadcast_to(max_token_counts, store.counts.shape)[missing_indices].sum()))
    was_missing = store.counts == 0
    batches = _order_batches_for_rank(split_into_batches(order))

    with show_progress(title, len(missing_indices)) as progress_bar:

        def iter_missing_batches() -> Iterator[np.ndarray]:
            for batch in batches:
                missing_batch = store.select_missing(batch)
                progress_bar.advance(int(was_missing[batch].sum()) - len(missing_batch))  # done by other processes
                if len(missing_batch):
                    yield missing_batch

        def write_batch(batch: np.ndarray, data: Future[EntryData]) -> None:
            store.add_entries(batch, data.result())
            progress_bar.advance(len(batch))

        # The producer, the copies to the host with their checksums, and the writes all overlap.
        with (
            ThreadPoolExecutor(MAX_PENDING_BATCHES, "checksum") as checksum_pool,
            ThreadPoolExecutor(1, "store") as writer,
            closing(produce(iter_missing_batches())) as results,
        ):
            pending_writes: deque[Future[None]] = deque()
            for batch, token_counts, hidden_states in results:
                data = checksum_pool.submit(_wait_for_entry_data, token_counts, HostCopy(hidden_states))
                if len(pending_writes) == MAX_PENDING_BATCHES:
                    pending_writes.popleft().result()
                pending_writes.append(writer.submit(write_batch, batch, data))
            for pending_write in pending_writes:
                pending_write.result()
