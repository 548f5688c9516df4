"""The messages that a run logs before its first step and at each validation."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muap_fast.batching.samples import Samples
from muap_fast.config.model import AutoOptions
from muap_fast.evaluation.descriptions import format_case_name, format_score, format_scores
from muap_fast.modalities.modality import get_case_name, list_cases
from muap_fast.storage.run_files import BAD_ROWS
from muap_fast.training.init_from import describe_initial_adapter
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.step.loader import Loader
from muap_fast.training.step.schedule import Schedule


def _format_case_counts(missing_mask: np.ndarray) -> str:
    return ", ".join(
        f"{np.count_nonzero(missing_mask == case):,} {format_case_name(get_case_name(case))}"
        for case in list_cases(missing_mask)
    )


def _describe_schedule(schedule: Schedule) -> str:
    if not schedule.total_steps:
        return "logistic regression"
    return f"{schedule.total_steps:,} steps of {schedule.batch_size} samples, rate {schedule.peak_lr:g}"


def describe_run_start(
    inputs: TrainingInputs, samples_by_split: Mapping[str, Samples], loader: Loader, output_directory: Path
) -> Iterator[str]:
    """Yields the lines that describe the data, the model, the device and the schedule."""
    config = inputs.config
    yield inputs.dataset.describe()
    for name, samples in samples_by_split.items():
        yield f"  {name} cases: {_format_case_counts(samples.missing_mask)}"
    if inputs.bad_rows:
        yield f"  {len(inputs.bad_rows):,} bad rows, listed in {output_directory / BAD_ROWS}"
    parameter_count = loader.model.trainables.parameter_count
    yield f"Model: {config.model.method} with {parameter_count:,} trainable weights, on {inputs.backbone.identity.name}"
    if inputs.dataset.extra_schema and isinstance(config.model, AutoOptions) and config.model.preset != "fast":
        yield "  LoRA is left out, because it takes only a text and one image."
    if inputs.initial_adapter:
        yield from describe_initial_adapter(inputs.initial_adapter, config.schedule.init_from, inputs.labels)
    if inputs.initial_lora:
        yield f"Start: {len(inputs.initial_lora.modules):,} pairs of LoRA factors from {config.schedule.lora_from}"
    device_description = loader.model.device_config.description
    if loader.distributed.world_size > 1:
        device_description += f", {loader.distributed.world_size} ranks"
    yield f"Compute: {device_description}"
    yield f"Schedule: {_describe_schedule(loader.schedule)}, texts cut at {config.model.max_text_len} tokens"


def format_validation(scores: dict[str, Any], metric: str) -> str:
    """Formats validation `scores` on one line. Like selection, it uses the loss if `metric` is undefined."""
    if scores[metric] is None:
        metric = "loss"
    if "mixture" not in scores:
        return f"validation {format_scores(scores, metric)}"
    return (
        f"validation {metric} {format_score(scores[metric])} as found, "
        f"{format_score(scores['mixture'][metric])} with modalities missing as in training"
    )
