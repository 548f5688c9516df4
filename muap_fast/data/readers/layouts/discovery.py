"""Finds the layout of --data, --train, --val and --test, or of the in-memory tables that replace them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from muap_fast.config.data import IN_MEMORY, SOURCE_SETTINGS, SPLIT_NAMES, DatasetOptions
from muap_fast.data.readers.file_names import SPLIT_BY_ALIAS, format_names
from muap_fast.data.readers.layouts.benchmarks import find_benchmark_layout, is_food101_titles_file, read_food101_titles
from muap_fast.data.readers.layouts.directories import (
    find_directory_layout,
    find_directory_source,
    make_unknown_layout_error,
)
from muap_fast.data.readers.layouts.layout import Layout, RowSource, SourceKey, make_in_memory_source
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.tables import TableReader
from muap_fast.data.validation.files import find_missing_shards, find_unread_tables
from muap_fast.data.validation.report import ValidationReport
from muap_fast.errors import ConfigError, DataError


def _resolve_input(value: Any, setting_name: str) -> Any:
    """Returns `value` as an existing Path, or unchanged if it is an in-memory table."""
    if not isinstance(value, str | os.PathLike):
        return value
    if value == IN_MEMORY:
        raise ConfigError(
            f"this run's --{setting_name} was a table in memory, which isn't saved. Pass it again, as "
            f"{setting_name}= in Python, or as a file to --{setting_name}"
        )
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        path.stat()
    except FileNotFoundError:
        raise DataError(f"--{setting_name} {path} doesn't exist") from None
    except OSError as error:
        raise DataError(f"can't read --{setting_name} {path}: {error.strerror}") from None
    return path


def _make_source(data: Any, split: str | None, reader: TableReader) -> RowSource:
    """Returns the rows of `data`, a result of `_resolve_input`, as one source."""
    if not isinstance(data, Path):
        return make_in_memory_source(data, split, reader)
    if is_food101_titles_file(data):
        return RowSource(data.name, read_food101_titles(data, reader.options), [data])
    if not data.is_dir():
        return RowSource(data.name, reader.read_rows(data), [data])
    if source := find_directory_source(data, reader):
        return source
    raise DataError(f"{data} holds neither a table nor images")


def _make_split_sources(tables: Mapping[Any, Any], reader: TableReader) -> dict[SourceKey, RowSource]:
    """`tables` maps an alias of each split to its path or in-memory table."""
    splits = [SPLIT_BY_ALIAS.get(str(key).lower()) for key in tables]
    if not splits or None in splits or len(set(splits)) < len(splits):
        keys = format_names([str(key) for key in tables])
        raise DataError(
            f"a dict for data holds one table each for train, val and test, not {keys}: "
            "rename or leave out the others. For a dict of columns, give pyarrow.table(columns)"
        )
    return {
        split: _make_source(_resolve_input(table, "data"), split, reader)
        for split, table in zip(splits, tables.values(), strict=True)
    }


def _detect_layout(data: Any, reader: TableReader) -> Layout | None:
    """Returns None if `data` is a single table, or a directory whose splits cannot be determined."""
    if isinstance(data, Mapping):
        return Layout("tables", _make_split_sources(data, reader))
    if not isinstance(data, Path):
        return None
    try:
        if layout := find_benchmark_layout(data, reader.options):
            return layout
        return find_directory_layout(data, reader) if data.is_dir() else None
    except OSError as error:
        raise DataError(f"can't read --data {data}: {error.strerror}") from None


def _resolve_data_layout(data: Any, reader: TableReader) -> Layout:
    if layout := _detect_layout(data, reader):
        return layout
    if isinstance(data, Path) and data.is_dir():
        raise make_unknown_layout_error(data)
    return Layout("one table", {None: _make_source(data, None, reader)})


def find_layout(options: DatasetOptions, tables: Mapping[str, Any], reader: TableReader) -> tuple[Path | None, Layout]:
    """Returns the path of the first input, or None if that is in memory, and the layout of all inputs.

    `tables` holds, by setting name, the in-memory tables that replace paths in `options`.
    """
    inputs = {}
    for setting_name in SOURCE_SETTINGS:
        if value := getattr(options, setting_name):
            inputs[setting_name] = _resolve_input(tables.get(setting_name, value), setting_name)
    if not inputs:
        raise ConfigError("--data is needed: a directory of splits, one table, or a benchmark as downloaded")
    layout = _resolve_data_layout(inputs["data"], reader) if "data" in inputs else Layout("tables", {})
    for split in SPLIT_NAMES:
        if split in inputs:
            layout.sources[split] = _make_source(inputs[split], split, reader)
    first_input = next(iter(inputs.values()))
    path = first_input if isinstance(first_input, Path) else None
    return path, layout


def read_rows_to_predict(data: Any, reader: TableReader) -> Iterator[Row]:
    """Returns the rows of `data`: a table, a directory of images, or a data set, whose test split is read."""
    data = _resolve_input(data, "data")
    is_path = isinstance(data, Path)
    layout = None if is_path and not data.is_dir() else _detect_layout(data, reader)
    sources: dict[SourceKey, RowSource] = layout.sources if layout else {None: _make_source(data, None, reader)}
    # A dict with one table is read whatever its key is.
    if not sources.keys() & {"test", None} and (len(sources) > 1 or is_path):
        raise DataError(f"the data has no test split, only {', '.join(map(str, sources))}: give the table to predict")
    source = sources.get("test") or next(iter(sources.values()))
    if reader.options.check_files:
        report = ValidationReport()
        report.findings += find_missing_shards(source)
        if layout and is_path:
            report.findings += find_unread_tables(data, layout, {"test"}, "test")
        report.raise_findings()
    return iter(source.rows)
