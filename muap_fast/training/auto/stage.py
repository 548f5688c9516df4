"""The stage that ends `--method auto`: it fits the remaining candidates, and selects the one that becomes the adapter.

There are up to six. The linear probe and LoRA's linear classifier each compete alone, and mixed with two sets of
members that read the same towers' features. Every candidate therefore needs one pass through each tower.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from muap_fast.batching.samples import Samples
from muap_fast.embedding.make_samples import precompute_samples
from muap_fast.embedding.tower_cache import find_needed_modalities, load_features
from muap_fast.engine.executor import Executor
from muap_fast.evaluation.cross_fit import CrossFit, Folds
from muap_fast.evaluation.selection import Validation
from muap_fast.model.ensemble_head import EnsembleHead, MemberKind
from muap_fast.runtime.console import logger
from muap_fast.training.auto.class_names import embed_class_names
from muap_fast.training.auto.held_out import HeldOutScores, concatenate_scores, score_members
from muap_fast.training.auto.leaderboard import describe_candidate
from muap_fast.training.auto.member_fitting import fit_kernel_regressors, fit_term_regressor, score_training_folds
from muap_fast.training.auto.selection import Ensemble, select_ensemble
from muap_fast.training.job import Job
from muap_fast.training.logistic_regression import HeadState, copy_head_state
from muap_fast.training.outcome import Candidate, Outcome, describe_probe_fit
from muap_fast.training.probe import Probe, build_probe_scorer
from muap_fast.training.scoring import Scorer
from muap_fast.training.trainer import Trainer


@dataclass(frozen=True)
class _FittedMembers:
    """The members on one version of the towers: frozen, or with LoRA."""

    head: EnsembleHead  # with the fitted members
    linear_states: dict[float, HeadState]  # by inverse strength
    scores: HeldOutScores
    linear_seconds: float
    seconds_by_kind: dict[MemberKind, float]


@dataclass(frozen=True)
class _ProbeFit:
    """The fit of the candidate `probe`. More samples select it than `fit_probe` has, so it becomes the baseline."""

    inverse_strength: float
    state: HeadState
    cross_fit: CrossFit | None


@dataclass(frozen=True)
class _Selection:
    """What the main rank sends to the others."""

    is_adapted: bool
    head_state: HeadState
    vocabularies: Mapping[str, tuple[str, ...]]
    cross_fit: CrossFit | None
    leaderboard: list[dict[str, Any]]
    probe_fit: _ProbeFit | None = None


def _copy_head(executor: Executor) -> EnsembleHead:
    head = executor.model.trainables.head
    assert isinstance(head, EnsembleHead)
    return deepcopy(head)


def _compute_adapted_features(job: Job, samples: Samples, missing_masks: list[np.ndarray]) -> Samples:
    """Without prompts, a tower's output is the same in every case. It depends on the factors, so it is not cached."""
    return load_features(job.executor, replace(samples, cache_keys=None), find_needed_modalities(missing_masks))


@contextmanager
def _record_seconds(seconds_by_kind: dict[MemberKind, float], kind: MemberKind) -> Iterator[None]:
    start_time = time.monotonic()
    yield
    seconds_by_kind[kind] = time.monotonic() - start_time


def _fit_frozen_members(job: Job, probe: Probe, validation_samples: Samples | None) -> _FittedMembers | None:
    """Returns None if there is neither a validation split nor a way to divide the training split."""
    head = _copy_head(probe.executor)
    sample_indices = np.arange(len(probe.train_samples))
    seconds_by_kind: dict[MemberKind, float] = {}
    with _record_seconds(seconds_by_kind, "names"):
        head.name_embeddings = embed_class_names(probe.executor, job.inputs.images)
    with _record_seconds(seconds_by_kind, "kernel"):
        fit_kernel_regressors(job, head, probe.train_samples, sample_indices)
    with _record_seconds(seconds_by_kind, "tfidf"):
        fit_term_regressor(job, head, probe.train_samples, sample_indices)
    parts = score_training_folds(job, probe, head.name_embeddings)
    if validation_samples:
        scenarios = job.scorers["val"].scenarios
        parts.insert(0, score_members(head, probe.states, validation_samples, scenarios, job.groups_by_split["val"]))
    if not parts:
        return None
    return _FittedMembers(head, probe.states, concatenate_scores(parts), probe.seconds, seconds_by_kind)


def _fit_adapted_members(
    job: Job, trainer: Trainer, frozen: _FittedMembers, validation_samples: Samples
) -> _FittedMembers:
    """Refits the kernel regressions. The weights of the other members do not depend on the factors."""
    head = _copy_head(job.executor)
    linear_states = {1.0: copy_head_state(head)}  # The steps trained this one fit, so its key is arbitrary.
    head.name_embeddings = frozen.head.name_embeddings
    head.tfidf = frozen.head.tfidf
    seconds_by_kind = dict(frozen.seconds_by_kind)
    with _record_seconds(seconds_by_kind, "kernel"):
        train_samples = _compute_adapted_features(job, job.loader.samples, [job.inputs.draw_missing_mask("train")])
        fit_kernel_regressors(job, head, train_samples, np.arange(len(train_samples)))
    scenarios = job.scorers["val"].scenarios
    scores = score_members(head, linear_states, validation_samples, scenarios, job.groups_by_split["val"])
    return _FittedMembers(head, linear_states, scores, trainer.training_seconds, seconds_by_kind)


def _cross_fit_selection(
    frozen: HeldOutScores, adapted: HeldOutScores | None, folds: Folds, metric: str, class_weights: Tensor | None
) -> tuple[CrossFit, CrossFit]:
    """Predicts each fold of the validation split with the candidate and the weights that are selected without it.

    The second result is that of the probe alone.
    """
    scenario_count = len(folds.scenario_folds)
    logits = np.empty((scenario_count, frozen.member_scores.shape[2]), np.float32)
    probe_logits = np.empty_like(logits)
    for fold_index in np.unique(folds.scenario_folds):
        is_in_fold = folds.scenario_folds == fold_index
        adapted_rest = None if adapted is None else adapted.exclude_scenarios(is_in_fold)
        selected, candidates = select_ensemble(
            frozen.exclude_scenarios(is_in_fold), adapted_rest, metric, class_weights
        )
        logits[is_in_fold] = folds.subtract_thresholds(selected.logits, [fold_index])[is_in_fold]
        probe_fold_logits = frozen.linear_logits[candidates[0].inverse_strength].numpy()
        probe_logits[is_in_fold] = folds.subtract_thresholds(probe_fold_logits, [fold_index])[is_in_fold]
    return (
        replace(folds.score_candidate(logits, are_margins=True), candidate_count=len(candidates)),
        replace(folds.score_candidate(probe_logits, are_margins=True), candidate_count=len(frozen.linear_logits)),
    )


def _finish_head(members: _FittedMembers, selected: Ensemble) -> EnsembleHead:
    head = members.head
    head.load_linear_state(members.linear_states[selected.inverse_strength])
    head.mixing_weights.copy_(selected.mixing_weights)
    head.keep_members(selected.member_kinds)
    return head


def _fit_and_select(
    job: Job, trainer: Trainer, probe: Probe, frozen_validation: Samples | None, adapted_validation: Samples | None
) -> _Selection:
    frozen = _fit_frozen_members(job, probe, frozen_validation)
    if frozen is None:
        return _Selection(False, copy_head_state(_copy_head(probe.executor)), {}, cross_fit=None, leaderboard=[])
    adapted = _fit_adapted_members(job, trainer, frozen, adapted_validation) if adapted_validation else None
    adapted_scores = adapted.scores if adapted else None
    metric = job.inputs.selection_metric
    class_weights = job.executor.model.class_weights
    if class_weights is not None:
        class_weights = class_weights.cpu()
    selected, candidates = select_ensemble(frozen.scores, adapted_scores, metric, class_weights)

    def get_members(candidate: Ensemble) -> _FittedMembers:
        return adapted if adapted and candidate.is_adapted else frozen

    leaderboard = []
    for candidate in candidates:
        members = get_members(candidate)
        seconds = members.linear_seconds + sum(members.seconds_by_kind[kind] for kind in candidate.member_kinds)
        entry = describe_candidate(candidate, candidates[0], members.scores, metric, seconds, candidate is selected)
        leaderboard.append(entry)
    cross_fit = probe_cross_fit = None
    if job.validation_scorer and (folds := job.validation_scorer.folds):
        logger.info("Repeating the selection for each fold of the validation split, to estimate the score")
        cross_fit, probe_cross_fit = _cross_fit_selection(frozen.scores, adapted_scores, folds, metric, class_weights)
    head = _finish_head(get_members(selected), selected)
    probe_strength = candidates[0].inverse_strength
    probe_fit = _ProbeFit(probe_strength, probe.states[probe_strength], probe_cross_fit)
    vocabularies = head.get_vocabularies()
    return _Selection(selected.is_adapted, copy_head_state(head), vocabularies, cross_fit, leaderboard, probe_fit)


def _load_probe_fit(job: Job, probe: Probe, fit: _ProbeFit) -> Probe:
    """Returns `probe` with `fit`, which replaces the weights of its model."""
    probe.executor.model.trainables.head.load_state_dict(fit.state)
    validation = None
    if job.validation_scorer:
        scores = build_probe_scorer(job, probe.executor, "val", job.distributed).validate_weights().scores
        validation = Validation(scores, fit.cross_fit)
    return replace(probe, inverse_strength=fit.inverse_strength, validation=validation)


def _build_adapted_scorers(job: Job, validation_samples: Samples) -> dict[str, Scorer]:
    scorers = {}
    for name, scorer in job.scorers.items():
        samples = validation_samples
        if name != "val":
            samples = _compute_adapted_features(job, scorer.samples, job.inputs.get_covering_missing_masks(name))
        scorers[name] = Scorer(job.executor, samples, scorer.scenarios, job.distributed, scorer.folds)
    return scorers


def select_auto_outcome(job: Job, trainer: Trainer, probe: Probe) -> tuple[Outcome, Probe]:
    """Runs on every rank, after `trainer` has trained the LoRA factors, if the job has any.

    Also returns `probe` with the fit that the leaderboard has for it.
    """
    if job.inputs.has_initial_factors and not job.validation_scorer:
        # Nothing could show that another candidate is better than the factors that the run was given.
        return Outcome(Candidate(job.executor, None, trainer.completed_steps), None, describe_probe_fit(probe)), probe
    start_time = time.monotonic()
    frozen_validation = adapted_validation = None
    if job.validation_scorer:
        samples = job.validation_scorer.samples
        missing_masks = job.inputs.get_covering_missing_masks("val")
        frozen_validation = precompute_samples(probe.executor, samples, missing_masks)
        if trainer.completed_steps or job.inputs.has_initial_factors:
            adapted_validation = _compute_adapted_features(job, samples, missing_masks)
    selection = job.distributed.run_on_main_and_broadcast(
        lambda: _fit_and_select(job, trainer, probe, frozen_validation, adapted_validation)
    )
    seconds = time.monotonic() - start_time

    if selection.is_adapted:
        assert adapted_validation is not None
        scorers = _build_adapted_scorers(job, adapted_validation)
        candidate = Candidate(job.executor, None, trainer.completed_steps, scorers=scorers)
    else:  # It gets a head of its own, because the probe is still needed as a baseline.
        model = job.executor.model.build_probe(_copy_head(probe.executor))
        candidate = Candidate(job.build_executor(model), None, step=0)
    head = candidate.executor.model.trainables.head
    head.load_vocabularies(selection.vocabularies)
    head.allocate_tensors(selection.head_state)
    head.load_state_dict(selection.head_state)
    if selection.probe_fit:
        probe = _load_probe_fit(job, probe, selection.probe_fit)
    return Outcome(candidate, selection.cross_fit, describe_probe_fit(probe), selection.leaderboard, seconds), probe
