"""Validates a sweep's trials before any run starts: each alone, and against the runs already in the directory."""

import inspect
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from muap_fast.artifacts.run_directory import MODEL_SETTINGS, RELOCATABLE_SETTINGS
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.backbones.pretrained import is_path
from muap_fast.config.changes import describe_changes, find_changed_settings
from muap_fast.config.data import SPLIT_NAMES
from muap_fast.config.resolve import apply_demo_defaults, build_options
from muap_fast.config.training import PERFORMANCE_SETTINGS, TrainOptions
from muap_fast.errors import ArtifactError, ConfigError, MuapError, OutputError
from muap_fast.model.methods import PromptMethod, get_method_class
from muap_fast.storage.run_files import SETTINGS
from muap_fast.sweep.grid import Sweep, Trial
from muap_fast.sweep.manifest import MANIFEST_FILE, has_started, read_manifest
from muap_fast.training.extra_modalities import resolve_extra_modalities
from muap_fast.training.init_from import inherit_adapter_settings
from muap_fast.training.lora_from import resolve_lora_from

_DUMMY_HIDDEN_SIZE = 8  # for constructing a method without loading the backbone


def _resolve_paths(overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns `overrides` with absolute paths, which must exist. Hub ids are left as they are."""
    resolved = dict(overrides)
    for name in RELOCATABLE_SETTINGS:
        if name in overrides and (name not in MODEL_SETTINGS or is_path(overrides[name])):
            path = Path(overrides[name]).expanduser().resolve()
            if not path.exists():
                raise ConfigError(f"{name} {overrides[name]} doesn't exist")
            resolved[name] = str(path)
    return resolved


def validate_trial(trial: Trial) -> Trial:
    """Returns `trial` with absolute paths and inherited settings. Raises if its method rejects the settings."""
    if "data" not in trial.overrides and trial.overrides.keys() & SPLIT_NAMES:
        raise ConfigError("a sweep needs --data, beside which --train, --val and --test replace a split")
    overrides = _resolve_paths(apply_demo_defaults(inherit_adapter_settings(resolve_lora_from(trial.overrides))))
    options = build_options(overrides)
    model_options = options.model
    try:
        resolve_extra_modalities(options)
        method_class = get_method_class(model_options.method)
        # A method with its own `build_method` needs the backbone. One that needs its real hidden size may fail here.
        if inspect.getattr_static(method_class, "build_method") is vars(PromptMethod)["build_method"]:
            with suppress(AssertionError, ArithmeticError, RuntimeError, ValueError):
                method_class(model_options, _DUMMY_HIDDEN_SIZE)
    except MuapError as error:
        raise ConfigError(f"{trial.name}: {error}") from None
    return replace(trial, overrides=overrides)


def _require_same_settings(trial: Trial, started_trial: Trial, run_directory: Path) -> None:
    """Raises if `trial` differs from the run of `started_trial` in a setting other than the seed."""
    # The manifest says which settings were left unset, and settings.json has the values that the run used.
    stored = TrainOptions.validate_individually(load_settings(run_directory / SETTINGS).effective)
    previous = build_options(started_trial.overrides).to_saved_dict()
    previous |= {name: stored.get(name) for name in started_trial.overrides | trial.overrides}
    current = build_options(trial.overrides | {"seed": started_trial.overrides["seed"]}).to_saved_dict()
    if changes := find_changed_settings(previous, current, ignored=PERFORMANCE_SETTINGS):
        raise ArtifactError(
            f"{run_directory} has other settings ({describe_changes(changes)}): choose another --output"
        )


def merge_started_trials(sweep: Sweep, sweep_directory: Path) -> Sweep:
    """Adds the trials that earlier invocations started, so that a sweep can be run in parts. Raises on a conflict."""
    has_manifest = (sweep_directory / MANIFEST_FILE).exists()
    stored_trials = read_manifest(sweep_directory).trials if has_manifest else []
    started_trials = {trial.name: trial for trial in stored_trials if has_started(sweep_directory / trial.name)}
    for trial in sweep.trials:
        run_directory = sweep_directory / trial.name
        if has_started(run_directory) and trial.name not in started_trials:
            raise OutputError(f"{run_directory} holds a run that this sweep didn't start: choose another --output")
        for name, started_trial in started_trials.items():
            # Runs with other seeds are compared too, because the report averages over them.
            if name == trial.name or started_trial.labels == trial.labels:
                _require_same_settings(trial, started_trial, sweep_directory / name)
    all_trials = started_trials | {trial.name: trial for trial in sweep.trials}
    return replace(sweep, trials=list(all_trials.values()))
