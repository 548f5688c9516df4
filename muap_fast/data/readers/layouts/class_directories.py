"""Reads images from one directory for each class, with optional caption files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from muap_fast.config.data import TableOptions
from muap_fast.data.readers.captions import find_caption_file, read_caption
from muap_fast.data.readers.columns import Column
from muap_fast.data.readers.file_names import IMAGE_SUFFIXES, format_names, is_metadata_file
from muap_fast.data.readers.formats.batch import Record, group_into_batches
from muap_fast.data.readers.rows import Row, convert_batches
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.errors import DataError
from muap_fast.runtime.console import logger

ALL_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, ".jfif", ".jp2", ".avif", ".heic", ".ppm", ".pgm")
_COLUMN_INDICES = {Column(role): index for index, role in enumerate(["id", "label", "image", "text"])}


def _iterate_visible_files(root: str, excluded_paths: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each visible directory under `root` and outside `excluded_paths`, in order, with its visible files."""
    for parent, children, file_names in os.walk(root, followlinks=True):
        visible_children = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = sorted(
            name for name in visible_children if os.path.realpath(f"{parent}/{name}") not in excluded_paths
        )
        yield parent, [name for name in file_names if not name.startswith(".")]


def read_class_directories(
    directory: Path, options: TableOptions, excluded_directories: Collection[Path] = ()
) -> Iterator[Row]:
    """Yields a row for each image under `directory`, labeled with the name of its top-level subdirectory."""
    root = os.path.realpath(directory)
    excluded_paths = {os.path.realpath(path) for path in excluded_directories}
    should_read_captions = get_reader_rules(options).reads_captions and options.text_column != ""
    unread_files: list[str] = []

    def generate_records() -> Iterator[Record]:
        line = 0
        for parent, file_names in _iterate_visible_files(root, excluded_paths):
            prefix = f"{parent}/"[len(root) + 1 :]  # relative to `root`
            label = prefix.partition("/")[0]
            image_names = sorted(name for name in file_names if name.lower().endswith(ALL_IMAGE_SUFFIXES))
            other_names = set(file_names).difference(image_names)
            if metadata_name := next(filter(is_metadata_file, other_names), None):
                raise DataError(f"{parent}/{metadata_name} would be left out: join such files into one in {directory}")
            caption_names = set()
            for image_name in image_names:
                caption = None
                if should_read_captions and other_names:
                    caption_name = find_caption_file(image_name, other_names.__contains__)
                    caption = read_caption(Path(parent, caption_name)) if caption_name else None
                    if caption is not None:
                        caption_names.add(caption_name)
                line += 1
                yield line, (prefix + image_name, label, f"{parent}/{image_name}", caption)
            unread_files.extend(prefix + name for name in sorted(other_names - caption_names))

    yield from convert_batches(str(directory), group_into_batches(generate_records(), _COLUMN_INDICES), str, options)
    if unread_files:
        logger.info(f"Not read, in {directory}: {format_names(unread_files)}")
