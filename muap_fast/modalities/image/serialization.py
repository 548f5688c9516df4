"""Serializes a caller's PIL image without compression, so that its digest depends on no library's version."""

import io
from collections.abc import Sequence
from functools import partial
from typing import Any

from PIL import Image

from muap_fast.modalities.image import conversion
from muap_fast.modalities.image.sources import ImageSource, MemoryImage

_UNCONVERTED_PREFIXES = (b"P5 ", b"\x01\xda")  # of the PGM and SGI files that `serialize_image` writes


def _serialize_rgb(image: Image.Image) -> bytes:
    return b"P6 %d %d 255\n" % image.size + image.tobytes()


def serialize_image(image: Any) -> bytes:
    """Returns a file that decodes to the same pixels as `image`, under any `image_bits` and `background`."""
    if conversion.has_deep_color(image):  # Pillow can't write this, but the image's own file is still open.
        image.fp.seek(0)
        return image.fp.read()
    image.load()
    orientation = conversion.get_orientation(image)
    if conversion.is_deep(image):
        upright = conversion.transpose_upright(image, orientation)
        values, _, _ = conversion.read_deep_values(upright)
        return b"P5 %d %d 65535\n" % upright.size + values.clip(0, 65535).astype(">u2").tobytes()
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        if conversion.choose_background(layer) != conversion.WHITE:
            file = io.BytesIO()
            conversion.transpose_upright(layer, orientation).save(file, "SGI")
            return file.getvalue()
    return _serialize_rgb(conversion.convert_to_rgb(image, background="white"))


def _read_converted(source: MemoryImage) -> bytes:
    """Returns the file of `source` after the conversion that formats 1 and 2 applied."""
    content = source.read()
    if not content.startswith(_UNCONVERTED_PREFIXES):
        return content
    return _serialize_rgb(conversion.convert_to_rgb(Image.open(io.BytesIO(content)), 16, "white"))


def migrate_memory_images(images: Sequence[ImageSource | None]) -> list[ImageSource | None]:
    """Returns `images` with the digests of formats 1 and 2, whose fingerprints hashed a PIL image after conversion."""
    return [
        MemoryImage(partial(_read_converted, image)) if isinstance(image, MemoryImage) else image for image in images
    ]
