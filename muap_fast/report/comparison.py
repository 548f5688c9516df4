"""Compares each run with a baseline on the same samples: the difference in score, with a paired bootstrap interval."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.data.hashes import hash_strings
from muap_fast.errors import ArtifactError
from muap_fast.evaluation.intervals import CROSS_FIT_VARIANCE_FACTOR
from muap_fast.evaluation.weighted_metrics import compute_bootstrap_metrics
from muap_fast.report.results import VERSION_AXES, LabeledRun, RunResult, Study
from muap_fast.report.scored_samples import load_cross_fitted_logits, load_scored_samples
from muap_fast.report.table import SCORE_NAME, Entry, Table, format_label
from muap_fast.storage.escaping import strip_escapes
from muap_fast.sweep.grid import find_baseline

RESAMPLE_COUNT = 2000
MIN_GROUP_COUNT = 10  # Fewer groups give far too narrow an interval, and one gives a point.
MAX_LISTED_RUNS = 3  # in one notice
# Both runs of a pair have the same label on these axes, unless the baseline is a label of that axis.
ALWAYS_MATCHED_AXES = ("data", "backbone", *ENCODER_SETTINGS, "method", *VERSION_AXES)


class IncomparableRunsError(ArtifactError):
    """A run has no baseline, or its score doesn't measure the same thing as the baseline's."""


@dataclass(frozen=True, eq=False)
class _Bootstrap:
    sample_hash: int  # of the samples' ids, texts, labels and groups
    image_hash: int | None  # None if the run read region features instead of images
    case_hash: int
    scores: np.ndarray  # [resamples]


class _Difference(NamedTuple):
    """A run's score minus its baseline's, in percentage points."""

    measured: float
    resampled: np.ndarray  # [resamples]


class Comparison(NamedTuple):
    table: Table | None  # None if no run could be compared
    notices: list[str]  # why runs are missing from the table


def _hash_columns(*columns: object) -> int:
    return int(hash_strings([repr(columns)])[0])


def _compute_bootstrap(run: RunResult) -> _Bootstrap:
    """The samples' hash seeds the resampling, so all runs that were scored on those samples get the same resamples."""
    samples = load_scored_samples(run)
    if len(np.unique(samples.groups)) < MIN_GROUP_COUNT:
        raise IncomparableRunsError(f"the samples form fewer than {MIN_GROUP_COUNT} groups, too few to resample")
    ids = [strip_escapes(sample_id) for sample_id in samples.ids]
    labels = [strip_escapes(label) for label in samples.labels]
    sample_hash = _hash_columns(ids, tuple(samples.text_hashes), labels, samples.groups.tolist())
    logits = load_cross_fitted_logits(run, samples) if run.is_cross_fitted else samples.logits
    metrics = compute_bootstrap_metrics(logits, samples.targets, samples.groups, RESAMPLE_COUNT, sample_hash)
    return _Bootstrap(
        sample_hash=sample_hash,
        image_hash=None if run.settings["region_features"] else _hash_columns(samples.image_hashes),
        case_hash=_hash_columns(samples.case_names),
        scores=metrics[run.primary_metric],
    )


def _compute_difference(run: RunResult, baseline: RunResult, cache: dict[Path, _Bootstrap]) -> _Difference:
    """Subtracts the score of `baseline` from that of `run`. `cache` keeps each run's bootstrap, by directory."""
    if not (run.has_estimate and baseline.has_estimate):
        raise IncomparableRunsError(
            "a score that selected the weights is no estimate (train with a test split, --test)"
        )
    if run.primary_score_name != baseline.primary_score_name:
        raise IncomparableRunsError("the baseline has another kind of score")
    for result in (run, baseline):
        if result.directory not in cache:
            cache[result.directory] = _compute_bootstrap(result)
    run_bootstrap = cache[run.directory]
    baseline_bootstrap = cache[baseline.directory]
    known_image_hashes = {run_bootstrap.image_hash, baseline_bootstrap.image_hash} - {None}
    if run_bootstrap.sample_hash != baseline_bootstrap.sample_hash or len(known_image_hashes) > 1:
        raise IncomparableRunsError("the baseline was scored on other samples, or grouped them otherwise")
    if run_bootstrap.case_hash != baseline_bootstrap.case_hash:
        raise IncomparableRunsError("the baseline's samples lacked other modalities")

    assert run.primary_score is not None and baseline.primary_score is not None
    measured = run.primary_score - baseline.primary_score
    resampled = run_bootstrap.scores - baseline_bootstrap.scores
    if run.is_cross_fitted:
        resampled = measured + (resampled - measured) * CROSS_FIT_VARIANCE_FACTOR**0.5
    return _Difference(100 * measured, 100 * resampled)


def compute_interval_over_seeds(differences: np.ndarray) -> tuple[float, float]:
    """Returns the 95% interval of the mean of `differences` [seeds, resamples], resampling the seeds too."""
    seed_count, resample_count = differences.shape
    seed_indices = np.random.default_rng(0).integers(seed_count, size=differences.shape)
    means = differences[seed_indices, np.arange(resample_count)].mean(0)
    low, high = np.nanpercentile(means, [2.5, 97.5]).tolist()
    return low, high


def _resolve_baseline(study: Study, name: str) -> tuple[str, str]:
    """Returns the axis and the label that `name` refers to. It may be a full path, of which the label is the end."""
    labels_by_axis = {axis: [labels[axis] for labels, _ in study.runs] for axis in study.axes}
    for axis, labels in labels_by_axis.items():
        if name.startswith(("/", f"{axis}=/")):
            suffixes = [label for label in labels if name.endswith(f"/{label}")]
            if suffixes:
                return axis, max(suffixes, key=len)
    return find_baseline(name, labels_by_axis)


def _select_matched_axes(other_axes: Sequence[str], baseline_runs: Sequence[LabeledRun]) -> list[str]:
    """Returns those of `other_axes` on which a run and its baseline must have the same label.

    An axis on which `baseline_runs` agree isn't matched: a probe has one prompt length, and is the baseline of all.
    """
    return [
        axis
        for axis in other_axes
        if axis in ALWAYS_MATCHED_AXES or len({labels[axis] for labels, _ in baseline_runs}) > 1
    ]


def _describe_skipped_runs(baseline_label: str, run_names_by_cause: Mapping[str, list[str]]) -> list[str]:
    notices = []
    for cause, run_names in run_names_by_cause.items():
        notice = f"Not compared with {baseline_label}, as {cause}: {'; '.join(run_names[:MAX_LISTED_RUNS])}"
        if len(run_names) > MAX_LISTED_RUNS:
            notice += f" and {len(run_names) - MAX_LISTED_RUNS} more"
        notices.append(notice)
    return notices


def _build_entry(labels: dict[str, str], differences: Sequence[_Difference]) -> Entry:
    interval = compute_interval_over_seeds(np.stack([difference.resampled for difference in differences]))
    return Entry(labels, [difference.measured for difference in differences], interval=interval, is_difference=True)


def _describe_procedure(entries: Sequence[Entry], fixed_labels: Sequence[str]) -> tuple[str, ...]:
    """Returns the table's notes. `fixed_labels` are the baseline's labels on the axes that aren't matched."""
    resampling = f"The 95% interval is from {RESAMPLE_COUNT:,} bootstrap resamples of the samples, in whole groups"
    if any(len(entry.values) > 1 for entry in entries):
        resampling += ", and of the seeds."
    else:
        resampling += ". It doesn't show how much another seed would differ."
    notes = [
        "Each run is paired with the baseline's of the same seed, whose samples and missing cases are the same.",
        resampling,
        "* marks an interval that excludes zero.",
    ]
    if fixed_labels:
        notes.append(f"The baseline is always that with {', '.join(fixed_labels)}.")
    return tuple(notes)


def compare_with_baseline(study: Study, baseline_name: str) -> Comparison:
    """Compares the runs of `study` that have the label `baseline_name` with all its other runs."""
    baseline_axis, baseline_label = _resolve_baseline(study, baseline_name)
    scored_runs = [labeled for labeled in study.runs if labeled.run.primary_score is not None]
    baseline_runs = [labeled for labeled in scored_runs if labeled.labels[baseline_axis] == baseline_label]
    other_runs = [labeled for labeled in scored_runs if labeled.labels[baseline_axis] != baseline_label]
    other_axes = [axis for axis in study.axes if axis != baseline_axis]
    matched_axes = _select_matched_axes(other_axes, baseline_runs)

    def get_pairing_key(labeled: LabeledRun) -> tuple[object, ...]:
        return labeled.run.settings["seed"], *(labeled.labels[axis] for axis in matched_axes)

    baseline_by_key = {get_pairing_key(labeled): labeled.run for labeled in baseline_runs}
    bootstrap_cache: dict[Path, _Bootstrap] = {}
    differences_by_labels = defaultdict(list)
    run_names_by_cause = defaultdict(list)
    for labeled in other_runs:
        try:
            baseline = baseline_by_key.get(get_pairing_key(labeled))
            if baseline is None:
                matched_names = " and ".join(["seed", *matched_axes])
                raise IncomparableRunsError(f"the baseline has no finished run with the same {matched_names}")
            difference = _compute_difference(labeled.run, baseline, bootstrap_cache)
        except ArtifactError as error:
            run_names_by_cause[str(error)].append(labeled.run.directory.resolve().name)
        else:
            labels = labeled.labels | {SCORE_NAME: labeled.run.primary_score_name}
            differences_by_labels[tuple(labels.items())].append(difference)

    notices = _describe_skipped_runs(baseline_label, run_names_by_cause)
    if not differences_by_labels:
        return Comparison(None, notices or [f"There is no other run with a score to compare with {baseline_label}"])
    entries = [_build_entry(dict(items), differences) for items, differences in differences_by_labels.items()]
    fixed_labels = [
        format_label(axis, baseline_runs[0].labels[axis]) for axis in other_axes if axis not in matched_axes
    ]
    table = Table(
        name="differences",
        title=f"Difference from {format_label(baseline_axis, baseline_label)}",
        entries=entries,
        column_dimension=study.axes[-1] if len(study.axes) > 1 else SCORE_NAME,
        extra_notes=_describe_procedure(entries, fixed_labels),
        baseline_axis=baseline_axis,
    )
    return Comparison(table, notices)
