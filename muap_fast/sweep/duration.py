"""Estimates how long a sweep's pending runs will take, by timing one run of each group with a similar cost."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from muap_fast.config.resolve import build_options
from muap_fast.config.training import MUAP_PHASE_SETTINGS
from muap_fast.runtime.console import logger
from muap_fast.sweep.jobs import RunJob
from muap_fast.sweep.timing import TIMED_STEPS, TimingJob
from muap_fast.sweep.workers import JobFailure, WorkerPool

# Runs that differ only in these settings are timed once.
COST_NEUTRAL_SETTINGS = {
    *("seed", "lr", "prompt_init", "shuffle"),
    *("missing", "missing_rate", "test_missing", "test_missing_rate"),
    *MUAP_PHASE_SETTINGS,
}


def _group_by_cost(jobs: Sequence[RunJob]) -> list[list[RunJob]]:
    groups: dict[str, list[RunJob]] = defaultdict(list)
    for job in reversed(jobs):  # The dataset that is timed last stays in the worker's cache for the first run.
        settings = build_options(job.overrides).to_flat_dict()
        key = repr([value for name, value in settings.items() if name not in COST_NEUTRAL_SETTINGS])
        groups[key].append(job)
    return list(groups.values())


def estimate_duration(jobs: Sequence[RunJob], pool: WorkerPool, worker_count: int) -> str:
    """Returns a message with the estimated time that `worker_count` workers need to train `jobs`."""
    groups = _group_by_cost(jobs)
    run_names = [group[0].directory.name for group in groups]
    timing_jobs = [TimingJob(group[0].overrides) for group in groups]
    run_seconds: list[float] = []
    for index, result in pool.run_jobs(timing_jobs, lambda index: logger.info(f"Timing {run_names[index]}")):
        if isinstance(result, JobFailure):
            logger.warning(f"Can't time {run_names[index]}: {result.cause}")
        else:
            run_seconds += [result] * len(groups[index])
    if not run_seconds:
        return "No estimate: no run could be timed."
    total_seconds = max(sum(run_seconds) / worker_count, max(run_seconds))
    return (
        f"Estimate: about {timedelta(seconds=round(total_seconds))} for {len(run_seconds)} of {len(jobs)} runs to "
        f"train. This extrapolates {TIMED_STEPS} timed steps of each kind of run, counts a started run in full, and "
        "excludes loading, the cache, baselines and `evaluate`."
    )
