"""Locks and thread pools that remain usable after a fork, and prefetching. This module does not import torch."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary


class ForkSafeLock:
    """A reentrant lock that is unlocked in a forked child if a thread other than the forking one held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        # Acquiring succeeds if the lock was free or held by the forking thread, which continues in the child.
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception_info: object) -> None:
        self._lock.release()


_pools_by_owner: WeakKeyDictionary[object, ThreadPoolExecutor] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_pools_by_owner.clear)  # A forked child does not inherit the pools' threads.
_POOLS_LOCK = ForkSafeLock()


def has_pool(owner: object) -> bool:
    return owner in _pools_by_owner


def map_in_pool[T](owner: object, thread_count: int, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Maps `function` over `items` in the pool of `owner`, which lasts from its first use until `shut_down_pools`."""
    with _POOLS_LOCK:
        if not has_pool(owner):
            _pools_by_owner[owner] = ThreadPoolExecutor(thread_count, thread_name_prefix=type(owner).__name__)
        return _pools_by_owner[owner].map(function, items)


def shut_down_pools() -> None:
    """Shuts down every pool of `map_in_pool`, and waits for the submitted tasks."""
    with _POOLS_LOCK:
        pools = list(_pools_by_owner.values())
        _pools_by_owner.clear()
    for pool in pools:
        pool.shutdown()


def prefetch_items[T](items: Iterable[T], depth: int, thread_setup: Callable[[], None] | None = None) -> Iterator[T]:
    """Yields `items`, while another thread computes up to `depth` of them in advance.

    That thread first calls `thread_setup`. An exception from `items` is raised in the position of the failed item.
    """
    iterator = iter(items)
    pool = ThreadPoolExecutor(1, thread_name_prefix="loader", initializer=thread_setup)

    def fetch_next() -> list[T]:
        """Returns a list of the next item, which is empty once `items` is exhausted."""
        return list(islice(iterator, 1))

    futures = deque(pool.submit(fetch_next) for _ in range(depth))
    try:
        while fetched_items := futures.popleft().result():
            futures.append(pool.submit(fetch_next))
            yield fetched_items[0]
    finally:
        pool.shutdown(cancel_futures=True)
