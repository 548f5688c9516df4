"""The types and the subsampling that all baselines share, and the majority-class baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from muap_fast.data.hashes import hash_with_salt
from muap_fast.evaluation.cross_fit import CrossFit, Folds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.weighted_metrics import find_positive_labels
from muap_fast.runtime.ragged import compute_positions
from muap_fast.training.inputs import TrainingInputs

# These two limits bound the time and the memory of one fit.
MAX_SAMPLES = 100_000
MAX_LOGITS = 2**25  # samples x classes
MIN_SAMPLES_PER_CLASS = 32  # A subsample with fewer on average would make an unfairly weak baseline.
GUARANTEED_SAMPLES_PER_CLASS = 16  # A subsample has this many samples of each class, or all of a smaller class.


@dataclass(frozen=True)
class Baseline:
    """The predictions of a fitted baseline."""

    logits_by_split: dict[str, np.ndarray]  # [scenarios, classes] for each labeled split except train
    cross_fit: CrossFit | None  # The selection of its hyperparameters, if the validation split has folds.
    metadata: dict[str, Any] = field(default_factory=dict)  # Further keys for its entry in metrics.json.


@dataclass(frozen=True)
class Omission:
    """Returned instead of a `Baseline` that was not fitted."""

    reason: str


def subsample_indices(indices: np.ndarray, targets: np.ndarray, class_count: int) -> np.ndarray | Omission:
    """Returns `indices` if they are within the limits, and otherwise a random subset that keeps the rare classes.

    `indices` selects from `targets`, which covers the entire training split.
    """
    limit = min(MAX_SAMPLES, MAX_LOGITS // class_count)
    if len(indices) <= limit:
        return indices
    if limit < MIN_SAMPLES_PER_CLASS * class_count:
        return Omission(f"its time limit allows only {limit:,} of {len(indices):,} samples for {class_count:,} classes")
    shuffled_indices = indices[hash_with_salt(indices.astype(np.uint64), "baselines").argsort()]
    positions, class_indices = find_positive_labels(targets[shuffled_indices])
    positions_by_class = positions[class_indices.argsort(kind="stable")]
    ranks_within_class = compute_positions(np.bincount(class_indices))
    is_optional = np.ones(len(shuffled_indices), bool)
    is_optional[positions_by_class[ranks_within_class < GUARANTEED_SAMPLES_PER_CLASS]] = False
    return np.sort(shuffled_indices[is_optional.argsort(kind="stable")[:limit]])


def compute_prior_logits(inputs: TrainingInputs) -> np.ndarray:
    """Returns the logits of the smoothed class frequencies in the training split, float32 [classes]."""
    targets = inputs.dataset.encode_targets("train")
    if targets.ndim == 2:
        positive_counts = targets.sum(0)
        odds = (positive_counts + 0.5) / (len(targets) - positive_counts + 0.5)
        return np.log(odds).astype(np.float32)
    counts = np.bincount(targets, minlength=len(inputs.dataset.classes))
    return np.log((counts + 0.5) / len(targets)).astype(np.float32)


def fit_majority(inputs: TrainingInputs, scenarios_by_split: Mapping[str, Scenarios], folds: Folds | None) -> Baseline:
    """Returns the baseline that predicts the training split's class frequencies in every scenario."""
    prior_logits = compute_prior_logits(inputs)
    logits_by_split = {
        name: np.tile(prior_logits, (len(scenarios.sample_indices), 1))
        for name, scenarios in scenarios_by_split.items()
    }
    return Baseline(logits_by_split, folds.score_candidate(logits_by_split["val"]) if folds else None)
