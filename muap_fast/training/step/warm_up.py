"""Compiles, tunes and checks the kernels before the first optimizer step."""

from dataclasses import replace

import torch

from muap_fast.engine.executor import select_check_samples
from muap_fast.training.step.loader import Loader
from muap_kernels.dispatch import hardware


def _broadcast_autotune_cache(loader: Loader) -> None:
    """Makes every rank use the implementations that the main rank selected."""
    autotune_cache = loader.executor.dispatcher.autotune_cache
    autotune_cache.update(loader.distributed.run_on_main_and_broadcast(lambda: autotune_cache))


def warm_up_kernels(loader: Loader) -> None:
    """Tunes the kernels on the first micro-batch, and compares them with their references on a smaller one."""
    executor = loader.executor
    device_config = loader.model.device_config
    samples = replace(loader.samples, missing_mask=loader.get_missing_mask(0))
    sample_order = loader.schedule.get_sample_order(0)
    is_interpreted = device_config.use_triton and hardware.INTERPRETED
    if not is_interpreted:
        batch_indices = loader.schedule.get_batch_indices(sample_order, 0)
        shard_size = max(1, len(batch_indices) // loader.distributed.world_size)
        sample_indices = executor.packer.split_into_micro_batches(samples, batch_indices[:shard_size])[0]
        executor.warm_up(loader.pack_micro_batch(samples, sample_indices, 0), training=True)
    _broadcast_autotune_cache(loader)
    if device_config.use_triton:
        sample_indices = select_check_samples(samples.missing_mask, sample_order)
        executor.warm_up(loader.pack_micro_batch(samples, sample_indices, 0), training=True, check_results=True)
        _broadcast_autotune_cache(loader)  # This batch may have been the first to run one of the towers.
    if device_config.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
