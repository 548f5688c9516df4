"""Converts the batches of cells that every format yields to rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

from muap_fast.config.data import TableOptions
from muap_fast.data.bad_rows import NO_MODALITY_CAUSE
from muap_fast.data.features.values import FeatureCell, read_feature_cell
from muap_fast.data.readers.annotations import can_hold_objects, extract_choices, is_annotation_column
from muap_fast.data.readers.cells import (
    convert_to_string,
    convert_to_strings,
    flatten_to_strings,
    read_group,
    read_indicators,
    strip_strings,
)
from muap_fast.data.readers.formats.batch import CellBatch
from muap_fast.data.readers.labels.parsing import Cell
from muap_fast.data.readers.rules import ReaderRules, get_reader_rules
from muap_fast.data.readers.text_values import join_text_parts, parse_text
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.sources import ImageSource

type CellConverter = Callable[[Any], Any]

# On a column of strings, each of these is equivalent to `strip_strings`.
_STRING_CONVERTERS = (convert_to_string, convert_to_strings, flatten_to_strings)


@dataclass(slots=True)
class Row:
    """One row of a table, with the cell of each role converted. Its label and its image are not yet validated."""

    file: str
    line: int
    index: int  # in the table, or in all shards of the split
    id: str | None = None
    split: str | None = None
    group: str | None = None
    text: str | None = None
    label: Cell | None = None
    image: ImageSource | None = None
    plots: tuple[str, ...] = ()  # all alternatives, if the text cell lists some; `text` is then the longest
    read_error: Cause | None = None
    has_id_column: bool = False
    features: tuple[FeatureCell, ...] = ()  # a cell for each feature column
    extra_images: tuple[ImageSource | None, ...] = ()  # a cell for each image column after the first

    @property
    def is_empty(self) -> bool:
        """Whether the row has no modality."""
        if self.text is not None or self.image is not None:
            return False
        return all(cell is None for cell in (*self.features, *self.extra_images))

    @property
    def sample_id(self) -> str:
        """`id`, or else the row's index, in a form that cannot equal another row's id."""
        if self.id:
            return self.id
        return f"<row {self.index}>" if self.has_id_column else str(self.index)

    @property
    def error(self) -> Cause | None:
        """Why the row is a bad row regardless of its label and of its image's content."""
        if self.read_error is None and self.is_empty:
            return NO_MODALITY_CAUSE
        return self.read_error


def _convert_cells(convert: CellConverter, cells: Sequence[Any], errors_by_index: dict[int, Cause]) -> list[Any]:
    """Applies `convert` to `cells`, and adds its TypeErrors to `errors_by_index`. A row with an error gets None."""
    if not errors_by_index:  # the fast paths
        if convert in _STRING_CONVERTERS and (strings := strip_strings(cells)) is not None:
            return strings
        with suppress(TypeError):
            return list(map(convert, cells))
    values: list[Any] = [None] * len(cells)
    for index, cell in enumerate(cells):
        if index not in errors_by_index:
            try:
                values[index] = convert(cell)
            except TypeError as error:
                errors_by_index[index] = Cause(CauseKind.UNREADABLE_ROW, str(error))
    return values


def _read_column(batch: CellBatch, role: str, convert: CellConverter) -> list[Any]:
    """Returns the converted cells of the column of `role`, or None for each row if `batch` has no such column."""
    columns = batch.get_columns(role)
    if not columns:
        return [None] * len(batch.lines)
    return _convert_cells(convert, columns[0], batch.errors_by_index)


def _read_feature(name: str | None, cell: Any) -> FeatureCell:
    try:
        return read_feature_cell(cell)
    except TypeError as error:
        raise TypeError(f"in the feature column {name!r}, {error}") from None


def _read_extras(batch: CellBatch, resolve_image: CellConverter) -> Iterator[Iterable[tuple[Any, ...]]]:
    """Yields each row's `features`, and then each row's `extra_images`."""
    features = [
        _convert_cells(partial(_read_feature, column.explicit_name), cells, batch.errors_by_index)
        for column, cells in batch.cells.items()
        if column.role == "feature"
    ]
    images = [_convert_cells(resolve_image, cells, batch.errors_by_index) for cells in batch.get_columns("image")[1:]]
    for columns in (features, images):
        yield zip(*columns, strict=True) if columns else repeat(())


def _read_labels(batch: CellBatch, rules: ReaderRules) -> list[Cell | None]:
    """With several label columns, a row's label is the tuple of its indicators, which validation resolves."""
    columns = batch.get_columns("label")
    if len(columns) > 1:
        return _convert_cells(read_indicators, list(zip(*columns, strict=True)), batch.errors_by_index)
    if not (columns and rules.parses_annotations and can_hold_objects(columns[0])):
        return _read_column(batch, "label", convert_to_strings)
    labels = _read_column(batch, "label", lambda cell: convert_to_strings(extract_choices(cell)))
    is_named_annotations = any(
        column.role == "label" and "annotations" in column.candidate_names for column in batch.cells
    )
    if is_named_annotations and is_annotation_column(columns[0]):
        # `annotations: []` is an unannotated task, and not an empty set of labels.
        return [None if label in ((), "[]") else label for label in labels]
    return labels


def _read_texts(
    batch: CellBatch, *, lists_are_plots: bool, literal_texts: bool
) -> tuple[Sequence[str | None], Sequence[tuple[str, ...]]]:
    """Returns each row's text and plots. A list is joined, unless `lists_are_plots` makes its items alternatives."""

    def resolve_text(value: Cell | None) -> str | None:
        if isinstance(value, tuple):
            return max(value, key=len, default=None) if lists_are_plots else join_text_parts(value)
        return value if value is None or literal_texts else parse_text(value)

    def join_columns(values: Iterable[Cell | None]) -> str | None:
        return " ".join(filter(None, map(resolve_text, values))) or None

    convert = convert_to_strings if lists_are_plots else flatten_to_strings
    columns = [_convert_cells(convert, cells, batch.errors_by_index) for cells in batch.get_columns("text")]
    plots: list[tuple[str, ...]] = [()] * len(batch.lines)
    if not columns:
        return [None] * len(batch.lines), plots
    if len(columns) > 1:
        return [join_columns(values) for values in zip(*columns, strict=True)], plots
    if lists_are_plots:
        plots = [value if isinstance(value, tuple) else () for value in columns[0]]
    return list(map(resolve_text, columns[0])), plots


def convert_batches(
    file: str,
    batches: Iterable[CellBatch],
    resolve_image: CellConverter,
    options: TableOptions,
    *,
    first_index: int = 0,
    has_plots: bool = False,
) -> Iterator[Row]:
    """Yields the rows of `batches`, indexed from `first_index`. `resolve_image` converts a cell of the image column.

    With `has_plots`, a list in the text column holds alternative texts, as MM-IMDb's plots do.
    """
    rules = get_reader_rules(options)
    lists_are_plots = has_plots or not rules.joins_text_lists
    convert_group = read_group if rules.normalizes_groups else convert_to_string
    for batch in batches:
        row_count = len(batch.lines)
        ids = _read_column(batch, "id", convert_to_string)
        splits = _read_column(batch, "split", convert_to_string)
        groups = _read_column(batch, "group", convert_group)
        texts, plots = _read_texts(batch, lists_are_plots=lists_are_plots, literal_texts=options.literal_texts)
        labels = _read_labels(batch, rules)
        images = _read_column(batch, "image", resolve_image)
        features, extra_images = _read_extras(batch, resolve_image)
        # There is one iterable for each field of Row, in order. `map` is faster than a loop over the rows.
        yield from map(
            Row,
            repeat(file),
            batch.lines,
            range(first_index, first_index + row_count),
            ids,
            splits,
            groups,
            texts,
            labels,
            images,
            plots,
            map(batch.errors_by_index.get, range(row_count)),
            repeat(bool(batch.get_columns("id"))),
            features,
            extra_images,
        )
        first_index += row_count
