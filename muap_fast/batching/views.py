"""Index arithmetic for a `SequenceFormat` with views, under which a sample yields several sequences."""

from functools import cache

import numpy as np

from muap_fast.batching.sequence_format import SequenceFormat

DROPOUT_KEY_OFFSET = 0x3C6EF372  # between the dropout keys of consecutive views of one sample


@cache
def get_view_membership(sequence_format: SequenceFormat) -> np.ndarray:
    """Returns int64 [views, modalities], with 1 where a view contains a modality of the format."""
    modalities = sequence_format.modalities
    return np.array([[modality in view.modalities for modality in modalities] for view in sequence_format.views], int)


def select_views(sequence_format: SequenceFormat, missing_mask: np.ndarray, all_available: bool) -> np.ndarray:
    """Returns bool [samples, views]: the views that run for each sample.

    A view is available if the sample has all of its modalities. Without `all_available`, only the first such view runs.
    """
    required_bits = np.array([sum(modality.bit for modality in view.modalities) for view in sequence_format.views])
    is_available = (missing_mask[:, None] & required_bits) == 0
    if all_available:
        return is_available
    return is_available & (is_available.cumsum(1) == 1)


def split_at_modality_boundary(cu_seqlens: np.ndarray, token_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits each sequence that has both modalities into two segments, after the tokens of the first modality.

    `cu_seqlens` is [sequences + 1] and `token_counts` is [sequences, 2]. Returns the segments' offsets
    [segments + 1], and the index [sequences] of each sequence's last segment, which holds its prompt tokens.
    """
    has_both_modalities = token_counts.all(1)
    boundaries = (cu_seqlens[:-1] + token_counts[:, 0])[has_both_modalities]
    segment_offsets = np.sort(np.concatenate([cu_seqlens, boundaries]))
    return segment_offsets, (1 + has_both_modalities).cumsum() - 1
