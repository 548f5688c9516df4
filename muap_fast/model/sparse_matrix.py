"""A sparse matrix on the device, for products with dense matrices of few columns."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.modalities.terms import SparseMatrix
from muap_fast.runtime.transfers import to_device


class DeviceSparseMatrix:
    """A copy of SciPy's float32 CSR `matrix` [rows, columns]."""

    def __init__(self, matrix: SparseMatrix, device: torch.device) -> None:
        self._column_indices, self._row_offsets = (
            to_device(torch.from_numpy(array.astype(np.int32, copy=False)), device)
            for array in (matrix.indices, matrix.indptr[:-1])
        )
        self._values = to_device(torch.from_numpy(matrix.data), device)

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Returns [rows, n] for `dense` [columns, n]. Unlike cuSPARSE's product, it is deterministic."""
        return F.embedding_bag(
            self._column_indices, dense, self._row_offsets, mode="sum", per_sample_weights=self._values
        )
