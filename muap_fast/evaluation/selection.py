"""Selects the best of several candidates on the validation split. A candidate is anything that produces logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from muap_fast.evaluation.cross_fit import CrossFit, Folds
from muap_fast.evaluation.scenarios import Scenarios, get_selection_score


@dataclass(frozen=True)
class Validation:
    """The validation result of one candidate, or of a selection among several.

    After a selection, `scores` belongs to the best candidate and `cross_fit` covers all of them. `cross_fit` is None
    if the split has no folds.
    """

    scores: dict[str, Any]
    cross_fit: CrossFit | None


def validate_logits(logits: np.ndarray, scenarios: Scenarios, folds: Folds | None) -> Validation:
    """Scores one candidate from its `logits` [scenarios, classes], which need to cover only the mixture."""
    return Validation(scenarios.compute_scores(logits), folds.score_candidate(logits) if folds else None)


def merge_cross_fits(first: CrossFit | None, second: CrossFit | None) -> CrossFit | None:
    """Returns the cross-fitted selection over both, or None if either is None. `second` wins a tie."""
    return first.merge(second) if first and second else None


def is_better(validation: Validation, other: Validation, metric: str) -> bool:
    """Returns whether `validation` has a strictly higher selection score under `metric` than `other`."""
    return get_selection_score(validation.scores, metric) > get_selection_score(other.scores, metric)


def select_best[T](candidates: Iterable[tuple[T, Validation]], metric: str) -> tuple[T, Validation]:
    """Returns the best of `candidates` under `metric`, and the result of the selection. The earlier one wins a tie.

    `candidates` is consumed lazily, and only the best so far is kept in memory.
    """
    remaining_candidates = iter(candidates)
    best_candidate, selection = next(remaining_candidates)
    for candidate, validation in remaining_candidates:
        best_scores = selection.scores
        if is_better(validation, selection, metric):
            best_candidate = candidate
            best_scores = validation.scores
        selection = Validation(best_scores, merge_cross_fits(validation.cross_fit, selection.cross_fit))
    return best_candidate, selection
