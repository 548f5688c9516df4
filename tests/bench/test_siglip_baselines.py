import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bench import siglip, steps
from bench.baselines.siglip import SiglipBaseline
from bench.baselines.trainer import BaselineTrainer
from bench.encoding import TransformersEncoder
from bench.workloads import (
    SPLIT_NAMES,
    build_loader,
    ensure_backbone_directory,
    ensure_data_directory,
    get_batch_indices,
)
from muap_fast.config.training import TrainOptions
from muap_fast.embedding import tower_cache
from muap_fast.modalities.modality import IMAGE, Case
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.preparation import build_executor
from muap_fast.training.resource_cache import ResourceCache
from tests.support.bench_checks import assert_baselines_match_engine, assert_steps_do_not_synchronize


def build_trainer(loader, skips_missing, compile_backend=None):
    return BaselineTrainer(loader, SiglipBaseline(loader, skips_missing, compile_backend), 0.0)


@pytest.mark.parametrize("batch_size", [8, 1])  # With one sample, a tower often gets an empty batch.
def test_both_baselines_match_engine_training(job, batch_size):
    loader = build_loader(job, ResourceCache(), "siglip", precision="fp32", lr=0.02, epochs=3, batch_size=batch_size)
    assert_baselines_match_engine(loader, [build_trainer(loader, skips_missing) for skips_missing in (False, True)])


def test_baseline_with_different_prompts_fails_loss_check(job):
    trainer = build_trainer(build_loader(job, ResourceCache(), "siglip", precision="fp32"), skips_missing=False)
    with torch.no_grad():
        trainer.trainables.method.text.normal_()
    with pytest.raises(ValueError, match="differ from the engine's"):
        trainer.compute_loss_error()


@pytest.mark.parametrize("skips_missing", [False, True])
def test_baselines_do_no_extra_work(job, skips_missing):
    loader = build_loader(job, ResourceCache(), "siglip", precision="fp32")
    trainer = build_trainer(loader, skips_missing)
    tower = trainer.backbone.siglip.vision_model
    layer_outputs = []  # sample count, token count, and whether autograd records the layer
    for layer in tower.encoder.layers:
        layer.register_forward_hook(
            lambda _, __, output: layer_outputs.append((*output.shape[:2], output.requires_grad))
        )
    trainer.step(0)
    image_count = IMAGE.is_present(loader.samples.missing_mask[get_batch_indices(loader, 0)]).sum()
    assert image_count < 8
    assert tower.config._attn_implementation == "sdpa"
    sample_count = image_count if skips_missing else 8
    assert layer_outputs == [(sample_count, 4 + 8 * prompt_count, prompt_count > 0) for prompt_count in range(4)]


@pytest.mark.gpu
@pytest.mark.parametrize("skips_missing", [False, True])
def test_compiled_bf16_baseline_matches_engine_without_synchronizing(job, skips_missing):
    loader = build_loader(job, ResourceCache(), "siglip", precision="bf16")
    trainer = build_trainer(loader, skips_missing, job.size.compile_backend)
    trainer.compute_loss_error()
    trainer.run_steps(range(2))
    assert_steps_do_not_synchronize(trainer, range(2))


def test_encoding_is_timed_from_empty_cache_and_steps_from_full_cache(job, monkeypatch):
    fill_store = tower_cache.fill_store
    miss_counts = []

    def count_misses_and_fill(store, order, *arguments, **keywords):
        miss_counts.append(len(store.select_missing(order)))
        fill_store(store, order, *arguments, **keywords)

    monkeypatch.setattr(tower_cache, "fill_store", count_misses_and_fill)
    monkeypatch.setattr(steps, "measure_steps", lambda job, workload, *_: build_loader(job, ResourceCache(), workload))
    siglip.measure_siglip_steps(job, {})
    assert miss_counts == [10, 11, 10, 11, 0, 0]  # texts and images in turn, of 16 samples


def test_probe_baseline_has_engine_features_and_missing_mask(job):
    backbone = ensure_backbone_directory(job, "siglip")
    data = ensure_data_directory(job, "siglip", (12, 5, 6))
    options = TrainOptions(data=str(data), backbone=str(backbone), method="probe", missing="both", precision="fp32")
    device_config = resolve_device_config(options.compute)
    inputs = load_inputs(options, job.directory, device_config, ResourceCache())
    features_by_split = TransformersEncoder(backbone, device_config).compute_features(inputs)
    executor = build_executor(inputs, device_config)
    for name in SPLIT_NAMES:
        samples = inputs.get_samples(executor, name)
        assert set(samples.missing_mask) == set(Case)
        outputs = samples.get_features(np.arange(len(samples)), samples.missing_mask).matrix.unflatten(1, (2, -1))
        np.testing.assert_allclose(features_by_split[name], F.normalize(outputs, dim=2).flatten(1).cpu(), atol=1e-4)
