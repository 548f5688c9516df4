"""Expands a sweep file and the command line's overrides into trials. Imports nothing heavy."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from muap_fast.config.base import format_flag
from muap_fast.config.data import SOURCE_SETTINGS
from muap_fast.config.model import InapplicableSettingError
from muap_fast.config.presets import ENCODER_SETTINGS, PAPER_BACKBONE
from muap_fast.config.resolve import build_options, needs_paper_backbone
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError
from muap_fast.sweep.backbones import REGION_SETTINGS, assign_backbones
from muap_fast.sweep.sweep_file import Axis, SweepFile, get_declared_default, parse_sweep_file
from muap_fast.sweep.yaml_text import read_yaml

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
MAX_LABEL_LENGTH = 32  # in the name of a run directory
MAX_TRIAL_COUNT = 10_000


@dataclass(frozen=True)
class Trial:
    """One combination of a sweep's grid and seeds, which becomes one run."""

    labels: dict[str, str]  # by axis name, without the seed
    overrides: dict[str, Any]  # the settings that the sweep sets

    @property
    def name(self) -> str:
        """The name of the run directory, such as `method=muap-head,seed=0`."""
        components = []
        for axis_name, label in self.labels.items():
            slug = re.sub(r"[^\w.+]+", "-", label.lower()).strip("-")
            components.append(f"{axis_name}={slug[:MAX_LABEL_LENGTH]}")
        return ",".join([*components, f"seed={self.overrides['seed']}"])


@dataclass(frozen=True)
class Sweep:
    title: str
    trials: list[Trial]
    evaluate: dict[str, list[Any]] = field(default_factory=dict)  # `missing` and `missing_rate`, or neither
    exclusion_reasons: list[str] = field(default_factory=list)  # why some of the grid's combinations were dropped
    baseline: str = ""  # the label that the report compares the others with


def list_recipes() -> dict[str, Path]:
    """Returns the sweep files that ship with the package, by name."""
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))}


def find_baseline(name: str, labels: Mapping[str, Iterable[str]]) -> tuple[str, str]:
    """Returns the axis name and label that `name` (LABEL or AXIS=LABEL) selects among each axis's `labels`."""
    candidates = {f"{axis_name}={label}": (axis_name, label) for axis_name in labels for label in labels[axis_name]}
    for normalize in (str, str.casefold):  # A match in the same letter case takes precedence.
        matches = [
            qualified_label
            for qualified_label, (_, label) in candidates.items()
            if normalize(name) in (normalize(qualified_label), normalize(label))
        ]
        if len(matches) == 1:
            return candidates[matches[0]]
    if matches:
        raise ConfigError(f"the baseline {name!r} could be {' or '.join(map(repr, matches))}: give one of those")
    message = f"the baseline {name!r} is none of the runs' labels"
    if labels:
        listings = [f"{axis_name}: {', '.join(dict.fromkeys(labels[axis_name]))}" for axis_name in labels]
        message += f" ({'; '.join(listings)})"
    raise ConfigError(message)


def format_value(value: Any) -> str:
    """Formats a setting's value as a label."""
    if value is None:
        return "unset"
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value) or "''"


def _build_value_axis(name: str, values: Sequence[Any]) -> Axis:
    """Returns an axis that varies only the setting `name`. Paths are labeled by their last component, if unique."""
    labels = ["None" if value is None else format_value(value) for value in values]
    if name in ("data", "backbone", *ENCODER_SETTINGS) and len({Path(label).name for label in labels}) == len(labels):
        labels = [Path(label).name or label for label in labels]
    if len(set(labels)) < len(labels):
        raise ConfigError(f"{name} lists a value twice: {', '.join(labels)}")
    return {label: {name: value} for label, value in zip(labels, values, strict=True)}


def _get_setting_names(axis: Axis) -> set[str]:
    return {name for settings in axis.values() for name in settings}


def _build_axes(sweep_file: SweepFile) -> dict[str, Axis]:
    """Returns the file's axes, outermost first. The seed precedes the grid, so that a whole table exists early."""
    axes = {}
    if "data" in sweep_file.settings and "data" not in sweep_file.grid:
        axes["data"] = _build_value_axis("data", [sweep_file.settings["data"]])
    axes["seed"] = _build_value_axis("seed", sweep_file.seeds or [sweep_file.settings.get("seed", 0)])
    for name, choices in sweep_file.grid.items():
        axes[name] = _build_value_axis(name, choices) if isinstance(choices, list) else choices
    return axes


def _apply_backbones(
    axes: dict[str, Axis], flags: dict[str, Any], backbones: Sequence[str]
) -> tuple[dict[str, Axis], dict[str, Any], Sequence[str]]:
    """Returns the axes and flags with the command line's `backbones`, and the backbones that need a new axis."""
    axes = dict(axes)
    for axis_name, axis in axes.items():
        if assigned_axis := assign_backbones(axis, backbones, flags):
            axes[axis_name] = assigned_axis
            flags = {name: value for name, value in flags.items() if name not in REGION_SETTINGS}
            backbones = ()
    if len(backbones) == 1:
        return axes, flags | {"backbone": backbones[0]}, ()
    return axes, flags, backbones


def _replace_axes(axes: dict[str, Axis], values_by_setting: Mapping[str, Sequence[Any]]) -> dict[str, Axis]:
    """Gives each setting that has values an outermost axis, which replaces the file's axis of that name."""
    new_axes = {name: _build_value_axis(name, values) for name, values in values_by_setting.items() if values}
    return new_axes | {name: axis for name, axis in axes.items() if name not in new_axes}


def _require_disjoint_axes(axes: dict[str, Axis]) -> None:
    axis_counts = Counter(name for axis in axes.values() for name in _get_setting_names(axis))
    for name, axis_count in axis_counts.items():
        if axis_count > 1:
            raise ConfigError(f"{name} is set by two axes of the grid")


def _apply_flags(axes: dict[str, Axis], common_settings: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Axis]:
    """A flag replaces an axis of values. It filters labeled groups, because overriding would falsify their labels."""
    axes = dict(axes)
    for (name, value), axis_name in product(flags.items(), axes):
        axis = axes[axis_name]
        is_value_axis = name == axis_name and all(settings.keys() == {name} for settings in axis.values())
        if is_value_axis:
            axes[axis_name] = _build_value_axis(name, [value])
        elif name in _get_setting_names(axis):
            default = common_settings.get(name, get_declared_default(name))
            axes[axis_name] = {label: group for label, group in axis.items() if group.get(name, default) == value}
            if not axes[axis_name]:
                raise ConfigError(f"{format_flag(name)} {value} matches no {axis_name} of: {', '.join(axis)}")
    return axes


def _build_trial(axes: dict[str, Axis], labels: dict[str, str], common_settings: dict[str, Any]) -> Trial:
    settings = dict(common_settings)
    for axis_name, label in labels.items():
        settings |= axes[axis_name][label]
    return Trial(
        labels={axis_name: label for axis_name, label in labels.items() if axis_name != "seed"},
        overrides={name: value for name, value in settings.items() if value is not None},
    )


def _build_trials(axes: dict[str, Axis], common_settings: dict[str, Any]) -> tuple[list[Trial], list[str]]:
    """Returns the valid combinations, and the reasons for excluding those that set another method's setting."""
    trial_count = math.prod(map(len, axes.values()))
    if trial_count > MAX_TRIAL_COUNT:
        sizes = " x ".join(f"{len(axis):,} {name}" for name, axis in axes.items() if len(axis) > 1)
        raise ConfigError(f"the grid has {trial_count:,} runs ({sizes}), and the limit is {MAX_TRIAL_COUNT:,}")
    trials_by_name: dict[str, Trial] = {}
    exclusion_reasons = []
    for labels in product(*axes.values()):
        trial = _build_trial(axes, dict(zip(axes, labels, strict=True)), common_settings)
        try:
            build_options(trial.overrides)
        except InapplicableSettingError as error:
            exclusion_reasons.append(str(error))
            continue
        except ConfigError as error:
            raise ConfigError(f"{trial.name}: {error}") from None
        if trial.name in trials_by_name:
            raise ConfigError(
                f"two runs would share the directory {trial.name}: "
                f"their labels must differ in the letters or digits of the first {MAX_LABEL_LENGTH} characters"
            )
        trials_by_name[trial.name] = trial
    if not trials_by_name:
        raise ConfigError(exclusion_reasons[0])
    return list(trials_by_name.values()), list(dict.fromkeys(exclusion_reasons))


def _share_default_backbone(trials: list[Trial]) -> list[Trial]:
    """If one trial defaults to the papers' backbone because of its settings, all do, so that they are comparable."""

    def has_default_backbone(trial: Trial) -> bool:
        has_data = any(trial.overrides.get(name) for name in SOURCE_SETTINGS)
        return has_data and not any(trial.overrides.get(name) for name in ("backbone", *ENCODER_SETTINGS, "init_from"))

    defaulted_trials = filter(has_default_backbone, trials)
    if not any(needs_paper_backbone(build_options(trial.overrides).model) for trial in defaulted_trials):
        return trials
    return [
        replace(trial, overrides=trial.overrides | {"backbone": PAPER_BACKBONE})
        if has_default_backbone(trial)
        else trial
        for trial in trials
    ]


def _share_default_method(trials: list[Trial]) -> list[Trial]:
    """MuAP takes no extra modalities. If a trial that names no method has some, all such trials train `auto`."""
    new_trials = [trial for trial in trials if not trial.overrides.get("init_from")]  # An adapter names its method.
    options_by_name = {trial.name: build_options(trial.overrides) for trial in new_trials}
    defaulted_names = {name for name, options in options_by_name.items() if options.invocation.has_default_method}
    if not any(options_by_name[name].dataset.has_extra_modalities for name in defaulted_names):
        return trials
    return [
        replace(trial, overrides=trial.overrides | {"method": "auto"}) if trial.name in defaulted_names else trial
        for trial in trials
    ]


def _expand_sweep(
    sweep_file: SweepFile, flags: dict[str, Any], data: Sequence[str], seeds: Sequence[int], backbones: Sequence[str]
) -> Sweep:
    axes, flags, backbones = _apply_backbones(_build_axes(sweep_file), flags, backbones)
    axes = _replace_axes(axes, {"data": data, "seed": seeds, "backbone": backbones})
    _require_disjoint_axes(axes)
    if sweep_file.baseline:  # checked before the flags filter the groups, because a sweep may be run in parts
        find_baseline(sweep_file.baseline, {name: axis for name, axis in axes.items() if name != "seed"})
    axes = _apply_flags(axes, sweep_file.settings, flags)
    common_settings = dict(sweep_file.settings)
    if all(map(flags.get, ENCODER_SETTINGS)):  # Together they override the file's backbone.
        common_settings.pop("backbone", None)
    trials, exclusion_reasons = _build_trials(axes, common_settings | flags)
    if sweep_file.needs is not None and not all("data" in trial.overrides for trial in trials):
        raise ConfigError(f"--data is needed: {sweep_file.needs}")
    evaluate = sweep_file.evaluate.model_dump() if sweep_file.evaluate else {}
    trials = _share_default_backbone(_share_default_method(trials))
    return Sweep(sweep_file.title, trials, evaluate, exclusion_reasons, sweep_file.baseline)


def read_sweep(
    name: str,
    flags: Mapping[str, Any] | None = None,
    data: Sequence[str] = (),
    seeds: Sequence[int] = (),
    backbones: Sequence[str] = (),
) -> Sweep:
    """Reads the sweep file or recipe `name`. The other arguments come from the command line, and override the file."""
    path = Path(name).expanduser()
    if not path.is_file():
        recipes = list_recipes()
        if name not in recipes:
            raise ConfigError(f"{name} is neither a file nor one of the recipes: {', '.join(recipes)}")
        path = recipes[name]
    validated_flags = TrainOptions.validate_individually(flags or {})
    content = read_yaml(path)
    try:
        sweep = _expand_sweep(parse_sweep_file(content), validated_flags, data, seeds, backbones)
    except ConfigError as error:
        single_line = " ".join(str(error).split())
        raise ConfigError(f"{name}: {single_line}") from None
    return replace(sweep, title=sweep.title or path.stem)
