"""95% confidence intervals of scores. This module does not import torch.

Each is a Clopper-Pearson interval at the score's effective sample size, after Korn and Graubard. Unlike a percentile
bootstrap, it has a positive width at a score of 0 or 1 and on a few samples.
"""

import numpy as np

from muap_fast.evaluation.weighted_metrics import (
    compute_bootstrap_metrics,
    compute_weighted_metrics,
    find_correct_samples,
    find_positive_labels,
)

TAIL_PROBABILITY = 0.025
DEFAULT_RESAMPLES = 200  # The bootstrap estimates only a variance, which needs fewer resamples than a percentile.
# The folds of a cross-fitted score select each other's candidates, which about triples its variance if the candidates
# are independent. The candidates of a real run are correlated, so this factor is conservative.
CROSS_FIT_VARIANCE_FACTOR = 3.0


def _count_effective_groups(groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Returns Kish's effective number of groups in each non-empty stratum. `groups` and `strata` are [samples]."""
    group_count = groups.max() + 1
    pair_keys, pair_sizes = np.unique(strata.astype(np.int64) * group_count + groups, return_counts=True)
    pair_strata = np.unique(pair_keys // group_count, return_inverse=True)[1]
    return np.bincount(pair_strata, pair_sizes) ** 2 / np.bincount(pair_strata, pair_sizes**2)


def _compute_max_sample_size(metric: str, targets: np.ndarray, groups: np.ndarray) -> float:
    """Returns the number of Bernoulli trials with the variance of `metric`, if each group is fully correlated."""
    sample_indices, class_indices = find_positive_labels(targets)
    if metric == "accuracy" or not len(sample_indices):
        return float(_count_effective_groups(groups, np.zeros_like(groups))[0])
    group_counts = _count_effective_groups(groups[sample_indices], class_indices)
    if metric == "auroc":  # This follows from the variance of the Mann-Whitney statistic at an AUROC of 0.5.
        group_counts = group_counts[:2]  # Any others are of labels that training never saw.
        return float(3 * group_counts.prod() / (group_counts.sum() + 1))
    return float(len(group_counts) ** 2 / (1 / group_counts).sum())


def _estimate_variance(
    metric: str, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray, resamples: int, seed: int
) -> float:
    """Returns the bootstrap variance of `metric` over `groups`. Accuracy is a mean, so its limit has a closed form."""
    if metric == "accuracy":
        is_correct = find_correct_samples(logits, targets)
        residuals = np.bincount(groups, is_correct - is_correct.mean())
        return float((residuals**2).sum() / len(targets) ** 2)
    values = compute_bootstrap_metrics(logits, targets, groups, resamples, seed)[metric]
    values = values[~np.isnan(values)]
    return float(values.var()) if len(values) else 0.0


def _compute_clopper_pearson_interval(proportion: float, sample_size: float) -> list[float]:
    from scipy.special import betaincinv

    successes = proportion * sample_size
    failures = (1 - proportion) * sample_size
    low = betaincinv(successes, failures + 1, TAIL_PROBABILITY) if proportion > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if proportion < 1 else 1.0
    return [float(low), float(high)]


def compute_interval(
    metric: str,
    logits: np.ndarray,
    targets: np.ndarray,
    groups: np.ndarray,
    *,
    resamples: int = DEFAULT_RESAMPLES,
    seed: int = 0,
    variance_factor: float = 1.0,
) -> list[float] | None:
    """Returns [low, high] from `logits` [samples, classes] and `groups` [samples], or None if `metric` is undefined."""
    from scipy.special import stdtrit

    value = float(compute_weighted_metrics(logits, targets, np.ones((1, len(targets))))[metric][0])
    if np.isnan(value):
        return None
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(distinct_groups)
    if group_count == 1:
        return [0.0, 1.0]
    variance = _estimate_variance(metric, logits, targets, group_indices, resamples, seed)
    if 0 < value < 1 and variance > np.finfo(float).eps:
        independent_size = _compute_max_sample_size(metric, targets, np.arange(len(targets)))
        sample_size = min(independent_size, value * (1 - value) / variance)
    else:  # The samples carry no information about the correlation within a group, so it is assumed to be 1.
        sample_size = _compute_max_sample_size(metric, targets, group_indices)
    # A `sample_size` above `group_count` is based on a variance with few degrees of freedom, so it is reduced.
    degrees_of_freedom = [max(sample_size, group_count) - 1, group_count - 1]
    size_quantile, group_quantile = stdtrit(degrees_of_freedom, TAIL_PROBABILITY)
    sample_size *= (size_quantile / group_quantile) ** 2 / variance_factor
    return _compute_clopper_pearson_interval(value, sample_size)


def compute_accuracy_interval(is_correct: np.ndarray, groups: np.ndarray) -> list[float] | None:
    """Returns the interval of the mean of `is_correct` [samples]."""
    return compute_interval("accuracy", is_correct[:, None], np.ones((len(is_correct), 1), bool), groups)
