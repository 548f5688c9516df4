"""The linear probe: logistic regression on the frozen backbone's features.

It is a baseline for every run. If `Model.starts_from_probe`, it is also fitted before training, to initialize the head.
"""

import time
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from muap_fast.artifacts.migrations.probe import migrate_inverse_strengths
from muap_fast.batching.features import Features
from muap_fast.batching.samples import Samples
from muap_fast.embedding.make_samples import precompute_samples
from muap_fast.engine.executor import Executor
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.selection import Validation, select_best
from muap_fast.modalities.modality import is_removable
from muap_fast.model.heads import Head, LinearHead, ProbeHead
from muap_fast.model.model import Model
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.training.baselines import Baseline, Omission, subsample_indices
from muap_fast.training.job import Job
from muap_fast.training.kept_classes import KEPT_CLASSES_INVERSE_STRENGTH, fit_new_classes
from muap_fast.training.logistic_regression import HeadState, LogisticRegressionPath, TrainingExamples
from muap_fast.training.scoring import Scorer

# The values of scikit-learn's C that validation selects from. The earlier value wins a tie, so the three strongest
# penalties are selected only if they are strictly better.
INVERSE_STRENGTHS = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 0.1, 0.03, 0.01)
DEFAULT_INVERSE_STRENGTH = 30.0  # Used without a validation split.
# Training starts from this fit. The selected fit has almost no training loss, and would give the prompts no gradient.
INITIAL_INVERSE_STRENGTH = 1.0


@dataclass(frozen=True)
class Probe:
    """The probe that is fitted before training."""

    executor: Executor  # Its model has the selected fit.
    inverse_strength: float
    validation: Validation | None
    seconds: float  # The duration of fitting, without computing the training features.
    train_samples: Samples  # with their features
    unfitted_head: Head  # a copy from before the fit
    states: dict[float, HeadState]  # Every fit, by inverse strength. Only the main rank has them.


@dataclass(frozen=True)
class _GridSearchResult:
    inverse_strength: float
    validation: Validation | None
    selected_state: HeadState
    initial_state: HeadState  # The fit at `INITIAL_INVERSE_STRENGTH`.


def _standardize_new_modalities(head: ProbeHead, features: Features, known_names: Collection[str]) -> None:
    """Fits the statistics that the adapter of --init-from lacks. Its weights are valid only with those that it has."""
    new_names = [
        spec.name for spec in features.specs if any(modality.name not in known_names for modality in spec.modalities)
    ]
    if new_names:
        present = {name: is_present & (name in new_names) for name, is_present in features.present.items()}
        head.fit_standardization(features.values, present)


def _search_inverse_strength(
    job: Job, model: Model, examples: TrainingExamples, validation_scorer: Scorer | None
) -> tuple[_GridSearchResult, dict[float, HeadState]]:
    """Fits the head of `model` at each inverse strength, and leaves it with the fit that validates best.

    The second result has every fit.
    """
    head = model.trainables.head
    assert isinstance(head, ProbeHead)
    initial_adapter = job.inputs.initial_adapter
    if initial_adapter and not job.inputs.kept_classes:  # Statistics of only the new classes would not suit the others.
        _standardize_new_modalities(head, examples.features, initial_adapter.modalities)
    path = LogisticRegressionPath(head, examples, model.class_weights)

    if job.inputs.kept_classes:
        state = fit_new_classes(path, head, len(job.inputs.kept_classes))
        validation = validation_scorer.validate_weights() if validation_scorer else None
        return _GridSearchResult(KEPT_CLASSES_INVERSE_STRENGTH, validation, state, state), {}

    def iter_candidates(scorer: Scorer) -> Iterator[tuple[float, Validation]]:
        for inverse_strength in migrate_inverse_strengths(INVERSE_STRENGTHS, job.inputs.config.dataset):
            path.fit_head(inverse_strength)
            yield inverse_strength, scorer.validate_weights()

    if validation_scorer:
        selected_strength, selection = select_best(iter_candidates(validation_scorer), job.inputs.selection_metric)
    else:
        path.fit_head(INITIAL_INVERSE_STRENGTH)
        path.fit_head(DEFAULT_INVERSE_STRENGTH)
        selected_strength = DEFAULT_INVERSE_STRENGTH
        selection = None
    selected_state = path.states[selected_strength]
    head.load_state_dict(selected_state)
    result = _GridSearchResult(selected_strength, selection, selected_state, path.states[INITIAL_INVERSE_STRENGTH])
    return result, path.states


def build_probe_scorer(job: Job, executor: Executor, split_name: str, distributed: DistributedContext) -> Scorer:
    """Returns a scorer that runs the probe's `executor` on the scenarios of the job's split `split_name`."""
    scorer = job.scorers[split_name]
    samples = precompute_samples(executor, scorer.samples, job.inputs.get_covering_missing_masks(split_name))
    return Scorer(executor, samples, scorer.scenarios, distributed, scorer.folds)


def collect_cached_examples(job: Job, samples: Samples, sample_indices: np.ndarray) -> TrainingExamples:
    """Returns each of the training `sample_indices` in its case, and also without each modality that it can spare.

    The additional examples cost no forward pass, because each tower's features are cached separately.
    """
    inputs = job.inputs
    missing_mask = inputs.draw_missing_mask("train")[sample_indices]
    cases, positions = missing_mask, np.arange(len(missing_mask))
    if inputs.config.missing.missing != "none":
        for modality in samples.split.modalities:
            (ablated_positions,) = is_removable(missing_mask, modality, samples.split.modalities).nonzero()
            cases = np.concatenate([cases, missing_mask[ablated_positions] | modality.bit])
            positions = np.concatenate([positions, ablated_positions])
    order = np.lexsort((positions, cases))
    cases, sample_indices = cases[order], sample_indices[positions[order]]
    head = job.executor.model.trainables.head
    assert samples.features is not None
    if isinstance(head, ProbeHead):
        samples = replace(samples, features=head.select_classifier_features(samples.features))
    assert samples.targets is not None
    features = samples.get_features(sample_indices, cases)
    return TrainingExamples(features, samples.targets[sample_indices], np.ones(len(sample_indices)))


def fit_probe(job: Job) -> Probe:
    """Fits the probe on cached features.

    If the job's model adapts the towers, the probe is a separate model, and the job's head receives the fit at
    `INITIAL_INVERSE_STRENGTH`. Otherwise the job's model is the probe.
    """
    model = job.executor.model
    executor = job.executor
    if model.encoder.is_adapted:
        executor = job.build_executor(model.build_probe(deepcopy(model.trainables.head)))
    unfitted_head = deepcopy(model.trainables.head)
    samples = precompute_samples(executor, job.loader.samples, job.inputs.get_covering_missing_masks("train"))
    examples = collect_cached_examples(job, samples, np.arange(len(samples)))
    # Only the main rank fits and validates, so that all ranks start from identical weights.
    scorer = build_probe_scorer(job, executor, "val", DistributedContext()) if job.validation_scorer else None
    start_time = time.monotonic()
    states: dict[float, HeadState] = {}

    def search_grid() -> _GridSearchResult:
        result, fitted_states = _search_inverse_strength(job, executor.model, examples, scorer)
        states.update(fitted_states)
        return result

    result = job.distributed.run_on_main_and_broadcast(search_grid)
    executor.model.trainables.head.load_state_dict(result.selected_state)
    if executor is not job.executor:
        model.trainables.head.load_state_dict(result.initial_state)
    seconds = time.monotonic() - start_time
    return Probe(executor, result.inverse_strength, result.validation, seconds, samples, unfitted_head, states)


def _encode_examples(job: Job, executor: Executor, sample_indices: np.ndarray) -> TrainingExamples:
    """Encodes the training samples at `sample_indices`.

    Without cached features every case costs a forward pass, so only the first epoch's drawn cases are added.
    """
    samples = job.loader.samples
    drawn_mask = samples.missing_mask if job.inputs.is_mask_redrawn else None
    missing_mask = job.inputs.draw_missing_mask("train")
    scenarios = Scenarios(job.inputs.labels, samples.targets, missing_mask, drawn_mask, sample_indices)
    features = Scorer(executor, samples, scenarios, job.distributed).compute_mixture_features()
    return TrainingExamples(features, scenarios.targets[: len(features)], scenarios.mixture_weights)


def _build_labeled_scorers(job: Job, executor: Executor) -> dict[str, Scorer]:
    return {name: build_probe_scorer(job, executor, name, job.distributed) for name in job.labeled_scorers}


def _build_baseline(
    scorers: Mapping[str, Scorer], validation: Validation | None, metadata: dict[str, float]
) -> Baseline:
    logits_by_split = {name: scorer.compute_logits() for name, scorer in scorers.items()}
    return Baseline(logits_by_split, validation.cross_fit if validation else None, metadata)


def _fit_cached_baseline(job: Job) -> Baseline:
    """Fits what --method probe would, for a model whose towers can be cached but whose head is not the probe's."""
    executor = job.build_executor(job.executor.model.build_probe(head=None))
    samples = precompute_samples(executor, job.loader.samples, job.inputs.get_covering_missing_masks("train"))
    examples = collect_cached_examples(job, samples, np.arange(len(samples)))
    scorers = _build_labeled_scorers(job, executor)
    result, _ = _search_inverse_strength(job, executor.model, examples, scorers.get("val"))
    return _build_baseline(scorers, result.validation, {"c": result.inverse_strength})


def fit_probe_baseline(job: Job, probe: Probe | None) -> Baseline | Omission:
    """Returns the predictions of `probe` or, if the run has none, of a new linear head on the unadapted towers."""
    if probe:
        scorers = _build_labeled_scorers(job, probe.executor)
        return _build_baseline(scorers, probe.validation, {"c": probe.inverse_strength})
    model = job.executor.model
    if model.backbone.is_cacheable:
        return _fit_cached_baseline(job)
    sample_count = len(job.loader.samples)
    class_count = len(model.labels.names)
    sample_indices = subsample_indices(np.arange(sample_count), job.inputs.dataset.encode_targets("train"), class_count)
    if isinstance(sample_indices, Omission):
        return sample_indices
    feature_size = sum(tower.output_size for tower in model.backbone.towers)
    executor = job.build_executor(model.build_probe(LinearHead(feature_size, class_count)))
    scorers = _build_labeled_scorers(job, executor)
    examples = _encode_examples(job, executor, sample_indices)
    result, _ = _search_inverse_strength(job, executor.model, examples, scorers.get("val"))
    metadata = {"c": result.inverse_strength, "trained_on": len(sample_indices), "of": sample_count}
    return _build_baseline(scorers, result.validation, metadata)
