"""Classification metrics under sample weights, vectorized over many weightings. This module does not import torch.

Throughout this package, `logits` is [samples, classes]. `targets` is either class indices [samples] or, for a
multi-label task, zeros and ones [samples, classes]. The labels that training never saw are further classes of
`targets`, for which `logits` has no column, so they are never predicted.
"""

from collections.abc import Iterator

import numpy as np

MAX_BOOTSTRAP_WEIGHTS = 2**23  # Upper bound on resamples x samples in memory at a time.
MAX_CHUNK_LOGITS = 2**18  # A chunk's temporary arrays stay in the CPU's cache.


def iter_chunks(logits: np.ndarray) -> Iterator[slice]:
    """Yields consecutive slices that cover the samples of `logits`, and one if there are none."""
    chunk_size = max(1, MAX_CHUNK_LOGITS // logits.shape[1])
    for start in range(0, max(1, len(logits)), chunk_size):
        yield slice(start, start + chunk_size)


def predict_multi_hot(logits: np.ndarray, multilabel: bool) -> np.ndarray:
    """Returns bool [samples, classes]: the positive logits if `multilabel`, and otherwise each sample's argmax."""
    if multilabel:
        return logits > 0
    return to_multi_hot(logits.argmax(1), logits.shape[1])


def pad_classes(values: np.ndarray, class_count: int) -> np.ndarray:
    """Appends columns of zeros to `values` [samples, classes], up to `class_count`."""
    padding = class_count - values.shape[1]
    return np.pad(values, ((0, 0), (0, padding))) if padding else values


def to_multi_hot(targets: np.ndarray, class_count: int) -> np.ndarray:
    """Converts `targets` to bool [samples, classes]."""
    if targets.ndim == 2:
        return targets.astype(bool)
    return np.arange(class_count) == targets[:, None]


def find_positive_labels(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sample index and the class index of every label in `targets`, ordered by sample."""
    if targets.ndim == 2:
        sample_indices, class_indices = targets.nonzero()
        return sample_indices, class_indices
    return np.arange(len(targets)), targets


def find_correct_samples(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns bool [samples]. A multi-label sample is correct only if all of its labels are."""
    if targets.ndim == 2:
        return (pad_classes(predict_multi_hot(logits, multilabel=True), targets.shape[1]) == targets.astype(bool)).all(
            1
        )
    return logits.argmax(1) == targets


def compute_target_ranks(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns how many classes precede each of `targets` [samples]. The lower index wins a tie, as in `argmax`."""
    class_indices = np.arange(logits.shape[1])
    target_logits = np.take_along_axis(logits, np.minimum(targets, class_indices[-1])[:, None], 1)
    precedes = (logits > target_logits) | ((logits == target_logits) & (class_indices < targets[:, None]))
    return np.where(targets < len(class_indices), np.count_nonzero(precedes, 1), len(class_indices))


def divide_or_fill(numerator: np.ndarray, denominator: np.ndarray, fill_value: float) -> np.ndarray:
    """Divides elementwise, with `fill_value` wherever `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.full(numerator.shape, fill_value), where=denominator > 0)


def _compute_auroc(margins: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the probability that a positive sample has a larger margin than a negative one, [weightings].

    A tie counts as one half. The result is NaN for a weighting in which either class has no weight.
    """
    order = margins.argsort()
    tie_starts = np.unique(margins[order], return_index=True)[1]
    # [weightings, distinct margins]
    positives = np.add.reduceat((weights * is_positive)[:, order], tie_starts, axis=1)
    negatives = np.add.reduceat((weights * ~is_positive)[:, order], tie_starts, axis=1)
    concordant_pairs = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return divide_or_fill(concordant_pairs, positives.sum(1) * negatives.sum(1), np.nan)


def _sum_by_class(class_indices: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Sums `weights` [weightings, samples] by `class_indices` [samples], to [weightings, classes]."""
    return np.array([np.bincount(class_indices, weighting, class_count) for weighting in weights])


def _compute_macro_f1(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the mean F1 over the classes that occur in `targets` or are predicted, [weightings]."""
    if targets.ndim == 2:
        is_predicted = pad_classes(predict_multi_hot(logits, multilabel=True), targets.shape[1])
        is_target = targets.astype(bool)
        true_positives = weights @ (is_predicted & is_target)
        occurrences = weights @ is_predicted + weights @ is_target
    else:
        class_count = max(logits.shape[1], targets.max() + 1)
        predictions = logits.argmax(1)
        true_positives = _sum_by_class(targets, weights * (predictions == targets), class_count)
        occurrences = _sum_by_class(predictions, weights, class_count) + _sum_by_class(targets, weights, class_count)
    f1_by_class = divide_or_fill(2 * true_positives, occurrences, 0.0)
    # If no class occurs or is predicted, no prediction is wrong, so the score is 1.
    return divide_or_fill(f1_by_class.sum(1), (occurrences > 0).sum(1), 1.0)


def compute_weighted_metrics(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Maps the name of each applicable metric to its values [weightings], for `weights` [weightings, samples]."""
    metrics = {
        "accuracy": weights @ find_correct_samples(logits, targets) / weights.sum(1),
        "f1_macro": _compute_macro_f1(logits, targets, weights),
    }
    if targets.ndim == 1 and logits.shape[1] == 2:
        # A sample of neither class has no rank that would be correct, so it scores 0 with its share of the weight.
        known_weights = weights * (targets < 2)
        auroc = _compute_auroc(logits[:, 1] - logits[:, 0], targets == 1, known_weights)
        metrics["auroc"] = auroc * (known_weights.sum(1) / weights.sum(1))
    return metrics


def iter_bootstrap_weights(groups: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yields how often each sample occurs in each resample, in chunks [resamples of the chunk, samples].

    The unit of resampling is a group of `groups` [samples], because errors within a group are correlated.
    """
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(distinct_groups)
    rng = np.random.default_rng(seed)
    chunk_size = max(1, MAX_BOOTSTRAP_WEIGHTS // len(groups))
    for start in range(0, resamples, chunk_size):
        draws = rng.integers(group_count, size=(min(chunk_size, resamples - start), group_count))
        yield np.array([np.bincount(draw, minlength=group_count)[group_indices] for draw in draws], float)


def compute_bootstrap_metrics(
    logits: np.ndarray, targets: np.ndarray, groups: np.ndarray, resamples: int, seed: int
) -> dict[str, np.ndarray]:
    """Maps the name of each applicable metric to its values [resamples], under `iter_bootstrap_weights`."""
    chunks = [
        compute_weighted_metrics(logits, targets, weights)
        for weights in iter_bootstrap_weights(groups, resamples, seed)
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
