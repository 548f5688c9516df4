"""Loads and saves a run's `metrics.json`. Imports nothing heavy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from muap_fast.artifacts.metrics_schema import RunMetrics
from muap_fast.artifacts.migrations.metrics import migrate_metrics
from muap_fast.artifacts.validation import describe_validation_error
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.storage.outputs import write_output
from muap_fast.storage.run_files import METRICS


def load_metrics(run_directory: Path) -> dict[str, Any]:
    """Returns the metrics of a run of any release, migrated to the schema `RunMetrics` and validated.

    Keys that the schema lacks are kept, so that a later release can add some.
    """
    path = run_directory / METRICS
    metrics = migrate_metrics(read_json_object(path), run_directory)
    try:
        RunMetrics.model_validate(metrics)
    except ValidationError as error:
        raise ArtifactError(f"{path} is corrupt: {describe_validation_error(error)}") from error
    return metrics


def save_metrics(run_directory: Path, metrics: dict[str, Any]) -> None:
    """Writes `metrics`, which marks `run_directory` as complete.

    A key or value that `RunMetrics` doesn't declare is a programming error, and raises pydantic's ValidationError.
    """
    RunMetrics.model_validate(metrics, extra="forbid")
    with write_output(run_directory / METRICS, "train") as partial_path:
        write_json(partial_path, metrics)


def has_completed_steps(metrics: Mapping[str, Any], max_steps: int | None = None) -> bool:
    """Returns whether the run behind `metrics` has completed its schedule, or at least `max_steps` steps."""
    if max_steps is not None and metrics["steps"] >= max_steps:
        return True
    return metrics["steps"] >= metrics["total_steps"]
