"""Reads and writes `sweep.json`, and reads the state of a sweep's runs from their files. Imports nothing heavy."""

import hashlib
from pathlib import Path
from typing import Any

from muap_fast.artifacts.stored_metrics import has_completed_steps, load_metrics
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.config.data import SOURCE_SETTINGS, resolve_path
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.storage.run_files import ADAPTER_TENSORS, DEMO, SETTINGS
from muap_fast.sweep.grid import Sweep, Trial

MANIFEST_FILE = "sweep.json"
EVALUATION_FILE = "evaluation.json"
ERROR_FILE = "error.txt"
FORMAT_VERSION = 1


def read_manifest(sweep_directory: Path) -> Sweep:
    path = sweep_directory / MANIFEST_FILE
    content = read_json_object(path)
    try:
        if content["sweep_format"] == FORMAT_VERSION:
            trials = [Trial(entry["labels"], entry["given"]) for entry in content["points"]]
            return Sweep(content["title"], trials, content["evaluate"], baseline=content.get("baseline", ""))
    except (KeyError, TypeError):
        pass
    raise ArtifactError(f"{path} wasn't written by this release's `muap sweep`")


def write_manifest(sweep_directory: Path, sweep: Sweep) -> None:
    content = {
        "sweep_format": FORMAT_VERSION,
        "title": sweep.title,
        "points": [{"labels": trial.labels, "given": trial.overrides} for trial in sweep.trials],
        "evaluate": sweep.evaluate,
        "left_out": sweep.exclusion_reasons,
        "baseline": sweep.baseline,
    }
    write_json(sweep_directory / MANIFEST_FILE, content)


def has_started(run_directory: Path) -> bool:
    return (run_directory / SETTINGS).exists()


def read_completed_metrics(run_directory: Path, max_steps: int | None = None) -> dict[str, Any] | None:
    """Returns the run's `metrics.json` if the run has taken all its steps, or at least `max_steps`."""
    try:
        metrics = load_metrics(run_directory)
    except ArtifactError:
        return None
    return metrics if has_completed_steps(metrics, max_steps) else None


def read_recorded_fingerprints(run_directory: Path) -> dict[str, str]:
    """Returns the fingerprints in `metrics.json`. They are empty if the file is absent or its format has none."""
    metrics = read_completed_metrics(run_directory, max_steps=0) or {}
    return dict(metrics.get("fingerprints", {}))


def _get_data_path(run_directory: Path, split_name: str) -> str:
    """Returns the path that the run read the split `split_name` from."""
    settings = load_settings(run_directory / SETTINGS).effective
    for name in (split_name, *SOURCE_SETTINGS):
        if settings.get(name):
            return resolve_path(settings[name])
    return resolve_path(str(run_directory / DEMO / "data"))


def read_current_evaluation(run_directory: Path) -> dict[str, Any]:
    """Returns the run's `evaluation.json`. Raises unless it scores the current adapter on the run's data."""
    evaluation = read_json_object(run_directory / EVALUATION_FILE)
    adapter_path = run_directory / ADAPTER_TENSORS
    if (
        not adapter_path.is_file()
        or evaluation.get("adapter_sha256") != hashlib.sha256(adapter_path.read_bytes()).hexdigest()
    ):
        raise ArtifactError("it doesn't score the run's present adapter")
    split_name = str(evaluation.get("split"))
    data_path = _get_data_path(run_directory, split_name)
    if evaluation.get("data") != data_path:
        raise ArtifactError(f"it scores other data than {data_path}")
    run_fingerprint = read_recorded_fingerprints(run_directory).get(f"{split_name} split")
    if run_fingerprint and evaluation.get("fingerprint", run_fingerprint) != run_fingerprint:
        raise ArtifactError(f"it scores another version of {data_path} than the run did")
    return evaluation
