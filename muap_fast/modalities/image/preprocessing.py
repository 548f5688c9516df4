"""Defines with Pillow how an image file becomes the model's input: upright, opaque, RGB and resized."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from muap_fast.errors import MuapError
from muap_fast.modalities.causes import CauseKind
from muap_fast.modalities.image import conversion
from muap_fast.modalities.image.serialization import serialize_image
from muap_fast.modalities.image.sizing import DecodeConfig, Size, get_center_slice
from muap_fast.modalities.image.sources import (
    BadImageError,
    EncodedImage,
    ImageSource,
    make_bad_image_error,
    open_source,
)
from muap_fast.runtime.overrides import Override, SharedOverrides

MAX_PIXELS = 160_000_000
MAX_UNCROPPED_PIXELS = 2**22
_SIZE_LIMIT_MESSAGE = f"the limit is {MAX_PIXELS // 10**6} megapixels"
_FILTER_MARGIN = 3  # the number of input pixels around a box that an enlarging filter can read
_FIRST_TRANSPOSED_ORIENTATION = 5
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG_END_MARKER = b"\xff\xd9"
_PNG_ORIENTATION_OR_ANIMATION_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp", b"acTL")
# A caller may pass one unloaded PIL image twice, and two threads must not read from its file at once.
_PIL_SOURCE_LOCK = threading.Lock()

_IGNORE_SIZE_WARNING = ("ignore", None, Image.DecompressionBombWarning, None, 0)


def _set_size_warning_ignored(is_ignored: bool) -> None:
    """Edits the filter list in place. `catch_warnings` is not thread-safe, and `simplefilter` repeats past warnings."""
    filters: Any = warnings.filters
    if is_ignored:
        filters.insert(0, _IGNORE_SIZE_WARNING)
    else:
        with suppress(ValueError):  # The caller may have reset the filters in the meantime.
            filters.remove(_IGNORE_SIZE_WARNING)


PILLOW_SETTINGS = SharedOverrides(
    # MAX_PIXELS replaces the warning that Pillow gives from 89 megapixels.
    Override(lambda: _IGNORE_SIZE_WARNING in warnings.filters, _set_size_warning_ignored, True),
    # Image editors exceed Pillow's limit of one megabyte for a chunk of metadata. Its limit on the total still applies.
    Override.from_attribute(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),
    # Many programs enable this. The gray padding of a truncated file would then be cached, and trusted by later runs.
    Override.from_attribute(ImageFile, "LOAD_TRUNCATED_IMAGES", False),
)


class ImageHeader(NamedTuple):
    size: Size  # of the upright image
    orientation: int  # the EXIF value, from 1 to 8

    @property
    def is_transposed(self) -> bool:
        """Whether the file stores the image with its height and width exchanged."""
        return self.orientation >= _FIRST_TRANSPOSED_ORIENTATION


class DecodedImage(NamedTuple):
    pixels: Any  # uint8 [height, width, 3]: an array from Pillow, or a tensor on the device from DALI
    target_size: Size  # the model's input size; `pixels` has another size only under `DecodeConfig.on_device`
    thumbnail: np.ndarray | None = None  # uint8 [32, 32, 3], under `DecodeConfig.with_thumbnail`


@cache
def _list_permitted_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name != "EPS"]  # An EPS file is a program, which Pillow runs in Ghostscript.


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Opens `source` under PILLOW_SETTINGS, and converts Pillow's exceptions within the block to BadImageError."""
    try:
        with PILLOW_SETTINGS:
            if isinstance(source, Image.Image):
                yield source
            else:
                with open_source(source) as file:
                    yield Image.open(file, formats=_list_permitted_formats())
    except (BadImageError, MuapError, MemoryError):
        raise
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)  # A stricter limit that the caller has set still applies.
        detail = _SIZE_LIMIT_MESSAGE if limit >= MAX_PIXELS else f"PIL.Image.MAX_IMAGE_PIXELS allows {limit:,} pixels"
        raise make_bad_image_error(source, CauseKind.IMAGE_TOO_LARGE, detail) from None
    except conversion.BitDepthError as error:
        raise make_bad_image_error(source, CauseKind.IMAGE_BITS_MISMATCH, error) from None
    except UnidentifiedImageError:
        raise make_bad_image_error(source, CauseKind.BROKEN_IMAGE, "not in a known image format") from None
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt files.
        raise make_bad_image_error(source, CauseKind.BROKEN_IMAGE, error) from None


def _is_supported_by_dali(image: Image.Image) -> bool:
    """DALI discards transparency, and may silently pad a truncated file. A PNG must have no orientation or frames."""
    file = getattr(image, "fp", None)
    if file is None or image.mode not in ("RGB", "L", "P") or image.has_transparency_data:
        return False
    if conversion.has_deep_color(image):
        return False
    if image.format in ("JPEG", "MPO"):
        file.seek(-len(_JPEG_END_MARKER), os.SEEK_END)
        return file.read() == _JPEG_END_MARKER
    if image.format == "PNG":
        file.seek(0)
        content = file.read()  # The chunks may follow the pixel data, so the header does not reveal them.
        is_complete = content[-8:-4] == b"IEND"
        return is_complete and not any(marker in content for marker in _PNG_ORIENTATION_OR_ANIMATION_MARKERS)
    return False


def _require_valid_size(source: ImageSource, image: Image.Image) -> None:
    """Rejects an oversized or empty `image` before any pixel is decoded."""
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise make_bad_image_error(source, CauseKind.IMAGE_TOO_LARGE, f"{width} x {height}, and {_SIZE_LIMIT_MESSAGE}")
    if not width * height:
        raise make_bad_image_error(source, CauseKind.BROKEN_IMAGE, "it has no pixels")


def check_header(source: ImageSource) -> None:
    """Raises BadImageError unless `source` begins like an image of a permitted format and size."""
    with _open_image(source) as image:
        _require_valid_size(source, image)


def read_header_for_dali(source: ImageSource) -> ImageHeader | None:
    """Returns None unless DALI decodes `source` to the same image as Pillow."""
    if isinstance(source, Image.Image):
        return None
    with suppress(BadImageError), _open_image(source) as image:
        _require_valid_size(source, image)
        if _is_supported_by_dali(image):
            # Reading a PNG's orientation would decode it, and a supported PNG has none.
            orientation = 1 if image.format == "PNG" else conversion.get_orientation(image)
            if orientation >= _FIRST_TRANSPOSED_ORIENTATION:
                return ImageHeader((image.width, image.height), orientation)
            return ImageHeader((image.height, image.width), orientation)
    return None


def _can_be_deep(prefix: bytes) -> bool:
    """Rules out JPEG, WebP and 8-bit PNG by the file's first bytes, which is faster than parsing its header."""
    if prefix.startswith(b"\x89PNG"):
        return prefix[_PNG_BIT_DEPTH_OFFSET:] == bytes([16])
    return not prefix.startswith((b"\xff\xd8", b"RIFF"))


def read_peak_value(source: EncodedImage) -> int:
    """Returns the largest value of an image with more than 8 bits per channel, and 0 for any other image."""
    try:
        with open_source(source) as file:
            if not _can_be_deep(file.read(_PNG_BIT_DEPTH_OFFSET + 1)):
                return 0
    except OSError as error:
        raise make_bad_image_error(source, CauseKind.UNREADABLE_IMAGE, error.strerror) from None
    with _open_image(source) as image:
        _require_valid_size(source, image)
        if not conversion.is_deep(image):
            return 0
        values, _, _ = conversion.read_deep_values(image)
        return max(0, int(values.max()))


def _resize_image(image: Image.Image, target_size: Size, config: DecodeConfig) -> Image.Image:
    """Resizes `image`, and in the mode "crop" crops it, to `target_size`."""
    resample = Image.Resampling[config.filter.upper()]
    height, width = config.get_uncropped_size(image.height, image.width, target_size)
    if (height, width) == target_size:
        return image.resize((width, height), resample)
    y_slice = get_center_slice(height, target_size[0])
    x_slice = get_center_slice(width, target_size[1])
    crop_box = x_slice.start, y_slice.start, x_slice.stop, y_slice.stop
    if width * height <= max(MAX_UNCROPPED_PIXELS, 2 * image.width * image.height):
        return image.resize((width, height), resample).crop(crop_box)
    # Enlarging all of a very thin image could take terabytes, so only the source of `crop_box` is resized. Pillow
    # rounds a box to float32, so the image is first cropped to that box and a margin, where the coordinates are small.
    source_box = np.reshape(crop_box, (2, 2)) * np.divide(image.size, (width, height))
    start = np.maximum(np.floor(source_box[0]) - _FILTER_MARGIN, 0)
    end = np.minimum(np.ceil(source_box[1]) + _FILTER_MARGIN, image.size)
    return image.crop((*start, *end)).resize(target_size[::-1], resample, tuple((source_box - start).flat))


def _convert_to_rgb(source: ImageSource, image: Image.Image, *parameters: Any) -> Image.Image:
    """Calls `convert_to_rgb(image, *parameters)`, under a lock if the opened `image` is the caller's own object."""
    with _PIL_SOURCE_LOCK if image is source else nullcontext():
        return conversion.convert_to_rgb(image, *parameters)


def encode_pil_image(image: Image.Image) -> bytes:
    """Returns a file that decodes to the same pixels as the caller's `image`."""
    with _open_image(image), _PIL_SOURCE_LOCK:
        _require_valid_size(image, image)
        return serialize_image(image)


def make_preview(source: ImageSource, side: int) -> Image.Image:
    """Returns the uncropped image, scaled down to fit a square of `side` pixels."""
    with _open_image(source) as image:
        _require_valid_size(source, image)
        preview = _convert_to_rgb(source, image).copy()
    preview.thumbnail((side, side))
    preview.info = {}  # Saving as JPEG would otherwise keep the file's comment.
    return preview


def _make_signature_thumbnail(
    source: ImageSource, image: Image.Image, rgb_image: Image.Image, config: DecodeConfig
) -> np.ndarray:
    """Returns a thumbnail that is independent of `config`. It reuses `rgb_image` if `config` did not affect that."""
    if conversion.is_deep(image) or (image.has_transparency_data and config.background != "auto"):
        rgb_image = _convert_to_rgb(source, image)
    return conversion.make_thumbnail(rgb_image)


def decode_image(
    source: ImageSource,
    config: DecodeConfig,
    reserve_pixels: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> DecodedImage:
    """Decodes `source`, or raises BadImageError. `reserve_pixels(count)` is held while the full image is in memory."""
    with _open_image(source) as image:
        _require_valid_size(source, image)
        with reserve_pixels(image.width * image.height):
            if config.mode == "thumbnail":
                pixels = conversion.make_thumbnail(_convert_to_rgb(source, image))
                return DecodedImage(pixels, pixels.shape[:2])
            rgb_image = _convert_to_rgb(source, image, config.image_bits, config.background, config.min_peak_value)
            thumbnail = _make_signature_thumbnail(source, image, rgb_image, config) if config.with_thumbnail else None
            size = rgb_image.height, rgb_image.width
            target_size = config.get_target_size(*size)
            if config.needs_resizing(*size) and not (config.on_device and config.can_resize_on_device(*size)):
                rgb_image = _resize_image(rgb_image, target_size, config)
            return DecodedImage(np.asarray(rgb_image), target_size, thumbnail)
