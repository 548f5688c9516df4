"""Measures whole training steps: the engine's, under DeepSpeed and with its loader, and the baselines'."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.baselines.packed_vilt import PackedVilt
from bench.baselines.padded_vilt import PublishedVilt
from bench.baselines.siglip import SiglipBaseline
from bench.baselines.trainer import BaselineBackbone, BaselineTrainer, build_sdpa_trainer, select_varlen_backend
from bench.breakdown import measure_host_seconds, measure_kernel_seconds
from bench.job import Job
from bench.timing import Variant, make_matmul_variants, measure_interleaved, record_rates
from bench.workloads import build_loader, get_image_source
from muap_fast.embedding.stores import DeviceStore
from muap_fast.engine import executor
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import GradientFn, Loader
from muap_fast.training.step.optimizer import Optimizer
from muap_fast.training.step.train_step import StepStats, TrainStep
from muap_fast.training.step.warm_up import warm_up_kernels

GIB = 2**30
CUDA_CONTEXT_GIB = 0.5
# The published baseline takes this share of the others' steps, because its steps are slow and all have one shape.
PUBLISHED_STEP_SHARE = 1 / 4


def _iter_with_callback(micro_batches: Iterator[GradientFn], callback: Callable[[], None]) -> Iterator[GradientFn]:
    for micro_batch in micro_batches:
        callback()
        yield micro_batch


class EngineTrainer:
    """The steps of the engine's training loop, without its validations and checkpoints. `stack` closes it."""

    def __init__(self, loader: Loader, stack: ExitStack) -> None:
        warm_up_kernels(loader)
        self.loader = loader
        self.flops_per_sample: list[float] = []  # for each call of `run_steps`
        optimizer = Optimizer(loader.model.trainables, "torch", loader.model.device_config.precision == "fp16")
        self._train_step = stack.enter_context(closing(TrainStep(loader.executor, optimizer, loader.distributed)))
        self._step_batches = stack.enter_context(closing(loader.iter_steps(range(loader.schedule.total_steps))))
        self._step_stats: list[Tensor] = []

    def run_steps(self, step_count: int, before_micro_batch: Callable[[], None] | None = None) -> int:
        """Runs the next `step_count` steps, and returns the number of samples in them."""
        schedule = self.loader.schedule
        sample_count = 0
        flop_count = 0.0
        for batch in islice(self._step_batches, step_count):
            if before_micro_batch:
                batch = replace(batch, micro_batches=_iter_with_callback(batch.micro_batches, before_micro_batch))
            phase = schedule.get_phase(batch.step_index)
            self._step_stats.append(self._train_step.step(batch, phase, schedule.get_lr(batch.step_index)))
            sample_count += batch.sample_count
            flop_count += batch.flops
        self.flops_per_sample.append(flop_count / sample_count)
        return sample_count

    def read_losses(self) -> list[float]:
        """Returns every step's task loss. This synchronizes with the device."""
        return [StepStats(*stats.tolist()).task_loss for stats in self._step_stats]

    def disable_onednn(self) -> None:
        """Replaces oneDNN with torch's default GEMM, which the baselines use, wherever autotuning selected it."""
        autotune_cache = self.loader.executor.dispatcher.autotune_cache
        autotune_cache.update({key: "torch" for key, name in autotune_cache.items() if name == "onednn"})


def _get_step_counts(job: Job, loader: Loader) -> tuple[int, int]:
    """Returns the steps in the warm-up and in a round. A smaller batch takes more, to cover as many samples."""
    multiplier = job.size.batch_size // loader.schedule.batch_size
    return job.size.warmup_step_count * multiplier, job.size.round_step_count * multiplier


def _prepare_baselines(job: Job, loader: Loader, dropout_by_baseline: Mapping[str, float]) -> dict[str, Variant]:
    """Builds each baseline, checks its losses against the engine's, tunes it and warms it up.

    The first word of a name is its type: published, eager, compiled, sorted or packed on ViLT, and plain or skipping
    on SigLIP. A baseline that fails is recorded in `job` and omitted.
    """
    warmup_step_count, round_step_count = _get_step_counts(job, loader)

    @cache  # The compiled and the sorted baseline share their compiled code.
    def get_sdpa_backbone(dropout_rate: float, is_compiled: bool) -> BaselineBackbone:
        return build_sdpa_trainer(job, loader, dropout_rate, is_compiled).backbone

    def build_backbone(name: str, dropout_rate: float) -> BaselineBackbone:
        if name.startswith(("plain", "skipping")):
            compile_backend = job.size.compile_backend if name.endswith("compiled") else None
            return SiglipBaseline(loader, name.startswith("skipping"), compile_backend)
        if name == "packed":
            return PackedVilt(loader, job.size.compile_backend)
        if name == "published":
            return PublishedVilt(loader)
        return get_sdpa_backbone(dropout_rate, not name.startswith("eager"))

    def run_round(trainer: BaselineTrainer, step_count: int, round_index: int) -> float:
        first_step = warmup_step_count + round_index * round_step_count
        with torch.compiler.set_stance("fail_on_recompile"):  # Timing a compilation would inflate the engine's speedup.
            return trainer.run_steps(range(first_step, first_step + step_count))

    variants: dict[str, Variant] = {}
    for name, dropout_rate in dropout_by_baseline.items():
        with job.catch_failure(name):
            trainer = BaselineTrainer(loader, build_backbone(name, dropout_rate), dropout_rate)
            if name == "sorted":
                trainer.sorted_group_count = 4  # so that the check of the losses covers sorting
            job.record_metrics(loss_error={name: trainer.compute_loss_error()})
            if name == "sorted":
                trainer.tune_sorted_group_count()
                job.record_metrics(choices={"sorted's micro-batches": trainer.sorted_group_count})
            if name == "packed" and loader.model.device_config.on_gpu:
                select_varlen_backend(job, trainer)
            step_share = PUBLISHED_STEP_SHARE if name == "published" else 1
            trainer.run_steps(range(int(warmup_step_count * step_share)))
            variants[name] = partial(run_round, trainer, max(1, int(round_step_count * step_share)))
    return variants


def _run_engine_round(trainer: EngineTrainer, step_count: int, _round_index: int) -> float:
    return trainer.run_steps(step_count)


def _record_utilization(job: Job, trainers: Mapping[str, EngineTrainer], rates: Mapping[str, list[float]]) -> None:
    """Records each engine variant's useful FLOP/s as a share of the peak matmul rate."""
    peak_flop_rate = job.metrics["ceiling"]["TFLOP/s"] * 1e12
    for name in trainers.keys() & rates.keys():
        flops_per_sample = trainers[name].flops_per_sample[1:]  # The first entry is the warm-up's.
        flop_rate = median(flops * rate for flops, rate in zip(flops_per_sample, rates[name], strict=True))
        job.record_metrics(
            share_of_ceiling={name: flop_rate / peak_flop_rate}, useful_gflop={name: median(flops_per_sample) / 1e9}
        )


def _record_breakdowns(job: Job, trainers: Mapping[str, EngineTrainer]) -> None:
    """Measures host and kernel time on further steps. The idle share is the rest of a timed round's step."""
    epoch_count = job.size.breakdown_epoch_count  # Whole epochs give every batch the same weight.
    step_counts = {name: epoch_count * trainer.loader.schedule.steps_per_epoch for name, trainer in trainers.items()}
    host_seconds_by_name = {}
    for name, trainer in trainers.items():
        with job.catch_failure(f"{name}, its host time"):
            host_seconds_by_name[name] = measure_host_seconds(partial(trainer.run_steps, step_counts[name]))

    # The profiler slows later launches, so it starts only after every variant's host time is known.
    for name, (main_seconds, loader_seconds) in host_seconds_by_name.items():
        with job.catch_failure(f"{name}, its kernel time"):
            loader = trainers[name].loader
            step_count = step_counts[name]
            run_steps = partial(trainers[name].run_steps, step_count)
            kernel_seconds = measure_kernel_seconds(run_steps, loader.model.device_config.on_gpu)
            wall_seconds = epoch_count * len(loader.samples) / job.metrics["samples_per_second"][name]
            host_seconds = main_seconds + loader_seconds
            breakdown = {
                "step": wall_seconds / step_count,
                "kernels": kernel_seconds / step_count,
                "host": host_seconds / step_count,
                "loader": loader_seconds / step_count,
                "idle_share": 1 - kernel_seconds / wall_seconds,
                "host_share": host_seconds / kernel_seconds,
            }
            job.record_metrics(breakdown={name: breakdown})


def measure_steps(
    job: Job,
    workload: str,
    settings_by_variant: Mapping[str, Mapping[str, Any]],
    dropout_by_baseline: Mapping[str, float] | None = None,
    torch_gemm_variants: Sequence[str] = (),
) -> None:
    """Times the engine under each entry of `settings_by_variant`, interleaved with the baselines and a large matmul.

    The baselines use the first variant's settings. The variants in `torch_gemm_variants` may not use oneDNN.
    """
    resource_cache = ResourceCache()
    trainers = {}
    with ExitStack() as stack:
        baseline_loader = build_loader(job, resource_cache, workload, **next(iter(settings_by_variant.values())))
        variants = _prepare_baselines(job, baseline_loader, dropout_by_baseline or {})
        for name, settings in settings_by_variant.items():
            with job.catch_failure(name):
                trainer = EngineTrainer(build_loader(job, resource_cache, workload, **settings), stack)
                if name in torch_gemm_variants:
                    trainer.disable_onednn()
                warmup_step_count, round_step_count = _get_step_counts(job, trainer.loader)
                trainer.run_steps(warmup_step_count)
                trainers[name] = trainer
                variants[name] = partial(_run_engine_round, trainer, round_step_count)
                job.record_metrics(plan={name: dict(trainer.loader.executor.dispatcher.autotune_cache)})

        matmul_variants = make_matmul_variants(baseline_loader.model.device_config, job.size.matmul_size)
        for rates in measure_interleaved(job, variants | matmul_variants, job.size.round_count):
            tflops = {library: median(rates.pop(library)) / 1e12 for library in matmul_variants}
            fastest = max(tflops, key=tflops.__getitem__)
            job.record_metrics(matrix_tflops=tflops, ceiling={"library": fastest, "TFLOP/s": tflops[fastest]})
            for name, trainer in trainers.items():
                if name in rates and not torch.tensor(trainer.read_losses()).isfinite().all():
                    job.record_metrics(errors={name: "its loss is not finite, so its timing is invalid"})
                    del rates[name]
            record_rates(job, rates)
            _record_utilization(job, trainers, rates)
        if job.size.breakdown_epoch_count:
            _record_breakdowns(job, {name: trainer for name, trainer in trainers.items() if name in rates})


def measure_memory(job: Job, workload: str, settings: Mapping[str, Any], memory_limit_gib: int | None = None) -> None:
    """Records the peak GPU memory of some steps, without the image cache. `memory_limit_gib` emulates a smaller GPU."""
    with ExitStack() as stack:
        if memory_limit_gib:
            _, total_bytes = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction((memory_limit_gib - CUDA_CONTEXT_GIB) * GIB / total_bytes)
            # The engine gives activations half of a GPU's memory.
            stack.enter_context(mock.patch.object(executor, "MAX_ACTIVATION_BYTES", memory_limit_gib * GIB // 2))
        loader = build_loader(job, ResourceCache(), workload, **settings)
        EngineTrainer(loader, stack).run_steps(job.size.warmup_step_count)
        store = get_image_source(loader).store
        cache_bytes = 0
        if isinstance(store, DeviceStore):
            bytes_per_token = loader.model.encoder.towers[0].modality_embeddings[0].nbytes
            cache_bytes = int(store.token_counts.sum()) * bytes_per_token
        peak_bytes = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        job.record_metrics(peak_gib={name: (peak - cache_bytes) / GIB for name, peak in peak_bytes.items()})
