"""Reads a data set: finds its layout, reads the rows, validates them, and builds the splits."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from muap_fast.config.data import DatasetOptions
from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy
from muap_fast.data.dataset import Dataset
from muap_fast.data.extra_columns import ExtraColumns
from muap_fast.data.extra_schema import ExtraSchema, apply_extra_schema, infer_extra_schema
from muap_fast.data.readers.layouts.discovery import find_layout
from muap_fast.data.readers.profile import TableProfile
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import should_use_class_names
from muap_fast.data.readers.tables import TableReader
from muap_fast.data.split import Origin, Split
from muap_fast.data.validation.labels import ResolvedLabels
from muap_fast.data.validation.splits import select_sources
from muap_fast.data.validation.stage import ValidatedSplit, validate_dataset
from muap_fast.modalities.causes import Cause
from muap_fast.modalities.modality import compute_missing_mask


def make_bad_row(row: Row, cause: Cause) -> BadRow:
    return BadRow(row.file, row.line, row.sample_id, cause)


def build_unlabeled_split(rows: list[Row], split_name: str = "", source_row_count: int = 0) -> Split:
    """Returns a split with one sample for each of `rows`. `source_row_count` includes the split's bad rows."""
    sample_ids = [row.sample_id for row in rows]
    texts = [row.text for row in rows]
    images = [row.image for row in rows]
    origin = Origin(
        split_name,
        source_row_count,
        np.array([row.file for row in rows], object),
        np.array([row.line for row in rows], np.int64),
        np.array([row.index for row in rows], np.int64),
    )
    extras = ExtraColumns(
        features=tuple(map(list, zip(*(row.features for row in rows), strict=True))),
        images=tuple(map(list, zip(*(row.extra_images for row in rows), strict=True))),
    )
    missing_mask = compute_missing_mask(texts, images) | extras.compute_missing_mask(len(rows))
    return Split(sample_ids, texts, missing_mask, None, images, origin=origin, extras=extras)


def _expand_plots(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Returns one row for each plot in `rows`, and for each of those the id of the row that it came from."""
    expanded_rows = []
    record_ids = []
    for row in rows:
        for index, plot in enumerate(row.plots or [row.text]):
            expanded_rows.append(replace(row, id=f"{row.sample_id}#{index}", text=plot))
            record_ids.append(row.sample_id)
    return expanded_rows, record_ids


def _build_split(split_name: str, validated: ValidatedSplit, labels: ResolvedLabels, options: DatasetOptions) -> Split:
    rows = validated.rows
    record_ids = None
    if options.plots == "all" and any(row.plots for row in rows):
        rows, record_ids = _expand_plots(rows)
    sample_labels = None
    if validated.is_labeled:
        sample_labels = [labels.names_by_cell[row.label] or () for row in rows if row.label is not None]
    groups = [row.group for row in rows] if options.group_column else None
    split = build_unlabeled_split(rows, split_name, validated.source_row_count)
    return replace(split, labels=sample_labels, record_ids=record_ids, groups=groups)


def _validate_extra_columns(dataset: Dataset, schema: ExtraSchema, on_bad_rows: str) -> Dataset:
    """Checks the feature cells of every split. An invalid one stops a run here, before any image is read."""
    splits = {}
    bad_rows = []
    for name, split in dataset.splits.items():
        splits[name], invalid_rows = apply_extra_schema(split, schema, on_bad_rows)
        bad_rows += invalid_rows
    enforce_bad_row_policy(bad_rows, on_bad_rows, is_split_empty=not all(map(len, splits.values())))
    return replace(dataset, splits=splits, bad_rows=(*dataset.bad_rows, *bad_rows), extra_schema=schema)


def _describe_root(path: Path | None) -> str:
    if path is None:
        return "memory"
    return os.path.realpath(path if path.is_dir() else path.parent)


def read_dataset(
    options: DatasetOptions,
    *,
    classes: tuple[str, ...] | None = None,
    multilabel: bool | None = None,
    only_split: str | None = None,
    tables: Mapping[str, Any] = MappingProxyType({}),
    extra_schema: ExtraSchema | None = None,
    kept_classes: tuple[str, ...] = (),
) -> Dataset:
    """Reads the tables that `options` names, without decoding images. `attach_images` reports the result's bad rows.

    `classes`, `multilabel` and `extra_schema` are those of an adapter, and are inferred from the training split if
    None. `only_split` restricts reading to one split, from which no schema is inferred. `tables` holds, by setting
    name, the in-memory tables that replace paths. `kept_classes` precede the inferred classes, and need no sample.
    """
    profiles: dict[str, TableProfile] = {}
    reader = TableReader(options, use_class_names=should_use_class_names(options, classes), profiles=profiles)
    path, layout = find_layout(options, tables, reader)
    rows_by_source = {key: list(layout.sources[key].rows) for key in select_sources(layout, only_split)}
    layout.class_order = layout.class_order or reader.class_order
    validated_splits, labels, report = validate_dataset(
        path,
        layout,
        rows_by_source,
        profiles,
        options,
        classes=classes,
        multilabel=multilabel,
        only_split=only_split,
        kept_classes=kept_classes,
    )
    splits = {name: _build_split(name, validated, labels, options) for name, validated in validated_splits.items()}

    # A split without a source was read from the table of all splits, from the training table, or from the only table.
    shared_key = next(key for key in (None, "train", *rows_by_source) if key in rows_by_source)
    split_files = {name: layout.sources.get(name, layout.sources[shared_key]).description for name in splits}
    unused_columns = dict.fromkeys(name for profile in profiles.values() for name in profile.unused_columns)
    dataset = Dataset(
        splits=splits,
        classes=labels.classes,
        multilabel=labels.multilabel,
        benchmark=layout.benchmark,
        layout=layout.name,
        root=_describe_root(path),
        split_files=split_files,
        labeled_test_hint=layout.labeled_test_hint,
        bad_rows=tuple(report.bad_rows),
        has_class_names=bool(reader.class_order),
        unused_columns=tuple(name for name in unused_columns if name not in report.split_columns),
        notes=tuple(dict.fromkeys(report.notes)),
    )
    if extra_schema is None and only_split is None and options.has_extra_modalities and len(splits["train"]):
        extra_schema = infer_extra_schema(options, splits["train"])
    return _validate_extra_columns(dataset, extra_schema, options.on_bad_rows) if extra_schema else dataset
