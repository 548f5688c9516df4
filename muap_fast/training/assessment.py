"""Calibrates the selected model, and scores it and its baselines on the validation and test splits."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from muap_fast.evaluation import estimate
from muap_fast.evaluation.cross_fit import CrossFit
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.evaluation.metrics import ScoringContext, compute_margins, compute_overlap_scores
from muap_fast.training.baselines import Baseline, Omission, fit_majority
from muap_fast.training.calibration import Calibration, fit_calibration
from muap_fast.training.job import Job
from muap_fast.training.outcome import Outcome
from muap_fast.training.probe import Probe, build_probe_scorer, fit_probe_baseline
from muap_fast.training.scoring import Scorer
from muap_fast.training.tfidf import fit_tfidf

DETAIL_KEYS = ("by_class", "confusion", "mistakes", "reliability")  # A baseline's scores omit these.

# These baselines need no model, so only the main rank fits them.
HOST_BASELINES = {"majority": fit_majority, "tfidf": fit_tfidf}


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, Any]  # The entries of metrics.json that hold scores.
    logits_by_split: dict[str, np.ndarray]  # calibrated, [samples, classes] for each split except train
    decision_rule: DecisionRule


class _Evaluator:
    """Calibrates and scores logits, so that the selected model and the baselines are treated identically.

    `logits_by_split` has [scenarios, classes] for at least the job's labeled splits.
    """

    def __init__(self, job: Job, missing_estimate_reason: str | None) -> None:
        self.scenarios_by_split = {name: scorer.scenarios for name, scorer in job.labeled_scorers.items()}
        self._groups_by_split = job.groups_by_split
        self._inputs = job.inputs
        self._rare_classes = job.inputs.find_rare_classes()
        self._missing_estimate_reason = missing_estimate_reason

    def fit_calibration(self, logits_by_split: Mapping[str, np.ndarray]) -> Calibration:
        return fit_calibration(self._inputs, self.scenarios_by_split.get("val"), logits_by_split.get("val"))

    def get_context(self, split_name: str, calibration: Calibration) -> ScoringContext:
        unseen_labels = self._inputs.dataset.find_unseen_labels(split_name)
        return ScoringContext(calibration.rule, calibration.compared_rule, self._rare_classes, unseen_labels)

    def score_logits(
        self, logits_by_split: Mapping[str, np.ndarray], calibration: Calibration, cross_fit: CrossFit | None
    ) -> dict[str, Any]:
        """Returns the entries `val`, `test` and `estimate`, for logits that have the temperature of `calibration`."""
        entries = {}
        for name, scenarios in self.scenarios_by_split.items():
            context = self.get_context(name, calibration)
            entries[name] = scenarios.compute_scores(logits_by_split[name], context, self._groups_by_split[name])
        if "val" in entries:
            entries["val"]["used_for_selection"] = True
        entries["estimate"] = self._compute_estimate(logits_by_split, calibration.rule, cross_fit)
        return entries

    def _compute_estimate(
        self, logits_by_split: Mapping[str, np.ndarray], rule: DecisionRule, cross_fit: CrossFit | None
    ) -> dict[str, Any]:
        if self._missing_estimate_reason:
            return estimate.describe_missing_estimate(self._missing_estimate_reason)
        split_name = "val" if cross_fit else "test"
        scenarios = self.scenarios_by_split[split_name]
        estimator = estimate.Estimator(scenarios, self._groups_by_split[split_name])
        if cross_fit:
            return estimator.estimate_from_cross_fit(cross_fit)
        return estimator.estimate_from_test(compute_margins(logits_by_split["test"], scenarios.missing_mask, rule))


def _get_missing_estimate_reason(job: Job, outcome: Outcome, has_searched: bool) -> str | None:
    """Returns why the run cannot estimate its score on new samples, or None if it can."""
    if "test" in job.labeled_scorers:
        return None
    if job.validation_scorer is None:
        return estimate.NO_LABELED_SPLIT
    if job.validation_scorer.folds is None:
        return estimate.ONE_GROUP
    if has_searched:
        return estimate.SEARCHED_LAYER
    if job.inputs.initial_adapter:
        return estimate.INHERITED_WEIGHTS
    if outcome.cross_fit is None:
        return estimate.UNRECORDED_CANDIDATES
    return None


def _build_outcome_scorers(job: Job, outcome: Outcome) -> dict[str, Scorer]:
    if outcome.candidate.scorers is not None:
        return outcome.candidate.scorers
    executor = outcome.candidate.executor
    if executor is job.executor:
        return job.scorers
    return {name: build_probe_scorer(job, executor, name, job.distributed) for name in job.scorers}


def _calibrate_and_score(job: Job, outcome: Outcome, evaluator: _Evaluator) -> Assessment:
    """Scores the selected model, and folds the fitted temperature into its head."""
    scorers = _build_outcome_scorers(job, outcome)
    raw_logits = {name: scorer.compute_logits() for name, scorer in scorers.items()}
    calibration = job.distributed.run_on_main_and_broadcast(partial(evaluator.fit_calibration, raw_logits))
    temperature = calibration.temperature
    outcome.candidate.executor.model.trainables.head.scale_logits(1 / temperature)
    calibrated_logits = {name: logits / temperature for name, logits in raw_logits.items()}

    overlap_by_split = {}
    sample_logits = {}
    for name, logits in calibrated_logits.items():
        scenarios = scorers[name].scenarios
        score_samples = None
        if scenarios.is_labeled:
            context = evaluator.get_context(name, calibration)
            score_samples = partial(scenarios.score_samples, logits, groups=job.groups_by_split[name], context=context)
        overlap_by_split[name] = compute_overlap_scores(job.inputs.find_overlap(name), score_samples)
        sample_logits[name] = logits[: scenarios.sample_count]
    metrics = evaluator.score_logits(calibrated_logits, calibration, outcome.cross_fit)
    metrics |= {"overlap": overlap_by_split, "temperature": temperature}
    if calibration.rule.precision_curve:
        metrics["max_precision"] = calibration.rule.max_precision
    return Assessment(metrics, sample_logits, calibration.rule)


def _drop_details(entries: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        name: {key: value for key, value in entry.items() if key not in DETAIL_KEYS} for name, entry in entries.items()
    }


def _score_baseline(
    fit_baseline: Callable[[], Baseline | Omission], evaluator: _Evaluator
) -> dict[str, Any] | Omission:
    """Fits, calibrates and scores one baseline, and returns its entry in metrics.json."""
    start_time = time.monotonic()
    baseline = fit_baseline()
    if isinstance(baseline, Omission):
        return baseline
    calibration = evaluator.fit_calibration(baseline.logits_by_split)
    calibrated_logits = {name: logits / calibration.temperature for name, logits in baseline.logits_by_split.items()}
    entries = _drop_details(evaluator.score_logits(calibrated_logits, calibration, baseline.cross_fit))
    return entries | baseline.metadata | {"seconds": time.monotonic() - start_time}


def _score_baselines(
    job: Job, outcome: Outcome, probe: Probe | None, model_metrics: Mapping[str, Any], evaluator: _Evaluator
) -> dict[str, Any]:
    """Returns the entries `baselines` and `omitted_baselines`."""
    scenarios_by_split = evaluator.scenarios_by_split
    if not scenarios_by_split:
        return {"baselines": {}}
    folds = job.validation_scorer.folds if job.validation_scorer else None
    results = {}
    for name, fit_baseline in HOST_BASELINES.items():
        fit = partial(fit_baseline, job.inputs, scenarios_by_split, folds)
        results[name] = job.distributed.run_on_main_and_broadcast(partial(_score_baseline, fit, evaluator))

    if outcome.candidate.executor.model.options.method == "probe":
        model_entries = {name: model_metrics[name] for name in (*scenarios_by_split, "estimate")}
        results["probe"] = _drop_details(model_entries) | {"seconds": 0.0}
    else:
        results["probe"] = _score_baseline(partial(fit_probe_baseline, job, probe), evaluator)
    return {
        "baselines": {name: result for name, result in results.items() if not isinstance(result, Omission)},
        "omitted_baselines": {name: result.reason for name, result in results.items() if isinstance(result, Omission)},
    }


def assess_outcome(job: Job, outcome: Outcome, probe: Probe | None, has_searched: bool) -> Assessment:
    """Calibrates the head of the selected model in place, and returns its scores and those of the baselines.

    `has_searched` is whether the validation split also selected the fusion layer.
    """
    evaluator = _Evaluator(job, _get_missing_estimate_reason(job, outcome, has_searched))
    assessment = _calibrate_and_score(job, outcome, evaluator)
    if not job.inputs.config.scoring.baselines:
        return assessment
    baseline_metrics = _score_baselines(job, outcome, probe, assessment.metrics, evaluator)
    return replace(assessment, metrics=assessment.metrics | baseline_metrics)
