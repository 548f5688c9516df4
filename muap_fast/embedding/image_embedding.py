"""Turns image sources into the hidden states that the encoder takes: decodes, resizes and embeds them."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.backbones.embedders import PixelEmbedder
from muap_fast.config.images import ImageOptions
from muap_fast.modalities.causes import Cause
from muap_fast.modalities.image.conversion import PER_IMAGE_BITS
from muap_fast.modalities.image.decoding import ImageDecoder, get_decoder
from muap_fast.modalities.image.pillow_pool import IMAGES_PER_BATCH
from muap_fast.modalities.image.resizing import StagedImages
from muap_fast.modalities.image.sizing import DecodeConfig, Size
from muap_fast.modalities.image.sources import BadImageError, ImageSource
from muap_fast.runtime.ragged import compute_start_offsets, concat_ranges
from muap_fast.runtime.threads import prefetch_items
from muap_fast.runtime.transfers import synchronize_stream, to_device

# The number of batches that are decoded ahead. A CPU has none: the embedder uses every core there, and its threads
# would spin while one of them waits for a core.
PREFETCH_DEPTH_BY_DEVICE = {"cuda": 4}
# The pixels, including padding, that are resized and embedded at once. A GPU needs few launches, and a CPU needs a
# working set that fits in its cache.
GPU_GROUP_PIXELS = 2**24
CPU_GROUP_PIXELS = 2**20

# Returns uint8 [images, height, width, 3] on the device, for one group of images.
type _PixelLoader = Callable[[], Tensor]
# Takes uint8 pixels [images, 3, height, width] and those images' indices among the sources. It keeps the shape.
type PixelTransform = Callable[[Tensor, np.ndarray], Tensor]


@dataclass(frozen=True)
class EmbeddedImages:
    hidden_states: Tensor  # [sum(token_counts), hidden_size] on the device, in the order of the images
    token_counts: np.ndarray  # [images], with 0 for a bad image
    errors_by_index: dict[int, Cause]
    thumbnails: dict[int, np.ndarray] = field(default_factory=dict)  # by index, under `DecodeConfig.with_thumbnail`


@dataclass(frozen=True)
class _DecodedBatch:
    """A batch for which only work on the device remains."""

    pixel_loaders: list[_PixelLoader]
    image_order: list[int]  # the indices of the images, in the order in which `pixel_loaders` return them
    token_counts: np.ndarray
    errors_by_index: dict[int, Cause]
    thumbnails: dict[int, np.ndarray]


class _GroupKey(NamedTuple):
    """Images with equal keys can be resized and embedded together."""

    target_size: Size
    is_resized: bool
    is_on_host: bool  # True for Pillow's arrays, and False for DALI's tensors


def _stack_dali_images(images: list[Tensor]) -> Tensor:
    """Stacks `images` and waits. They belong to another thread's stream, which must not reuse them during the copy."""
    stacked = torch.stack(images)
    synchronize_stream(stacked.device)
    return stacked


def _split_jobs[Tag](
    jobs: Iterable[tuple[Tag, Sequence[ImageSource]]],
) -> Iterator[tuple[tuple[Tag, bool], Sequence[ImageSource]]]:
    """Yields at least one batch for each job, labeled with the job's tag and with whether it is the job's last."""
    for tag, sources in jobs:
        for start in range(0, len(sources) or 1, IMAGES_PER_BATCH):
            end = start + IMAGES_PER_BATCH
            yield (tag, end >= len(sources)), sources[start:end]


class ImageEmbedding:
    """An `embedder` with the preprocessing that `options` select. `decoder` is the value of --decoder."""

    def __init__(self, embedder: PixelEmbedder, options: ImageOptions, decoder: str, min_peak_value: int = 0) -> None:
        self.embedder = embedder
        self.options = options
        self.class_token_count = len(embedder.class_embeddings)
        self.decode_config = DecodeConfig(
            image_size=embedder.image_size,
            patch_size=embedder.patch_size,
            mode="crop" if embedder.crop else options.resize,
            on_device=embedder.device.type == "cuda",
            filter=embedder.filter,
            image_bits=PER_IMAGE_BITS if options.image_bits is None else options.image_bits,
            background=options.background,
            min_peak_value=min_peak_value,
            uncropped_side=embedder.uncropped_side,
        )
        self._decoder_choice = decoder

    def replace_decode_config(self, **changes: Any) -> "ImageEmbedding":
        """Returns a copy whose `decode_config` has `changes`."""
        embedding = copy(self)
        embedding.decode_config = replace(self.decode_config, **changes)
        return embedding

    @property
    def decoder(self) -> ImageDecoder:
        return get_decoder(self._decoder_choice, self.embedder.device)

    @property
    def cache_settings(self) -> dict[str, object]:
        """Everything but its bytes that determines an image's embeddings. The keys and their order name the store."""
        config = self.decode_config
        settings: dict[str, object] = {
            "backbone": self.embedder.fingerprint,
            "resize": config.mode,
            "image": config.image_size,
            "patch": config.patch_size,
            "image_bits": config.image_bits,
            "background": config.background,
        }
        if config.min_peak_value:  # Embeddings that were cached without this check must not bypass it.
            settings["min_peak_value"] = config.min_peak_value
        settings["decoder"] = self.decoder.name
        return settings

    @property
    def max_token_count(self) -> int:
        return self.class_token_count + self.decode_config.max_patch_count

    def resolve_sources(self, images: list[ImageSource | None]) -> list[ImageSource | None]:
        """Returns the source to read for each of a table's `images`, which is the image itself."""
        return images

    @cached_property
    def placeholder(self) -> Tensor:
        """The hidden states of a missing image, [tokens, hidden_size]: a white image, or only its class tokens."""
        side = self.embedder.image_size
        white_image = torch.full((1, 3, side, side), 255, dtype=torch.uint8, device=self.embedder.device)
        with torch.no_grad():
            hidden_states = self.embedder(white_image)[0]
        synchronize_stream(self.embedder.device)
        return hidden_states if self.options.placeholder == "white" else hidden_states[: self.class_token_count]

    def _concat_hidden_states(self, tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.empty(0, self.embedder.hidden_size, dtype=self.embedder.dtype, device=self.embedder.device)
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def _stage_images(self, key: _GroupKey, images: list[Any]) -> Iterator[_PixelLoader]:
        """Splits the pixel arrays `images` into groups of a bounded padded size, and yields a loader for each."""
        device = self.embedder.device
        padded_height = max(key.target_size[0], *(image.shape[0] for image in images))
        padded_width = max(key.target_size[1], *(image.shape[1] for image in images))
        max_pixels = GPU_GROUP_PIXELS if device.type == "cuda" else CPU_GROUP_PIXELS
        group_size = max(1, max_pixels // (padded_height * padded_width))
        for start in range(0, len(images), group_size):
            group = images[start : start + group_size]
            if key.is_on_host:
                yield StagedImages(group, key.target_size, self.decode_config, device).resize_on_device
            else:
                yield partial(_stack_dali_images, group)

    def _decode_batch(self, sources: Sequence[ImageSource]) -> _DecodedBatch:
        errors_by_index = {}
        thumbnails = {}
        pixels_by_key: dict[_GroupKey, dict[int, Any]] = defaultdict(dict)
        for index, result in enumerate(self.decoder(sources, self.decode_config)):
            if isinstance(result, BadImageError):
                errors_by_index[index] = result.cause
                continue
            pixels, target_size, thumbnail = result
            if thumbnail is not None:
                thumbnails[index] = thumbnail
            key = _GroupKey(target_size, pixels.shape[:2] == target_size, isinstance(pixels, np.ndarray))
            pixels_by_key[key][index] = pixels

        token_counts = np.zeros(len(sources), np.int64)
        pixel_loaders: list[_PixelLoader] = []
        image_order: list[int] = []
        for key, pixels_by_index in pixels_by_key.items():
            indices = list(pixels_by_index)
            token_counts[indices] = self.class_token_count + self.decode_config.count_patches(*key.target_size)
            pixel_loaders += self._stage_images(key, list(pixels_by_index.values()))
            image_order += indices
        return _DecodedBatch(pixel_loaders, image_order, token_counts, errors_by_index, thumbnails)

    @torch.no_grad()
    def _embed_batch(
        self, batch: _DecodedBatch, transform: PixelTransform | None = None, first_index: int = 0
    ) -> EmbeddedImages:
        group_states = []
        remaining_indices = first_index + np.array(batch.image_order)
        for load_pixels in batch.pixel_loaders:
            pixels = load_pixels().permute(0, 3, 1, 2)
            if transform:
                group_indices, remaining_indices = np.split(remaining_indices, [len(pixels)])
                pixels = transform(pixels, group_indices)
            group_states.append(self.embedder(pixels.contiguous() if pixels.is_cpu else pixels).flatten(0, 1))
        hidden_states = self._concat_hidden_states(group_states)
        if batch.image_order != sorted(batch.image_order):
            starts = np.zeros_like(batch.token_counts)
            starts[batch.image_order] = compute_start_offsets(batch.token_counts[batch.image_order])
            token_indices = torch.from_numpy(concat_ranges(starts, batch.token_counts))
            hidden_states = hidden_states.index_select(0, to_device(token_indices, hidden_states.device))
        return EmbeddedImages(hidden_states, batch.token_counts, batch.errors_by_index, batch.thumbnails)

    def _decode_batches[Tag](
        self, batches: Iterable[tuple[Tag, Sequence[ImageSource]]]
    ) -> Iterator[tuple[Tag, _DecodedBatch]]:
        """Decodes `batches` in order, and ahead of the consumer if the device has a prefetch depth."""
        device = self.embedder.device
        depth = PREFETCH_DEPTH_BY_DEVICE.get(device.type)
        if not depth:
            for tag, sources in batches:
                yield tag, self._decode_batch(sources)
            return
        get_decoder(self._decoder_choice, device)  # This creates it once, before several threads would each create one.

        def decode_on_device(sources: Sequence[ImageSource]) -> _DecodedBatch:
            with torch.accelerator.device_index(device.index):  # A new thread starts on GPU 0.
                return self._decode_batch(sources)

        pool = ThreadPoolExecutor(depth, "stage")
        try:
            futures = ((tag, pool.submit(decode_on_device, sources)) for tag, sources in batches)
            for tag, future in prefetch_items(futures, depth):
                yield tag, future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _merge_batches(self, batches: list[EmbeddedImages]) -> EmbeddedImages:
        """Concatenates `batches`, of which all but the last have IMAGES_PER_BATCH images."""
        errors_by_index = {}
        thumbnails = {}
        for batch_index, batch in enumerate(batches):
            offset = batch_index * IMAGES_PER_BATCH
            errors_by_index.update({offset + index: cause for index, cause in batch.errors_by_index.items()})
            thumbnails.update({offset + index: pixels for index, pixels in batch.thumbnails.items()})
        hidden_states = self._concat_hidden_states([batch.hidden_states for batch in batches])
        token_counts = np.concatenate([batch.token_counts for batch in batches])
        return EmbeddedImages(hidden_states, token_counts, errors_by_index, thumbnails)

    def embed_batches[Tag](
        self, jobs: Iterable[tuple[Tag, Sequence[ImageSource]]]
    ) -> Generator[tuple[Tag, EmbeddedImages]]:
        """Yields the tag of each of `jobs` with the embeddings of its sources.

        On a GPU, other threads consume `jobs` and decode ahead. An exception from either is raised in job order.
        """
        job_batches: list[EmbeddedImages] = []
        for (tag, is_last), decoded_batch in self._decode_batches(_split_jobs(jobs)):
            job_batches.append(self._embed_batch(decoded_batch))
            if is_last:
                embedded = self._merge_batches(job_batches)
                job_batches = []
                yield tag, embedded

    def embed_transformed_images(self, sources: Sequence[ImageSource], transform: PixelTransform) -> EmbeddedImages:
        """Like `embed_images`, with `transform` applied to the resized pixels."""
        batches = []
        for start in range(0, len(sources) or 1, IMAGES_PER_BATCH):
            decoded_batch = self._decode_batch(sources[start : start + IMAGES_PER_BATCH])
            batches.append(self._embed_batch(decoded_batch, transform, first_index=start))
        return self._merge_batches(batches)

    def embed_images(self, sources: Sequence[ImageSource]) -> EmbeddedImages:
        if len(sources) <= IMAGES_PER_BATCH:
            return self._embed_batch(self._decode_batch(sources))
        ((_, embedded),) = self.embed_batches([(None, sources)])
        return embedded
