"""Handles tables that have one row for each label of a sample."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from muap_fast.data.readers.labels.parsing import Cell, LabelNames
from muap_fast.data.readers.rows import Row
from muap_fast.data.validation.report import Finding

# Fewer samples with several labels than both of these are annotation noise.
MIN_SAMPLE_COUNT = 2
MIN_SAMPLE_SHARE = 0.02
SYSTEMATIC_SAMPLE_COUNT = 10  # suffices at any share, if most repeated samples have several labels


def _get_sample_key(row: Row) -> Hashable:
    return row.image if isinstance(row.image, str | bytes) else row.id


def _group_repeated_rows(rows: Sequence[Row], names_by_cell: Mapping[Cell, LabelNames]) -> list[list[Row]]:
    """Returns the rows of each sample that has several. A sample is a text with an image file, or else with an id."""
    keys = list(map(_get_sample_key, rows))
    distinct_keys = set(keys)
    if len(distinct_keys) == len(keys) or distinct_keys == {None}:
        return []
    first_rows: dict[object, Row] = {}
    later_rows = defaultdict(list)
    for key, row in zip(keys, rows, strict=True):
        if key is None or row.read_error or not isinstance(row.label, str) or not names_by_cell[row.label]:
            continue
        sample = (key, row.text, row.features, row.extra_images)
        if first_rows.setdefault(sample, row) is not row:
            later_rows[sample].append(row)
    return [[first_rows[sample], *other_rows] for sample, other_rows in later_rows.items()]


def _collect_labels(group: Sequence[Row], names_by_cell: Mapping[Cell, LabelNames]) -> set[LabelNames]:
    return {names_by_cell[row.label] for row in group if row.label is not None}


def find_repeated_samples(rows: Sequence[Row], names_by_cell: Mapping[Cell, LabelNames]) -> Iterator[Finding]:
    """Yields a finding if so many samples in `rows` have different labels that the task may be multi-label."""
    groups = _group_repeated_rows(rows, names_by_cell)
    conflicting_groups = [group for group in groups if len(_collect_labels(group, names_by_cell)) > 1]
    sample_count = len(rows) - sum(len(group) - 1 for group in conflicting_groups)
    # Images are counted, because one image on many rows is a placeholder and is no evidence about their labels.
    image_count = len({_get_sample_key(group[0]) for group in conflicting_groups})
    is_systematic = image_count >= SYSTEMATIC_SAMPLE_COUNT and 2 * len(conflicting_groups) > len(groups)
    if is_systematic or image_count >= max(MIN_SAMPLE_COUNT, MIN_SAMPLE_SHARE * sample_count):
        yield Finding(
            f"{len(conflicting_groups):,} samples have several rows with different labels. To merge each into one "
            "sample with all its labels, pass --task multilabel; to keep the rows as they are, pass --task multiclass",
            [(row, str(row.label)) for group in conflicting_groups for row in group],
        )


def merge_repeated_samples(rows: list[Row], names_by_cell: dict[Cell, LabelNames]) -> list[Row]:
    """Keeps the first row of each sample, with the labels of all its rows. Adds the new cells to `names_by_cell`."""
    cells = {row.label for row in rows}
    if any(isinstance(cell, tuple) or len(names_by_cell[cell] or ()) > 1 for cell in cells if cell):
        return rows  # The table lists several labels in a cell, so each row has all its labels.
    merged_row_ids: set[int] = set()
    for group in _group_repeated_rows(rows, names_by_cell):
        labels = _collect_labels(group, names_by_cell)
        if len(labels) > 1:
            merged_names = tuple(sorted({name for names in labels for name in names or ()}))
            group[0].label = merged_names
            names_by_cell[merged_names] = merged_names
            merged_row_ids.update(map(id, group[1:]))
    if not merged_row_ids:
        return rows
    return [row for row in rows if id(row) not in merged_row_ids]
