"""Finds the modalities that a run trains on, and restricts its validation and test splits to them."""

from dataclasses import replace

from muap_fast.artifacts.adapter import Adapter
from muap_fast.config.resolved import TrainConfig
from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy
from muap_fast.data.dataset import Dataset
from muap_fast.data.missing import resolve_missing_mask
from muap_fast.data.untrained_modalities import (
    MODALITY_NAMES,
    find_modalities,
    get_untrained_modality,
    is_cross_pattern_test,
    mask_split,
    remove_unusable_rows,
)
from muap_fast.errors import DataError
from muap_fast.modalities.modality import ModalityName


def find_trained_modalities(
    dataset: Dataset, config: TrainConfig, initial_adapter: Adapter | None
) -> tuple[ModalityName, ...]:
    """Returns the modalities that at least one training sample has after the missing pattern is applied.

    The result includes the modalities of `initial_adapter`, if it recorded them and was trained on every class.
    """
    if not config.scoring.ignore_untrained:
        return MODALITY_NAMES
    # Without an epoch, the pattern `auto` removes no modality. It is redrawn in every epoch, so it withholds none.
    missing_mask = resolve_missing_mask(
        dataset, "train", config.dataset, *config.missing.get_spec("train"), config.schedule.seed
    )
    trained_modalities = set(find_modalities(missing_mask))
    if not trained_modalities:
        raise DataError("no training sample has a text or a first image: check --text-column and --image-column")
    if (
        initial_adapter
        and "modalities" not in initial_adapter.migrated_names
        and (config.schedule.keep_classes or set(dataset.classes) <= set(initial_adapter.labels.names))
    ):
        trained_modalities.update(initial_adapter.modalities)
    return tuple(modality for modality in MODALITY_NAMES if modality in trained_modalities)


def has_withheld_modality(dataset: Dataset, modalities: tuple[ModalityName, ...]) -> bool:
    """Returns whether the training files have a modality that the missing pattern removed from every sample."""
    return not set(find_modalities(dataset.splits["train"].missing_mask)) <= set(modalities)


def restrict_to_modalities(
    dataset: Dataset, config: TrainConfig, modalities: tuple[ModalityName, ...]
) -> tuple[Dataset, list[BadRow]]:
    """Removes the modality that is not in `modalities` from the validation and test splits.

    Also returns the bad rows: the samples that have no other modality.
    """
    untrained_modality = get_untrained_modality(modalities)
    if untrained_modality is None:
        return dataset, []
    is_withheld = has_withheld_modality(dataset, modalities)
    test_pattern = config.missing.get_spec("test").missing
    splits = {"train": dataset.splits["train"]}
    bad_rows = []
    for name, split in dataset.splits.items():
        if name == "train":
            continue
        is_removed_by_pattern = is_withheld and split.labels is not None
        if is_removed_by_pattern and is_cross_pattern_test(
            untrained_modality, config.missing.get_spec(name), test_pattern
        ):
            splits[name] = split
            continue
        usable_split, unusable_rows = remove_unusable_rows(split, untrained_modality)
        # A held-out sample was valid in the training file, so it never stops the run.
        is_held_out = split.origin is not None and split.origin.split_name == "train"
        if not is_held_out:
            enforce_bad_row_policy(unusable_rows, config.dataset.on_bad_rows, is_split_empty=not len(usable_split))
        bad_rows += unusable_rows
        if len(usable_split):
            splits[name] = usable_split if is_removed_by_pattern else mask_split(usable_split, untrained_modality)
    return replace(dataset, splits=splits), bad_rows
