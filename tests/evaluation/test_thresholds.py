"""Multi-label thresholds on simulated logits, whose best thresholds are known."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score

from muap_fast.data.dataset import Labels
from muap_fast.evaluation import thresholds
from muap_fast.evaluation.cross_fit import Folds
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.evaluation.rule_fitting import fit_case_thresholds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.thresholds import ThresholdFitter

CLASS_COUNT = 12
LABELS = Labels(tuple(map(str, range(CLASS_COUNT))), multilabel=True)


def draw_samples(sample_count, seed=0):
    """Returns calibrated logits, targets and cases. The classes' frequencies range from about 2% to 30%."""
    rng = np.random.default_rng(seed)
    logits = (2 * rng.normal(size=(sample_count, CLASS_COUNT)) + np.linspace(-5.5, -1.5, CLASS_COUNT)).astype("float32")
    return logits, (rng.random(logits.shape) < expit(logits)).astype(np.uint8), np.arange(sample_count) % 3


def fit_thresholds(logits, targets, cases):
    return ThresholdFitter(logits, targets, np.ones(len(cases)), cases, 3).fit_thresholds()


def compute_f1(margins, targets):
    return f1_score(targets, margins > 0, average="macro", zero_division=0)


def test_large_validation_split_recovers_the_best_threshold_by_class_and_case():
    logits, targets, cases = draw_samples(60_000)
    offsets = np.random.default_rng(1).normal(size=(3, CLASS_COUNT))
    fitted = fit_thresholds(0.5 * logits + offsets[cases], targets, cases)
    half_f1 = f1_score(targets, 0.5 * logits + offsets[cases] > fitted[cases], average=None) / 2
    np.testing.assert_allclose(2 * (fitted - offsets), np.tile(np.log(half_f1 / (1 - half_f1)), (3, 1)), atol=0.35)


@pytest.mark.parametrize("sample_count", [30, 100])
def test_small_validation_split_still_improves_on_one_half(sample_count):
    logits, targets, cases = draw_samples(5000, seed=100)
    scores = [
        compute_f1(logits - fit_thresholds(*draw_samples(sample_count, seed))[cases], targets) for seed in range(10)
    ]
    assert np.mean(scores) > compute_f1(logits, targets) + 0.04


def test_class_without_labels_and_case_without_samples_get_moderate_thresholds():
    logits, targets, cases = draw_samples(60)
    targets[:, 0] = 0
    fitted = fit_thresholds(logits, targets, cases % 2)
    assert np.abs(fitted - np.median(fitted)).max() < 1


@pytest.mark.parametrize("target", [0, 1])
def test_constant_targets_keep_one_half(target):
    logits, targets, cases = draw_samples(20)
    assert not fit_thresholds(logits, np.full_like(targets, target), cases).any()


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_separable_logits_stay_separated(scale):
    _, targets, cases = draw_samples(300)
    logits = scale * (2.0 * targets - 1)
    assert np.isfinite(fitted := fit_thresholds(logits, targets, cases)).all()
    if scale >= 1:
        assert ((logits > fitted[cases]) == targets).all()


def test_excluded_scenarios_equal_zero_weights_in_any_chunks(monkeypatch):
    logits, targets, cases = draw_samples(200)
    is_excluded = np.arange(200) < 70
    expected = ThresholdFitter(logits, targets, 1.0 * ~is_excluded, cases, 3).fit_thresholds()
    monkeypatch.setattr(thresholds, "MAX_CHUNK_LOGITS", 7 * CLASS_COUNT)
    actual = ThresholdFitter(logits, targets, np.ones(200), cases, 3).fit_thresholds(is_excluded)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_cross_fitted_decisions_do_not_depend_on_the_labels_of_their_fold():
    logits, targets, cases = draw_samples(100)

    def compute_cross_fit(fold_targets):
        scenarios = Scenarios(LABELS, fold_targets, cases, drawn_mask=np.arange(100) // 3 % 3)
        folds = Folds(scenarios, np.arange(100), "f1_macro", targets, fits_thresholds=True)
        return folds.score_candidate(logits[scenarios.sample_indices]).logits, folds.scenario_folds[:100] == 0

    margins, is_in_fold = compute_cross_fit(targets)
    changed_margins, _ = compute_cross_fit(np.where(is_in_fold[:, None], 1 - targets, targets))
    np.testing.assert_allclose(changed_margins[is_in_fold], margins[is_in_fold], atol=1e-5)
    assert np.abs(changed_margins - margins)[~is_in_fold].mean() > 0.1


def test_stored_thresholds_follow_the_temperature_and_cover_every_case():
    logits, targets, cases = draw_samples(300)
    cases %= 2
    stored = fit_case_thresholds(Scenarios(LABELS, targets, cases), logits, temperature=2.0)
    assert list(stored) == ["complete", "text_missing", "other"]
    rule = DecisionRule(LABELS.names, multilabel=True, thresholds=stored)
    actual = rule.get_thresholds(["complete", "text_missing", "image_missing"])
    np.testing.assert_allclose(actual, expit(fit_thresholds(logits, targets, cases) / 2), rtol=1e-5)
