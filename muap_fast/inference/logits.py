"""Computes a model's features and logits for selected samples, without dropout."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch

from muap_fast.batching.features import Features
from muap_fast.batching.samples import Samples
from muap_fast.embedding.extra_features import load_all_features
from muap_fast.embedding.tower_cache import find_needed_modalities
from muap_fast.engine.executor import Executor, translate_kernel_errors
from muap_fast.errors import NumericalError
from muap_fast.modalities.modality import list_possible_cases
from muap_fast.model.parameters import EncoderParameters
from muap_fast.runtime.console import Progress, show_progress
from muap_fast.runtime.transfers import HostCopy

CACHED_BATCH_SIZE = 4096  # It bounds the memory of a head that runs on cached features.


def compute_features(
    executor: Executor,
    parameters: EncoderParameters,
    samples: Samples,
    sample_indices: np.ndarray,
    progress: Progress | None = None,
) -> list[Features]:
    """Returns the features of `sample_indices` in order, one item for each micro-batch, without synchronizing."""
    head = executor.model.trainables.head
    feature_batches = []

    def append_batch(features: Features, indices: np.ndarray) -> None:
        texts = samples.iter_texts(indices, samples.missing_mask[indices])
        feature_batches.append(head.add_text_features(features, texts))
        if progress:
            progress.advance(len(indices))

    if samples.features is None and samples.split.extras.modalities:
        samples = load_all_features(
            executor, samples, find_needed_modalities([samples.missing_mask]), hides_progress=True
        )
    if samples.features is not None:
        for start in range(0, len(sample_indices), CACHED_BATCH_SIZE):
            indices = sample_indices[start : start + CACHED_BATCH_SIZE]
            append_batch(samples.get_features(indices, samples.missing_mask[indices]), indices)
        return feature_batches
    with translate_kernel_errors():
        for batch in executor.iter_batches(samples, sample_indices):
            append_batch(executor.compute_features(batch, parameters), batch.sample_indices)
    return feature_batches


def compute_once_per_case[T](
    compute: Callable[[Samples, np.ndarray, Progress], list[T]], samples: Samples, missing_masks: Iterable[np.ndarray]
) -> tuple[list[T], np.ndarray]:
    """Calls `compute` on each sample once in each case that any of `missing_masks`, each [samples], assigns to it.

    Returns the batches that `compute` returned, and the indices [cases, samples] into their concatenation.
    """
    cases = list_possible_cases(samples.split.modalities)
    is_required = np.zeros((cases[-1] + 1, len(samples)), bool)
    for missing_mask in missing_masks:
        is_required[missing_mask, np.arange(len(samples))] = True
    batches = []
    with show_progress("Encoding", int(is_required.sum())) as progress:
        for case in cases:
            case_samples = replace(samples, missing_mask=np.full_like(samples.missing_mask, case))
            batches += compute(case_samples, np.flatnonzero(is_required[case]), progress)
    return batches, is_required.cumsum().reshape(is_required.shape) - 1


class QueuedLogits:
    """Queues the head on `feature_batches`, and one copy of all logits to the host. Only `result` synchronizes."""

    def __init__(self, executor: Executor, feature_batches: list[Features]) -> None:
        model = executor.model
        self._precision = model.device_config.precision
        logit_batches = [executor.compute_logits(features) for features in feature_batches]
        if not logit_batches:
            logit_batches = [torch.empty(0, len(model.labels.names))]
        self.host_copy = HostCopy(logit_batches[0] if len(logit_batches) == 1 else torch.cat(logit_batches))

    def result(self) -> np.ndarray:
        """Waits for the logits, as a future does, and returns them as float32 [samples, classes]."""
        logits = self.host_copy.wait_for_result().numpy().copy()  # The copy lets the pinned memory return to its pool.
        if not np.isfinite(logits).all():
            may_overflow = self._precision == "fp16"
            hint = "fp16 overflows on this model: use bf16 or fp32" if may_overflow else "check its weights"
            raise NumericalError(f"the model's output isn't finite; {hint}")
        return logits


@torch.no_grad()
def compute_logits(executor: Executor, samples: Samples, sample_indices: np.ndarray) -> np.ndarray:
    """Returns float32 [len(sample_indices), classes] under the model's current weights."""
    feature_batches = compute_features(executor, executor.compute_parameters(), samples, sample_indices)
    return QueuedLogits(executor, feature_batches).result()
