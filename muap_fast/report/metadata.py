"""What a report states about its runs, other than their scores."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

from muap_fast.config.data import MissingOptions
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.evaluation.descriptions import describe_baseline_limits, describe_estimate
from muap_fast.report.paths import shorten_paths
from muap_fast.report.results import SELECTION_SUFFIX, RunResult
from muap_fast.sweep.grid import format_value

DEMO_BACKBONE_TITLE = "the demo's untrained ViLT"


def _join_distinct(values: Iterable[str]) -> str:
    return ", ".join(shorten_paths(list(values)).values())


def _describe_missing_pattern(run: RunResult, split_name: str) -> str:
    pattern, rate = MissingOptions.from_known_settings(run.settings).get_spec(split_name)
    if pattern == "auto" and split_name == "train":
        return "auto"
    return f"{pattern} {rate:g}" if rate else "as found"


def _get_backbone_name(run: RunResult) -> str:
    name = run.settings["backbone"]
    if any(run.settings[setting] for setting in ENCODER_SETTINGS):
        return " and ".join(shorten_paths([run.settings[setting] or name for setting in ENCODER_SETTINGS]).values())
    return DEMO_BACKBONE_TITLE if not name or name.endswith("demo/backbone") else name


def summarize_runs(runs: list[RunResult]) -> dict[str, str]:
    """Returns the fields at the top of the page, by title."""
    return {
        "Runs": str(len(runs)),
        "Data": _join_distinct(f"{run.data_name} ({run.scores.get('samples', 0):,} scored samples)" for run in runs),
        "Backbone": _join_distinct(map(_get_backbone_name, runs)),
        "Missing in training": _join_distinct(_describe_missing_pattern(run, "train") for run in runs),
        "Missing in scoring": _join_distinct(_describe_missing_pattern(run, run.split_name) for run in runs),
        "Seeds": _join_distinct(str(run.settings["seed"]) for run in runs),
        "Compute": _join_distinct(run.metrics["compute"] for run in runs),
        "Training time": str(timedelta(seconds=round(sum(run.training_seconds for run in runs)))),
    }


def summarize_settings(runs: list[RunResult]) -> dict[str, str]:
    """Returns the distinct values of each setting among `runs`."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return {name: _join_distinct(format_value(run.settings.get(name)) for run in runs) for name in names}


def describe_origin(runs: list[RunResult]) -> str:
    """Returns the data and backbones of `runs`. Each table and chart has this text, since users copy them elsewhere."""
    data_names = _join_distinct(run.data_name for run in runs)
    backbone_names = _join_distinct(map(_get_backbone_name, runs))
    return f"Data: {data_names}. Backbone: {backbone_names}."


def _iter_probe_warnings(runs: list[RunResult]) -> Iterator[str]:
    replaced_count = sum(run.has_probe_adapter for run in runs)
    if replaced_count and len(runs) == 1:
        yield (
            "The adapter and its scores are the probe's, since it validated better than the trained weights. "
            "The trainable weights, time and curves are those of training the prompts."
        )
    elif replaced_count:
        yield f"Runs whose scores are the probe's, since it validated better than their prompts: {replaced_count}."
    kept_count = sum(1 for run in runs if run.probe_validated_better and not run.has_probe_adapter)
    if kept_count:
        yield f"Runs that kept their prompts, although the probe validated better: {kept_count}."


def iter_warnings(runs: list[RunResult], problem_count: int) -> Iterator[str]:
    """Yields what limits the scores of `runs`. `problem_count` is the number of failed or unfinished runs."""
    if any(run.is_demo for run in runs):
        yield "These are demo runs, on generated data. They say nothing about the methods or the papers."
    if stopped_count := sum(run.stopped_early for run in runs):
        yield f"Runs stopped early by max_steps: {stopped_count}."
    overlap_shares = [run.overlap["samples"] / run.overlap["of"] for run in runs if run.overlap.get("samples")]
    if overlap_shares:
        yield (
            f"Runs whose training saw some scored samples: {len(overlap_shares)}, "
            f"and up to {max(overlap_shares):.1%} of them."
        )
    yield from _iter_probe_warnings(runs)
    if any(run.split_name == "val" and run.scores for run in runs):
        yield f"Scores marked {SELECTION_SUFFIX} are from the samples that selected the weights, and are too high."
    yield from dict.fromkeys(describe_estimate(run.metrics) for run in runs if not run.has_estimate)
    yield from dict.fromkeys(sentence for run in runs for sentence in describe_baseline_limits(run.metrics))
    if problem_count:
        yield f"Runs that failed or aren't finished: {problem_count}."
