"""Fits the members of an `EnsembleHead` on cached features, and scores them on samples that they were not fitted on."""

from copy import deepcopy

import numpy as np
from torch import Tensor

from muap_fast.batching.samples import Samples
from muap_fast.evaluation.cross_fit import assign_folds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.modalities.modality import TEXT
from muap_fast.model.ensemble_head import EnsembleHead
from muap_fast.runtime.console import logger
from muap_fast.training.auto.held_out import HeldOutScores, score_members
from muap_fast.training.auto.kernel_ridge import fit_kernel_ridge
from muap_fast.training.auto.term_ridge import fit_term_ridge
from muap_fast.training.job import Job
from muap_fast.training.logistic_regression import LogisticRegressionPath
from muap_fast.training.probe import Probe, collect_cached_examples

FOLD_COUNT = 5
# With fewer validation samples or groups than these, folds of the training split are scored too.
MIN_VALIDATION_SAMPLES = 500
SUFFICIENT_GROUPS = 20
# No further fold is scored once this many samples, in `SUFFICIENT_GROUPS`, have been.
SUFFICIENT_SAMPLES = 1000


def fit_kernel_regressors(job: Job, head: EnsembleHead, train_samples: Samples, sample_indices: np.ndarray) -> None:
    """Fits each modality's regressor on those of `sample_indices` that have the modality throughout the run."""
    assert train_samples.features is not None and train_samples.targets is not None
    missing_mask = job.inputs.draw_missing_mask("train")[sample_indices]
    for modality in train_samples.split.modalities:
        fit_kernel_ridge(
            head.get_regressor(modality.name),
            train_samples.features.values[modality.name],
            sample_indices[modality.is_present(missing_mask)],
            train_samples.targets,
            job.executor.model.class_weights,
        )


def fit_term_regressor(job: Job, head: EnsembleHead, train_samples: Samples, sample_indices: np.ndarray) -> None:
    """Fits the TF-IDF member on those of `sample_indices` that have a text throughout the run."""
    assert train_samples.targets is not None
    indices_with_text = sample_indices[TEXT.is_present(job.inputs.draw_missing_mask("train")[sample_indices])]
    class_weights = job.executor.model.class_weights
    fit_term_ridge(head.tfidf, train_samples.split.texts, indices_with_text, train_samples.targets, class_weights)


def _score_fold(
    job: Job, probe: Probe, name_embeddings: Tensor, is_held_out: np.ndarray, groups: np.ndarray
) -> HeldOutScores:
    """Repeats the fits of `probe` and of the regressors without the training samples in `is_held_out`."""
    inputs = job.inputs
    samples = probe.train_samples
    fitted_indices = np.flatnonzero(~is_held_out)
    head = deepcopy(probe.unfitted_head)
    assert isinstance(head, EnsembleHead)
    examples = collect_cached_examples(job, samples, fitted_indices)
    path = LogisticRegressionPath(head, examples, job.executor.model.class_weights)
    for inverse_strength in probe.states:
        path.fit_head(inverse_strength)
    head.name_embeddings = name_embeddings
    fit_kernel_regressors(job, head, samples, fitted_indices)
    fit_term_regressor(job, head, samples, fitted_indices)
    drawn_mask = samples.missing_mask if inputs.is_mask_redrawn and inputs.config.scoring.score_missing else None
    missing_mask = inputs.draw_missing_mask("train")
    scenarios = Scenarios(
        inputs.labels, samples.targets, missing_mask, drawn_mask, np.flatnonzero(is_held_out), samples.split.modalities
    )
    scores = score_members(head, path.states, samples, scenarios, groups)
    if scores.targets.ndim == 2:
        return scores
    # The final fit knows every class, so a class that this fit lacks says nothing about it.
    assert samples.targets is not None
    return scores.exclude_scenarios(~np.isin(scores.targets, samples.targets[fitted_indices]))


def score_training_folds(job: Job, probe: Probe, name_embeddings: Tensor) -> list[HeldOutScores]:
    """Returns out-of-fold scores to supplement a small validation split. No group is divided between folds."""
    validation_groups = job.groups_by_split.get("val", np.empty(0, int))
    sample_count = len(validation_groups)
    group_count = len(np.unique(validation_groups))
    if sample_count >= MIN_VALIDATION_SAMPLES and group_count >= SUFFICIENT_GROUPS:
        return []
    if job.inputs.initial_adapter:  # Every fit starts from its classifier, which may have been trained on the fold.
        return []
    groups = job.inputs.find_groups("train")
    targets = job.inputs.dataset.encode_targets("train")
    fold_indices = assign_folds(groups, targets if targets.ndim == 1 else np.zeros(len(targets), int), FOLD_COUNT)
    if not fold_indices.any():  # There is only one group.
        return []
    folds = []
    logger.info("Scoring the candidates on folds of the training split too, because validation is small")
    for fold_index in range(fold_indices.max() + 1):
        is_held_out = fold_indices == fold_index
        folds.append(_score_fold(job, probe, name_embeddings, is_held_out, groups))
        sample_count += int(is_held_out.sum())
        group_count += len(np.unique(groups[is_held_out]))
        if sample_count >= SUFFICIENT_SAMPLES and group_count >= SUFFICIENT_GROUPS:
            break
    return [fold for fold in folds if fold.weights.any()]
