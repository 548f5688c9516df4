"""Groups tables or directories by the split that their names denote."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from muap_fast.data.readers.file_names import (
    NON_SAMPLE_WORD,
    RELEASE_QUALIFIERS,
    SHARD_SUFFIX,
    SPLIT_BY_ALIAS,
    format_names,
    get_table_stem,
    get_table_suffix,
    parse_split_name,
    split_words,
)
from muap_fast.data.readers.rules import ReaderRules
from muap_fast.errors import DataError
from muap_fast.storage.outputs import is_unmodified_output

SPLIT_FLAGS_HINT = "name the ones to read with --train, --val and --test"

type PathsBySplit = dict[str, list[Path]]  # several paths for a split that has shards


def _get_unsharded_stem(path: Path) -> str:
    return SHARD_SUFFIX.sub("", get_table_stem(path))


def _list_name_tokens(path: Path) -> list[str]:
    """Returns the words and then the numbers in the name of `path`, without its shard and table suffixes."""
    stem = SHARD_SUFFIX.sub("", path.name[: len(get_table_stem(path))])  # with its case, which separates words
    return [*split_words(stem), *re.findall(r"\d+", stem)]


def require_single_table(paths: Sequence[Path], description: str) -> None:
    """Raises DataError unless `paths` are one table, or the shards of one."""
    table_names = {SHARD_SUFFIX.sub("-", get_table_stem(path)) + get_table_suffix(path.name) for path in paths}
    if len(table_names) > 1:
        names = format_names([path.name for path in paths])
        raise DataError(
            f"{paths[0].parent} has more than one {description} table ({names}): keep one, or {SPLIT_FLAGS_HINT}"
        )


def require_single_table_per_split(paths_by_split: PathsBySplit) -> None:
    for split, paths in paths_by_split.items():
        require_single_table(paths, split)


def group_by_exact_name(paths: Iterable[Path]) -> PathsBySplit:
    """Groups the `paths` whose stem is the alias of a split, such as train.csv or dev-00000-of-00002.parquet."""
    paths_by_split = defaultdict(list)
    for path in paths:
        if split := SPLIT_BY_ALIAS.get(_get_unsharded_stem(path)):
            paths_by_split[split].append(path)
    return dict(paths_by_split)


def _group_by_name_family(paths: Iterable[Path]) -> PathsBySplit:
    """Groups the `paths` whose names differ only in the split's alias, such as task_a_train.tsv and task_a_dev.tsv."""
    families: dict[tuple[str, ...], PathsBySplit] = defaultdict(dict)
    for path in paths:
        tokens = _list_name_tokens(path)
        splits = [SPLIT_BY_ALIAS[token] for token in tokens if token in SPLIT_BY_ALIAS]
        if len(splits) == 1 and not any(map(NON_SAMPLE_WORD.fullmatch, tokens)) and not is_unmodified_output(path):
            shared_tokens = tuple(token for token in tokens if token not in SPLIT_BY_ALIAS)
            families[shared_tokens].setdefault(splits[0], []).append(path)
    candidates = [family for family in families.values() if "train" in family] or list(families.values())
    if len(candidates) > 1:
        examples = [(family.get("train") or next(iter(family.values())))[0] for family in candidates]
        names = format_names([path.name for path in examples])
        raise DataError(
            f"{examples[0].parent} has several sets of splits ({names}): {SPLIT_FLAGS_HINT}. If the labels are in a "
            "separate file, join them into the table first"
        )
    return candidates[0] if candidates else {}


def group_by_split(paths: Sequence[Path]) -> PathsBySplit:
    """Groups `paths` by exact names, or by a family of names if there are none. Each split gets one table."""
    paths_by_split = group_by_exact_name(paths) or _group_by_name_family(paths)
    require_single_table_per_split(paths_by_split)
    return paths_by_split


def _parse_qualified_split(path: Path, shared_tokens: list[str]) -> str | None:
    """Returns the split of a name that is `shared_tokens` plus a rare alias, or plus an alias and qualifiers."""
    tokens = _list_name_tokens(path)
    if [token for token in tokens if token in shared_tokens] != shared_tokens:
        return None
    extra_tokens = [token for token in tokens if token not in shared_tokens]
    aliases = [token for token in extra_tokens if token not in RELEASE_QUALIFIERS]
    if len(aliases) != 1 or (extra_tokens == aliases and aliases[0] in SPLIT_BY_ALIAS):
        return None
    return parse_split_name(aliases[0])


def add_qualified_splits(paths_by_split: PathsBySplit, paths: Iterable[Path], rules: ReaderRules) -> PathsBySplit:
    """Adds each missing split for which exactly one of `paths` is named like `x_validate` or `x_test_public`.

    The training split must be named like `x_train`, and have the same format.
    """
    if "train" not in paths_by_split or not rules.detects_splits:
        return paths_by_split
    train_path = paths_by_split["train"][0]
    shared_tokens = [token for token in _list_name_tokens(train_path) if token not in SPLIT_BY_ALIAS]
    candidates = defaultdict(list)
    for path in paths:
        if get_table_suffix(path.name) == get_table_suffix(train_path.name):
            candidates[_parse_qualified_split(path, shared_tokens)].append(path)
    qualified_paths = {
        split: candidates[split]
        for split in ("val", "test")
        if len(set(map(_get_unsharded_stem, candidates[split]))) == 1
    }
    return qualified_paths | paths_by_split
