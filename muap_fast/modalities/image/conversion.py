"""Converts an opened image to upright 8-bit RGB.

A *deep* image has more than 8 bits per channel. The export inlines this module, so it imports only the standard
library, NumPy and Pillow.
"""

import math
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

PER_IMAGE_BITS = 0  # the value of `image_bits` under which each image is scaled by its own bit depth
MAX_CLIPPED_FRACTION = 0.05  # This fraction of an image's values may be hot pixels or burned-in markers.

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow keeps the high byte of 16-bit color. Unpacked in the opposite byte order, the same data gives the low byte.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{channels};16{order}": f"{channels};16{opposite}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, opposite in _OPPOSITE_BYTE_ORDER.items()
} | {"LA;16B": "ARGB"}  # ARGB puts the second byte, the low byte of L, into the red channel

# A pixel is light or dark if all its channels pass these 8-bit levels.
_MIN_LIGHT_LEVEL = 216
_MAX_DARK_LEVEL = 48
_MIN_LIGHT_OUTLINE_FRACTION = 0.25
_MIN_DARK_AREA_FRACTION = 0.05
_MIN_ERASED_TO_VISIBLE_RATIO = 2
_MAX_ANALYZED_SIDE = 128
THUMBNAIL_SIDE = 32
_THUMBNAIL_REDUCING_GAP = 4
WHITE = (255, 255, 255)
GRAY = (128, 128, 128)
BLACK = (0, 0, 0)


class BitDepthError(ValueError):
    """An image's values suggest another bit depth than `image_bits`."""


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 to 8. Corrupt metadata, which is common on the web, counts as 1."""
    with suppress(SyntaxError, ValueError, struct.error):
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in range(2, 9):
            return orientation
    return 1


def transpose_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_TRANSPOSITIONS[orientation])


def _get_raw_mode(image: Any) -> str:
    """Returns the pixel layout of a PNG or TIFF file that is not loaded yet, and otherwise an empty string."""
    if image.format not in ("PNG", "TIFF") or not getattr(image, "tile", None) or image.fp is None:
        return ""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def has_deep_color(image: Image.Image) -> bool:
    """Whether `image` is a file that is not loaded yet, with several channels of 16 bits."""
    return _get_raw_mode(image) in _LOW_BYTE_RAW_MODES


def is_deep(image: Image.Image) -> bool:
    """Whether `image` stores integers of more than 8 bits."""
    return image.mode.startswith("I") or has_deep_color(image)


def _decode_with_raw_mode(image: Any, raw_mode: str) -> Image.Image:
    """Decodes the file of `image` with `raw_mode`, and leaves `image` unloaded."""
    copy: Any = Image.open(image.fp, formats=[image.format])
    copy.seek(image.tell())
    tiles = []
    for tile in copy.tile:
        arguments = raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
        tiles.append(tile._replace(args=arguments))
    copy.tile = tiles
    copy.load()
    return copy


def read_deep_values(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None, int]:
    """Returns a deep image's integers [height, width] or [height, width, 3], its uint8 alpha, and its orientation."""
    alpha = None
    if has_deep_color(image):
        raw_mode = _get_raw_mode(image)
        low_bytes = np.asarray(_decode_with_raw_mode(image, _LOW_BYTE_RAW_MODES[raw_mode]))
        image = _decode_with_raw_mode(image, raw_mode)
        high_bytes = np.asarray(image)
        channels = 0 if raw_mode.startswith("LA") else slice(3)
        values = high_bytes[..., channels].astype(np.uint16) << 8 | low_bytes[..., channels]
        if image.mode == "RGBA":
            alpha = high_bytes[..., 3]
    else:
        values = np.asarray(image)
    if "transparency" in image.info:
        is_opaque = np.atleast_3d(values != image.info["transparency"]).any(axis=2)
        alpha = is_opaque.astype(np.uint8) * 255
    return values, alpha, get_orientation(image)


def get_bit_depth(peak_value: int) -> int:
    """Returns the smallest even number of bits, at least 8, that holds `peak_value`."""
    bit_count = max(peak_value, 255).bit_length()
    return bit_count + bit_count % 2


def _scale_to_8_bits(values: np.ndarray, image_bits: int, min_peak_value: int) -> np.ndarray:
    """Returns the integers `values` as uint8. Raises BitDepthError if their range contradicts `image_bits`."""
    peak_value = int(values.max())
    if image_bits == PER_IMAGE_BITS:
        is_widened = peak_value < 2**16 and not (values % 257).any()  # from 8 bits, by repeating each byte
        image_bits = 16 if is_widened else get_bit_depth(peak_value)
    elif image_bits < 16 and peak_value >= 2**image_bits and (values >= 2**image_bits).mean() > MAX_CLIPPED_FRACTION:
        raise BitDepthError(f"its values reach {peak_value:,}, and {image_bits} bits end at {2**image_bits - 1:,}")
    elif 0 < peak_value < min_peak_value:
        raise BitDepthError(
            f"its values end at {peak_value:,}, far below those of every {image_bits}-bit training image. Pass "
            f"--image-bits {get_bit_depth(peak_value)} if it has that depth, or --image-bits {image_bits} if it is dark"
        )
    return (values >> (image_bits - 8)).clip(0, 255).astype(np.uint8)


def _get_neighbors(values: np.ndarray) -> np.ndarray:
    """Returns [4, height, width]: each pixel's neighbors in `values` [height, width], with the border repeated."""
    padded = np.pad(values, 1, mode="edge")
    return np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])


def choose_background(layer: Image.Image) -> tuple[int, int, int]:
    """Returns white, unless the light content of the RGBA `layer` mostly borders on transparency, and would vanish.

    The color is then black, or gray where black would erase dark content. Light areas inside an outline keep white.
    """
    stride = math.ceil(max(layer.size) / _MAX_ANALYZED_SIDE)
    reduced_size = math.ceil(layer.width / stride), math.ceil(layer.height / stride)
    reduced_layer = layer.resize(reduced_size, Image.Resampling.NEAREST)
    red, green, blue, alpha = (np.asarray(band) for band in reduced_layer.split())  # [height, width] each
    is_light = np.minimum(np.minimum(red, green), blue) >= _MIN_LIGHT_LEVEL
    if not alpha[is_light].any():
        return WHITE
    # Each edge is weighted by opacity: its step in alpha, or the alpha of the darker neighbor.
    outline = alpha - np.minimum(alpha, _get_neighbors(alpha).min(axis=0))
    erased_edges = outline[is_light].sum()
    visible_edges = _get_neighbors(np.where(is_light, 0, alpha)).max(axis=0)[is_light & (alpha > 0)].sum()
    if erased_edges <= max(_MIN_ERASED_TO_VISIBLE_RATIO * visible_edges, _MIN_LIGHT_OUTLINE_FRACTION * outline.sum()):
        return WHITE
    is_dark = np.maximum(np.maximum(red, green), blue) <= _MAX_DARK_LEVEL
    return GRAY if alpha[is_dark].sum() > _MIN_DARK_AREA_FRACTION * alpha.sum() else BLACK


def convert_to_rgb(
    image: Image.Image, image_bits: int = PER_IMAGE_BITS, background: str = "auto", min_peak_value: int = 0
) -> Image.Image:
    """Returns `image` upright, opaque and as 8-bit RGB. It is never modified, but may itself be the result.

    `image_bits` is how many bits a deep image uses. `background`, "auto" or "white", lies under transparent pixels.
    Raises ValueError for pixels that have no known range, and for a deep image that peaks below `min_peak_value`.
    """
    if image.mode == "F":
        raise ValueError("floating-point pixels have no set range; save it with 8 or 16 bits")
    if is_deep(image):
        values, alpha, orientation = read_deep_values(image)
        image = Image.fromarray(_scale_to_8_bits(values, image_bits, min_peak_value))
        if alpha is not None:
            image.putalpha(Image.fromarray(alpha))
    else:
        image.load()
        orientation = get_orientation(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, choose_background(layer) if background == "auto" else WHITE)
        image.paste(layer, mask=layer)
    return transpose_upright(image if image.mode == "RGB" else image.convert("RGB"), orientation)


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Returns uint8 [32, 32, 3], from which a signature is computed. `image` is from `convert_to_rgb`'s defaults.

    Adapters store signatures and their hashes, so the result must not change.
    """
    size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=_THUMBNAIL_REDUCING_GAP))
