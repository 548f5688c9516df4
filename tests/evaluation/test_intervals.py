"""Confidence intervals, against exact values and by simulated coverage."""

import numpy as np
import pytest
from scipy.stats import binomtest, norm

from muap_fast.evaluation.intervals import compute_interval


def compute_accuracy_interval(is_correct, groups=None):
    targets = np.zeros(len(is_correct), int)
    logits = np.eye(3)[np.where(is_correct, 0, 1)]
    return compute_interval("accuracy", logits, targets, np.arange(len(targets)) if groups is None else groups)


@pytest.mark.parametrize(("correct_count", "sample_count"), [(0, 3), (2, 3), (5, 5), (99, 100), (400, 1000)])
def test_accuracy_of_independent_samples_has_the_exact_binomial_interval(correct_count, sample_count):
    expected = binomtest(correct_count, sample_count).proportion_ci()
    assert compute_accuracy_interval(np.arange(sample_count) < correct_count) == pytest.approx(list(expected))


def test_perfect_score_uses_group_count_and_one_group_gives_unit_interval():
    is_correct = np.ones(200, bool)
    assert compute_accuracy_interval(is_correct, np.arange(200) // 20) == pytest.approx(
        list(binomtest(10, 10).proportion_ci())
    )
    assert compute_accuracy_interval(is_correct, np.zeros(200, int)) == [0, 1]


def test_perfect_auroc_interval_depends_on_minority_class_size():
    def compute_lower_bound(positive_count):
        targets = (np.arange(500) < positive_count).astype(int)
        return compute_interval("auroc", np.eye(2)[targets], targets, np.arange(500))[0]

    assert compute_lower_bound(2) < 0.6 and 0.98 < compute_lower_bound(250) < 1


@pytest.mark.parametrize(("group_count", "group_size"), [(6, 10), (40, 4)])
def test_accuracy_coverage_with_correlated_groups(group_count, group_size):
    rng = np.random.default_rng(0)
    groups = np.arange(group_count).repeat(group_size)
    trials = (rng.random(len(groups)) < rng.beta(1.6, 0.4, group_count)[groups] for _ in range(400))
    intervals = np.array([compute_accuracy_interval(is_correct, groups) for is_correct in trials])
    assert ((intervals[:, 0] <= 0.8) & (intervals[:, 1] >= 0.8)).mean() >= 0.9


@pytest.mark.parametrize(("auroc", "positive_count", "sample_count"), [(0.5, 10, 20), (0.9, 5, 40), (0.8, 50, 100)])
def test_auroc_coverage(auroc, positive_count, sample_count):
    rng = np.random.default_rng(0)
    targets = (np.arange(sample_count) < positive_count).astype(int)
    trials = (rng.normal(size=(sample_count, 2)) + norm.ppf(auroc) * 2 * np.outer(targets, [0, 1]) for _ in range(100))
    intervals = np.array([compute_interval("auroc", logits, targets, np.arange(sample_count)) for logits in trials])
    assert ((intervals[:, 0] <= auroc) & (auroc <= intervals[:, 1])).mean() >= 0.93
    assert np.ptp(intervals, axis=1).mean() < 0.6
