"""The scenarios in which a split is scored. A scenario is one sample in one missing case."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from muap_fast.data.dataset import Labels
from muap_fast.evaluation.metrics import (
    DEFAULT_CONTEXT,
    ScoringContext,
    compute_margins,
    compute_scores,
    compute_weighted_scores,
)
from muap_fast.modalities.modality import MODALITIES, Modality, count_present, is_removable


class ScenarioBlock(NamedTuple):
    """Consecutive scenarios in which no sample occurs twice, so that one pass of the model computes them."""

    missing_mask: np.ndarray  # [samples of the split]
    sample_indices: np.ndarray  # [scenarios of the block]


class Scenarios:
    """The ordered scenarios of one split. Arguments named `logits` are [scenarios, classes], in this order.

    1. Each sample in its case from `missing_mask` [samples].
    2. The samples from which `drawn_mask` [samples] removes a modality, in that case.
    3. For each of `modalities`, the samples that have it and another, without it, unless 2 already has that scenario.

    2 and 3 exist only if `drawn_mask` is given. 1 and 2 are the *mixture*: under `mixture_weights` their cases have
    the distribution that training draws from. `sample_indices` restricts all three to a subset of the split.
    """

    def __init__(
        self,
        labels: Labels,
        targets: np.ndarray | None,
        missing_mask: np.ndarray,
        drawn_mask: np.ndarray | None = None,
        sample_indices: np.ndarray | None = None,
        modalities: Sequence[Modality] = MODALITIES,
    ) -> None:
        if sample_indices is None:
            sample_indices = np.arange(len(missing_mask))
        self.labels = labels
        self.sample_count = len(sample_indices)
        self._sample_targets = targets
        self.mixture_blocks = [ScenarioBlock(missing_mask, sample_indices)]
        self.mixture_weights = np.ones(self.sample_count)  # [scenarios of the mixture]
        ablation_blocks = []

        self.modalities = modalities
        self._sample_mask = missing_mask
        cases = missing_mask[sample_indices]
        has_spare_modality = count_present(cases, modalities) > 1
        if drawn_mask is not None and has_spare_modality.any():
            is_drawn = has_spare_modality & (drawn_mask[sample_indices] != cases)
            self.mixture_blocks.append(ScenarioBlock(drawn_mask, sample_indices[is_drawn]))
            # Every sample is scored, with the weight of the fraction of its case that the draw leaves unchanged.
            sample_weights = 1 - np.bincount(cases, is_drawn)[cases] / np.bincount(cases)[cases]
            self.mixture_weights = np.concatenate([sample_weights, np.ones(is_drawn.sum())])
            for modality in modalities:
                is_ablated = is_removable(missing_mask, modality, modalities)
                ablated_mask = np.where(is_ablated, missing_mask | modality.bit, missing_mask)
                is_remaining = is_ablated & (drawn_mask != ablated_mask)
                ablation_blocks.append(ScenarioBlock(ablated_mask, sample_indices[is_remaining[sample_indices]]))

        self.blocks = self.mixture_blocks + ablation_blocks
        # Both are [scenarios].
        self.sample_indices = np.concatenate([block.sample_indices for block in self.blocks])
        self.missing_mask = np.concatenate([block.missing_mask[block.sample_indices] for block in self.blocks])

    @property
    def is_labeled(self) -> bool:
        return self._sample_targets is not None

    @property
    def targets(self) -> np.ndarray:
        """The target of each scenario, [scenarios] or [scenarios, classes]."""
        assert self._sample_targets is not None
        return self._sample_targets[self.sample_indices]

    def select_mixture(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the logits, the targets and the weights of the mixture's scenarios."""
        mixture_size = len(self.mixture_weights)
        return logits[:mixture_size], self.targets[:mixture_size], self.mixture_weights

    def score_samples(
        self,
        logits: np.ndarray,
        selection: np.ndarray | slice = slice(None),
        *,
        resamples: int = 0,
        seed: int = 0,
        groups: np.ndarray | None = None,
        context: ScoringContext = DEFAULT_CONTEXT,
    ) -> dict[str, Any]:
        """Scores the samples that `selection` indexes, each in its case from the constructor's `missing_mask`.

        `resamples`, `seed` and `groups` [samples] determine the confidence intervals, as in `compute_scores`.
        """
        count = self.sample_count
        return compute_scores(
            logits[:count][selection],
            self.targets[:count][selection],
            self.missing_mask[:count][selection],
            self.labels,
            resamples,
            seed,
            None if groups is None else groups[selection],
            context,
        )

    def compute_scores(
        self, logits: np.ndarray, context: ScoringContext = DEFAULT_CONTEXT, groups: np.ndarray | None = None
    ) -> dict[str, Any]:
        """Returns the split's entry in metrics.json. `without` is omitted if `logits` covers only the mixture."""
        scores = self.score_samples(logits, groups=groups, context=context)
        if len(self.blocks) > 1:
            margins = compute_margins(logits, self.missing_mask[: len(logits)], context.rule)
            mixture_margins = margins[: len(self.mixture_weights)]
            scores["mixture"] = compute_weighted_scores(*self.select_mixture(logits), mixture_margins)
            if len(logits) == len(self.sample_indices):
                scores["without"] = self._score_ablations(logits, margins)
        return scores

    def _score_ablations(self, logits: np.ndarray, margins: np.ndarray) -> dict[str, Any]:
        """Maps each modality's name to the scores, without it, of all samples that have it and another."""
        removed_bits = self.missing_mask ^ self._sample_mask[self.sample_indices]
        scores: dict[str, Any] = {}
        for modality in self.modalities:
            is_included = removed_bits == modality.bit
            if not is_included.any():
                continue
            targets = self.targets[is_included]
            scores[modality.name] = compute_weighted_scores(logits[is_included], targets, margins=margins[is_included])
        return scores


def get_selection_score(scores: dict[str, Any], metric: str) -> float:
    """Returns the value that selection maximizes: `metric` on the mixture, if `scores` has one.

    It is the negative loss if `metric` is "loss" or is undefined, as the AUROC of one class is.
    """
    scores = scores.get("mixture", scores)
    if metric == "loss" or scores[metric] is None:
        return -scores["loss"]
    return scores[metric]
