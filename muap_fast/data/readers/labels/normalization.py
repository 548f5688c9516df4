"""Normalizes labels, so that all spellings of a class have one name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from itertools import chain

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.labels.parsing import MISSING_NUMBER, Cell, LabelNames, split_comma_list
from muap_fast.storage.escaping import NUMBER_PATTERN

type LabelKey = str | Decimal  # a Decimal for a number

_BOOLEAN_PAIRS = (("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1"))
BOOLEAN_VALUES = {word: bool(index) for pair in _BOOLEAN_PAIRS for index, word in enumerate(pair)}
UNLABELED_NAME = re.compile(r"(?:un|not?[ _-]?)(?:label(?:l?ed|s)?|annotated)", re.IGNORECASE)

# This excludes the zero-width joiner and non-joiner, which emoji and Persian need.
_INVISIBLE_CHARACTER = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_SEPARATOR_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[-_ ]+(?=[^\W\d_])")
_NULL_LABEL = re.compile(
    rf"(?i:{MISSING_NUMBER.pattern}|{UNLABELED_NAME.pattern}|#na|n\.a\.|to[ _-]?do|tbd|undefined|[+-]?inf(inity)?)"
    r"|None|NaT|\\N|\?+|-+|\."
)
_NULL_LABEL_NUMBERS = {-1, -9, -99, -100, -999, -9999}
_MAX_INTEGER_DIGITS = 18  # A number in scientific notation with more digits is not expanded.


def _normalize_characters(name: str) -> str:
    """Removes invisible characters from `name`, collapses its whitespace, and makes its minus signs ASCII."""
    return " ".join(_INVISIBLE_CHARACTER.sub("", name).replace("\N{MINUS SIGN}", "-").split())


def is_number(name: str) -> bool:
    """1E1 is more likely hexadecimal than ten, so an exponent must have a sign, and at most three digits."""
    match = NUMBER_PATTERN.fullmatch(name)
    if match is None:
        return False
    exponent = match["exponent"]
    return not exponent or (exponent[0] in "+-" and len(exponent) <= 4)


def get_value_key(name: str) -> LabelKey:
    """Returns a key that is equal for names that differ only in whitespace, number format or a boolean's case."""
    name = _normalize_characters(name)
    if is_number(name):
        return Decimal(name)
    return name.lower() if name.lower() in ("true", "false") else name


def get_spelling_key(name: str) -> LabelKey:
    """Returns a key that also ignores case and punctuation. Equal keys are nearly always one class."""
    key = unicodedata.normalize("NFKC", name).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    key = _normalize_characters(key)
    key = "".join(character for character in key if unicodedata.category(character) not in ("Cc", "Cf"))
    key = key.strip("'\"").rstrip(".,;") or key
    key = _SEPARATOR_BETWEEN_LETTERS.sub("", key)
    return get_value_key({"true": "1", "false": "0"}.get(key, key))


def normalize_number(name: str) -> str:
    """Expands an integer in scientific notation, because NumPy writes 1 as 1.000000000000000000e+00."""
    value = get_value_key(name)
    is_scientific = "e" in name.lower()
    if isinstance(value, Decimal) and is_scientific and value.adjusted() < _MAX_INTEGER_DIGITS and value == int(value):
        return str(int(value))
    return _normalize_characters(name)


def parse_label_keys(setting: str | None) -> set[LabelKey]:
    """Returns the value keys of the labels in a comma-separated `setting`."""
    return set(map(get_value_key, split_comma_list(setting)))


def is_null_label(name: str) -> bool:
    return bool(_NULL_LABEL.fullmatch(name)) or get_value_key(name) in _NULL_LABEL_NUMBERS


def has_only_null_labels(labels: Iterable[LabelNames], classes: Collection[str]) -> bool:
    """Whether each of `labels` is missing, or is a placeholder outside `classes`, such as Hugging Face's -1."""
    return all(
        names is None or (len(names) == 1 and names[0] not in classes and is_null_label(names[0])) for names in labels
    )


def has_only_null_cells(cells: Iterable[Cell | None]) -> bool:
    return all(cell is None or is_null_label(str(cell)) for cell in cells)


def count_names(cell_counts: Mapping[Cell, int], names_by_cell: Mapping[Cell, LabelNames]) -> dict[str, int]:
    """Converts the number of rows with each cell to the number of rows with each label."""
    name_counts: dict[str, int] = defaultdict(int)
    for cell, count in cell_counts.items():
        for name in names_by_cell[cell] or ():
            name_counts[name] += count
    return dict(name_counts)


def list_names(names_by_cell: Mapping[Cell, LabelNames]) -> Collection[str]:
    """Returns the distinct labels, in order of first occurrence."""
    return dict.fromkeys(chain.from_iterable(filter(None, names_by_cell.values())))


def _rename_labels(
    names_by_cell: dict[Cell, LabelNames], new_names: Mapping[str, str | None]
) -> dict[Cell, LabelNames]:
    """Applies `new_names`. A name that it maps to None makes each cell with that name unlabeled."""
    if all(name == new_name for name, new_name in new_names.items()):
        return names_by_cell

    def rename_cell(names: LabelNames) -> LabelNames:
        if names is None:
            return None
        renamed = {new_names[name] for name in names}
        return None if None in renamed else tuple(sorted(filter(None, renamed)))

    return {cell: rename_cell(names) for cell, names in names_by_cell.items()}


_KEY_FUNCTIONS: dict[str, Callable[[str], LabelKey]] = {"check": get_value_key, "merge": get_spelling_key, "keep": str}


def unify_spellings(
    names_by_cell: dict[Cell, LabelNames],
    name_counts: Mapping[str, int],
    options: DatasetOptions,
    classes: tuple[str, ...] | None,
) -> dict[Cell, LabelNames]:
    """Gives one name to the spellings that --label-spelling equates, and applies --unlabelled.

    The name is the one in an adapter's `classes`, if there are any. Otherwise it is the shortest in the training
    split's `name_counts`, and of those the most frequent.
    """
    get_key = _KEY_FUNCTIONS[options.label_spelling]
    spellings_by_key = defaultdict(list)
    for name in classes or name_counts:
        spellings_by_key[get_key(name)].append(name)
    unlabeled_keys = parse_label_keys(options.unlabelled)
    class_set = set(classes or ())

    def rank_spelling(name: str) -> tuple[int, int, str]:
        return len(name), -name_counts.get(name, 0), name.swapcase()  # Lowercase wins a tie.

    def choose_spelling(name: str) -> str | None:
        if unlabeled_keys and get_value_key(name) in unlabeled_keys:
            return None
        spellings = spellings_by_key.get(get_key(name), [name])
        if classes:  # An adapter may have two spellings as two classes.
            return name if name in class_set or len(spellings) > 1 else spellings[0]
        best_spelling = min(spellings, key=rank_spelling)
        if options.label_spelling != "keep":
            best_spelling = normalize_number(best_spelling)
        return best_spelling or None

    return _rename_labels(names_by_cell, {name: choose_spelling(name) for name in list_names(names_by_cell)})


def _get_boolean_pair(names: Collection[str]) -> tuple[str, str] | None:
    """Returns the names for false and true, if `names` are exactly those two."""
    names_by_value = {BOOLEAN_VALUES.get(name.casefold()): name for name in names}
    if len(names) != 2 or names_by_value.keys() != {False, True}:
        return None
    return names_by_value[False], names_by_value[True]


def _choose_boolean_pair(names: Collection[str], name_counts: Mapping[str, int]) -> tuple[str, str] | None:
    """Returns the training split's names for false and true, if `names` spell those in more than two ways."""
    boolean_names = [name for name in names if name.casefold() in BOOLEAN_VALUES]
    other_names = [name for name in names if name not in boolean_names and not is_null_label(name)]
    if len(boolean_names) <= max(2, len(other_names)) or any(map(is_number, other_names)):
        return None
    words = {name.casefold() for name in boolean_names}
    has_unpaired_word = any(len(words.intersection(pair)) == 1 for pair in _BOOLEAN_PAIRS)
    has_other_letter = any(len(name) == 1 for name in other_names)
    if all(len(word) == 1 for word in words) and (has_unpaired_word or has_other_letter):
        return None  # The classes are letters, such as N, T and F.

    training_names = [name for name in boolean_names if name in name_counts]
    training_names.sort(key=lambda name: (-name_counts[name], name))
    false_names = [name for name in training_names if not BOOLEAN_VALUES[name.casefold()]]
    true_names = [name for name in training_names if BOOLEAN_VALUES[name.casefold()]]
    pairs = [(false_name, true_name) for false_name in false_names for true_name in true_names]
    for false_name, true_name in pairs:
        if (false_name.casefold(), true_name.casefold()) in _BOOLEAN_PAIRS:
            return false_name, true_name
    return pairs[0] if pairs else None


def merge_boolean_labels(
    names_by_cell: dict[Cell, LabelNames], name_counts: Mapping[str, int], classes: tuple[str, ...] | None
) -> tuple[dict[Cell, LabelNames], tuple[str, ...]]:
    """Makes yes, Y, true and 1 one class, and their opposites another.

    Also returns those two classes with false first, or () if the labels are not boolean.
    """
    names = list_names(names_by_cell)
    pair = _get_boolean_pair(classes) if classes else _choose_boolean_pair(names, name_counts)
    if pair is None:
        return names_by_cell, ()
    class_by_word = {word: pair[value] for word, value in BOOLEAN_VALUES.items()}
    new_names = {name: class_by_word.get(name.casefold(), name) for name in names}
    return _rename_labels(names_by_cell, new_names), pair
