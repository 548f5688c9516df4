"""Formats scores as text for the console, the model card, sweeps and reports. This module does not import torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.dataset import format_name_list

BASELINE_NAMES = {"probe": "the probe", "tfidf": "TF-IDF", "majority": "the majority class"}
MAX_LISTED_LABELS = 8
SELECTION_WARNING = "Validation selected the weights, so its scores are too high to be an estimate:"


def format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def format_case_name(key: str) -> str:
    """Converts a key of `by_case`, such as "text_missing", to words."""
    return key.replace("_", " ")


def _format_metric(scores: Mapping[str, Any], metric: str) -> str:
    """Formats the value of `metric`, its interval if `scores` has one, and the sample count."""
    text = "undefined, as there is only one class" if scores[metric] is None else format_score(scores[metric])
    if interval := scores.get("intervals", {}).get(metric):
        text += f" [{interval[0]:.3f}, {interval[1]:.3f}]"
    return f"{text} (n={scores['samples']:,})"


def format_scores(scores: Mapping[str, Any], metric: str) -> str:
    """Formats `metric` over all samples and for each non-empty case, on one line."""
    case_texts = [
        f"{format_case_name(name)} {_format_metric(case_scores, metric)}"
        for name, case_scores in scores["by_case"].items()
        if case_scores["samples"]
    ]
    return f"{metric} {_format_metric(scores, metric)}: {', '.join(case_texts)}"


def format_overlap(overlap: Mapping[str, Any], metric: str) -> str:
    """Formats a non-empty result of `compute_overlap_scores` on one line."""
    line = f"Training saw {overlap['samples']:,} of these {overlap['of']:,} samples: {overlap['whole']:,} whole"
    if partial_match_count := overlap["samples"] - overlap["whole"]:
        line += f", {partial_match_count:,} by their image, text or group"
    unseen_scores = overlap.get("rest")
    if unseen_scores is None:
        return f"{line}."
    if not unseen_scores["samples"]:
        return f"{line}. So this is no test."
    return f"{line}. The rest: {format_scores(unseen_scores, metric)}"


def _describe_abstention(scores: Mapping[str, Any]) -> str:
    abstention = scores["abstention"]
    line = (
        f"Abstaining below a confidence of {abstention['min_confidence']:.3f} leaves {abstention['samples']:,} of "
        f"{scores['samples']:,} samples ({abstention['coverage']:.1%}) with a prediction"
    )
    if not abstention["samples"]:
        return f"{line}."
    low, high = abstention["interval"]
    return f"{line}, at a precision of {abstention['precision']:.3f} [{low:.3f}, {high:.3f}]."


def describe_details(scores: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each of a split's `scores` that only some tasks have."""
    if unseen_counts := scores.get("unseen_labels"):
        names = sorted(unseen_counts, key=lambda name: -unseen_counts[name])
        items = [f"{truncate_middle(name)} ({unseen_counts[name]:,})" for name in names]
        yield f"Labels that training never saw count as errors: {format_name_list(items, MAX_LISTED_LABELS)}."
    if "top5_accuracy" in scores:
        yield f"Top-5 accuracy {format_score(scores['top5_accuracy'])}."
    for name, pooled in scores.get("by_frequency", {}).items():
        yield (
            f"{name.capitalize()} classes ({pooled['classes']:,}): recall {format_score(pooled['recall'])}, "
            f"f1_macro {format_score(pooled['f1_macro'])} (n={pooled['samples']:,})."
        )
    if by_threshold := scores.get("by_threshold"):
        fitted, fixed = (format_score(by_threshold[name]["f1_macro"]) for name in ("fitted", "fixed"))
        yield f"f1_macro is {fitted} at the thresholds fitted on validation, and {fixed} at 0.5."
    if "abstention" in scores:
        yield _describe_abstention(scores)


def describe_estimate(metrics: Mapping[str, Any]) -> str:
    """Returns a sentence with the estimate in `metrics` and its interval, or with the reason why there is none."""
    metric = metrics["headline"]
    estimate = metrics["estimate"]
    if estimate["source"] is None:
        return f"No estimate of the {metric} on new samples: {estimate['reason']}."
    sample_count = estimate["samples"]
    if estimate["source"] == "test":
        title = f"Test {metric}"
        population = f"{sample_count:,} samples"
        procedure = ""
    else:
        title = f"Cross-fitted {metric}"
        population = f"{sample_count:,} validation samples"
        procedure = ", each predicted by weights that were selected without it"
    group_count = estimate.get("groups", sample_count)
    if group_count < sample_count:
        population += f" in {group_count:,} groups"
    if estimate["value"] is None:
        return f"{title} is undefined, as there is only one class in the {population}."
    value = format_score(estimate["value"])
    if interval := estimate["interval"]:
        value += f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})"
    return f"{title} {value}, on {population}{procedure}."


def describe_probe_result(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yields one sentence if the run compared its trained weights with the probe on the validation split."""
    probe = metrics.get("probe", {})
    if probe.get("won"):
        yield (
            "The probe did better on validation than the trained weights, so the adapter and its scores are the "
            "probe's. --method, or --no-probe-fallback, keeps the trained weights."
        )
    elif probe.get("validated_better"):
        yield (
            "The probe did better on validation than the trained weights. "
            f"The adapter and its scores are {metrics['method']}'s, as requested; --method probe gives the probe."
        )
    elif "won" in probe:
        yield "The trained weights did at least as well on validation as the probe, and are kept."


def describe_baseline_limits(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each baseline that was omitted, or was fitted on a subsample of the training split."""
    for name, title in BASELINE_NAMES.items():
        entry = metrics.get("baselines", {}).get(name, {})
        if entry.get("trained_on") != entry.get("of"):
            yield f"To save time, {title} saw {entry['trained_on']:,} of {entry['of']:,} samples."
        if reason := metrics.get("omitted_baselines", {}).get(name):
            yield f"Not compared with {title}: {reason}."
