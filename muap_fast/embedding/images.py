"""Decodes every distinct image once before training, either into the cache or only to validate it."""

import hashlib
import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from muap_fast.cache.digests import load_image_digests
from muap_fast.cache.signatures import DecodedSignatures
from muap_fast.cache.store import KEY_DTYPE
from muap_fast.data.split import NO_IMAGE
from muap_fast.embedding.bit_depth import choose_image_bits, load_peak_values
from muap_fast.embedding.cache_writer import deduplicate_keys, fill_store, open_tensor_store, split_into_batches
from muap_fast.embedding.image_embedding import EmbeddedImages, ImageEmbedding
from muap_fast.embedding.region_embedding import Embedding
from muap_fast.embedding.retention import RetainedEmbeddings, get_retention_budget
from muap_fast.embedding.stores import EmbeddingStore, StoreBuilder
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.serialization import migrate_memory_images
from muap_fast.modalities.image.sources import (
    BadImageError,
    EncodedImage,
    ImageSource,
    compute_file_key,
    make_bad_image_error,
)
from muap_fast.runtime.console import show_progress
from muap_fast.runtime.distributed import get_distributed_context

CACHE_FORMAT = 2  # Increase it when the layout of a store changes, or the pixels that a file decodes to.


def _get_store_settings(embedding: Embedding) -> dict[str, object]:
    return embedding.cache_settings | {"format": CACHE_FORMAT}


@dataclass(frozen=True, eq=False)
class PreparedImages:
    """The distinct images of a data set, or of a chunk to predict. `Split.image_indices` refers to them."""

    embedding: Embedding
    store: EmbeddingStore
    digests: np.ndarray | None = None  # KEY_DTYPE [images]; None if the cache is not used
    peak_values: np.ndarray | None = None  # [images], 0 for an 8-bit image; None unless `image_bits` was fitted
    decoded_signatures: DecodedSignatures = field(default_factory=DecodedSignatures)  # `attach_images` consumes these.
    files: "ImageFiles | None" = None  # to decode the images again; None for a chunk to predict

    def release_retained_embeddings(self) -> None:
        """Call this once the towers have encoded every image that the run uses."""
        if isinstance(self.store, DecodingStore):
            self.store.retained.clear()

    def get_cache_keys(self) -> list[bytes]:
        """Returns each image's digest, prefixed with everything else that determines its embeddings."""
        assert self.digests is not None
        settings_json = json.dumps(_get_store_settings(self.embedding)).encode()
        return [settings_json + digest for digest in self.digests.tolist()]


@dataclass(frozen=True)
class ImageFiles:
    """Distinct images, with the keys that their files had when their digests were computed."""

    sources: list[EncodedImage]
    file_keys: np.ndarray  # KEY_DTYPE [images]

    def _is_unchanged(self, index: int) -> bool:
        try:
            file_key = compute_file_key(self.sources[index], refresh=True)
        except BadImageError:
            return False
        return np.array(file_key, KEY_DTYPE) == self.file_keys[index]

    def require_unchanged(self, indices: np.ndarray) -> None:
        """Call this after decoding `indices`. A changed file's embeddings would be cached under the old digest."""
        for index in indices.tolist():
            if not self._is_unchanged(index):
                raise DataError(f"{make_bad_image_error(self.sources[index], CauseKind.IMAGE_CHANGED)}. Start again")


def require_same_token_counts(embedded: EmbeddedImages, expected_counts: np.ndarray) -> None:
    """`expected_counts` [images] are from the first time that the images were decoded."""
    if not np.array_equal(embedded.token_counts, expected_counts):
        cause = next(iter(embedded.errors_by_index.values()), "it has another size")
        raise DataError(f"an image changed while the run was going: {cause}")


@dataclass
class DecodingStore:
    """An `EmbeddingStore` that decodes the images at every fetch, unless `retained` still has their embeddings."""

    files: ImageFiles
    token_counts: np.ndarray
    embedding: Embedding
    retained: RetainedEmbeddings
    feeds_cache: bool = False  # The caller caches what it computes from the embeddings under the images' digests.

    def fetch_embeddings(self, entries: np.ndarray) -> Tensor:
        states_by_entry = self.retained.pop_entries(entries)
        if not states_by_entry:
            return self._embed_entries(entries)
        if other_entries := [entry for entry in entries.tolist() if entry not in states_by_entry]:
            other_states = self._embed_entries(np.array(other_entries)).split(self.token_counts[other_entries].tolist())
            states_by_entry.update(zip(other_entries, other_states, strict=True))
        return torch.cat([states_by_entry[entry] for entry in entries.tolist()])

    def _embed_entries(self, entries: np.ndarray) -> Tensor:
        embedded = self.embedding.embed_images([self.files.sources[index] for index in entries])
        require_same_token_counts(embedded, self.token_counts[entries])
        if self.feeds_cache:
            self.files.require_unchanged(entries)
        return embedded.hidden_states


def _gather_errors(errors_by_index: dict[int, Cause]) -> dict[int, Cause]:
    """Returns the union of `errors_by_index` over all ranks."""
    all_errors: dict[int, Cause] = {}
    for rank_errors in get_distributed_context().gather_objects(errors_by_index):
        all_errors |= rank_errors
    return all_errors


def _expand_errors(distinct_errors: dict[int, Cause], inverse: np.ndarray) -> dict[int, Cause]:
    """Maps the errors of distinct images to every source of them. `inverse` [sources] is from `deduplicate_keys`."""
    source_indices = np.flatnonzero(np.isin(inverse, list(distinct_errors)))
    return {index: distinct_errors[inverse[index]] for index in source_indices.tolist()}


def _find_digest_mismatches(images: Sequence, digests: np.ndarray) -> dict[int, Cause]:
    """Returns an error for each of `images` whose value in `digests` is not the same on all ranks."""
    distributed = get_distributed_context()
    if distributed.world_size == 1 or len(set(distributed.gather_objects(hashlib.sha256(digests.data).digest()))) == 1:
        return {}
    indices = np.flatnonzero(digests != distributed.run_on_main_and_broadcast(lambda: digests)).tolist()
    kind = CauseKind.IMAGE_DIFFERS_BETWEEN_MACHINES
    return _gather_errors({index: make_bad_image_error(images[index], kind).cause for index in indices})


def _identify_images(images: Sequence, *, cache: bool) -> tuple[np.ndarray, np.ndarray, dict[int, Cause]]:
    """Returns the file keys and the digests of `images`, each KEY_DTYPE [images], and the errors by index.

    All ranks get the same digests and errors. The digest of a missing or unreadable image is empty.
    """
    file_keys = np.zeros(len(images), KEY_DTYPE)
    errors_by_index = {}
    for index, image in enumerate(images):
        if image is not None:
            try:
                file_keys[index] = compute_file_key(image)
            except BadImageError as error:
                errors_by_index[index] = error.cause

    distinct_keys, first_indices, file_indices = deduplicate_keys(file_keys)
    distinct_files = [images[index] for index in first_indices.tolist()]
    file_digests, read_errors = load_image_digests(distinct_files, distinct_keys, first_indices.argsort(), cache=cache)
    has_file = file_indices != NO_IMAGE
    digests = np.zeros(len(images), KEY_DTYPE)
    digests[has_file] = file_digests[file_indices[has_file]]

    errors_by_index = _gather_errors(errors_by_index | _expand_errors(read_errors, file_indices))
    digests[list(errors_by_index)] = b""
    mismatches = _find_digest_mismatches(images, digests)
    digests[list(mismatches)] = b""
    return file_keys, digests, errors_by_index | mismatches


class _FirstPass:
    """Embeds each of `files` once, in `read_order`, and collects their decoding errors and signatures on the way."""

    def __init__(
        self, files: ImageFiles, embedding: Embedding, read_order: np.ndarray, retained: RetainedEmbeddings
    ) -> None:
        self._retained = retained
        self._files = files
        self._embedding = embedding
        self._read_order = read_order
        self.errors_by_image: dict[int, Cause] = {}
        self.signatures = DecodedSignatures()

    def _embed_batches(self, batches: Iterable[np.ndarray]) -> Generator[tuple[np.ndarray, np.ndarray, Tensor]]:
        """This is a `Producer`."""
        embedding = self._embedding
        if isinstance(embedding, ImageEmbedding):
            embedding = embedding.replace_decode_config(with_thumbnail=True)
        jobs = ((batch, [self._files.sources[index] for index in batch]) for batch in batches)
        with closing(embedding.embed_batches(jobs)) as results:
            for batch, embedded in results:
                for index, cause in embedded.errors_by_index.items():
                    self.errors_by_image[int(batch[index])] = cause
                self.signatures.add_thumbnails(
                    {int(batch[index]): thumbnail for index, thumbnail in embedded.thumbnails.items()}
                )
                self._retained.add_entries(batch, embedded.token_counts, embedded.hidden_states)
                yield batch, embedded.token_counts, embedded.hidden_states

    def fill_cache(self, digests: np.ndarray, keep_embeddings: bool) -> EmbeddingStore:
        """Embeds the images that the cache lacks. Without `keep_embeddings` it stores only one value for each token."""
        embedding = self._embedding
        stored_features = slice(None if keep_embeddings else 1)

        def produce_entries(batches: Iterable[np.ndarray]) -> Generator[tuple[np.ndarray, np.ndarray, Tensor]]:
            with closing(self._embed_batches(batches)) as results:
                for batch, token_counts, hidden_states in results:
                    self._files.require_unchanged(batch)
                    yield batch, token_counts, hidden_states[:, stored_features]

        prototype = embedding.placeholder[:, stored_features]
        title = "Embedding images" if keep_embeddings else "Checking images"
        with open_tensor_store(_get_store_settings(embedding), prototype, digests) as store:
            fill_store(
                store, self._read_order, produce_entries, max_token_counts=embedding.max_token_count, title=title
            )
            if keep_embeddings:
                return StoreBuilder(store.counts, embedding.placeholder).build_store(store)
            return DecodingStore(self._files, store.counts, embedding, self._retained, feeds_cache=True)

    def validate_without_cache(self) -> EmbeddingStore:
        """Each rank decodes its shard of the images, and then the ranks exchange the token counts."""
        distributed = get_distributed_context()
        order = self._read_order
        shard = order[distributed.rank :: distributed.world_size]
        token_counts = np.zeros(len(order), np.int64)
        with show_progress("Checking images", len(shard)) as progress_bar:
            for batch, batch_token_counts, _ in self._embed_batches(split_into_batches(shard)):
                token_counts[batch] = batch_token_counts
                progress_bar.advance(len(batch))
        token_counts[order] = np.max(distributed.gather_objects(token_counts[order]), axis=0)
        return DecodingStore(self._files, token_counts, self._embedding, self._retained)


def prepare_images(
    images: Sequence[ImageSource | None], embedding: Embedding, *, cache: bool, keep_embeddings: bool
) -> tuple[PreparedImages, np.ndarray, np.ndarray, dict[int, Cause]]:
    """Deduplicates `images` by their bytes, and decodes those that the cache does not know. All ranks must call this.

    Without `keep_embeddings` the cache records only that an image is valid, because it will hold a later layer's output
    instead. The embeddings then stay in memory until their first use, as far as they fit. If `embedding` has no
    `image_bits`, they are fitted to `images` and set in `PreparedImages.embedding`.

    Returns the distinct images; each source's index among them, int64 [images], or NO_IMAGE; each source's hash, uint64
    [images], or NULL_HASH; and the errors of the unusable sources by index.
    """
    if isinstance(embedding, ImageEmbedding):
        options = embedding.options
        if options.image_bits == 16 and options.background == "white":  # the preprocessing of formats 1 and 2
            images = migrate_memory_images(images)
    file_keys, digests, errors_by_index = _identify_images(images, cache=cache)
    distinct_digests, first_indices, image_indices = deduplicate_keys(digests)
    cached_digests = distinct_digests if cache else None
    sources: list = [images[index] for index in first_indices.tolist()]
    read_order = first_indices.argsort()  # Files tend to be on the disk in the order of their table.

    peak_values = None
    if isinstance(embedding, ImageEmbedding) and embedding.options.image_bits is None:
        peak_values = load_peak_values(sources, cached_digests, read_order)
        embedding = embedding.replace_decode_config(image_bits=choose_image_bits(peak_values))

    files = ImageFiles(sources, file_keys[first_indices])
    prototype = embedding.placeholder
    embedding_bytes = len(sources) * embedding.max_token_count * prototype.shape[1] * prototype.itemsize
    retained = RetainedEmbeddings(0 if keep_embeddings else get_retention_budget(prototype.device, embedding_bytes))
    first_pass = _FirstPass(files, embedding, read_order, retained)
    store = first_pass.fill_cache(distinct_digests, keep_embeddings) if cache else first_pass.validate_without_cache()

    decoding_errors = _expand_errors(first_pass.errors_by_image, image_indices)
    for index, cause in decoding_errors.items():  # The error for a copy of a broken file names the copy.
        path = images[index]
        decoded_path = sources[image_indices[index]]
        if isinstance(path, str) and isinstance(decoded_path, str):
            decoding_errors[index] = Cause(cause.kind, cause.detail.replace(decoded_path, path))
    errors_by_index |= _gather_errors(decoding_errors)
    image_indices[list(errors_by_index)] = NO_IMAGE
    digests[list(errors_by_index)] = b""
    image_hashes = digests.view("<u8")[::2].copy()  # the first 8 bytes of each digest

    first_pass.signatures.synchronize_ranks()
    prepared_images = PreparedImages(embedding, store, cached_digests, peak_values, first_pass.signatures, files)
    return prepared_images, image_indices, image_hashes, errors_by_index
