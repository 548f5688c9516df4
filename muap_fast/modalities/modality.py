"""The named inputs of a sample, and the bit mask that records which of them it lacks.

A `missing_mask` is uint8 [samples], with bit `modality.index` set where that modality is missing. A value of the mask
is a missing case, and `Case` names the values that text and image can take. Files store these numbers.

The towers read the text and the image. The *extra* modalities are the feature columns and the images after the first.
Each has a fixed bit, which is never set in data that has no column for it. An export ships a copy of this
file, so it imports only numpy and the standard library.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

ModalityName = Literal["text", "image"]


@dataclass(frozen=True)
class Modality:
    name: str
    index: int  # of its bit in a missing mask

    @property
    def bit(self) -> int:
        """The mask of a sample that lacks this modality and no other."""
        return 1 << self.index

    def is_missing(self, missing_mask: np.ndarray) -> np.ndarray:
        """Returns bool [samples], which is True where `missing_mask` [samples] has this modality's bit."""
        return (missing_mask & self.bit) != 0

    def is_present(self, missing_mask: np.ndarray) -> np.ndarray:
        """Returns the negation of `is_missing`."""
        return (missing_mask & self.bit) == 0


TEXT = Modality("text", 0)
IMAGE = Modality("image", 1)
MODALITIES = (TEXT, IMAGE)
TOWER_BITS = TEXT.bit | IMAGE.bit
FEATURES = Modality("features", 2)
EXTRA_IMAGES = tuple(Modality(f"image{number}", number + 1) for number in range(2, 7))
ALL_MODALITIES = (*MODALITIES, FEATURES, *EXTRA_IMAGES)


class Case(IntEnum):
    COMPLETE = 0
    TEXT_MISSING = TEXT.bit
    IMAGE_MISSING = IMAGE.bit


def get_modality(name: str) -> Modality:
    """Returns the modality that files and settings call `name`."""
    (modality,) = (modality for modality in ALL_MODALITIES if modality.name == name)
    return modality


def list_extra_modalities(has_features: bool, extra_image_count: int) -> tuple[Modality, ...]:
    return (FEATURES,) * has_features + EXTRA_IMAGES[:extra_image_count]


def get_case_name(case: int) -> str:
    """Returns the name of `case` in files, such as "complete", "text_missing" or "text+features_missing"."""
    names = [modality.name for modality in ALL_MODALITIES if case & modality.bit]
    return f"{'+'.join(names)}_missing" if names else "complete"


def list_cases(missing_mask: np.ndarray) -> list[int]:
    """Returns the values of `Case` and any others in `missing_mask` [samples], in ascending order."""
    return sorted({*map(int, Case), *np.unique(missing_mask).tolist()})


def list_possible_cases(modalities: Sequence[Modality]) -> list[int]:
    """Returns, in ascending order, every case in which a sample has at least one of `modalities`."""
    all_bits = sum(modality.bit for modality in modalities)
    return [case for case in range(all_bits) if not case & ~all_bits]


def count_present(missing_mask: np.ndarray, modalities: Sequence[Modality]) -> np.ndarray:
    """Returns [samples]: how many of `modalities` each sample has under `missing_mask` [samples]."""
    return np.sum([modality.is_present(missing_mask) for modality in modalities], axis=0)


def is_removable(missing_mask: np.ndarray, modality: Modality, modalities: Sequence[Modality]) -> np.ndarray:
    """Returns bool [samples]: whether a sample has `modality` and another of `modalities`, which are the data's."""
    return modality.is_present(missing_mask) & (count_present(missing_mask, modalities) > 1)


def mask_all_except(kept_modalities: Sequence[Modality]) -> int:
    """Returns the mask of a sample that has only `kept_modalities`."""
    return sum(modality.bit for modality in MODALITIES if modality not in kept_modalities)


def compute_missing_mask(texts: Sequence[str | None], images: Sequence[object]) -> np.ndarray:
    """Returns uint8 [samples] for the columns `texts` and `images`."""
    missing_mask = np.zeros(len(texts), np.uint8)
    missing_mask[[text is None for text in texts]] = TEXT.bit
    missing_mask[[image is None for image in images]] |= IMAGE.bit
    return missing_mask
