"""Perceptual signatures of images, and the test of whether two signatures show the same image.

A signature is uint8 [SIGNATURE_BYTES]: a 32 x 32 luma plane, then an 8 x 8 RGB plane. A descriptor is a short vector of
its lowest DCT coefficients, for nearest-neighbor search. The export inlines this module, so it must import nothing from
muap_fast.
"""

import numpy as np
import scipy  # It loads each submodule on first use, so prediction does not wait for them.

LUMA_SIDE = 32
COLOR_SIDE = 8
LUMA_BYTES = LUMA_SIDE**2
SIGNATURE_BYTES = LUMA_BYTES + 3 * COLOR_SIDE**2
LUMA_WEIGHTS = np.array([77, 150, 29], np.int32)  # BT.601, in 256ths
CHROMA_MATRIX = np.array([[-0.169, 0.5], [-0.331, -0.419], [0.5, -0.081]], np.float32)  # from RGB to Cb and Cr
# The number of DCT frequencies in a descriptor, along each axis.
LUMA_FREQUENCIES = 6
CHROMA_FREQUENCIES = 2
DESCRIPTOR_SIZE = LUMA_FREQUENCIES**2 + 2 * CHROMA_FREQUENCIES**2
BATCH_SIZE = 2048

# The tolerances are in 8-bit levels. The manual lists the detection and false positive rates that they give.
MIN_CONTRAST = 8  # Below this luma range, only equal signatures match.
BASE_TOLERANCE = 5.0
BASE_TOLERANCE_PER_CONTRAST = 0.06
TOLERANCE_PER_LOCAL_RANGE = 0.2
MAX_BLUR = 0.3  # the weight of the Laplacian by which resampling may blur or sharpen an image
MAX_PEAK_TO_NOISE = 8.0
MIN_NOISE = 0.5
# These apply to small images. An error is the RMS of a difference, and the band's frequencies are along each axis.
LOW_BAND_FREQUENCIES = 12
MAX_LOW_BAND_ERROR_RATIO = 0.7
MAX_ERROR_PER_AMPLITUDE = 0.5
MAX_PEAK_TO_MEDIAN = 12.0
MIN_FLATNESS = 0.3  # the median magnitude of a broadband spectrum's coefficients, divided by their RMS
MAX_CHROMA_DISTANCE = 4.0  # between the chroma parts of two descriptors


def compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Returns uint8 [images, SIGNATURE_BYTES] for `thumbnails`, uint8 [images, 32, 32, 3].

    It uses only integer arithmetic, so that all machines compute the same result.
    """
    block_side = LUMA_SIDE // COLOR_SIDE
    luma = (thumbnails @ LUMA_WEIGHTS + 128) >> 8
    vertical_sums = thumbnails.reshape(-1, COLOR_SIDE, block_side, 3 * LUMA_SIDE).sum(2, dtype=np.int32)
    block_sums = vertical_sums.reshape(-1, COLOR_SIDE**2, block_side, 3).sum(2)
    color = (block_sums + block_side**2 // 2) // block_side**2
    return np.hstack([luma.reshape(-1, LUMA_BYTES), color.reshape(-1, 3 * COLOR_SIDE**2)]).astype(np.uint8)


def _get_luma(signatures: np.ndarray) -> np.ndarray:
    """Returns the luma planes of `signatures`, float32 [images, 32, 32]."""
    return signatures[:, :LUMA_BYTES].reshape(-1, LUMA_SIDE, LUMA_SIDE).astype(np.float32)


def _get_chroma(signatures: np.ndarray) -> np.ndarray:
    """Returns the Cb and Cr planes of `signatures`, float32 [images, 2, 8, 8]."""
    chroma = signatures[:, LUMA_BYTES:].reshape(-1, 3).astype(np.float32) @ CHROMA_MATRIX
    return chroma.reshape(-1, COLOR_SIDE, COLOR_SIDE, 2).transpose(0, 3, 1, 2)


def _compute_contrast(signatures: np.ndarray) -> np.ndarray:
    """Returns the luma range of each of `signatures`, float32 [images]."""
    return np.ptp(signatures[:, :LUMA_BYTES], axis=1).astype(np.float32)


def _compute_low_frequencies(planes: np.ndarray, frequency_count: int) -> np.ndarray:
    """Returns [images, coefficients]: the lowest DCT coefficients of `planes` [images, ..., side, side], mean first."""
    side = planes.shape[-1]
    basis = scipy.fft.dct(np.eye(side, dtype=np.float32), axis=0, norm="ortho")[:frequency_count]
    coefficients = basis @ planes @ basis.T / side
    return coefficients.reshape(len(planes), np.prod(coefficients.shape[1:]))


def compute_descriptors(signatures: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the descriptors, float32 [indices, DESCRIPTOR_SIZE], and contrasts [indices] of `signatures[indices]`.

    The distance of two descriptors is the RMS difference of the low-pass filtered images.
    """
    descriptors = np.empty((len(indices), DESCRIPTOR_SIZE), np.float32)
    contrasts = np.empty(len(indices), np.float32)
    for start in range(0, len(indices), BATCH_SIZE):
        batch_slice = slice(start, start + BATCH_SIZE)
        batch = signatures[indices[batch_slice]]
        luma = _compute_low_frequencies(_get_luma(batch), LUMA_FREQUENCIES)
        chroma = _compute_low_frequencies(_get_chroma(batch), CHROMA_FREQUENCIES)
        descriptors[batch_slice] = np.hstack([luma, chroma])
        contrasts[batch_slice] = _compute_contrast(batch)
    return descriptors, contrasts


def _is_within_tolerance(error: np.ndarray, planes: np.ndarray, window: int, base_tolerance: np.ndarray) -> np.ndarray:
    """Returns bool [pairs] for `error` [pairs, ..., side, side]. The tolerance grows near the edges in `planes`."""
    local_range = scipy.ndimage.maximum_filter(planes, window, axes=(-2, -1))
    local_range -= scipy.ndimage.minimum_filter(planes, window, axes=(-2, -1))
    excess = np.abs(error) - TOLERANCE_PER_LOCAL_RANGE * local_range
    return excess.max(tuple(range(1, excess.ndim))) <= base_tolerance


def _match_luma(first: np.ndarray, second: np.ndarray, base_tolerance: np.ndarray) -> np.ndarray:
    """Returns bool [pairs]: whether the luma planes `first` and `second`, float32 [pairs, 32, 32], match."""
    mean = (first + second) / 2
    difference = first - second
    axes = (1, 2)
    laplacian = scipy.ndimage.laplace(mean, axes=axes)
    blur = (difference * laplacian).sum(axes) / (np.square(laplacian).sum(axes) + 1)
    residual = difference - blur.clip(-MAX_BLUR, MAX_BLUR)[:, None, None] * laplacian
    # Compression and resampling disturb every edge. An edit, such as another caption, disturbs only a few.
    edges = np.abs(laplacian)
    noise = (np.abs(difference) * edges).sum(axes) / (edges.sum(axes) + 1) + MIN_NOISE
    is_spread = np.abs(residual).max(axes) <= MAX_PEAK_TO_NOISE * noise
    return is_spread & _is_within_tolerance(residual, mean, 7, base_tolerance)


def _compute_rms(values: np.ndarray) -> np.ndarray:
    """Returns the root mean square, [pairs], of `values` [pairs, ...]."""
    return np.sqrt(np.square(values).mean(tuple(range(1, values.ndim))))


def _is_spread(difference: np.ndarray) -> np.ndarray:
    """Returns bool [pairs]: whether the largest magnitude in `difference` [pairs, ...] is not far above the median."""
    errors = np.abs(difference).reshape(len(difference), np.prod(difference.shape[1:]))
    return errors.max(1) <= MAX_PEAK_TO_MEDIAN * (np.median(errors, 1) + MIN_NOISE)


def _match_chroma(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns bool [pairs]: whether the chroma planes `first` and `second`, float32 [pairs, 2, 8, 8], match."""
    difference = first - second
    # Subsampling the chroma of a small image changes every value, so only the low frequencies can be compared.
    distances = np.linalg.norm(_compute_low_frequencies(difference, CHROMA_FREQUENCIES), axis=1)
    is_subsampled = (distances <= MAX_CHROMA_DISTANCE) & _is_spread(difference)
    return is_subsampled | _is_within_tolerance(difference, (first + second) / 2, 3, np.array(BASE_TOLERANCE))


def _match_small_luma(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Like `_match_luma`, but for images so small that a copy differs in every value.

    Compression and resampling preserve the low band. Independent noise on one template, or an edit, does not.
    """
    difference = first - second
    low_band_error = _compute_rms(_compute_low_frequencies(difference, LOW_BAND_FREQUENCIES))
    white_noise_error = _compute_rms(difference) / LUMA_SIDE  # of each coefficient, if the difference were white
    matches = low_band_error <= MAX_LOW_BAND_ERROR_RATIO * white_noise_error
    pairs = np.flatnonzero(matches)
    amplitude = _compute_rms(_compute_low_frequencies((first[pairs] + second[pairs]) / 2, LOW_BAND_FREQUENCIES)[:, 1:])
    is_small = low_band_error[pairs] <= MAX_ERROR_PER_AMPLITUDE * amplitude
    spectrum = np.abs(_compute_low_frequencies(difference[pairs], LUMA_SIDE))
    is_broadband = np.median(spectrum, 1) >= MIN_FLATNESS * white_noise_error[pairs]  # Fine stripes are not.
    matches[pairs] = is_small & is_broadband & _is_spread(difference[pairs])
    return matches


def match_signatures(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns bool [pairs]: whether re-encoding or resizing explains the difference of `first` and `second`.

    Both are uint8 [pairs, SIGNATURE_BYTES].
    """
    matches = (first == second).all(1)
    contrast = np.minimum(_compute_contrast(first), _compute_contrast(second))
    base_tolerance = np.minimum(BASE_TOLERANCE, BASE_TOLERANCE_PER_CONTRAST * contrast)
    pairs = np.flatnonzero(~matches & (contrast >= MIN_CONTRAST))
    pairs = pairs[_match_chroma(_get_chroma(first[pairs]), _get_chroma(second[pairs]))]
    first_luma, second_luma = _get_luma(first[pairs]), _get_luma(second[pairs])
    matches[pairs] = _match_luma(first_luma, second_luma, base_tolerance[pairs])
    matches[pairs] |= _match_small_luma(first_luma, second_luma)
    return matches
