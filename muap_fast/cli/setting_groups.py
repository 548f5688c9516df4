"""Groups and describes the settings that users see, for `--help` and for the settings reference."""

import inspect
from collections.abc import Mapping

from pydantic.fields import FieldInfo

from muap_fast.config.base import Options
from muap_fast.config.model import ModelOptions, get_method_settings

# These have no flag, and the reference omits them. They hold what a stored run or adapter needs to read its data again.
INTERNAL_SETTINGS = frozenset({"reader_version", "class_names", "has_default_method"})

# A setting's field in each method that declares it. A setting of no particular method has one entry, with the key "".
FieldsByMethod = Mapping[str, FieldInfo]


def _get_group_title(owner: type[Options], name: str) -> str:
    """Returns the first sentence of the docstring of the class that declares the setting `name`."""
    declaring_class = next(base for base in owner.__mro__ if name in inspect.get_annotations(base))
    return (declaring_class.__doc__ or "").partition(".")[0]


def group_settings(options_class: type[Options]) -> dict[str, dict[str, FieldsByMethod]]:
    """Returns the user-facing settings of `options_class`, by group title and then by name."""
    method_settings = get_method_settings()
    groups: dict[str, dict[str, FieldsByMethod]] = {}
    for name, (owner, *_) in options_class.get_setting_owners().items():
        if name in INTERNAL_SETTINGS:
            continue
        if issubclass(owner, ModelOptions) and name in method_settings:
            title = f"--method {', '.join(method_settings[name])}"
            groups.setdefault(title, {})[name] = method_settings[name]
        else:
            groups.setdefault(_get_group_title(owner, name), {})[name] = {"": owner.model_fields[name]}
    return groups


def _describe_field(field: FieldInfo) -> str:
    description = field.description or ""
    if field.default is None or isinstance(field.default, bool):
        return description
    return f"{description} (default: {field.default})"


def describe_setting(fields_by_method: FieldsByMethod) -> str:
    """Returns the description with the default value, once for each method if the methods differ."""
    descriptions = {method: _describe_field(field) for method, field in fields_by_method.items()}
    if len(set(descriptions.values())) == 1:
        return next(iter(descriptions.values()))
    return "; ".join(f"{method}: {description}" for method, description in descriptions.items())
