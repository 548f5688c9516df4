"""Checks a request's samples before they are queued. An image is only ever bytes, and never a path or a URL."""

import base64
import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL_PREFIX = re.compile(r"data:[\w/+.;=-]{0,200};base64,")
_NOT_AN_IMAGE = (
    f"image must be the content of a file in one of the formats {', '.join(IMAGE_FORMATS)}, in base64 within JSON. "
    "A path or a URL is never opened"
)


class RequestSample(NamedTuple):
    id: str | int
    text: str | None
    image: bytes | str | None  # a file's content, its base64 encoding, or a data URL
    columns: Mapping[str, Any] = {}  # by name, a feature's value or a further image

    @property
    def byte_count(self) -> int:
        """The length of its images and other cells."""
        return sum(len(value) for value in (self.image, *self.columns.values()) if isinstance(value, str | bytes))


def _decode_base64(encoded: str) -> bytes:
    prefix = _DATA_URL_PREFIX.match(encoded)
    try:  # The command `base64` breaks lines, and an encoder for URLs omits the padding.
        content = encoded[prefix.end() if prefix else 0 :].encode("ascii").translate(None, b"\r\n=")
        return base64.b64decode(content + b"=" * (-len(content) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError(_NOT_AN_IMAGE) from None


def _check_image_header(content: bytes, max_pixels: int) -> None:
    try:
        width, height = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS).size
    except Image.DecompressionBombError:
        raise ValueError(f"image has more than {max_pixels:,} pixels") from None
    except Exception:  # Pillow's parsers raise many types.
        raise ValueError(_NOT_AN_IMAGE) from None
    if width * height > max_pixels:
        raise ValueError(f"image has more than {max_pixels:,} pixels: it is {width} x {height}")


def _read_image(image: Any, max_pixels: int) -> bytes | None:
    if isinstance(image, str):
        image = _decode_base64(image) if image else None
    if image is not None:
        _check_image_header(image, max_pixels)
    return image


def read_inputs(
    sample: RequestSample, schema: Any, max_pixels: int, max_characters: int
) -> tuple[str | None, bytes | None, dict[str, Any]]:
    """Returns the text, the image file and the cells of `sample`, or raises ValueError. It decodes no pixel.

    `schema` is the predictor's `extra_schema`.
    """
    if sample.text and len(sample.text) > max_characters:
        raise ValueError(f"text has more than {max_characters:,} characters")
    # A predictor also matches other spellings of a name, under which an image's cell would be opened as a path.
    if not sample.columns.keys() <= set(schema.column_names):
        raise ValueError(f"columns may only have the model's, which are {list(schema.column_names)}")
    cells = {
        name: _read_image(value, max_pixels) if name in schema.image_columns else value
        for name, value in sample.columns.items()
    }
    return sample.text, _read_image(sample.image, max_pixels), cells
