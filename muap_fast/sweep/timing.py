"""The job that extrapolates the duration of one run from a few of its steps, in a worker process."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from muap_fast.config.resolve import build_options
from muap_fast.inference.logits import compute_logits
from muap_fast.modalities.text import tokenize_texts
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.distributed import initialize_process_group
from muap_fast.storage.run_files import LOG
from muap_fast.training.fusion_search import estimate_relative_cost, needs_fusion_search
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.preparation import build_executor, build_loader
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import FeatureLoader, Loader
from muap_fast.training.step.schedule import Schedule
from muap_fast.training.trainer import Trainer

TIMED_STEPS = 4  # The first is a warmup step, and is not counted.


def _truncate_inputs(inputs: TrainingInputs, full_schedule: Schedule) -> TrainingInputs:
    """Returns `inputs` with only the training samples of the first `TIMED_STEPS` batches."""
    sample_indices = full_schedule.get_sample_order(0)[: TIMED_STEPS * full_schedule.batch_size]
    split = inputs.dataset.splits["train"].take(np.sort(sample_indices))
    return replace(
        inputs,
        dataset=replace(inputs.dataset, splits={"train": split}),
        train_tokens=tokenize_texts(split.texts, inputs.backbone.tokenizer, inputs.config.max_text_len),
    )


def _measure_training_seconds(inputs: TrainingInputs, loader: Loader, scratch_directory: Path) -> float:
    """Returns the median seconds per sample of up to `TIMED_STEPS` optimizer steps."""
    trainer = Trainer(loader, None, inputs.config, scratch_directory, {})
    trainer.train_until(min(TIMED_STEPS, loader.schedule.total_steps))
    log_lines = (scratch_directory / LOG).read_bytes().splitlines()
    throughputs: list[float] = [json.loads(line)["samples_per_second"] for line in log_lines]
    return 1 / median(throughputs[1:] or throughputs)


def _measure_scoring_seconds(loader: Loader) -> float:
    """Returns the seconds per sample of a forward pass over one batch, after a warmup pass."""
    sample_indices = loader.schedule.get_batch_indices(loader.schedule.get_sample_order(0), 0)
    compute_logits(loader.executor, loader.samples, sample_indices)
    start_time = perf_counter()
    compute_logits(loader.executor, loader.samples, sample_indices)
    return (perf_counter() - start_time) / len(sample_indices)


def _count_processed_samples(inputs: TrainingInputs, full_schedule: Schedule, loader: Loader) -> tuple[float, float]:
    """Returns how many samples the full run trains on and how many it scores, counting each repetition."""
    step_count = min(full_schedule.total_steps, inputs.config.invocation.max_steps or full_schedule.total_steps)
    epoch_count = step_count / full_schedule.steps_per_epoch
    pass_counts = {"train": 0.0, "val": 1.0, "test": 1.0}  # forward passes over each split
    if isinstance(loader, FeatureLoader):
        pass_counts["train"] = 1.0  # The features are computed once, before the first step.
    if loader.model.encoder.is_adapted:
        pass_counts["val"] = epoch_count * min(full_schedule.validations_per_epoch, full_schedule.steps_per_epoch)
    if needs_fusion_search(inputs.config):
        epoch_count += full_schedule.epoch_count * estimate_relative_cost(loader)
    scored_count = sum(pass_counts[name] * len(split) for name, split in inputs.dataset.splits.items())
    return epoch_count * full_schedule.sample_count, scored_count


@dataclass(frozen=True)
class TimingJob:
    overrides: dict[str, Any]

    def __call__(self, resource_cache: ResourceCache) -> float:
        """Returns the estimated seconds of the run's steps and scoring."""
        options = build_options({"probe_fallback": False} | self.overrides)  # as in `RunJob`, so the method is the same
        device_config = resolve_device_config(options.compute)
        with TemporaryDirectory(prefix="muap-timing-") as scratch_name:
            scratch_directory = Path(scratch_name)
            inputs = load_inputs(options, scratch_directory, device_config, resource_cache)
            full_schedule = Schedule(inputs.config.schedule, len(inputs.dataset.splits["train"]), alternates=False)
            truncated_inputs = _truncate_inputs(inputs, full_schedule)
            executor = build_executor(truncated_inputs, device_config)
            loader = build_loader(truncated_inputs, executor, initialize_process_group())
            if not loader.schedule.total_steps:
                return 0.0
            training_seconds = _measure_training_seconds(truncated_inputs, loader, scratch_directory)
        scoring_seconds = _measure_scoring_seconds(loader)
        loader.executor.save_autotune_cache()
        trained_count, scored_count = _count_processed_samples(inputs, full_schedule, loader)
        return trained_count * training_seconds + scored_count * scoring_seconds
