"""Estimates for each sample the probability that its label is wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.auditing.inputs import TowerFeatures
from muap_fast.auditing.noise_model import MultiLabelNoise, SingleLabelNoise
from muap_fast.auditing.out_of_fold import CHUNK_SIZE, iter_chunks, predict_out_of_fold, select_references
from muap_fast.evaluation.weighted_metrics import to_multi_hot
from muap_fast.modalities.modality import TOWER_BITS

# Without its own group, a sample of a smaller class has too little to agree with, and would always look mislabeled.
MIN_CLASS_GROUPS = 4
MAX_CALIBRATION_CELLS = 2**21  # samples x classes on which the noise model is fitted
ERROR_THRESHOLD = 0.5  # Above it, a label is more likely wrong than right.


class LabelErrors(NamedTuple):
    probabilities: np.ndarray  # [samples], NaN for a sample that is not checked
    suggested_targets: np.ndarray  # in the shape of the targets; valid where `is_error`
    unchecked_classes: list[int]

    @property
    def is_error(self) -> np.ndarray:
        return self.probabilities > ERROR_THRESHOLD


def _count_class_groups(multi_hot: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns [classes]: how many distinct `groups` [samples] have each class in `multi_hot` [samples, classes]."""
    sample_indices, class_indices = multi_hot.nonzero()
    class_count = multi_hot.shape[1]
    distinct_pairs = np.unique(groups[sample_indices].astype(np.int64) * class_count + class_indices)
    return np.bincount(distinct_pairs % class_count, minlength=class_count)


def _apply_noise_model(
    scores: Tensor, missing_mask: np.ndarray, multi_hot: np.ndarray, is_fitted: np.ndarray, is_multilabel: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a model to the `is_fitted` samples, and returns its `find_errors` for all: NaN if the fit is useless.

    `scores` is [samples, towers, classes], `multi_hot` [samples, classes], and the other arrays [samples].
    """
    _, tower_count, class_count = scores.shape
    targets = multi_hot if is_multilabel else multi_hot.argmax(1)
    columns = scores, torch.from_numpy(missing_mask).to(scores.device).long(), torch.tensor(targets).to(scores.device)
    frequencies = scores.new_tensor((multi_hot[is_fitted].sum(0) + 0.5) / (is_fitted.sum() + 1))
    model = (MultiLabelNoise if is_multilabel else SingleLabelNoise)(frequencies, tower_count).to(scores.device)
    calibration_indices = select_references(np.flatnonzero(is_fitted), MAX_CALIBRATION_CELLS // class_count)
    if not model.fit_parameters(*(column[calibration_indices] for column in columns)):
        return np.full(len(targets), np.nan), targets
    with torch.no_grad():
        chunks = iter_chunks(np.arange(len(scores)), CHUNK_SIZE)
        results = [model.find_errors(*(column[chunk] for column in columns)) for chunk in chunks]
    probabilities, suggested_targets = (torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True))
    return probabilities, suggested_targets


def find_label_errors(
    towers: Sequence[TowerFeatures],
    targets: np.ndarray,
    class_count: int,
    *,
    groups: np.ndarray,
    missing_mask: np.ndarray,
    is_fitted: np.ndarray,
) -> LabelErrors:
    """Checks all `targets`, [samples] or multi-hot, against those of the `is_fitted` samples in other `groups`.

    The keyword arguments are [samples].
    """
    is_multilabel = targets.ndim == 2
    multi_hot = to_multi_hot(targets, class_count).astype(np.uint8)
    is_checked_class = _count_class_groups(multi_hot[is_fitted], groups[is_fitted]) >= MIN_CLASS_GROUPS
    result = LabelErrors(np.full(len(targets), np.nan), targets.copy(), np.flatnonzero(~is_checked_class).tolist())
    checked_classes = np.flatnonzero(is_checked_class)
    if len(checked_classes) < (1 if is_multilabel else 2):
        return result

    multi_hot = multi_hot[:, checked_classes]
    has_checked_label = multi_hot.any(1) | is_multilabel
    is_fitted = is_fitted & has_checked_label
    fitted_towers = [tower for tower in towers if (tower.is_present & is_fitted).any()]
    sample_indices = np.flatnonzero(has_checked_label & np.any([tower.is_present for tower in fitted_towers], axis=0))
    regression_targets = fitted_towers[0].values.new_tensor(multi_hot)
    scores = [predict_out_of_fold(tower, regression_targets, is_fitted, groups) for tower in fitted_towers]
    result.probabilities[sample_indices], suggested_targets = _apply_noise_model(
        torch.stack([tower_scores[torch.from_numpy(sample_indices)] for tower_scores in scores], dim=1),
        missing_mask[sample_indices] & TOWER_BITS,  # The cases of extra modalities are too many to fit separately.
        multi_hot[sample_indices],
        is_fitted[sample_indices],
        is_multilabel,
    )
    if is_multilabel:
        result.suggested_targets[np.ix_(sample_indices, checked_classes)] = suggested_targets
    else:
        result.suggested_targets[sample_indices] = checked_classes[suggested_targets]
    return result
