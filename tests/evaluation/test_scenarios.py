"""The scenarios of a split, and the scores that follow from their logits."""

import numpy as np
import pytest

from muap_fast.data.dataset import Labels
from muap_fast.evaluation.metrics import compute_scores
from muap_fast.evaluation.scenarios import Scenarios, get_selection_score
from muap_fast.modalities.modality import TEXT

LABELS = Labels(tuple("abc"), False)


def test_mixture_weights_follow_case_frequencies_in_drawn_mask():
    """The draw removes the text of 2 of the 8 complete samples and the image of 1. A missing text causes an error."""
    missing_mask = np.array([0] * 8 + [1, 2])
    drawn_mask = np.array([1, 1, 2, 0, 0, 0, 0, 0, 1, 2])
    scenarios = Scenarios(LABELS, np.zeros(10, int), missing_mask, drawn_mask)
    logits = np.eye(3, dtype=np.float32)[TEXT.is_missing(scenarios.missing_mask).astype(int)]
    scores = scenarios.compute_scores(logits)
    assert (scores["accuracy"], get_selection_score(scores, "accuracy")) == pytest.approx((0.9, 0.7))
    assert [(entry["samples"], entry["accuracy"]) for entry in scores["without"].values()] == [(8, 0), (8, 1)]
    assert len(scenarios.mixture_weights) == 13
    assert scenarios.compute_scores(logits[:13])["mixture"] == scores["mixture"]


def test_selection_restricts_logits_targets_cases_and_groups():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(40, 3))
    targets, missing_mask = rng.integers(3, size=(2, 40))
    groups = np.arange(40) // 2
    selection = rng.random(40) < 0.7
    actual = Scenarios(LABELS, targets, missing_mask).score_samples(logits, selection, resamples=20, groups=groups)
    subset = logits[selection], targets[selection], missing_mask[selection]
    assert actual == compute_scores(*subset, LABELS, resamples=20, groups=groups[selection])
