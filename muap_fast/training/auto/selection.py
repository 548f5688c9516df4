"""Chooses among the candidates of `--method auto`. A simpler candidate stays unless another is significantly better."""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np
from torch import Tensor

from muap_fast.evaluation.metrics import compute_losses
from muap_fast.evaluation.weighted_metrics import compute_weighted_metrics, iter_bootstrap_weights
from muap_fast.model.ensemble_head import MemberKind
from muap_fast.training.auto.held_out import HeldOutScores
from muap_fast.training.auto.mixing import compute_mixed_logits, fit_mixing_weights

RESAMPLE_COUNT = 200
CONFIDENCE_LEVEL = 0.95  # of a one-sided test
MIN_DIFFERENCE = 1e-5  # A smaller one may be rounding error.
MIN_SAMPLE_COUNT = 20  # Fewer held-out samples select nothing.
# The sets of members that compete, from the simplest on, with the suffix of a candidate's name.
SUFFIX_BY_KINDS: dict[tuple[MemberKind, ...], str] = {
    (): "",
    ("kernel", "names"): "+kernel",
    ("kernel", "names", "tfidf"): "+kernel+tfidf",
}


@dataclass(frozen=True, eq=False)
class Ensemble:
    """One candidate: a fit of the linear classifier, and the weights that mix it with some members."""

    is_adapted: bool  # whether it reads the features of the towers with LoRA
    member_kinds: tuple[MemberKind, ...]  # a key of `SUFFIX_BY_KINDS`
    inverse_strength: float  # a key of `HeldOutScores.linear_logits`
    mixing_weights: Tensor  # [cases, columns]
    logits: np.ndarray  # [scenarios, classes], for the scores that it was fitted on

    @property
    def name(self) -> str:
        linear_name = "lora" if self.is_adapted else "probe"
        return linear_name + SUFFIX_BY_KINDS[self.member_kinds]


def score_logits(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, metric: str) -> np.ndarray:
    """Returns `metric` for each row of `weights` [weightings, scenarios]. A loss is negated, so higher is better."""
    if metric == "loss":
        return -(weights @ compute_losses(logits, targets)) / weights.sum(1)
    return compute_weighted_metrics(logits, targets, weights)[metric]


def resample_differences(logits: np.ndarray, reference: np.ndarray, scores: HeldOutScores, metric: str) -> np.ndarray:
    """Returns the score of `logits` minus that of `reference` on `scores`, and then on each bootstrap resample of it.

    Resamples on which `metric` is undefined are omitted. If it is undefined on `scores` itself, the result is empty.
    """
    (used,) = np.nonzero(scores.weights)
    targets, weights = scores.targets[used], scores.weights[used]
    multiplicities = chain([np.ones((1, len(used)))], iter_bootstrap_weights(scores.groups[used], RESAMPLE_COUNT, 0))
    differences = np.concatenate(
        [
            score_logits(logits[used], targets, counts * weights, metric)
            - score_logits(reference[used], targets, counts * weights, metric)
            for counts in multiplicities
        ]
    )
    return differences[:0] if np.isnan(differences[0]) else differences[~np.isnan(differences)]


def compute_critical_value(scores: HeldOutScores, confidence_level: float) -> float:
    """Returns the bootstrap standard errors at which a difference on `scores` is significant, or else infinity.

    It is Student's quantile, because few groups understate the standard error. A group that has only the most common
    class doesn't count: any number of those can't show that a candidate separates the classes better.
    """
    from scipy.special import stdtrit  # Importing scipy would delay the start of every run.

    is_counted = scores.weights > 0
    if scores.targets.ndim == 1 and is_counted.any():
        classes, class_indices = np.unique(scores.targets, return_inverse=True)
        is_counted &= scores.targets != classes[np.bincount(class_indices, scores.weights).argmax()]
    group_count = len(np.unique(scores.groups[is_counted]))
    if group_count < 2:
        return math.inf
    return float(stdtrit(group_count - 1, confidence_level)) * math.sqrt(group_count / (group_count - 1))


def _is_significant(differences: np.ndarray, critical_value: float) -> bool:
    return len(differences) > 1 and differences[0] > max(MIN_DIFFERENCE, critical_value * differences[1:].std())


def is_significantly_better(challenger: Ensemble, incumbent: Ensemble, scores: HeldOutScores, metric: str) -> bool:
    """Requires a significant gain in `metric`, or one in the less noisy loss without any drop in `metric`."""
    critical_value = compute_critical_value(scores, CONFIDENCE_LEVEL)
    if scores.sample_count < MIN_SAMPLE_COUNT or math.isinf(critical_value):
        return False
    metric_differences = resample_differences(challenger.logits, incumbent.logits, scores, metric)
    if _is_significant(metric_differences, critical_value):
        return True
    if len(metric_differences) and metric_differences[0] < 0:
        return False
    return _is_significant(resample_differences(challenger.logits, incumbent.logits, scores, "loss"), critical_value)


def _select_inverse_strength(scores: HeldOutScores, metric: str) -> float:
    """Returns the first of the linear fits with the best `metric`, or the best loss if `metric` is undefined."""

    def get_score(inverse_strength: float) -> float:
        arguments = scores.linear_logits[inverse_strength].numpy(), scores.targets, scores.weights[None]
        (score,) = score_logits(*arguments, metric)
        return round(float(score_logits(*arguments, "loss")[0] if np.isnan(score) else score), 10)

    return max(scores.linear_logits, key=get_score)


def _fit_ensembles(
    scores: HeldOutScores, is_adapted: bool, metric: str, class_weights: Tensor | None
) -> list[Ensemble]:
    inverse_strength = _select_inverse_strength(scores, metric)
    ensembles = []
    for kinds in SUFFIX_BY_KINDS:
        mixing_weights = fit_mixing_weights(scores, inverse_strength, kinds, class_weights)
        logits = compute_mixed_logits(scores, inverse_strength, mixing_weights).numpy()
        ensembles.append(Ensemble(is_adapted, kinds, inverse_strength, mixing_weights, logits))
    return ensembles


def select_ensemble(
    frozen_scores: HeldOutScores, adapted_scores: HeldOutScores | None, metric: str, class_weights: Tensor | None
) -> tuple[Ensemble, list[Ensemble]]:
    """Returns the selected candidate, and all candidates from the simplest on.

    `adapted_scores` has the validation scenarios, which are also the leading ones of `frozen_scores`. Any others are
    out-of-fold scenarios of the training split, which only the candidates without LoRA can be compared on.
    """
    candidates = _fit_ensembles(frozen_scores, False, metric, class_weights)
    if adapted_scores is not None:
        candidates += _fit_ensembles(adapted_scores, True, metric, class_weights)
    selected = candidates[0]
    for challenger in candidates[1:]:
        scores = adapted_scores if challenger.is_adapted and adapted_scores is not None else frozen_scores
        if is_significantly_better(challenger, selected, scores, metric):
            selected = challenger
    return selected, candidates
