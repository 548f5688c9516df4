"""Chooses a report's axes, and gives each run its label on each. Runs with equal labels are averaged as seeds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from muap_fast.config.model import get_method_settings
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.config.training import MUAP_PHASE_SETTINGS, PERFORMANCE_SETTINGS
from muap_fast.report.paths import shorten_paths
from muap_fast.report.published import (
    METHOD_TITLES,
    PLACEMENT_SETTINGS,
    PROMPT_METHODS,
    format_method,
    is_region_backbone_label,
)
from muap_fast.report.results import VERSION_AXES, AxisLabels, LabeledRun, RunResult
from muap_fast.sweep.grid import format_value

# The method's label shows the effect of `probe_fallback`.
NON_AXIS_SETTINGS = ("seed", "probe_fallback", *PERFORMANCE_SETTINGS)
BACKBONE_SETTINGS = ("backbone", "resnet", "region_features")
# These become axes where they vary, even if no sweep sets them. `reader_version` implies other legacy settings.
ALWAYS_CHECKED_SETTINGS = ("data", "backbone", *ENCODER_SETTINGS, "method", "reader_version")
SEED_DEPENDENT_SETTINGS = ("max_text_len",)  # Its default depends on the training split, which the seed may select.


def _format_setting(run: RunResult, name: str) -> str:
    return format_method(run.settings) if name == "method" else format_value(run.settings.get(name))


def _get_label(run: RunResult, axis: str) -> str:
    if axis == "stopped":
        return f"early, at step {run.metrics['steps']}" if run.stopped_early else "at the end"
    if axis in VERSION_AXES:
        return run.get_version(axis) or "unknown"
    return run.trial.labels.get(axis, _format_setting(run, axis))


def _is_varying_within(runs: Iterable[RunResult], axes: Sequence[str], name: str) -> bool:
    """Returns whether any `runs` with the same labels on `axes` differ in the setting `name`."""
    values_by_labels = defaultdict(set)
    for run in runs:
        labels = tuple(_get_label(run, axis) for axis in axes)
        values_by_labels[labels].add(_format_setting(run, name))
    return any(len(values) > 1 for values in values_by_labels.values())


def _is_unlabeled_input(run: RunResult, name: str) -> bool:
    """Returns whether the setting `name` affects the score of `run`, and its method's label doesn't imply the value."""
    method = run.settings["method"]
    if name in get_method_settings() and name not in run.settings:  # It is another method's setting.
        return False
    if name in BACKBONE_SETTINGS and run.uses_regions:
        return not any(map(is_region_backbone_label, run.trial.labels.values()))
    if method not in METHOD_TITLES:
        return True
    if name in MUAP_PHASE_SETTINGS:
        return method == "muap"
    if name in (*PLACEMENT_SETTINGS, "prompt_init"):
        return method in PROMPT_METHODS
    return name not in get_method_settings()


def _select_affected_runs(runs: Iterable[RunResult], name: str) -> list[RunResult]:
    return [run for run in runs if _is_unlabeled_input(run, name)]


def _has_several_versions(runs: Iterable[RunResult], axis: str) -> bool:
    """Returns whether `runs` that read the same paths in the same way have different versions on `axis`."""
    versions_by_settings = defaultdict(set)
    for run in runs:
        settings = tuple(run.settings[name] for name in VERSION_AXES[axis].setting_names)
        versions_by_settings[settings].add(run.get_version(axis))
    return any(len(versions - {None}) > 1 for versions in versions_by_settings.values())


def _find_method_axes(runs: Sequence[RunResult], sweep_axes: Sequence[str]) -> list[str]:
    """Returns those of `sweep_axes` that determine the method, which a sweep may list under another name."""
    if "method" in sweep_axes or not _is_varying_within(runs, [], "method"):
        return ["method"]
    candidates = [axis for axis in sweep_axes if axis not in ("data", "backbone", *ENCODER_SETTINGS)]
    return [axis for axis in candidates if not _is_varying_within(runs, [axis], "method")]


def _needs_axis(runs: Sequence[RunResult], name: str, axes: Sequence[str], method_axes: Sequence[str]) -> bool:
    """Returns whether, under `axes`, the effect of the setting `name` would be attributed to the seed or the method."""
    if name == "method":
        return _is_varying_within(runs, [axis for axis in axes if axis in method_axes], name)
    other_axes = [axis for axis in axes if axis not in (*method_axes, "method")]
    if _is_varying_within(_select_affected_runs(runs, name), other_axes, name):
        return True
    # Until the method is an axis, runs of different methods may still have the same labels.
    return _is_varying_within(runs, [*axes, "method"], name)


def _find_varying_defaults(runs: Sequence[RunResult], axes: Sequence[str]) -> list[str]:
    """Returns the settings that differ between runs with equal labels: their default depends on release or device."""
    excluded_names = {*NON_AXIS_SETTINGS, *SEED_DEPENDENT_SETTINGS, *axes}
    if not any(run.is_multilabel for run in runs):
        excluded_names.add("fit_thresholds")
    if not any(run.scores.get("unseen_labels") for run in runs):
        excluded_names.add("score_unseen_labels")
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in excluded_names)
    return [name for name in names if _is_varying_within(runs, [*axes, "method"], name)]


def _choose_axes(runs: Sequence[RunResult]) -> list[str]:
    """Returns the sweep's axes that vary among `runs`, and every setting that `_needs_axis`."""
    sweep_axes = dict.fromkeys(axis for run in runs for axis in run.trial.labels)
    axes = [axis for axis in sweep_axes if len({_get_label(run, axis) for run in runs}) > 1]
    method_axes = _find_method_axes(runs, axes)
    # A setting that no run overrides has its default, which follows from the overrides.
    overridden_names = [name for run in runs for name in run.settings if name in run.trial.overrides]
    for name in dict.fromkeys([*ALWAYS_CHECKED_SETTINGS, *overridden_names]):
        if name not in (*NON_AXIS_SETTINGS, *axes) and _needs_axis(runs, name, axes, method_axes):
            axes.append(name)
    axes += _find_varying_defaults(runs, axes)
    if "method" not in axes and (not axes or any(run.has_probe_adapter for run in runs)):
        axes.append("method")

    leading_axes = ["stopped"] if any(run.stopped_early for run in runs) else []
    leading_axes += [axis for axis in VERSION_AXES if _has_several_versions(runs, axis)]
    return leading_axes + axes


def _relabel_probe_adapters(labeled_runs: Sequence[LabeledRun]) -> list[LabeledRun]:
    """Changes the method's label in each cell in which the probe replaced the prompts of some run.

    The cell keeps all its runs, since the mean of only those seeds whose prompts beat the probe would be too high.
    """

    def get_cell_key(labels: AxisLabels, run: RunResult) -> tuple[object, ...]:
        return run.settings["probe_fallback"], *labels.values()

    is_probe_by_cell = defaultdict(list)
    for labels, run in labeled_runs:
        is_probe_by_cell[get_cell_key(labels, run)].append(run.has_probe_adapter)

    relabeled_runs = []
    for labels, run in labeled_runs:
        is_probe = is_probe_by_cell[get_cell_key(labels, run)]
        new_labels = dict(labels)
        if all(is_probe):
            new_labels["method"] = f"Probe, in place of {labels['method']}"
        elif any(is_probe):
            new_labels["method"] = f"Probe or {labels['method']}"
        relabeled_runs.append(LabeledRun(new_labels, run))
    return relabeled_runs


def label_runs(runs: Sequence[RunResult]) -> list[LabeledRun]:
    """Returns `runs` in order, each with its label on every axis."""
    labeled_runs = [LabeledRun({}, run) for run in runs]
    for axis in _choose_axes(runs):
        short_labels = shorten_paths([_get_label(run, axis) for run in runs])
        for labels, run in labeled_runs:
            labels[axis] = short_labels[_get_label(run, axis)]
    return _relabel_probe_adapters(labeled_runs)


def find_implied_settings(runs: Sequence[RunResult], axes: Sequence[str]) -> list[str]:
    """Returns the settings that differ between `runs` but aren't in `axes`, since they change together with one."""
    excluded_names = {*NON_AXIS_SETTINGS, *axes, "method"}
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in excluded_names)
    return [name for name in names if _is_varying_within(_select_affected_runs(runs, name), [], name)]
