"""The columns of a split that hold its extra modalities, which are all but the text and the first image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from muap_fast.data.features.values import FeatureCell, normalize_category
from muap_fast.data.hashes import NULL_HASH, combine_column_hashes, hash_strings
from muap_fast.modalities.image.sources import ImageSource
from muap_fast.modalities.modality import EXTRA_IMAGES, FEATURES, Modality, list_extra_modalities

NO_IMAGE = -1  # the image index of a sample that has no usable image


def _hash_cells(cells: Sequence[FeatureCell]) -> np.ndarray:
    """Returns uint64 [cells]. The text "7" of a CSV file and the number 7.0 of a data frame have one hash."""
    index_by_cell = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
    hashes = hash_strings([None if cell is None else normalize_category(cell) for cell in index_by_cell])
    return hashes[[index_by_cell[cell] for cell in cells]]


@dataclass(frozen=True, eq=False)
class ExtraColumns:
    """Each list has one element for each sample."""

    features: tuple[list[FeatureCell], ...] = ()  # a list for each feature column
    images: tuple[list[ImageSource | None], ...] = ()  # a list for each image column after the first
    # Each is [len(images), samples], and is set with the field of `Split` that has the same content.
    image_indices: np.ndarray | None = None
    image_hashes: np.ndarray | None = None
    near_image_hashes: np.ndarray | None = None

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return list_extra_modalities(bool(self.features), len(self.images))

    @cached_property
    def feature_hashes(self) -> np.ndarray:
        """uint64 [samples], with NULL_HASH where every cell is blank. `features` must not be empty."""
        return combine_column_hashes(map(_hash_cells, self.features), len(self.features[0]))

    def compute_missing_mask(self, sample_count: int) -> np.ndarray:
        """Returns uint8 [samples], with only the bits of `modalities`. `features` is missing if all its cells are."""
        missing_mask = np.zeros(sample_count, np.uint8)
        if self.features:
            is_blank = [cells.count(None) == len(cells) for cells in zip(*self.features, strict=True)]
            missing_mask[is_blank] = FEATURES.bit
        for modality, images in zip(EXTRA_IMAGES, self.images, strict=False):
            missing_mask[[image is None for image in images]] |= modality.bit
        return missing_mask

    def take(self, indices: Sequence[int]) -> "ExtraColumns":
        def take_lists(columns: tuple[list[Any], ...]) -> tuple[list[Any], ...]:
            return tuple([column[index] for index in indices] for column in columns)

        arrays = self.image_indices, self.image_hashes, self.near_image_hashes
        taken_arrays = (None if array is None else array[:, indices] for array in arrays)
        return ExtraColumns(take_lists(self.features), take_lists(self.images), *taken_arrays)

    def drop_images(self, column_index: int, is_dropped: np.ndarray) -> "ExtraColumns":
        """Returns a copy without the images of `images[column_index]` where `is_dropped` [samples] is True."""
        images = list(self.images)
        images[column_index] = [
            None if dropped else image for image, dropped in zip(images[column_index], is_dropped, strict=True)
        ]
        is_cleared = (np.arange(len(images)) == column_index)[:, None] & is_dropped

        def clear_array(array: np.ndarray | None, null_value: Any) -> np.ndarray | None:
            return None if array is None else np.where(is_cleared, null_value, array)

        return replace(
            self,
            images=tuple(images),
            image_indices=clear_array(self.image_indices, NO_IMAGE),
            image_hashes=clear_array(self.image_hashes, NULL_HASH),
            near_image_hashes=clear_array(self.near_image_hashes, NULL_HASH),
        )


NO_EXTRA_COLUMNS = ExtraColumns()
