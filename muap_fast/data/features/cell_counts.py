"""The distinct cells of a feature column, on which its kind and its format are inferred."""

from collections import Counter
from collections.abc import Iterable, Sequence

from muap_fast.data.features.values import FeatureCell

# With more distinct numbers than this, a column's words are errors. With fewer they are categories, as in 38, 40, XL.
MAX_NUMBERED_CATEGORIES = 20
# Of a column's cells, to infer a format that codes can resemble: 30L beside 30R is no volume.
MIN_CONFORMING_FRACTION = 0.95

type CellCounts = Counter[str | float]  # without blanks


def count_cells(cells: Sequence[FeatureCell]) -> CellCounts:
    return Counter(cell for cell in cells if cell is not None)


def compute_fraction(cells: Iterable[str | float], counts: CellCounts) -> float:
    """Returns the share of `counts` that the distinct `cells` have."""
    return sum(counts[cell] for cell in cells) / counts.total()


def is_majority(cells: Iterable[str | float], counts: CellCounts) -> bool:
    return compute_fraction(cells, counts) > 0.5
