"""Loads a study from a run, a sweep or a directory of runs."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from muap_fast.artifacts.stored_metrics import has_completed_steps, load_metrics
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.config.model import DEFAULT_METHOD, METHOD_OPTIONS, get_method_settings
from muap_fast.config.training import PERFORMANCE_SETTINGS, TrainOptions
from muap_fast.errors import ArtifactError, MuapError
from muap_fast.report.axes import label_runs
from muap_fast.report.results import VERSION_AXES, LabeledRun, RunResult, Study
from muap_fast.storage.run_files import METRICS, SETTINGS
from muap_fast.sweep.grid import Trial
from muap_fast.sweep.manifest import (
    ERROR_FILE,
    EVALUATION_FILE,
    MANIFEST_FILE,
    has_started,
    read_current_evaluation,
    read_manifest,
)


def _get_settings_key(labeled_run: LabeledRun) -> tuple[Any, ...]:
    """Returns a key that is equal for runs that must have the same result."""
    labels, run = labeled_run
    settings = run.settings | {"probe_fallback": run.has_probe_adapter}  # It matters only where it took effect.
    values = [(name, repr(value)) for name, value in sorted(settings.items()) if name not in PERFORMANCE_SETTINGS]
    return *values, run.metrics["steps"], *(labels.get(axis) for axis in VERSION_AXES)


def _find_repeated_runs(runs: list[RunResult]) -> dict[Path, Path]:
    """Maps the directory of each run that repeats another's settings and seed to that other run's directory.

    Runs in different cells of one grid don't count as repeats, even if their settings are equal.
    """

    def get_priority(labeled_run: LabeledRun) -> tuple[int, bool]:
        return len(labeled_run.run.trial.labels), bool(labeled_run.run.evaluation)

    first_by_settings: dict[tuple[Any, ...], RunResult] = {}
    first_by_cell: dict[tuple[Any, ...], RunResult] = {}
    repeats = {}
    for labeled_run in sorted(label_runs(runs), key=get_priority, reverse=True):
        labels, run = labeled_run
        first = first_by_settings.setdefault(_get_settings_key(labeled_run), run)
        if first.trial.labels.keys() == run.trial.labels.keys():
            first = first_by_cell.setdefault((*labels.values(), run.settings["seed"]), run)
        if first is not run:
            repeats[run.directory] = first.directory
    return repeats


def _describe_excluded_directories(directory: Path, included: Iterable[Path]) -> Iterator[str]:
    """Yields a notice for each subdirectory of `directory` that holds runs and is not `included`."""
    subdirectories = set()
    for file_name in (MANIFEST_FILE, SETTINGS):
        for path in (*directory.glob(f"*/{file_name}"), *directory.glob(f"*/*/{file_name}")):
            subdirectories.add(directory / path.relative_to(directory).parts[0])
    for path in sorted(subdirectories.difference(included)):
        yield f"{path.name} is not included. For its own report: muap report {shlex.quote(str(path))}"


def _load_run_settings(directory: Path) -> dict[str, Any]:
    """Validates the stored settings, except those of a custom method whose class this process hasn't imported."""
    stored = load_settings(directory / SETTINGS).effective
    known_names = set(TrainOptions.get_setting_owners())
    if str(stored.get("method", DEFAULT_METHOD)) not in METHOD_OPTIONS:
        known_names -= get_method_settings().keys()
    validated = TrainOptions(**{name: value for name, value in stored.items() if name in known_names}).to_saved_dict()
    return validated | {name: value for name, value in stored.items() if name not in known_names}


def _load_evaluation(directory: Path, notices: list[str]) -> dict[str, Any]:
    """Returns the run's `evaluation.json`, or an empty dict. If the file is unusable, appends why to `notices`."""
    if not (directory / EVALUATION_FILE).exists():
        return {}
    try:
        return read_current_evaluation(directory)
    except MuapError as error:
        notices.append(f"{directory.resolve().name}/{EVALUATION_FILE} is left out: {error}")
        return {}


def _load_result(directory: Path, trial: Trial | None, notices: list[str]) -> RunResult | None:
    """Returns None if the run in `directory` is unfinished. `trial` is None outside a sweep."""
    if not (directory / METRICS).exists():
        return None
    metrics = load_metrics(directory)
    if not has_completed_steps(metrics, trial.overrides.get("max_steps") if trial else None):
        return None
    settings = _load_run_settings(directory)
    if "fusion_search" in metrics:
        settings["fusion_layer"] = None  # The layer is a result, so seeds that selected other layers are averaged.
    if not settings.get("feature_column"):  # Reader version 3 differs from 2 only in how it reads those.
        settings["reader_version"] = min(settings["reader_version"], 2)
    return RunResult(directory, trial or Trial({}, settings), settings, metrics, _load_evaluation(directory, notices))


def _describe_problem(directory: Path, has_result: bool) -> str | None:
    """Returns why the run in `directory` failed or is unfinished, or None if it succeeded."""
    if (directory / ERROR_FILE).exists():
        cause = (directory / ERROR_FILE).read_text(encoding="utf-8", errors="replace").partition("\n")[0]
        return f"trained, but the sweep reported: {cause}" if has_result else f"failed: {cause}"
    if has_result:
        return None
    return "unfinished" if has_started(directory) else "not started"


def load_study(directory: Path) -> Study:
    """Loads the runs in `directory`. A run that fails to load is listed in `problems_by_run`, and raises nothing."""
    title = directory.resolve().name
    baseline = ""
    trials_by_directory: dict[Path, Trial | None]
    if has_started(directory):
        trials_by_directory = {directory: None}
    elif (directory / MANIFEST_FILE).exists():
        sweep = read_manifest(directory)
        title = sweep.title
        baseline = sweep.baseline
        trials_by_directory = {directory / trial.name: trial for trial in sweep.trials}
    else:
        trials_by_directory = {path.parent: None for path in sorted(directory.glob(f"*/{SETTINGS}"))}
    notices = list(_describe_excluded_directories(directory, trials_by_directory))
    if not trials_by_directory:
        raise ArtifactError("\n".join([f"{directory} is not a run, a sweep or a directory of runs", *notices]))

    runs = []
    problems_by_run = {}
    for run_directory, trial in trials_by_directory.items():
        run_name = run_directory.resolve().name
        try:
            run = _load_result(run_directory, trial, notices)
        except MuapError as error:
            problems_by_run[run_name] = f"unreadable: {error}"
            continue
        if run is not None:
            runs.append(run)
        if problem := _describe_problem(run_directory, has_result=run is not None):
            problems_by_run[run_name] = problem

    repeats = _find_repeated_runs(runs)
    for repeat, original in repeats.items():
        notices.append(f"{repeat.name} is left out: it repeats the settings and seed of {original.name}")
    labeled_runs = label_runs([run for run in runs if run.directory not in repeats])
    return Study(title, labeled_runs, problems_by_run, notices, baseline)
