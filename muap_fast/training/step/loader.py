"""Yields this rank's shard of each step's batch, split into micro-batches."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching.batch import Batch
from muap_fast.batching.features import Features, concatenate_features
from muap_fast.batching.packer import make_placeholder_dropout_key, make_sample_dropout_keys
from muap_fast.batching.samples import Samples
from muap_fast.embedding.augmentation import ImageAugmentation
from muap_fast.engine.executor import Executor, Gradients
from muap_fast.engine.prefetch import prefetch_batches
from muap_fast.inference.logits import compute_features, compute_once_per_case
from muap_fast.modalities.modality import Case
from muap_fast.model.model import Model
from muap_fast.model.parameters import EncoderParameters
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.runtime.tracing import WaitTimer, trace_range
from muap_fast.runtime.transfers import to_device
from muap_fast.training.step.schedule import Schedule

# Runs one micro-batch forward and backward. Its arguments are the encoder's parameters and the `grad_scale`.
GradientFn = Callable[[EncoderParameters, Tensor], Gradients]


@dataclass(frozen=True)
class StepBatch:
    """The work of one optimizer step."""

    step_index: int
    case_counts: np.ndarray  # [cases]: the number of samples in each missing case, over all ranks
    flops: float  # over all ranks
    micro_batches: Iterator[GradientFn]  # Those of this rank. They must be consumed before the next step is requested.

    @property
    def sample_count(self) -> int:
        return int(self.case_counts.sum())


class _StepShard(NamedTuple):
    """The samples of one step, before they are packed."""

    step_index: int
    case_counts: np.ndarray
    flops: float
    samples: Samples  # The training split, with the missing mask of the step's epoch.
    sample_indices: np.ndarray  # Those of this rank.
    token_counts: np.ndarray  # of `sample_indices`


@dataclass
class Loader:
    """Packs micro-batches on a background thread, ahead of the step that uses them."""

    executor: Executor
    samples: Samples
    get_missing_mask: Callable[[int], np.ndarray]  # Maps an epoch to its missing mask [samples].
    schedule: Schedule
    distributed: DistributedContext
    augmentation: ImageAugmentation | None = None
    data_stopwatch: WaitTimer = field(init=False, default_factory=WaitTimer)  # The time that steps wait for data.
    typical_token_count: int = field(init=False)  # Of a micro-batch. It selects the kernels' size class.

    def __post_init__(self) -> None:
        packer = self.executor.packer
        # The schedule may cover only a subset of the samples.
        token_counts = packer.count_tokens(self.samples, self.schedule.get_sample_order(0))
        shard_size = min(self.schedule.batch_size, len(token_counts)) / self.distributed.world_size
        self.typical_token_count = int(min(token_counts.mean() * shard_size, packer.token_budget))

    @property
    def model(self) -> Model:
        return self.executor.model

    def pack_micro_batch(self, samples: Samples, sample_indices: np.ndarray, step_index: int) -> Batch:
        packer = self.executor.packer
        dropout_keys, placeholder_key = None, 0
        if self.model.has_dropout:
            dropout_keys = make_sample_dropout_keys(self.schedule.seed, step_index, sample_indices)
            if packer.placeholders:
                placeholder_key = make_placeholder_dropout_key(self.schedule.seed, step_index)
        if self.augmentation:
            samples = self.augmentation.augment_samples(samples, step_index)
        with trace_range("data"):
            return packer.pack_batch(samples, sample_indices, self.typical_token_count, dropout_keys, placeholder_key)

    def iter_steps(self, step_indices: range) -> Generator[StepBatch]:
        # Without `closing`, an exception's traceback would keep the prefetching thread alive.
        with closing(prefetch_batches(self._iter_packed(step_indices), self.model.device_config.device)) as prefetched:
            items: Iterator[Any] = self.data_stopwatch.time_items(prefetched)
            for shard, micro_batch_count in items:
                micro_batches = (
                    partial(self.executor.compute_gradients, batch, shard.step_index)
                    for batch in islice(items, micro_batch_count)
                )
                yield StepBatch(shard.step_index, shard.case_counts, shard.flops, micro_batches)

    def _iter_shards(self, step_indices: range) -> Iterator[_StepShard]:
        for epoch, epoch_step_indices in groupby(step_indices, self.schedule.get_epoch):
            samples = replace(self.samples, missing_mask=self.get_missing_mask(epoch))
            sample_order = self.schedule.get_sample_order(epoch)
            epoch_lengths = self.executor.packer.get_sequence_lengths(samples, np.arange(len(samples)))
            for step_index in epoch_step_indices:
                batch_indices = self.schedule.get_batch_indices(sample_order, step_index)
                lengths = epoch_lengths[:, batch_indices]  # [sequences, samples]
                token_counts = lengths.sum(0)
                shard_positions = self.distributed.select_shard(token_counts)
                yield _StepShard(
                    step_index,
                    case_counts=np.bincount(samples.missing_mask[batch_indices], minlength=len(Case)),
                    flops=self.model.encoder.count_flops(lengths),
                    samples=samples,
                    sample_indices=batch_indices[shard_positions],
                    token_counts=token_counts[shard_positions],
                )

    def _iter_packed(self, step_indices: range) -> Iterator[tuple[_StepShard, int] | Batch]:
        """Yields each shard with its number of micro-batches, followed by those micro-batches.

        The stream is flat so that prefetching never holds all of a very large batch in memory.
        """
        for shard in self._iter_shards(step_indices):
            micro_batch_indices = self.executor.packer.split_by_token_counts(shard.sample_indices, shard.token_counts)
            yield shard, len(micro_batch_indices)
            for sample_indices in micro_batch_indices:
                yield self.pack_micro_batch(shard.samples, sample_indices, shard.step_index)


class FeatureLoader(Loader):
    """For a model that trains only its head, without dropout. It computes all features before the first step."""

    def iter_steps(self, step_indices: range) -> Generator[StepBatch]:
        device = self.model.device_config.device
        encode_samples = partial(compute_features, self.executor, self.executor.compute_parameters())
        missing_masks = map(self.get_missing_mask, range(self.schedule.epoch_count))
        # `feature_indices` is [cases, samples].
        feature_batches, feature_indices = compute_once_per_case(encode_samples, self.samples, missing_masks)
        features = concatenate_features(feature_batches)
        del feature_batches  # This generator lives as long as training, and would hold a second copy.
        for shard in self._iter_shards(step_indices):
            samples, sample_indices = shard.samples, shard.sample_indices
            assert samples.targets is not None
            micro_batches: list[GradientFn] = []
            if len(sample_indices):
                indices = feature_indices[samples.missing_mask[sample_indices], sample_indices]
                shard_features = features.select_samples(to_device(torch.from_numpy(indices), device))
                targets = to_device(torch.from_numpy(samples.targets[sample_indices]), device)
                micro_batches.append(partial(self._compute_head_gradients, shard_features, targets))
            yield StepBatch(shard.step_index, shard.case_counts, flops=0.0, micro_batches=iter(micro_batches))

    def _compute_head_gradients(
        self, features: Features, targets: Tensor, parameters: EncoderParameters, grad_scale: Tensor
    ) -> Gradients:
        loss, _, *head_gradients = self.model.compute_head_gradients(features, targets, grad_scale)
        # The encoder is not adapted, so its parameters have no elements.
        return Gradients(loss, None, [*map(torch.empty_like, parameters), *head_gradients])
