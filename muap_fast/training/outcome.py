"""Selects the model that becomes the adapter, from the trained model and its competitors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from muap_fast.engine.executor import Executor
from muap_fast.evaluation.cross_fit import CrossFit
from muap_fast.evaluation.selection import Validation, is_better, select_best
from muap_fast.training.job import Job
from muap_fast.training.probe import Probe
from muap_fast.training.scoring import Scorer
from muap_fast.training.trainer import Trainer


@dataclass(frozen=True)
class Candidate:
    """A fitted model that can become the adapter."""

    executor: Executor  # Its model has the candidate's weights.
    validation: Validation | None  # Includes the selection of those weights. None without a labeled validation split.
    step: int  # The number of optimizer steps that produced the weights.
    has_initial_weights: bool = False  # Whether the weights are those of --init-from.
    scorers: dict[str, Scorer] | None = None  # For each split except train, if they have the candidate's features.


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    cross_fit: CrossFit | None  # Covers all weights that could have become the adapter.
    probe_metrics: dict[str, Any] | None  # The entry `probe` of metrics.json.
    leaderboard: Sequence[dict[str, Any]] = ()  # That entry of metrics.json.
    fitting_seconds: float = 0.0  # The time to fit candidates after training.


def _get_trained_candidate(job: Job, trainer: Trainer) -> Candidate:
    best = trainer.selector.best
    if best is None:
        return Candidate(job.executor, None, trainer.completed_steps)
    return Candidate(job.executor, Validation(best.scores, trainer.selector.cross_fit), best.step, best.is_initial)


def _list_candidates(job: Job, trained: Candidate, probe: Probe | None) -> list[Candidate]:
    """Returns the candidates in order of preference, which breaks ties."""
    if probe is None or probe.validation is None or trained.validation is None:
        return [trained]
    if probe.executor is job.executor:
        # With --method probe, the trainer validated only the fit that the probe's grid search had selected.
        return [replace(trained, validation=Validation(trained.validation.scores, probe.validation.cross_fit))]
    if job.inputs.config.scoring.probe_fallback:
        return [trained, Candidate(probe.executor, probe.validation, step=0)]
    return [trained]


def describe_probe_fit(probe: Probe) -> dict[str, Any]:
    return {"c": probe.inverse_strength, "val": probe.validation.scores if probe.validation else None}


def _describe_probe(job: Job, probe: Probe, trained: Candidate, selected: Candidate) -> dict[str, Any]:
    entry = describe_probe_fit(probe)
    if probe.executor is not job.executor and probe.validation and trained.validation:
        entry["validated_better"] = is_better(probe.validation, trained.validation, job.inputs.selection_metric)
        entry["won"] = selected.executor is probe.executor
    return entry


def select_outcome(job: Job, trainer: Trainer, probe: Probe | None) -> Outcome:
    """Selects the candidate that validates best, after `trainer` has finished."""
    trained = _get_trained_candidate(job, trainer)
    candidates = _list_candidates(job, trained, probe)
    validated_candidates = [(candidate, candidate.validation) for candidate in candidates if candidate.validation]
    selected = candidates[0]
    cross_fit = None
    if validated_candidates:
        selected, selection = select_best(validated_candidates, job.inputs.selection_metric)
        cross_fit = selection.cross_fit
    return Outcome(selected, cross_fit, _describe_probe(job, probe, trained, selected) if probe else None)
