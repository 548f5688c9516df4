"""Rules that find labels which would become classes unintentionally.

Each rule yields the offending labels together with a hint that names the flags which resolve the ambiguity. A
`name_counts` parameter holds the number of training rows with each label.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.file_names import parse_split_name
from muap_fast.data.readers.labels.normalization import (
    get_spelling_key,
    get_value_key,
    is_number,
    list_names,
    parse_label_keys,
)
from muap_fast.data.readers.labels.parsing import Cell, LabelNames, list_cell_items, parse_cell, split_comma_list
from muap_fast.data.readers.rows import Row
from muap_fast.data.validation.stray_labels import find_stray_labels
from muap_fast.storage.escaping import NUMBER_PATTERN

MAX_NAME_LENGTH = 500  # characters
MAX_SINGLETON_COUNT = 50
KEEP_HINT = "pass --label-spelling keep"
# Numbers with a fractional part, a percentage, a number with a decimal comma, or a mapping to numbers.
_SCORE = re.compile(r"[\s\d.,;|eE+\-\[\]()]*\.\d*[1-9][\s\d.,;|eE+\-\[\]()]*|[\d.,]+ ?%|\d+,0*[1-9]\d*|\{.*:.*\d\}")
_OBJECT = re.compile(r"""\{\s*["'].*:.*\}""", re.DOTALL)
_UNQUOTED_LIST = re.compile(r"\{[^{},]+,[^{}]+\}|\([^(),]+,[^()]+\)")  # PostgreSQL writes an array as {a,b}.
_SHARDED_IMAGE_PATH = re.compile(r"(\d{5,})/\1\d+\.\w+")  # img2dataset writes 00000/000000001.jpg.

type RuleViolations = Iterator[tuple[Sequence[str], str]]


def _format_keep_flag(names: Iterable[str], options: DatasetOptions) -> str:
    return f"--keep-labels={shlex.quote(','.join([*split_comma_list(options.keep_labels), *names]))}"


def _is_score(name: str) -> bool:
    value = get_value_key(name)
    if isinstance(value, Decimal):
        return value != value.to_integral_value()
    return _SCORE.fullmatch(name) is not None


def check_cell_syntax(cells: Iterable[Cell], options: DatasetOptions, multilabel: bool | None) -> RuleViolations:
    """Finds `cells` that are written as several labels, but would be read as one. `multilabel` is None if unset."""
    if multilabel is False:
        return
    names = [value for value in map(parse_cell, cells) if isinstance(value, str)]
    if invalid_lists := [name for name in names if name.startswith("[") and name.endswith("]")]:
        hint = "Write it out in full, with quotes around names, or pass --task multiclass to keep it whole"
        yield invalid_lists, f"Each looks like a list, but can't be read as one. {hint}"
    if multilabel is None:
        separator = options.label_separator
        if joined_names := [name for name in names if "|" in name or separator in name]:
            hint = f"Pass --task multilabel to split them at {separator!r} (--label-separator), or --task multiclass"
            yield joined_names, f"These look like several labels. {hint} to keep them whole"


def check_categorical(name_counts: Mapping[str, int]) -> RuleViolations:
    """Finds labels that are texts, scores, objects, lists or ids."""
    singletons = [name for name, count in name_counts.items() if count == 1]
    column_hint = f"Check --label-column; if they are classes, {KEEP_HINT}"
    if long_names := [name for name in name_counts if len(name) > MAX_NAME_LENGTH]:
        yield long_names, f"These are longer than {MAX_NAME_LENGTH} characters. {column_hint}"
    elif scores := list(filter(_is_score, name_counts)):
        yield scores, f"These look like scores, and training needs classes. If they are ratings or codes, {KEEP_HINT}"
    elif objects := list(filter(_OBJECT.fullmatch, name_counts)):
        yield objects, f"These are objects. Name a field, as in --label-column COLUMN.FIELD; else {KEEP_HINT}"
    elif lists := list(filter(_UNQUOTED_LIST.fullmatch, name_counts)):
        yield lists, f"These look like lists. Write them as ['a', 'b']; if they are classes, {KEEP_HINT}"
    elif len(singletons) > max(MAX_SINGLETON_COUNT, sum(name_counts.values()) / 2):
        yield singletons, f"Most samples have a label that no other sample has. {column_hint}"


def check_repeated_numbers(
    cells: Iterable[Cell], names_by_cell: Mapping[Cell, LabelNames], separator: str | None
) -> RuleViolations:
    """Finds the first of `cells` that lists a number twice, as vote counts do and a list of classes does not."""
    for cell in cells:
        names = names_by_cell[cell]
        if not names or not is_number(names[0]) or len(NUMBER_PATTERN.findall(str(cell))) <= len(names):
            continue
        items = list_cell_items(cell, separator)
        if len(set(items)) < len(items) and all(map(is_number, items)):
            hint = f"Write lists of classes, or multi-hot vectors as [0, 1, 0]; if these are classes, {KEEP_HINT}"
            yield names, f"{str(cell)[:80]} holds a number twice, as vote counts or multi-hot vectors do. {hint}"
            return


def check_stray_labels(name_counts: Mapping[str, int], options: DatasetOptions) -> RuleViolations:
    """Finds null markers and outliers that --keep-labels does not list."""
    kept_keys = parse_label_keys(options.keep_labels)
    strays = [name for name in find_stray_labels(name_counts) if get_value_key(name) not in kept_keys]
    if strays:
        unlabeled_names = shlex.quote(",".join([*split_comma_list(options.unlabelled), *strays]))
        hint = f"To leave those rows out, pass --unlabelled={unlabeled_names} --on-bad-rows skip"
        yield strays, f"These look like no label. {hint}; for classes, pass {_format_keep_flag(strays, options)}"


def check_spellings(names_by_cell: Mapping[Cell, LabelNames], name_counts: Mapping[str, int]) -> RuleViolations:
    """Finds names that differ only in case or punctuation, one of which is in the training split."""
    spellings_by_key = defaultdict(list)
    for name in dict.fromkeys([*name_counts, *list_names(names_by_cell)]):
        spellings_by_key[get_spelling_key(name)].append(name)
    variants = []
    for spellings in spellings_by_key.values():
        if len(spellings) > 1 and spellings[0] in name_counts:
            variants += spellings
    if variants:
        yield variants, f"To make each set of spellings one class, pass --label-spelling merge; else {KEEP_HINT}"


def _is_abbreviation(abbreviation: str, word: str) -> bool:
    abbreviation = abbreviation.casefold()
    word = word.casefold()
    return word.startswith(abbreviation) and len(word) >= 2 * len(abbreviation)


def check_abbreviations(names: Collection[str]) -> RuleViolations:
    """Finds `names` that consist only of words and their abbreviations, such as male, female, M and F."""
    if len(names) < 4 or len(names) % 2 or not all(map(str.isalpha, names)):
        return
    words = sorted(names, key=str.casefold)  # An abbreviation directly precedes its word.
    if all(map(_is_abbreviation, words[::2], words[1::2])) and max(map(len, words)) > 2:
        yield words, f"These look like classes and their abbreviations. Write each in one way; else {KEEP_HINT}"


def check_leading_zeros(names: Iterable[str]) -> RuleViolations:
    """Finds `names` of one split that differ only in leading zeros: 010 and 10 may be one number or two codes."""
    spellings_by_number = defaultdict(list)
    for name in filter(str.isdecimal, names):
        spellings_by_number[name.lstrip("0")].append(name)
    codes = [name for spellings in spellings_by_number.values() if len(spellings) > 1 for name in spellings]
    if codes:
        hint = f"If they are one number, pass --label-spelling merge; if they are distinct codes, {KEEP_HINT}"
        yield codes, f"These differ only in leading zeros. {hint}"


def check_directory_names(
    rows: Sequence[Row], held_out_names: Collection[str], options: DatasetOptions
) -> RuleViolations:
    """Finds class directories of the training `rows` that are splits or shards.

    `held_out_names` are the labels of the other splits, which are therefore classes.
    """
    rows_by_name = {row.label: row for row in rows if isinstance(row.label, str)}
    exempt_names = {*held_out_names, *split_comma_list(options.keep_labels), *split_comma_list(options.unlabelled)}
    if "invalid" in map(str.casefold, rows_by_name):
        exempt_names.update(name for name in rows_by_name if name.casefold() == "valid")
    for name, row in rows_by_name.items():
        split = parse_split_name(name)
        if split not in (None, "train") and name not in exempt_names:
            split_flag = "--val" if split == "val" else "--test"
            directory = shlex.quote(f"{row.file}/{name}")
            keep_flag = _format_keep_flag([name], options)
            hint = f"If it is a split, pass {split_flag} {directory}; if it is a class, pass {keep_flag}"
            yield [name], f"This directory is named as a split, but is at the level of the classes. {hint}"
    if all(_SHARDED_IMAGE_PATH.fullmatch(row.sample_id) for row in rows):
        hint = f"Give a table with a label for each image; if they are classes, {KEEP_HINT}"
        yield list(rows_by_name), f"These directories look like the shards of a download. {hint}"
