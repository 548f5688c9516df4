"""Why a row or its image cannot be used. Code branches on `Cause.kind`, and only messages use the text."""

from dataclasses import dataclass
from enum import StrEnum


class CauseKind(StrEnum):
    """Each value is the prefix of a cause in error messages and in `bad_rows.csv`."""

    UNREADABLE_ROW = "unreadable row"
    TOTALS_ROW = "a totals row"
    SHIFTED_CELLS = "shifted cells"
    REPEATED_ID = "repeated id"
    UNKNOWN_SPLIT = "split is not train, val or test"

    NO_LABEL = "no label"
    SEVERAL_LABELS = "several labels in a multiclass task"
    UNKNOWN_LABEL = "label unknown to the training set"

    INVALID_FEATURE = "invalid feature"
    NO_MODALITY = "neither text nor image"
    ONLY_UNTRAINED_TEXT = "neither an image nor a usable text"
    ONLY_UNTRAINED_IMAGE = "neither a text nor a usable image"
    ONLY_PLACEHOLDER_IMAGE = "no text, and a 'no photo' image"

    IMAGE_NOT_FOUND = "image not found"
    UNREADABLE_IMAGE = "unreadable image"
    BROKEN_IMAGE = "broken image"
    IMAGE_TOO_LARGE = "image too large"
    IMAGE_BITS_MISMATCH = "image does not match --image-bits"
    IMAGE_CHANGED = "an image changed while it was being read"
    IMAGE_DIFFERS_BETWEEN_MACHINES = "image differs between machines"
    REGION_FEATURES_NOT_FOUND = "region features not found"
    UNUSABLE_REGION_FEATURES = "unusable region features"


@dataclass(frozen=True, order=True, slots=True)
class Cause:
    kind: CauseKind
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}" if self.detail else str(self.kind)
