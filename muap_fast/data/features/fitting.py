"""Infers the kind of each feature column from its training cells, and fits its knots or its vocabulary."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from muap_fast.config.data import parse_feature_column
from muap_fast.data.features.cell_counts import (
    MAX_NUMBERED_CATEGORIES,
    MIN_CONFORMING_FRACTION,
    CellCounts,
    compute_fraction,
    count_cells,
    is_majority,
)
from muap_fast.data.features.date_inference import infer_date_format, require_centuries, resolve_date_format
from muap_fast.data.features.dates import parse_date
from muap_fast.data.features.encoding import FeatureColumn
from muap_fast.data.features.units import MEASUREMENT_UNITS, UNIT_DIMENSIONS
from muap_fast.data.features.values import (
    BOOLEANS,
    FeatureCell,
    Quantity,
    normalize_category,
    parse_boolean,
    parse_quantity,
)
from muap_fast.errors import DataError

KNOT_QUANTILES = np.linspace(0.01, 0.99, 9)
MIN_CATEGORY_COUNT = 2  # A category of only one training sample is never stored.
MAX_CATEGORIES_PER_COLUMN = 512
MAX_CATEGORIES = 4096  # of all columns. It bounds the memory of the encoded samples.
MIN_ID_COUNT = 20  # Fewer distinct values are never taken for ids.
MIN_REPEATED_FRACTION = 0.1  # of a category column's cells, whose value must occur more than once
MAX_ID_RANGE_RATIO = 1.5  # Distinct integers are a row counter if their range is at most this times their count.
_CODE = re.compile(r"0\d+")  # as a postal code may be
_AMBIGUOUS_NUMBER = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")


def _count_categories(counts: CellCounts) -> Counter[str]:
    category_counts: Counter[str] = Counter()
    for cell, count in counts.items():
        category_counts[normalize_category(cell)] += count
    return category_counts


def _parse_quantities(
    counts: CellCounts, decimal_separator: str, has_measurements: bool
) -> dict[str | float, Quantity]:
    """Without `has_measurements`, a cell such as 3 kg is not a quantity."""
    quantities = {cell: quantity for cell in counts if (quantity := parse_quantity(cell, decimal_separator))}
    return {
        cell: quantity
        for cell, quantity in quantities.items()
        if has_measurements or quantity.unit not in MEASUREMENT_UNITS
    }


def _has_measurements(counts: CellCounts) -> bool:
    """Whether most cells have a unit of one dimension. Among bare numbers, 5m more likely means five million."""
    units = {
        cell: quantity.unit for cell in counts if (quantity := parse_quantity(cell, ".") or parse_quantity(cell, ","))
    }
    for dimension in UNIT_DIMENSIONS:
        if is_majority([cell for cell, unit in units.items() if unit in dimension], counts):
            conforming_cells = [cell for cell, unit in units.items() if not unit or unit in dimension]
            return compute_fraction(conforming_cells, counts) >= MIN_CONFORMING_FRACTION
    return False


def _infer_number_format(
    name: str, counts: CellCounts, annotation: str | None, has_measurements: bool
) -> FeatureColumn:
    """Selects the decimal separator under which more cells are numbers. The point wins a tie."""
    decimal_separator: Literal[".", ","] = "."
    quantities = _parse_quantities(counts, ".", has_measurements)
    if annotation == "decimal-comma" or len(quantities) < len(counts):
        comma_quantities = _parse_quantities(counts, ",", has_measurements)
        if annotation == "decimal-comma" or len(comma_quantities) > len(quantities):
            decimal_separator, quantities = ",", comma_quantities
    # The numbers in a second currency or dimension become bad rows.
    units = Counter(quantities[cell].unit for cell in counts.elements() if cell in quantities and quantities[cell].unit)
    return FeatureColumn(name, "number", decimal_separator, unit=max(units, key=units.__getitem__, default=""))


def _require_no_row_counter(column: FeatureColumn, counts: CellCounts) -> None:
    if len(counts) < MIN_ID_COUNT or len(counts) < counts.total() or column.unit in MEASUREMENT_UNITS:
        return
    values = column.parse_values(list(counts))
    if (values == values.round()).all() and np.ptp(values) <= MAX_ID_RANGE_RATIO * len(values):
        raise DataError(
            f"the feature column {column.name!r} looks like a row number or an id, from {values.min():.0f} to "
            f"{values.max():.0f}, which would leak the order of the rows. Leave it out, or pass "
            f"--feature-column {f'{column.name}:number'!r} if it is a measurement"
        )


def _find_ambiguous_number(column: FeatureColumn, counts: CellCounts) -> str | None:
    """Returns a cell such as 1,234 or 1.234, unless another cell shows which separator is the decimal one."""
    separated_cells = [cell for cell in counts if isinstance(cell, str) and ("." in cell or "," in cell)]
    is_ambiguous = column.decimal_separator == "." and all(map(_AMBIGUOUS_NUMBER.fullmatch, separated_cells))
    return separated_cells[0] if separated_cells and is_ambiguous else None


def _require_unambiguous_separators(column: FeatureColumn, counts: CellCounts) -> None:
    """Raises where the order of the values depends on the locale: for 1.500 beside 950, and 1,500 kg beside 950 g.

    Otherwise only the scale does.
    """
    example = _find_ambiguous_number(column, counts)
    if example is None:
        return
    quantities = _parse_quantities(counts, ".", has_measurements=column.unit in MEASUREMENT_UNITS)
    has_several_units = len({quantity.unit for quantity in quantities.values()} & MEASUREMENT_UNITS.keys()) > 1
    if has_several_units or ("." in example and any("." not in str(cell) for cell in counts)):
        raise DataError(
            f"in the feature column {column.name!r}, the separator in {example!r} may mark decimals or thousands. "
            f"Pass --feature-column {f'{column.name}:number'!r} for a decimal point, or "
            f"{f'{column.name}:decimal-comma'!r}"
        )


def _require_repeated_categories(name: str, counts: CellCounts) -> None:
    category_counts = _count_categories(counts)
    repeated_count = sum(count for count in category_counts.values() if count >= MIN_CATEGORY_COUNT)
    if len(category_counts) >= MIN_ID_COUNT and repeated_count < MIN_REPEATED_FRACTION * counts.total():
        raise DataError(
            f"the feature column {name!r} has {len(category_counts):,} distinct values in {counts.total():,} cells, "
            f"such as {next(iter(counts))!r}, so it holds neither numbers nor categories. Leave out an id, give free "
            "text to --text-column, write dates as 2025-01-31, and remove unknown units from numbers"
        )


def infer_feature_column(
    setting: str, cells: Sequence[FeatureCell], infers_local_formats: bool = True
) -> FeatureColumn:
    """Returns the unfitted column for one `setting` of --feature-column. Raises DataError if it can't be used.

    Without `infers_local_formats`, dates in other formats than ISO 8601 and measurements are categories.
    """
    name, annotation = parse_feature_column(setting)
    counts = count_cells(cells)
    if not counts:
        raise DataError(f"the feature column {name!r} is blank in every training row: leave it out")
    if annotation == "category":
        return FeatureColumn(name, "category")
    if annotation in ("day-first", "month-first"):
        return FeatureColumn(name, "date", date_format=resolve_date_format(counts, annotation == "day-first"))
    # A few sizes, such as 64 GB and 128 GB, work as categories, beside which a word is no error.
    may_be_measured = infers_local_formats and (annotation is not None or len(counts) > MAX_NUMBERED_CATEGORIES)
    has_measurements = may_be_measured and _has_measurements(counts)
    number_column = _infer_number_format(name, counts, annotation, has_measurements)
    if annotation:
        return number_column
    if all(parse_boolean(cell) is not None for cell in counts):
        return FeatureColumn(name, "boolean" if BOOLEANS.keys() & _count_categories(counts).keys() else "number")
    if infers_local_formats:
        if (date_format := infer_date_format(name, counts)) is not None:
            return FeatureColumn(name, "date", date_format=date_format)
        require_centuries(name, counts)
    elif is_majority([cell for cell in counts if parse_date(cell) is not None], counts):
        return FeatureColumn(name, "date")

    numbers = list(_parse_quantities(counts, number_column.decimal_separator, has_measurements))
    has_codes = any(isinstance(cell, str) and _CODE.fullmatch(cell) for cell in numbers)
    has_words = any(isinstance(cell, str) for cell in counts.keys() - set(numbers))
    has_numbered_categories = has_words and len(numbers) <= MAX_NUMBERED_CATEGORIES
    if is_majority(numbers, counts) and not (has_codes or has_numbered_categories):
        _require_unambiguous_separators(number_column, counts)
        _require_no_row_counter(number_column, counts)
        return number_column
    _require_repeated_categories(name, counts)
    return FeatureColumn(name, "category")


def _fit_knots(column: FeatureColumn, cells: Sequence[FeatureCell]) -> FeatureColumn:
    values = column.parse_values(cells)
    values = values[~np.isnan(values)]
    if not len(values):
        return column
    knots = np.unique(np.quantile(values, KNOT_QUANTILES, method="inverted_cdf"))
    if len(knots) == 1:  # Nearly all values are equal, so the others are not outliers but the column's information.
        knots = np.unique([values.min(), *knots, values.max()])
    return replace(column, knots=tuple(knots.tolist()))


def _fit_categories(column: FeatureColumn, cells: Sequence[FeatureCell], max_count: int) -> FeatureColumn:
    counts = _count_categories(count_cells(cells))
    repeated = [category for category in counts if counts[category] >= MIN_CATEGORY_COUNT]
    frequent = sorted(repeated, key=lambda category: (-counts[category], category))[:max_count]
    return replace(column, categories=tuple(sorted(frequent)))


def fit_feature_columns(
    columns: Sequence[FeatureColumn], cells_by_column: Sequence[Sequence[FeatureCell]]
) -> tuple[FeatureColumn, ...]:
    """Returns `columns` with the knots or the most frequent categories of their training cells."""
    category_column_count = sum(column.kind == "category" for column in columns)
    max_count = min(MAX_CATEGORIES_PER_COLUMN, MAX_CATEGORIES // max(1, category_column_count))
    return tuple(
        _fit_categories(column, cells, max_count) if column.kind == "category" else _fit_knots(column, cells)
        for column, cells in zip(columns, cells_by_column, strict=True)
    )


def describe_feature_column(column: FeatureColumn, cells: Sequence[FeatureCell]) -> str:
    """Returns a line for the log about the fitted `column` and its training `cells`."""
    counts = count_cells(cells)
    if column.kind == "category":
        description = f"{len(column.categories):,} categories"
        if rare_count := len(_count_categories(counts)) - len(column.categories):
            description += f", and {rare_count:,} rare ones that count as one"
    else:
        description = f"{column.kind}s" + (f" in {column.unit}" if column.unit else "")
        if column.date_format:
            description += f" as {column.date_format}"
        if column.kind == "number" and column.knots:
            description += f", clipped to {column.knots[0]:g} and {column.knots[-1]:g}"
    if blank_count := len(cells) - counts.total():
        description += f", {blank_count:,} blank"
    if column.kind == "number" and (example := _find_ambiguous_number(column, counts)):
        description += f"; {example!r} is read as {column.parse_value(example)}"
    return f"feature {column.name!r}: {description}"
