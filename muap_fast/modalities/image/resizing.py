"""Pillow's antialiased resize on the device, with a constant number of launches for images of any sizes.

Pillow resizes the width, rounds to 8 bits, and resizes the height, with 22-bit fixed-point weights. Such sums are exact
in float64, so the pixels equal Pillow's whatever else is in the batch. A crop computes only the pixels that it keeps.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.modalities.image.sizing import DecodeConfig, Filter, Size, get_center_slice

WEIGHT_SCALE = 2**22
# Maps a filter to its support radius and to its weight at a distance within that radius.
_FILTER_KERNELS = {
    "bicubic": (2, lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)),
    "bilinear": (1, lambda x: 1 - x),
}


@lru_cache(maxsize=2048)
def _compute_filter_taps(
    input_side: int, uncropped_side: int, target_side: int, filter_name: Filter
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input indices and the weights, each [target_side, taps], of the output pixels along one side."""
    support, kernel = _FILTER_KERNELS[filter_name]
    scale = input_side / uncropped_side
    filter_scale = max(scale, 1.0)
    centers = (np.arange(uncropped_side)[get_center_slice(uncropped_side, target_side), None] + 0.5) * scale
    starts = (centers - support * filter_scale + 0.5).astype(int).clip(min=0)
    ends = (centers + support * filter_scale + 0.5).astype(int).clip(max=input_side)
    indices = starts + np.arange((ends - starts).max())
    distances = np.abs((indices - centers + 0.5) * (1 / filter_scale))
    weights = np.where((distances < support) & (indices < ends), kernel(distances), 0)
    weights /= weights.cumsum(1)[:, -1:]  # Unlike `sum`, this adds in Pillow's order.
    rounded_weights = np.trunc(weights * WEIGHT_SCALE + np.copysign(0.5, weights)) / WEIGHT_SCALE
    return indices.clip(max=input_side - 1).astype(np.int32), rounded_weights.astype(np.float32)


class _ResizePass:
    """Resizes one side of a batch of images, which are padded to the longest of `input_sides`."""

    def __init__(
        self,
        input_sides: Sequence[int],
        uncropped_sides: Sequence[int],
        target_side: int,
        filter_name: Filter,
        pin_memory: bool,
    ) -> None:
        image_count = len(input_sides)
        taps = [
            _compute_filter_taps(input_side, uncropped_side, target_side, filter_name)
            for input_side, uncropped_side in zip(input_sides, uncropped_sides, strict=True)
        ]
        shape = image_count, target_side, max(tap_indices.shape[1] for tap_indices, _ in taps)
        self._indices = torch.empty(shape, dtype=torch.int32, pin_memory=pin_memory)
        self._weights = torch.empty(shape, dtype=torch.float32, pin_memory=pin_memory)
        indices = self._indices.numpy()
        weights = self._weights.numpy()
        indices.fill(0)
        weights.fill(0)
        for image_index, (tap_indices, tap_weights) in enumerate(taps):
            tap_count = tap_indices.shape[1]
            indices[image_index, :, :tap_count] = tap_indices
            weights[image_index, :, :tap_count] = tap_weights
        indices += np.arange(image_count, dtype=np.int32)[:, None, None] * max(input_sides)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Maps uint8 `pixels` [images, other side, padded side, 3] to uint8 [images, target side, other side, 3]."""
        image_count, other_side, padded_side, _ = pixels.shape
        lines = pixels.transpose(1, 2).to(torch.float64, memory_format=torch.contiguous_format)
        indices = self._indices.to(pixels.device, non_blocking=True).flatten(0, 1)
        weights = self._weights.to(pixels.device, non_blocking=True).flatten(0, 1).double()
        sums = F.embedding_bag(
            indices, lines.view(image_count * padded_side, -1), mode="sum", per_sample_weights=weights
        )
        return sums.add_(0.5).clamp_(0, 255).to(torch.uint8).view(image_count, -1, other_side, 3)


def _compute_line_offsets(heights: Sequence[int], widths: Sequence[int]) -> np.ndarray:
    """Returns [images, max(heights)]: the byte offset of each pixel line in the concatenated RGB images.

    An image that is shorter than the tallest repeats its last line.
    """
    line_counts = np.array(heights)[:, None]
    line_bytes = 3 * np.array(widths)[:, None]
    image_bytes = line_counts * line_bytes
    line_indices = np.minimum(np.arange(max(heights)), line_counts - 1)
    return image_bytes.cumsum(0) - image_bytes + line_indices * line_bytes


class StagedImages:
    """`images`, each uint8 [height, width, 3], in one staging buffer, with the weights that resize them.

    The constructor uses no CUDA stream, so any thread can call it.
    """

    def __init__(
        self, images: Sequence[np.ndarray], target_size: Size, config: DecodeConfig, device: torch.device
    ) -> None:
        self._device = device
        pin_memory = device.type == "cuda"
        heights, widths, _ = zip(*(image.shape for image in images), strict=True)
        self._padded_shape = len(images), max(heights), max(widths), 3
        byte_count = sum(image.size for image in images)
        have_equal_sizes = byte_count == len(images) * max(heights) * max(widths) * 3

        # Every line is read with the width of the widest image, so the last line needs padding.
        padding_bytes = 0 if have_equal_sizes else 3 * max(widths)
        self._pixels = torch.empty(byte_count + padding_bytes, dtype=torch.uint8, pin_memory=pin_memory)
        np.concatenate([image.reshape(-1) for image in images], out=self._pixels.numpy()[:byte_count])

        self._line_offsets: Tensor | None = None
        if not have_equal_sizes:
            line_offsets = _compute_line_offsets(heights, widths)
            self._line_offsets = torch.empty(line_offsets.size, dtype=torch.int64, pin_memory=pin_memory)
            self._line_offsets.numpy()[:] = line_offsets.ravel()

        self._passes = []
        if not have_equal_sizes or self._padded_shape[1:3] != target_size:
            uncropped_sizes = [
                config.get_uncropped_size(height, width, target_size)
                for height, width in zip(heights, widths, strict=True)
            ]
            uncropped_heights, uncropped_widths = zip(*uncropped_sizes, strict=True)
            self._passes = [
                _ResizePass(widths, uncropped_widths, target_size[1], config.filter, pin_memory),
                _ResizePass(heights, uncropped_heights, target_size[0], config.filter, pin_memory),
            ]

    def resize_on_device(self) -> Tensor:
        """Returns uint8 [images, *target_size, 3] on the device. The work is queued on the current stream."""
        pixels = self._pixels.to(self._device, non_blocking=True)
        if self._line_offsets is not None:
            # A line is padded with the bytes that follow it, whose weights are 0.
            windows = pixels.unfold(0, 3 * self._padded_shape[2], 1)
            pixels = windows[self._line_offsets.to(self._device, non_blocking=True)]
        pixels = pixels.view(self._padded_shape)
        for resize_pass in self._passes:
            pixels = resize_pass(pixels)
        return pixels
