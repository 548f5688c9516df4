"""`--report-to`: callbacks that send a run's settings and scalars to an experiment tracker, and none of its files."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from muap_fast.errors import DeviceError
from muap_fast.storage.files import read_untrusted_json, write_json
from muap_fast.storage.outputs import DIGEST_DIRECTORY
from muap_fast.training.monitoring.callbacks import Callback
from muap_fast.training.monitoring.log import get_step_scalars

MLFLOW_ID_TAG = "muap.run_id"
DEFAULT_WANDB_PROJECT = "muap-fast"


def _resolve_run_id(run_directory: Path, tracker_name: str, is_resumed: bool) -> str:
    """Returns the id that the run had in the tracker before it was resumed, or else stores a new one."""
    path = run_directory / DIGEST_DIRECTORY / f"{tracker_name}.json"
    if is_resumed and (stored_id := read_untrusted_json(path).get("id")):
        return UUID(str(stored_id)).hex  # The id becomes part of a query and of a path.
    run_id = uuid4().hex
    write_json(path, {"id": run_id})
    return run_id


def get_final_scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns the overall scores in `metrics`, under names such as final/test/accuracy."""
    return {
        f"final/{section}/{name}": value
        for section in ("estimate", "val", "test")
        for name, value in metrics.get(section, {}).items()
        if isinstance(value, float)
    }


class MlflowTracker(Callback):
    """Logs to MLflow's current tracking URI and experiment. If the caller has an active run, this one is its child."""

    def __init__(self) -> None:
        import mlflow

        self._mlflow = mlflow

    def on_run_start(self, run_directory: Path, settings: dict[str, Any], is_resumed: bool) -> None:
        mlflow = self._mlflow
        run_id = _resolve_run_id(run_directory, "mlflow", is_resumed)
        earlier_runs = mlflow.search_runs(filter_string=f"tags.`{MLFLOW_ID_TAG}` = '{run_id}'", output_format="list")
        is_nested = mlflow.active_run() is not None
        if earlier_runs:  # MLflow refuses to change a run's parameters.
            mlflow.start_run(earlier_runs[0].info.run_id, nested=is_nested)
        else:
            mlflow.start_run(run_name=run_directory.resolve().name, nested=is_nested, tags={MLFLOW_ID_TAG: run_id})
            mlflow.log_params(settings)

    def on_step(self, record: dict[str, Any]) -> None:
        self._mlflow.log_metrics(get_step_scalars(record), record["step"], synchronous=False)

    def _end_run(self, status: str) -> None:
        self._mlflow.flush_async_logging()
        self._mlflow.end_run(status)

    def on_run_end(self, metrics: dict[str, Any]) -> None:
        self._mlflow.log_metrics(get_final_scalars(metrics), metrics["steps"])
        self._end_run("FINISHED")

    def on_run_error(self, error: BaseException) -> None:
        self._end_run("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")


class WandbTracker(Callback):
    """Logs to a Weights & Biases run of its own, which the WANDB_ environment variables configure."""

    def on_run_start(self, run_directory: Path, settings: dict[str, Any], is_resumed: bool) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", DEFAULT_WANDB_PROJECT),
            name=os.environ.get("WANDB_NAME", run_directory.resolve().name),
            id=_resolve_run_id(run_directory, "wandb", is_resumed),
            resume="allow",
            reinit="create_new",
            config=settings,
            # By default wandb uploads the console's output, which can quote the rows of the data.
            settings=wandb.Settings(console="off"),
        )
        # A resumed run may repeat steps, which wandb's own step counter would drop.
        self._run.define_metric("*", step_metric="step")

    def on_step(self, record: dict[str, Any]) -> None:
        self._run.log(get_step_scalars(record) | {"step": record["step"]})

    def on_run_end(self, metrics: dict[str, Any]) -> None:
        self._run.summary.update(get_final_scalars(metrics))
        self._run.finish()

    def on_run_error(self, error: BaseException) -> None:
        self._run.finish(exit_code=1)


_TRACKER_CLASSES: dict[str, type[Callback]] = {"mlflow": MlflowTracker, "wandb": WandbTracker}


def create_trackers(names: Sequence[str]) -> list[Callback]:
    """Returns a callback for each of `names`, which is also the name of its package and of its extra."""
    for name in names:
        if not find_spec(name):
            raise DeviceError(f"--report-to needs the package {name}: pip install 'muap-fast[{name}]'")
    return [_TRACKER_CLASSES[name]() for name in names]
