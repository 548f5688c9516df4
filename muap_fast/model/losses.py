"""The task loss, for one label or several labels per sample."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_balanced_weights(targets: Tensor, class_count: int) -> Tensor:
    """Returns weights with a mean of 1 over `targets`, under which every class has the same total weight.

    They are [classes] for class indices. For multi-hot targets they are [2, classes], for each label's 0 and 1.
    """
    if targets.ndim == 2:
        positive_counts = targets.sum(0)
        counts = torch.stack([len(targets) - positive_counts, positive_counts])
    else:
        counts = targets.bincount(minlength=class_count)
    return len(targets) / ((counts > 0).sum(0) * counts.clamp(min=1))


def compute_sample_losses(
    logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
) -> Tensor:
    """Returns the cross-entropy [samples] of `logits` [samples, classes].

    `targets` are class indices [samples], or multi-hot [samples, classes]. For the latter, a sample's loss is the mean
    binary cross-entropy of its labels. `class_weights` is a result of `compute_balanced_weights`.
    """
    if targets.ndim == 2:
        weights = None if class_weights is None else class_weights.gather(0, targets.long())
        smoothed_targets = targets.to(logits.dtype) * (1.0 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, smoothed_targets, weights, reduction="none").mean(1)
    losses = F.cross_entropy(logits, targets.long(), reduction="none", label_smoothing=smoothing)
    return losses if class_weights is None else losses * class_weights[targets.long()]
