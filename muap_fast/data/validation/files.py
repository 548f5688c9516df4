"""Finds data that a run would not read: missing shards, and unread tables that are named for a split."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from muap_fast.data.readers.file_names import (
    HOLDOUT_ALIASES,
    IMAGE_WORDS,
    MAX_LISTED_NAMES,
    NON_SAMPLE_WORD,
    PRIMARY_TABLE_SUFFIXES,
    SHARD_SUFFIX,
    SPLIT_BY_ALIAS,
    format_names,
    get_table_stem,
    list_visible_names,
    split_words,
)
from muap_fast.data.readers.layouts.layout import Layout, RowSource
from muap_fast.data.validation.report import Finding
from muap_fast.runtime.console import logger
from muap_fast.storage.outputs import is_unmodified_output

_SKIP_HINT = "or pass --no-check-files to go on with what is read"
# These include formats that cannot be read.
_TABLE_SUFFIXES = (
    *PRIMARY_TABLE_SUFFIXES,
    *(".xlsx", ".xls", ".ods", ".feather", ".pq", ".pkl", ".pickle", ".orc", ".avro", ".tab", ".jsonlines"),
)
_ARCHIVE_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z")
_HUGGING_FACE_METADATA_FILES = ("dataset_dict.json", "dataset_info.json", "state.json")
_POSSIBLE_SPLITS_BY_WORD = {
    **{alias: {split} for alias, split in SPLIT_BY_ALIAS.items()},
    "tests": {"test"},
    "devel": {"val"},
    "validate": {"val"},
    # These words are used for both splits, so a table with such a name is never assigned to either.
    **{alias: {"val", "test"} for alias in HOLDOUT_ALIASES},
}
# train2, train_part_2 or train-1-of-2
_NUMBERED_STEM = re.compile(r"[a-z]+[\W_]*(?:part|shard|chunk|batch)?[\W_]*\d[\d\W_]*(?:of[\d\W_]+)?")


def _is_table_or_archive(name: str) -> bool:
    return name.lower().endswith(_TABLE_SUFFIXES + _ARCHIVE_SUFFIXES) and name not in _HUGGING_FACE_METADATA_FILES


def _iterate_tables(root: Path) -> Iterator[Path]:
    """Yields, relative to `root`, the tables in it, in its data/, and in their subdirectories named for a split."""
    for directory in (Path(), Path("data")):
        for name in list_visible_names(root / directory):
            if _is_table_or_archive(name):
                yield directory / name
            elif name.lower() in _POSSIBLE_SPLITS_BY_WORD:
                for child_name in list_visible_names(root / directory / name):
                    # In a directory of images, a .txt or .json file holds a caption or bounding boxes.
                    if _is_table_or_archive(child_name) and not child_name.endswith((".txt", ".json")):
                        yield directory / name / child_name


def _find_possible_splits(table: Path) -> set[str]:
    """Returns the splits whose samples `table` may hold according to its path."""
    words = split_words(str(table))
    has_table_suffix = any(suffix.lower() in _TABLE_SUFFIXES for suffix in table.suffixes)
    is_image_archive = not has_table_suffix and bool(IMAGE_WORDS.intersection(words))
    if is_image_archive or any(map(NON_SAMPLE_WORD.fullmatch, words)):
        return set()
    return {split for word in words for split in _POSSIBLE_SPLITS_BY_WORD.get(word, ())}


def _is_numbered_table(table: Path) -> bool:
    stem = table.name.lower().partition(".")[0]
    return table.suffix.lower() in _TABLE_SUFFIXES and _NUMBERED_STEM.fullmatch(stem) is not None


def find_missing_shards(source: RowSource) -> Iterator[Finding]:
    """Yields a finding unless the files of `source` that are named like train-00000-of-00002 are one complete set."""
    if not source.requires_all_shards:
        return
    files = source.files
    indices_by_shard_count = defaultdict(list)
    for file in files:
        if match := SHARD_SUFFIX.search(get_table_stem(file)):
            indices_by_shard_count[int(match["count"])].append(int(match["index"]))
    for shard_count, indices in indices_by_shard_count.items():
        first_index = 1 if shard_count in indices and 0 not in indices else 0  # Some writers count from 1.
        has_duplicates = len(set(indices)) < len(indices)
        if len(indices_by_shard_count) > 1 or has_duplicates or max(indices) >= first_index + shard_count:
            names = format_names([file.name for file in files])
            yield Finding(f"{files[0].parent} has shards of several versions ({names}): keep one, {_SKIP_HINT}")
            return
        if len(indices) < shard_count:
            # `shard_count` may be huge, so only enough indices to fill the message are enumerated.
            enumerated_count = min(shard_count, len(indices) + MAX_LISTED_NAMES + 1)
            missing_indices = sorted(set(range(first_index, first_index + enumerated_count)).difference(indices))
            yield Finding(
                f"{files[0]} is one of {shard_count:,} shards, and only {len(indices):,} are there: fetch number "
                f"{format_names([str(index) for index in missing_indices])}, {_SKIP_HINT}"
            )


def find_unread_tables(
    root: Path, layout: Layout, present_splits: Collection[str | None], only_split: str | None
) -> Iterator[Finding]:
    """Yields a finding for each table under `root` that `layout` does not read, but that appears to hold samples.

    Such a table is named for a split outside `present_splits`, or as a further numbered file of a split. With
    `only_split`, other splits are ignored. Without it, all unread tables are logged.
    """
    read_files = {file.resolve() for source in layout.sources.values() for file in source.files}
    unread_tables = sorted(
        table
        for table in _iterate_tables(root)
        if (root / table).resolve() not in read_files and not is_unmodified_output(root / table)
    )
    for table in unread_tables:
        if table.suffix.lower() in _ARCHIVE_SUFFIXES and (root / table.with_suffix("")).resolve() in read_files:
            continue  # the compressed copy of a table that is read
        splits = {split for split in _find_possible_splits(table) if only_split in (None, split)}
        if splits.difference(present_splits) or (splits and _is_numbered_table(table)):
            yield Finding(
                f"{root / table} would be left out. Name a split's table with --train, --val or --test, or give its "
                f"parts the names of shards, such as train-00000-of-00002; {_SKIP_HINT}"
            )
    if unread_tables and not only_split and not layout.benchmark:
        logger.info(f"Not read, in {root}: {format_names([str(table) for table in unread_tables])}")
