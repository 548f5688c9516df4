from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn

from bench.baselines import trainer as trainer_module
from bench.baselines.packed_vilt import VARLEN_BACKENDS, PackedVilt, attend_per_sample
from bench.baselines.padded_vilt import PublishedVilt
from bench.baselines.trainer import BaselineTrainer, build_sdpa_trainer, find_min_padding_splits, select_varlen_backend
from bench.steps import EngineTrainer, measure_steps
from bench.workloads import WORKLOADS, build_loader, get_batch_indices, get_text_source
from muap_fast.embedding import image_embedding
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.training.resource_cache import ResourceCache
from tests.support.bench_checks import assert_baselines_match_engine, assert_steps_do_not_synchronize

FIRST_ALIGNMENT_STEP = 2  # the first step that trains both prompts


def build_packed_trainer(loader, compile_backend=None):
    return BaselineTrainer(loader, PackedVilt(loader, compile_backend), 0.0)


def compute_baseline_gradients(trainer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.AdamW, "zero_grad", lambda _: None)
        trainer.step(FIRST_ALIGNMENT_STEP)
    return {name: parameter.grad for name, parameter in trainer.trainables.named_parameters()}


def compute_engine_gradients(loader):
    gradients = {}
    with ExitStack() as stack:
        engine = EngineTrainer(loader, stack)
        engine.run_steps(FIRST_ALIGNMENT_STEP)
        for name, parameter in loader.model.trainables.named_parameters():
            parameter.register_hook(lambda gradient, name=name: gradients.update({name: gradient.clone()}))
        engine.run_steps(1)
    return gradients


@pytest.mark.parametrize("fusion", ["head", "cross"])
def test_every_baseline_matches_engine_training(job, fusion):
    loader = build_loader(job, ResourceCache(), "memes", fusion=fusion, precision="fp32", lr=0.02, epochs=3)
    published = BaselineTrainer(loader, PublishedVilt(loader), 0.0)
    eager = build_sdpa_trainer(job, loader, 0.0, is_compiled=False)
    length_sorted = BaselineTrainer(loader, eager.backbone, 0.0)
    length_sorted.sorted_group_count = 3
    assert_baselines_match_engine(loader, [published, eager, length_sorted, build_packed_trainer(loader)])


def test_published_baseline_matches_when_engine_resizes_on_device(job, monkeypatch):
    """As on a GPU, the engine's decoder then returns images at their original size."""
    monkeypatch.setattr(
        image_embedding, "DecodeConfig", lambda *args, **kwargs: replace(DecodeConfig(*args, **kwargs), on_device=True)
    )
    loader = build_loader(job, ResourceCache(), "memes", precision="fp32", cache=False)
    assert BaselineTrainer(loader, PublishedVilt(loader), 0.0).compute_loss_error() < 1e-5


@pytest.mark.parametrize("fastest_backend", VARLEN_BACKENDS)
def test_packed_baseline_selects_fastest_varlen_backend(job, monkeypatch, fastest_backend):
    trainer = build_packed_trainer(build_loader(job, ResourceCache(), "memes", precision="fp32"))
    cudnn_flags = []

    def record_backend(queries, *_):
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return queries

    def get_fake_rate(variant):
        variant(0)
        return 2 if cudnn_flags[-1] == (fastest_backend == SDPBackend.CUDNN_ATTENTION) else 1

    trainer.backbone.attention_function = record_backend
    monkeypatch.setattr(trainer_module, "measure_rate", get_fake_rate)
    select_varlen_backend(job, trainer)
    assert trainer.backbone.attention_backend == fastest_backend


def test_baseline_with_different_prompts_fails_loss_check(job):
    loader = build_loader(job, ResourceCache(), "memes", precision="fp32")
    trainer = BaselineTrainer(loader, PublishedVilt(loader), 0.1)
    with torch.no_grad():
        trainer.trainables.method.text.normal_()
    with pytest.raises(ValueError, match="differ from the engine's"):
        trainer.compute_loss_error()


@pytest.mark.parametrize("baseline", ["published", "eager", "packed"])
def test_dropout_applies_only_in_training(job, baseline):
    loader = build_loader(job, ResourceCache(), "memes", precision="fp32", lr=0.0)
    if baseline == "published":
        backbone = PublishedVilt(loader)
    elif baseline == "eager":
        backbone = build_sdpa_trainer(job, loader, 0.0, is_compiled=False).backbone
    else:
        backbone = PackedVilt(loader, None)
    with_dropout = BaselineTrainer(loader, backbone, 0.1)
    without_dropout = BaselineTrainer(loader, backbone, 0.0)
    assert with_dropout.step(0) != with_dropout.step(0)
    assert without_dropout.step(0) == without_dropout.step(0)
    assert with_dropout.compute_loss_error() < 1e-5


@pytest.mark.parametrize(("fusion", "prompt_layers", "micro_batch_count"), [("head", 1, 1), ("cross", 3, 3)])
def test_packed_baseline_matches_engine_gradients(job, monkeypatch, fusion, prompt_layers, micro_batch_count):
    loader = build_loader(
        job, ResourceCache(), "imdb", fusion=fusion, prompt_layers=prompt_layers, precision="fp32", lr=0.0
    )
    monkeypatch.setattr(
        BaselineTrainer, "_split_to_fit_memory", lambda _, indices, _length: np.array_split(indices, micro_batch_count)
    )
    actual = compute_baseline_gradients(build_packed_trainer(loader), monkeypatch)
    expected = compute_engine_gradients(loader)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 1e-4 * gradient.norm(), name


def test_packed_baseline_has_no_padding_and_valid_varlen_arguments(job):
    loader = build_loader(job, ResourceCache(), "imdb", precision="fp32")
    trainer = build_packed_trainer(loader)
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return attend_per_sample(*arguments)

    trainer.backbone.attention_function = record_call
    trainer.step(0)
    for queries, keys, values, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k in calls:
        for cu_seqlens in (cu_seqlens_q, cu_seqlens_k):
            assert (cu_seqlens.dtype, cu_seqlens[0], cu_seqlens[-1]) == (torch.int32, 0, len(queries))
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
        meta_tensors = [tensor.to("meta") for tensor in (queries, keys, values, cu_seqlens_q, cu_seqlens_k)]
        assert varlen_attn(*meta_tensors, max_seqlen_q, max_seqlen_k).shape == queries.shape
    engine_lengths = loader.executor.packer.count_tokens(loader.samples, get_batch_indices(loader, 0))
    assert cu_seqlens_q.diff().tolist() == engine_lengths.tolist()


@pytest.mark.gpu
def test_packed_baseline_on_varlen_attn_matches_engine_without_synchronizing(job, monkeypatch):
    loader = build_loader(job, ResourceCache(), "memes", precision="bf16", lr=0.0)
    trainer = build_packed_trainer(loader, job.size.compile_backend)
    assert trainer.backbone.attention_function is varlen_attn
    trainer.compute_loss_error()
    actual = compute_baseline_gradients(trainer, monkeypatch)["method.text"]
    expected = compute_engine_gradients(loader)["method.text"]
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) > 0.99
    assert_steps_do_not_synchronize(trainer, range(3))


def test_baseline_that_recompiles_in_timed_round_has_no_rate(job, monkeypatch):
    run_steps = BaselineTrainer.run_steps

    def run_steps_and_clear_compiled_code(trainer, step_indices):
        sample_count = run_steps(trainer, step_indices)
        torch._dynamo.reset_code_caches()
        return sample_count

    monkeypatch.setattr(BaselineTrainer, "run_steps", run_steps_and_clear_compiled_code)
    measure_steps(job, "memes", {"engine": {}}, {"packed": 0.0})
    assert "fail_on_recompile" in job.metrics["errors"]["packed"]
    assert list(job.metrics["samples_per_second"]) == ["engine"]


@pytest.mark.parametrize("group_count", [1, 2, 3, 4])
def test_sorted_splits_minimize_padding(group_count):
    lengths = np.sort(WORKLOADS["imdb"].draw_text_lengths(17, np.random.default_rng(group_count)))

    def count_padded_tokens(split_indices):
        return sum(len(group) * group.max() for group in np.split(lengths, list(split_indices)))

    split_indices = find_min_padding_splits(lengths, group_count, granularity=2)
    assert len(split_indices) < group_count
    all_splits = combinations(range(2, 17, 2), group_count - 1)
    assert count_padded_tokens(split_indices) == min(map(count_padded_tokens, all_splits))


def test_generated_texts_have_workload_lengths(job):
    loader = build_loader(job, ResourceCache(), "imdb")
    lengths = np.diff(get_text_source(loader).tokens.offsets)
    assert lengths.tolist() == WORKLOADS["imdb"].draw_text_lengths(len(lengths), np.random.default_rng(0)).tolist()
    assert np.bincount(loader.samples.missing_mask).tolist() == [5, 6, 5]


def test_engine_and_baselines_get_same_batches_in_every_epoch(job):
    loader = build_loader(job, ResourceCache(), "imdb")
    for epoch in (1, 2):
        np.testing.assert_array_equal(loader.schedule.get_sample_order(epoch), loader.schedule.get_sample_order(0))
