"""Builds the tables of a study's scores, and its training curves."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from muap_fast.evaluation.descriptions import format_case_name
from muap_fast.modalities.modality import ALL_MODALITIES
from muap_fast.report.published import PublishedScore, find_published_score
from muap_fast.report.results import METRIC_TITLES, SELECTION_SUFFIX, RunResult, Study
from muap_fast.report.table import (
    CASE,
    CLASS,
    INPUTS,
    MODEL,
    SCORE_NAME,
    STEP,
    TEST_PATTERN,
    TEST_RATE,
    Entry,
    Table,
    merge_seeds,
)
from muap_fast.sweep.grid import format_value

PATTERN_LABELS = {modality.name: modality.name for modality in ALL_MODALITIES}
PATTERN_LABELS |= {"both": "text or image", "any": "one modality", "none": "nothing"}
BASELINE_LABELS = {"probe": "linear probe", "tfidf": "TF-IDF", "majority": "majority class"}
SECONDARY_METRIC_TITLES = {"f1_macro": "macro F1", "ece": "calibration error"}
THRESHOLD_LABELS = {"fixed": "0.5", "fitted": "fitted thresholds"}
CURVE_POINT_COUNT = 60


class _Score(NamedTuple):
    """One run's contribution to an entry."""

    name: str
    value: float | None  # a fraction, or None if it is undefined
    labels: dict[str, str]  # on the table's dimensions other than the study's axes and SCORE_NAME
    published: PublishedScore | None = None
    lower_is_better: bool = False
    is_ranked: bool = True


def _find_published(run: RunResult, split_name: str, scores: dict[str, Any], **changes: Any) -> PublishedScore | None:
    """Returns the paper's counterpart of `scores`, which `run` got with `changes` to its settings."""
    if split_name != "test" or run.has_probe_adapter:
        return None
    settings = run.settings | changes
    return find_published_score(
        run.metrics["benchmark"], settings, scores["samples"], run.stopped_early, run.uses_regions
    )


def _iter_primary_score(run: RunResult) -> Iterator[_Score]:
    yield _Score(run.primary_score_name, run.primary_score, {}, _find_published(run, run.split_name, run.scores))


def _iter_unseen_score(run: RunResult) -> Iterator[_Score]:
    value = run.overlap.get("rest", {}).get(run.primary_metric)
    yield _Score(run.format_score_name(run.split_name), value, {})


def _iter_probe_comparison(run: RunResult) -> Iterator[_Score]:
    yield _Score("runs in which the probe validated better", run.probe_validated_better, {}, is_ranked=False)


def _iter_case_scores(run: RunResult) -> Iterator[_Score]:
    source = run.estimate if run.is_cross_fitted else run.scores
    key = "value" if run.is_cross_fitted else run.primary_metric
    for case, scores in source.get("by_case", {}).items():
        yield _Score(run.primary_score_name, scores.get(key), {CASE: format_case_name(case)})


def _iter_class_scores(run: RunResult) -> Iterator[_Score]:
    for class_name, scores in run.scores.get("by_class", {}).items():
        yield _Score(run.format_score_name(run.split_name, "F1"), scores["f1"], {CLASS: class_name})


def _iter_detail_scores(run: RunResult) -> Iterator[_Score]:
    """Yields the scores that only some tasks have."""
    scores = run.scores
    values = {"top-5 accuracy": scores.get("top5_accuracy")}
    for name, pooled in scores.get("by_frequency", {}).items():
        values |= {f"recall of {name} classes": pooled["recall"], f"macro F1 of {name} classes": pooled["f1_macro"]}
    for name, threshold_scores in scores.get("by_threshold", {}).items():
        values[f"macro F1 at {THRESHOLD_LABELS[name]}"] = threshold_scores["f1_macro"]
    for name in ("coverage", "precision"):
        values[f"{name} with abstention"] = scores.get("abstention", {}).get(name)
    for title, value in values.items():
        yield _Score(run.format_score_name(run.split_name, title), value, {}, is_ranked=False)


def _iter_model_results(run: RunResult, key: str, is_only_run: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a label and the entry `key` of the metrics, for the trained model and then for each baseline.

    A baseline that is the trained model is skipped. A probe that replaced the prompts is skipped only if `is_only_run`,
    since a baseline's mean over seeds must include every seed.
    """
    yield "trained model", run.metrics.get(key, {})
    trained_method = "probe" if is_only_run and run.has_probe_adapter else run.settings["method"]
    for name, label in BASELINE_LABELS.items():
        result = run.metrics.get("baselines", {}).get(name, {}).get(key)
        if result and name != trained_method:
            yield label, result


def _iter_baseline_scores(run: RunResult, is_only_run: bool) -> Iterator[_Score]:
    if not run.metrics.get("baselines"):
        return
    result_key = "estimate" if run.is_cross_fitted else run.split_name
    score_key = "value" if run.is_cross_fitted else run.primary_metric
    for model, result in _iter_model_results(run, result_key, is_only_run):
        yield _Score(run.primary_score_name, result.get(score_key), {MODEL: model})
    if not is_only_run:
        return
    for model, scores in _iter_model_results(run, run.split_name, is_only_run):
        for metric, title in SECONDARY_METRIC_TITLES.items():
            if metric != run.primary_metric:
                name = run.format_score_name(run.split_name, title)
                yield _Score(name, scores.get(metric), {MODEL: model}, lower_is_better=metric == "ece")


def _iter_ablation_scores(run: RunResult, is_only_run: bool) -> Iterator[_Score]:
    """Yields the scores of the complete samples, with both modalities and without each one."""
    if "without" not in run.scores:
        return
    score_name = run.format_score_name(run.split_name)
    model_results = list(_iter_model_results(run, run.split_name, is_only_run))
    for model, split_scores in model_results if is_only_run else model_results[:1]:
        model_labels = {MODEL: model} if is_only_run else {}
        scores_by_inputs = {"with both": split_scores["by_case"]["complete"]}
        if run.has_extra_modalities:  # Every sample with two or more modalities is scored again.
            scores_by_inputs = {"as found": split_scores}
        scores_by_inputs |= {f"without {modality}": scores for modality, scores in split_scores["without"].items()}
        for inputs, scores in scores_by_inputs.items():
            yield _Score(score_name, scores[run.primary_metric], model_labels | {INPUTS: inputs})


def _iter_rate_scores(run: RunResult) -> Iterator[_Score]:
    for result in run.evaluation.get("results", ()):
        split_name = run.evaluation["split"]
        pattern = result["missing"]
        rate = result["missing_rate"]
        labels = {TEST_PATTERN: PATTERN_LABELS[pattern], TEST_RATE: format_value(rate)}
        published = _find_published(run, split_name, result, test_missing=pattern, test_missing_rate=rate)
        yield _Score(run.format_score_name(split_name), result[run.primary_metric], labels, published)


def _iter_drop_scores(run: RunResult) -> Iterator[_Score]:
    for pattern, drop in run.evaluation.get("mean_drop", {}).items():
        name = f"relative fall in {run.format_score_name(run.evaluation['split'])}"
        yield _Score(name, drop["relative"], {TEST_PATTERN: PATTERN_LABELS[pattern]}, lower_is_better=True)


def _collect_entries(study: Study, iter_scores: Callable[[RunResult], Iterable[_Score]]) -> list[Entry]:
    """Returns the defined scores that `iter_scores` yields for the runs of `study`, merged over seeds."""
    entries = []
    for run_labels, run in study.runs:
        for score in iter_scores(run):
            if score.value is None:
                continue
            labels = {SCORE_NAME: score.name} | score.labels
            ranking_group = None
            if score.is_ranked and SELECTION_SUFFIX not in score.name:
                task_labels = [label for dimension, label in labels.items() if dimension != MODEL]
                ranking_group = (run.task_key, run_labels.get("data version"), *task_labels)
            if not (study.only_run and MODEL in labels):  # A single run's labels don't describe its baselines.
                labels = run_labels | labels
            values = [100 * score.value]
            entries.append(Entry(labels, values, score.published, (run,), ranking_group, score.lower_is_better))
    return merge_seeds(entries)


def _collect_intervals(study: Study) -> list[Entry]:
    """Returns an entry for each run whose estimate has an interval."""
    entries = []
    for run_labels, run in study.runs:
        if run.estimate["interval"]:
            low, high = run.estimate["interval"]
            labels = run_labels | {"seed": str(run.settings["seed"]), SCORE_NAME: run.primary_score_name}
            entries.append(Entry(labels, [100 * run.estimate["value"]], interval=(100 * low, 100 * high)))
    return entries


def build_tables(study: Study) -> dict[str, Table]:
    """Returns the tables that have entries, by name."""
    is_only_run = study.only_run is not None
    last_axis = study.axes[-1] if study.axes else SCORE_NAME
    column_dimension = last_axis if len(study.axes) > 1 else SCORE_NAME
    collect = partial(_collect_entries, study)
    baselines = collect(partial(_iter_baseline_scores, is_only_run=is_only_run))
    ablations = collect(partial(_iter_ablation_scores, is_only_run=is_only_run))
    probe_comparisons = [] if is_only_run else collect(_iter_probe_comparison)
    tables = [
        Table("scores", "Scores", collect(_iter_primary_score), column_dimension, shows_costs=True),
        Table("intervals", "Each run's score with its 95% interval", _collect_intervals(study), SCORE_NAME),
        Table("baselines", "Beside simple baselines", baselines, SCORE_NAME if is_only_run else MODEL),
        Table("without", "Samples scored again without each modality", ablations, INPUTS),
        Table("unseen", "Scores without what training saw", collect(_iter_unseen_score), column_dimension),
        Table(
            "probe", "Where the probe validated better than the trained weights", probe_comparisons, column_dimension
        ),
        Table("rates", "Each adapter at other missing rates", collect(_iter_rate_scores), TEST_RATE),
        Table("drops", "Mean drop from one missing rate to the next", collect(_iter_drop_scores), TEST_PATTERN),
        Table("cases", "Scores by case", collect(_iter_case_scores), CASE),
        Table("details", "Further scores", collect(_iter_detail_scores), last_axis),
        Table("classes", "F1 by class", collect(_iter_class_scores), last_axis),
    ]
    return {table.name: table for table in tables if table.entries}


def _iter_mean_losses(log: list[dict[str, Any]]) -> Iterator[tuple[int, float]]:
    """Yields the last step and the mean task loss of consecutive windows of `log`."""
    window_size = max(1, len(log) // CURVE_POINT_COUNT)
    for end in range(window_size, len(log) + 1, window_size):
        losses = [record["task_loss"] for record in log[end - window_size : end] if record["task_loss"] is not None]
        if losses:
            yield end, sum(losses) / len(losses)


def build_curves(study: Study) -> tuple[Table, Table]:
    """Returns the task loss and the validation score, each with the dimension STEP."""
    loss_entries = []
    score_entries = []
    for labels, run in study.runs:
        log = run.read_log()
        for step, loss in _iter_mean_losses(log):
            loss_entries.append(Entry(labels | {SCORE_NAME: "task loss", STEP: str(step)}, [loss]))
        score_name = f"validation {METRIC_TITLES[run.primary_metric]}"
        for record in log:
            score = record.get(f"val_{run.primary_metric}")
            if score is not None:
                score_entries.append(Entry(labels | {SCORE_NAME: score_name, STEP: str(record["step"])}, [100 * score]))
    return (
        Table("loss", "Training loss", merge_seeds(loss_entries), STEP),
        Table("validation", "Validation score during training", merge_seeds(score_entries), STEP),
    )
