"""Dynamic batching: one thread runs the model on the samples that arrived while it was busy.

No timer delays a sample, so a single client gets the latency of a direct call.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

type Row = dict[str, Any]
type Inputs = tuple[str | None, bytes | None, Mapping[str, Any]]  # a text, an image file, and cells by column name


class QueueFullError(Exception):
    """The queue has no room for a request's samples."""


class _QueuedSample(NamedTuple):
    inputs: Inputs
    options: Mapping[str, Any]  # Only samples with equal options share a batch.
    future: asyncio.Future[Row | Exception]


class DynamicBatcher:
    """Calls `predict(texts, images, **options)` in `executor`, one call at a time. Use it from one event loop."""

    def __init__(
        self, predict: Callable[..., list[Row]], executor: Executor, max_batch_size: int, max_queue_size: int
    ) -> None:
        self._predict = predict
        self._executor = executor
        self._max_batch_size = max_batch_size
        self._max_queue_size = max_queue_size
        self._queue: list[_QueuedSample] = []
        self._worker: asyncio.Task[None] | None = None

    def count_waiting_samples(self) -> int:
        """Also removes the cancelled samples from the queue."""
        self._queue = [sample for sample in self._queue if not sample.future.cancelled()]
        return len(self._queue)

    def submit_samples(
        self, samples: Sequence[Inputs], options: Mapping[str, Any]
    ) -> asyncio.Future[list[Row | Exception]]:
        """Queues all `samples`, or raises `QueueFullError`. The future has each sample's row or exception.

        Cancelling the future removes the samples that still wait.
        """
        if self.count_waiting_samples() + len(samples) > self._max_queue_size:
            raise QueueFullError
        loop = asyncio.get_running_loop()
        queued_samples = [_QueuedSample(inputs, options, loop.create_future()) for inputs in samples]
        self._queue += queued_samples
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._process_queue())
        return asyncio.gather(*(sample.future for sample in queued_samples))

    def _take_batch(self) -> list[_QueuedSample]:
        """Removes the oldest sample from the queue, with as many others as can join it."""
        batch: list[_QueuedSample] = []
        remaining: list[_QueuedSample] = []
        for sample in self._queue:
            can_join = len(batch) < self._max_batch_size and sample.options == self._queue[0].options
            (batch if can_join else remaining).append(sample)
        self._queue = remaining
        return batch

    def _predict_batch(self, samples: Sequence[Inputs], options: Mapping[str, Any]) -> list[Row | Exception]:
        """Bisects a batch that fails, until each exception belongs to one sample."""
        texts, images, cells = map(list, zip(*samples, strict=True))
        columns = {name: [sample_cells.get(name) for sample_cells in cells] for name in set().union(*cells)}
        try:
            return [*self._predict(texts, images, **options, **({"columns": columns} if columns else {}))]
        except Exception as error:
            if len(samples) == 1:
                return [error]
        middle = len(samples) // 2
        return self._predict_batch(samples[:middle], options) + self._predict_batch(samples[middle:], options)

    async def _process_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while self.count_waiting_samples():
            batch = self._take_batch()
            inputs = [sample.inputs for sample in batch]
            results = await loop.run_in_executor(self._executor, self._predict_batch, inputs, batch[0].options)
            for sample, result in zip(batch, results, strict=True):
                if not sample.future.cancelled():
                    sample.future.set_result(result)
