"""The samples of one split, stored as columns.

A sample has these representations between its file and the model:

1. A reader yields it as a `Row` of a table, and collects the valid rows into a `Split`.
2. `attach_images` reads every image once, and returns a `Split` that also has `image_indices` and `identity`.
3. `make_samples` tokenizes the texts, and returns `Samples`, from which each batch gathers its embeddings.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from muap_fast.data.bad_rows import BadRow
from muap_fast.data.extra_columns import NO_EXTRA_COLUMNS, ExtraColumns
from muap_fast.data.extra_columns import NO_IMAGE as NO_IMAGE
from muap_fast.data.hashes import ContentHashes, hash_strings
from muap_fast.modalities.causes import Cause
from muap_fast.modalities.image.sources import ImageSource
from muap_fast.modalities.modality import EXTRA_IMAGES, IMAGE, MODALITIES, Modality, count_present


@dataclass(frozen=True, eq=False)
class Origin:
    """The location of each sample of a split in the input files."""

    split_name: str  # as in the files, so it is "train" for held-out samples too
    row_count: int  # of that split's files, including bad rows
    files: np.ndarray  # [samples] file names
    lines: np.ndarray  # [samples] 1-based line numbers
    row_indices: np.ndarray  # [samples], each less than `row_count`

    def take(self, indices: np.ndarray) -> "Origin":
        return replace(
            self, files=self.files[indices], lines=self.lines[indices], row_indices=self.row_indices[indices]
        )


@dataclass(frozen=True, eq=False)
class Signatures:
    """The perceptual signatures of a split's images."""

    table: np.ndarray  # uint8 [distinct images of the data set, SIGNATURE_BYTES]
    indices: np.ndarray  # [samples] indices into `table`, or NO_IMAGE

    def take(self, indices: np.ndarray) -> "Signatures":
        return Signatures(self.table, self.indices[indices])

    def drop_images(self, is_dropped: np.ndarray) -> "Signatures":
        return Signatures(self.table, np.where(is_dropped, NO_IMAGE, self.indices))


@dataclass(frozen=True, eq=False)
class ContentIdentity:
    """Identifies the content of each sample, for fingerprints, grouping and overlap detection."""

    hashes: ContentHashes  # of the exact image bytes and texts
    # Equal within a cluster of near-duplicate images of one data set, and for texts that are equal once normalized.
    near_hashes: ContentHashes
    signatures: Signatures | None = None  # None for region features, which have no pixels

    def take(self, indices: np.ndarray) -> "ContentIdentity":
        return ContentIdentity(
            self.hashes.take(indices), self.near_hashes.take(indices), self.signatures and self.signatures.take(indices)
        )

    def drop_images(self, is_dropped: np.ndarray) -> "ContentIdentity":
        return ContentIdentity(
            self.hashes.drop_images(is_dropped),
            self.near_hashes.drop_images(is_dropped),
            self.signatures and self.signatures.drop_images(is_dropped),
        )


class SamplingUnits(NamedTuple):
    """What a random draw selects as a whole: one sample, or all samples that share a record id."""

    hashes: np.ndarray  # uint64 [units]
    unit_indices: np.ndarray  # [samples] indices into `hashes`


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Each column has one element for each sample. The optional columns are listed by the stage that sets them."""

    ids: list[str]
    texts: list[str | None]
    missing_mask: np.ndarray  # uint8 [samples], as in the files, before any missing pattern is drawn
    labels: list[tuple[str, ...]] | None  # None for samples that are only predicted
    images: list[ImageSource | None]

    # Set by the readers.
    record_ids: list[str] | None = None  # only where a record has several samples, as MM-IMDb has one for each plot
    origin: Origin | None = None
    groups: list[str | None] | None = None  # the values of --group-column
    extras: ExtraColumns = NO_EXTRA_COLUMNS

    # Set by `attach_images`. A stream of samples to predict sets only `image_indices`.
    image_indices: np.ndarray | None = None  # [samples] entries of `PreparedImages.store`, or NO_IMAGE
    identity: ContentIdentity | None = None

    # Set by `take` and by `move_to_validation`, respectively.
    parent_indices: np.ndarray | None = None  # [samples] indices in the split that this one was taken from
    held_out_from: "Split | None" = None  # the training split before this validation split was held out of it

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The modalities whose bits `missing_mask` uses."""
        return MODALITIES + self.extras.modalities

    @property
    def all_images(self) -> list[ImageSource | None]:
        """The images of every image column, one column after another."""
        return list(chain(self.images, *self.extras.images))

    def with_images(self, images: list[ImageSource | None], image_indices: np.ndarray | None = None) -> "Split":
        """Returns a copy with `images` and `image_indices`, which are both in the order of `all_images`."""
        count = len(self)
        extras = self.extras
        if extras.images:
            starts = count * np.arange(1, len(extras.images) + 1)
            extra_indices = None if image_indices is None else image_indices[starts[:, None] + np.arange(count)]
            extra_images = tuple(images[start : start + count] for start in starts)
            extras = replace(extras, images=extra_images, image_indices=extra_indices)
        first_indices = None if image_indices is None else image_indices[:count]
        return replace(self, images=images[:count], image_indices=first_indices, extras=extras)

    def with_image_hashes(
        self, hashes: ContentHashes, near_hashes: ContentHashes, signatures: Signatures | None
    ) -> "Split":
        """Returns a copy with its `identity`. The arguments' entries for images are in the order of `all_images`."""
        count = len(self)
        identity = ContentIdentity(
            replace(hashes, images=hashes.images[:count]),
            replace(near_hashes, images=near_hashes.images[:count]),
            signatures and signatures.take(np.arange(count)),
        )
        extras = self.extras
        if extras.images:
            shape = len(extras.images), count
            extras = replace(
                extras,
                image_hashes=hashes.images[count:].reshape(shape),
                near_image_hashes=near_hashes.images[count:].reshape(shape),
            )
        return replace(self, identity=identity, extras=extras)

    @property
    def near_image_hashes(self) -> np.ndarray:
        """uint64 [image columns, samples], as in `near_hashes`."""
        extra_hashes = self.extras.near_image_hashes
        return np.stack([self.near_hashes.images, *(() if extra_hashes is None else extra_hashes)])

    def get_image_indices(self) -> dict[Modality, np.ndarray]:
        """Returns the `image_indices` [samples] of each image column."""
        assert self.image_indices is not None, "attach_images has not run"
        extra_indices = () if self.extras.image_indices is None else self.extras.image_indices
        return {IMAGE: self.image_indices} | dict(zip(EXTRA_IMAGES, extra_indices, strict=False))

    def get_identity(self) -> ContentIdentity:
        assert self.identity is not None, "attach_images has not run"
        return self.identity

    @property
    def hashes(self) -> ContentHashes:
        return self.get_identity().hashes

    @property
    def near_hashes(self) -> ContentHashes:
        return self.get_identity().near_hashes

    @property
    def signatures(self) -> Signatures | None:
        return self.get_identity().signatures

    def make_bad_row(self, index: int, cause: Cause) -> BadRow:
        """Returns the bad row for the sample at `index`, with its file and line."""
        assert self.origin is not None
        return BadRow(self.origin.files[index], int(self.origin.lines[index]), self.ids[index], cause)

    def drop_images(self, indices: np.ndarray, column_index: int = 0) -> "Split":
        """Returns a copy in which the samples at `indices` have no image in the image column `column_index`."""
        is_dropped = np.zeros(len(self), bool)
        is_dropped[indices] = True
        bit = (IMAGE, *EXTRA_IMAGES)[column_index].bit
        missing_mask = np.where(is_dropped, self.missing_mask | bit, self.missing_mask)
        if column_index:
            return replace(
                self, missing_mask=missing_mask, extras=self.extras.drop_images(column_index - 1, is_dropped)
            )
        return replace(
            self,
            images=[None if dropped else image for image, dropped in zip(self.images, is_dropped, strict=True)],
            missing_mask=missing_mask,
            image_indices=None if self.image_indices is None else np.where(is_dropped, NO_IMAGE, self.image_indices),
            identity=self.identity and self.identity.drop_images(is_dropped),
        )

    def take(self, indices: Sequence[int] | np.ndarray) -> "Split":
        """Returns the samples at `indices`, in that order."""
        index_array = np.asarray(indices, np.int64)
        index_list = index_array.tolist()

        def take_list(column: list[Any] | None) -> Any:
            return None if column is None else [column[index] for index in index_list]

        return Split(
            ids=take_list(self.ids),
            texts=take_list(self.texts),
            missing_mask=self.missing_mask[index_array],
            labels=take_list(self.labels),
            images=take_list(self.images),
            record_ids=take_list(self.record_ids),
            origin=self.origin and self.origin.take(index_array),
            groups=take_list(self.groups),
            extras=self.extras.take(index_list),
            image_indices=None if self.image_indices is None else self.image_indices[index_array],
            identity=self.identity and self.identity.take(index_array),
            parent_indices=index_array,
        )

    def remove_samples(self, indices: Sequence[int] | np.ndarray) -> "Split":
        """Returns all samples except those at `indices`."""
        return self.take(np.delete(np.arange(len(self)), indices))

    def remove_bad_samples(self, indices: np.ndarray, on_bad_rows: str) -> "Split":
        """Removes the samples at `indices`, whose unusable inputs are already marked missing.

        Under `on_bad_rows` "missing", only those that have no modality left are removed.
        """
        if on_bad_rows == "missing":
            indices = indices[count_present(self.missing_mask[indices], self.modalities) == 0]
        return self.remove_samples(indices)

    @cached_property
    def sampling_units(self) -> SamplingUnits:
        if self.record_ids:
            return SamplingUnits(*np.unique(hash_strings(self.record_ids), return_inverse=True))
        return SamplingUnits(hash_strings(self.ids), np.arange(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ids, labels, texts, features and image bytes. File names do not affect it."""
        digest = hashlib.sha256(json.dumps([self.ids, self.labels]).encode())
        digest.update(np.stack([self.hashes.images, self.hashes.texts]).data)
        if self.extras.features:
            digest.update(json.dumps(self.extras.features).encode())
        if self.extras.image_hashes is not None:
            digest.update(self.extras.image_hashes.tobytes())
        return digest.hexdigest()[:32]
