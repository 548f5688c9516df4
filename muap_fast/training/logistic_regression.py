"""Fits a `ProbeHead` on fixed features by full-batch L-BFGS, on the device that holds them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching.features import Features
from muap_fast.modalities.modality import MODALITIES
from muap_fast.model.heads import ProbeHead
from muap_fast.model.losses import compute_sample_losses

MAX_ITERATIONS = 200
HISTORY_SIZE = 10
GRADIENT_TOLERANCE = 1e-5
MAX_CHUNK_LOGITS = 2**26  # Upper bound on examples x classes in one backward pass.
MAX_TRANSPOSED_CLASSES = 64  # For fewer classes, MKL computes the transpose of the logits faster.

HeadState = dict[str, Tensor]


def copy_head_state(head: ProbeHead) -> HeadState:
    """Returns CPU copies of the parameters and buffers."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in head.state_dict().items()}


@dataclass(frozen=True)
class TrainingExamples:
    """The data of a regression. An example is one training sample in one missing case."""

    features: Features
    targets: np.ndarray  # [examples] or [examples, classes]
    weights: np.ndarray  # [examples]


class _Block(NamedTuple):
    """The standardized features of some examples, which are zero outside `columns`."""

    inputs: Tensor  # [examples, the number of those columns]
    columns: slice


class _Chunk(NamedTuple):
    """The examples of one backward pass, in the order of `blocks`."""

    blocks: list[_Block]
    targets: Tensor
    weights: Tensor  # [examples]: the factor of each one's loss in the objective


def _trim_zero_columns(inputs: Tensor) -> _Block:
    column_indices = inputs.any(0).nonzero().flatten().tolist() or [0]
    columns = slice(column_indices[0], column_indices[-1] + 1)
    return _Block(inputs[:, columns].contiguous(), columns)


def _iter_chunks(head: ProbeHead, examples: TrainingExamples) -> Iterator[_Chunk]:
    """A chunk has a block for each case of text and image, so that a missing modality costs no arithmetic."""
    features = examples.features
    class_count = head.classifier.out_features
    # Each label of a multi-label task is a separate regression, but `compute_sample_losses` averages over labels.
    regression_count = class_count if examples.targets.ndim == 2 else 1
    weights = features.matrix.new_tensor(regression_count * examples.weights / examples.weights.sum())
    targets = torch.from_numpy(examples.targets).to(weights.device)
    tower_presence = features.presence[:, : len(MODALITIES)]
    cases = (tower_presence * 2 ** torch.arange(tower_presence.shape[1], device=weights.device)).sum(1)
    for indices in cases.argsort(stable=True).split(max(1, MAX_CHUNK_LOGITS // class_count)):
        _, case_counts = cases[indices].unique_consecutive(return_counts=True)
        blocks = []
        for case_indices in indices.split(case_counts.tolist()):
            case_features = features.select_samples(case_indices)
            blocks.append(_trim_zero_columns(head.standardize_features(case_features.values, case_features.present)))
        yield _Chunk(blocks, targets[indices], weights[indices])


def _compute_products(blocks: list[_Block], column_weights: Tensor) -> Tensor:
    """Returns the logits [examples, classes] without the bias. `column_weights` is [classes, columns]."""
    if len(column_weights) > MAX_TRANSPOSED_CLASSES:
        return torch.cat([block.inputs @ column_weights[:, block.columns].T for block in blocks])
    return torch.cat([column_weights[:, block.columns] @ block.inputs.T for block in blocks], dim=1).T


class LogisticRegressionPath:
    """Fits `head` to `examples` at successive regularization strengths, and keeps each fit in `states`.

    The objective is scikit-learn's: the summed loss plus the squared weights over 2 C, where C is the inverse
    strength. The penalty is centered on the head's initial weights, which are zero unless they come from an adapter.
    """

    def __init__(self, head: ProbeHead, examples: TrainingExamples, class_weights: Tensor | None) -> None:
        features = examples.features
        self._head = head
        self._class_weights = class_weights
        self._penalty_center = head.classifier.weight.detach().clone()
        if not self._penalty_center.any():  # An adapter's weights are valid only with its stored standardization.
            head.fit_standardization(features.values, features.present)
        self._total_weight = float(examples.weights.sum())
        self._chunks = list(_iter_chunks(head, examples))
        self._initial_state = copy_head_state(self._head)
        self.states: dict[float, HeadState] = {}  # CPU copies of the head's state, by inverse strength.

    def fit_head(self, inverse_strength: float) -> None:
        """Fits the head in place. Only a weaker penalty than all previous ones starts from the previous fit."""
        if inverse_strength < max(self.states, default=0.0):
            self._head.load_state_dict(self._initial_state)
        optimizer = torch.optim.LBFGS(
            self._head.parameters(),
            max_iter=MAX_ITERATIONS,
            history_size=HISTORY_SIZE,
            tolerance_grad=GRADIENT_TOLERANCE,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(lambda: self._evaluate_objective(inverse_strength))
        self._head.zero_grad()
        self.states[inverse_strength] = copy_head_state(self._head)

    def _evaluate_objective(self, inverse_strength: float) -> Tensor:
        """Returns the objective divided by the total weight, and stores its gradient in the head's parameters."""
        head = self._head
        head.zero_grad()
        penalty = (head.classifier.weight - self._penalty_center).square().sum() / (2 * inverse_strength)
        objective = penalty / self._total_weight
        column_weights = head.compute_column_weights()
        for index, chunk in enumerate(self._chunks):
            logits = _compute_products(chunk.blocks, column_weights) + head.classifier.bias
            losses = compute_sample_losses(logits, chunk.targets, 0.0, self._class_weights)
            objective = objective + losses @ chunk.weights
            objective.backward(retain_graph=index + 1 < len(self._chunks))
            objective = objective.detach()
        return objective
