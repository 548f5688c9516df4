"""Loads the labeled samples of a data set with their frozen features, through the cache that training uses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.backbones.tower import Tower
from muap_fast.batching.features import Features, concatenate_features
from muap_fast.batching.samples import Samples
from muap_fast.config.training import TrainOptions
from muap_fast.data.dataset import Labels
from muap_fast.data.extra_columns import ExtraColumns
from muap_fast.data.extra_schema import NO_EXTRAS, ExtraSchema
from muap_fast.data.groups import resolve_groups
from muap_fast.data.hashes import ContentHashes
from muap_fast.data.split import ContentIdentity, Split
from muap_fast.engine.executor import Executor
from muap_fast.inference.logits import compute_features
from muap_fast.modalities.modality import FEATURES, IMAGE, Modality
from muap_fast.runtime.console import logger, show_progress
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.preparation import build_executor
from muap_fast.training.resource_cache import ResourceCache


class TowerFeatures(NamedTuple):
    """The output of one tower, which is its readout and one block for each tapped layer, or the feature columns."""

    name: str
    values: Tensor  # float32 [samples, size]
    is_present: np.ndarray  # bool [samples]
    is_unimodal: bool = True
    block_size: int = 0
    block_count: int = 0

    @property
    def is_table(self) -> bool:
        return self.name == FEATURES.name

    @property
    def readout_size(self) -> int:
        return self.values.shape[1] - self.block_size * self.block_count


@dataclass(frozen=True)
class AuditInputs:
    """The samples of all labeled splits, concatenated."""

    split: Split
    split_names: np.ndarray  # [samples]
    labels: Labels
    targets: np.ndarray  # int64 [samples], or multi-hot uint8 [samples, classes]
    groups: np.ndarray  # [samples] group indices, which may span splits
    towers: list[TowerFeatures]  # followed by an item for each extra modality
    extra_schema: ExtraSchema = NO_EXTRAS

    @property
    def is_training(self) -> np.ndarray:
        """Bool [samples]. Only these samples' labels are fitted, so no test label reaches a training label."""
        return self.split_names == "train"


def _concatenate_extras(parts: list[ExtraColumns]) -> ExtraColumns:
    def join_columns(name: str) -> tuple[list[Any], ...]:
        return tuple(list(chain(*columns)) for columns in zip(*(getattr(part, name) for part in parts), strict=True))

    hashes = [part.near_image_hashes for part in parts if part.near_image_hashes is not None]
    near_image_hashes = np.hstack(hashes) if hashes else None
    return ExtraColumns(join_columns("features"), join_columns("images"), near_image_hashes=near_image_hashes)


def _concatenate_splits(splits: list[Split], missing_mask: np.ndarray) -> Split:
    """Joins the columns that grouping and the audit's outputs read. `missing_mask` is [samples of all `splits`]."""

    def join_column(name: str) -> Any:
        columns = [getattr(split, name) or [None] * len(split) for split in splits]
        return list(chain.from_iterable(columns))

    def join_hashes(hashes: list[ContentHashes]) -> ContentHashes:
        return ContentHashes(np.hstack([part.images for part in hashes]), np.hstack([part.texts for part in hashes]))

    identity = ContentIdentity(
        join_hashes([split.hashes for split in splits]), join_hashes([split.near_hashes for split in splits])
    )
    columns = {name: join_column(name) for name in ("ids", "texts", "labels", "images", "record_ids", "groups")}
    extras = _concatenate_extras([split.extras for split in splits])
    return Split(**columns, missing_mask=missing_mask, identity=identity, extras=extras)


def _compute_split_features(executor: Executor, samples: Samples) -> Features:
    sample_indices = np.arange(len(samples))
    if samples.features is not None:
        return samples.get_features(sample_indices, samples.missing_mask)
    with show_progress("Encoding", len(samples)) as progress:
        parameters = executor.compute_parameters()
        return concatenate_features(compute_features(executor, parameters, samples, sample_indices, progress))


def _select_tower_features(features: Features, tower: Tower) -> TowerFeatures:
    return TowerFeatures(
        tower.name,
        features.values[tower.name],
        features.present[tower.name].cpu().numpy(),
        tower.is_unimodal,
        block_size=tower.hidden_size,
        block_count=len(tower.tapped_layers),
    )


def _select_extra_features(features: Features, modality: Modality, towers: list[TowerFeatures]) -> TowerFeatures:
    """A further image has the blocks of the image tower among `towers`."""
    values, is_present = features.values[modality.name], features.present[modality.name].cpu().numpy()
    if modality == FEATURES:
        return TowerFeatures(modality.name, values, is_present)
    (image_tower,) = (tower for tower in towers if tower.name == IMAGE.name)
    return image_tower._replace(name=modality.name, values=values, is_present=is_present)


@torch.no_grad()
def load_audit_inputs(settings: Mapping[str, Any], tables: Mapping[str, Any]) -> AuditInputs:
    """Reads and encodes the data. `settings` are those of `TrainOptions`, and `tables` replace paths in them."""
    # Where the default run would select `auto`, so does this, and the two share their cached features.
    probe_settings = {"method": "probe", "has_default_method": True, "missing": "none", "val_fraction": 0.0}
    options = TrainOptions(**probe_settings | dict(settings))
    device_config = resolve_device_config(options.compute)
    with TemporaryDirectory() as run_directory:  # It is empty, so no stored split applies.
        inputs = load_inputs(options, Path(run_directory), device_config, ResourceCache(tables))
    splits = {name: split for name, split in inputs.dataset.splits.items() if split.labels is not None}
    logger.info(inputs.dataset.describe())
    unseen_labels = sorted({label for name in splits for label in inputs.dataset.find_unseen_labels(name)})
    dataset = replace(inputs.dataset, splits=splits, classes=(*inputs.dataset.classes, *unseen_labels))
    inputs = replace(inputs, dataset=dataset)
    if inputs.bad_rows:
        logger.info(f"{len(inputs.bad_rows):,} bad rows, such as {inputs.bad_rows[0]}")

    executor = build_executor(inputs, device_config)
    if executor.model.encoder.is_adapted:
        probe_model = executor.model.build_probe(executor.model.trainables.head)
        executor = Executor(probe_model, options.compute, dispatcher=executor.dispatcher)
    samples_by_split = [inputs.get_samples(executor, name) for name in splits]
    features = concatenate_features([_compute_split_features(executor, samples) for samples in samples_by_split])
    inputs.images.release_retained_embeddings()
    executor.save_autotune_cache()

    split = _concatenate_splits(list(splits.values()), np.hstack([part.missing_mask for part in samples_by_split]))
    towers = [_select_tower_features(features, tower) for tower in executor.model.encoder.towers]
    extras = [_select_extra_features(features, modality, towers) for modality in dataset.extra_schema.modalities]
    return AuditInputs(
        split=split,
        split_names=np.repeat(list(splits), [len(part) for part in splits.values()]),
        labels=inputs.labels,
        targets=np.concatenate([dataset.encode_targets(name) for name in splits]),
        groups=resolve_groups(split, options.dataset.group_column),
        towers=towers + extras,
        extra_schema=dataset.extra_schema,
    )
