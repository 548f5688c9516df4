"""Scores how far each sample's features are from those of its nearest neighbors."""

import numpy as np
import torch

from muap_fast.auditing.inputs import TowerFeatures
from muap_fast.auditing.out_of_fold import CHUNK_SIZE, fit_kernel, iter_chunks, select_references

MAX_REFERENCES = 4096  # Neighbors are searched among this many samples, so the time is linear in the sample count.
NEIGHBOR_COUNT = 10
MAX_INLIER_SCORE = 4.0
MIN_GROUP_COUNT = 3 * NEIGHBOR_COUNT  # Fewer groups do not define a typical distance.
NORMAL_DEVIATION_QUANTILE = 0.8413  # A normal distribution has this quantile one standard deviation above its median.
MIN_SPREAD = 1e-3  # It keeps rounding errors between equal features from being scored as outliers.


def _compute_neighbor_distances(tower: TowerFeatures, sample_indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns [sample_indices]: the mean distance, in the kernel's space, to the nearest samples of other groups."""
    _, first_positions = np.unique(groups[sample_indices], return_index=True)
    reference_indices = select_references(sample_indices[first_positions], MAX_REFERENCES)
    kernel = fit_kernel(tower, reference_indices)
    mean_distances = []
    for chunk in iter_chunks(sample_indices, CHUNK_SIZE):
        distances = torch.cdist(kernel.standardize_features(tower.values[chunk]), kernel.landmarks)
        is_same_group = torch.from_numpy(groups[chunk, None] == groups[reference_indices]).to(distances.device)
        distances.masked_fill_(is_same_group, torch.inf)
        mean_distances.append(distances.topk(NEIGHBOR_COUNT, dim=1, largest=False).values.mean(1))
    return torch.cat(mean_distances).cpu().numpy()


def compute_outlier_scores(tower: TowerFeatures, groups: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    """Returns [samples]: robust standard deviations above the median distance, or -inf for an unscored sample.

    `groups` and `missing_mask` are [samples]. A tower that reads both modalities has a median for each missing case.
    """
    scores = np.full(len(groups), -np.inf)
    if tower.is_table:  # Its encoding clips numbers, and most distances between categories are zero.
        return scores
    strata = np.zeros_like(missing_mask) if tower.is_unimodal else missing_mask
    for stratum in np.unique(strata):
        sample_indices = np.flatnonzero(tower.is_present & (strata == stratum))
        if len(np.unique(groups[sample_indices])) >= MIN_GROUP_COUNT:
            distances = _compute_neighbor_distances(tower, sample_indices, groups)
            median, upper_quantile = np.quantile(distances, [0.5, NORMAL_DEVIATION_QUANTILE])
            scores[sample_indices] = (distances - median) / max(upper_quantile - median, MIN_SPREAD)
    return scores
