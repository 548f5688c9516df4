"""The targets and the subsampling that the ridge regressions share."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from muap_fast.data.hashes import hash_with_salt
from muap_fast.runtime.ragged import compute_positions


def select_subsample(targets: np.ndarray, sample_count: int) -> np.ndarray:
    """Returns the sorted indices of a pseudorandom subset of the samples, with rare classes first."""
    order = hash_with_salt(np.arange(len(targets), dtype=np.uint64), "landmarks").argsort()
    if targets.ndim == 1:
        # The first sample of every class precedes all others. Those remain in random order.
        ranks_in_class = np.empty(len(order), np.int64)
        ranks_in_class[targets[order].argsort(kind="stable")] = compute_positions(np.bincount(targets))
        order = order[(ranks_in_class > 0).argsort(kind="stable")]
    return np.sort(order[:sample_count])


def encode_targets(targets: Tensor, class_count: int, class_weights: Tensor | None) -> Tensor:
    """Returns float32 [samples, classes]. Scaling a class's column by its weight scales its predicted score."""
    if targets.ndim == 2:
        return targets.float()
    one_hot = F.one_hot(targets, class_count).float()
    return one_hot if class_weights is None else one_hot * class_weights
