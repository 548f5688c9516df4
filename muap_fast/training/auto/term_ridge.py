"""Selects the terms of a `TermRegressor`, and fits it by ridge regression."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from muap_fast.modalities.terms import MAX_TEXT_LENGTH, TermVectorizer, count_terms
from muap_fast.model.term_regressor import TermRegressor
from muap_fast.training.auto.ridge_targets import encode_targets, select_subsample
from muap_fast.training.auto.sparse_ridge import solve_sparse_ridge

MIN_DOCUMENT_FREQUENCY = 2  # A term of only one training text is never stored.
MAX_TERMS = 2**17
MAX_COEFFICIENTS = 2**23  # terms x classes
# These bound the memory and the time of a fit. Beyond them, a subsample of the texts is used.
MAX_CHARACTERS = 2**24
MAX_CHARACTER_CLASS_PRODUCT = 2**28
PENALTY = 0.3


def _limit_samples(
    texts: Sequence[str | None], sample_indices: np.ndarray, targets: np.ndarray, class_count: int
) -> np.ndarray:
    character_count = sum(min(len(texts[index] or ""), MAX_TEXT_LENGTH) for index in sample_indices.tolist())
    limit = min(MAX_CHARACTERS, MAX_CHARACTER_CLASS_PRODUCT // class_count)
    if character_count <= limit:
        return sample_indices
    return sample_indices[select_subsample(targets[sample_indices], len(sample_indices) * limit // character_count)]


def fit_term_ridge(
    regressor: TermRegressor,
    texts: Sequence[str | None],
    sample_indices: np.ndarray,
    targets: np.ndarray,
    class_weights: Tensor | None,
) -> None:
    """Fits `regressor` in place to the elements `sample_indices` of `texts` and of `targets`."""
    class_count = len(regressor.intercept)
    sample_indices = _limit_samples(texts, sample_indices, targets, class_count)
    index_by_term: dict[str, int] = {}
    counts = count_terms([texts[index] or "" for index in sample_indices.tolist()], index_by_term, add_terms=True)
    frequencies = np.bincount(counts.indices, minlength=len(index_by_term))
    term_count = min(int((frequencies >= MIN_DOCUMENT_FREQUENCY).sum()), MAX_TERMS, MAX_COEFFICIENTS // class_count)
    # The terms are sorted, because their order of first occurrence would reveal the training texts.
    all_terms = list(index_by_term)
    frequent_indices = np.argsort(-frequencies, kind="stable")[:term_count].tolist()
    term_indices = sorted(frequent_indices, key=all_terms.__getitem__)
    regressor.allocate_terms([all_terms[index] for index in term_indices])
    if not term_count:
        return

    idf = 1 + np.log((1 + len(sample_indices)) / (1 + frequencies[term_indices]))
    vectors = TermVectorizer(regressor.terms, idf).weight_counts(counts[:, term_indices])
    sample_targets = torch.from_numpy(targets[sample_indices]).to(regressor.intercept.device)
    coefficients, intercept = solve_sparse_ridge(
        vectors, encode_targets(sample_targets, class_count, class_weights), PENALTY
    )
    regressor.idf.copy_(torch.from_numpy(idf))
    regressor.coefficients.copy_(coefficients)
    regressor.intercept.copy_(intercept)
