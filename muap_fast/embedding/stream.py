"""Streams samples to predict. They have no labels and bypass the cache, and only a few chunks are in memory at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from muap_fast.cache.digests import compute_digest
from muap_fast.cache.store import KEY_DTYPE
from muap_fast.config.data import TableOptions
from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy, format_bad_rows
from muap_fast.data.extra_schema import NO_EXTRAS, ExtraSchema, apply_extra_schema
from muap_fast.data.placeholder_images import PlaceholderImage
from muap_fast.data.readers.columns import PreferredColumns
from muap_fast.data.readers.image_directory import diagnose_missing_images, resolve_image_root
from muap_fast.data.readers.layouts.discovery import read_rows_to_predict
from muap_fast.data.readers.reading import build_unlabeled_split, make_bad_row
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.tables import TableReader
from muap_fast.data.readers.values import format_bad_value, read_rows_from_values
from muap_fast.data.split import NO_IMAGE, Split
from muap_fast.data.untrained_modalities import UNUSABLE_ROW_CAUSES
from muap_fast.embedding.attach import remove_bad_images
from muap_fast.embedding.image_embedding import EmbeddedImages
from muap_fast.embedding.images import PreparedImages
from muap_fast.embedding.placeholders import mask_placeholder_images
from muap_fast.embedding.region_embedding import Embedding
from muap_fast.embedding.stores import DeviceStore
from muap_fast.modalities.causes import Cause
from muap_fast.modalities.image.preprocessing import encode_pil_image
from muap_fast.modalities.image.sources import BadImageError, ImageSource
from muap_fast.modalities.modality import ModalityName
from muap_fast.runtime.console import logger

MAX_LOGGED_BAD_ROWS = 20

Chunks = Iterator[tuple[Split, PreparedImages]]
RowFormatter = Callable[[BadRow], str]


class InputFilter(NamedTuple):
    """The inputs that an adapter treats as missing, and the extra columns that it reads."""

    untrained: ModalityName | None = None
    placeholder_images: Sequence[PlaceholderImage] = ()
    extra_schema: ExtraSchema = NO_EXTRAS


NO_FILTER = InputFilter()


class _ParsedChunk(NamedTuple):
    """Consecutive rows whose images are not decoded yet."""

    split: Split
    bad_rows: list[BadRow]  # of the table, and not of its images
    row_count: int  # including the bad rows that are not in `split`


@dataclass
class _BadRowSummary:
    """Counts the bad rows of a stream, and keeps the first few as examples."""

    examples: list[BadRow] = field(default_factory=list)
    total_count: int = 0
    skipped_count: int = 0  # The other bad rows are predicted without their unusable input.

    def add_rows(self, bad_rows: list[BadRow], skipped_count: int) -> None:
        self.examples = (self.examples + bad_rows)[:MAX_LOGGED_BAD_ROWS]
        self.total_count += len(bad_rows)
        self.skipped_count += skipped_count

    def log_summary(self, format_row: RowFormatter) -> None:
        if not self.total_count:
            return
        predicted_count = self.total_count - self.skipped_count
        logger.info(
            f"Bad rows: {self.skipped_count:,} left out, {predicted_count:,} predicted without the invalid input"
        )
        lines = [f"  {format_row(row)}" for row in self.examples]
        if self.total_count > len(self.examples):
            lines.append("  ...")
        logger.info("\n".join(lines))


def _remove_modality(rows: Iterator[Row], untrained: ModalityName) -> Iterator[Row]:
    """Yields `rows` without the `untrained` modality. A row that has no other modality becomes a bad row."""
    for row in rows:
        setattr(row, untrained, None)
        if row.is_empty and not row.read_error:
            row.read_error = UNUSABLE_ROW_CAUSES[untrained]
        yield row


def _parse_chunks(
    rows: Iterator[Row], embedding: Embedding, chunk_size: int, input_filter: InputFilter, on_bad_rows: str
) -> Iterator[tuple[_ParsedChunk, list[ImageSource]]]:
    """Yields each `chunk_size` of `rows`, with the images that must be embedded for them."""
    if input_filter.untrained:
        rows = _remove_modality(rows, input_filter.untrained)
    for chunk_rows in batched(rows, chunk_size):
        split = build_unlabeled_split([row for row in chunk_rows if not row.error])
        split, bad_rows = apply_extra_schema(split, input_filter.extra_schema, on_bad_rows)
        split = split.with_images(embedding.resolve_sources(split.all_images))
        split = mask_placeholder_images(split, input_filter.placeholder_images)
        bad_rows += [make_bad_row(row, row.error) for row in chunk_rows if row.error]
        yield _ParsedChunk(split, bad_rows, len(chunk_rows)), [image for image in split.all_images if image is not None]


def _attach_image_indices(split: Split, embedded: EmbeddedImages) -> tuple[Split, dict[int, Cause]]:
    """Returns `split` with `image_indices` into `embedded`, and the errors of unusable images by their index."""
    all_images = split.all_images
    sample_indices = [index for index, image in enumerate(all_images) if image is not None]
    image_indices = np.full(len(all_images), NO_IMAGE, np.int64)
    image_indices[sample_indices] = np.where(embedded.token_counts > 0, np.arange(len(sample_indices)), NO_IMAGE)
    # Several chunks may be queued for the encoder, and they no longer need the bytes of their image files.
    images = [b"" if isinstance(image, bytes) else image for image in all_images]
    errors_by_index = {sample_indices[index]: cause for index, cause in embedded.errors_by_index.items()}
    return split.with_images(images, image_indices), errors_by_index


def _compute_digests(images: Sequence[ImageSource | None]) -> np.ndarray:
    """Returns KEY_DTYPE [images that are not None]. The digest of an unreadable image is empty."""
    present_images = [image for image in images if image is not None]
    digests = np.zeros(len(present_images), KEY_DTYPE)
    for index, image in enumerate(present_images):
        with suppress(BadImageError):
            digests[index] = compute_digest(encode_pil_image(image) if isinstance(image, Image.Image) else image)
    return digests


def _format_error(diagnosis: str | None, format_value: RowFormatter | None, bad_rows: Sequence[BadRow]) -> str:
    if format_value:
        return format_value(bad_rows[0])
    return diagnosis or format_bad_rows(bad_rows)


def _stream_rows(
    rows: Iterator[Row],
    options: TableOptions,
    embedding: Embedding,
    chunk_size: int,
    input_filter: InputFilter,
    *,
    prefetch: bool = True,
    format_value: RowFormatter | None = None,
    with_digests: bool = False,
) -> Chunks:
    """Embeds `rows` in chunks, and applies --on-bad-rows. `format_value` describes a bad row that is in no table.

    `with_digests` also computes the images' digests, by which their features are found in the cache.
    """
    jobs = _parse_chunks(rows, embedding, chunk_size, input_filter, options.on_bad_rows)
    if prefetch:
        embedded_chunks = embedding.embed_batches(jobs)
    else:
        embedded_chunks = ((chunk, embedding.embed_images(images)) for chunk, images in jobs)

    summary = _BadRowSummary()
    image_count = 0
    for chunk, embedded in embedded_chunks:
        split, errors_by_index = _attach_image_indices(chunk.split, embedded)
        split, bad_images = remove_bad_images(split, errors_by_index, options.on_bad_rows)
        diagnosis = None
        if not image_count and not format_value:  # The first images of a table reveal a wrong image directory.
            diagnosis = diagnose_missing_images(chunk.split.all_images, bad_images, options)
        image_count += len(embedded.token_counts)

        bad_rows = sorted({(row.file, row.line): row for row in bad_images + chunk.bad_rows}.values())
        enforce_bad_row_policy(
            bad_rows, options.on_bad_rows, format_message=partial(_format_error, diagnosis, format_value)
        )
        if diagnosis:
            logger.info(diagnosis)
        summary.add_rows(bad_rows, skipped_count=chunk.row_count - len(split))
        if len(split):
            digests = _compute_digests(chunk.split.all_images) if with_digests else None
            yield split, PreparedImages(embedding, DeviceStore(embedded.hidden_states, embedded.token_counts), digests)
    summary.log_summary(format_value or str)


def stream_table(
    data: Any,
    options: TableOptions,
    embedding: Embedding,
    chunk_size: int,
    preferred: PreferredColumns | None = None,
    input_filter: InputFilter = NO_FILTER,
    with_digests: bool = False,
) -> Chunks:
    """Yields up to `chunk_size` samples at a time from `data`, a path or an in-memory table. Ids may repeat."""
    reader = TableReader(options, inline_images=True, preferred_columns=preferred or {})
    return _stream_rows(
        read_rows_to_predict(data, reader), options, embedding, chunk_size, input_filter, with_digests=with_digests
    )


def stream_values(
    texts: Sequence[Any] | None,
    images: Sequence[Any] | None,
    options: TableOptions,
    embedding: Embedding,
    chunk_size: int,
    input_filter: InputFilter = NO_FILTER,
    columns: Any = None,
    with_digests: bool = False,
) -> Chunks:
    """Yields up to `chunk_size` samples at a time from `texts`, `images` and the extra `columns`."""
    image_root = resolve_image_root("", options) if options.image_dir else ""
    rows = read_rows_from_values(texts, images, image_root, options, columns, input_filter.extra_schema)
    prefetch = images is not None and len(images) > chunk_size  # A single chunk does not amortize the threads.
    return _stream_rows(
        rows,
        options,
        embedding,
        chunk_size,
        input_filter,
        prefetch=prefetch,
        format_value=format_bad_value,
        with_digests=with_digests,
    )
