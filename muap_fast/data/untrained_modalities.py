"""Removes a modality that a model was never trained on from its inputs."""

from dataclasses import replace
from typing import get_args

import numpy as np

from muap_fast.config.data import PATTERNS_WITHOUT_RATE, MissingSpec
from muap_fast.data.bad_rows import BadRow
from muap_fast.data.split import Split
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.modality import ModalityName, get_modality, is_removable

MODALITY_NAMES: tuple[ModalityName, ...] = get_args(ModalityName)
# Maps an untrained modality to the cause of a bad row that has no other modality.
UNUSABLE_ROW_CAUSES: dict[ModalityName, Cause] = {
    "text": Cause(CauseKind.ONLY_UNTRAINED_TEXT, "the adapter is trained without texts"),
    "image": Cause(CauseKind.ONLY_UNTRAINED_IMAGE, "the adapter is trained without images"),
}


def find_modalities(missing_mask: np.ndarray) -> tuple[ModalityName, ...]:
    """Returns the modalities that at least one sample has under `missing_mask` [samples]."""
    return tuple(name for name in MODALITY_NAMES if get_modality(name).is_present(missing_mask).any())


def get_untrained_modality(trained_modalities: tuple[ModalityName, ...]) -> ModalityName | None:
    return next((name for name in MODALITY_NAMES if name not in trained_modalities), None)


def is_cross_pattern_test(withheld: ModalityName, missing_spec: MissingSpec, run_test_pattern: str) -> bool:
    """Whether `missing_spec` deliberately tests with the modality that training `withheld` from every sample.

    Any pattern with a rate does, except training's. A pattern without a rate treats the samples as `predict` does,
    unless it is `run_test_pattern`, the run's --test-missing.
    """
    if missing_spec.missing in PATTERNS_WITHOUT_RATE:
        return missing_spec.missing == run_test_pattern
    return missing_spec != MissingSpec(withheld, 1.0)


def mask_split(split: Split, untrained: ModalityName) -> Split:
    """Returns `split` with `untrained` marked missing in every sample that has another modality."""
    modality = get_modality(untrained)
    is_masked = is_removable(split.missing_mask, modality, split.modalities)
    return replace(split, missing_mask=np.where(is_masked, split.missing_mask | modality.bit, split.missing_mask))


def remove_unusable_rows(split: Split, untrained: ModalityName) -> tuple[Split, list[BadRow]]:
    """Returns `split` without the samples that have only the `untrained` modality, and a bad row for each of those."""
    modality = get_modality(untrained)
    is_usable = modality.is_missing(split.missing_mask) | is_removable(split.missing_mask, modality, split.modalities)
    if is_usable.all():
        return split, []
    unusable_indices = np.flatnonzero(~is_usable).tolist()
    bad_rows = [split.make_bad_row(index, UNUSABLE_ROW_CAUSES[untrained]) for index in unusable_indices]
    return split.remove_samples(unusable_indices), bad_rows
