"""Decodes batches of images, with DALI for the files that it supports and with Pillow for the others."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor

from muap_fast.errors import DeviceError
from muap_fast.modalities.image import preprocessing
from muap_fast.modalities.image.dali import (
    MAX_BATCH_SIZE,
    DaliPipeline,
    get_dali_version,
    is_dali_compatible_with_driver,
)
from muap_fast.modalities.image.pillow_pool import PillowPool
from muap_fast.modalities.image.preprocessing import DecodedImage, ImageHeader
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.modalities.image.sources import BadImageError, ImageSource, read_source
from muap_fast.runtime.console import ONCE_PER_PROCESS, logger
from muap_fast.runtime.launch import get_launch_environment

MAX_THREADS = 32
# DALI's first images are also decoded with Pillow, and must have at most this mean difference, in 8-bit levels.
CROSS_CHECKED_IMAGES = 8
MAX_MEAN_DIFFERENCE = 1.0
MIN_DALI_SIDE = 16  # DALI filters the borders differently, and in a smaller image they exceed that difference.


def _split_into_dali_batches(headers_by_index: dict[int, ImageHeader]) -> Iterator[list[int]]:
    """Yields batches of indices. A batch has no more pixels than the largest permitted image."""
    batch: list[int] = []
    batch_pixel_count = 0
    for index, header in headers_by_index.items():
        height, width = header.size
        if batch_pixel_count + height * width > preprocessing.MAX_PIXELS or len(batch) == MAX_BATCH_SIZE:
            yield batch
            batch = []
            batch_pixel_count = 0
        batch.append(index)
        batch_pixel_count += height * width
    if batch:
        yield batch


def _require_match_with_pillow(source: ImageSource, dali_pixels: Tensor, config: DecodeConfig) -> None:
    actual = dali_pixels.cpu().numpy().astype(int)
    expected = preprocessing.decode_image(source, replace(config, on_device=False)).pixels
    difference = np.abs(actual - expected).mean() if actual.shape == expected.shape else 255.0
    if difference > MAX_MEAN_DIFFERENCE:
        name = source if isinstance(source, str) else "an image"
        raise DeviceError(f"DALI and Pillow differ by {difference:.1f} of 255 on {name}: use --decoder pillow")


class ImageDecoder:
    def __init__(self, use_dali: bool, device: torch.device) -> None:
        self.name = f"Pillow {PIL.__version__}"  # This is part of the cache key.
        if use_dali:
            self.name = f"DALI {get_dali_version()} on {device.type}, {self.name}"
        self.thread_count = min(MAX_THREADS, get_launch_environment().count_rank_cores())
        self._dali = DaliPipeline(device, self.thread_count) if use_dali else None
        self._pillow = PillowPool(self.thread_count)
        self._remaining_cross_checks = CROSS_CHECKED_IMAGES

    def _decode_with_dali(
        self, sources: list[ImageSource], headers: list[ImageHeader], config: DecodeConfig
    ) -> list[DecodedImage]:
        """Returns an empty list if any of `sources` cannot be read, or DALI rejects it."""
        assert self._dali is not None
        try:
            contents = [read_source(source) for source in sources if not isinstance(source, Image.Image)]
            target_sizes = [config.get_target_size(*header.size) for header in headers]
            images = self._dali.decode_batch(contents, headers, target_sizes, config) or []
            for source, pixels in zip(sources[: max(0, self._remaining_cross_checks)], images, strict=False):
                _require_match_with_pillow(source, pixels, config)
                self._remaining_cross_checks -= 1
        except (BadImageError, OSError):
            return []
        return list(map(DecodedImage, images, target_sizes))

    def __call__(self, sources: Sequence[ImageSource], config: DecodeConfig) -> list[DecodedImage | BadImageError]:
        """Returns the image or the error for each of `sources`."""
        if self._dali is None:
            return self._pillow(sources, config)
        headers_by_index = {}
        for index, source in enumerate(sources):
            header = preprocessing.read_header_for_dali(source)
            if header and min(header.size) >= MIN_DALI_SIDE and not config.is_thin_crop(*header.size):
                headers_by_index[index] = header

        results: dict[int, DecodedImage | BadImageError] = {}
        rejected_batches = []
        for batch in _split_into_dali_batches(headers_by_index):
            batch_sources = [sources[index] for index in batch]
            batch_headers = [headers_by_index[index] for index in batch]
            if images := self._decode_with_dali(batch_sources, batch_headers, config):
                results.update(zip(batch, images, strict=True))
            else:
                rejected_batches.append(batch)

        # Pillow also decodes the batches that DALI rejected, and so identifies the bad files in them.
        remaining_indices = [index for index in range(len(sources)) if index not in results]
        pillow_results = self._pillow([sources[index] for index in remaining_indices], config)
        results.update(zip(remaining_indices, pillow_results, strict=True))
        for batch in rejected_batches:
            if all(isinstance(results[index], DecodedImage) for index in batch):
                logger.warning(
                    "DALI refused some images that Pillow reads; Pillow decodes their batches", extra=ONCE_PER_PROCESS
                )
        return [results[index] for index in range(len(sources))]


@cache
def _get_shared_decoder(use_dali: bool, device: torch.device, process_id: int) -> ImageDecoder:
    """`process_id` is part of the key because a forked child needs its own threads.

    The parent's decoder stays cached in the child, because its destructor would wait for threads that do not exist.
    """
    return ImageDecoder(use_dali, device)


def get_decoder(choice: str, device: torch.device) -> ImageDecoder:
    """Returns the decoder for `--decoder choice`. It is shared, so that threads and pipelines are created only once."""
    if choice == "dali" and get_dali_version() is None:
        raise DeviceError("--decoder dali needs NVIDIA DALI: pip install 'muap-fast[dali]', or use --decoder pillow")
    use_dali = choice == "dali"
    if choice == "auto" and device.type == "cuda" and get_dali_version() is not None:
        use_dali = is_dali_compatible_with_driver()
        if not use_dali:
            logger.warning(
                f"DALI is built for a later CUDA than torch's {torch.version.cuda}; Pillow decodes the images",
                extra=ONCE_PER_PROCESS,
            )
    if use_dali:
        device = torch.empty(0, device=device).device  # This adds the index: decoding threads have no current device.
    return _get_shared_decoder(use_dali, device, os.getpid())
