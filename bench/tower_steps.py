"""Measures the rate and the peak memory of a training step on a dual encoder, against baselines."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from bench.baselines.tower_trainer import TowerTrainer
from bench.job import Job
from bench.steps import GIB, EngineTrainer
from bench.timing import Variant, measure_interleaved, record_rates
from muap_fast.config.compute import ComputeOptions
from muap_fast.engine.executor import Executor
from muap_fast.training.step.loader import Loader


@contextmanager
def _record_peak_memory(job: Job, name: str, on_gpu: bool) -> Iterator[None]:
    """Records the peak bytes of the tensors that the block allocates. On a CPU it sees only this thread's."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        yield
        peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
            yield
        trace_path = job.directory / "memory-trace.json"
        profiler.export_chrome_trace(str(trace_path))
        events = [event for event in json.loads(trace_path.read_text())["traceEvents"] if event["name"] == "[memory]"]
        events.sort(key=lambda event: event["ts"])
        peak_bytes = max(accumulate(event["args"]["Bytes"] for event in events))
    job.record_metrics(peak_gib={name: peak_bytes / GIB})


def compare_steps(
    job: Job, loader: Loader, baselines: Sequence[str], build_baseline: Callable[[str, str | None], TowerTrainer]
) -> None:
    """`build_baseline` gets a name from `baselines`, and a backend for `torch.compile` if that ends in "compiled".

    Each side's peak memory is that of its warm-up steps. It includes the optimizer's state and the engine's merged and
    transposed weights, and excludes one copy of the frozen weights, the trainables and the inputs.
    """
    size = job.size
    on_gpu = loader.model.device_config.on_gpu
    warmup_step_count = max(2, size.warmup_step_count)  # Only the second step starts with the optimizer's state.
    round_step_count = size.round_step_count * (size.batch_size // size.siglip_batch_size)

    def run_baseline_round(trainer: TowerTrainer, round_index: int) -> float:
        first_step = warmup_step_count + round_index * round_step_count
        with torch.compiler.set_stance("fail_on_recompile"):  # Timing a compilation would inflate the engine's speedup.
            return trainer.run_steps(range(first_step, first_step + round_step_count))

    variants: dict[str, Variant] = {}
    for name in baselines:
        with job.catch_failure(name):
            compile_backend = size.compile_backend if name.endswith("compiled") else None
            baseline = build_baseline(name, compile_backend)
            job.record_metrics(loss_error={name: baseline.compute_loss_error()})
            if compile_backend:
                baseline.compile_all_shapes()
            with _record_peak_memory(job, name, on_gpu):
                baseline.run_steps(range(warmup_step_count))
            variants[name] = partial(run_baseline_round, baseline)

    # A new executor is built in the measured block, so that its merged weights count.
    with ExitStack() as stack:
        with _record_peak_memory(job, "engine", on_gpu):
            executor = Executor(loader.model, ComputeOptions())
            executor.dispatcher = loader.executor.dispatcher
            engine = EngineTrainer(replace(loader, executor=executor), stack)
            engine.run_steps(warmup_step_count)
        variants["engine"] = lambda _round_index: engine.run_steps(round_step_count)
        for rates in measure_interleaved(job, variants, size.round_count):
            record_rates(job, rates)
        if not torch.tensor(engine.read_losses()).isfinite().all():
            job.record_metrics(errors={"engine": "its loss is not finite, so its timing is invalid"})
