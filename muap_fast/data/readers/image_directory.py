"""Searches for a table's images if they are not in the table's directory."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from shlex import quote
from typing import Any

from muap_fast.config.data import TableOptions
from muap_fast.data.bad_rows import BadRow, truncate_middle
from muap_fast.data.readers.cells import convert_to_string, restore_integer
from muap_fast.data.readers.file_names import IMAGE_WORDS, SPLIT_BY_ALIAS, find_splits_in_name, split_words
from muap_fast.data.readers.image_cells import find_matching_files, find_numbered_image, split_image_names
from muap_fast.data.readers.rules import ReaderRules
from muap_fast.errors import DataError
from muap_fast.modalities.causes import CauseKind
from muap_fast.runtime.console import logger

# These limits keep the search short in a home directory, or in a directory of a million images.
MAX_SEARCH_DEPTH = 3
MAX_SEARCHED_DIRECTORIES = 500
MAX_ENTRIES_PER_DIRECTORY = 2000

MAX_PATH_LENGTH = 4096
PROBED_NAME_COUNT = 8  # The first rows may have no image.
MAX_SUGGESTED_DIRECTORIES = 3


def resolve_image_root(table_name: str, options: TableOptions) -> str:
    """Returns the directory from which relative image paths start.

    That is --image-dir, or else the directory of `table_name`, which is the working directory for a table in memory.
    """
    if not options.image_dir:
        return os.path.realpath(Path(table_name).parent)
    directory = os.path.realpath(os.path.expanduser(options.image_dir))  # noqa: PTH111 (Path's raises for an unknown user)
    if not os.path.isdir(directory):  # noqa: PTH112 (Path's raises for too long a name)
        raise DataError(f"--image-dir {options.image_dir} is not a directory")
    return directory


def _iterate_directories(root: str) -> Iterator[str]:
    """Yields `root` and its visible subdirectories, breadth first."""
    queue = deque([(root, 0)])
    while queue:
        directory, depth = queue.popleft()
        yield directory
        if depth >= MAX_SEARCH_DEPTH:
            continue
        with suppress(OSError), os.scandir(directory) as entries:
            first_entries = islice(entries, MAX_ENTRIES_PER_DIRECTORY)
            children = [entry.path for entry in first_entries if not entry.name.startswith(".") and entry.is_dir()]
            queue += [(child, depth + 1) for child in sorted(children)]


def _has_image(directory: str, name: str) -> bool:
    path = f"{directory}/{name}"
    return bool(find_matching_files(path) or find_numbered_image(path))


def _find_directories_with_image(root: str, name: str) -> list[str]:
    directories = islice(_iterate_directories(root), MAX_SEARCHED_DIRECTORIES)
    return [directory for directory in directories if _has_image(directory, name)]


def list_relative_image_names(cells: Sequence[Any]) -> list[str]:
    """Returns the relative paths that the image column's `cells` may denote."""
    names = []
    for cell in cells:
        if isinstance(cell, list) and cell:
            cell = cell[0]
        if not isinstance(cell, str | int | float | PurePath):
            continue
        text = convert_to_string(restore_integer(cell))
        if text and len(text) < MAX_PATH_LENGTH and "://" not in text:
            path = text.replace("\\", "/")
            names += [*split_image_names(path)[:1], path]
    return [name for name in names if not name.startswith("/")]


def infer_image_directory(root: str, table_name: str, image_names: Sequence[str], rules: ReaderRules) -> str:
    """Returns the directory from which the relative `image_names` of the table `table_name` start.

    That is `root`, unless it has none of them and exactly one subdirectory named like images/ or train/ has one.
    """
    if any(_has_image(root, name) for name in image_names):
        return root
    probed_count = PROBED_NAME_COUNT if rules.infers_image_paths else 1
    candidates: list[str] = []
    for name in list(dict.fromkeys(image_names))[:probed_count]:
        candidates = _find_directories_with_image(root, name)
        if candidates:
            break
    table_splits = find_splits_in_name(Path(table_name).name)

    def is_of_table_split(directory: str) -> bool:
        """train/1.jpg and test/1.jpg are different images."""
        return find_splits_in_name(directory.removeprefix(root)) <= table_splits

    if table_splits:
        candidates = list(filter(is_of_table_split, candidates))
    if len(candidates) != 1:
        return root
    (directory,) = candidates
    words = set(split_words(directory.removeprefix(root)))
    if not words or not words <= {*IMAGE_WORDS, *SPLIT_BY_ALIAS} or not is_of_table_split(directory):
        return root
    logger.info(f"The images of {table_name} are taken from {directory}")
    return os.path.realpath(directory)


def _suggest_image_directories(image_path: str, root: str) -> list[str]:
    name = image_path.removeprefix(f"{root}/")
    if name.startswith("/"):
        return ["Correct the paths, or make them relative and pass --image-dir"]
    directories = _find_directories_with_image(root, name) or _find_directories_with_image(str(Path(root).parent), name)
    if not directories:
        return [f"Paths start from {root}: name another directory with --image-dir, or check --image-column"]
    return [
        f"There is a {truncate_middle(name)} in {directory}: pass --image-dir {quote(directory)}"
        for directory in directories[:MAX_SUGGESTED_DIRECTORIES]
    ]


def diagnose_missing_images(images: Sequence[Any], bad_rows: Sequence[BadRow], options: TableOptions) -> str | None:
    """Returns a message with hints if none of a table's `images` exists. `bad_rows` are those of unusable images."""
    paths = [image for image in images if image is not None]
    missing_rows = [row for row in bad_rows if row.cause.kind is CauseKind.IMAGE_NOT_FOUND]
    if not paths or len(missing_rows) < len(paths):
        return None
    lines = [str(missing_rows[0]), f"None of the images that were looked for ({len(paths):,}) is there."]
    if "://" not in paths[0]:
        lines += _suggest_image_directories(paths[0], resolve_image_root(missing_rows[0].file, options))
    return "\n".join(lines)
