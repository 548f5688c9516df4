"""Which extra modalities a data set or an adapter has, and the checks of a split against that."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from muap_fast.config.data import TableOptions, get_column_names, parse_feature_column
from muap_fast.data.bad_rows import BadRow
from muap_fast.data.features.arguments import normalize_column_name
from muap_fast.data.features.encoding import FeatureColumn, load_feature_columns
from muap_fast.data.features.fitting import describe_feature_column, fit_feature_columns, infer_feature_column
from muap_fast.data.readers.rules import get_reader_rules
from muap_fast.data.split import Split
from muap_fast.errors import ConfigError, DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.modality import EXTRA_IMAGES, Modality, list_extra_modalities


def _align_names(names: Sequence[str], training_names: Sequence[str]) -> tuple[str, ...]:
    """Moves each of `names` that is among `training_names` to its index there. The others fill the rest in order."""
    remaining_names = list(names)
    name_by_index = {}
    for index, training_name in enumerate(training_names):
        matches = [
            name for name in remaining_names if normalize_column_name(name) == normalize_column_name(training_name)
        ]
        if matches:
            name_by_index[index] = matches[0]
            remaining_names.remove(matches[0])
    return tuple(name_by_index.get(index) or remaining_names.pop(0) for index in range(len(training_names)))


@dataclass(frozen=True)
class ExtraSchema:
    """It is falsy if there is no extra modality."""

    feature_columns: tuple[FeatureColumn, ...] = ()
    image_columns: tuple[str, ...] = ()  # the names of those after the first

    def __bool__(self) -> bool:
        return bool(self.feature_columns or self.image_columns)

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return list_extra_modalities(bool(self.feature_columns), len(self.image_columns))

    @property
    def feature_size(self) -> int:
        return sum(column.size for column in self.feature_columns)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.feature_columns)

    @property
    def column_names(self) -> tuple[str, ...]:
        return *self.feature_names, *self.image_columns

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "ExtraSchema":
        return cls(load_feature_columns(entry["feature_columns"]), tuple(entry["image_columns"]))

    def require_no_modalities(self, subject: str) -> None:
        """Raises ConfigError if there are extra modalities, which `subject` does not support."""
        if self:
            raise ConfigError(
                f"{subject} supports only a text and one image, and the adapter also reads the columns "
                f"{', '.join(map(repr, self.column_names))}"
            )

    def fit_columns(self, train: Split) -> "ExtraSchema":
        """Returns a copy with the knots and the vocabularies of `train`."""
        return replace(self, feature_columns=fit_feature_columns(self.feature_columns, train.extras.features))

    def describe_columns(self, train: Split) -> list[str]:
        """Returns a line for each column, for the log of a run on `train`."""
        lines = list(map(describe_feature_column, self.feature_columns, train.extras.features))
        return lines + [
            f"{modality.name}: the column {name!r}"
            for modality, name in zip(EXTRA_IMAGES, self.image_columns, strict=False)
        ]

    def _require_training_formats(self, names: Sequence[str], annotation_by_name: Mapping[str, str | None]) -> None:
        """`names` has the name in the user's table for each of `feature_columns`."""
        for column, name in zip(self.feature_columns, names, strict=True):
            if column.contradicts_annotation(annotation := annotation_by_name[name]):
                raise ConfigError(
                    f"--feature-column {f'{name}:{annotation}'!r} is not the format of the adapter's {column.name!r}, "
                    "which can't change: write dates as 2025-01-31 and numbers as in training, or pass a workbook"
                )

    def resolve_column_settings(
        self, first_image_column: str | None, overrides: Mapping[str, Any]
    ) -> dict[str, str | tuple[str, ...]]:
        """Returns `feature_column` and `image_column` for reading a table with an adapter that has this schema.

        `overrides` may reorder or rename the columns, or leave out all feature columns or the last image columns.
        """
        options = TableOptions.from_known_settings(overrides)
        parsed_settings = list(map(parse_feature_column, get_column_names(options.feature_column)))
        feature_names = tuple(name for name, _ in parsed_settings)
        if options.feature_column is None:
            feature_names = self.feature_names
        elif len(feature_names) == len(self.feature_names):
            feature_names = _align_names(feature_names, self.feature_names)
            self._require_training_formats(feature_names, dict(parsed_settings))
        elif feature_names:
            listing = ", ".join(map(repr, self.feature_names)) or "none"
            raise ConfigError(f"--feature-column must name one column for each of the adapter's, which are {listing}")
        image_names = get_column_names(options.image_column)
        if len(image_names) > 1 + len(self.image_columns):
            raise ConfigError(f"--image-column names more columns than the adapter's {1 + len(self.image_columns)}")

        settings: dict[str, str | tuple[str, ...]] = {"feature_column": feature_names} if self.feature_columns else {}
        training_image_names = (first_image_column or "image", *self.image_columns)
        if self.image_columns and options.image_column is None:
            settings["image_column"] = training_image_names
        elif self.image_columns and len(image_names) == len(training_image_names):
            settings["image_column"] = _align_names(image_names, training_image_names)
        return settings


NO_EXTRAS = ExtraSchema()


def infer_extra_schema(options: TableOptions, train: Split) -> ExtraSchema:
    """Returns the unfitted schema of the columns that `options` names. Raises DataError if one can't be used."""
    feature_settings = get_column_names(options.feature_column)
    image_columns = get_column_names(options.image_column)[1:]
    if (len(feature_settings), len(image_columns)) != (len(train.extras.features), len(train.extras.images)):
        raise DataError("--feature-column and a repeated --image-column need a table, and this data has none")
    for name, images in zip(image_columns, train.extras.images, strict=True):
        if all(image is None for image in images):
            raise DataError(f"the image column {name!r} is blank in every training row: leave it out")
    infer_column = partial(infer_feature_column, infers_local_formats=get_reader_rules(options).infers_local_features)
    return ExtraSchema(tuple(map(infer_column, feature_settings, train.extras.features)), image_columns)


def apply_extra_schema(split: Split, schema: ExtraSchema, on_bad_rows: str) -> tuple[Split, list[BadRow]]:
    """Returns `split` with every column of `schema`, of which those that it lacks are blank, and its bad rows.

    A sample with an invalid feature is removed. Under `on_bad_rows` "missing" that cell is blanked instead, if the
    sample has other input. No image of `split` may be attached yet.
    """
    if not schema:
        return split, []
    blank_column: list[Any] = [None] * len(split)
    features = [list(cells) for cells in split.extras.features or [blank_column] * len(schema.feature_columns)]
    images = split.extras.images + (blank_column,) * (len(schema.image_columns) - len(split.extras.images))
    errors_by_index: dict[int, str] = {}
    for column, cells in zip(schema.feature_columns, features, strict=True):
        for index, error in column.find_errors(cells).items():
            errors_by_index.setdefault(index, error)
            cells[index] = None
    extras = replace(split.extras, features=tuple(features), images=images)
    split = replace(split, extras=extras, missing_mask=split.missing_mask | extras.compute_missing_mask(len(split)))
    if not errors_by_index:
        return split, []
    indices = np.array(sorted(errors_by_index))
    bad_rows = [
        split.make_bad_row(index, Cause(CauseKind.INVALID_FEATURE, errors_by_index[index]))
        for index in indices.tolist()
    ]
    return split.remove_bad_samples(indices, on_bad_rows), bad_rows
