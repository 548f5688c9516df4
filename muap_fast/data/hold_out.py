"""Holds a stratified validation split out of the training split.

Sizes are counted in sampling units, so all samples of one record count as one. Groups are held out whole. A *stratum*
is the set of groups that count for one class.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from muap_fast.data.dataset import Dataset
from muap_fast.data.groups import find_groups
from muap_fast.data.hashes import hash_with_salt
from muap_fast.data.overlap import TrainingSketch
from muap_fast.data.split import Split
from muap_fast.runtime.console import logger
from muap_fast.runtime.ragged import compute_start_offsets

# Upper bound on the fraction of the units whose class has no eligible group. A validation split of the few remaining
# classes would select weights that have forgotten the others.
MAX_UNREPRESENTED_FRACTION = 0.25
ALL_SEEN_MESSAGE = (
    "No validation split: the adapter of --init-from has trained on too many of these samples. Give --val"
)
NO_SMALL_GROUP_MESSAGE = (
    "No validation split: each group of samples that share an image, their content or a --group-column "
    "value holds most of the training set or the last of a class. --group-column '' holds out single rows"
)


class _GroupSelector:
    """Selects the groups of `train` to hold out. `sample_groups` has each sample's group index.

    A group is eligible unless it has a sample of `is_seen`, bool [samples]. All array attributes are [groups], except
    `_units_by_group`.
    """

    def __init__(self, train: Split, sample_groups: np.ndarray, is_seen: np.ndarray, seed: int) -> None:
        assert train.labels is not None
        unit_hashes, unit_indices = train.sampling_units
        _, first_samples = np.unique(unit_indices, return_index=True)
        unit_groups = sample_groups[first_samples]
        self._unit_labels = [train.labels[index] for index in first_samples.tolist()]
        self._unit_count = len(first_samples)
        self._train_counts = Counter(chain.from_iterable(self._unit_labels))  # by class, of the units not held out

        self._sizes = np.bincount(unit_groups)
        self._starts = compute_start_offsets(self._sizes)
        self._units_by_group = unit_groups.argsort()  # [units]; each group's begin at its start
        self._is_eligible = np.bincount(sample_groups, is_seen) == 0
        self._strata = self._compute_group_minima(self._rank_units_by_rarest_class())
        self._random_keys = hash_with_salt(self._compute_group_minima(unit_hashes), f"hold out/{seed}")
        self._is_held_out = np.zeros(len(self._sizes), bool)

    def _compute_group_minima(self, unit_values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(unit_values[self._units_by_group], self._starts)

    def _rank_units_by_rarest_class(self) -> np.ndarray:
        """Returns [units]: the rank of each unit's rarest class, from 0. A unit without a label ranks last."""
        classes = sorted(self._train_counts, key=lambda name: (self._train_counts[name], name))
        rank_by_class = {name: rank for rank, name in enumerate(classes)}
        rank_by_labels = {
            names: min((rank_by_class[name] for name in names), default=len(classes))
            for names in set(self._unit_labels)
        }
        return np.array([rank_by_labels[names] for names in self._unit_labels])

    def _try_hold_out(self, group: int) -> bool:
        """Holds `group` out and returns True, unless it is ineligible or has the last training unit of a class."""
        if not self._is_eligible[group]:
            return False
        start = self._starts[group]
        units = self._units_by_group[start : start + self._sizes[group]].tolist()
        class_counts = Counter(name for unit in units for name in self._unit_labels[unit])
        if any(self._train_counts[name] <= count for name, count in class_counts.items()):
            return False
        self._train_counts.subtract(class_counts)
        self._is_held_out[group] = True
        return True

    def _sample_systematically(self, weights: np.ndarray, fraction: float, target_count: int) -> None:
        """Holds out `fraction` of each stratum's total of `weights` [groups], to within half a group."""
        # A group that is larger than `target_count` comes first in its stratum, so that others can fill its quota.
        order = np.lexsort((self._random_keys, self._sizes <= target_count, self._strata))
        quotas = np.floor(np.cumsum(weights[order]) * fraction + 0.5).tolist()
        held_out_count = 0
        for group, size, quota in zip(order.tolist(), self._sizes[order].tolist(), quotas, strict=True):
            is_within_quota = held_out_count + size / 2 <= quota
            if is_within_quota and held_out_count + size < self._unit_count and self._try_hold_out(group):
                held_out_count += size

    def _try_hold_out_smallest_group(self) -> bool:
        """Holds out the smallest possible group that has at most half of the units. Returns whether there is one."""
        order = np.lexsort((self._random_keys, self._sizes))
        candidates = order[2 * self._sizes[order] <= self._unit_count]
        return any(self._try_hold_out(group) for group in candidates.tolist())

    def select_groups(self, fraction: float) -> np.ndarray:
        """Returns bool [groups], which covers about `fraction` of the units. If it is empty, the reason is logged."""
        eligible_sizes = self._sizes * self._is_eligible
        stratum_sizes = np.bincount(self._strata, self._sizes)
        stratum_eligible_sizes = np.bincount(self._strata, eligible_sizes)
        is_unrepresented = (stratum_eligible_sizes == 0) & (np.bincount(self._strata) * fraction >= 1)
        if stratum_sizes[is_unrepresented].sum() > MAX_UNREPRESENTED_FRACTION * self._unit_count:
            logger.info(ALL_SEEN_MESSAGE)
            return self._is_held_out

        # The eligible groups of a stratum are oversampled to compensate for its ineligible groups, but not for those of
        # another stratum. At least half of them stay in training.
        oversampling = np.minimum(stratum_sizes / stratum_eligible_sizes.clip(1), max(1, 0.5 / fraction))
        target_count = math.floor(self._unit_count * fraction + 0.5)
        self._sample_systematically(eligible_sizes * oversampling[self._strata], fraction, target_count)

        if target_count and not self._is_held_out.any():
            if not self._is_eligible.all():
                logger.info(ALL_SEEN_MESSAGE)
            elif self._sizes.max() > 1 and not self._try_hold_out_smallest_group():
                logger.info(NO_SMALL_GROUP_MESSAGE)
        return self._is_held_out


def move_to_validation(dataset: Dataset, indices: np.ndarray, description: str) -> Dataset:
    """Returns `dataset` with its training samples at `indices` as the validation split."""
    train = dataset.splits["train"]
    splits = {"train": train.remove_samples(indices), "val": replace(train.take(indices), held_out_from=train)}
    other_splits = {name: split for name, split in dataset.splits.items() if name != "train"}
    return replace(dataset, splits=splits | other_splits, split_files=dataset.split_files | {"val": description})


def hold_out_validation(
    dataset: Dataset,
    fraction: float,
    seed: int,
    *,
    by_group: bool = False,
    trained_on: TrainingSketch | None = None,
    group_samples: Callable[[Split], np.ndarray] = find_groups,
) -> Dataset:
    """Holds out `fraction` of each class, but never its last sample. Returns `dataset` itself if nothing is held out.

    A `dataset` that has a validation split is not changed. With `by_group`, the groups of `group_samples` stay whole.
    `trained_on` describes the samples that the initial weights were trained on, which stay in training with their
    groups.
    """
    if "val" in dataset.splits or fraction == 0:
        return dataset
    train = dataset.splits["train"]
    sample_groups = group_samples(train) if by_group else train.sampling_units.unit_indices
    is_seen = trained_on.find_overlap(train).is_seen if trained_on else np.zeros(len(train), bool)
    is_group_held_out = _GroupSelector(train, sample_groups, is_seen, seed).select_groups(fraction)
    if not is_group_held_out.any():
        return dataset
    description = "held out from train"
    if len(is_group_held_out) < len(train):
        description += f", {is_group_held_out.sum():,} of {len(is_group_held_out):,} groups"
    return move_to_validation(dataset, np.flatnonzero(is_group_held_out[sample_groups]), description)
