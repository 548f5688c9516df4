"""Finds how many bits the 16-bit images of a data set use. One common depth preserves their relative brightness."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import permutations

import numpy as np

from muap_fast.cache.directory import PEAK_VALUE_STORE
from muap_fast.cache.metadata import load_or_compute_entries, run_on_reader_threads
from muap_fast.errors import DataError
from muap_fast.modalities.image.conversion import PER_IMAGE_BITS, get_bit_depth
from muap_fast.modalities.image.preprocessing import read_peak_value
from muap_fast.modalities.image.sources import BadImageError, EncodedImage
from muap_fast.runtime.console import ONCE_PER_PROCESS, logger

PEAK_BYTES = 8
# An image is nearly black if its peak is at most 15 of 255. Many such images may have another depth than the rest.
NEARLY_BLACK_BITS = 4
MAX_NEARLY_BLACK_FRACTION = 0.1
MIN_PEAK_RATIO = 2  # A peak that fits a lower depth, and is this many times below all others, suggests that depth.


def _read_peak_values(sources: Sequence[EncodedImage], indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the readable `indices`, and their int64 peaks as uint8 [readable, 8]. Decoding reports the others."""
    peak_by_index: dict[int, int] = {}

    def read_file(index: int) -> None:
        with suppress(BadImageError):
            peak_by_index[index] = read_peak_value(sources[index])

    run_on_reader_threads(read_file, indices, "peak")
    peak_values = np.fromiter(peak_by_index.values(), np.int64)
    return np.fromiter(peak_by_index, np.int64), peak_values[:, None].view(np.uint8)


def choose_image_bits(peak_values: np.ndarray) -> int:
    """Returns the depth that holds all `peak_values` [images], or PER_IMAGE_BITS if none is positive."""
    peak_values = peak_values[peak_values > 0]
    if not len(peak_values):
        return PER_IMAGE_BITS
    image_bits = get_bit_depth(int(peak_values.max()))
    low_peaks = peak_values[peak_values < 2 ** (image_bits - NEARLY_BLACK_BITS)]
    if image_bits > 8 and len(low_peaks) > MAX_NEARLY_BLACK_FRACTION * len(peak_values):
        raise DataError(
            f"the 16-bit images may have different bit depths: their values reach {peak_values.max():,}, but "
            f"{len(low_peaks):,} of {len(peak_values):,} end at {low_peaks.max():,} or below, and would be nearly "
            f"black. Pass --image-bits {PER_IMAGE_BITS} to scale each image by its own depth, --image-bits "
            f"{image_bits} if those images are dark, or --image-bits {get_bit_depth(int(low_peaks.max()))} if the "
            "higher values are hot pixels"
        )
    if image_bits != 16:
        logger.info(
            f"The values of the 16-bit images reach {peak_values.max():,}: they are read as {image_bits} bits",
            extra=ONCE_PER_PROCESS,
        )
    return image_bits


def load_peak_values(sources: Sequence[EncodedImage], digests: np.ndarray | None, read_order: np.ndarray) -> np.ndarray:
    """Returns int64 [sources]. `digests` [sources] are sorted and distinct, or None to bypass the cache."""
    compute_entries = partial(_read_peak_values, sources)
    values = load_or_compute_entries(
        PEAK_VALUE_STORE, digests, read_order, PEAK_BYTES, compute_entries, "Reading bit depths"
    )
    return values.view(np.int64).ravel()


def compute_min_peak_value(peak_values: np.ndarray | None) -> int:
    """Returns the peak below which an image probably has a lower depth than those of `peak_values`, or else 0."""
    if peak_values is None:
        return 0
    image_bits = get_bit_depth(int(peak_values.max(initial=0)))
    if image_bits == 8:
        return 0
    lower_depth_limit = 2 ** (image_bits - 2)
    return min(int(peak_values[peak_values > 0].min()) // MIN_PEAK_RATIO, lower_depth_limit)


def require_same_depth(peak_values_by_split: Mapping[str, np.ndarray]) -> None:
    """Raises DataError if all 16-bit images of one split peak far below all those of another."""
    for (name, peak_values), (other_name, other_peak_values) in permutations(peak_values_by_split.items(), 2):
        highest_peak = peak_values.max(initial=0)
        if 0 < highest_peak < compute_min_peak_value(other_peak_values):
            raise DataError(
                f"the 16-bit images may have different bit depths: their values reach {other_peak_values.max():,} in "
                f"the {other_name} split, and only {highest_peak:,} in the {name} split. Pass --image-bits "
                f"{PER_IMAGE_BITS} to scale each image by its own depth, or --image-bits "
                f"{get_bit_depth(int(other_peak_values.max()))} if the {name} images are dark"
            )
