"""Cross-fitted selection: estimates how a selected candidate scores on samples that took no part in the selection.

The validation split is divided into folds. Each fold is predicted by the candidate that scores best on the other folds.
Only each fold's best candidate so far is kept, so the state does not grow with the number of candidates.
Decision thresholds are cross-fitted too: a fold's logits are stored minus the thresholds that the other folds give.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from muap_fast.data.hashes import hash_with_salt
from muap_fast.evaluation.metrics import compute_losses
from muap_fast.evaluation.rule_fitting import build_threshold_fitter
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.weighted_metrics import compute_weighted_metrics, divide_or_fill

MAX_FOLD_COUNT = 10
SCORE_DECIMALS = 10  # Equal scores must tie, regardless of the rounding error in their weighted sums.


@dataclass(frozen=True, eq=False)
class CrossFit:
    """The state of a cross-fitted selection among `candidate_count` candidates."""

    selection_scores: np.ndarray  # [samples]: the best selection score on the samples outside each sample's fold
    logits: np.ndarray  # [samples, classes]: each sample's logits from the candidate with that score
    candidate_count: int

    def merge(self, other: "CrossFit") -> "CrossFit":
        """Returns the selection among the candidates of both. `other` wins a tie."""
        prefers_other = other.selection_scores >= self.selection_scores
        return CrossFit(
            selection_scores=np.maximum(self.selection_scores, other.selection_scores),
            logits=np.where(prefers_other[:, None], other.logits, self.logits),
            candidate_count=self.candidate_count + other.candidate_count,
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Returns the state under the keys that checkpoints store."""
        return {
            "merits": torch.tensor(self.selection_scores),
            "logits": torch.tensor(self.logits),
            "candidate_count": torch.tensor(self.candidate_count),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(tensors["merits"].numpy(), tensors["logits"].numpy(), int(tensors["candidate_count"]))


def assign_folds(groups: np.ndarray, strata: np.ndarray, fold_count: int) -> np.ndarray:
    """Returns each sample's fold index, [samples]. No group is divided, and each stratum's groups are spread evenly."""
    _, first_sample_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    hashes = hash_with_salt(first_sample_indices.astype(np.uint64), "folds")
    group_order = np.lexsort((hashes, strata[first_sample_indices]))
    return (group_order.argsort() % fold_count)[group_indices]


def _convert_to_ranks(logits: np.ndarray) -> np.ndarray:
    """Replaces binary `logits` [samples, 2] with their normalized ranks.

    The AUROC is computed over all folds together, which requires a scale that every candidate shares.
    """
    _, indices, counts = np.unique(logits[:, 1] - logits[:, 0], return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[indices] / len(logits)
    return np.stack([1 - ranks, ranks], 1).astype(np.float32)


def _rescale_strata(weights: np.ndarray, strata: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Scales `weights` [scenarios] so that stratum i of `strata` [scenarios] sums to `totals[i]`."""
    return divide_or_fill(weights * totals[strata], np.bincount(strata, weights)[strata], 0.0)


class Folds:
    """The folds of a validation split whose `groups` [samples] has at least two values. Selection uses `metric`.

    `fits_thresholds` is whether the run decides a multi-label task at fitted thresholds.
    """

    def __init__(
        self,
        scenarios: Scenarios,
        groups: np.ndarray,
        metric: str,
        train_targets: np.ndarray,
        fits_thresholds: bool = False,
    ) -> None:
        self._fits_thresholds = fits_thresholds and scenarios.labels.multilabel
        self._scenarios = scenarios
        self._metric = metric
        mixture_size = len(scenarios.mixture_weights)
        targets = scenarios.targets[:mixture_size]
        # Each class is scaled to its frequency in `train_targets`. Its frequency in the other folds, or in the entire
        # split, depends on the labels of the held-out fold, and would bias the estimate down or up.
        if targets.ndim == 2:
            strata = np.zeros(mixture_size, int)
            train_counts = np.ones(1)
        else:
            strata = targets
            train_counts = np.bincount(train_targets, minlength=strata.max() + 1) + 0.5
        self._fold_indices = assign_folds(groups, strata[: scenarios.sample_count], MAX_FOLD_COUNT)  # [samples]
        self.scenario_folds = self._fold_indices[scenarios.sample_indices[:mixture_size]]  # [scenarios of the mixture]
        # [folds, scenarios of the mixture]. The weights of a fold's own scenarios are zero.
        self._weights = np.array(
            [
                _rescale_strata(scenarios.mixture_weights * (self.scenario_folds != fold), strata, train_counts)
                for fold in range(self._fold_indices.max() + 1)
            ]
        )

    def _compute_selection_scores(self, logits: np.ndarray) -> np.ndarray:
        """Returns the score outside each fold, [folds]. It is defined as in `get_selection_score`."""
        mixture_logits, targets, _ = self._scenarios.select_mixture(logits)
        negative_losses = -(self._weights * compute_losses(mixture_logits, targets)).sum(1) / self._weights.sum(1)
        if self._metric == "loss":
            return negative_losses
        scores = compute_weighted_metrics(mixture_logits, targets, self._weights)[self._metric]
        return np.where(np.isnan(scores), negative_losses, scores)

    def subtract_thresholds(self, logits: np.ndarray, fold_indices: Iterable[int]) -> np.ndarray:
        """Returns the mixture's `logits`, in each of `fold_indices` minus the thresholds that the other folds give."""
        margins = logits[: len(self.scenario_folds)].astype(np.float32)
        if self._fits_thresholds:
            fitter, cases = build_threshold_fitter(self._scenarios, logits)
            case_indices = cases.searchsorted(self._scenarios.missing_mask[: len(margins)])
            for fold_index in fold_indices:
                is_in_fold = self.scenario_folds == fold_index
                margins[is_in_fold] -= fitter.fit_thresholds(is_in_fold)[case_indices[is_in_fold]]
        return margins

    def score_candidate(self, logits: np.ndarray, are_margins: bool = False) -> CrossFit:
        """Returns the selection whose only candidate has these `logits` [scenarios, classes].

        `are_margins` is whether they already come from `subtract_thresholds`.
        """
        selection_scores = self._compute_selection_scores(logits).round(SCORE_DECIMALS)
        margins = self.subtract_thresholds(logits, () if are_margins else range(len(self._weights)))
        sample_logits = margins[: self._scenarios.sample_count]
        if not self._scenarios.labels.multilabel and logits.shape[1] == 2:
            sample_logits = _convert_to_ranks(sample_logits)
        return CrossFit(selection_scores[self._fold_indices], sample_logits, candidate_count=1)
