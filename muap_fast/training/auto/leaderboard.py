"""The entry `leaderboard` of metrics.json: each candidate's score, and its paired difference from the probe."""

from typing import Any

import numpy as np

from muap_fast.training.auto.held_out import HeldOutScores
from muap_fast.training.auto.selection import Ensemble, compute_critical_value, resample_differences, score_logits

INTERVAL_QUANTILE = 0.975  # of the upper end


def _compute_interval(differences: np.ndarray, scores: HeldOutScores) -> list[float] | None:
    """`differences` is a result of `resample_differences`. Returns None if `scores` has too few groups."""
    critical_value = compute_critical_value(scores, INTERVAL_QUANTILE)
    if np.isinf(critical_value):
        return None
    margin = critical_value * differences[1:].std()
    return [float(differences[0] - margin), float(differences[0] + margin)]


def describe_candidate(
    candidate: Ensemble, probe: Ensemble, scores: HeldOutScores, metric: str, seconds: float, is_selected: bool
) -> dict[str, Any]:
    """Scores `candidate` on `scores`, the scenarios that it was compared on."""
    sign = -1 if metric == "loss" else 1  # `score_logits` negates a loss.
    (score,) = sign * score_logits(candidate.logits, scores.targets, scores.weights[None], metric)
    differences = sign * resample_differences(candidate.logits, probe.logits, scores, metric)
    has_difference = candidate is not probe and len(differences) > 1
    return {
        "name": candidate.name,
        "score": None if np.isnan(score) else float(score),
        "samples": scores.sample_count,
        "difference": float(differences[0]) if has_difference else None,
        "interval": _compute_interval(differences, scores) if has_difference else None,
        "seconds": seconds,
        "selected": is_selected,
    }
