import pytest
import torch

from muap_kernels.dispatch.agreement import KernelMismatchError, require_agreement


def test_error_in_zero_tensor_is_relative_to_other_tensors():
    large = torch.full((4,), 300.0)
    zeros = torch.zeros(4)
    require_agreement("norm", (large, zeros + 1e-5), (large, zeros))
    with pytest.raises(KernelMismatchError, match="norm"):
        require_agreement("norm", (large, zeros + 1e-2), (large, zeros))


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_overflow_in_reference_excludes_only_its_row(overflow):
    matrix = torch.ones(3, 4)
    matrix[0, 1] = overflow
    vector = torch.ones(2)
    expected = (matrix, vector)
    require_agreement("norm", (torch.ones(3, 4), vector), expected)
    for actual in [(2 * matrix, vector), (matrix * torch.nan, vector), (matrix, torch.zeros(2))]:
        with pytest.raises(KernelMismatchError, match="norm"):
            require_agreement("norm", actual, expected)


@pytest.mark.parametrize("row_count", [1, 3])
def test_overflow_in_every_row_excludes_only_overflowed_elements(row_count):
    expected = torch.ones(row_count, 4)
    expected[:, 1] = torch.inf
    require_agreement("norm", torch.ones(row_count, 4), expected)
    with pytest.raises(KernelMismatchError, match="norm"):
        require_agreement("norm", torch.zeros(row_count, 4), expected)


def test_values_whose_squares_overflow_are_compared():
    with pytest.raises(KernelMismatchError, match="norm"):
        require_agreement("norm", torch.full((4,), 2e30), torch.full((4,), 1e30))
