"""Calibration of predicted probabilities: reliability bins, expected calibration error and temperature scaling."""

import math
from typing import Any

import numpy as np
import torch

from muap_fast.evaluation.weighted_metrics import iter_chunks
from muap_fast.model.losses import compute_sample_losses

BIN_COUNT = 10
MAX_TEMPERATURE = 20.0  # The minimum temperature is its inverse.


def compute_probabilities(logits: np.ndarray, multilabel: bool) -> np.ndarray:
    """Returns float32 [samples, classes]: the sigmoid of `logits` if `multilabel`, and otherwise their softmax."""
    tensor = torch.from_numpy(logits).float()
    return (tensor.sigmoid() if multilabel else tensor.softmax(1)).numpy()


def _sum_by_bin(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns [3, BIN_COUNT]: the number of decisions, the sum of their confidences, and the number of correct ones."""
    if targets.ndim == 2:
        confidences = torch.from_numpy(logits).abs().sigmoid().numpy().ravel()
        is_correct = ((logits > 0) == targets[:, : logits.shape[1]]).ravel()
    else:
        confidences = torch.from_numpy(logits).softmax(1).amax(1).numpy()
        is_correct = logits.argmax(1) == targets
    bin_indices = np.minimum(confidences * BIN_COUNT, BIN_COUNT - 1).astype(int)
    decision_counts = np.bincount(bin_indices, None, BIN_COUNT)
    correct_counts = decision_counts - np.bincount(bin_indices[~is_correct], None, BIN_COUNT)
    return np.array([decision_counts, np.bincount(bin_indices, confidences, BIN_COUNT), correct_counts])


def compute_reliability_bins(logits: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
    """Groups the decisions into `BIN_COUNT` equal intervals of confidence, from 0 to 1.

    A decision is a sample's argmax or, for multi-label `targets`, the yes or no at 0.5 for one label of one sample.
    """
    sums = np.sum([_sum_by_bin(logits[chunk], targets[chunk]) for chunk in iter_chunks(logits)], axis=0)
    return [
        {
            "samples": int(count),
            "confidence": confidence_sum / count if count else None,
            "accuracy": correct_count / count if count else None,
        }
        for count, confidence_sum, correct_count in sums.T.tolist()
    ]


def compute_calibration_error(bins: list[dict[str, Any]]) -> float:
    """Returns the expected calibration error: the mean of |confidence - accuracy| over `bins`, weighted by size."""
    occupied_bins = [entry for entry in bins if entry["samples"]]
    total_gap = sum(entry["samples"] * abs(entry["confidence"] - entry["accuracy"]) for entry in occupied_bins)
    return total_gap / sum(entry["samples"] for entry in occupied_bins)


def fit_temperature(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Returns the divisor of `logits` [samples, classes] that minimizes the loss under `weights` [samples].

    `targets` are smoothed as in Platt scaling, so n correct decisions support a confidence of about n / (n + 1) at
    most. A standard normal prior on the log temperature keeps the result near 1 when there are few samples.
    """
    from scipy.optimize import minimize_scalar

    logit_tensor = torch.from_numpy(logits).double()
    target_tensor = torch.from_numpy(targets)
    decisions_per_sample = logits.shape[1] if targets.ndim == 2 else 1
    decision_weights = torch.from_numpy(weights) * decisions_per_sample
    smoothing = 2 / (decision_weights.sum().item() + 2)

    def compute_negative_log_posterior(log_temperature: float) -> float:
        losses = compute_sample_losses(logit_tensor / math.exp(log_temperature), target_tensor, smoothing)
        return (losses @ decision_weights).item() + log_temperature**2 / 2

    bound = math.log(MAX_TEMPERATURE)
    return math.exp(minimize_scalar(compute_negative_log_posterior, bounds=(-bound, bound), method="bounded").x)
