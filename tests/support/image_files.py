"""Image files in every encoding that the decoders must handle."""

import io
import struct
import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from tests.support.data_builders import encode_image

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)


def encode_png(values):
    """Returns a 16-bit PNG of `values` [height, width, 1 to 4 channels]. Pillow writes only gray ones."""
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    scanlines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encode_rgb_tiff(values, byte_order, is_compressed):
    strip = values.astype(f"{byte_order}u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 256, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HIH", 42, 8, len(tags))
    return (header + entries).ljust(256, b"\0") + strip


def encode_deep_files(values):
    """Returns files, by the name of their encoding, that hold the gray `values` [height, width]."""
    rgb = np.dstack([values] * 3)
    opaque = np.full_like(values, 65535)
    return {
        "gray png": encode_png(values[..., None]),
        "gray and alpha png": encode_png(np.dstack([values, opaque])),
        "rgb png": encode_png(rgb),
        "rgba png": encode_png(np.dstack([rgb, opaque])),
        "gray tiff": encode_image(Image.fromarray(values), "TIFF"),
        "32-bit tiff": encode_image(Image.fromarray(values.astype(np.int32)), "TIFF"),
        "little-endian rgb tiff": encode_rgb_tiff(rgb, "<", False),
        "big-endian rgb tiff": encode_rgb_tiff(rgb, ">", False),
        "compressed rgb tiff": encode_rgb_tiff(rgb, ">", True),
    }


def draw_logo(*colors, outline=None, side=64):
    """Returns a bar of each color on transparency."""
    logo = Image.new("RGBA", (side, side))
    for index, color in enumerate(colors):
        box = side // 8, side * (1 + 4 * index) // 8, side * 7 // 8, side * (3 + 4 * index) // 8
        ImageDraw.Draw(logo).rectangle(box, color, outline, width=side // 32)
    return logo


class DecodingCase(NamedTuple):
    content: bytes
    expected: Image.Image  # upright and opaque
    is_for_dali: bool


def make_decoding_cases():
    """Returns a `DecodingCase` for each encoding, by name."""
    random_pixels = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
    smooth = Image.fromarray(random_pixels[:5, :7]).resize((160, 120), Image.Resampling.BICUBIC)
    gray = smooth.convert("L")
    palette = smooth.quantize(64)
    hard_edges = Image.fromarray((random_pixels > 127).astype(np.uint8) * 255)
    tall = hard_edges.crop((0, 0, 80, 120))
    transparent = smooth.convert("RGBA")
    over_white = smooth.copy()
    transparent.paste((9, 9, 9, 0), (0, 0, 80, 120))
    over_white.paste("white", (0, 0, 80, 120))
    keyed = Image.fromarray(np.where(np.asarray(palette)[..., None] == 0, 255, palette.convert("RGB")).astype(np.uint8))

    def make_lossy_case(image, format, is_for_dali, **save_options):
        content = encode_image(image, format, **save_options)
        return content, ImageOps.exif_transpose(Image.open(io.BytesIO(content))), is_for_dali

    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("editor", "history " * 200_000, zip=True)
    cases = {
        "jpeg": make_lossy_case(smooth, "JPEG", True),
        "progressive": make_lossy_case(smooth, "JPEG", True, progressive=True),
        "gray jpeg": make_lossy_case(gray, "JPEG", True),
        "cmyk": make_lossy_case(smooth.convert("CMYK"), "JPEG", False),
        "webp": make_lossy_case(smooth, "WEBP", False),
        "png": (encode_image(smooth), smooth, True),
        "large metadata": (encode_image(smooth, pnginfo=metadata), smooth, True),
        "hard edges": (encode_image(hard_edges), hard_edges, True),
        "tall hard edges": (encode_image(tall), tall, True),
        "gray": (encode_image(gray), gray, True),
        "16-bit": (encode_image(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)), gray, False),
        "palette": (encode_image(palette), palette, True),
        "transparent": (encode_image(transparent), over_white, False),
        "transparent palette": (encode_image(palette, transparency=0), keyed, False),
        "gif": (encode_image(palette, "GIF"), palette, False),
    }
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        cases[f"exif {orientation}"] = make_lossy_case(smooth, "JPEG", True, exif=exif)
    cases["exif png"] = make_lossy_case(smooth, "PNG", False, exif=exif)
    cases["exif webp"] = make_lossy_case(smooth, "WEBP", False, exif=exif)
    cases["exif tiff"] = encode_image(smooth, "TIFF", exif=exif), cases["exif png"][1], False
    cases["corrupt exif"] = (
        encode_image(smooth, "JPEG", exif=b"Exif\0\0not a header", dpi=(72, 72)),
        cases["jpeg"][1],
        True,
    )
    # Orientation 6 with a resolution that is a string. Pillow can read this, but not write it.
    tags = struct.pack("<H" + "HHI4s" * 2, 2, 0x0112, 3, 1, b"\6", 0x011A, 2, 3, b"72")
    mistyped = encode_image(smooth, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4), dpi=(72, 72))
    cases["exif with a mistyped tag"] = mistyped, cases["exif 6"][1], True
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    cases["xmp"] = encode_image(smooth, "JPEG", xmp=xmp, dpi=(72, 72)), cases["exif 6"][1], True
    cases["exif transparent"] = encode_image(transparent, exif=exif), over_white.rotate(90, expand=True), False
    return {name: DecodingCase(*case) for name, case in cases.items()}
