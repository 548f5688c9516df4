"""Uploads index arrays as arithmetic progressions, so that the host's work grows with samples and not with tokens."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Sections start on 16 bytes. Otherwise Triton would compile a kernel for each alignment.
SECTION_ALIGNMENT = 4

SectionNames = str | tuple[str, ...]


class Ranges(NamedTuple):
    """The concatenation of the progressions start, start + step, … of the given lengths, modulo 2³².

    The three fields broadcast to one shape. `Ranges(values)` stands for `values` itself.
    """

    starts: np.ndarray | int
    lengths: np.ndarray | int = 1
    steps: np.ndarray | int = 1


class RangeTable:
    """The progressions of several named sections of one index tensor.

    A key with several names gives each of them one slice along the first axis of its `Ranges`.
    """

    def __init__(self, ranges_by_name: Mapping[SectionNames, Ranges]) -> None:
        self.sections: dict[str, slice] = {}  # of the result of `upload_indices`
        self._columns: dict[SectionNames, tuple[slice, int]] = {}  # each key's progressions, and its number of names
        self._total_length = 0
        blocks = []
        column_count = 0
        for key, ranges in ranges_by_name.items():
            if names := (key,) if isinstance(key, str) else key:
                blocks.append(self._append_sections(names, ranges))
                self._columns[key] = slice(column_count, column_count + blocks[-1].shape[1]), len(names)
                column_count += blocks[-1].shape[1]
        self._progressions = np.concatenate(blocks, axis=1)
        starts, lengths, steps = self._progressions
        starts -= steps * (lengths.cumsum() - lengths)  # the value that each progression would have at position 0

    def _append_sections(self, names: tuple[str, ...], ranges: Ranges) -> np.ndarray:
        """Returns int64 [3, progressions], in which each name's progressions end with one that aligns the next."""
        block = np.empty((3, *np.broadcast(*ranges).shape), np.int64)
        block[0], block[1], block[2] = ranges
        block = block.reshape(3, len(names), -1)
        padding = np.zeros((3, len(names), 1), np.int64)
        for index, length in enumerate(block[1].sum(1).tolist()):
            self.sections[names[index]] = slice(self._total_length, self._total_length + length)
            padding_length = -length % SECTION_ALIGNMENT
            padding[1, index, 0] = padding_length
            self._total_length += length + padding_length
        return np.concatenate([block, padding], axis=2).reshape(3, -1)

    def upload_indices(self, device: torch.device, offsets_by_name: Mapping[SectionNames, np.ndarray]) -> Tensor:
        """Returns one int32 tensor on `device`, without waiting for the device.

        The flattened offsets of a key are added to the leading progressions of each of its names.
        """
        progressions = self._progressions.copy()
        for key, offsets in offsets_by_name.items():
            columns, name_count = self._columns[key]
            progressions[0, columns].reshape(name_count, -1)[:, : offsets.size] += offsets.ravel()
        staged = torch.empty(progressions.shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        staged.numpy()[...] = progressions
        intercepts, repeats, slopes = staged.to(device, non_blocking=True).unbind()
        progression_index = torch.repeat_interleave(repeats, output_size=self._total_length)
        values = torch.arange(self._total_length, dtype=torch.int32, device=device)
        values.mul_(slopes.index_select(0, progression_index)).add_(intercepts.index_select(0, progression_index))
        return values
