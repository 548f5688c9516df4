"""What validation needs from a table in addition to its rows: the header, and the cells that no role reads."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_CATEGORIES = 16  # An unused column with more distinct values is not stored.
UNUSED = "unused"  # the role of a column that has no other
AFTER_LABEL = "after_label"  # the role of a column into which an unquoted delimiter would shift the label

# A line number with the cells of the row that starts there. The cells of an empty row are None.
type TextRow = tuple[int, list[str] | None]


@dataclass
class TableProfile:
    header: list[str] = field(default_factory=list)
    unused_columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    discarded_columns: set[str] = field(default_factory=set)  # unused, and not categorical
    lines: list[int] = field(default_factory=list)
    # Both hold one value for each of `lines`. The first is keyed by column name, the second by column number from 1.
    categorical_values: dict[str, list[Any]] = field(default_factory=dict)
    values_after_label: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # In a delimited file, the rows that have empty cells beyond the header, directly after a non-empty cell.
    overlong_lines: set[int] = field(default_factory=set)
    has_empty_last_cell: bool = False  # in a row that has as many cells as the header
    _categories: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))

    def add_batch(self, lines: Sequence[int], unused_cells: Mapping[str, Sequence[Any]]) -> None:
        """Appends `unused_cells`, by column name. A JSON key that a batch does not have gets None for its `lines`."""
        previous_count = len(self.lines)
        self.lines += lines
        for name, cells in unused_cells.items():
            if name not in self.discarded_columns and self._add_categories(name, cells):
                if name not in self.categorical_values:
                    self.categorical_values[name] = [None] * previous_count
                self.categorical_values[name] += cells
            else:
                self.discarded_columns.add(name)
                self.categorical_values.pop(name, None)
        for values in self.categorical_values.values():
            values += [None] * (len(self.lines) - len(values))

    def record_cell_counts(self, rows: Iterable[TextRow]) -> Iterator[TextRow]:
        """Yields the `rows` of a delimited file unchanged, and sets `overlong_lines` and `has_empty_last_cell`."""
        column_count = len(self.header)
        for line, cells in rows:
            if cells is not None and len(cells) >= column_count:
                if not cells[column_count - 1]:
                    self.has_empty_last_cell |= len(cells) == column_count
                elif len(cells) > column_count:
                    self.overlong_lines.add(line)
            yield line, cells

    def _add_categories(self, name: str, cells: Sequence[Any]) -> bool:
        """Records the distinct `cells` of the column `name`, and returns whether it is still categorical."""
        try:
            values = set(cells)
        except TypeError:  # unhashable: a list, an object or an array
            return False
        # Each NaN would be a separate category.
        self._categories[name].update(value for value in values if not (isinstance(value, float) and math.isnan(value)))
        return len(self._categories[name]) <= MAX_CATEGORIES
