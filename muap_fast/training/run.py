"""The stages of a training run, from the user's settings to a directory with an adapter and its scores."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muap_fast.artifacts.run_directory import RunPlan, remove_if_empty
from muap_fast.config.data import extract_in_memory_tables
from muap_fast.engine.executor import translate_kernel_errors
from muap_fast.runtime.distributed import DistributedContext, open_process_group
from muap_fast.training.assessment import assess_outcome
from muap_fast.training.auto.stage import select_auto_outcome
from muap_fast.training.fusion_search import resolve_fusion_layer
from muap_fast.training.monitoring.callbacks import Callback, CallbackList, validate_callbacks
from muap_fast.training.monitoring.stopping import watch_launcher
from muap_fast.training.monitoring.trackers import create_trackers
from muap_fast.training.outcome import select_outcome
from muap_fast.training.preparation import prepare_job
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.results import write_results
from muap_fast.training.run_metrics import build_run_metrics
from muap_fast.training.run_plan import plan_run
from muap_fast.training.startup import create_trainer, fit_initial_probe, start_or_resume_run
from muap_fast.training.summary import log_summary


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, so `load(train(...))` works."""

    folder: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    def __repr__(self) -> str:
        fields = [repr(os.fspath(self.folder)), f"method={self.metrics['method']!r}"]
        if (score := self.metrics["estimate"]["value"]) is not None:
            fields.append(f"{self.metrics['headline']}={score:.3f}")
        return f"Run({', '.join(fields)})"


def _run_stages(
    plan: RunPlan,
    distributed: DistributedContext,
    resources: ResourceCache,
    run_scope: ExitStack,
    callbacks: Sequence[Callback],
) -> Run:
    start_time = time.monotonic()
    trackers = create_trackers(plan.settings.invocation.tracker_names)
    observers = CallbackList([*trackers, *callbacks] if distributed.is_main else [])
    job = prepare_job(plan, distributed, resources, run_scope)
    settings = job.inputs.config.to_saved_dict()
    run_scope.enter_context(observers.observe_run(job.output_directory, settings, job.checkpoint is not None))
    with translate_kernel_errors():
        job, search_runs = resolve_fusion_layer(job)
        trainer = create_trainer(job)
        probe = fit_initial_probe(job)
        job.inputs.images.release_retained_embeddings()
        start_or_resume_run(job, trainer, probe)
        trainer.train_until(job.final_step, observers.report_step)
        if job.is_auto and probe:
            outcome, probe = select_auto_outcome(job, trainer, probe)
        else:
            outcome = select_outcome(job, trainer, probe)
        assessment = assess_outcome(job, outcome, probe, has_searched=bool(search_runs))
    job.executor.save_autotune_cache()
    metrics = build_run_metrics(job, trainer, probe, search_runs, outcome, assessment, start_time)
    log_summary(job.inputs, metrics, outcome.candidate.has_initial_weights)
    write_results(job, outcome, metrics, assessment)
    observers.report_end(metrics)
    return Run(job.output_directory, metrics)


def train(
    overrides: Mapping[str, Any], resources: ResourceCache | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """Trains on every rank. `overrides` has only the user's settings, because --resume and --config supply others.

    Runs that share `resources` reuse its backbone and its dataset.
    """
    validate_callbacks(callbacks)
    overrides, tables = extract_in_memory_tables(overrides)
    with watch_launcher(), open_process_group() as distributed, ExitStack() as run_scope:
        distributed.require_same_options(overrides)
        plan = distributed.run_on_main_and_broadcast(lambda: plan_run(overrides))
        run_scope.callback(remove_if_empty, plan)
        return _run_stages(plan, distributed, resources or ResourceCache(tables), run_scope, callbacks)
