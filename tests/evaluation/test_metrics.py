"""Scores from logits, compared with torchmetrics and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score
from torchmetrics import functional as reference

from muap_fast.data.dataset import Labels
from muap_fast.evaluation.metrics import compute_scores, compute_weighted_scores


def draw_random_inputs(seed, class_count, multilabel=False, sample_count=90):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(sample_count, class_count)).round(1).astype(np.float32) + 0.01  # with ties
    targets = rng.integers(0, 2, logits.shape) if multilabel else rng.integers(0, class_count, sample_count)
    return logits, targets, rng.integers(0, 3, sample_count), Labels(tuple("abcde"[:class_count]), multilabel)


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_torchmetrics(seed):
    logits, targets, missing_mask, labels = draw_random_inputs(seed, 2)
    margins = torch.tensor(logits[:, 1] - logits[:, 0]).double().sigmoid()
    is_image_missing = missing_mask == 2
    scores = compute_scores(logits, targets, missing_mask, labels)
    assert scores["auroc"] == pytest.approx(reference.auroc(margins, torch.tensor(targets), "binary").item())
    expected = reference.auroc(margins[is_image_missing], torch.tensor(targets[is_image_missing]), "binary").item()
    assert scores["by_case"]["image_missing"]["auroc"] == pytest.approx(expected)

    logits, targets, missing_mask, labels = draw_random_inputs(seed, 5)
    scores = compute_scores(logits, targets, missing_mask, labels)
    tensors = (torch.tensor(logits), torch.tensor(targets))
    assert scores["accuracy"] == pytest.approx(reference.accuracy(*tensors, "multiclass", num_classes=5).item())
    for name, metric in (("precision", reference.precision), ("recall", reference.recall), ("f1", reference.f1_score)):
        expected = metric(*tensors, "multiclass", num_classes=5, average="none").tolist()
        assert [class_scores[name] for class_scores in scores["by_class"].values()] == pytest.approx(expected)

    logits, targets, missing_mask, labels = draw_random_inputs(seed, 4, multilabel=True)
    logits[:, 0] = -1
    targets[:, 0] = 0  # a label that never occurs
    expected = reference.f1_score(
        torch.tensor(logits[:, 1:]), torch.tensor(targets[:, 1:]), "multilabel", num_labels=3, average="macro"
    )
    assert compute_scores(logits, targets, missing_mask, labels)["f1_macro"] == pytest.approx(expected.item())


def test_perfect_macro_f1_ignores_classes_that_never_occur():
    targets = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]])
    labels = Labels(("a", "b", "c"), True)
    logits = targets * 2.0 - 1
    missing_mask = np.array([0, 0, 1, 2])
    scores = compute_scores(logits, targets, missing_mask, labels, resamples=50)
    assert [subset["f1_macro"] for subset in (scores, *scores["by_case"].values())] == [1] * 4
    low, high = scores["intervals"]["f1_macro"]
    assert low < 0.5 and high == 1
    assert scores["by_class"]["c"] == {"samples": 0, "precision": None, "recall": None, "f1": None}
    logits[3, 2] = 1
    assert compute_scores(logits, targets, missing_mask, labels)["f1_macro"] == pytest.approx(2 / 3)


def test_auroc_ranks_logits_whose_probabilities_saturate():
    logits = np.array([[0, 40], [0, 50]], np.float32)  # both probabilities round to 1
    assert compute_scores(logits, np.array([0, 1]), np.zeros(2), Labels(("0", "1"), False))["auroc"] == 1


def test_undefined_scores_are_none():
    logits, _, _, labels = draw_random_inputs(0, 2)
    scores = compute_scores(logits, np.ones(90, int), np.zeros(90), labels, resamples=10)
    assert scores["auroc"] is scores["intervals"]["auroc"] is None
    assert scores["by_case"]["text_missing"] == {"samples": 0}


def test_accuracy_interval_matches_normal_approximation():
    scores = compute_scores(*draw_random_inputs(0, 3, sample_count=20_000), resamples=1000)
    half_width = 1.96 * (scores["accuracy"] * (1 - scores["accuracy"]) / 20_000) ** 0.5
    assert scores["intervals"]["accuracy"] == pytest.approx(
        [scores["accuracy"] - half_width, scores["accuracy"] + half_width], abs=half_width / 7
    )


def test_duplicated_samples_in_one_group_do_not_narrow_interval():
    *arrays, labels = draw_random_inputs(0, 3)
    duplicated_scores = compute_scores(
        *(array.repeat(5, axis=0) for array in arrays), labels, 200, groups=np.arange(90).repeat(5)
    )
    assert duplicated_scores["intervals"]["accuracy"] == pytest.approx(
        compute_scores(*arrays, labels, 200)["intervals"]["accuracy"]
    )


def test_single_label_macro_f1_and_confusion_match_sklearn():
    logits, targets, missing_mask, labels = draw_random_inputs(0, 5)
    scores = compute_scores(logits, targets, missing_mask, labels)
    predictions = logits.argmax(1)
    weights = np.linspace(0, 2, 90)
    assert scores["f1_macro"] == pytest.approx(f1_score(targets, predictions, average="macro"))
    expected = f1_score(targets, predictions, average="macro", sample_weight=weights)
    assert compute_weighted_scores(logits, targets, weights)["f1_macro"] == pytest.approx(expected)
    matrix = confusion_matrix(targets, predictions)
    assert scores["confusion"] == matrix.tolist()
    np.fill_diagonal(matrix, 0)
    row, column = np.unravel_index(matrix.argmax(), matrix.shape)
    assert scores["mistakes"][0] == {"truth": "abcde"[row], "prediction": "abcde"[column], "samples": matrix.max()}


def test_confusion_matrix_is_omitted_for_many_classes_and_multilabel():
    labels = Labels(tuple(map(str, range(3000))), False)
    targets = np.r_[np.arange(30), 7]
    scores = compute_scores(np.eye(3000, dtype=np.float32)[targets + 2900], targets, np.zeros(31), labels)
    assert scores["confusion"] is None and len(scores["mistakes"]) == 20
    assert scores["mistakes"][0] == {"truth": "7", "prediction": "2907", "samples": 2}
    targets = np.array([[1, 1, 0], [1, 0, 0]])
    logits = np.array([[1.0, -1, 1], [-1, -1, -1]])
    scores = compute_scores(logits, targets, np.zeros(2), Labels(("a", "b", "c"), True))
    assert (scores["confusion"], scores["mistakes"]) == (None, [{"truth": "b", "prediction": "c", "samples": 1}])
