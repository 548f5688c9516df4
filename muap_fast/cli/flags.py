"""Generates command-line flags from the fields of the Options classes, so that each setting is declared once."""

import argparse
from collections.abc import Mapping
from itertools import chain
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from muap_fast.cli.setting_groups import describe_setting, group_settings
from muap_fast.config.base import Options, format_flag, get_value_type, is_repeatable
from muap_fast.errors import ConfigError

SETTING_PREFIX = "setting:"  # separates settings from a command's other arguments in the namespace
_METAVARS = {int: "N", float: "X", str: "TEXT"}


class _StoreOnceAction(argparse.Action):
    """Rejects a flag that is repeated with another value. argparse would silently keep the last value."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first_occurrences = vars(namespace).setdefault("first_occurrences", {})
        first_value, first_flag = first_occurrences.setdefault(self.dest, (value, flag))
        if first_value != value and first_value is not value:  # NaN differs from itself
            takes_value = self.nargs != 0
            conflict = f"{first_flag} {first_value} and {flag} {value}" if takes_value else f"{first_flag} and {flag}"
            parser.error(f"{conflict} are both given: pass only one of them")
        setattr(namespace, self.dest, value)


class _BooleanOnceAction(_StoreOnceAction, argparse.BooleanOptionalAction):
    """Accepts `--name` or `--no-name`, but not both."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        is_enabled = flag == self.option_strings[0]
        super().__call__(parser, namespace, is_enabled, flag)


class Parser(argparse.ArgumentParser):
    """Raises `ConfigError` for invalid arguments, where argparse would print the whole usage."""

    def __init__(self, **parser_arguments: Any) -> None:
        # Abbreviations would break whenever a flag is added.
        super().__init__(allow_abbrev=False, **parser_arguments)
        self.register("action", None, _StoreOnceAction)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def _build_value_arguments(fields: list[FieldInfo]) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that define which values the flag of `fields` takes."""
    value_type, _ = get_value_type(fields[0])
    if value_type is bool:
        is_off_by_default = all(field.default is False for field in fields)
        return {"action": "store_true" if is_off_by_default else _BooleanOnceAction}
    if all(map(is_repeatable, fields)):
        return {"action": "append", "metavar": "TEXT"}
    choices_by_field = [get_value_type(field)[1] for field in fields]
    if all(choices_by_field):
        return {"choices": list(dict.fromkeys(chain(*choices_by_field)))}
    return {"type": value_type, "metavar": _METAVARS[value_type]}


def _add_flag(group: Any, name: str, fields_by_method: Mapping[str, FieldInfo]) -> None:
    group.add_argument(
        format_flag(name),
        dest=SETTING_PREFIX + name,
        default=argparse.SUPPRESS,
        help=describe_setting(fields_by_method).replace("%", "%%"),
        **_build_value_arguments(list(fields_by_method.values())),
    )


def add_options(parser: argparse.ArgumentParser, options_class: type[Options]) -> None:
    """Adds a flag for each setting of `options_class`, grouped by the class or the method that declares it."""
    for title, settings in group_settings(options_class).items():
        group = parser.add_argument_group(title)
        for name, fields_by_method in settings.items():
            _add_flag(group, name, fields_by_method)


def get_explicit_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns only the settings that are on the command line."""
    return {
        key.removeprefix(SETTING_PREFIX): value
        for key, value in vars(arguments).items()
        if key.startswith(SETTING_PREFIX)
    }
