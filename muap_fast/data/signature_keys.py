"""64-bit keys of quantized descriptors, by which a Bloom filter recognizes a re-encoded or resized image.

Training stores the key of the grid cell that contains an image's descriptor. A lookup also probes the adjacent cells
from which noise may have moved the descriptor. Adapters store these keys, so they must not change.
"""

from typing import NamedTuple

import numpy as np

from muap_fast.data.hashes import hash_with_salt
from muap_fast.data.near_duplicates import find_neighbors
from muap_fast.data.signatures import DESCRIPTOR_SIZE, MIN_CONTRAST

CELL_SIZES = (4.0, 1.0)  # in 8-bit levels, largest first
MIN_DISTANCE_IN_CELLS = 2.0  # A cell size separates an image from all others that are at least this far away.
# A lookup crosses the nearest boundary on up to PROBED_AXES axes, if it is within this fraction of the cell size.
PROBED_AXES = 7
MAX_BOUNDARY_DISTANCE = 0.2
PROBE_COUNT = len(CELL_SIZES) * 2**PROBED_AXES

_AXES = np.arange(DESCRIPTOR_SIZE, dtype=np.uint64)
_GRID_OFFSETS = hash_with_salt(_AXES, "cell offset") / 2.0**64  # These keep a coefficient of 0 off the boundaries.


class _Cells(NamedTuple):
    keys: np.ndarray  # uint64 [images]
    positions: np.ndarray  # [images, axes]: each descriptor's coordinates within its cell, from 0 to 1
    key_strides: np.ndarray  # uint64 [axes]: the change in the key from one cell to the next


def _hash_cells(descriptors: np.ndarray, cell_size: float) -> _Cells:
    cell_indices, positions = np.divmod(descriptors / cell_size + _GRID_OFFSETS, 1)
    key_strides = hash_with_salt(_AXES, f"cell size {cell_size}")
    keys = cell_indices.astype(np.int64).view(np.uint64) @ key_strides + key_strides.sum()
    return _Cells(keys, positions, key_strides)


def compute_stored_keys(descriptors: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Returns uint64 [keys] for distinct images. Each uses the largest cell size that separates it from the others.

    `descriptors` and `contrasts` come from `compute_descriptors`. A blank image has no key. Nor has an image that is
    too close to another, as memes with one background are.
    """
    nearest_distances = np.full(len(descriptors), np.inf)
    pairs, distances = find_neighbors(descriptors, 1, MIN_DISTANCE_IN_CELLS * CELL_SIZES[0])
    for image_indices in pairs:
        np.minimum.at(nearest_distances, image_indices, distances)
    keys = []
    is_pending = contrasts >= MIN_CONTRAST
    for cell_size in CELL_SIZES:
        is_separated = is_pending & (nearest_distances > MIN_DISTANCE_IN_CELLS * cell_size)
        keys.append(_hash_cells(descriptors[is_separated], cell_size).keys)
        is_pending &= ~is_separated
    return np.concatenate(keys)


def compute_probe_keys(descriptors: np.ndarray) -> np.ndarray:
    """Returns uint64 [images, PROBE_COUNT]: the keys of each descriptor's cells and of those across near boundaries."""
    keys_by_cell_size = []
    for cell_size in CELL_SIZES:
        cells = _hash_cells(descriptors, cell_size)
        boundary_distances = np.minimum(cells.positions, 1 - cells.positions)
        key_deltas = np.where(cells.positions < 0.5, -cells.key_strides, cells.key_strides)
        key_deltas[boundary_distances > MAX_BOUNDARY_DISTANCE] = 0
        nearest_axes = boundary_distances.argsort(1)[:, :PROBED_AXES]
        probe_keys = cells.keys[:, None]
        for key_delta in np.take_along_axis(key_deltas, nearest_axes, 1).T:
            probe_keys = np.hstack([probe_keys, probe_keys + key_delta[:, None]])
        keys_by_cell_size.append(probe_keys)
    return np.hstack(keys_by_cell_size)
