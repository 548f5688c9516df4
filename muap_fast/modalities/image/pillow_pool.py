"""Decodes with Pillow on all cores: in threads at first, and after enough images in one process for each thread."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain

from PIL import Image

from muap_fast.modalities.image import preprocessing
from muap_fast.modalities.image.preprocessing import DecodedImage
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.modalities.image.sources import BadImageError, ImageSource, read_source
from muap_fast.modalities.image.workers import Worker
from muap_fast.runtime.console import logger
from muap_fast.runtime.threads import has_pool, map_in_pool

IMAGES_PER_BATCH = 64
# A worker takes about 0.2 s to start, which only a long sequence of images amortizes.
IMAGES_BEFORE_WORKERS = 256
# A task's overhead equals the decoding time of a small image, so a full batch is split into tasks of this duration.
TASK_SECONDS = 0.01


class PixelBudget:
    """Limits the total number of pixels that all threads hold to that of the largest permitted image."""

    def __init__(self) -> None:
        self._free_pixel_count = preprocessing.MAX_PIXELS
        self._condition = threading.Condition()

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        """Blocks until `pixel_count` pixels are free, and holds them for the duration of the block."""
        with self._condition:
            self._condition.wait_for(lambda: pixel_count <= self._free_pixel_count)
            self._free_pixel_count -= pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._free_pixel_count += pixel_count
                self._condition.notify_all()


class _ThreadState(threading.local):
    worker: Worker | None = None  # It is terminated when its thread exits.


class PillowPool:
    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._pixel_budget = PixelBudget()
        self._thread_state = _ThreadState()
        self._image_count = 0  # decoded since the workers last exited
        self._seconds_per_image = TASK_SECONDS
        self._has_worker_failed = False

    def _decode_in_thread(self, source: ImageSource, config: DecodeConfig) -> DecodedImage | BadImageError:
        try:
            return preprocessing.decode_image(source, config, self._pixel_budget.reserve_pixels)
        except BadImageError as error:
            return BadImageError(error.cause)  # The copy has no traceback, which would keep the pixels alive.

    def _discard_worker(self, error: OSError) -> None:
        """Handles `error` from this thread's worker, which has either reached its idle timeout or failed."""
        worker = self._thread_state.worker
        self._thread_state.worker = None
        if worker is not None and worker.terminate() == 0:
            self._image_count = 0  # A few more images do not justify starting another worker.
        elif not self._has_worker_failed:
            self._has_worker_failed = True
            logger.info(f"A decoding process failed ({error!r}); images are decoded in threads from here on")

    def _decode_in_worker(self, sources: Sequence[ImageSource], config: DecodeConfig) -> dict[int, DecodedImage]:
        """Returns the images that this thread's worker decodes, by index. It is empty if the worker is not running."""
        if self._image_count < IMAGES_BEFORE_WORKERS or self._has_worker_failed:
            return {}
        try:
            files_by_index = {
                index: source if isinstance(source, str | bytes) else read_source(source)
                for index, source in enumerate(sources)
                if not isinstance(source, Image.Image)
            }
        except BadImageError:  # The thread then identifies the bad image.
            return {}
        if not files_by_index:
            return {}
        try:
            if self._thread_state.worker is None:
                self._thread_state.worker = Worker()
            if not self._thread_state.worker.has_started():
                return {}
            images = self._thread_state.worker.decode_images(list(files_by_index.values()), config)
        except OSError as error:
            self._discard_worker(error)
            return {}
        return {index: image for index, image in zip(files_by_index, images, strict=True) if image}

    def _run_task(self, config: DecodeConfig, sources: Sequence[ImageSource]) -> list[DecodedImage | BadImageError]:
        start_time = time.perf_counter()
        images_by_index = self._decode_in_worker(sources, config)
        results = [
            images_by_index.get(index) or self._decode_in_thread(source, config) for index, source in enumerate(sources)
        ]
        self._seconds_per_image = (time.perf_counter() - start_time) / len(sources)
        self._image_count += len(sources)
        return results

    def _choose_task_size(self, image_count: int) -> int:
        if image_count >= IMAGES_PER_BATCH and self._image_count >= IMAGES_BEFORE_WORKERS:
            return min(1 + int(TASK_SECONDS / self._seconds_per_image), IMAGES_PER_BATCH // 2)
        return math.ceil(image_count / self._thread_count)  # Using every thread minimizes a small batch's latency.

    def __call__(self, sources: Sequence[ImageSource], config: DecodeConfig) -> list[DecodedImage | BadImageError]:
        """Returns the image or the error for each of `sources`. The pixels are the same in any thread or process."""
        if len(sources) <= 1:
            return [self._decode_in_thread(source, config) for source in sources]
        if not has_pool(self):  # The worker processes have exited with their threads.
            self._image_count = 0
        tasks = list(batched(sources, self._choose_task_size(len(sources))))
        results = map_in_pool(self, self._thread_count, partial(self._run_task, config), tasks)
        return list(chain.from_iterable(results))
