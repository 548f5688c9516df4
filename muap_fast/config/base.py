"""The base class of all settings. One pydantic field declares a flag, a Python keyword and a sweep key."""

import os
import reprlib
import sys
from collections.abc import Mapping
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from muap_fast.errors import ConfigError

# Validators are built on first use, so that `muap --help` stays fast.
STRICT_MODEL_CONFIG = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)
REPEATABLE_TYPE = tuple[str, ...]  # in a field's union type, allows its flag to be repeated
TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def define_option(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_repeatable(field: FieldInfo) -> bool:
    return REPEATABLE_TYPE in get_args(field.annotation)


def get_value_type(field: FieldInfo) -> tuple[Any, tuple[str, ...]]:
    """Returns the type of one value of `field`, without None or `REPEATABLE_TYPE`, and its choices if it has any."""
    value_type: Any = field.annotation
    if get_origin(value_type) in (Union, UnionType):
        members = set(get_args(value_type)) - {NoneType, REPEATABLE_TYPE}
        if len(members) == 1:
            value_type = members.pop()
    if get_origin(value_type) is Literal:
        return str, get_args(value_type)
    return value_type, ()


def describe_range(field: FieldInfo) -> str | None:
    """Returns the field's inclusive bounds as text, or None if it has no inclusive lower bound."""
    bounds = {key: getattr(entry, key) for entry in field.metadata for key in ("ge", "le") if hasattr(entry, key)}
    if "ge" not in bounds:
        return None
    if "le" in bounds:
        return f"from {bounds['ge']} to {bounds['le']}"
    return f"at least {bounds['ge']}"


def _build_value_error(name: str, expected: str, value: Any) -> ConfigError:
    return ConfigError(f"{format_flag(name)} must be {expected}, not {reprlib.repr(value)}")


def _to_builtin_type(name: str, value: Any, field: FieldInfo) -> Any:
    """Converts paths and NumPy scalars to the built-in types that strict validation accepts."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ConfigError(f"{format_flag(name)} is too large a number")
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    if hasattr(value, "__float__") and get_value_type(field)[0] is float:  # pydantic would read NumPy's True as 1.0
        raise _build_value_error(name, TYPE_NAMES[float], value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _convert_validation_error(
    error: ValidationError, fields: Mapping[str, FieldInfo], name: str | None = None
) -> ConfigError:
    """Words pydantic's first error as one line that names the flag. `name` is needed if the error has no location."""
    details = error.errors()[0]
    error_type = details["type"]
    message = details["msg"].removeprefix("Value error, ")
    if name is None and details["loc"]:
        name = str(details["loc"][0])
    if name is None or name not in fields:  # from a validator of the whole model
        return ConfigError(message)

    value_type, choices = get_value_type(fields[name])
    value_range = describe_range(fields[name])
    if choices and error_type in ("literal_error", "string_unicode"):
        expected = f"one of {', '.join(choices)}"
    elif error_type.endswith("_type"):
        expected = TYPE_NAMES[value_type]
    elif value_range and error_type in ("greater_than_equal", "less_than_equal", "finite_number"):
        expected = value_range
    elif message.startswith("Input should be "):
        expected = message.removeprefix("Input should be ")
    else:
        return ConfigError(f"{format_flag(name)}: {message}")
    return _build_value_error(name, expected, details["input"])


class StoredModel(BaseModel):
    """The schema of a part of a stored file, which may come from an untrusted source."""

    model_config = STRICT_MODEL_CONFIG | ConfigDict(str_max_length=2**20)


class Options(BaseModel):
    """An immutable group of settings. A field is either a setting or a section, which is itself `Options`.

    The constructor, flags and files all use a flat namespace: they name settings and never sections.
    """

    model_config = STRICT_MODEL_CONFIG | ConfigDict(frozen=True, validate_default=True)

    def __init__(self, /, **settings: Any) -> None:
        self._require_known_names(settings)
        fields = self.get_direct_fields()
        values = {
            name: _to_builtin_type(name, value, fields[name]) for name, value in settings.items() if name in fields
        }
        sections = {name: section.from_known_settings(settings) for name, section in self.get_sections().items()}
        try:
            super().__init__(**values, **sections)
        except ValidationError as error:
            raise _convert_validation_error(error, fields) from None

    @classmethod
    @cache
    def get_sections(cls) -> dict[str, type["Options"]]:
        """Returns the class of each field that is a section."""
        annotations: dict[str, Any] = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: annotation for name, annotation in annotations.items() if isinstance(annotation, type(Options))}

    @classmethod
    @cache
    def get_direct_fields(cls) -> dict[str, FieldInfo]:
        """Returns the fields of the settings that are not inside a section."""
        return {name: field for name, field in cls.model_fields.items() if name not in cls.get_sections()}

    @classmethod
    def get_setting_owners(cls) -> dict[str, list[type["Options"]]]:
        """Returns, for each setting, the classes that have it as a field. Only a setting of methods has several."""
        owners: dict[str, list[type[Options]]] = {name: [cls] for name in cls.get_direct_fields()}
        for section in cls.get_sections().values():
            owners |= section.get_setting_owners()
        return owners

    @classmethod
    def _require_known_names(cls, settings: Mapping[str, Any]) -> None:
        if unknown_names := sorted(settings.keys() - cls.get_setting_owners().keys()):
            raise ConfigError(f"unknown setting: {', '.join(unknown_names)}")

    @classmethod
    def validate_individually(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Validates each value without the others, for `settings` that will be merged with stored ones."""
        cls._require_known_names(settings)
        owners = cls.get_setting_owners()
        return {name: _validate_value(name, value, owners[name]) for name, value in settings.items()}

    @classmethod
    def from_known_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Ignores the names in `settings` that this class doesn't have."""
        return cls(**{name: settings[name] for name in cls.get_setting_owners() if name in settings})

    def to_flat_dict(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for name in self.get_sections():
            settings |= getattr(self, name).to_flat_dict()
        return settings | {name: getattr(self, name) for name in self.get_direct_fields()}

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with `changes`, which may name the settings of any section."""
        return type(self)(**self.to_flat_dict() | changes)


@cache
def _get_field_validator(owner: type[Options], name: str) -> TypeAdapter[Any]:
    field = owner.model_fields[name]
    constrained_type: Any = Annotated[field.annotation, Field(), *field.metadata]
    return TypeAdapter(constrained_type, config=STRICT_MODEL_CONFIG)


def _validate_value(name: str, value: Any, owners: list[type[Options]]) -> Any:
    """Returns the validated `value` if any of `owners` accepts it. Otherwise raises the first owner's error."""
    errors = []
    for owner in owners:
        builtin_value = _to_builtin_type(name, value, owner.model_fields[name])
        try:
            return _get_field_validator(owner, name).validate_python(builtin_value)
        except ValidationError as error:
            errors.append(_convert_validation_error(error, owner.model_fields, name))
    raise errors[0]
