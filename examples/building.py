"""The command line, the archive reader and the split proportions that the data set builders share."""

import argparse
import hashlib
import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from resvg_py import svg_to_bytes

from muap_fast.storage.files import atomic_write

SPLIT_NAMES = ("train", "val", "test")
SPLIT_BY_BUCKET = ["train"] * 6 + ["val"] + ["test"] * 3


def hash_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest())


def split_by_hash(name: str) -> str:
    """Returns the split of the sample or the group called `name`."""
    return SPLIT_BY_BUCKET[hash_name(name) % len(SPLIT_BY_BUCKET)]


def create_parser(description: str | None, package: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("package", type=Path, help=f"the archive that `npm pack {package}` saves")
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    return parser


@contextmanager
def create_output_directory(path: Path) -> Iterator[Path]:
    """Yields an empty directory that is renamed to `path` on success, so that `make` never sees a partial data set."""
    if path.exists():
        raise SystemExit(f"{path} exists already")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory


def read_package(path: Path) -> dict[str, bytes]:
    """Returns the content of each file in the tar archive at `path`, by its path without npm's prefix."""
    content_by_name = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if file := archive.extractfile(member):
                content_by_name[member.name.removeprefix("package/")] = file.read()
    return content_by_name


def render_svg(svg: bytes, size: int, background: str | None = None) -> Image.Image:
    """Renders a square image of `size` pixels. resvg needs no system library, so machines agree on the pixels."""
    png = svg_to_bytes(svg.decode(), width=size, height=size, background=background, skip_system_fonts=True)
    return Image.open(io.BytesIO(png))


def encode_palette_png(image: Image.Image, color_count: int, method: Image.Quantize) -> bytes:
    buffer = io.BytesIO()
    image.quantize(color_count, method).save(buffer, "PNG", optimize=True)
    return buffer.getvalue()
