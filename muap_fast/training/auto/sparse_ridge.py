"""Ridge regression on a sparse design, by conjugate gradients on all target columns at once."""

import torch
from torch import Tensor

from muap_fast.modalities.terms import SparseMatrix
from muap_fast.model.sparse_matrix import DeviceSparseMatrix

TOLERANCE = 1e-3  # of each column's residual, relative to its right-hand side
MAX_ITERATIONS = 200  # It keeps the time linear in the design's size.


def _divide_or_zero(numerators: Tensor, denominators: Tensor) -> Tensor:
    """A denominator is zero for a column that is solved exactly, as that of a class without samples is."""
    return torch.where(denominators > 0, numerators / denominators, 0.0)


def solve_sparse_ridge(design: SparseMatrix, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Returns the coefficients [terms, columns] and the unpenalized intercept [columns], on the device of `targets`.

    `design` is float32 [samples, terms], and `targets` is [samples, columns].
    """
    matrix = DeviceSparseMatrix(design, targets.device)
    transposed_matrix = DeviceSparseMatrix(design.T.tocsr(), targets.device)

    def multiply_centered_transpose(values: Tensor) -> Tensor:
        """Centering `values` [samples, columns] equals centering the design, which would make it dense."""
        return transposed_matrix @ (values - values.mean(0))

    # The diagonal's square root needs fewer iterations than the diagonal, because a word's n-grams are collinear.
    diagonal = torch.from_numpy(design.power(2).sum(0)).to(targets) + penalty
    preconditioner = diagonal.rsqrt()[:, None]
    residual = multiply_centered_transpose(targets)
    max_residual_norms = TOLERANCE * residual.norm(dim=0)
    coefficients = torch.zeros_like(residual)
    direction = preconditioner * residual
    residual_products = (residual * direction).sum(0)
    for _ in range(MAX_ITERATIONS):
        is_active = residual.norm(dim=0) > max_residual_norms
        if not is_active.any():
            break
        product = multiply_centered_transpose(matrix @ direction).add_(direction, alpha=penalty)
        step_sizes = is_active * _divide_or_zero(residual_products, (direction * product).sum(0))
        coefficients.addcmul_(direction, step_sizes)
        residual.addcmul_(product, step_sizes, value=-1)
        preconditioned_residual = preconditioner * residual
        previous_products, residual_products = residual_products, (residual * preconditioned_residual).sum(0)
        momentum = is_active * _divide_or_zero(residual_products, previous_products)
        direction = preconditioned_residual.addcmul_(direction, momentum)
    return coefficients, (targets - matrix @ coefficients).mean(0)
