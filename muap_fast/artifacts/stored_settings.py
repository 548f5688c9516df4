"""Loads and saves a run's `settings.json`. Imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muap_fast.artifacts.format_version import FORMAT_VERSION, require_known_format
from muap_fast.artifacts.migrations.settings import migrate_settings
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ArtifactError, MuapError
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.storage.run_files import SETTINGS


@dataclass(frozen=True)
class StoredSettings:
    inheritable: dict[str, Any]  # the only values that a new run may inherit
    migrated: dict[str, Any]  # legacy values of the settings that the run predates

    @property
    def effective(self) -> dict[str, Any]:
        """The values that the run used, for resuming it and for reporting on it."""
        return self.inheritable | self.migrated


def remove_format_version(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Returns the settings among the `content` of the file at `path`. Raises if its format is unknown."""
    require_known_format(content.get("format_version", FORMAT_VERSION), path)
    return {name: value for name, value in content.items() if name != "format_version"}


def load_settings(path: Path, error_type: type[MuapError] = ArtifactError) -> StoredSettings:
    """Loads and migrates the settings file `path` of any format. The values are not validated.

    Raises `error_type` if the file doesn't hold a JSON object.
    """
    content = read_json_object(path, error_type)
    return StoredSettings(*migrate_settings(remove_format_version(content, path), "format_version" in content))


def get_migrated_names(run_directory: Path, settings: TrainOptions) -> list[str]:
    """Returns the names of the `settings` whose value is one that the migration of the run's file supplied."""
    path = run_directory / SETTINGS
    values = settings.to_saved_dict()
    migrated = load_settings(path).migrated if path.exists() else {}
    return [name for name, value in migrated.items() if values[name] == value]


def save_settings(run_directory: Path, settings: TrainOptions) -> None:
    """Omits migrated values, so that every load supplies them again and no new run inherits them."""
    migrated_names = get_migrated_names(run_directory, settings)
    inheritable = {name: value for name, value in settings.to_saved_dict().items() if name not in migrated_names}
    write_json(run_directory / SETTINGS, {"format_version": FORMAT_VERSION} | inheritable)
