"""Converts a cell of the image column to an image source."""

import base64
import os
import re
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from muap_fast.data.readers.cells import convert_to_string, restore_integer, to_python_value
from muap_fast.data.readers.file_names import IMAGE_NAME, IMAGE_SUFFIXES
from muap_fast.data.readers.labels.parsing import parse_cell
from muap_fast.data.readers.rules import ReaderRules
from muap_fast.data.readers.text_values import is_null_marker
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.preprocessing import encode_pil_image
from muap_fast.modalities.image.sources import BadImageError, ImageSource, MemoryImage, StoredImage

_SUFFIXES = (*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES))
# A data URL, or the base64 encoding of a JPEG, PNG, GIF or WebP file.
_BASE64_IMAGE = re.compile(
    r"data:[\w/+.;=-]*;base64,(.*)|((?:[/_]9j[/_]|iVBORw0KGgo|R0lGOD|UklGR)[\w\s/+=-]{20,})", re.DOTALL
)
_FIRST_IMAGE_ENDINGS = [
    separator + number + suffix
    for number in ("0", "1", "00", "01")
    for separator in "-_"
    for suffix in (".jpg", ".jpeg", ".png", ".webp", ".JPG")
]
_LIST_SEPARATOR = re.compile(r"[,;|\n]")
_SUFFIX_BEFORE_SEPARATOR = re.compile(rf"\.(?i:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})(?=[,;|\s])")


def _is_existing_path(path: str) -> bool:
    with suppress(ValueError):  # `path` contains a NUL
        return os.access(path, os.F_OK)
    return False


def find_matching_files(path: str) -> list[str]:
    """Returns `path` if it is a file, and otherwise the files whose path is `path` plus an image suffix."""
    if _is_existing_path(path) and not os.path.isdir(path):  # noqa: PTH112
        return [path]
    matches = [path + suffix for suffix in _SUFFIXES if _is_existing_path(path + suffix)]
    # On a case-insensitive file system, 1.jpg and 1.JPG are one file.
    return matches[:1] + [match for match in matches[1:] if not os.path.samefile(match, matches[0])]  # noqa: PTH121


def find_numbered_image(path: str) -> str | None:
    """Returns the first of the images that are numbered after an id, such as `path`-1.jpg or `path`_0.png."""
    if path.endswith(_SUFFIXES):
        return None
    return next((path + ending for ending in _FIRST_IMAGE_ENDINGS if _is_existing_path(path + ending)), None)


def split_image_names(cell: str) -> list[str]:
    """Splits a `cell` such as a.jpg;b.jpg, a.jpg b.jpg or ['a.jpg', 'b.jpg']. Only the first name is reliable."""
    if cell.startswith("["):
        items = parse_cell(cell)
        if isinstance(items, tuple):
            return list(items)
    if suffix := _SUFFIX_BEFORE_SEPARATOR.search(cell):
        return [cell[: suffix.end()], cell[suffix.end() :].lstrip(",;| \n")]
    return _LIST_SEPARATOR.split(cell)


def make_unreadable_image(detail: str) -> MemoryImage:
    """Returns a source that fails when it is read, so that --on-bad-rows treats it like a corrupt file."""

    def raise_error() -> bytes:
        raise BadImageError(Cause(CauseKind.UNREADABLE_IMAGE, detail))

    return MemoryImage(raise_error)


def _convert_array_to_image(array: Any) -> Image.Image:
    """`array` is a uint8 array or tensor: [height, width], [height, width, channels] or [channels, height, width]."""
    pixels = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    if pixels.ndim == 3 and pixels.shape[2] > 4:  # torchvision puts the channels first
        pixels = pixels.transpose(1, 2, 0)
    channel_shape = pixels.shape[2:]
    if pixels.dtype != np.uint8 or channel_shape not in ((), (1,), (3,), (4,)):
        raise TypeError(
            f"an image array must be uint8 [height, width, 1, 3 or 4], not {pixels.dtype} {list(array.shape)}"
        )
    return Image.fromarray(pixels[..., 0] if channel_shape == (1,) else pixels)


def _read_file_object(file: Any) -> bytes:
    """Reads `file` from its start, because the caller or an earlier row may have read it."""
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    content = file.read()
    if not isinstance(content, bytes):
        raise TypeError("an image's file object must be opened in binary mode")
    return content


def _is_empty_item(item: Any) -> bool:
    return not item.strip() if isinstance(item, str) else to_python_value(item) is None


class ImageResolver:
    """Resolves image cells. Relative paths start from `directory`, or from the working directory if that is ''.

    Unless `inline_images` is set, a PIL image or an array is wrapped in a `MemoryImage`, which the cache can key.
    """

    def __init__(self, directory: str, rules: ReaderRules, *, inline_images: bool) -> None:
        self.directory = directory
        self.multi_image_cell_count = 0
        self._rules = rules
        self._inline_images = inline_images

    def resolve_path(self, name: str) -> str:
        if name.startswith("/") or "://" in name or not self.directory:
            return name
        return f"{self.directory}/{name}"

    def resolve_cell(self, value: Any) -> ImageSource | None:
        """Returns None for an empty cell. An invalid `value` gives a source that fails when it is read."""
        try:
            if not isinstance(value, str):
                return self._resolve_object(value)
            text = convert_to_string(value)
            return self._resolve_text(text) if text else None
        except (TypeError, ValueError, OSError) as error:  # the last two from invalid base64 or a closed file
            return make_unreadable_image(str(error))

    def _resolve_object(self, value: Any) -> ImageSource | None:
        if value is None or isinstance(value, StoredImage | MemoryImage):
            return value
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value) or None
        if isinstance(value, Image.Image):
            return value if self._inline_images else MemoryImage(partial(encode_pil_image, value))
        if getattr(value, "ndim", 0) > 1:
            image = _convert_array_to_image(value)  # converted eagerly, so that an invalid array is a bad row
            if self._inline_images:
                return image
            return MemoryImage(lambda: encode_pil_image(_convert_array_to_image(value)))
        if hasattr(value, "read"):
            return _read_file_object(value)
        if isinstance(value, dict) and value.keys() & {"bytes", "path"}:  # Hugging Face's Image feature
            return self.resolve_cell(value.get("bytes")) or self.resolve_cell(value.get("path"))
        if isinstance(value, os.PathLike):
            return self.resolve_cell(os.fsdecode(value))
        python_value = to_python_value(value)
        if isinstance(python_value, list):
            return self._resolve_first_item(python_value)
        return self.resolve_cell(convert_to_string(restore_integer(python_value)))

    def _resolve_first_item(self, items: list[Any]) -> ImageSource | None:
        items = [item for item in items if not _is_empty_item(item)]
        if not items:
            return None
        if isinstance(items[0], list):
            raise TypeError("an image can't be nested lists: give a uint8 array")
        if len(items) > 1:
            self.multi_image_cell_count += 1
        return self.resolve_cell(items[0])

    def _resolve_text(self, text: str) -> ImageSource | None:
        name = text.replace("\\", "/")
        path = self.resolve_path(name)
        # The common cell, one name with its suffix, needs no file system access.
        if name.endswith(_SUFFIXES) and (name.count(".") == 1 or not _SUFFIX_BEFORE_SEPARATOR.search(name)):
            return path
        # A file with this name takes precedence over every other interpretation of the cell.
        if matches := find_matching_files(path):
            if len(matches) > 1:
                raise TypeError(f"{matches[0]} and {matches[1]} both exist: add the extension to the cell")
            return matches[0]
        if encoded := _BASE64_IMAGE.fullmatch(text):
            return base64.urlsafe_b64decode((encoded[1] or encoded[2] or "") + "==")
        names = split_image_names(text)
        if names != [text] and self._is_image_list(names):
            return self._resolve_first_item(names)
        if not self._rules.infers_image_paths:
            return path
        if is_null_marker(text):
            return None
        return find_numbered_image(path) or path

    def _is_image_list(self, names: list[str]) -> bool:
        """A file name may contain a comma, so a cell is a list only if `names` is empty or starts with an image."""
        if not names or IMAGE_NAME.fullmatch(names[0]):
            return True
        return bool(find_matching_files(self.resolve_path(names[0].strip())))
