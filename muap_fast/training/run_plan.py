"""Merges the user's settings with those of `--config`, `--init-from` or a resumed run, and chooses the directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muap_fast.artifacts.migrations.settings import get_legacy_method_settings
from muap_fast.artifacts.run_directory import (
    RELOCATABLE_SETTINGS,
    RunPlan,
    create_default_directory,
    find_last_run_directory,
    load_resume_settings,
    read_settings_bytes,
    require_resumable,
    require_unused,
)
from muap_fast.artifacts.stored_settings import load_settings, remove_format_version
from muap_fast.config.changes import describe_changes, find_conflicting_overrides
from muap_fast.config.data import DatasetOptions, resolve_path
from muap_fast.config.resolve import (
    apply_demo_defaults,
    build_options,
    merge_overrides,
    merge_resumed_settings,
    resolve_probe_fallback,
)
from muap_fast.config.training import PERFORMANCE_SETTINGS, InvocationOptions, TrainOptions
from muap_fast.errors import ConfigError
from muap_fast.storage.files import require_writable
from muap_fast.storage.run_files import SETTINGS
from muap_fast.training.init_from import inherit_adapter_settings
from muap_fast.training.lora_from import resolve_lora_from

CHANGEABLE_ON_RESUME = (
    *RELOCATABLE_SETTINGS,
    *PERFORMANCE_SETTINGS,
    "check_files",
    "check_quotes",
    "probe_fallback",
    "target_precision",
)


def _apply_config_file(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the validated `overrides`, on top of the settings in the file that their `config` names."""
    if "format_version" in overrides:  # The call is train(**json.load(settings_file)).
        overrides = get_legacy_method_settings(overrides) | remove_format_version(overrides, Path(SETTINGS))
    overrides = resolve_probe_fallback(TrainOptions.validate_individually(overrides))
    if overrides.get("config") is None:
        return dict(overrides)
    config_path = Path(overrides["config"]).expanduser()
    file_settings = resolve_probe_fallback(load_settings(config_path, ConfigError).inheritable)
    return TrainOptions.validate_individually(merge_overrides(file_settings, overrides))


def _choose_directory(overrides: Mapping[str, Any]) -> Path:
    if overrides.get("output") is not None:
        return Path(overrides["output"]).expanduser()
    data_source = DatasetOptions.from_known_settings(overrides).source
    if overrides.get("resume"):
        return find_last_run_directory(data_source)
    return create_default_directory(data_source)


def _merge_with_stored_settings(overrides: Mapping[str, Any], directory: Path) -> TrainOptions:
    """Returns the settings for resuming the run in `directory`. Raises if `overrides` contradict them."""
    stored = load_resume_settings(directory)
    if overrides.get("init_from") and resolve_path(overrides["init_from"]) == stored["init_from"]:
        overrides = {**overrides, "init_from": None}  # the same adapter, possibly by a relative path
    if conflicts := find_conflicting_overrides(stored, overrides, ignored=CHANGEABLE_ON_RESUME):
        raise ConfigError(f"can't resume {directory} with other settings: {describe_changes(conflicts)}")
    return TrainOptions(**merge_resumed_settings(stored, overrides))


def _require_data_to_start(overrides: Mapping[str, Any], directory: Path) -> None:
    """Raises for a command that can only have meant to continue a run, and would otherwise train the demo."""
    has_data = DatasetOptions.from_known_settings(overrides).source is not None
    has_run_settings = not overrides.keys() <= {*CHANGEABLE_ON_RESUME, *InvocationOptions.model_fields}
    if overrides.get("output") is not None and not (has_data or has_run_settings):
        raise ConfigError(
            f"{directory} has no run to resume. A run that stops before its first step stores no settings: "
            "repeat its whole command, which reuses the features that it cached"
        )


def plan_run(overrides: Mapping[str, Any]) -> RunPlan:
    """Plans a run with the user's `overrides`. Writes no file, so a run that fails on its data blocks no later one."""
    overrides = resolve_lora_from(_apply_config_file(overrides))
    may_resume = overrides.get("resume")
    if not may_resume:
        overrides = inherit_adapter_settings(overrides)
        build_options(overrides)  # Invalid settings raise before a directory is created.
    directory = _choose_directory(overrides)
    require_writable(directory)

    if may_resume:
        stored_settings_bytes = read_settings_bytes(directory)
        if stored_settings_bytes is not None:
            require_resumable(directory)
            return RunPlan(directory, _merge_with_stored_settings(overrides, directory), stored_settings_bytes)
        _require_data_to_start(overrides, directory)
        overrides = inherit_adapter_settings(overrides)

    options = build_options(apply_demo_defaults(overrides))
    require_unused(directory)
    return RunPlan(directory, options)
