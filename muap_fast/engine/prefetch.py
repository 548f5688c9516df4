"""Prepares batches ahead of the step, on another thread and another CUDA stream."""

from collections.abc import Generator, Iterable
from functools import cache

import torch

from muap_fast.batching.batch import Batch
from muap_fast.runtime.threads import prefetch_items

PREFETCH_DEPTH = 4


@cache
def _get_loader_stream(device: torch.device) -> torch.cuda.Stream:
    """torch reuses 32 streams in turn. High-priority streams have a separate pool, so this one is never capturing."""
    return torch.cuda.Stream(device, priority=-1)


def prefetch_batches[T](items: Iterable[T], device: torch.device) -> Generator[T]:
    """Yields `items`, of which those that are a `Batch` are then safe to use on the current stream.

    On a CPU the step uses every core, so nothing is prefetched.
    """
    if device.type != "cuda":
        yield from items
        return
    main_stream = torch.cuda.current_stream(device)
    loader_stream = _get_loader_stream(device)
    loader_stream.wait_stream(main_stream)

    def enter_loader_stream() -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(loader_stream)

    items_with_events = ((item, loader_stream.record_event()) for item in items)
    for item, ready_event in prefetch_items(items_with_events, PREFETCH_DEPTH, enter_loader_stream):
        if isinstance(item, Batch):
            main_stream.wait_event(ready_event)
            for tensor in item.list_tensors():
                tensor.record_stream(main_stream)
        yield item
