"""Computes a split's scores from its logits, in the structure that metrics.json stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from muap_fast.data.dataset import Labels
from muap_fast.data.overlap import Overlap
from muap_fast.evaluation.abstention import compute_abstention_scores
from muap_fast.evaluation.calibration import compute_calibration_error, compute_probabilities, compute_reliability_bins
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.evaluation.intervals import compute_interval
from muap_fast.evaluation.per_class import compute_class_scores, compute_confusion, compute_frequency_scores
from muap_fast.evaluation.weighted_metrics import (
    compute_target_ranks,
    compute_weighted_metrics,
    find_correct_samples,
    iter_chunks,
    pad_classes,
    predict_multi_hot,
    to_multi_hot,
)
from muap_fast.modalities.modality import get_case_name, list_cases
from muap_fast.model.losses import compute_sample_losses

METRICS_WITH_INTERVALS = ("accuracy", "f1_macro", "auroc")
MANY_CLASSES = 10  # From this count on, scores include the top-5 accuracy, and common and rare classes apart.


@dataclass(frozen=True)
class ScoringContext:
    """What a split's scores depend on besides its logits and targets. Selection uses the defaults."""

    rule: DecisionRule | None = None  # None decides at 0.5, and never abstains.
    compared_rule: DecisionRule | None = None  # If it has thresholds, they are scored beside 0.5.
    rare_classes: Sequence[str] = ()
    unseen_labels: Sequence[str] = ()  # the classes of the targets that follow those of the logits


DEFAULT_CONTEXT = ScoringContext()


def get_primary_metric(labels: Labels) -> str:
    """Returns the name of the metric that a run reports first, which metrics.json stores as `headline`."""
    if labels.multilabel:
        return "f1_macro"
    return "auroc" if len(labels.names) == 2 else "accuracy"


def get_case_names(missing_mask: np.ndarray) -> list[str]:
    """Returns the name that files give to each case in `missing_mask` [samples]."""
    names = {case: get_case_name(case) for case in np.unique(missing_mask).tolist()}
    return [names[case] for case in missing_mask.tolist()]


def compute_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each sample's cross-entropy, float64 [samples]."""
    logit_tensor, target_tensor = torch.from_numpy(logits), torch.from_numpy(targets)
    chunks = [
        compute_sample_losses(logit_tensor[chunk].double(), target_tensor[chunk]) for chunk in iter_chunks(logits)
    ]
    return torch.cat(chunks).numpy()


def compute_margins(logits: np.ndarray, missing_mask: np.ndarray, rule: DecisionRule | None) -> np.ndarray:
    """Returns `logits` [samples, classes] minus the thresholds of `rule`, so that the predicted labels are positive."""
    if rule is None or not rule.thresholds:
        return logits
    cases, case_indices = np.unique(missing_mask, return_inverse=True)
    thresholds = rule.get_thresholds(get_case_names(cases)).astype(np.float64)
    return logits - np.log(thresholds / (1 - thresholds)).astype(np.float32)[case_indices]


def _compute_mean_loss(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Omits the labels that training never saw, whose loss is infinite. The result is empty if no others remain."""
    class_count = logits.shape[1]
    if targets.ndim == 2:
        targets = targets[:, :class_count]
    elif not (is_known := targets < class_count).all():
        logits, targets, weights = logits[is_known], targets[is_known], weights[is_known]
    return {"loss": float(np.average(compute_losses(logits, targets), weights=weights))} if weights.any() else {}


def _compute_metrics(margins: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[str, float | None]:
    metrics = compute_weighted_metrics(margins, targets, weights[None])
    return {name: None if np.isnan(value) else float(value) for name, (value,) in metrics.items()}


def compute_weighted_scores(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None, margins: np.ndarray | None = None
) -> dict[str, Any]:
    """Returns the sample count, the metrics and the loss under `weights` [samples].

    `margins`, from `compute_margins`, replace `logits` in deciding the labels. An undefined metric, such as the AUROC
    of one class, is None. `ece` is included only if `weights` is None.
    """
    sample_weights = np.ones(len(targets)) if weights is None else weights
    scores: dict[str, Any] = {"samples": round(sample_weights.sum())}
    scores |= _compute_metrics(logits if margins is None else margins, targets, sample_weights)
    if targets.ndim == 1 and logits.shape[1] >= MANY_CLASSES:
        scores["top5_accuracy"] = float(np.average(compute_target_ranks(logits, targets) < 5, weights=weights))
    scores |= _compute_mean_loss(logits, targets, sample_weights)
    if weights is None:
        scores["ece"] = compute_calibration_error(compute_reliability_bins(logits, targets))
    return scores


def _score_classes(margins: np.ndarray, targets: np.ndarray, labels: Labels, context: ScoringContext) -> dict[str, Any]:
    class_names = [*labels.names, *context.unseen_labels]
    is_target = to_multi_hot(targets, len(class_names))
    is_predicted = pad_classes(predict_multi_hot(margins, labels.multilabel), len(class_names))
    by_class = compute_class_scores(is_target, is_predicted, class_names)
    unseen_counts = {name: by_class.pop(name)["samples"] for name in context.unseen_labels}
    scores: dict[str, Any] = {"by_class": by_class}
    if any(unseen_counts.values()):
        scores["unseen_labels"] = {name: count for name, count in unseen_counts.items() if count}
    if context.rare_classes and len(labels.names) >= MANY_CLASSES:
        scores["by_frequency"] = compute_frequency_scores(by_class, context.rare_classes)
    return scores | compute_confusion(is_target, is_predicted, class_names, labels)


def compute_scores(
    logits: np.ndarray,
    targets: np.ndarray,
    missing_mask: np.ndarray,
    labels: Labels,
    resamples: int = 0,
    seed: int = 0,
    groups: np.ndarray | None = None,
    context: ScoringContext = DEFAULT_CONTEXT,
) -> dict[str, Any]:
    """Returns the scores of all samples, of each case in `missing_mask` [samples], and of each class.

    A case without samples has only its count. If `resamples` is positive, the overall scores and those by case
    include confidence intervals, for which `groups` [samples] are resampled. By default each sample is one group.
    """
    sample_groups = np.arange(len(targets)) if groups is None else groups
    rule = context.rule
    margins = compute_margins(logits, missing_mask, rule)

    def score_subset(selection: np.ndarray | slice) -> dict[str, Any]:
        subset_logits, subset_targets, subset_groups = logits[selection], targets[selection], sample_groups[selection]
        if not len(subset_targets):
            return {"samples": 0}
        subset_margins = subset_logits if margins is logits else margins[selection]
        scores = compute_weighted_scores(subset_logits, subset_targets, margins=subset_margins)
        if resamples:
            scores["intervals"] = {
                name: compute_interval(
                    name, subset_margins, subset_targets, subset_groups, resamples=resamples, seed=seed
                )
                for name in METRICS_WITH_INTERVALS
                if name in scores
            }
        if rule and rule.can_abstain:
            probabilities = compute_probabilities(subset_logits, labels.multilabel)
            _, confidences = rule.decide_labels(probabilities, get_case_names(missing_mask[selection]))
            is_correct = find_correct_samples(subset_margins, subset_targets)
            abstention = compute_abstention_scores(rule.find_abstentions(confidences), is_correct, subset_groups)
            scores["abstention"] = {"min_confidence": rule.min_confidence, **abstention}
        return scores

    scores = score_subset(slice(None))
    scores["by_case"] = {get_case_name(case): score_subset(missing_mask == case) for case in list_cases(missing_mask)}
    scores["reliability"] = compute_reliability_bins(logits, targets)
    if len(targets) and context.compared_rule and context.compared_rule.thresholds:
        fitted_margins = compute_margins(logits, missing_mask, context.compared_rule)
        scores["by_threshold"] = {
            name: {"samples": len(targets), **_compute_metrics(values, targets, np.ones(len(targets)))}
            for name, values in (("fixed", logits), ("fitted", fitted_margins))
        }
    return scores | _score_classes(margins, targets, labels, context)


def compute_overlap_scores(
    overlap: Overlap, score_samples: Callable[[np.ndarray], dict[str, Any]] | None
) -> dict[str, Any]:
    """Counts the samples in `overlap`. If there are any, the entry `rest` has the scores of the other samples.

    `score_samples` takes a bool mask [samples], and is None for a split without labels.
    """
    scores: dict[str, Any] = {
        "samples": int(overlap.is_seen.sum()),
        "whole": int(overlap.is_duplicate.sum()),
        "of": len(overlap.is_seen),
    }
    if score_samples and scores["samples"]:
        scores["rest"] = score_samples(~overlap.is_seen)
    return scores
