"""Settings for reading data and removing modalities. Imports nothing heavy, so that `muap --help` stays fast."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from muap_fast.config.base import Options, define_option, format_flag
from muap_fast.config.signatures import MissingPattern
from muap_fast.errors import ConfigError

PATTERNS_WITHOUT_RATE = ("auto", "none")
SPLIT_NAMES = ("train", "val", "test")
SOURCE_SETTINGS = ("data", *SPLIT_NAMES)  # the settings that locate samples
PATH_SETTINGS = (*SOURCE_SETTINGS, "image_dir", "region_features", "missing_tables")
IN_MEMORY = "<in memory>"  # the value of a source setting for which a Python caller passed a table
MAX_COLUMN_COUNT = 10_000
MAX_IMAGE_COLUMNS = 6  # Each has a bit in the missing mask.
MAX_FEATURE_COLUMNS = 256
FEATURE_ANNOTATIONS = ("number", "decimal-comma", "day-first", "month-first", "category")
DEFAULT_LABEL_SEPARATOR = "|"
READER_VERSION = 3  # incremented when an input that was accepted gives other samples, splits or labels


def _normalize_column_names(value: Any) -> Any:
    """Returns several distinct names as a tuple, and one name as a string, which is how files store it."""
    if value is None or isinstance(value, str):
        return value
    names = value.tolist() if hasattr(value, "tolist") else value  # a pandas Index
    is_short_sequence = isinstance(names, list | tuple) and len(names) <= MAX_COLUMN_COUNT
    if not is_short_sequence or not all(isinstance(name, str) for name in names):
        raise ValueError(f"give a column's name, or a list of up to {MAX_COLUMN_COUNT:,} names")
    distinct_names = tuple(dict.fromkeys(names))
    if len(distinct_names) <= 1:
        return "".join(distinct_names)
    if "" in distinct_names:
        raise ValueError("'' means no column, and can't be given beside others")
    return distinct_names


ColumnNames = Annotated[str | tuple[str, ...] | None, BeforeValidator(_normalize_column_names)]


def get_column_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the names in the `value` of a `ColumnNames` setting. None and '' have no names."""
    if not value:
        return ()
    return (value,) if isinstance(value, str) else tuple(value)


def parse_feature_column(setting: str) -> tuple[str, str | None]:
    """Returns the name and any one of `FEATURE_ANNOTATIONS` in a `setting` such as "zip:category"."""
    name, _, annotation = setting.rpartition(":")
    return (name, annotation) if name and annotation in FEATURE_ANNOTATIONS else (setting, None)


def extract_in_memory_tables(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `settings` with `IN_MEMORY` in place of each table, and the tables by setting name.

    Unlike settings, the tables are never saved, hashed or sent to another rank.
    """
    tables = {
        name: settings[name] for name in SOURCE_SETTINGS if not isinstance(settings.get(name), str | os.PathLike | None)
    }
    return dict(settings) | dict.fromkeys(tables, IN_MEMORY), tables


def resolve_path(path: str) -> str:
    """Returns the absolute path without symbolic links. `IN_MEMORY` is returned as it is."""
    if path == IN_MEMORY:
        return path
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


class DecoderOptions(Options):
    """Image decoding."""

    decoder: Literal["auto", "dali", "pillow"] = define_option(
        "auto", "image decoder; auto is dali on a GPU if DALI is installed, and pillow otherwise"
    )


class TableOptions(DecoderOptions):
    """Table columns and row checks."""

    image_column: ColumnNames = define_option(
        None, "column of image paths or bytes; repeat it for several images a sample; '' for none (default: image)"
    )
    image_dir: str | None = define_option(
        None, "directory that image paths are relative to (default: the table's directory)"
    )
    region_features: str | None = define_option(
        None, "for VisualBERT, a directory with a .npy file of region features for each image"
    )
    text_column: ColumnNames = define_option(
        None, "column of texts; repeat it to join several columns; '' for none (default: text)"
    )
    feature_column: ColumnNames = define_option(
        None,
        "column of numbers, dates or categories; repeat it for several; NAME:category, NAME:number, "
        "NAME:decimal-comma, NAME:day-first or NAME:month-first overrides the detected kind",
    )
    id_column: str | None = define_option(None, "column of sample ids (default: id, or else the row number)")
    literal_texts: bool = define_option(False, "keep NA, NULL, [] and serialized lists as literal texts")
    reader_version: int = define_option(
        READER_VERSION, "an earlier value reads data as the runs that stored it did", ge=1, le=READER_VERSION
    )
    check_quotes: bool = define_option(
        True, "fail if a quoted text of several lines looks like rows between stray quotes"
    )
    check_files: bool = define_option(True, "fail if a shard is absent, or if a split's table would not be read")
    on_bad_rows: Literal["stop", "skip", "missing"] = define_option(
        "stop", "list bad rows and fail, skip them, or treat an unreadable image as missing"
    )

    @model_validator(mode="after")
    def _limit_column_counts(self) -> Self:
        for name, limit in (("image_column", MAX_IMAGE_COLUMNS), ("feature_column", MAX_FEATURE_COLUMNS)):
            if (count := len(get_column_names(getattr(self, name)))) > limit:
                raise ConfigError(f"{format_flag(name)} names {count:,} columns, and the limit is {limit}")
        return self

    @property
    def has_extra_modalities(self) -> bool:
        """Whether the samples have feature columns, or more than one image."""
        return bool(self.feature_column) or len(get_column_names(self.image_column)) > 1

    @property
    def is_legacy_reader(self) -> bool:
        return self.reader_version == 1


class DatasetOptions(TableOptions):
    """Splits and labels."""

    data: str | None = define_option(None, "directory of splits, single table, or benchmark as downloaded")
    train: str | None = define_option(None, "table or directory of the training split, with any name")
    val: str | None = define_option(None, "table or directory of the validation split, with any name")
    test: str | None = define_option(None, "table or directory of the test split, with any name")
    label_column: ColumnNames = define_option(
        None, "column of labels; repeat it if each label has its own 0/1 column (default: label)"
    )
    class_names: bool | None = define_option(
        None, "whether a Hugging Face ClassLabel is read as names; false for a run that was trained on its numbers"
    )
    split_column: str | None = define_option(
        None, "column that assigns each row to a split; '' for none (default: split, or a detected column)"
    )
    split_values: str | None = define_option(
        None, "mapping from the split column's values to splits, such as 0=train,1=test"
    )
    group_column: str | None = define_option(
        None,
        "column of groups, such as patients, whose rows are held out together, as rows that share an image are; "
        "'' holds out single rows",
    )
    repeated_image: Literal["auto", "missing", "keep"] = define_option(
        "auto",
        "for an image on many rows, such as 'no photo': detect it, treat the most frequent one as missing, or keep it",
    )
    task: Literal["multiclass", "multilabel"] | None = define_option(
        None, "whether a sample has one label or several (default: detected from the labels)"
    )
    label_separator: str = define_option(DEFAULT_LABEL_SEPARATOR, "separator between several labels in one cell")
    label_spelling: Literal["check", "merge", "keep"] = define_option(
        "check", "fail on labels that may not be classes, also merge variants such as cat and Cat, or keep all labels"
    )
    unlabelled: str | None = define_option(None, "labels that mark a sample as unlabeled, as in --unlabelled=-1,NA")
    keep_labels: str | None = define_option(
        None, "labels that are classes although they look like null markers, as in --keep-labels=-1,NA"
    )
    blank_labels: Literal["auto", "negative", "missing"] = define_option(
        "auto", "read an empty cell of a 0/1 label column as 0, or as a bad row; auto reads 0 if such cells are common"
    )
    uncertain_labels: Literal["negative", "positive"] = define_option(
        "negative", "read -1 in a 0/1 label column as 0 or as 1"
    )
    score_unseen_labels: bool = define_option(
        True, "count a test label that training never saw as an error; otherwise its row is a bad row"
    )
    plots: Literal["longest", "all"] = define_option(
        "longest", "for MM-IMDb, one sample per film, or one per plot as in the papers"
    )
    missing_tables: str | None = define_option(
        None, "directory of MPVR's missing tables, which replace the random missing mask"
    )
    cache: bool = define_option(True, "cache image embeddings on disk; --no-cache decodes the images at every step")

    @property
    def source(self) -> str | None:
        """The first of `data`, `train`, `val` and `test` that is set."""
        return self.data or self.train or self.val or self.test or None


class MissingSpec(NamedTuple):
    """A missing pattern, and the fraction of samples that it applies to."""

    missing: MissingPattern
    rate: float


def build_unused_rate_error(pattern_name: str) -> ConfigError:
    """Returns the error for a rate whose pattern, the setting `pattern_name`, takes no rate."""
    flag = format_flag(pattern_name)
    return ConfigError(f"{flag}-rate needs {flag} text, image or both")


class MissingOptions(Options):
    """Missing modalities."""

    missing: MissingPattern | None = define_option(
        None,
        "modality to remove from complete samples; both alternates text and image, and any all modalities "
        "(default: auto; both for the benchmarks)",
    )
    missing_rate: float | None = define_option(
        None, "fraction of samples that lack a modality under the pattern (default: 0.7)", ge=0, le=1
    )
    test_missing: MissingPattern | None = define_option(None, "missing pattern of the test split (default: --missing)")
    test_missing_rate: float | None = define_option(
        None, "missing rate of the test split (default: --missing-rate)", ge=0, le=1
    )

    @model_validator(mode="after")
    def _reject_unused_rates(self) -> Self:
        for pattern_name in ("missing", "test_missing"):
            pattern = getattr(self, pattern_name)
            rate = getattr(self, f"{pattern_name}_rate")
            if rate is not None and pattern in PATTERNS_WITHOUT_RATE and (pattern, rate) != ("none", 0):
                raise build_unused_rate_error(pattern_name)
        return self

    def get_spec(self, split_name: str) -> MissingSpec:
        """Validation has the pattern of training, so that model selection knows nothing of the test split."""
        if split_name == "test":
            return MissingSpec(self.test_missing or "none", self.test_missing_rate or 0.0)
        return MissingSpec(self.missing or "none", self.missing_rate or 0.0)
