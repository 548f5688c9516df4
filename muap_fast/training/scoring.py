"""Computes a model's outputs for the scenarios of one split, divided among the ranks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from muap_fast.batching.features import Features, concatenate_features
from muap_fast.batching.samples import Samples
from muap_fast.engine.executor import Executor
from muap_fast.evaluation.cross_fit import Folds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.selection import Validation, validate_logits
from muap_fast.inference.logits import QueuedLogits, compute_features
from muap_fast.model.parameters import EncoderParameters
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.runtime.tracing import trace_range

# Converts the features of consecutive micro-batches to one host array [samples, columns].
FeatureConverter = Callable[[list[Features]], np.ndarray]


def _convert_to_array(batches: list[Features]) -> np.ndarray:
    """Returns the columns of `Features.matrix`, followed by those of `Features.presence`."""
    features = concatenate_features(batches)
    return torch.cat([features.matrix, features.presence], dim=1).cpu().numpy()


class Scorer:
    """Runs the current weights of `executor` on `scenarios`. Every rank must call each method, and gets its result.

    `folds` is set for a validation split that must also provide the run's estimate.
    """

    def __init__(
        self,
        executor: Executor,
        samples: Samples,
        scenarios: Scenarios,
        distributed: DistributedContext,
        folds: Folds | None = None,
    ) -> None:
        self.samples = samples
        self.scenarios = scenarios
        self.folds = folds
        self._executor = executor
        self._distributed = distributed
        # This rank's features. They are kept only if no trainable parameter affects them.
        self._features_by_block: dict[int, list[Features]] = {}

    def compute_logits(self, only_mixture: bool = False) -> np.ndarray:
        """Returns [scenarios, classes], for all scenarios or only for those of the mixture."""
        return self._compute_outputs(self._convert_to_logits, only_mixture)

    def compute_mixture_features(self) -> Features:
        """Returns the head's input for the scenarios of the mixture, on the model's device."""
        model = self._executor.model
        specs = model.encoder.feature_specs
        columns = torch.from_numpy(self._compute_outputs(_convert_to_array, only_mixture=True))
        matrix, presence = columns.to(model.device_config.device).tensor_split([-len(specs)], dim=1)
        return Features(specs, matrix.contiguous(), presence.bool())

    def validate_weights(self) -> Validation:
        """Scores the current weights as a candidate for selection, which needs only the mixture."""
        return validate_logits(self.compute_logits(only_mixture=True), self.scenarios, self.folds)

    def _convert_to_logits(self, batches: list[Features]) -> np.ndarray:
        return QueuedLogits(self._executor, batches).result()

    @torch.no_grad()
    def _compute_outputs(self, convert_features: FeatureConverter, only_mixture: bool) -> np.ndarray:
        blocks = self.scenarios.mixture_blocks if only_mixture else self.scenarios.blocks
        block_indices = [index for index, block in enumerate(blocks) if len(block.sample_indices)]
        parameters = self._executor.compute_parameters()  # The blocks share them, so any factors are merged once.
        return np.concatenate([self._compute_block(index, parameters, convert_features) for index in block_indices])

    def _compute_block(
        self, block_index: int, parameters: EncoderParameters, convert_features: FeatureConverter
    ) -> np.ndarray:
        """Computes this rank's shard of a block, and returns the outputs of all ranks in the block's order."""
        executor = self._executor
        block = self.scenarios.blocks[block_index]
        samples = replace(self.samples, missing_mask=block.missing_mask, targets=None)
        shard_positions = self._distributed.select_shard(executor.packer.count_tokens(samples, block.sample_indices))
        features = self._features_by_block.get(block_index)
        if features is None:
            with trace_range("evaluation"):
                shard_indices = block.sample_indices[shard_positions]
                features = compute_features(executor, parameters, samples, shard_indices)
            if not executor.model.encoder.is_adapted:
                self._features_by_block[block_index] = features
        shard_outputs = convert_features(features) if len(shard_positions) else None
        shards = self._distributed.gather_objects((shard_positions, shard_outputs))
        positions = np.concatenate([positions for positions, outputs in shards if outputs is not None])
        return np.concatenate([outputs for _, outputs in shards if outputs is not None])[positions.argsort()]
