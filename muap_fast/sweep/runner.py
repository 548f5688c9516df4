"""Runs a sweep: validates it, estimates its duration, and distributes the pending runs over workers."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from muap_fast.artifacts.run_directory import RELOCATABLE_SETTINGS, acquire_lock
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.config.resolve import build_options, expand_missing_specs
from muap_fast.errors import ArtifactError, DeviceError, OutputError, Stopped
from muap_fast.runtime.console import logger
from muap_fast.runtime.launch import get_launch_environment
from muap_fast.storage.files import write_text
from muap_fast.storage.outputs import remove_output, rename_if_protected, write_output
from muap_fast.sweep.duration import estimate_duration
from muap_fast.sweep.grid import Sweep, Trial
from muap_fast.sweep.jobs import RunJob
from muap_fast.sweep.manifest import ERROR_FILE, has_started, write_manifest
from muap_fast.sweep.validation import merge_started_trials, validate_trial
from muap_fast.sweep.workers import JobFailure, WorkerPool
from muap_fast.training import demo
from muap_fast.training.monitoring.stopping import collect_stop_signals

LOCK_FILE = ".sweep.lock"


def _build_jobs(sweep: Sweep, sweep_directory: Path) -> list[RunJob]:
    """Returns a job for each trial, grouped by backbone and then by dataset: a worker caches only the last of each."""
    missing_specs = []
    if sweep.evaluate:
        missing_specs = expand_missing_specs(sweep.evaluate["missing"], sweep.evaluate["missing_rate"], {})
    jobs_by_backbone: dict[Any, dict[Any, list[RunJob]]] = defaultdict(lambda: defaultdict(list))
    for trial in sweep.trials:
        overrides = trial.overrides
        if "data" not in overrides:  # All runs share one copy of the demo.
            data_directory, backbone_directory = demo.write_demo(sweep_directory.resolve() / "demo")
            if not any(overrides.get(name) for name in ENCODER_SETTINGS):
                overrides = {"backbone": str(backbone_directory)} | overrides
            overrides = {"data": str(data_directory)} | overrides
        options = build_options(overrides)
        backbone_key = options.backbone, options.text_backbone, options.image_backbone, options.compute.precision
        dataset_key = options.dataset, options.model.get_image_options()
        job = RunJob(sweep_directory / trial.name, overrides, missing_specs)
        jobs_by_backbone[backbone_key][dataset_key].append(job)
    return [job for jobs_by_dataset in jobs_by_backbone.values() for jobs in jobs_by_dataset.values() for job in jobs]


def _get_input_paths(trial: Trial) -> tuple[str | None, ...]:
    return tuple(trial.overrides.get(name) for name in RELOCATABLE_SETTINGS)


def _require_unchanged_inputs(sweep: Sweep, merged_sweep: Sweep, sweep_directory: Path, pool: WorkerPool) -> None:
    """Checks the fingerprints of each started run that shares its paths with `sweep`, as the report compares them."""
    input_paths = {_get_input_paths(trial) for trial in sweep.trials}
    started_trials = [
        trial
        for trial in merged_sweep.trials
        if _get_input_paths(trial) in input_paths and has_started(sweep_directory / trial.name)
    ]
    jobs = _build_jobs(replace(merged_sweep, trials=started_trials), sweep_directory)
    for index, changed_input in pool.run_jobs([job.find_changed_input for job in jobs], lambda _index: None):
        run_directory = jobs[index].directory
        if isinstance(changed_input, JobFailure):
            raise ArtifactError(f"can't verify that the inputs of {run_directory} are unchanged: {changed_input.cause}")
        if changed_input:
            raise ArtifactError(f"the {changed_input} changed since {run_directory} began: choose another --output")


def build_worker_environments(requested_count: int | None, job_count: int) -> list[dict[str, str]]:
    """Returns the environment variables of each worker. Without `requested_count`, there is one worker per GPU.

    GPUs are assigned round robin, and the CPU threads are divided among the workers.
    """
    gpu_count = torch.cuda.device_count()
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    worker_count = max(1, min(requested_count or gpu_count, job_count))
    environments = []
    for worker_index in range(worker_count):
        environment = {}
        if worker_count > 1:
            environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // worker_count))
        if gpu_count:
            environment["CUDA_VISIBLE_DEVICES"] = gpu_ids[worker_index % gpu_count]
        environments.append(environment)
    return environments


def _write_error_file(run_directory: Path, failure: JobFailure) -> None:
    run_directory.mkdir(exist_ok=True)
    rename_if_protected(run_directory / ERROR_FILE, "sweep")
    with write_output(run_directory / ERROR_FILE, "sweep") as partial_path:
        write_text(partial_path, f"{failure.cause}\n\n{failure.traceback}")


def _run_jobs(jobs: Sequence[RunJob], pool: WorkerPool) -> dict[Path, str]:
    """Returns the cause of each failure, by run directory."""

    def on_start(index: int) -> None:
        run_directory = jobs[index].directory
        action = "Resuming" if has_started(run_directory) else "Starting"
        logger.info(f"[{index + 1}/{len(jobs)}] {action} {run_directory.name}")
        rename_if_protected(run_directory / ERROR_FILE, "sweep")
        remove_output(run_directory / ERROR_FILE, "sweep")

    failures = {}
    for index, result in pool.run_jobs(jobs, on_start):
        run_directory = jobs[index].directory
        if isinstance(result, JobFailure):
            failures[run_directory] = result.cause
            _write_error_file(run_directory, result)
            logger.warning(f"[{index + 1}/{len(jobs)}] Failed {run_directory.name}: {result.cause}")
        else:
            logger.info(f"[{index + 1}/{len(jobs)}] Finished {run_directory.name}: {result}")
    return failures


def _log_plan(sweep: Sweep, sweep_directory: Path, pending_count: int, worker_count: int) -> None:
    logger.info(
        f"{sweep.title}: {len(sweep.trials)} runs in {sweep_directory}, {pending_count} to do, {worker_count} at a time"
    )
    for reason in sweep.exclusion_reasons:
        logger.info(f"Excluded from the grid: {reason}")
    if any("data" not in trial.overrides for trial in sweep.trials):
        logger.info(demo.NOTICE)


def run_sweep(
    sweep: Sweep,
    sweep_directory: Path,
    *,
    worker_count: int | None = None,
    estimate: bool = True,
    dry_run: bool = False,
) -> dict[Path, str]:
    """Runs the trials that are unfinished in `sweep_directory`. Returns the cause of each failure, by run directory."""
    if get_launch_environment().world_size > 1:
        raise DeviceError("a sweep distributes its runs over the GPUs itself: start it without a launcher")
    sweep = replace(sweep, trials=[validate_trial(trial) for trial in sweep.trials])
    if has_started(sweep_directory) or sweep_directory.is_file():
        raise OutputError(f"--output {sweep_directory} is a file or a single run, and a sweep needs its own directory")

    failures: dict[Path, str] = {}
    with (
        acquire_lock(sweep_directory / LOCK_FILE, f"another sweep is running in {sweep_directory}"),
        collect_stop_signals() as stop_signals,
    ):
        merged_sweep = merge_started_trials(sweep, sweep_directory)
        pending_jobs = [job for job in _build_jobs(sweep, sweep_directory) if not job.is_finished()]
        environments = build_worker_environments(worker_count, len(pending_jobs))
        _log_plan(sweep, sweep_directory, len(pending_jobs), len(environments))
        with WorkerPool(environments, sweep_directory, stop_signals) as pool:
            _require_unchanged_inputs(sweep, merged_sweep, sweep_directory, pool)
            untrained_jobs = [job for job in pending_jobs if not job.read_completed_metrics()]
            if estimate and untrained_jobs:
                logger.info(estimate_duration(untrained_jobs, pool, len(environments)))
            if dry_run:
                for job in pending_jobs:
                    print(job.directory.name)
            else:
                write_manifest(sweep_directory, merged_sweep)
                failures = _run_jobs(pending_jobs, pool)
        if stop_signals:
            raise Stopped("The sweep was stopped. The same command resumes it.", stop_signals[0])
    return failures
