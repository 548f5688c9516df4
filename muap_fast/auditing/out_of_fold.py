"""Leave-one-group-out predictions of a kernel ridge regression, in closed form.

Every group is a fold of its own, and no fold needs a refit. With more samples than `MAX_LANDMARKS` the kernel is
Nyström's approximation, so time and memory are linear in the number of samples.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from muap_fast.auditing.inputs import TowerFeatures
from muap_fast.data.hashes import hash_with_salt
from muap_fast.model.kernel_regressor import KernelRegressor, TableKernelRegressor

MAX_LANDMARKS = 2048
PENALTY = 1.0
KERNEL_JITTER = 1e-3  # Duplicate landmarks make their kernel matrix singular.
CHUNK_SIZE = 4096  # samples in one matrix product


def select_references(sample_indices: np.ndarray, max_count: int) -> np.ndarray:
    """Returns a sorted pseudorandom subset of `sample_indices`, which depends on no label."""
    order = hash_with_salt(sample_indices.astype(np.uint64), "references").argsort()
    return np.sort(sample_indices[order[:max_count]])


def iter_chunks(sample_indices: np.ndarray, chunk_size: int) -> Iterator[np.ndarray]:
    for start in range(0, len(sample_indices), chunk_size):
        yield sample_indices[start : start + chunk_size]


def _iter_group_batches(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the sample indices [groups of one size, that size] of every group in `groups` [samples]."""
    sizes = np.bincount(groups)[groups]
    order = np.lexsort([groups, sizes])
    distinct_sizes, starts = np.unique(sizes[order], return_index=True)
    for size, sample_indices in zip(distinct_sizes.tolist(), np.split(order, starts[1:]), strict=True):
        yield from iter_chunks(sample_indices.reshape(-1, size), max(1, CHUNK_SIZE // size))


def _whiten_rows(rows: Tensor, covariance: Tensor) -> Tensor:
    """Multiplies `rows` [samples, size] in place by the inverse transposed Cholesky factor of `covariance`."""
    factor = torch.linalg.cholesky(covariance.double()).float()
    for chunk in rows.split(CHUNK_SIZE):
        chunk.copy_(torch.linalg.solve_triangular(factor.T, chunk, upper=True, left=False))
    return rows


def fit_kernel(tower: TowerFeatures, landmark_indices: np.ndarray) -> KernelRegressor:
    """Returns the kernel of `--method auto` with those samples as its landmarks. It has no coefficients."""
    regressor = (
        TableKernelRegressor(tower.readout_size, class_count=1)
        if tower.is_table
        else KernelRegressor(tower.readout_size, tower.block_size, tower.block_count, class_count=1)
    )
    regressor.to(tower.values.device)
    landmark_features = tower.values[landmark_indices]
    regressor.fit_standardization(landmark_features)
    regressor.landmarks = regressor.standardize_features(landmark_features)
    return regressor


def _compute_kernel_design(tower: TowerFeatures, sample_indices: np.ndarray, landmark_indices: np.ndarray) -> Tensor:
    """Returns [sample_indices, landmarks + 1]: features whose inner product is the kernel, and a constant."""
    regressor = fit_kernel(tower, landmark_indices)
    design = tower.values.new_ones(len(sample_indices), len(landmark_indices) + 1)
    similarities = design[:, :-1]
    for rows, chunk in zip(similarities.split(CHUNK_SIZE), iter_chunks(sample_indices, CHUNK_SIZE), strict=True):
        rows.copy_(regressor.compute_similarities(regressor.standardize_features(tower.values[chunk])))
    kernel = regressor.compute_similarities(regressor.landmarks)
    kernel.diagonal().add_(KERNEL_JITTER)
    _whiten_rows(similarities, kernel)
    return design


def _compute_basis(design: Tensor, fit_mask: Tensor) -> Tensor:
    """Transforms `design` in place into B, such that the ridge regression on the targets Y has the weights B^T Y.

    `fit_mask` [samples, 1] is 1 for the rows that are fitted, and 0 for the others.
    """
    gram = PENALTY * torch.eye(design.shape[1], dtype=torch.float64, device=design.device)
    for rows, row_mask in zip(design.split(CHUNK_SIZE), fit_mask.split(CHUNK_SIZE), strict=True):
        gram += rows.T @ (rows * row_mask)
    return _whiten_rows(design, gram)


def _compute_group_effects(rows: Tensor, fitted_rows: Tensor, residuals: Tensor) -> Tensor:
    """Returns the part of each group's predictions that is due to its own targets, in the shape of `residuals`.

    `rows` are [groups, group size, directions] in the basis, and `residuals` [groups, group size, classes]. Removing
    the fitted rows F with the residuals R subtracts (I - F^T F)^-1 F^T R = F^T (I - F F^T)^-1 R from the weights.
    """
    _, group_size, direction_count = rows.shape
    identity = torch.eye(min(group_size, direction_count), device=rows.device)
    if group_size > direction_count:
        return rows @ torch.linalg.solve(identity - fitted_rows.mT @ fitted_rows, fitted_rows.mT @ residuals)
    return rows @ fitted_rows.mT @ torch.linalg.solve(identity - fitted_rows @ fitted_rows.mT, residuals)


def predict_out_of_fold(tower: TowerFeatures, targets: Tensor, is_fitted: np.ndarray, groups: np.ndarray) -> Tensor:
    """Estimates `targets` [samples, classes] from the `is_fitted` samples of all other `groups`, both [samples].

    A sample that lacks `tower` gets zeros. Some fitted sample must have it.
    """
    sample_indices = np.flatnonzero(tower.is_present)
    landmark_indices = select_references(np.flatnonzero(tower.is_present & is_fitted), MAX_LANDMARKS)
    fit_mask = targets.new_tensor(is_fitted[sample_indices])[:, None]
    basis = _compute_basis(_compute_kernel_design(tower, sample_indices, landmark_indices), fit_mask)
    fitted_targets = targets[torch.from_numpy(sample_indices)] * fit_mask
    weights = basis.T @ fitted_targets
    predictions = basis @ weights
    residuals = fitted_targets - predictions * fit_mask
    scores = torch.zeros_like(targets)
    for members in _iter_group_batches(groups[sample_indices]):
        rows = basis[members]
        effects = _compute_group_effects(rows, rows * fit_mask[members], residuals[members])
        scores[sample_indices[members]] = predictions[members] - effects
    return scores
