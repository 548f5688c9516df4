"""Encodes the cells of feature columns as one vector for each sample.

An export's predict.py contains this module's source, so it imports only numpy, the standard library and its
sibling parsers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from muap_fast.data.features.dates import parse_date
from muap_fast.data.features.units import find_conversion_factor
from muap_fast.data.features.values import normalize_category, parse_boolean, parse_quantity

EXPECTED_VALUES = {"number": "a number", "date": "a date such as 2025-01-31", "boolean": "true or false"}


@dataclass(frozen=True)
class FeatureColumn:
    """How one column is parsed and encoded. Its cells are results of `read_feature_cell`.

    The first value of the encoding is 1 for a blank. A category has one value for all categories that aren't in
    `categories`, and one for each that is. Any other kind has a ramp from each of `knots` to the next, so a linear
    classifier is piecewise linear in it, and an outlier counts as the nearest knot.
    """

    name: str
    kind: Literal["number", "date", "boolean", "category"]
    decimal_separator: Literal[".", ","] = "."
    unit: str = ""  # A number must have this unit, one that converts to it, or none.
    knots: Sequence[float] = ()  # ascending
    categories: Sequence[str] = ()
    date_format: str | None = None  # as `parse_date` takes it

    @property
    def size(self) -> int:
        return 2 + len(self.categories) if self.kind == "category" else max(1, len(self.knots))

    def contradicts_annotation(self, annotation: str | None) -> bool:
        """Whether `annotation`, as in NAME:day-first, describes another format than the one that this column reads."""
        if annotation in ("day-first", "month-first"):
            return not (self.date_format or "").startswith(annotation.removesuffix("-first"))
        return annotation == "decimal-comma" and self.decimal_separator != ","

    def get_example_cell(self) -> str:
        return {"date": "2025-01-31", "category": next(iter(self.categories), "1")}.get(self.kind, "1")

    def parse_value(self, cell: str | float) -> float | None:
        """Returns the value of a `cell` that is not a category, or None if it is invalid."""
        if self.kind == "date":
            return parse_date(cell, self.date_format)
        if self.kind == "boolean":
            return parse_boolean(cell)
        quantity = parse_quantity(cell, self.decimal_separator)
        factor = find_conversion_factor(quantity.unit or self.unit, self.unit) if quantity else None
        if quantity is None or factor is None:
            return None
        # A workbook stores 45% as 0.45. A bare 45 may mean 45% too, so it is not read as 4,500%.
        is_ambiguous = self.unit == "%" and not quantity.unit and abs(quantity.value) > max([1, *map(abs, self.knots)])
        return None if is_ambiguous else quantity.value * factor

    def find_errors(self, cells: Sequence[Any]) -> dict[int, str]:
        """Describes each invalid one of `cells`, by its index."""
        if self.kind == "category":
            return {}
        invalid_cells = {cell for cell in set(cells) if cell is not None and self.parse_value(cell) is None}
        expected = EXPECTED_VALUES[self.kind] + (f" in {self.unit}" if self.unit else "")
        if self.decimal_separator == ",":
            expected += " with a decimal comma"
        if self.date_format:
            expected += f", or one as {self.date_format}"
        return {
            index: f"{cell!r} in the column {self.name!r} is not {expected}"
            for index, cell in enumerate(cells)
            if cell in invalid_cells
        }

    def parse_values(self, cells: Sequence[Any]) -> np.ndarray:
        """Returns float64 [cells], with NaN for a blank or invalid cell."""
        value_by_cell = {cell: None if cell is None else self.parse_value(cell) for cell in set(cells)}
        return np.array([value_by_cell[cell] for cell in cells], np.float64)

    def encode_cells(self, cells: Sequence[Any]) -> np.ndarray:
        """Returns float32 [cells, size]."""
        encoded = np.zeros((len(cells), self.size), np.float32)
        if self.kind == "category":
            index_by_category = {category: index for index, category in enumerate(self.categories, 2)}
            index_by_cell = {
                cell: 0 if cell is None else index_by_category.get(normalize_category(cell), 1) for cell in set(cells)
            }
            encoded[np.arange(len(cells)), [index_by_cell[cell] for cell in cells]] = 1
            return encoded
        values = self.parse_values(cells)
        encoded[:, 0] = np.isnan(values)
        if (ramp_count := self.size - 1) > 0:
            positions = np.interp(values, self.knots, np.arange(self.size))
            ramps = (positions[:, None] - np.arange(ramp_count)).clip(0, 1)
            # A blank is in the middle, and the extremes are as far apart as two categories.
            encoded[:, 1:] = np.nan_to_num(ramps - 0.5) * (2 / ramp_count) ** 0.5
        return encoded


def encode_features(columns: Sequence[FeatureColumn], cells_by_column: Sequence[Sequence[Any]]) -> np.ndarray:
    """Returns float32 [samples, sum of the columns' sizes]."""
    return np.hstack([column.encode_cells(cells) for column, cells in zip(columns, cells_by_column, strict=True)])


def load_feature_columns(entries: Sequence[Mapping[str, Any]]) -> tuple[FeatureColumn, ...]:
    """Returns the columns that `entries` of adapter.json or predict.json describe."""
    return tuple(FeatureColumn(**entry) for entry in entries)
