"""Reliability bins, calibration error and temperature scaling."""

import numpy as np
import pytest
import torch
from torchmetrics.functional.classification import multiclass_calibration_error

from muap_fast.evaluation.calibration import compute_calibration_error, compute_reliability_bins, fit_temperature


def draw_calibrated_logits(multilabel, sample_count=20_000):
    """Returns logits, and targets that are sampled from their probabilities."""
    rng = np.random.default_rng(0)
    logits = (2 * rng.normal(size=(sample_count, 4))).astype(np.float32)
    if multilabel:
        return logits, (logits + rng.logistic(size=logits.shape) > 0).astype(np.uint8)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_calibration_error_matches_torchmetrics():
    logits, targets = draw_calibrated_logits(False, 500)
    bins = compute_reliability_bins(3 * logits, targets)
    expected = multiclass_calibration_error(torch.tensor(3 * logits), torch.tensor(targets), 4, n_bins=10).item()
    assert compute_calibration_error(bins) == pytest.approx(expected, rel=1e-4)
    assert bins[0] == {"samples": 0, "confidence": None, "accuracy": None}
    assert compute_reliability_bins(np.array([[0, 99]], np.float32), np.array([0]))[-1] == {
        "samples": 1,
        "confidence": 1,
        "accuracy": 0,
    }


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("factor", [0.25, 1, 3])
def test_fit_temperature_recovers_scale_factor(multilabel, factor):
    logits, targets = draw_calibrated_logits(multilabel)
    assert fit_temperature(factor * logits, targets, np.ones(len(targets))) == pytest.approx(factor, rel=0.03)
    assert (compute_calibration_error(compute_reliability_bins(factor * logits, targets)) < 0.015) == (factor == 1)


def test_integer_weights_equal_repeated_samples():
    (logits, targets) = draw_calibrated_logits(False, 60)
    repeat_counts = np.arange(60) % 3
    expected = fit_temperature(logits.repeat(repeat_counts, 0), targets.repeat(repeat_counts), np.ones(60))
    assert fit_temperature(logits, targets, repeat_counts.astype(float)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sample_count", [2, 20, 200])
def test_confidence_at_perfect_accuracy_is_bounded_by_sample_count(sample_count):
    targets = np.arange(sample_count) % 2
    temperature = fit_temperature(np.eye(2, dtype=np.float32)[targets], targets, np.ones(sample_count))
    assert 0.73 < 1 / (1 + np.exp(-1 / temperature)) <= (sample_count + 1) / (sample_count + 2)


def test_prior_bounds_temperature_from_one_wrong_sample():
    assert 1 < fit_temperature(np.array([[0, 2]], np.float32), np.array([0]), np.ones(1)) < 2
