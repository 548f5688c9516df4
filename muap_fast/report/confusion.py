"""A run's confusion matrix, reduced to a size that a page can show."""

from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_CLASS_COUNT = 20
MERGED_CLASS_NAME = "all others"


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    counts: list[list[int]]  # [true class, predicted class]
    merged_class_count: int  # how many classes share the last row and column


def _select_most_confused(counts: np.ndarray) -> list[int]:
    """Returns the sorted indices of the classes in the largest off-diagonal cells of `counts` [classes, classes].

    Each cell contributes its true and its predicted class, so that the page shows both sides of a confusion.
    """
    error_counts = np.where(np.eye(len(counts), dtype=bool), -1, counts)
    cell_order = np.argsort(-error_counts, axis=None, kind="stable")
    class_pairs = np.column_stack(np.unravel_index(cell_order, counts.shape))
    distinct_classes = list(dict.fromkeys(class_pairs.ravel().tolist()))
    return sorted(distinct_classes[:MAX_CLASS_COUNT])


def build_confusion_matrix(scores: dict[str, Any]) -> ConfusionMatrix | None:
    """Returns the matrix in a split's `scores`, if any. Beyond MAX_CLASS_COUNT, the least confused classes merge."""
    if not scores.get("confusion"):
        return None
    class_names = list(scores["by_class"])
    counts = np.array(scores["confusion"])
    if len(class_names) <= MAX_CLASS_COUNT + 1:
        return ConfusionMatrix(class_names, counts.tolist(), 0)
    kept_indices = _select_most_confused(counts)
    merged_indices = np.full(len(class_names), MAX_CLASS_COUNT)
    merged_indices[kept_indices] = range(MAX_CLASS_COUNT)
    membership = np.eye(MAX_CLASS_COUNT + 1, dtype=int)[merged_indices]  # [classes, merged classes]
    return ConfusionMatrix(
        names=[*(class_names[index] for index in kept_indices), MERGED_CLASS_NAME],
        counts=(membership.T @ counts @ membership).tolist(),
        merged_class_count=len(class_names) - MAX_CLASS_COUNT,
    )
