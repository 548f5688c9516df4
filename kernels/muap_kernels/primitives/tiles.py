"""Triton functions that load and store tiles of contiguous, row-major matrices, with masks at the edges."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    """The position of a tile, and the shape of the matrix that contains it."""

    row_start: tl.tensor
    column_start: tl.tensor
    row_count: tl.tensor  # of the matrix
    column_count: tl.tensor  # of the matrix


@triton.jit
def _get_pointers_and_mask(
    matrix_ptr: tl.tensor, tile: Tile, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row_indices = tile.row_start + tl.arange(0, BLOCK_M)[:, None]
    column_indices = tile.column_start + tl.arange(0, BLOCK_N)[None, :]
    pointers = matrix_ptr + row_indices * tile.column_count + column_indices
    return pointers, (row_indices < tile.row_count) & (column_indices < tile.column_count)


@triton.jit
def load_tile(matrix: tl.tensor, tile: Tile, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns [BLOCK_M, BLOCK_N], with zeros outside the matrix. `matrix` is a pointer or a TMA descriptor."""
    if isinstance(matrix, tl.tensor):
        pointers, mask = _get_pointers_and_mask(matrix, tile, BLOCK_M, BLOCK_N)
        values = tl.load(pointers, mask=mask, other=0.0)
    else:
        values = matrix.load([tile.row_start, tile.column_start])
    return values


@triton.jit
def store_tile(matrix: tl.tensor, tile: Tile, values: tl.tensor) -> None:
    """Stores those of `values` that lie inside the matrix. `matrix` is a pointer or a TMA descriptor."""
    if isinstance(matrix, tl.tensor):
        pointers, mask = _get_pointers_and_mask(matrix, tile, values.shape[0], values.shape[1])
        tl.store(pointers, values, mask=mask)
    else:
        matrix.store([tile.row_start, tile.column_start], values.to(matrix.dtype))


@triton.jit
def load_vector(vector_ptr: tl.tensor, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns float32 [BLOCK] from index `start` of a vector, with zeros from index `length` on."""
    indices = start + tl.arange(0, BLOCK)
    return tl.load(vector_ptr + indices, mask=indices < length, other=0.0).to(tl.float32)


@triton.jit
def mask_first_column_tile(row_indices: tl.tensor, row_count: tl.tensor, column_start: tl.tensor) -> tl.tensor:
    """Returns the mask for storing one value for each of `row_indices`, which only the tile at `column_start` 0 does.

    Triton 3.9's interpreter gives `vector_mask & scalar_mask` an integer dtype, so the scalar selects the bound.
    """
    return row_indices < tl.where(column_start == 0, row_count, 0)
