"""The summary that a run logs at its end: the estimate, the comparison with baselines, and warnings."""

from collections.abc import Iterator, Mapping
from typing import Any

from muap_fast.evaluation.descriptions import (
    BASELINE_NAMES,
    SELECTION_WARNING,
    describe_baseline_limits,
    describe_details,
    describe_estimate,
    describe_probe_result,
    format_case_name,
    format_overlap,
    format_score,
    format_scores,
)
from muap_fast.runtime.console import logger
from muap_fast.training.inputs import TrainingInputs

SECONDARY_METRICS = ("f1_macro", "ece")  # The table's columns after the primary metric and the cases.
MIN_COLUMN_WIDTH = len("0.000")
LOW_RECALL_THRESHOLD = 0.25
MIN_SAMPLES_FOR_RECALL = 3
MAX_LISTED_CLASSES = 8
MAX_CASE_COLUMNS = 3

ScoreRow = dict[str, float | None]  # One model's scores by column title.


def _select_cases(by_case: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of the largest cases that have samples, in their order."""
    largest = sorted(by_case, key=lambda name: -by_case[name]["samples"])[:MAX_CASE_COLUMNS]
    return {name: entry for name, entry in by_case.items() if name in largest and entry["samples"]}


def _get_test_row(scores: Mapping[str, Any], metric: str) -> ScoreRow:
    row = {metric: scores[metric]}
    present_cases = _select_cases(scores["by_case"])
    if len(present_cases) > 1:
        row |= {format_case_name(name): case_scores[metric] for name, case_scores in present_cases.items()}
    row |= {f"without {name}": ablation[metric] for name, ablation in scores.get("without", {}).items()}
    return row | {name: scores[name] for name in SECONDARY_METRICS if name != metric}


def _get_estimate_row(estimate: Mapping[str, Any], metric: str) -> ScoreRow:
    row = {metric: estimate["value"]}
    if len(estimate["by_case"]) > 1:
        row |= {format_case_name(name): entry["value"] for name, entry in _select_cases(estimate["by_case"]).items()}
    return row


def _format_table(rows_by_title: Mapping[str, ScoreRow]) -> Iterator[str]:
    column_titles = list(next(iter(rows_by_title.values())))
    column_widths = [max(MIN_COLUMN_WIDTH, len(title)) for title in column_titles]
    title_width = max(map(len, rows_by_title))

    def format_line(title: str, cells: list[str]) -> str:
        aligned_cells = [cell.rjust(width) for cell, width in zip(cells, column_widths, strict=True)]
        return "  ".join(["", title.ljust(title_width), *aligned_cells])

    yield format_line("", column_titles)
    for title, row in rows_by_title.items():
        yield format_line(title, [format_score(value) for value in row.values()])


def _format_better_baselines(model_score: float, baseline_rows: Mapping[str, ScoreRow], column: str) -> str:
    """Joins the baselines whose score in `column` exceeds `model_score` at the printed precision."""
    scores = {title: round(row[column] or 0.0, 3) for title, row in baseline_rows.items()}
    return " and ".join(f"{title} ({score:.3f})" for title, score in scores.items() if score > round(model_score, 3))


def _describe_better_baselines(
    model_row: ScoreRow, baseline_rows: Mapping[str, ScoreRow], metric: str
) -> Iterator[str]:
    """Names the baselines that outscore the model on all samples. If none does, names those that do in each case."""
    for column, score in model_row.items():
        if score is None or (column != metric and column in SECONDARY_METRICS):
            continue
        better_baselines = _format_better_baselines(score, baseline_rows, column)
        if not better_baselines:
            continue
        if column == metric:
            yield f"This model's {metric} of {score:.3f} is beaten by {better_baselines}."
            return
        yield f"{column.capitalize()}, this model's {metric} of {score:.3f} is beaten by {better_baselines}."


def _compare_with_baselines(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Compares the scores on the test split or, without one, the cross-fitted estimates."""
    metric = metrics["headline"]
    baselines = metrics.get("baselines", {})

    def get_row(entry: Mapping[str, Any]) -> ScoreRow:
        if "test" in metrics:
            return _get_test_row(entry["test"], metric)
        return _get_estimate_row(entry["estimate"], metric)

    baseline_rows = {
        title: get_row(baselines[name])
        for name, title in BASELINE_NAMES.items()
        if name in baselines and name != metrics["method"]
    }
    model_row = get_row(metrics)
    model_title = "this model (a probe)" if metrics.get("probe", {}).get("won") else "this model"
    yield from _format_table({model_title: model_row} | baseline_rows)
    yield from _describe_better_baselines(model_row, baseline_rows, metric)


def _format_leaderboard(metrics: Mapping[str, Any]) -> Iterator[str]:
    if "leaderboard" not in metrics:
        return
    yield f"Candidates by {metrics['metric']} on held-out samples, with 95% intervals of the difference from the probe:"
    for entry in metrics["leaderboard"]:
        difference = ""
        if entry["interval"]:
            low, high = entry["interval"]
            difference = f"{entry['difference']:+.3f} ({low:+.3f} to {high:+.3f})"
        elif entry["name"] != "probe":
            difference = "too few groups or classes"
        line = f"  {entry['name']:<18}  {format_score(entry['score'])}  {difference:<25}  n={entry['samples']:<7,}"
        line += f"  {entry['seconds']:7.1f} s"
        yield f"{line}  selected" if entry["selected"] else line


def _describe_validation(scores: Mapping[str, Any], metric: str) -> str:
    items = [format_scores(scores, metric)]
    for name, ablation in scores.get("without", {}).items():
        items.append(f"without {name} {format_score(ablation[metric])}")
    return f"{SELECTION_WARNING} {', '.join(items)}"


def _find_low_recall_classes(sample_counts: Mapping[str, int], recalled_counts: Mapping[str, int]) -> list[str]:
    """Returns the classes whose recall is below `LOW_RECALL_THRESHOLD`, lowest first.

    Classes with fewer than `MIN_SAMPLES_FOR_RECALL` samples are too small to judge individually, so they are pooled.
    """

    def has_low_recall(names: list[str]) -> bool:
        sample_count = sum(sample_counts[name] for name in names)
        recalled_count = sum(recalled_counts[name] for name in names)
        return sample_count >= MIN_SAMPLES_FOR_RECALL and recalled_count < LOW_RECALL_THRESHOLD * sample_count

    names = [name for name in sample_counts if has_low_recall([name])]
    small_classes = [name for name, count in sample_counts.items() if count < MIN_SAMPLES_FOR_RECALL]
    if has_low_recall(small_classes):
        names += [name for name in small_classes if not recalled_counts[name]]
    return sorted(names, key=lambda name: (recalled_counts[name] / sample_counts[name], -sample_counts[name]))


def _describe_low_recall(by_class: Mapping[str, Any], inputs: TrainingInputs) -> Iterator[str]:
    sample_counts = {name: scores["samples"] for name, scores in by_class.items() if scores["samples"]}
    recalled_counts = {name: round(by_class[name]["recall"] * count) for name, count in sample_counts.items()}
    names = _find_low_recall_classes(sample_counts, recalled_counts)
    if not names:
        return
    items = [f"{name} ({recalled_counts[name]:,} of {sample_counts[name]:,})" for name in names[:MAX_LISTED_CLASSES]]
    if len(names) > MAX_LISTED_CLASSES:
        items.append(f"and {len(names) - MAX_LISTED_CLASSES:,} more")
    line = f"Hardly ever found: {', '.join(items)}."
    has_rare_class = not set(names).isdisjoint(inputs.find_rare_classes())
    if has_rare_class and inputs.config.schedule.class_weight != "balanced":
        line += " Try --class-weight balanced."
    yield line


def _describe_overlaps(overlap_by_split: Mapping[str, Any], metric: str) -> Iterator[str]:
    for name, overlap in overlap_by_split.items():
        if not overlap["samples"]:
            continue
        line = f"Overlap in {name}. {format_overlap(overlap, metric)}"
        if name == "val" and overlap.get("rest", {}).get("samples"):
            line += ". These samples selected the weights, so that is no estimate."
        yield line


def _describe_decisions(inputs: TrainingInputs, metrics: Mapping[str, Any]) -> Iterator[str]:
    scoring = inputs.config.scoring
    if "by_threshold" in metrics.get("val", {}):
        thresholds = "thresholds fitted on validation" if scoring.fit_thresholds else "a threshold of 0.5"
        yield f"The adapter and the scores decide each label at {thresholds}."
    if scoring.target_precision is None:
        return
    if scoring.target_precision > metrics["max_precision"]:
        yield (
            f"Validation doesn't support a precision of {scoring.target_precision:g}, so the adapter aims for "
            f"{metrics['max_precision']:g}, the highest that it supports. More validation samples can raise that."
        )
    elif "abstention" not in metrics["val"]:
        yield f"Validation reaches a precision of {scoring.target_precision:g} without abstaining."


def _iter_summary_lines(inputs: TrainingInputs, metrics: Mapping[str, Any], has_initial_weights: bool) -> Iterator[str]:
    metric = metrics["headline"]
    split_name = "test" if "test" in metrics else "val"
    if has_initial_weights:
        yield "Nothing did as well on validation as the starting weights, so the adapter holds those."
    yield from describe_probe_result(metrics)
    yield from _format_leaderboard(metrics)
    if metrics["temperature"] != 1:
        yield f"Probabilities are calibrated on validation, with a temperature of {metrics['temperature']:.2f}."
    yield from _describe_decisions(inputs, metrics)
    if split_name == "val" and "val" in metrics:
        yield _describe_validation(metrics["val"], metric)
        yield from (f"  {line}" for line in describe_details(metrics["val"]))
    yield describe_estimate(metrics)
    if metrics["estimate"]["source"]:
        yield from _compare_with_baselines(metrics)
        yield from describe_baseline_limits(metrics)
    if split_name == "test":
        yield from describe_details(metrics["test"])
    if split_name in metrics:
        yield from _describe_low_recall(metrics[split_name]["by_class"], inputs)
    yield from _describe_overlaps(metrics["overlap"], metric)


def log_summary(inputs: TrainingInputs, metrics: Mapping[str, Any], has_initial_weights: bool) -> None:
    """Logs the summary of `metrics`. `has_initial_weights` is whether selection kept the weights of --init-from."""
    for line in _iter_summary_lines(inputs, metrics, has_initial_weights):
        logger.info(line)
