"""The reader settings that `evaluate` and `predict` inherit from the run, in addition to those in `adapter.json`.

Training stores a data record, which has the paths that the run read. The record is private to the machine, so that a
shared adapter neither reveals those paths nor chooses the files that are opened.
"""

import filecmp
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from muap_fast.artifacts.adapter import Adapter
from muap_fast.artifacts.data_location import load_data_record
from muap_fast.config.data import IN_MEMORY, SOURCE_SETTINGS, DatasetOptions, resolve_path
from muap_fast.data.dataset import Dataset
from muap_fast.data.readers.rows import Row
from muap_fast.errors import DataError
from muap_fast.runtime.console import logger
from muap_fast.storage.files import read_untrusted_json
from muap_fast.storage.run_files import SETTINGS

SAMPLED_ROW_COUNT = 256
MAX_RECORDED_TABLES = 1024
# These settings describe particular files, so they apply only when the training data is read again.
FILE_SETTINGS = ("image_dir", "check_files", "check_quotes")
SCORING_SETTINGS = ("group_column", "on_bad_rows")

RowReader = Callable[[str | None], Iterable[Row]]  # Reads the table with its argument as `image_dir`.


class AmbiguousImageDirectoryError(DataError):
    """A table's relative image paths match different files in two directories."""


class _ImageCandidates(NamedTuple):
    """The two files that one relative image path can refer to."""

    default_path: str  # relative to the table's directory
    run_path: str  # relative to the run's `image_dir`


def make_data_record(dataset: Dataset, options: DatasetOptions) -> dict[str, Any]:
    """Returns the settings in `options` that locate `dataset`, and the paths of its tables."""
    record = {name: getattr(options, name) for name in (*SOURCE_SETTINGS, *FILE_SETTINGS, *SCORING_SETTINGS)}
    splits = dataset.splits.values()
    if options.group_column and not all(any(split.groups or ()) for split in splits):
        record["group_column"] = None  # A test table may not have the column.
    tables = set().union(*(split.origin.files for split in splits if split.origin))
    return record | {"tables": sorted(tables)[:MAX_RECORDED_TABLES]}


def has_ambiguous_image_paths(dataset: Dataset, image_dir: str | None) -> bool:
    """Returns whether a table's directory has other files at the relative paths of the images in `image_dir`."""
    if not image_dir:
        return False
    for split in dataset.splits.values():
        if not split.origin:
            continue
        for image, table in islice(zip(split.images, split.origin.files, strict=True), SAMPLED_ROW_COUNT):
            if isinstance(image, str) and Path(image).is_relative_to(image_dir):
                default_path = Path(table).parent / Path(image).relative_to(image_dir)
                if _is_file(default_path) and not default_path.samefile(image):
                    return True
    return False


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises if the name is too long)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises if the name is too long)


def _is_training_data(record: Mapping[str, Any], sources: Iterable[Any]) -> bool:
    """Returns whether every one of `sources` is a path that the data record `record` lists."""
    recorded_sources = [*map(record.get, SOURCE_SETTINGS), *record.get("tables", ())]
    recorded_paths = {resolve_path(path) for path in recorded_sources if path}
    recorded_paths.discard(IN_MEMORY)
    return all(
        isinstance(source, str | os.PathLike) and resolve_path(os.fspath(source)) in recorded_paths
        for source in sources
    )


def _sample_image_candidates(read_rows: RowReader, image_dir: str) -> list[_ImageCandidates]:
    """Returns the candidates for each relative image path in the table's first `SAMPLED_ROW_COUNT` rows."""
    default_rows = islice(read_rows(None), SAMPLED_ROW_COUNT)
    run_rows = islice(read_rows(image_dir), SAMPLED_ROW_COUNT)
    return [
        _ImageCandidates(default_row.image, run_row.image)
        for default_row, run_row in zip(default_rows, run_rows, strict=False)
        if isinstance(default_row.image, str) and isinstance(run_row.image, str) and default_row.image != run_row.image
    ]


def _make_ambiguity_error(default_path: str, run_location: str) -> AmbiguousImageDirectoryError:
    return AmbiguousImageDirectoryError(
        f"the run read its images from {run_location}, and the table's names also match other files, such as "
        f"{default_path}. Pass --image-dir with the directory that this table's image paths start from"
    )


def _require_no_default_images(read_rows: RowReader) -> None:
    """Raises if a relative image path exists under the table's directory."""
    # Any value of `image_dir` shows which paths are relative.
    for default_path, _ in _sample_image_candidates(read_rows, os.sep):
        if _is_file(default_path):
            raise _make_ambiguity_error(default_path, "an --image-dir that is not known here")


def _choose_image_dir(adapter: Adapter, recorded_image_dir: str | None, read_rows: RowReader) -> str | None:
    """Returns `image_dir` for a table that the run did not read.

    That is `recorded_image_dir` if only that directory has the images, and otherwise None.
    """
    assert adapter.directory is not None
    image_dir = recorded_image_dir or read_untrusted_json(adapter.directory / SETTINGS).get("image_dir")
    if not (isinstance(image_dir, str) and _is_directory(image_dir)):
        if adapter.data.get("has_namesake_images"):
            _require_no_default_images(read_rows)
        return None

    candidates = [paths for paths in _sample_image_candidates(read_rows, image_dir) if _is_file(paths.run_path)]
    for default_path, run_path in candidates:
        if not _is_file(default_path) or Path(default_path).samefile(run_path):
            continue
        # settings.json is untrusted, so the files in a directory that only it names are never opened.
        if not (recorded_image_dir and filecmp.cmp(default_path, run_path, shallow=False)):
            raise _make_ambiguity_error(default_path, f"--image-dir {quote(image_dir)}")
    if recorded_image_dir and not all(_is_file(paths.default_path) for paths in candidates):
        logger.info(f"The images are taken from the run's --image-dir, {recorded_image_dir}")
        return recorded_image_dir
    return None


def get_reading_defaults(
    adapter: Adapter, overrides: Mapping[str, Any], read_rows: RowReader, scored_split: str | None = None
) -> dict[str, Any]:
    """Returns the run's settings that apply to the data sources in `overrides`, except those that `overrides` sets.

    `scored_split` is the split to evaluate, or None when predicting. Raises `AmbiguousImageDirectoryError` if the
    directory of the images cannot be determined.
    """
    if adapter.directory is None:
        return {}
    record = load_data_record(adapter.directory)
    sources = {name: overrides[name] for name in SOURCE_SETTINGS if overrides.get(name) is not None}
    if not _is_training_data(record, sources.values()):
        if overrides.get("image_dir") is not None:
            return {}
        return {"image_dir": _choose_image_dir(adapter, record.get("image_dir"), read_rows)}

    inherited_names = [*FILE_SETTINGS]
    if scored_split:
        inherited_names += SCORING_SETTINGS
        if list(sources) == ["data"] and resolve_path(os.fspath(sources["data"])) == record["data"]:
            inherited_names.append(scored_split)  # The run's --train, --val or --test replaced that split of --data.
    return {name: record[name] for name in inherited_names if overrides.get(name) is None}
