"""Fits a `KernelRegressor` by ridge regression, with the penalty that minimizes the leave-one-out squared error.

With more samples than landmarks it is the Nyström approximation, whose time is linear in the number of samples.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from muap_fast.model.kernel_regressor import KernelRegressor
from muap_fast.training.auto.ridge_targets import encode_targets, select_subsample

MAX_LANDMARKS = 4096
MAX_COEFFICIENTS = 2**24  # It bounds landmarks x classes, so a task with very many classes gets fewer landmarks.
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# Directions whose eigenvalue is below this fraction of the largest are rounding error, as duplicate samples cause.
MIN_RELATIVE_EIGENVALUE = 1e-7
# A landmark whose squared distance from the span of the others, under the kernel, is below this gets no coefficients.
MIN_PIVOT = 1e-6
GRAM_BLOCK_SIZE = 512


def _select_penalty(basis: Tensor, eigenvalues: Tensor, moments: Tensor, targets: Tensor) -> float:
    """Returns the penalty with the least leave-one-out error on some of the training samples.

    `basis` [samples, directions] holds their coordinates along the eigenvectors of the design's Gram matrix, `moments`
    [directions, classes] is the design's product with all centered targets, and `targets` holds their centered ones.
    """
    squared_basis = basis.square()
    errors = []
    for penalty in PENALTIES:
        shrinkage = 1 / (eigenvalues + penalty)
        residuals = targets - basis @ (moments * shrinkage[:, None])
        leverages = squared_basis @ shrinkage
        errors.append(float((residuals / (1 - leverages)[:, None]).square().sum()))
    return PENALTIES[int(np.argmin(errors))]


def _solve_exact_ridge(similarities: Tensor, targets: Tensor) -> Tensor:
    """Returns the coefficients [samples, classes] for `similarities` [samples, samples] and centered `targets`."""
    eigenvalues, eigenvectors = torch.linalg.eigh(similarities)
    is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    eigenvalues, eigenvectors = eigenvalues[is_kept], eigenvectors[:, is_kept]
    basis = eigenvectors * eigenvalues.sqrt()
    penalty = _select_penalty(basis, eigenvalues, basis.T @ targets, targets)
    return eigenvectors @ (eigenvectors.T @ targets / (eigenvalues + penalty)[:, None])


def _factorize_similarities(similarities: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices [rank] of independent landmarks, and their similarities' Cholesky factor [rank, rank].

    The factor is upper triangular. torch has no Cholesky decomposition with pivoting.
    """
    from scipy.linalg import lapack  # Importing scipy would delay the start of every run.

    factor, pivots, rank, _ = lapack.spstrf(similarities.cpu().numpy().T, tol=MIN_PIVOT)
    indices = torch.from_numpy(pivots[:rank] - 1).long()
    return indices.to(similarities.device), torch.from_numpy(factor[:rank, :rank]).to(similarities.device).triu()


def _solve_nystrom_ridge(
    landmark_similarities: Tensor, landmark_targets: Tensor, chunks: Iterable[tuple[Tensor, Tensor]]
) -> Tensor:
    """Returns the coefficients [landmarks, classes].

    `chunks` has all samples' similarities [samples, landmarks] and centered targets [samples, classes].
    """
    indices, factor = _factorize_similarities(landmark_similarities)

    def compute_design(similarities: Tensor) -> Tensor:
        """Returns features [samples, rank] whose inner product approximates the kernel."""
        return torch.linalg.solve_triangular(factor, similarities.index_select(1, indices), upper=True, left=False)

    gram = torch.zeros_like(factor)  # Only its lower triangle is computed, and read by `eigh`.
    moments = factor.new_zeros(len(factor), landmark_targets.shape[1])
    for similarities, targets in chunks:
        design = compute_design(similarities)
        for start in range(0, len(gram), GRAM_BLOCK_SIZE):
            stop = start + GRAM_BLOCK_SIZE
            gram[start:stop, :stop].addmm_(design[:, start:stop].T, design[:, :stop])
        moments.addmm_(design.T, targets)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    eigenvalues = eigenvalues.clamp(min=0)
    moments = eigenvectors.T @ moments
    basis = compute_design(landmark_similarities) @ eigenvectors
    penalty = _select_penalty(basis, eigenvalues, moments, landmark_targets)
    design_weights = eigenvectors @ (moments / (eigenvalues + penalty)[:, None])
    coefficients = torch.zeros_like(landmark_targets)
    coefficients[indices] = torch.linalg.solve_triangular(factor, design_weights, upper=True)
    return coefficients


@torch.no_grad()
def fit_kernel_ridge(
    regressor: KernelRegressor,
    features: Tensor,
    sample_indices: np.ndarray,
    targets: np.ndarray,
    class_weights: Tensor | None,
) -> None:
    """Fits `regressor` in place to the rows `sample_indices` of `features` [samples, size] and of `targets`."""
    class_count = len(regressor.intercept)
    landmark_count = min(len(sample_indices), MAX_LANDMARKS, MAX_COEFFICIENTS // class_count)
    regressor.allocate_landmarks(landmark_count)
    if not landmark_count:
        regressor.intercept.zero_()
        return

    def load_targets(indices: np.ndarray) -> Tensor:
        return encode_targets(torch.from_numpy(targets[indices]).to(features.device), class_count, class_weights)

    def iter_chunks() -> Iterator[np.ndarray]:
        for start in range(0, len(sample_indices), landmark_count):
            yield sample_indices[start : start + landmark_count]

    landmark_indices = sample_indices[select_subsample(targets[sample_indices], landmark_count)]
    regressor.fit_standardization(features[landmark_indices])
    regressor.landmarks.copy_(regressor.standardize_features(features[landmark_indices]))
    target_sums = torch.stack([load_targets(chunk).sum(0) for chunk in iter_chunks()])
    regressor.intercept.copy_(target_sums.sum(0) / len(sample_indices))

    landmark_similarities = regressor.compute_similarities(regressor.landmarks)
    landmark_targets = load_targets(landmark_indices) - regressor.intercept
    if landmark_count == len(sample_indices):
        coefficients = _solve_exact_ridge(landmark_similarities, landmark_targets)
    else:
        chunks = (
            (
                regressor.compute_similarities(regressor.standardize_features(features[chunk])),
                load_targets(chunk) - regressor.intercept,
            )
            for chunk in iter_chunks()
        )
        coefficients = _solve_nystrom_ridge(landmark_similarities, landmark_targets, chunks)
    regressor.coefficients.copy_(coefficients)
