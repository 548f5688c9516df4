"""Fits and scores abstention. The precision is the accuracy of the samples that still get a prediction."""

from typing import Any

import numpy as np

from muap_fast.evaluation.intervals import compute_accuracy_interval

TARGET_PRECISIONS = (*(percent / 100 for percent in range(100)), 0.995, 0.998, 0.999)
# A precision counts as reached if its one-sided Clopper-Pearson bound at this tail probability does.
TAIL_PROBABILITY = 0.1
MAX_CUTOFF_COUNT = 4096


def fit_precision_curve(confidences: np.ndarray, is_correct: np.ndarray, weights: np.ndarray) -> list[list[float]]:
    """Returns a `DecisionRule.precision_curve` for validation's `confidences`. Each array is [scenarios].

    Each of `TARGET_PRECISIONS` that can be reached gets the lowest confidence that reaches it, which is 0 if no
    abstention is needed. Of the targets with one confidence, only the highest is listed.
    """
    from scipy.special import betaincinv

    # Scenarios of equal confidence are kept or dropped together. The arrays are [distinct confidences], descending.
    negated_levels, level_indices = np.unique(-confidences.astype(np.float64), return_inverse=True)
    correct_counts = np.bincount(level_indices, weights * is_correct).cumsum()
    error_counts = np.bincount(level_indices, weights * ~is_correct).cumsum()
    cutoffs = np.append(-(negated_levels[:-1] + negated_levels[1:]) / 2, 0.0)
    tested = np.unique(np.linspace(0, len(cutoffs) - 1, MAX_CUTOFF_COUNT).round().astype(int))
    bounds = np.nan_to_num(betaincinv(correct_counts[tested], error_counts[tested] + 1, TAIL_PROBABILITY))
    precision_by_cutoff = {
        float(cutoffs[tested[bounds >= precision][-1]]): precision
        for precision in TARGET_PRECISIONS
        if precision <= bounds.max()
    }
    return [[precision, cutoff] for cutoff, precision in precision_by_cutoff.items()]


def compute_abstention_scores(is_abstained: np.ndarray, is_correct: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Returns the count, the share and the precision of the samples with a prediction. Each array is [samples]."""
    is_correct, groups = is_correct[~is_abstained], groups[~is_abstained]
    has_predictions = len(is_correct) > 0
    return {
        "samples": len(is_correct),
        "coverage": len(is_correct) / len(is_abstained),
        "precision": float(is_correct.mean()) if has_predictions else None,
        "interval": compute_accuracy_interval(is_correct, groups) if has_predictions else None,
    }
