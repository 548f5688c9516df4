"""Per-class scores and confusions. `is_target` and `is_predicted` are bool [samples, classes].

scikit-learn returns the same numbers, but is more than 20 times slower on multi-label targets, and importing it would
add a second to `evaluate`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from muap_fast.data.dataset import Labels

MAX_MATRIX_CLASSES = 128
MAX_LISTED_ERRORS = 20


def compute_class_scores(
    is_target: np.ndarray, is_predicted: np.ndarray, class_names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Maps each class name to its support, precision, recall and F1.

    The three scores are None for a class that neither occurs nor is predicted.
    """
    true_positive_counts = (is_predicted & is_target).sum(0).tolist()
    prediction_counts = is_predicted.sum(0).tolist()
    target_counts = is_target.sum(0).tolist()
    return {
        name: _score_class(*counts)
        for name, *counts in zip(class_names, true_positive_counts, prediction_counts, target_counts, strict=True)
    }


def _score_class(true_positive_count: int, prediction_count: int, target_count: int) -> dict[str, Any]:
    if not prediction_count and not target_count:
        return {"samples": 0, "precision": None, "recall": None, "f1": None}
    return {
        "samples": target_count,
        "precision": true_positive_count / prediction_count if prediction_count else 0.0,
        "recall": true_positive_count / target_count if target_count else 0.0,
        "f1": 2 * true_positive_count / (prediction_count + target_count),
    }


def find_rare_classes(train_counts: Mapping[str, int]) -> list[str]:
    """Returns the classes that have fewer than half of the mean of `train_counts`, which has every class."""
    total_count = sum(train_counts.values())
    return [name for name, count in train_counts.items() if 2 * count * len(train_counts) < total_count]


def compute_frequency_scores(
    scores_by_class: Mapping[str, Mapping[str, Any]], rare_classes: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Pools the result of `compute_class_scores` over the common classes, and over `rare_classes`."""
    rare_names = set(rare_classes)

    def pool_scores(is_rare: bool) -> dict[str, Any]:
        classes = [scores for name, scores in scores_by_class.items() if (name in rare_names) == is_rare]
        sample_count = sum(scores["samples"] for scores in classes)
        true_positive_count = sum(round(scores["samples"] * (scores["recall"] or 0)) for scores in classes)
        f1_scores = [scores["f1"] for scores in classes if scores["f1"] is not None]
        return {
            "classes": len(classes),
            "samples": sample_count,
            "recall": true_positive_count / sample_count if sample_count else None,
            "f1_macro": sum(f1_scores) / len(f1_scores) if f1_scores else None,
        }

    return {"common": pool_scores(is_rare=False), "rare": pool_scores(is_rare=True)}


def _count_class_pairs(is_target: np.ndarray, is_predicted: np.ndarray) -> Any:
    """Returns a sparse COO array [target classes, predicted classes] of sample counts."""
    from scipy.sparse import csr_array

    return (csr_array(is_target).astype(int).T @ csr_array(is_predicted).astype(int)).tocoo()


def _list_frequent_errors(
    is_target: np.ndarray, is_predicted: np.ndarray, class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns the most frequent pairs of a false negative and a false positive in the same sample."""
    pairs = _count_class_pairs(is_target & ~is_predicted, is_predicted & ~is_target)
    order = np.lexsort((pairs.col, pairs.row, -pairs.data))
    return [
        {
            "truth": class_names[pairs.row[index]],
            "prediction": class_names[pairs.col[index]],
            "samples": int(pairs.data[index]),
        }
        for index in order[:MAX_LISTED_ERRORS]
    ]


def compute_confusion(
    is_target: np.ndarray, is_predicted: np.ndarray, class_names: Sequence[str], labels: Labels
) -> dict[str, Any]:
    """Returns the entries `confusion` and `mistakes` of a split's scores.

    `class_names` ends with any labels that training never saw, which the matrix omits. The matrix is None for a
    multi-label task, and for more than `MAX_MATRIX_CLASSES` classes.
    """
    matrix = None
    class_count = len(labels.names)
    if not labels.multilabel and class_count <= MAX_MATRIX_CLASSES:
        matrix = _count_class_pairs(is_target[:, :class_count], is_predicted[:, :class_count]).toarray().tolist()
    return {"confusion": matrix, "mistakes": _list_frequent_errors(is_target, is_predicted, class_names)}
