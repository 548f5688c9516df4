"""`DecisionRule` converts probabilities to labels, confidences, top-k columns and abstentions."""

import numpy as np
import pytest

from muap_fast.evaluation.abstention import fit_precision_curve
from muap_fast.evaluation.decisions import MAX_ARGMAX_PASSES, DecisionRule, find_top_classes

CURVE = [[0.6, 0.0], [0.8, 0.5], [0.9, 0.7]]
RULE = DecisionRule(("a", "b", "c"), multilabel=False, precision_curve=CURVE)
PROBABILITIES = np.array([[0.125, 0.75, 0.125], [0.375, 0.25, 0.375]], np.float32)


def make_rows(rule, probabilities=PROBABILITIES, case_names=("complete", "text_missing")):
    return rule.make_rows(["x", "y"], case_names, probabilities)


def test_confidence_is_the_probability_of_the_prediction():
    assert make_rows(RULE)[0] == {
        **{"id": "x", "prediction": "b", "case": "complete", "confidence": 0.75},
        **{"p_a": 0.125, "p_b": 0.75, "p_c": 0.125},
    }


def test_multilabel_prediction_uses_the_thresholds_of_its_case():
    rule = DecisionRule(("a", "b", "c"), multilabel=True, thresholds={"complete": [0.1, 0.8, 0.5]})
    rows = make_rows(rule, PROBABILITIES[[0, 0]])
    assert [row["prediction"] for row in rows] == [["a"], ["b"]]  # The second case has none, and so uses 0.5.
    assert [row["confidence"] for row in rows] == [0.125 * 0.25 * 0.875, 0.875 * 0.75 * 0.875]
    assert [row["prediction"] for row in make_rows(rule, PROBABILITIES[[1, 1]] / 4)] == [[], []]


@pytest.mark.parametrize("top_k", [0, 1, 5, MAX_ARGMAX_PASSES + 1, 100])
def test_top_classes_match_a_stable_sort(top_k):
    probabilities = np.random.default_rng(0).integers(20, size=(30, 100)).astype(np.float32)
    expected = [sorted(range(100), key=lambda index: -row[index])[:top_k] for row in probabilities]
    assert find_top_classes(probabilities, top_k).tolist() == expected


def test_top_k_replaces_the_probabilities_and_is_limited_to_the_class_count():
    assert list(make_rows(RULE.with_options(top_k=0))[0]) == ["id", "prediction", "case", "confidence"]
    row = make_rows(RULE.with_options(top_k=10))[1]
    assert list(row.values())[1:] == ["a", "text_missing", 0.375, "a", 0.375, "c", 0.375, "b", 0.25]


@pytest.mark.parametrize(("target_precision", "expected"), [(0.5, 0.0), (0.6, 0.0), (0.61, 0.5), (0.9, 0.7)])
def test_target_precision_rounds_up_to_the_curve(target_precision, expected):
    assert RULE.with_options(target_precision=target_precision).min_confidence == expected


def test_sample_below_min_confidence_gets_no_prediction():
    rule = RULE.with_options(min_confidence=0.75)
    assert [(row["prediction"], row["abstained"]) for row in make_rows(rule)] == [("b", False), (None, True)]
    assert make_rows(rule.with_options(min_confidence=0)) == make_rows(RULE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": -1}, "top_k must be"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"top_k": True}, "top_k must be"),
        ({"min_confidence": float("nan")}, "min_confidence must be"),
        ({"target_precision": 95}, "target_precision must be"),
        ({"target_precision": 0.95}, "above 0.9, the highest"),
        ({"target_precision": 0.8, "min_confidence": 0.5}, "either"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        RULE.with_options(**options)


@pytest.mark.parametrize("sample_count", [200, 10_000])
def test_fitted_confidence_reaches_the_target_on_new_samples(sample_count):
    """With calibrated confidences that are uniform from 0.5 to 1, the precision above c is (1 + c) / 2."""
    rng = np.random.default_rng(0)
    precisions = []
    for _ in range(100):
        confidences = rng.uniform(0.5, 1, sample_count)
        curve = fit_precision_curve(confidences, rng.random(sample_count) < confidences, np.ones(sample_count))
        rule = DecisionRule("ab", multilabel=False, precision_curve=curve)
        if rule.max_precision >= 0.85:
            precisions.append((1 + max(0.5, rule.find_min_confidence(0.85))) / 2)
    assert len(precisions) > 90
    assert np.mean(np.array(precisions) >= 0.85) > 0.8
    assert np.mean(precisions) < 0.85 + 1 / sample_count**0.5  # It doesn't abstain much more than it must.


def test_curve_keeps_equal_confidences_together_and_needs_enough_samples():
    is_correct = np.arange(20) < 10
    ((precision, min_confidence),) = fit_precision_curve(np.ones(20), is_correct, np.ones(20))
    assert (precision < 0.5, min_confidence) == (True, 0)
    curve = fit_precision_curve(np.where(is_correct, 0.75, 0.25), is_correct, np.ones(20))
    assert curve[-1] == [0.79, 0.5]  # Ten correct samples of ten support 0.1 ** (1 / 10).
    assert fit_precision_curve(np.ones(3), np.zeros(3, bool), np.ones(3)) == [[0, 0]]
