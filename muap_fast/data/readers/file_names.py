"""Parses the name of a file or directory for its format, its split and its shard."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from muap_fast.data.dataset import format_name_list

MAX_LISTED_NAMES = 5

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
IMAGE_NAME = re.compile(rf".+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
IMAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures"}

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
ARROW_SUFFIXES = (".parquet", ".arrow")
# A workbook or a gzipped table in the same directory as one of these is often its source.
PRIMARY_TABLE_SUFFIXES = DELIMITED_SUFFIXES + JSON_SUFFIXES + ARROW_SUFFIXES
_GZIP_SUFFIXES = tuple(f"{suffix}.gz" for suffix in DELIMITED_SUFFIXES + JSON_SUFFIXES)
TABLE_SUFFIXES = (*PRIMARY_TABLE_SUFFIXES, ".xlsx", *_GZIP_SUFFIXES)
SUPPORTED_FORMATS = ".csv, .tsv, .jsonl or .json, plain or gzipped; .parquet, .arrow or .xlsx"

SHARD_SUFFIX = re.compile(r"-(?P<index>\d+)-of-(?P<count>\d+)(-\w+)?$")
# Names such as test_predictions.csv and requirements-dev.txt mention a split, but the files hold no samples.
NON_SAMPLE_WORD = re.compile(r"pred(iction)?s?|results?|scores|metrics|submission|logs?|notes|requirements")

SPLIT_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
HOLDOUT = "holdout"  # val or test, whichever the data set does not have
HOLDOUT_ALIASES = ("eval", "evaluation", "holdout", "heldout", "hold")
_SPLIT_BY_EXTENDED_ALIAS = {
    **SPLIT_BY_ALIAS,
    "trainval": "train",
    **dict.fromkeys(["validate", "devel", "development"], "val"),
    **dict.fromkeys([*HOLDOUT_ALIASES, "held"], HOLDOUT),
}
_TRANSLATIONS = {
    "train": "entrenamiento treino treinamento apprentissage entraînement entrainement addestramento обучение "
    "训练 训练集 訓練 訓練集 学習 학습",
    "val": "validación validacion validação validierung validazione валидация 验证 验证集 驗證 検証 검증",
    "test": "prueba teste тест 测试 测试集 測試 測試集 テスト 테스트",
}
_SPLIT_BY_TRANSLATION = {name: split for split, names in _TRANSLATIONS.items() for name in names.split()}
RELEASE_QUALIFIERS = {"public", "private", "seen", "unseen", "gold", "labeled", "labelled", "final"}
# Words that may accompany a split's name without changing its meaning.
_SPLIT_QUALIFIERS = {"is", "in", "for", "use", "used", "out", "set", "split", "data", "row", "sample", "flag", "mask"}
_SPLIT_QUALIFIERS |= RELEASE_QUALIFIERS | IMAGE_WORDS | {"internal", "external", "only", "example"}
# Between the words of myTest, testset and istest.
_IMPLICIT_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=\w)(?=set\b)|(?<=^is)(?=test|train|val)")


def get_table_suffix(name: str) -> str:
    """Returns the lowercase suffix of `name`, such as .csv or .csv.gz, or '' if its format is not supported."""
    name = name.lower()
    if not name.endswith(TABLE_SUFFIXES):
        return ""
    return next(suffix for suffix in TABLE_SUFFIXES if name.endswith(suffix))


def get_table_stem(path: Path) -> str:
    """Returns the lowercase name of `path` without its table suffix."""
    return path.name.lower().removesuffix(get_table_suffix(path.name))


def split_words(name: str) -> list[str]:
    """Returns the ASCII words of `name` in lowercase."""
    return re.findall(r"[a-z]+", _IMPLICIT_WORD_BOUNDARY.sub(" ", name).lower())


def find_splits_in_name(name: str) -> set[str]:
    """Returns the splits for which `name` has an alias as a word."""
    return {SPLIT_BY_ALIAS[word] for word in split_words(name) if word in SPLIT_BY_ALIAS}


def parse_split_name(name: str) -> str | None:
    """Returns train, val, test or HOLDOUT for a `name` such as `PublicTest` or `is_test`, and None for `test kit`."""
    if split := _SPLIT_BY_TRANSLATION.get(name.casefold()):
        return split
    splits = {_SPLIT_BY_EXTENDED_ALIAS.get(word) for word in split_words(name) if word not in _SPLIT_QUALIFIERS}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def is_metadata_file(name: str) -> bool:
    """Whether `name` is that of the table in a Hugging Face imagefolder."""
    return get_table_stem(Path(name)) == "metadata" and get_table_suffix(name) not in ("", ".json", ".txt")


def format_names(names: Sequence[str]) -> str:
    return format_name_list(names, MAX_LISTED_NAMES)


def list_visible_names(directory: Path) -> list[str]:
    """Returns the sorted entries of `directory`, without hidden files and those that macOS and Excel generate."""
    if not (directory.is_dir() and os.access(directory, os.R_OK)):
        return []
    names = os.listdir(directory)  # noqa: PTH208 (much faster than iterdir)
    return sorted(name for name in names if not name.startswith((".", "~$", "__MACOSX")))
