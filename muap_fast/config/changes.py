"""Compares two sets of settings, for resuming, `--config`, `--init-from` and sweeps. Imports nothing heavy."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from muap_fast.config.base import format_flag


class SettingChange(NamedTuple):
    name: str
    previous: Any
    current: Any


def find_changed_settings(
    previous: Mapping[str, Any], current: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[SettingChange]:
    """Returns the settings of `current` whose value differs in `previous`, where an absent one counts as None."""
    return [
        SettingChange(name, previous.get(name), value)
        for name, value in current.items()
        if name not in ignored and value != previous.get(name)
    ]


def find_conflicting_overrides(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[SettingChange]:
    """Returns the `overrides` that contradict a setting in `stored`. An override of None contradicts nothing."""
    applicable = {name: value for name, value in overrides.items() if value is not None and name in stored}
    return find_changed_settings(stored, applicable, ignored)


def describe_changes(changes: Iterable[SettingChange]) -> str:
    """Returns text such as "--lr is 0.5, and was 0.01; --seed is 3, and was 0"."""

    def format_value(value: Any) -> str:
        return "unset" if value is None else str(value)

    return "; ".join(
        f"{format_flag(change.name)} is {format_value(change.current)}, and was {format_value(change.previous)}"
        for change in changes
    )
