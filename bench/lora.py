"""Measures the rate and the peak memory of LoRA's training step on SigLIP, against transformers with peft."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from bench.baselines.peft_siglip import PeftTrainer
from bench.job import Job
from bench.tower_steps import compare_steps
from bench.workloads import build_loader, ensure_data_directory
from muap_fast.backbones.families.dual_encoder import DEFAULTS
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import Loader

FACTOR_STD = 0.01  # With zero factors B, a baseline that ignored LoRA would still have the engine's losses.


def build_lora_loader(job: Job, layer_count: int | None, batch_size: int | None = None, **overrides: Any) -> Loader:
    """`layer_count` is the value of --lora-layers. The data set has whole batches, by default `batch_count`."""
    sample_count = job.size.siglip_batch_size * job.size.batch_count
    batch_size = batch_size or job.size.siglip_batch_size
    data = ensure_data_directory(job, "siglip", (math.ceil(sample_count / batch_size) * batch_size,))
    settings = {"method": "lora", "lora_layers": layer_count, "batch_size": batch_size}
    loader = build_loader(job, ResourceCache(), "siglip", **settings | {"data": str(data)} | overrides)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in loader.model.trainables.get_adapter_tensors().items():
        if name.startswith("lora.") and name.endswith(".b"):
            tensor.copy_(FACTOR_STD * torch.randn(tensor.shape, generator=generator))
    return loader


def measure_lora_steps(
    job: Job, layer_count: int | None, baselines: Sequence[str], uses_default_batch: bool = False
) -> None:
    """A baseline caches the lower layers if its name starts with "cached"."""
    loader = build_lora_loader(job, layer_count, DEFAULTS["batch_size"] if uses_default_batch else None)
    compare_steps(job, loader, baselines, lambda name, backend: PeftTrainer(loader, name.startswith("cached"), backend))
