"""A layout maps each split to the source of its rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from muap_fast.data.dataset import Benchmark
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.tables import TableReader

type SourceKey = str | None  # a split, or None for a source that holds all splits


class RowSource(NamedTuple):
    description: str
    rows: Iterable[Row]  # lazy: no file is read before iteration
    files: Sequence[Path] = ()  # the tables that hold the rows
    requires_all_shards: bool = False  # `files` were discovered in a directory, so a missing shard is an error
    has_class_directories: bool = False  # the labels are directory names


@dataclass
class Layout:
    name: str
    sources: dict[SourceKey, RowSource]
    benchmark: Benchmark | None = None
    multilabel: bool | None = None
    # The logit index of each known class. Reading the rows may fill it.
    class_order: dict[str, int] = field(default_factory=dict)
    labeled_test_hint: str = "Add a label column to it to get scores."


def _read_shards(files: Sequence[Path], reader: TableReader) -> Iterator[Row]:
    for index, row in enumerate(chain.from_iterable(map(reader.read_rows, files))):
        row.index = index
        yield row


def make_sharded_source(files: Sequence[Path], reader: TableReader) -> RowSource:
    """Returns the concatenation of `files`, which are all the tables that a directory has for one split."""
    description = files[0].name
    if len(files) > 1:
        description += f" and {len(files) - 1} more"
    return RowSource(description, _read_shards(files, reader), files, requires_all_shards=True)


def make_in_memory_source(table: Any, split: str | None, reader: TableReader) -> RowSource:
    """Returns the source for `table`, which messages call <DataFrame>, <train DataFrame> or the like."""
    type_name = type(table).__name__
    table_name = f"<{split} {type_name}>" if split else f"<{type_name}>"
    return RowSource(table_name, reader.read_rows(table, table_name))
