"""Fits the fields of a `DecisionRule` on the mixture of a validation split."""

from dataclasses import replace

import numpy as np

from muap_fast.evaluation.abstention import fit_precision_curve
from muap_fast.evaluation.calibration import compute_probabilities
from muap_fast.evaluation.decisions import OTHER_CASES, DecisionRule
from muap_fast.evaluation.metrics import compute_margins, get_case_names
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.thresholds import ThresholdFitter
from muap_fast.evaluation.weighted_metrics import find_correct_samples

THRESHOLD_FORMAT = ".6g"
THRESHOLD_RANGE = (1e-30, 0.999999)  # Float32 and THRESHOLD_FORMAT both keep these apart from 0 and 1.


def build_threshold_fitter(scenarios: Scenarios, logits: np.ndarray) -> tuple[ThresholdFitter, np.ndarray]:
    """Returns a fitter for the mixture in `logits` [scenarios, classes], and the sorted cases that occur in it.

    The fitter has one row for each of those, and a last one for all other cases.
    """
    mixture_logits, targets, weights = scenarios.select_mixture(logits)
    cases, case_indices = np.unique(scenarios.missing_mask[: len(weights)], return_inverse=True)
    return ThresholdFitter(mixture_logits, targets, weights, case_indices, len(cases) + 1), cases


def fit_case_thresholds(scenarios: Scenarios, logits: np.ndarray, temperature: float) -> dict[str, list[float]]:
    """Returns `DecisionRule.thresholds` for the probabilities of `logits` [scenarios, classes] / `temperature`."""
    from scipy.special import expit

    fitter, cases = build_threshold_fitter(scenarios, logits)
    probabilities = expit(fitter.fit_thresholds() / temperature).clip(*THRESHOLD_RANGE)
    return {
        name: [float(format(value, THRESHOLD_FORMAT)) for value in values]
        for name, values in zip([*get_case_names(cases), OTHER_CASES], probabilities.tolist(), strict=True)
    }


def fit_abstention(
    rule: DecisionRule, scenarios: Scenarios, logits: np.ndarray, target_precision: float | None
) -> DecisionRule:
    """Returns `rule` with the precision curve of the calibrated `logits` [scenarios, classes].

    The result abstains to reach `target_precision`, or the curve's highest precision if that is lower.
    """
    mixture_logits, targets, weights = scenarios.select_mixture(logits)
    missing_mask = scenarios.missing_mask[: len(weights)]
    probabilities = compute_probabilities(mixture_logits, rule.multilabel)
    _, confidences = rule.decide_labels(probabilities, get_case_names(missing_mask))
    is_correct = find_correct_samples(compute_margins(mixture_logits, missing_mask, rule), targets)
    rule = replace(rule, precision_curve=fit_precision_curve(confidences, is_correct, weights))
    if target_precision is None:
        return rule
    return rule.with_options(target_precision=min(target_precision, rule.max_precision))
