"""Top-5 accuracy, common and rare classes, and labels that training never saw, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from muap_fast.data.dataset import Labels
from muap_fast.evaluation.metrics import ScoringContext, compute_scores
from muap_fast.evaluation.per_class import find_rare_classes


def score_random_logits(targets, class_count, **context):
    logits = np.random.default_rng(1).normal(size=(len(targets), class_count)).astype(np.float32)
    labels = Labels(tuple(map(str, range(class_count))), multilabel=targets.ndim == 2)
    missing_mask = np.arange(len(targets)) % 3
    return logits, compute_scores(logits, targets, missing_mask, labels, 20, context=ScoringContext(**context))


def test_top_5_accuracy_needs_many_classes():
    targets = np.arange(200) % 10
    logits, scores = score_random_logits(targets, 10)
    assert scores["top5_accuracy"] == pytest.approx(metrics.top_k_accuracy_score(targets, logits, k=5))
    assert "top5_accuracy" not in score_random_logits(targets % 9, 9)[1]


def test_tied_logits_have_only_five_top_classes():
    labels = Labels(tuple("abcdefghij"), multilabel=False)
    assert compute_scores(np.zeros((10, 10), np.float32), np.arange(10), np.zeros(10), labels)["top5_accuracy"] == 0.5


def test_common_and_rare_classes_are_scored_separately():
    assert find_rare_classes({"a": 21, "b": 5, "c": 4}) == ["c"]
    targets = np.random.default_rng(0).integers(12, size=300)
    logits, scores = score_random_logits(targets, 12, rare_classes=["0", "1", "2"])
    for name, classes in (("rare", range(3)), ("common", range(3, 12))):
        assert scores["by_frequency"][name] == pytest.approx(
            {
                "classes": len(classes),
                "samples": np.isin(targets, classes).sum(),
                "recall": metrics.recall_score(targets, logits.argmax(1), labels=list(classes), average="micro"),
                "f1_macro": metrics.f1_score(targets, logits.argmax(1), labels=list(classes), average="macro"),
            }
        )


def test_unseen_labels_are_errors():
    targets = np.arange(240) % 12
    logits, scores = score_random_logits(targets, 10, unseen_labels=["x", "y"])
    assert (scores["samples"], scores["unseen_labels"]) == (240, {"x": 20, "y": 20})
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(targets, logits.argmax(1)))
    assert scores["f1_macro"] == pytest.approx(metrics.f1_score(targets, logits.argmax(1), average="macro"))
    is_known = targets < 10
    top_5_count = metrics.top_k_accuracy_score(targets[is_known], logits[is_known], k=5, normalize=False)
    assert scores["top5_accuracy"] == pytest.approx(top_5_count / 240)
    assert np.shape(scores["confusion"]) == (len(scores["by_class"]),) * 2 == (10, 10)
    assert np.isfinite(scores["loss"])


def test_unseen_labels_are_false_negatives_in_a_multilabel_task():
    targets = np.random.default_rng(0).integers(2, size=(200, 3)).astype(np.uint8)
    logits, scores = score_random_logits(targets, 2, unseen_labels=["x"])
    predictions = np.column_stack([logits > 0, np.zeros(200, bool)])
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(targets, predictions))
    assert scores["f1_macro"] == pytest.approx(metrics.f1_score(targets, predictions, average="macro"))


def test_unseen_label_lowers_the_auroc_by_its_share():
    targets = np.arange(90) % 3  # One case has only the unseen label, and so no loss.
    logits, scores = score_random_logits(targets, 2, unseen_labels=["x"])
    known_auroc = metrics.roc_auc_score(targets[targets < 2], np.diff(logits)[targets < 2, 0])
    assert scores["auroc"] == pytest.approx(known_auroc * 2 / 3)
    assert scores["intervals"]["auroc"][0] < scores["auroc"] < scores["intervals"]["auroc"][1]
    assert "loss" not in scores["by_case"]["image_missing"]


@pytest.mark.parametrize("targets", [np.arange(50) % 10, np.eye(10, dtype=np.uint8)[np.arange(50) % 10]])
def test_chunks_do_not_change_the_scores(monkeypatch, targets):
    _, expected = score_random_logits(targets, 10)
    monkeypatch.setattr("muap_fast.evaluation.weighted_metrics.MAX_CHUNK_LOGITS", 70)
    _, actual = score_random_logits(targets, 10)
    assert (actual["loss"], actual["ece"]) == pytest.approx((expected["loss"], expected["ece"]))
