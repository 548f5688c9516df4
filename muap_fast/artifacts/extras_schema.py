"""The schema of the optional key `extras` of `adapter.json`, which has the fields of an `ExtraSchema`."""

from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field, StringConstraints, field_validator

from muap_fast.config.base import StoredModel
from muap_fast.config.data import MAX_FEATURE_COLUMNS, MAX_IMAGE_COLUMNS
from muap_fast.data.features.fitting import KNOT_QUANTILES, MAX_CATEGORIES_PER_COLUMN

ColumnName = Annotated[str, StringConstraints(min_length=1)]


class FeatureColumnEntry(StoredModel):
    name: ColumnName
    kind: Literal["number", "date", "boolean", "category"]
    decimal_separator: Literal[".", ","]
    unit: str
    knots: list[float] = Field(max_length=len(KNOT_QUANTILES))
    categories: list[str] = Field(max_length=MAX_CATEGORIES_PER_COLUMN)
    date_format: str | None = Field(default=None, pattern=r"^((day[-./]month|month[-./]day)[-./]year)?$")

    @field_validator("knots")
    @classmethod
    def _require_ascending_knots(cls, knots: list[float]) -> list[float]:
        if any(knot >= next_knot for knot, next_knot in pairwise(knots)):
            raise ValueError("they must ascend")
        return knots


class ExtrasEntry(StoredModel):
    feature_columns: list[FeatureColumnEntry] = Field(default=[], max_length=MAX_FEATURE_COLUMNS)
    image_columns: list[ColumnName] = Field(default=[], max_length=MAX_IMAGE_COLUMNS - 1)
