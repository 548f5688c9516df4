"""Index arithmetic for concatenated sequences of different lengths. `lengths` is an integer array, [sequences]."""

import numpy as np


def compute_start_offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns the index of each sequence's first element in the concatenation, [sequences]."""
    return lengths.cumsum() - lengths


def concat_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `range(start, start + length)` for all sequences, [sum(lengths)]."""
    return np.repeat(starts - compute_start_offsets(lengths), lengths) + np.arange(lengths.sum())


def compute_positions(lengths: np.ndarray) -> np.ndarray:
    """Returns each element's position in its sequence, [sum(lengths)]."""
    return concat_ranges(0, lengths)
