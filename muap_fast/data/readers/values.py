"""Builds rows from the lists of texts and images that a Python caller passes to `predict`."""

import os
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from functools import partial
from itertools import zip_longest
from numbers import Number
from typing import Any

import pyarrow as pa

from muap_fast.config.data import TableOptions
from muap_fast.data.bad_rows import MAX_CAUSE_LENGTH, BadRow, truncate_middle
from muap_fast.data.extra_schema import NO_EXTRAS, ExtraSchema
from muap_fast.data.features.arguments import select_columns
from muap_fast.data.features.values import FeatureCell, read_feature_cell
from muap_fast.data.readers.cells import convert_to_string, to_python_value
from muap_fast.data.readers.image_cells import ImageResolver, make_unreadable_image
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.readers.text_values import parse_text
from muap_fast.errors import DataError
from muap_fast.modalities.causes import CauseKind
from muap_fast.modalities.image.sources import ImageSource
from muap_fast.runtime.console import logger

# The causes that concern a sample as a whole. Every other cause concerns its image.
_SAMPLE_CAUSE_KINDS = (CauseKind.NO_MODALITY, CauseKind.ONLY_UNTRAINED_TEXT, CauseKind.ONLY_UNTRAINED_IMAGE)


def _is_column(values: Any) -> bool:
    """Whether iterating `values` yields one item for each sample, in order.

    A table or a mapping would yield its names, a set has no order, and a string or an image is one sample.
    """
    if hasattr(values, "shape") and len(values.shape) not in (1, 4):  # 4 for a stack of images
        return False
    return isinstance(values, Sized) and not isinstance(values, str | bytes | bytearray | Mapping | Set)


def _iterate_values(values: Sequence[Any] | None) -> Iterator[Any]:
    """Yields the items of `values`, with the scalars of an Arrow column converted to Python objects."""
    if values is not None:
        for value in values:
            yield value.as_py() if isinstance(value, pa.Scalar) else value


def _convert_text(index: int, value: Any, options: TableOptions) -> str | None:
    if not isinstance(to_python_value(value), str | None):
        raise DataError(f"texts[{index}] must be a string or None, not {type(value).__name__}")
    text = convert_to_string(value)
    return text if text is None or options.literal_texts else parse_text(text)


def _convert_image(value: Any, resolver: ImageResolver) -> ImageSource | None:
    if isinstance(value, bytes):
        return value  # Empty bytes are a failed download, and not a missing image as in a table.
    if isinstance(value, str | os.PathLike):
        value = os.path.expanduser(os.fsdecode(value))  # noqa: PTH111 (Path's raises for an unknown user)
        path = resolver.resolve_path(value)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises for a long name)
            return path  # `resolve_cell` would strip whitespace and replace backslashes.
    if isinstance(to_python_value(value), Number):
        return make_unreadable_image("give a path, bytes, a file object, a PIL image, an array or None, not a number")
    return resolver.resolve_cell(value)


def _convert_feature(index: int, name: str, value: Any) -> FeatureCell:
    try:
        return read_feature_cell(value)
    except TypeError as error:
        raise DataError(f"columns[{name!r}][{index}]: {error}") from None


def _generate_rows(
    columns: Sequence[Sequence[Any] | None], schema: ExtraSchema, resolver: ImageResolver, options: TableOptions
) -> Iterator[Row]:
    """`columns` are the texts, the images, and then one for each of `schema.column_names`."""
    feature_names = schema.feature_names
    for index, (text, image, *cells) in enumerate(zip_longest(*map(_iterate_values, columns))):
        yield Row(
            "",
            index,
            index,
            text=_convert_text(index, text, options),
            image=_convert_image(image, resolver),
            features=tuple(map(partial(_convert_feature, index), feature_names, cells)),
            extra_images=tuple(_convert_image(cell, resolver) for cell in cells[len(feature_names) :]),
        )
    if resolver.multi_image_cell_count:
        logger.info(f"Of several images in an entry, the first is used ({resolver.multi_image_cell_count:,} entries)")


def read_rows_from_values(
    texts: Sequence[Any] | None,
    images: Sequence[Any] | None,
    image_directory: str,
    options: TableOptions | None = None,
    columns: Any = None,
    schema: ExtraSchema = NO_EXTRAS,
) -> Iterator[Row]:
    """Checks the arguments immediately, and returns an iterator over the rows. A row's line is its index.

    None or an empty string in `texts` or `images` is a missing modality, and either list may be None. Relative paths
    start from `image_directory`. `columns` has the extra columns of `schema`, as in `select_columns`.
    """
    for name, values in (("texts", texts), ("images", images)):
        if values is not None and not _is_column(values):
            raise DataError(
                f"{name} must be a list with one entry a sample, not {type(values).__name__}. Give a table as data=, "
                "or give the columns, as in texts=table['text'], images=table['image']"
            )
    if texts is None and images is None and columns is None:
        raise DataError("give texts, images or both, or a table as data=")
    if texts is not None and images is not None and len(texts) != len(images):
        raise DataError(f"there are {len(texts)} texts and {len(images)} images: give None for a missing one")
    sample_count = next((len(values) for values in (texts, images) if values is not None), None)
    try:
        extra_columns = select_columns(columns, schema.column_names, sample_count)
    except ValueError as error:
        raise DataError(str(error)) from None
    options = options or TableOptions()
    resolver = ImageResolver(image_directory, get_reader_rules(options), inline_images=True)
    return _generate_rows([texts, images, *extra_columns], schema, resolver, options)


def format_bad_value(bad_row: BadRow) -> str:
    """Describes a `bad_row` of `read_rows_from_values` by its index, since it has no file."""
    if bad_row.cause.kind is CauseKind.INVALID_FEATURE:
        return f"sample {bad_row.id}: {bad_row.cause.detail}"
    if bad_row.cause.kind in _SAMPLE_CAUSE_KINDS:
        return f"sample {bad_row.id} has {bad_row.cause}"
    return f"images[{bad_row.id}]: {truncate_middle(str(bad_row.cause), MAX_CAUSE_LENGTH)}"
