"""The schema of a sweep file. Validation converts the YAML's strings to each setting's type. Imports nothing heavy."""

import re
import reprlib
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from muap_fast.config.base import STRICT_MODEL_CONFIG, get_value_type, is_repeatable
from muap_fast.config.resolve import expand_missing_specs
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError

SETTINGS_SET_BY_SWEEP = ("output", "config", "resume", "profile")
RESERVED_AXIS_NAMES = ("seed", "score", "case", "class", "stopped")  # columns of the report
MAX_AXIS_COUNT = 32
MAX_MISSING_SPEC_COUNT = 1000
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}

Axis = dict[str, dict[str, Any]]  # maps each label of an axis of the grid to its settings


def get_declared_default(name: str) -> Any:
    """Returns the default of the setting `name`, or None if methods differ on it, so that each run gets its own."""
    defaults = {owner.model_fields[name].default for owner in TrainOptions.get_setting_owners()[name]}
    return defaults.pop() if len(defaults) == 1 else None


def _parse_value(name: str, text: Any) -> Any:
    """Converts `text` to the type of the setting `name`. Invalid text is returned for `TrainOptions` to reject."""
    owners = TrainOptions.get_setting_owners().get(name)
    if not owners:
        raise ConfigError(f"unknown setting: {name} (settings are the flags of `muap train`, with _ for -)")
    if name in SETTINGS_SET_BY_SWEEP:
        raise ConfigError(f"{name} can't be set in a sweep file")
    field = owners[0].model_fields[name]
    if isinstance(text, list) and is_repeatable(field):
        return TrainOptions.validate_individually({name: text})[name]
    if not isinstance(text, str):
        raise ConfigError(f"{name} needs one value, not {reprlib.repr(text)}; lists go under grid")
    if text in ("null", "~"):
        return get_declared_default(name)
    value_type, _ = get_value_type(field)
    if value_type is bool:
        return _BOOLEANS.get(text.lower(), text)
    try:
        return value_type(text)
    except ValueError:
        return text


def _parse_settings(texts: dict[str, Any]) -> dict[str, Any]:
    return {name: _parse_value(name, text) for name, text in texts.items()}


def _parse_axis(name: str, choices: Any) -> list[Any] | Axis:
    """Parses a list of values of the setting `name`, or labeled groups of settings on an axis called `name`."""
    if not choices or isinstance(choices, str):
        raise ConfigError(f"grid: {name} needs a list of values, or named groups of settings")
    if isinstance(choices, list):
        return [_parse_value(name, text) for text in choices]
    if not re.fullmatch(r"\w+", name) or name in RESERVED_AXIS_NAMES:
        raise ConfigError(
            f"grid: {name!r} can't name groups: use letters, digits and _, and none of {', '.join(RESERVED_AXIS_NAMES)}"
        )
    for label, texts in choices.items():
        if not isinstance(texts, dict):
            raise ConfigError(f"grid: {name}: {label} must hold settings, such as {{method: probe}}, or {{}} for none")
    return {label: _parse_settings(texts) for label, texts in choices.items()}


class EvaluateSection(BaseModel):
    """Each run is scored with every pattern in `missing` at every rate in `missing_rate`."""

    model_config = STRICT_MODEL_CONFIG

    missing: list[Any] = Field(min_length=1)
    missing_rate: list[Any] = Field(min_length=1)

    @model_validator(mode="after")
    def _parse_lists(self) -> Self:
        spec_count = len(self.missing) * len(self.missing_rate)
        if spec_count > MAX_MISSING_SPEC_COUNT:
            raise ConfigError(
                f"evaluate has {spec_count:,} pairs of a pattern and a rate, "
                f"and the limit is {MAX_MISSING_SPEC_COUNT:,}"
            )
        self.missing = [_parse_value("missing", text) for text in self.missing]
        self.missing_rate = [_parse_value("missing_rate", text) for text in self.missing_rate]
        expand_missing_specs(self.missing, self.missing_rate, {})  # raises for an invalid pattern or rate
        return self


class SweepFile(BaseModel):
    """Each field's description completes the error message "KEY must be ..."."""

    model_config = STRICT_MODEL_CONFIG

    title: str = Field("", description="text")
    needs: str | None = Field(None, description="text")  # names the required --data; without it the demo is allowed
    settings: dict[str, Any] = Field(default_factory=dict, description="lines of `name: value`")
    grid: dict[str, Any] = Field(default_factory=dict, description="lines of `name: values`")
    seeds: list[Any] | None = Field(None, min_length=1, description="a list, such as [0, 1, 2]")
    evaluate: EvaluateSection | None = Field(None, description="two lists, missing and missing_rate")
    baseline: str = Field("", description="text")

    @field_validator("settings")
    @classmethod
    def _parse_common_settings(cls, texts: dict[str, Any]) -> dict[str, Any]:
        return _parse_settings(texts)

    @field_validator("grid")
    @classmethod
    def _parse_grid(cls, grid: dict[str, Any]) -> dict[str, list[Any] | Axis]:
        if len(grid) > MAX_AXIS_COUNT:
            raise ConfigError(f"the grid has {len(grid):,} axes, and the limit is {MAX_AXIS_COUNT}")
        return {name: _parse_axis(name, choices) for name, choices in grid.items()}

    @field_validator("seeds")
    @classmethod
    def _parse_seeds(cls, texts: list[Any]) -> list[Any]:
        return [_parse_value("seed", text) for text in texts]

    @model_validator(mode="after")
    def _reject_repeated_settings(self) -> Self:
        for name, choices in self.grid.items():
            if name in self.settings and isinstance(choices, list):
                raise ConfigError(f"{name} is given under both settings and grid")
        if self.seeds is not None and ("seed" in self.grid or "seed" in self.settings):
            raise ConfigError("seeds and seed are both given")
        return self


def parse_sweep_file(content: Any) -> SweepFile:
    """Validates `content`, which `read_yaml` returned. Raises `ConfigError` for the first violation."""
    try:
        return SweepFile.model_validate(content)
    except ValidationError as error:
        location = error.errors()[0]["loc"]
    keys = ", ".join(SweepFile.model_fields)
    if not location:
        raise ConfigError(f"a sweep file has the keys {keys}")
    key = str(location[0])
    if key not in SweepFile.model_fields:
        raise ConfigError(f"unknown key {key}: a sweep file has {keys}")
    raise ConfigError(f"{key} must be {SweepFile.model_fields[key].description}")
