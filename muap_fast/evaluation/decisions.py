"""Converts probabilities to predictions: the labels, their confidence, the top-k classes and abstention.

An export's predict.py contains this module's source, so it imports only numpy and the standard library.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np

DEFAULT_THRESHOLD = 0.5
OTHER_CASES = "other"  # The key of `thresholds` for the cases that have no key of their own.
MAX_ARGMAX_PASSES = 64  # Up to this `top_k`, one argmax for each rank is faster than sorting.


class PredictionBatch(NamedTuple):
    """The predictions of consecutive samples, by column."""

    column_names: Sequence[str]  # of `columns`, and then of the columns of `probabilities`
    columns: list[Sequence[Any]]  # each [samples]
    probabilities: np.ndarray  # float32 [samples, classes], or [samples, 0] under `top_k`

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        for *values, probabilities in zip(*self.columns, self.probabilities, strict=True):
            yield dict(zip(self.column_names, values + probabilities.tolist(), strict=True))


def find_top_classes(probabilities: np.ndarray, top_k: int) -> np.ndarray:
    """Returns the indices [samples, top_k] of each row's largest `probabilities`. The lower index wins a tie."""
    if top_k > MAX_ARGMAX_PASSES:
        return np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
    remaining = probabilities.copy()
    class_indices = np.empty((len(remaining), top_k), np.intp)
    for rank in range(top_k):
        class_indices[:, rank] = remaining.argmax(1)
        remaining[np.arange(len(remaining)), class_indices[:, rank]] = -np.inf
    return class_indices


def _require_in_range(name: str, value: Any, value_type: type, maximum: float, expected: str) -> None:
    is_valid = isinstance(value, value_type) and not isinstance(value, bool) and 0 <= value <= maximum  # type: ignore[operator]
    if value is not None and not is_valid:
        raise ValueError(f"{name} must be {expected}, not {value!r}")


@dataclass(frozen=True)
class DecisionRule:
    """Decides among `labels`. `probabilities` are float32 [samples, classes], and `case_names` are [samples]."""

    labels: Sequence[str]
    multilabel: bool
    # For a multi-label task: by case name, the probability [classes] above which each label is predicted.
    thresholds: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # Pairs of a precision and the minimum confidence that reached it on validation, in ascending order.
    precision_curve: Sequence[Sequence[float]] = ()
    min_confidence: float = 0.0  # A sample with a lower confidence gets no prediction.
    top_k: int | None = None  # None gives each label's probability instead.

    def get_fitted_fields(self) -> dict[str, Any]:
        """Returns the keyword arguments that an adapter stores, without those that have their defaults."""
        names = ("thresholds", "precision_curve", "min_confidence")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def with_options(
        self, top_k: int | None = None, min_confidence: float | None = None, target_precision: float | None = None
    ) -> Self:
        """Returns a copy with the options that aren't None. Raises ValueError for an invalid one."""
        _require_in_range("top_k", top_k, Integral, np.inf, "a whole number of at least 0")
        _require_in_range("min_confidence", min_confidence, Real, 1, "a number from 0 to 1")
        _require_in_range("target_precision", target_precision, Real, 1, "a number from 0 to 1")
        if target_precision is not None:
            if min_confidence is not None:
                raise ValueError("give either min_confidence or target_precision")
            min_confidence = self.find_min_confidence(target_precision)
        changes: dict[str, Any] = {}
        if top_k is not None:
            changes["top_k"] = min(int(top_k), len(self.labels))
        if min_confidence is not None:
            changes["min_confidence"] = float(min_confidence)
        return replace(self, **changes) if changes else self

    def find_min_confidence(self, target_precision: float) -> float:
        """Returns the lowest confidence in `precision_curve` that reaches `target_precision`, or raises ValueError."""
        if not self.precision_curve:
            raise ValueError(
                "target_precision needs the precision on validation, which this adapter lacks: "
                "give min_confidence, or train again with a labeled validation split that has its classes"
            )
        for precision, min_confidence in self.precision_curve:
            if precision >= target_precision:
                return min_confidence
        raise ValueError(
            f"target_precision {target_precision:g} is above {self.max_precision:g}, "
            "the highest precision that the adapter's validation samples support"
        )

    @property
    def max_precision(self) -> float:
        return self.precision_curve[-1][0]

    @property
    def can_abstain(self) -> bool:
        return self.min_confidence > 0

    @cached_property
    def column_types(self) -> dict[str, type]:
        """The type of each column's values by its name, in order. `prediction` may also be None."""
        types: dict[str, type] = {"id": str, "prediction": list if self.multilabel else str, "case": str}
        types["confidence"] = float
        if self.can_abstain:
            types["abstained"] = bool
        if self.top_k is None:
            return types | {f"p_{label}": float for label in self.labels}
        for rank in range(1, self.top_k + 1):
            types |= {f"top{rank}_label": str, f"top{rank}_probability": float}
        return types

    @cached_property
    def _label_array(self) -> np.ndarray:
        return np.array(self.labels, object)

    @cached_property
    def _threshold_table(self) -> np.ndarray:
        """[cases + 1, classes]. The last row is for the cases that `thresholds` lacks."""
        other_thresholds = self.thresholds.get(OTHER_CASES, [DEFAULT_THRESHOLD] * len(self.labels))
        return np.array([*self.thresholds.values(), other_thresholds], np.float32)

    def get_thresholds(self, case_names: Sequence[str]) -> np.ndarray:
        """Returns each sample's thresholds, float32 [samples, classes]."""
        row_by_case = {name: index for index, name in enumerate(self.thresholds)}
        return self._threshold_table[[row_by_case.get(name, -1) for name in case_names]]

    def decide_labels(self, probabilities: np.ndarray, case_names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the predictions and their confidences, float32 [samples], without abstention.

        The predictions are class indices [samples] or, for a multi-label task, bool [samples, classes]. A confidence
        is the model's probability that the prediction is correct, and so a product over a multi-label task's labels.
        """
        if not self.multilabel:
            class_indices = probabilities.argmax(1)
            return class_indices, probabilities[np.arange(len(probabilities)), class_indices]
        is_predicted = probabilities > self.get_thresholds(case_names)
        # The product is in float64, which avoids slow subnormal numbers and the rounding error of many factors.
        confidences = np.where(is_predicted, probabilities, 1 - probabilities).prod(1, np.float64)
        return is_predicted, confidences.astype(np.float32)

    def find_abstentions(self, confidences: np.ndarray) -> np.ndarray:
        """Returns bool [samples] for the `confidences` [samples] of `decide_labels`."""
        return confidences.astype(np.float64) < self.min_confidence

    def _get_label_names(self, predictions: np.ndarray) -> list[Any]:
        if not self.multilabel:
            return self._label_array[predictions].tolist()
        sample_indices, class_indices = np.divmod(np.flatnonzero(predictions), len(self.labels))
        names = self._label_array[class_indices].tolist()
        offsets = np.searchsorted(sample_indices, np.arange(len(predictions) + 1)).tolist()
        return [names[start:end] for start, end in pairwise(offsets)]

    def make_batch(self, ids: Sequence[str], case_names: Sequence[str], probabilities: np.ndarray) -> PredictionBatch:
        """Returns the columns of `column_types`. `prediction` is None for a sample below `min_confidence`."""
        predictions, confidences = self.decide_labels(probabilities, case_names)
        label_names = self._get_label_names(predictions)
        columns = [ids, label_names, case_names, confidences.tolist()]
        if self.can_abstain:
            is_abstained = self.find_abstentions(confidences)
            for index in np.flatnonzero(is_abstained).tolist():
                label_names[index] = None
            columns.append(is_abstained.tolist())
        if self.top_k is not None:
            for class_indices in find_top_classes(probabilities, self.top_k).T:
                columns.append(self._label_array[class_indices].tolist())
                columns.append(probabilities[np.arange(len(probabilities)), class_indices].tolist())
            probabilities = probabilities[:, :0]
        return PredictionBatch(list(self.column_types), columns, probabilities)

    def make_rows(
        self, ids: Sequence[str], case_names: Sequence[str], probabilities: np.ndarray
    ) -> list[dict[str, Any]]:
        """Like `make_batch`, but returns one dict for each sample."""
        return list(self.make_batch(ids, case_names, probabilities).iter_rows())
