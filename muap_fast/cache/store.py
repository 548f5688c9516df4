"""A key-value store on disk, for embeddings and digests: an append-only data file and an append-only index.

An *entry* is the value of one key. It is a sequence of fixed-size *items*, such as one embedding for each token of an
image. The index has one *record* for each entry, with its position in the data file.

Items are written before the index refers to them, and both are written under a lock. The index is therefore valid
whenever a process dies, and any number of processes can fill one store. No write waits for a local disk: a checksum
detects the items that a power failure has lost, like any later corruption.

A store that cannot be written, because it is read-only or its disk is full, serves its existing entries and keeps new
ones in memory.
"""

import errno
import fcntl
import mmap
import os
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from rich import filesize

from muap_fast.cache.directory import DATA_FILE, INDEX_FILE, SETTINGS_FILE, get_free_bytes
from muap_fast.errors import CacheError
from muap_fast.modalities.image.sources import KEY_BYTES
from muap_fast.runtime.launch import get_launch_environment
from muap_fast.runtime.ragged import compute_start_offsets
from muap_fast.storage.files import write_text
from muap_fast.storage.partials import remove_stale_partials

KEY_DTYPE = np.dtype(f"S{KEY_BYTES}")
RECORD_DTYPE = np.dtype([("key", KEY_DTYPE), ("start", "<i8"), ("count", "<u4"), ("checksum", "<u4")])
CHECKSUM_CHUNK_BYTES = 2**26
MAX_MEMORY_BYTES = 2**29  # for a store that cannot be written
_UNWRITABLE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_HINT = "Point MUAP_CACHE at another directory, free space with `muap cache --clear`, or pass --no-cache"


def _get_file_size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _count_complete_items(file: BinaryIO, item_bytes: int) -> int:
    """Counts the items in `file`. If it is writable, this truncates a partial item that a killed writer has left."""
    item_count, partial_bytes = divmod(_get_file_size(file), item_bytes)
    if partial_bytes and file.writable():
        file.truncate(item_count * item_bytes)
    return item_count


def _append_bytes(file: BinaryIO, content: np.ndarray) -> None:
    """Appends the uint8 `content`. `file` is unbuffered, so no write outlasts the lock."""
    remaining = content.reshape(-1)
    while len(remaining):
        remaining = remaining[file.write(remaining.data) :]
    os.close(os.dup(file.fileno()))  # NFS reports a full disk only when a descriptor is closed.


def _compute_checksums(items: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns uint32 [entries] for the entries at `starts` with `counts` in `items`, uint8 [items, item_bytes]."""
    content = items.reshape(-1).data
    item_bytes = items.shape[1]
    byte_ranges = zip((starts * item_bytes).tolist(), ((starts + counts) * item_bytes).tolist(), strict=True)
    return np.fromiter((zlib.crc32(content[start:end]) for start, end in byte_ranges), np.uint32, len(starts))


class EntryData(NamedTuple):
    """The values of some entries, as `CacheStore.add_entries` takes them."""

    counts: np.ndarray  # [entries]
    items: np.ndarray  # uint8 [sum(counts), item_bytes]
    checksums: np.ndarray  # uint32 [entries]

    @classmethod
    def from_items(cls, counts: np.ndarray, items: np.ndarray) -> "EntryData":
        return cls(counts, items, _compute_checksums(items, compute_start_offsets(counts), counts))

    def select_entries(self, is_selected: np.ndarray) -> "EntryData":
        if is_selected.all():
            return self
        items = self.items[np.repeat(is_selected, self.counts)]
        return EntryData(self.counts[is_selected], items, self.checksums[is_selected])


class CacheStore:
    """The entries of `keys`, which are sorted and distinct. Methods identify an entry by its index in `keys`.

    Entry i is `map_data()[starts[i] : starts[i] + counts[i]]`. Its count is 0 if it is missing or corrupt.
    """

    def __init__(
        self, directory: Path, index_file: BinaryIO, data_file: BinaryIO, item_bytes: int, keys: np.ndarray
    ) -> None:
        self._directory = directory
        self._index_file = index_file
        self._data_file = data_file
        self._item_bytes = item_bytes
        self._keys = keys
        self.is_writable = index_file.writable()
        self.starts = np.zeros(len(keys), np.int64)
        self.counts = np.zeros(len(keys), np.int64)
        self._checksums = np.zeros(len(keys), np.uint32)
        self._loaded_record_count = 0

        self._thread_lock = threading.RLock()  # flock does not exclude threads that share the open file.
        self._lock_depth = 0

        # If the store cannot be written, new items are numbered from the end of the last entry of `keys` in the file.
        self._memory_items = bytearray()
        self._file_item_count = 0

        with self.lock():
            self._load_records(self._repair_files())
        self.corrupt_count = self._discard_corrupt_entries()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Excludes other threads and writing processes. It is reentrant, and holds even if the cache is cleared."""
        with self._thread_lock:
            # A read-only store needs no file lock, because it reads the index only once, and before the data.
            if not self._index_file.writable():
                yield
                return
            fcntl.flock(self._index_file, fcntl.LOCK_EX)
            self._lock_depth += 1
            try:
                yield
            finally:
                self._lock_depth -= 1
                if not self._lock_depth:
                    fcntl.flock(self._index_file, fcntl.LOCK_UN)

    def _read_records(self, start: int) -> np.ndarray:
        """Returns the records of the index file from position `start` to its end."""
        record_bytes = RECORD_DTYPE.itemsize
        record_count = _count_complete_items(self._index_file, record_bytes) - start
        content = os.pread(self._index_file.fileno(), record_count * record_bytes, start * record_bytes)
        return np.frombuffer(content, RECORD_DTYPE)

    def _repair_files(self) -> np.ndarray:
        """Returns the records whose items exist. A writable store deletes the others, and items without a record."""
        records = self._read_records(0)
        item_count = _count_complete_items(self._data_file, self._item_bytes)
        ends = np.maximum.accumulate(records["start"].clip(0, item_count) + records["count"])
        valid_count = int(np.searchsorted(ends, item_count, side="right"))
        if self.is_writable:
            if valid_count < len(records):
                self._index_file.truncate(valid_count * RECORD_DTYPE.itemsize)
            indexed_item_count = int(ends[valid_count - 1]) if valid_count else 0
            if indexed_item_count < item_count:
                self._data_file.truncate(indexed_item_count * self._item_bytes)
        return records[:valid_count]

    def _load_new_records(self) -> None:
        if self.is_writable:
            self._load_records(self._read_records(self._loaded_record_count))

    def _load_records(self, records: np.ndarray) -> None:
        """Updates `starts` and `counts` from `records`. If two records have one key, the later one takes effect."""
        self._loaded_record_count += len(records)
        if not len(self._keys):
            return
        indices = np.searchsorted(self._keys, records["key"]).clip(max=len(self._keys) - 1)
        is_requested = self._keys[indices] == records["key"]
        indices = indices[is_requested]
        records = records[is_requested]
        self.starts[indices] = records["start"].clip(0)
        self.counts[indices] = records["count"]
        self._checksums[indices] = records["checksum"]

    def _select_corrupt(self, indices: np.ndarray) -> np.ndarray:
        starts = self.starts[indices]
        counts = self.counts[indices]
        items = self._map_file(int((starts + counts).max(initial=0)))  # A temporary mapping releases its pages.
        return indices[_compute_checksums(items, starts, counts) != self._checksums[indices]]

    def _discard_corrupt_entries(self) -> int:
        """Verifies the checksum of every entry, marks those that fail as missing, and returns their number."""
        indices = np.flatnonzero(self.counts)
        indices = indices[self.starts[indices].argsort()]
        chunk_indices = self.starts[indices] * self._item_bytes // CHECKSUM_CHUNK_BYTES
        chunks = np.split(indices, np.flatnonzero(np.diff(chunk_indices)) + 1)
        with ThreadPoolExecutor(get_launch_environment().count_rank_cores(), "checksum") as pool:
            corrupt_indices = np.concatenate(list(pool.map(self._select_corrupt, chunks)))
        self.starts[corrupt_indices] = 0
        self.counts[corrupt_indices] = 0
        return len(corrupt_indices)

    def select_missing(self, indices: np.ndarray) -> np.ndarray:
        """Returns those of `indices` that no process has stored. It does not wait for a thread in `add_entries`."""
        has_new_records = _get_file_size(self._index_file) > self._loaded_record_count * RECORD_DTYPE.itemsize
        if has_new_records and self._thread_lock.acquire(blocking=False):
            try:
                with self.lock():
                    self._load_new_records()
            finally:
                self._thread_lock.release()
        return indices[self.counts[indices] == 0]

    def add_entries(self, indices: np.ndarray, data: EntryData) -> None:
        """Stores `data` for the entries at `indices`.

        It skips an entry whose count is 0, or that another process has stored in the meantime.
        """
        with self.lock():
            self._load_new_records()
            is_new = (self.counts[indices] == 0) & (data.counts > 0)
            if not is_new.any():
                return
            data = data.select_entries(is_new)
            if self.is_writable:
                self._add_to_files(indices[is_new], data)
            if not self.is_writable:  # `_add_to_files` clears the flag if the disk is full.
                self._add_to_memory(indices[is_new], data.counts, data.items)

    def _add_to_files(self, indices: np.ndarray, data: EntryData) -> None:
        records = np.zeros(len(indices), RECORD_DTYPE)
        records["key"] = self._keys[indices]
        records["start"] = _count_complete_items(self._data_file, self._item_bytes) + compute_start_offsets(data.counts)
        records["count"] = data.counts
        records["checksum"] = data.checksums
        try:
            _append_bytes(self._data_file, data.items)
            _append_bytes(self._index_file, records.view(np.uint8))
        except OSError as error:
            if error.errno not in _UNWRITABLE_ERRNOS:
                raise
            self._repair_files()
            self.is_writable = False
        self._load_new_records()

    def _add_to_memory(self, indices: np.ndarray, counts: np.ndarray, items: np.ndarray) -> None:
        if not self._memory_items:
            self._file_item_count = self._count_items()
        start = self._file_item_count + len(self._memory_items) // self._item_bytes
        if (start + len(items)) * self._item_bytes > MAX_MEMORY_BYTES:  # `map_data` copies the file's items too.
            raise CacheError(f"the image cache in {self._directory} lacks entries, and is read-only or full. {_HINT}")
        self._memory_items += items.tobytes()
        self.starts[indices] = start + compute_start_offsets(counts)
        self.counts[indices] = counts

    def check_space(self, item_count: int) -> None:
        """Raises CacheError unless `item_count` more items fit. If they fit only in memory, they are kept there."""
        required_bytes = item_count * self._item_bytes
        free_bytes = get_free_bytes(self._directory)
        if self.is_writable and required_bytes <= free_bytes:
            return
        if required_bytes > MAX_MEMORY_BYTES:
            state = f"where {filesize.decimal(free_bytes)} is free" if self.is_writable else "which can't be written"
            raise CacheError(
                f"the image cache needs up to {filesize.decimal(required_bytes)} in {self._directory.parent}, "
                f"{state}. {_HINT}"
            )
        self.is_writable = False

    def _count_items(self) -> int:
        """Returns the end of the last entry of `keys`."""
        return int((self.starts + self.counts).max(initial=0))

    def map_data(self) -> np.ndarray:
        """Returns uint8 [items, item_bytes], which must not be modified. It stays valid after the store is closed."""
        if not self._memory_items:
            return self._map_file(self._count_items())
        memory_items = np.frombuffer(self._memory_items, np.uint8).reshape(-1, self._item_bytes)
        return np.concatenate([self._map_file(self._file_item_count), memory_items])

    def _map_file(self, item_count: int) -> np.ndarray:
        byte_count = item_count * self._item_bytes
        content = mmap.mmap(self._data_file.fileno(), byte_count, access=mmap.ACCESS_READ) if byte_count else b""
        return np.frombuffer(content, np.uint8).reshape(-1, self._item_bytes)


def find_stored_keys(directory: Path, keys: np.ndarray) -> np.ndarray:
    """Returns bool [keys]: whether the index in `directory` has each key. It creates no file and verifies no data."""
    content = b""
    with suppress(OSError):
        content = (directory / INDEX_FILE).read_bytes()
    records = np.frombuffer(content, RECORD_DTYPE, len(content) // RECORD_DTYPE.itemsize)
    return np.isin(keys, records["key"])


def _open_files(directory: Path, settings_json: str, stack: ExitStack) -> list[BinaryIO]:
    """Opens the index and data files for appending, or else for reading. Files that cannot be read appear empty."""
    paths = [directory / INDEX_FILE, directory / DATA_FILE]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_partials(directory)
        files: list[BinaryIO] = [stack.enter_context(path.open("a+b", buffering=0)) for path in paths]
        if not (directory / SETTINGS_FILE).exists():
            write_text(directory / SETTINGS_FILE, settings_json)
        return files
    except OSError as error:
        if error.errno not in _UNWRITABLE_ERRNOS:
            raise
    if not all(os.access(path, os.R_OK) for path in paths):
        paths = [Path(os.devnull)] * len(paths)
    return [stack.enter_context(path.open("rb", buffering=0)) for path in paths]


@contextmanager
def open_store(directory: Path, settings_json: str, item_bytes: int, keys: np.ndarray) -> Iterator[CacheStore]:
    """Opens or creates the store in `directory`. `settings_json` describes a new store for `muap cache`."""
    try:
        with ExitStack() as stack:
            index_file, data_file = _open_files(directory, settings_json, stack)
            yield CacheStore(directory, index_file, data_file, item_bytes, keys)
    except OSError as error:
        raise CacheError(f"can't write the image cache in {directory}: {error.strerror}. {_HINT}") from None
