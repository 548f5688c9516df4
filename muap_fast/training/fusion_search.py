"""Selects the fusion layer of --method ma, by a short run for each of a few layers, compared on validation.

The layer affects only the joint view, which shares no weights with the other views. So only that view is trained and
scored, on the complete samples.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.batching.samples import Samples
from muap_fast.config.resolved import ScheduleConfig, TrainConfig
from muap_fast.engine.executor import Executor
from muap_fast.errors import ConfigError, Stopped
from muap_fast.evaluation.metrics import compute_weighted_scores
from muap_fast.evaluation.scenarios import get_selection_score
from muap_fast.inference.logits import compute_logits
from muap_fast.modalities.modality import Case
from muap_fast.runtime.console import logger
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.storage.run_files import CHECKPOINT, FUSION_SEARCH
from muap_fast.training.fingerprints import require_unchanged_inputs
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.job import Job
from muap_fast.training.scoring import Scorer
from muap_fast.training.startup import write_input_records
from muap_fast.training.step.loader import Loader
from muap_fast.training.step.schedule import Schedule
from muap_fast.training.trainer import Trainer, apply_stored_token_budget

MAX_CANDIDATES = 6
# The joint view has half of a complete sample's tokens. So at equal cost, a step of the search can take this many
# times as many complete samples as a step of the full run.
COMPLETE_SAMPLE_FACTOR = 2
# Has the keys "fingerprints", for the inputs, and "runs", for the finished short runs.
RECORD_FILE = Path(FUSION_SEARCH, "scores.json")

SearchRun = dict[str, Any]  # An element of `fusion_search` in metrics.json.


def needs_fusion_search(config: TrainConfig) -> bool:
    return "fusion_layer" in config.model.list_settings_to_search()


def validate_search_inputs(inputs: TrainingInputs) -> None:
    """Raises `ConfigError` if the run needs a search, but has no complete samples to train or to validate on."""
    if not needs_fusion_search(inputs.config):
        return
    for name, description in (("train", "training"), ("val", "labeled validation")):
        split = inputs.dataset.splits.get(name)
        if split is None or split.labels is None or Case.COMPLETE not in inputs.get_initial_missing_mask(name):
            raise ConfigError(
                f"the search for the fusion layer needs {description} samples with both a text and an image, and "
                "this run has none: give --fusion-layer"
            )


def list_candidate_layers(depth: int, total_steps: int) -> list[int]:
    """Returns evenly spaced layers from the first to the last. Each gets at least one of the `total_steps`."""
    return np.linspace(0, depth - 1, min(MAX_CANDIDATES, depth, total_steps)).round().astype(int).tolist()


def estimate_relative_cost(loader: Loader) -> float:
    """Returns the number of tokens that the search trains on, as a fraction of those of the full run."""
    sample_indices = np.arange(len(loader.samples))
    lengths = loader.executor.packer.get_sequence_lengths(loader.samples, sample_indices)  # [views, samples]
    joint_lengths = lengths[0]
    complete_fraction = (joint_lengths > 0).mean()
    return float(joint_lengths.sum() / lengths.sum() / max(1 / COMPLETE_SAMPLE_FACTOR, complete_fraction))


class _SubsetSchedule(Schedule):
    """A schedule of `total_steps` over the samples at `sample_indices`, with a separate warm-up and decay."""

    def __init__(
        self, config: ScheduleConfig, full_schedule: Schedule, sample_indices: np.ndarray, total_steps: int
    ) -> None:
        batch_fraction = min(1, COMPLETE_SAMPLE_FACTOR * len(sample_indices) / full_schedule.sample_count)
        batch_size = max(1, int(full_schedule.batch_size * batch_fraction))
        super().__init__(
            config.replace(batch_size=batch_size),
            len(sample_indices),
            alternates=False,
            strata=None if full_schedule.strata is None else full_schedule.strata[sample_indices],
            total_steps=total_steps,
        )
        self._sample_indices = sample_indices

    def get_sample_order(self, epoch: int) -> np.ndarray:
        return self._sample_indices[super().get_sample_order(epoch)]


def _score_complete_samples(executor: Executor, samples: Samples) -> dict[str, Any]:
    assert samples.targets is not None
    sample_indices = np.flatnonzero(samples.missing_mask == Case.COMPLETE)
    return compute_weighted_scores(compute_logits(executor, samples, sample_indices), samples.targets[sample_indices])


def _get_short_run_directory(job: Job, layer: int) -> Path:
    return job.output_directory / FUSION_SEARCH / f"layer-{layer}"


def _train_short_run(job: Job, layer: int, schedule: Schedule, fingerprints: dict[str, str]) -> SearchRun:
    """Trains or resumes the short run for `layer`, and then restores the trainables that it shares with the job."""
    config = job.inputs.config
    directory = _get_short_run_directory(job, layer)
    checkpoint_path = directory / CHECKPOINT
    checkpoint = job.distributed.run_on_main_and_broadcast(
        lambda: load_checkpoint(checkpoint_path) if checkpoint_path.exists() else None
    )
    model = job.executor.model.with_options(fusion_layer=layer)
    executor = apply_stored_token_budget(job.executor.with_model(model, trains_every_view=False), checkpoint, config)
    missing_mask = job.loader.samples.missing_mask
    loader = replace(job.loader, executor=executor, schedule=schedule, get_missing_mask=lambda _epoch: missing_mask)

    initial_tensors = model.trainables.copy_tensors()
    trainer = Trainer(loader, None, config.replace(profile=False), directory, fingerprints)
    if checkpoint:
        trainer.restore_checkpoint(checkpoint)
    trainer.train_until(schedule.total_steps)
    scores = job.distributed.run_on_main_and_broadcast(
        partial(_score_complete_samples, executor, job.scorers["val"].samples)
    )
    model.trainables.load_tensors(initial_tensors)
    return {
        "layer": layer,
        "steps": trainer.completed_steps,
        "training_seconds": trainer.training_seconds,
        "val": scores,
    }


def _format_search_run(search_run: SearchRun, metric: str) -> str:
    scores = search_run["val"]
    names = ["loss"] if metric == "loss" or scores[metric] is None else [metric, "loss"]
    values = ", ".join(f"{name} {scores[name]:.3f}" for name in names)
    return f"  layer {search_run['layer']}, validation {values} on complete samples (n={scores['samples']:,})"


def _complete_search(job: Job, finished_runs: list[SearchRun], fingerprints: dict[str, str]) -> list[SearchRun]:
    """Trains the short runs after `finished_runs`, recording each as it ends, and returns all of them."""
    full_schedule = job.loader.schedule
    layers = list_candidate_layers(job.executor.model.encoder.towers[0].depth, full_schedule.total_steps)
    step_count = full_schedule.total_steps // len(layers)
    complete_indices = np.flatnonzero(job.loader.samples.missing_mask == Case.COMPLETE)
    schedule = _SubsetSchedule(job.inputs.config.schedule, full_schedule, complete_indices, step_count)
    logger.info(
        f"Searching for the fusion layer, in {len(layers)} runs of {step_count:,} steps. --fusion-layer skips this."
    )
    search_runs = list(finished_runs)

    def save_record() -> None:
        write_json(job.output_directory / RECORD_FILE, {"fingerprints": fingerprints, "runs": search_runs})

    job.distributed.run_on_main_and_broadcast(save_record)
    for index, layer in enumerate(layers):
        if index >= len(finished_runs):
            search_runs.append(_train_short_run(job, layer, schedule, fingerprints))
            job.distributed.run_on_main_and_broadcast(save_record)
        if job.distributed.is_main:
            (_get_short_run_directory(job, layer) / CHECKPOINT).unlink(missing_ok=True)
        logger.info(_format_search_run(search_runs[index], job.inputs.selection_metric))
    return search_runs


def _select_layer(search_runs: list[SearchRun], metric: str) -> int:
    """The loss breaks ties. They are frequent in short runs, for example while no label's probability exceeds 0.5."""

    def get_sort_key(search_run: SearchRun) -> tuple[float, float]:
        return get_selection_score(search_run["val"], metric), get_selection_score(search_run["val"], "loss")

    return max(search_runs, key=get_sort_key)["layer"]


def _apply_fusion_layer(job: Job, layer: int) -> Job:
    executor = job.executor.with_model(job.executor.model.with_options(fusion_layer=layer))
    scorers = {
        name: Scorer(executor, scorer.samples, scorer.scenarios, job.distributed, scorer.folds)
        for name, scorer in job.scorers.items()
    }
    inputs = replace(job.inputs, config=job.inputs.config.replace(fusion_layer=layer))
    return replace(job, inputs=inputs, loader=replace(job.loader, executor=executor), scorers=scorers)


def resolve_fusion_layer(job: Job) -> tuple[Job, list[SearchRun]]:
    """Searches for the fusion layer if the config leaves it unset, and returns a job that has the selected layer.

    Also returns the short runs of the search, even if an earlier invocation finished it. Most runs have none.
    """
    record_path = job.output_directory / RECORD_FILE
    record: dict[str, Any] = job.distributed.run_on_main_and_broadcast(
        lambda: (
            read_json_object(record_path) if record_path.exists() else {"fingerprints": job.fingerprints, "runs": []}
        )
    )
    require_unchanged_inputs(record["fingerprints"], job.fingerprints, job.inputs.dataset, job.output_directory)
    if not needs_fusion_search(job.inputs.config):
        return job, record["runs"]
    write_input_records(job)  # --resume needs them if the search is interrupted.
    try:
        search_runs = _complete_search(job, record["runs"], record["fingerprints"])
    except Stopped as stopped:  # Its message names the short run's directory, which --resume does not accept.
        message = f"Stopped in the search for the fusion layer. Continue with --resume --output {job.output_directory}"
        raise Stopped(message, stopped.exit_status - 128) from None
    layer = _select_layer(search_runs, job.inputs.selection_metric)
    logger.info(f"Fusion layer: {layer}")
    return _apply_fusion_layer(job, layer), search_runs
