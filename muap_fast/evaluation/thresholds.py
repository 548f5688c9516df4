"""Fits a multi-label task's decision thresholds, one for each missing case and class. Does not import torch.

For calibrated probabilities, a class's F1 is greatest at a threshold of half that F1 (Lipton, Elkan and Narayanaswamy,
2014). So the logits are calibrated by Platt scaling, and each class gets the threshold that maximizes its expected F1.
Both steps are shrunk where validation has few positives:

1. The scaling is fitted to all logits, and then corrected for each case, each class, and each class in each case. The
   corrections have Gaussian priors, whose width is estimated from how much the groups of that level differ.
2. A class's threshold is averaged with the mean threshold of all classes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from muap_fast.evaluation.weighted_metrics import divide_or_fill

BIN_COUNT = 64  # for each class in each case
MAX_CHUNK_LOGITS = 2**22
MIN_WEIGHT = 1e-6  # A smaller sum is rounding error.
MAX_NEWTON_STEPS = 50
NEWTON_TOLERANCE = 1e-2  # the largest change of a logit in the last step
MIN_SLOPE = 0.1  # No correction flattens the logits further, or reverses their order.
F1_ITERATIONS = 10
# The weight of the mean threshold, against the number of a class's expected labels and predictions.
DEFAULT_SHRINKAGE = 10.0
MIN_THRESHOLD = 1e-6  # a probability


class _Level(NamedTuple):
    """A level of the calibration, and the standard deviations that the prior on its intercepts may have."""

    is_by_case: bool
    is_by_class: bool
    intercept_stds: tuple[float, ...]
    relative_slope_std: float  # as a multiple of the intercepts'


_CLASS_STDS = (0.1, 0.2, 0.4, 0.8, 1.6)
_LEVELS = (
    _Level(False, False, (2.0,), 1.0),
    _Level(True, False, (1.0,), 0.4),
    _Level(False, True, _CLASS_STDS, 0.2),
    _Level(True, True, _CLASS_STDS, 0.2),
)


@dataclass(frozen=True, eq=False)
class _Histogram:
    """The occupied bins of the logits of each class in each case. Each array is [bins]."""

    case_indices: np.ndarray
    class_indices: np.ndarray
    logits: np.ndarray  # the mean in the bin
    weights: np.ndarray
    positive_weights: np.ndarray


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def _select_prior_std(gradients: np.ndarray, hessians: np.ndarray, stds: tuple[float, ...]) -> float:
    """Returns the one of `stds` with the greatest marginal likelihood, in the Laplace approximation.

    `gradients` and `hessians` [groups] are the loss's derivatives by each group's intercept, without a correction.
    """
    variances = np.square(stds)[:, None]
    dispersions = 1 + variances * hessians
    return stds[(variances * gradients**2 / dispersions - np.log(dispersions)).sum(1).argmax()]


def _fit_corrections(
    histogram: _Histogram, logits: np.ndarray, group_indices: np.ndarray, group_count: int, level: _Level
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's most probable slope and intercept [groups] for `logits` [bins], by Newton's method."""

    def sum_by_group(values: np.ndarray) -> np.ndarray:
        return np.bincount(group_indices, values, group_count)

    max_logits = np.zeros(group_count)
    np.maximum.at(max_logits, group_indices, np.abs(logits))
    slopes, intercepts = np.ones(group_count), np.zeros(group_count)
    for step in range(MAX_NEWTON_STEPS):
        probabilities = _compute_sigmoid(slopes[group_indices] * logits + intercepts[group_indices])
        expected_positives = histogram.weights * probabilities
        residuals = expected_positives - histogram.positive_weights
        curvatures = expected_positives * (1 - probabilities)
        if step == 0:
            intercept_std = _select_prior_std(sum_by_group(residuals), sum_by_group(curvatures), level.intercept_stds)
            slope_std = level.relative_slope_std * intercept_std
        slope_gradient = sum_by_group(residuals * logits) + (slopes - 1) / slope_std**2
        intercept_gradient = sum_by_group(residuals) + intercepts / intercept_std**2
        slope_hessian = sum_by_group(curvatures * logits**2) + slope_std**-2
        intercept_hessian = sum_by_group(curvatures) + intercept_std**-2
        cross_hessian = sum_by_group(curvatures * logits)
        determinant = slope_hessian * intercept_hessian - cross_hessian**2
        slope_steps = (intercept_hessian * slope_gradient - cross_hessian * intercept_gradient) / determinant
        intercept_steps = (slope_hessian * intercept_gradient - cross_hessian * slope_gradient) / determinant
        # The logistic loss's curvature grows by at most exp(change of a logit), so this step size always descends.
        max_changes = np.abs(slope_steps) * max_logits + np.abs(intercept_steps)
        step_sizes = divide_or_fill(np.log1p(max_changes), max_changes, 1.0)
        slopes -= step_sizes * slope_steps
        intercepts -= step_sizes * intercept_steps
        if max_changes.max() < NEWTON_TOLERANCE:
            break
    return np.maximum(slopes, MIN_SLOPE), intercepts


def _fit_calibration(histogram: _Histogram, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slopes and the intercepts, each of `shape` [cases, classes], that calibrate the logits."""
    cells = histogram.case_indices, histogram.class_indices
    case_grid, class_grid = np.indices(shape)
    slopes, intercepts = np.ones(shape), np.zeros(shape)
    for level in _LEVELS:
        groups = case_grid * level.is_by_case * shape[1] + class_grid * level.is_by_class
        logits = slopes[cells] * histogram.logits + intercepts[cells]
        group_slopes, group_intercepts = _fit_corrections(
            histogram, logits, groups[cells], int(groups.max()) + 1, level
        )
        slopes = group_slopes[groups] * slopes
        intercepts = group_slopes[groups] * intercepts + group_intercepts[groups]
    return slopes, intercepts


def _maximize_expected_f1(
    histogram: _Histogram, probabilities: np.ndarray, class_count: int, shrinkage: float
) -> np.ndarray:
    """Returns the best threshold [classes] on the calibrated `probabilities` [bins], by Dinkelbach's iteration."""

    def sum_by_class(values: np.ndarray) -> np.ndarray:
        return np.bincount(histogram.class_indices, values, class_count)

    expected_positives = histogram.weights * probabilities
    positive_counts = sum_by_class(expected_positives)
    thresholds = np.zeros(class_count)
    for _ in range(F1_ITERATIONS):
        is_predicted = probabilities > thresholds[histogram.class_indices]
        occurrences = positive_counts + sum_by_class(histogram.weights * is_predicted)
        true_positives = sum_by_class(expected_positives * is_predicted)
        mean_threshold = divide_or_fill(true_positives, occurrences, 0.5).mean()  # half the macro F1
        thresholds = divide_or_fill(true_positives + shrinkage * mean_threshold, occurrences + shrinkage, 0.5)
    return thresholds.clip(MIN_THRESHOLD, 0.5)


class ThresholdFitter:
    """Fits thresholds to `logits` and `targets` [scenarios, classes], with `weights` [scenarios].

    `case_indices` [scenarios] are below `case_count`. A case without scenarios gets the thresholds that all share. The
    logits are binned once, so the time of a fit doesn't grow with the number of scenarios.
    """

    def __init__(
        self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, case_indices: np.ndarray, case_count: int
    ) -> None:
        self._logits = logits
        self._targets = targets
        self._weights = weights
        self._case_indices = case_indices
        self._shape = case_count, logits.shape[1]
        self._min_logits = logits.min(0)
        self._bins_per_logit = divide_or_fill(np.full(logits.shape[1], BIN_COUNT - 1.0), np.ptp(logits, axis=0), 0.0)
        self._totals = self._sum_by_bin(np.arange(len(logits)))

    def _sum_by_bin(self, scenario_indices: np.ndarray) -> np.ndarray:
        """Returns [3, cases * classes * BIN_COUNT]: the sums of the weights, the weighted logits and the positives."""
        case_count, class_count = self._shape
        sums = np.zeros((3, case_count * class_count * BIN_COUNT))
        chunk_size = max(1, MAX_CHUNK_LOGITS // class_count)
        for start in range(0, len(scenario_indices), chunk_size):
            indices = scenario_indices[start : start + chunk_size]
            logits = self._logits[indices]
            cells = self._case_indices[indices, None].astype(np.intp) * class_count + np.arange(class_count)
            bins = cells * BIN_COUNT + ((logits - self._min_logits) * self._bins_per_logit).astype(np.intp)
            weights = np.broadcast_to(self._weights[indices, None], logits.shape)
            for row, values in zip(sums, (weights, weights * logits, weights * self._targets[indices]), strict=True):
                row += np.bincount(bins.ravel(), values.ravel(), len(row))
        return sums

    def fit_thresholds(self, is_excluded: np.ndarray | None = None, shrinkage: float = DEFAULT_SHRINKAGE) -> np.ndarray:
        """Returns the thresholds as logits, [cases, classes]. They ignore the scenarios in `is_excluded` [scenarios].

        They are 0 if the other scenarios have no label, or every label.
        """
        sums = self._totals if is_excluded is None else self._totals - self._sum_by_bin(np.flatnonzero(is_excluded))
        (bins,) = np.nonzero(sums[0] > MIN_WEIGHT)
        weights, logit_sums, positive_weights = sums[:, bins]
        if not MIN_WEIGHT < positive_weights.sum() < weights.sum() - MIN_WEIGHT:
            return np.zeros(self._shape)
        cells = np.unravel_index(bins // BIN_COUNT, self._shape)
        histogram = _Histogram(cells[0], cells[1], logit_sums / weights, weights, positive_weights)
        slopes, intercepts = _fit_calibration(histogram, self._shape)
        probabilities = _compute_sigmoid(slopes[cells] * histogram.logits + intercepts[cells])
        thresholds = _maximize_expected_f1(histogram, probabilities, self._shape[1], shrinkage)
        return (np.log(thresholds / (1 - thresholds)) - intercepts) / slopes
