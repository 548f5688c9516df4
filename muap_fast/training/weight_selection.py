"""Selects the best of the weights that one model has at its validations."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from muap_fast.artifacts.checkpoint import Checkpoint
from muap_fast.evaluation.cross_fit import CrossFit
from muap_fast.evaluation.scenarios import get_selection_score
from muap_fast.evaluation.selection import merge_cross_fits
from muap_fast.model.trainables import Trainables
from muap_fast.runtime.console import logger
from muap_fast.training.messages import format_validation
from muap_fast.training.scoring import Scorer


@dataclass(frozen=True)
class ValidatedWeights:
    tensors: dict[str, Tensor]
    step: int
    scores: dict[str, Any]  # On the validation split.
    is_initial: bool  # Whether they are the weights of --init-from.


class WeightSelector:
    """Keeps the weights of `trainables` with the best `metric` under `scorer`. Without a scorer it keeps none."""

    def __init__(self, trainables: Trainables, scorer: Scorer | None, metric: str) -> None:
        self._trainables = trainables
        self._scorer = scorer
        self._metric = metric
        self._has_candidates = False
        self.best: ValidatedWeights | None = None
        # None without folds, and after resuming from a checkpoint that did not record its candidates.
        self.cross_fit: CrossFit | None = None

    def add_candidate(self, step: int, is_initial: bool = False) -> dict[str, Any]:
        """Validates the current weights, and returns their scores. The result is empty without a scorer."""
        if self._scorer is None:
            return {}
        validation = self._scorer.validate_weights()
        if self._has_candidates:
            self.cross_fit = merge_cross_fits(self.cross_fit, validation.cross_fit)
        else:
            self.cross_fit = validation.cross_fit
        self._has_candidates = True
        # On equal `metric`, prefer the later step. Validation loss is not a tie-breaker: overconfidence raises it at
        # equal accuracy.
        score = get_selection_score(validation.scores, self._metric)
        if self.best is None or score >= get_selection_score(self.best.scores, self._metric):
            self.best = ValidatedWeights(self._trainables.copy_tensors(), step, validation.scores, is_initial)
        logger.info(f"Step {step:,}, {format_validation(validation.scores, self._metric)}")
        return validation.scores

    def load_best_weights(self) -> None:
        if self.best:
            self._trainables.load_tensors(self.best.tensors)

    def export_state(self) -> dict[str, Any]:
        """Returns the fields `best`, `best_weights` and `cross_fit` of a `Checkpoint`."""
        cross_fit = self.cross_fit.to_tensors() if self.cross_fit else {}
        if self.best is None:
            return {"best": None, "best_weights": {}, "cross_fit": cross_fit}
        best: dict[str, Any] = {"step": self.best.step, "scores": self.best.scores}
        if self.best.is_initial:
            best["is_start"] = True
        return {"best": best, "best_weights": self.best.tensors, "cross_fit": cross_fit}

    def load_state(self, checkpoint: Checkpoint, validation_count: int) -> None:
        """Replaces all candidates with those of `checkpoint`, which followed `validation_count` scheduled ones."""
        self.best = None
        if best := checkpoint.best:
            is_initial = best.get("is_start", False)
            self.best = ValidatedWeights(checkpoint.best_weights, best["step"], best["scores"], is_initial)
        self.cross_fit = CrossFit.from_tensors(checkpoint.cross_fit) if checkpoint.cross_fit else None
        self._has_candidates = self.best is not None or validation_count > 0
