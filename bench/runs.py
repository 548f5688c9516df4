"""Measures whole runs and predictions, through the command line and through the Python API."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import muap_fast
from bench.baselines.trainer import build_sdpa_trainer
from bench.job import Job
from bench.timing import Variant, measure_interleaved, record_durations, record_rates
from bench.workloads import (
    CLASSIFIER_STD,
    SPLIT_NAMES,
    build_loader,
    ensure_data_directory,
    get_batch_indices,
    get_model_settings,
)
from muap_fast.artifacts.adapter import Adapter
from muap_fast.backbones.embedders import PatchEmbedder
from muap_fast.config.base import format_flag
from muap_fast.config.presets import CUSTOM_DATA_SWITCHES, RECIPES
from muap_fast.inference.predictor import Predictor
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import Loader

MAX_PROCESS_ROUND_COUNT = 3  # for measurements in which each round starts a process
LARGE_IMAGE_SIZE = 512
SMALL_IMAGE_SIZE = 64


def _format_arguments(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [format_flag(name if value else f"no_{name}")]
    return [format_flag(name), str(value)]


def run_muap(*arguments: str | Path, **settings: Any) -> float:
    """Runs `muap` with `arguments`, and `settings` as flags. Returns its peak resident memory in GiB."""
    command = [sys.executable, "-m", "muap_fast", *map(str, arguments)]
    for name, value in settings.items():
        command += _format_arguments(name, value)
    _, wait_status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if wait_status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(wait_status), command)
    return usage.ru_maxrss / 2**20


def measure_run(job: Job, workload: str, benchmark: str | None, sample_divisor: int = 1, **overrides: Any) -> None:
    """Times a run from a warm cache, with its validations and checkpoints.

    It has the default settings of `benchmark`, and the size's sample counts divided by `sample_divisor`.
    """
    size = job.size
    sample_counts = tuple(max(4, count // sample_divisor) for count in size.run_sample_counts)
    settings = RECIPES[benchmark] | get_model_settings(job, workload) | {"epochs": size.run_epoch_count} | overrides
    settings |= dict.fromkeys(CUSTOM_DATA_SWITCHES, benchmark is None)
    job.record_metrics(
        settings={name: value for name, value in settings.items() if name != "backbone"},
        samples=dict(zip(SPLIT_NAMES, sample_counts, strict=True)),
    )
    settings["data"] = ensure_data_directory(job, workload, sample_counts)

    def run_training(train_function: Callable[..., object], _round_index: int) -> None:
        with tempfile.TemporaryDirectory(dir=job.directory) as directory:
            train_function(output=Path(directory, "run"), **settings)

    cold_start = partial(run_training, partial(muap_fast.train, max_steps=3))
    record_durations(job, "seconds", {"first steps, cold": cold_start}, round_count=1)
    actions = {
        "command line": partial(run_training, partial(run_muap, "train")),
        "Python": partial(run_training, muap_fast.train),
    }
    record_durations(job, "seconds", actions, min(size.round_count, MAX_PROCESS_ROUND_COUNT))


def save_random_adapter(job: Job, loader: Loader) -> Path:
    """Saves the untrained weights of `loader.model` as an adapter, and returns its directory."""
    directory = job.directory / "adapter"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    Adapter.from_model(loader.model, {}).save(directory)
    return directory


def save_random_probe(job: Job, classifier_std: float = CLASSIFIER_STD) -> Path:
    """Saves a probe on the workload "siglip" with random weights, and returns its directory."""
    loader = build_loader(job, ResourceCache(), "siglip", method="probe")
    loader.model.trainables.head.scale_logits(classifier_std / CLASSIFIER_STD)
    return save_random_adapter(job, loader)


def _measure_latency(job: Job, loader: Loader, predictor: Predictor) -> None:
    split = loader.samples.split
    image_embedder = predictor.model.backbone.image_embedder
    assert isinstance(image_embedder, PatchEmbedder)
    image_size = image_embedder.image_size
    sample_count = 2 * job.size.round_step_count * job.size.round_count
    images = [Image.open(str(path)).resize((image_size, image_size)) for path in split.images[:sample_count]]
    actions: dict[str, Callable[[int], object]] = {
        "from a decoded image": lambda index: predictor.predict([split.texts[index]], [images[index]]),
        "from a cached image": lambda index: predictor.compute_logits(loader.samples, np.array([index])),
    }
    warmup_pass_count = 2 if predictor.model.device_config.on_gpu else 1  # A CUDA graph is captured at a repeat.
    for _ in range(warmup_pass_count):
        for index in range(sample_count):
            for predict_sample in actions.values():
                predict_sample(index)
    record_durations(job, "one_sample_seconds", actions, round_count=sample_count)


@torch.no_grad()
def measure_prediction(job: Job, workload: str) -> None:
    """Times one sample's latency, and the throughput on embedded images against the compiled baseline."""
    size = job.size
    loader = build_loader(job, ResourceCache(), workload)
    predictor = muap_fast.load(save_random_adapter(job, loader))
    _measure_latency(job, loader, predictor)

    indices_by_round = []
    for round_index in range(size.round_count):
        step_indices = range(round_index * size.round_step_count, (round_index + 1) * size.round_step_count)
        indices_by_round.append(np.concatenate([get_batch_indices(loader, step_index) for step_index in step_indices]))
    variants: dict[str, Variant] = {
        "engine": lambda round_index: len(predictor.compute_logits(loader.samples, indices_by_round[round_index]))
    }
    with job.catch_failure("compiled"):
        baseline = build_sdpa_trainer(job, loader, 0.0, is_compiled=True)
        job.record_metrics(loss_error={"compiled": baseline.compute_loss_error()})
        variants["compiled"] = lambda round_index: len(baseline.compute_logits(indices_by_round[round_index]))
    for variant in variants.values():  # warm-up
        variant(0)
    for rates in measure_interleaved(job, variants, size.round_count):
        record_rates(job, rates)


def measure_files(job: Job, workload: str, row_count: int) -> None:
    """Times prediction from a table of JPEG files to a CSV file. The command's time includes startup and loading.

    The rate is measured with Pillow on small images, and on four times `row_count` so that the wait for the first
    chunk has little weight.
    """
    adapter_directory = save_random_adapter(job, build_loader(job, ResourceCache(), workload))
    predictor = muap_fast.load(adapter_directory)
    table_path = ensure_data_directory(job, workload, (row_count,), LARGE_IMAGE_SIZE) / "train.csv"
    output_path = job.directory / "predictions.csv"
    round_count = min(job.size.round_count, MAX_PROCESS_ROUND_COUNT)
    job.record_metrics(samples={"predicted": predictor.predict_file(table_path, output_path)})
    actions = {
        "command line": lambda _: run_muap("predict", adapter_directory, data=table_path, output=output_path),
        "Python": lambda _: predictor.predict_file(table_path, output_path),
    }
    record_durations(job, "seconds", actions, round_count)

    small_image_table_path = ensure_data_directory(job, workload, (4 * row_count,), SMALL_IMAGE_SIZE) / "train.csv"
    variants = {"predict_file": lambda _: predictor.predict_file(small_image_table_path, output_path, decoder="pillow")}
    for rates in measure_interleaved(job, variants, round_count):
        record_rates(job, rates)
