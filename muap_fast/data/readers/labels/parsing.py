"""Parses label cells: single names, separated names, lists of classes, and multi-hot vectors."""

import ast
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import mode
from typing import NamedTuple

from muap_fast.config.data import DEFAULT_LABEL_SEPARATOR, DatasetOptions
from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.errors import ConfigError, DataError
from muap_fast.storage.escaping import NUMBER_PATTERN

type Cell = str | tuple[str, ...]  # a tuple if the cell holds a list
type LabelNames = tuple[str, ...] | None  # the labels of one cell; None if it is unlabeled

BINARY_VALUES = {"0": False, "1": True, "false": False, "true": True}
# What R, pandas and spreadsheets write for an empty cell in a numeric column.
MISSING_NUMBER = re.compile(r"na|nan|n/a|<na>|null|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_INTEGRAL_FLOAT = re.compile(r"([+-]?\d+)\.0*")
# These three match lists as Python, JSON, NumPy and PyTorch print them. NumPy omits the commas.
_TYPE_WRAPPER = re.compile(r"\b(?:np\.\w+|array|tensor)\(([^()]*?)(?:, dtype=[\w.]+)?\)")
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|(?:set)?\((|[^,]*,.*)\)", re.DOTALL)
_LIST_ITEM = re.compile(
    r"""(?:(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?P<bare>-?\d+(?:\.\d*)?|(?i:true|false)))(?:[\s,]+|$)"""
)


class LabelListError(DataError):
    """The list `items` can be read neither as classes nor as a multi-hot vector."""

    def __init__(self, items: tuple[str, ...], message: str) -> None:
        super().__init__(message)
        self.items = items


class ParsedLabels(NamedTuple):
    names_by_cell: dict[Cell, LabelNames]
    multilabel: bool
    multi_hot_classes: tuple[str, ...]  # "0", "1" and so on if the lists are multi-hot vectors, and otherwise empty


def _is_decimal_number(name: str) -> bool:
    """Whether `name` is written like 12 or -1.5. Other forms, such as .5 and 1e5, are sorted as words."""
    match = NUMBER_PATTERN.fullmatch(name)
    return match is not None and not match["exponent"] and match["digits"] == match["digits"].strip(".")


def normalize_label(label: object) -> str:
    """Strips `label`, normalizes its Unicode, and converts 1.0, which pandas writes for 1, back to 1."""
    name = str(label).strip()
    name = unicodedata.normalize("NFKC" if name.isdecimal() else "NFC", name)
    match = _INTEGRAL_FLOAT.fullmatch(name)
    return match[1] if match else name


def _parse_list_items(body: str) -> list[str] | None:
    """Returns the items between a list's brackets, or None unless all are quoted names, numbers or booleans."""
    items = []
    offset = 0
    while match := _LIST_ITEM.match(body, offset):
        try:
            items.append(match["bare"] or ast.literal_eval(match["quoted"]))
        except (ValueError, SyntaxError):
            return None
        offset = match.end()
    return items if offset == len(body) else None


def parse_cell(cell: Cell) -> Cell:
    """Normalizes `cell`, and converts a serialized list such as ['a', 'b'] or [0 1 0] to a tuple."""
    if isinstance(cell, tuple):
        return tuple(map(normalize_label, cell))
    if match := _LIST.fullmatch(_TYPE_WRAPPER.sub(r"\1", cell)):
        items = _parse_list_items("".join(match.groups("")).strip())
        if items is not None:
            return tuple(map(normalize_label, items))
    return normalize_label(cell)


def list_cell_items(cell: Cell, separator: str | None) -> tuple[str, ...]:
    """Returns the items of `cell` in order, including duplicates. A string is split at `separator`, if there is one."""
    value = parse_cell(cell)
    if isinstance(value, tuple):
        return value
    items = value.split(separator) if separator else [value]
    return tuple(map(normalize_label, items))


def split_comma_list(setting: str | None) -> list[str]:
    """Returns the stripped, non-empty items of a comma-separated `setting`."""
    items = [item.strip() for item in (setting or "").split(",")]
    return [item for item in items if item]


def _find_missing_number_cells(
    values_by_cell: Mapping[Cell, Cell], options: DatasetOptions, classes: Collection[str]
) -> set[Cell]:
    """Returns the cells such as NA or #N/A, provided that all other cells are numbers or booleans."""
    kept_labels = {*classes, *split_comma_list(options.keep_labels)}
    missing_cells = {cell for cell in values_by_cell if MISSING_NUMBER.fullmatch(str(cell)) and cell not in kept_labels}
    other_values = [str(value).lower() for cell, value in values_by_cell.items() if cell not in missing_cells]
    booleans = () if options.label_spelling == "keep" else BINARY_VALUES
    if other_values and all(value in booleans or _is_decimal_number(value) for value in other_values):
        return missing_cells
    return set()


def _is_binary(items: tuple[str, ...]) -> bool:
    return all(item.lower() in BINARY_VALUES for item in items)


def _is_unambiguously_multi_hot(items: tuple[str, ...]) -> bool:
    """Whether `items` is binary and has a boolean or a duplicate, neither of which a list of classes has."""
    return _is_binary(items) and len({*items} & {"0", "1"}) < len(items)


def _detect_multi_hot_classes(
    lists_by_split: Sequence[list[tuple[str, ...]]], classes: tuple[str, ...] | None
) -> tuple[str, ...]:
    """Returns the classes if the first split's lists are multi-hot vectors, and () if they name classes.

    Raises LabelListError if a list of any split has the other form.
    """
    first_lists = lists_by_split[0]
    class_count = len(classes) if classes else mode(map(len, first_lists or [()]))
    multi_hot_classes = tuple(map(str, range(class_count)))

    def find_invalid_vectors(lists: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
        return [items for items in lists if len(items) != class_count or not _is_binary(items)]

    is_multi_hot = (
        bool(first_lists)
        and classes in (None, multi_hot_classes)
        and not find_invalid_vectors(first_lists)
        and (class_count > 1 or _is_unambiguously_multi_hot(first_lists[0]))
    )
    for lists in lists_by_split:
        invalid_vectors = find_invalid_vectors(lists)
        if is_multi_hot:
            is_inconsistent = bool(invalid_vectors)
        else:
            is_uniform = all(map(_is_binary, lists)) or len(set(map(len, lists))) == 1
            is_inconsistent = is_uniform and any(map(_is_unambiguously_multi_hot, lists))
        if is_inconsistent:
            items = (invalid_vectors or lists)[0]
            raise LabelListError(
                items,
                f"the label [{truncate_middle(', '.join(items))}] doesn't fit the training set's: "
                "give every sample either a list of its classes, or a zero or one for each class",
            )
    return multi_hot_classes if is_multi_hot else ()


def parse_labels(
    cells_by_split: Sequence[Sequence[Cell]],
    options: DatasetOptions,
    multilabel: bool | None,
    classes: tuple[str, ...] | None,
) -> ParsedLabels:
    """Parses the distinct cells of each split. The training split is first, unless an adapter's `classes` replace it.

    If `multilabel` is None, the task is multi-label if any cell is a list.
    """
    separator = options.label_separator
    if not separator:
        raise ConfigError("--label-separator can't be empty")
    values_by_cell = {cell: parse_cell(cell) for cells in cells_by_split for cell in cells}
    names_by_cell: dict[Cell, LabelNames]
    if missing_cells := _find_missing_number_cells(values_by_cell, options, classes or ()):
        names_by_cell = {cell: (str(value),) for cell, value in values_by_cell.items()}
        names_by_cell.update(dict.fromkeys(missing_cells))
        return ParsedLabels(names_by_cell, bool(multilabel), ())
    if multilabel is None:
        multilabel = any(isinstance(value, tuple) for value in values_by_cell.values())

    lists_by_split = []
    for cells in cells_by_split:
        values = (values_by_cell[cell] for cell in cells)
        lists_by_split.append([value for value in values if value and isinstance(value, tuple)])
    if multilabel and classes == ("0", "1") and set(lists_by_split[0]) == {classes}:
        raise LabelListError(
            classes, "the label [0, 1] may mean both classes or only the second: write [true,true] or [false,true]"
        )
    multi_hot_classes = _detect_multi_hot_classes(lists_by_split, classes)
    should_split_items = (
        multilabel and separator != DEFAULT_LABEL_SEPARATOR and get_reader_rules(options).splits_list_items
    )

    def list_label_names(value: Cell) -> Iterable[str]:
        if isinstance(value, str):
            return map(normalize_label, value.split(separator)) if multilabel else [value]
        if multi_hot_classes:
            return [str(index) for index, item in enumerate(value) if BINARY_VALUES[item.lower()]]
        if should_split_items:
            return [normalize_label(name) for item in value for name in item.split(separator)]
        return value

    names_by_cell = {cell: tuple(sorted(set(list_label_names(value)) - {""})) for cell, value in values_by_cell.items()}
    return ParsedLabels(names_by_cell, multilabel, multi_hot_classes)


def sort_classes(names: Iterable[str], known_order: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the distinct `names` in logit order: by `known_order`, then numbers by value, then alphabetically."""

    def get_sort_key(name: str) -> tuple[float, float, str]:
        numeric_value = float(name) if _is_decimal_number(name) else float("inf")
        return known_order.get(name, float("inf")), numeric_value, name

    return tuple(sorted(set(names), key=get_sort_key))
