"""Splits a dataset for a run, or restores the split that the run stored in `split.json`."""

from pathlib import Path

import numpy as np

from muap_fast.artifacts.adapter import Adapter
from muap_fast.artifacts.migrations.groups import find_legacy_groups
from muap_fast.artifacts.stored_split import StoredSplit, load_split
from muap_fast.config.training import TrainOptions
from muap_fast.data.bad_rows import BadRow
from muap_fast.data.dataset import Dataset
from muap_fast.data.groups import find_groups, is_grouping_enabled
from muap_fast.data.hold_out import hold_out_validation, move_to_validation
from muap_fast.data.placeholder_images import find_placeholder_images
from muap_fast.embedding.placeholders import remove_placeholder_images
from muap_fast.errors import ArtifactError
from muap_fast.runtime.distributed import get_distributed_context
from muap_fast.storage.run_files import SPLIT


def _restore_split(dataset: Dataset, stored_split: StoredSplit, path: Path) -> tuple[Dataset, list[BadRow]]:
    dataset, bad_rows = remove_placeholder_images(dataset, stored_split.placeholder_images, "skip")
    indices = stored_split.held_out_indices
    if not indices:
        return dataset, bad_rows
    if max(indices) >= len(dataset.splits["train"]):
        raise ArtifactError(f"{path} is corrupt: held_out_indices exceeds the number of training samples")
    return move_to_validation(dataset, np.array(indices), stored_split.description), bad_rows


def _create_split(
    dataset: Dataset, config: TrainOptions, initial_adapter: Adapter | None, data_fingerprint: str
) -> tuple[Dataset, StoredSplit, list[BadRow]]:
    known_placeholders = initial_adapter.placeholder_images if initial_adapter else ()
    placeholders = find_placeholder_images(dataset, config.dataset.repeated_image, known_placeholders)
    dataset, bad_rows = remove_placeholder_images(dataset, placeholders, config.dataset.on_bad_rows)
    result = hold_out_validation(
        dataset,
        config.schedule.val_fraction,
        config.schedule.seed,
        by_group=is_grouping_enabled(config.dataset.group_column),
        trained_on=initial_adapter.trained_on if initial_adapter else None,
        group_samples=find_legacy_groups if config.dataset.is_legacy_reader else find_groups,
    )
    held_out_indices = None if result is dataset else result.splits["val"].parent_indices
    stored_split = StoredSplit(
        data_fingerprint=data_fingerprint,
        placeholder_images=placeholders,
        held_out_indices=[] if held_out_indices is None else held_out_indices.tolist(),
        description="" if held_out_indices is None else result.split_files["val"],
    )
    return result, stored_split, bad_rows


def split_dataset(
    dataset: Dataset, config: TrainOptions, initial_adapter: Adapter | None, run_directory: Path
) -> tuple[Dataset, StoredSplit, list[BadRow]]:
    """Removes placeholder images and holds out validation samples. The bad rows are those left without a modality.

    If `dataset` differs from the one in the run's split.json, the split is recomputed. The caller's comparison of
    fingerprints then reports the change.
    """
    data_fingerprint = dataset.compute_fingerprint()
    stored_split = get_distributed_context().run_on_main_and_broadcast(lambda: load_split(run_directory))
    if stored_split is None or stored_split.data_fingerprint != data_fingerprint:
        return _create_split(dataset, config, initial_adapter, data_fingerprint)
    dataset, bad_rows = _restore_split(dataset, stored_split, run_directory / SPLIT)
    return dataset, stored_split, bad_rows
