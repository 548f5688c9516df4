"""Finds the layout of a directory that is not a known benchmark."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from muap_fast.config.data import TableOptions
from muap_fast.data.dataset import format_name_list
from muap_fast.data.readers.file_names import (
    IMAGE_WORDS,
    PRIMARY_TABLE_SUFFIXES,
    SPLIT_BY_ALIAS,
    SUPPORTED_FORMATS,
    find_splits_in_name,
    format_names,
    get_table_suffix,
    is_metadata_file,
    list_visible_names,
    split_words,
)
from muap_fast.data.readers.image_directory import resolve_image_root
from muap_fast.data.readers.layouts.class_directories import ALL_IMAGE_SUFFIXES, read_class_directories
from muap_fast.data.readers.layouts.layout import Layout, RowSource, SourceKey, make_sharded_source
from muap_fast.data.readers.layouts.split_paths import (
    SPLIT_FLAGS_HINT,
    PathsBySplit,
    add_qualified_splits,
    group_by_exact_name,
    group_by_split,
    require_single_table,
    require_single_table_per_split,
)
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.readers.tables import TableReader
from muap_fast.errors import DataError
from muap_fast.runtime.console import logger
from muap_fast.storage.files import read_json_object
from muap_fast.storage.outputs import is_unmodified_output

MAX_LISTED_ENTRIES = 10


def _list_tables(directory: Path) -> list[Path]:
    return [directory / name for name in list_visible_names(directory) if get_table_suffix(name)]


def _list_unambiguous_tables(directory: Path) -> list[Path]:
    """Excludes muap-fast's outputs, and .txt and .json files, which are more often readmes, captions or boxes."""
    return [
        path
        for path in _list_tables(directory)
        if get_table_suffix(path.name) not in (".txt", ".json") and not is_unmodified_output(path)
    ]


def _list_subdirectories(directory: Path) -> list[Path]:
    names = list_visible_names(directory)
    return [directory / name for name in names if os.path.isdir(f"{directory}/{name}")]  # noqa: PTH112 (faster)


def _has_images(directory: Path) -> bool:
    return any(name.lower().endswith(ALL_IMAGE_SUFFIXES) for _, _, names in os.walk(directory) for name in names)


def _has_several_splits(names: Iterable[str]) -> bool:
    return len(find_splits_in_name(" ".join(names))) > 1


def _find_hugging_face_tables(directory: Path) -> list[Path]:
    """Returns the shards that `save_to_disk` wrote to `directory`, or the metadata table of an imagefolder."""
    state_path = directory / "state.json"
    shards = read_json_object(state_path, DataError).get("_data_files") if state_path.is_file() else None
    if shards:
        try:
            return [directory / Path(shard["filename"]).name for shard in shards]
        except (KeyError, TypeError):
            raise DataError(f"{state_path} doesn't list its files as save_to_disk does") from None
    metadata_tables = [path for path in _list_tables(directory) if is_metadata_file(path.name)]
    require_single_table(metadata_tables, "metadata")
    return metadata_tables


def _assign_splits_from_paths(
    rows: Iterable[Row], root: str, options: TableOptions, *, skipped_depth: int
) -> Iterator[Row]:
    """Sets the split of each row whose image path under `root` has a directory such as test/.

    The first `skipped_depth` directories of the path are ignored. --split-column '' disables this.
    """
    is_enabled = getattr(options, "split_column", "") != ""
    for row in rows:
        if is_enabled and not row.split and isinstance(row.image, str) and row.image.startswith(root):
            directory_names = row.image[len(root) + 1 :].lower().split("/")[skipped_depth:-1]
            row.split = next(filter(SPLIT_BY_ALIAS.__contains__, directory_names), None)
        yield row


def _make_class_directory_source(
    directory: Path, description: str, options: TableOptions, excluded_directories: Sequence[Path] = ()
) -> RowSource:
    """The `excluded_directories`, and those that --val and --test name, are not classes."""
    excluded_directories = list(excluded_directories)
    if get_reader_rules(options).detects_splits:
        for split in ("val", "test"):
            if path := getattr(options, split, None):
                excluded_directories.append(Path(os.path.expanduser(path)))  # noqa: PTH111 (Path's may raise)
    rows = read_class_directories(directory, options, excluded_directories)
    # A top-level directory named `train` is a class.
    rows = _assign_splits_from_paths(rows, os.path.realpath(directory), options, skipped_depth=1)
    return RowSource(description, rows, has_class_directories=True)


def _make_table_source(tables: list[Path], reader: TableReader) -> RowSource:
    """If a metadata table lists train/1.jpg and test/2.jpg, those directories are its splits, as in Hugging Face."""
    source = make_sharded_source(tables, reader)
    if not is_metadata_file(tables[0].name) or tables[0].parent.name.lower() in SPLIT_BY_ALIAS:
        return source
    root = resolve_image_root(str(tables[0]), reader.options)
    return source._replace(rows=_assign_splits_from_paths(source.rows, root, reader.options, skipped_depth=0))


def find_directory_source(directory: Path, reader: TableReader) -> RowSource | None:
    """Reads `directory` as one split: Hugging Face's files, one table, Parquet or Arrow shards, or else images."""
    tables = _find_hugging_face_tables(directory) or _list_unambiguous_tables(directory)
    if tables:
        names = [table.name for table in tables]
    else:
        names = [path.name for path in _list_subdirectories(directory) if path.name.lower() in SPLIT_BY_ALIAS]
    if _has_several_splits(names):
        raise DataError(
            f"{directory} holds several splits ({format_names(names)}): give it to --data, or {SPLIT_FLAGS_HINT}"
        )
    if len(tables) > 1 and {table.suffix for table in tables} not in ({".parquet"}, {".arrow"}):
        raise DataError(f"{directory} has several tables ({format_names(names)}): {SPLIT_FLAGS_HINT}")
    if tables:
        source = _make_table_source(tables, reader)
        return source._replace(description=f"{directory.name}/{source.description}")
    # `_has_images` does not follow symbolic links, so linked subdirectories are checked separately.
    if _has_images(directory) or any(map(_has_images, _list_subdirectories(directory))):
        return _make_class_directory_source(directory, f"{directory.name}/", reader.options)
    return None


def _find_split_directories_layout(directory: Path, reader: TableReader) -> Layout | None:
    """Returns the layout of a `directory` that has a subdirectory for each split."""
    subdirectories = _list_subdirectories(directory)
    rules = get_reader_rules(reader.options)
    paths_by_split = add_qualified_splits(group_by_split(subdirectories), subdirectories, rules)
    if len(paths_by_split) == 1:
        only_directory = next(iter(paths_by_split.values()))[0]
        if not _list_subdirectories(only_directory) and not _list_unambiguous_tables(only_directory):
            return None  # With car/ and bus/, train/ is a class.

    sources: dict[SourceKey, RowSource] = {}
    for split, paths in paths_by_split.items():
        if source := find_directory_source(paths[0], reader):
            sources[split] = source
    if not sources:
        return None
    # Reading the subdirectories as class directories would lose the texts that a table in `directory` holds.
    if _list_unambiguous_tables(directory) and not any(source.files for source in sources.values()):
        return None

    split_directories = [path for path in subdirectories if [path] in paths_by_split.values()]
    other_names = [path.name for path in subdirectories if path not in split_directories]
    class_names = {child.name for path in split_directories for child in _list_subdirectories(path)}
    if "train" not in sources and class_names.intersection(other_names):  # cat/ and test/cat/
        sources["train"] = _make_class_directory_source(
            directory, "class directories", reader.options, split_directories
        )
    elif other_names:
        logger.info(f"Not read, in {directory}: {format_names([f'{name}/' for name in other_names])}")
    return Layout("a directory for each split", sources)


def _has_class_directories(directory: Path) -> bool:
    subdirectories = _list_subdirectories(directory)
    if _list_unambiguous_tables(directory) or _has_several_splits(path.name for path in subdirectories):
        return False
    if any(IMAGE_WORDS.intersection(split_words(path.name)) for path in subdirectories):
        return False
    return sum(map(_has_images, subdirectories)) > 1


def _find_primary_tables(directory: Path, reader: TableReader) -> PathsBySplit:
    """Returns the tables in a primary format that are named exactly for a split.

    A workbook or a gzipped table is often the source of those, so it only adds a split that they do not supply.
    """
    tables = _list_tables(directory)
    primary_tables = group_by_exact_name(
        path for path in tables if get_table_suffix(path.name) in PRIMARY_TABLE_SUFFIXES
    )
    require_single_table_per_split(primary_tables)
    other_tables = {split: paths for split, paths in group_by_exact_name(tables).items() if split not in primary_tables}
    if not primary_tables or not other_tables:
        return primary_tables
    # Migrated runs have `check_files` off, and must not gain a split.
    if "train" in primary_tables and not reader.options.check_files:
        return primary_tables
    if list(primary_tables) == ["train"] and any(row.split for row in reader.read_rows(primary_tables["train"][0])):
        return primary_tables  # The split column supplies the other splits.
    require_single_table_per_split(other_tables)
    return primary_tables | other_tables


def _make_tables_layout(paths_by_split: PathsBySplit, directory: Path, reader: TableReader) -> Layout:
    paths_by_split = add_qualified_splits(paths_by_split, _list_tables(directory), get_reader_rules(reader.options))
    sources: dict[SourceKey, RowSource] = {
        split: make_sharded_source(paths, reader) for split, paths in paths_by_split.items()
    }
    return Layout("a directory of tables", sources)


def find_directory_layout(root: Path, reader: TableReader) -> Layout | None:
    """Returns the first layout that `root` or its data/ subdirectory matches, from the most explicit."""
    directories = [directory for directory in (root, root / "data") if directory.is_dir()]
    for directory in directories:
        if paths_by_split := _find_primary_tables(directory, reader):
            return _make_tables_layout(paths_by_split, directory, reader)
    for directory in directories:
        if paths_by_split := group_by_split(_list_tables(directory)):
            return _make_tables_layout(paths_by_split, directory, reader)
        if tables := _find_hugging_face_tables(directory):
            return Layout("one table", {None: _make_table_source(tables, reader)})
        if layout := _find_split_directories_layout(directory, reader):
            return layout
    if _has_class_directories(root):
        source = _make_class_directory_source(root, "class directories", reader.options)
        return Layout("class directories", {None: source})
    return None


def _has_mmimdb_files(directory: Path, names: Iterable[str]) -> bool:
    """Whether `directory`, whose entries are `names`, has files that are named by a 7-digit IMDb id."""
    ids = (name.removesuffix(".json") for name in names if re.fullmatch(r"\d{7}\.json", name))
    if any((directory / f"{imdb_id}.jpeg").exists() for imdb_id in ids):
        return True
    return any(directory.glob(f"dataset/{'[0-9]' * 7}.jpeg"))


def make_unknown_layout_error(directory: Path) -> DataError:
    names = list_visible_names(directory)
    if _has_mmimdb_files(directory, names):
        return DataError(
            f"{directory} looks like MM-IMDb, which needs its split.json, and the .json and .jpeg files in dataset/ "
            "in the same directory"
        )
    listing = format_name_list(names, MAX_LISTED_ENTRIES) or "nothing"
    return DataError(
        f"{directory} has no train, val or test table ({SUPPORTED_FORMATS}), no class directories, and is no known "
        f"benchmark; it holds {listing}. Give one table with another name to --data, or {SPLIT_FLAGS_HINT}"
    )
