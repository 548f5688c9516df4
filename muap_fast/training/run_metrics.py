"""Assembles the content of metrics.json, whose keys `artifacts/metrics_schema.py` defines."""

import time
from typing import Any

from muap_fast.evaluation.metrics import get_primary_metric
from muap_fast.training.assessment import Assessment
from muap_fast.training.job import Job
from muap_fast.training.outcome import Outcome
from muap_fast.training.probe import Probe
from muap_fast.training.trainer import Trainer


def build_run_metrics(
    job: Job,
    trainer: Trainer,
    probe: Probe | None,
    search_runs: list[dict[str, Any]],
    outcome: Outcome,
    assessment: Assessment,
    start_time: float,
) -> dict[str, Any]:
    """`search_runs` are those of the fusion search. `start_time` is the invocation's, from `time.monotonic`."""
    metrics = {
        "headline": get_primary_metric(job.inputs.labels),
        "metric": job.inputs.selection_metric,
        **assessment.metrics,
    }
    if outcome.probe_metrics:
        metrics["probe"] = outcome.probe_metrics
    if outcome.leaderboard:
        metrics["leaderboard"] = list(outcome.leaderboard)
    probe_seconds = probe.seconds if probe else 0
    search_seconds = sum(search_run["training_seconds"] for search_run in search_runs)
    trained_model = job.executor.model
    metrics |= {
        "method": outcome.candidate.executor.model.options.method,
        "best_step": outcome.candidate.step,
        "steps": trainer.completed_steps,
        "total_steps": job.loader.schedule.total_steps,
        "training_seconds": trainer.training_seconds + probe_seconds + search_seconds + outcome.fitting_seconds,
        "compute": trained_model.device_config.description,
        "ranks": job.distributed.world_size,
        "benchmark": job.inputs.dataset.benchmark,
        "trainable_weights": trained_model.trainables.parameter_count,
        "fingerprints": job.fingerprints,
    }
    if search_runs:
        metrics["fusion_search"] = search_runs
    metrics["seconds"] = time.monotonic() - start_time
    return metrics
