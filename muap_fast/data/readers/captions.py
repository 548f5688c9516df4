"""Caption files in the directory of their image: 1.txt, 1.caption or 1.jpg.txt for 1.jpg."""

import re
from collections.abc import Callable
from pathlib import Path

from muap_fast.data.readers.formats.text import open_text

_CAPTION_SUFFIXES = (".txt", ".caption", ".TXT")
_BOUNDING_BOXES = re.compile(r"(?:[ \t]*+\d++(?:[ \t]++[\d.eE+-]++){4,}+\s*+)++")  # YOLO: a class and coordinates


def find_caption_file(image_path: str, is_file: Callable[[str], bool]) -> str | None:
    """Returns the first caption path of `image_path` for which `is_file` is true."""
    for stem in (image_path.rpartition(".")[0], image_path):
        for suffix in _CAPTION_SUFFIXES:
            if is_file(stem + suffix):
                return stem + suffix
    return None


def read_caption(path: Path) -> str | None:
    """Returns the content of `path`, or None if that is a list of bounding boxes."""
    with open_text(path) as file:
        caption = file.read()
    return None if _BOUNDING_BOXES.fullmatch(caption) else caption
