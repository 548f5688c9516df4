"""A step's CUDA graphs, emulated on the CPU. test_gpu.py runs the real ones."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import muap_fast
from bench.host_loop import mock_cuda_graphs, mock_idle_graphs
from muap_fast.batching.batch import PackedSequences
from muap_fast.engine import cuda_graphs
from muap_fast.engine.cuda_graphs import GraphCache, StaticGraphCache, get_shape_key
from muap_fast.errors import DeviceError
from muap_fast.model.methods.muap import Muap
from muap_fast.runtime.tensor_lists import copy_tensors
from muap_fast.training.step import train_step
from muap_fast.training.step.method_pass import MethodPass
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from tests.support.recorded_graphs import CaptureCheck, RecordedGraph, record_graph
from tests.support.run_comparison import assert_runs_identical
from tests.support.tiny_encoders import EncoderDirectories
from tests.training.test_run import inject_overflow

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU replays real graphs: see test_gpu.py")


@pytest.fixture
def replay(monkeypatch):
    """Enables the graphs, except those of the towers, whose CPU attention reads the offsets on the host."""
    monkeypatch.setattr(GraphCache, "__call__", lambda graphs, function, *arguments: function(*arguments))
    with (
        mock_cuda_graphs(RecordedGraph, record_graph),
        mock.patch.object(RecordedGraph, "replay", autospec=True, side_effect=RecordedGraph.replay) as replay,
    ):
        yield replay


@pytest.fixture
def settings(tiny_settings, tiny_siglip):
    """The last batch of an epoch is short, so the sample weight and the cases' fractions vary."""
    return tiny_settings | {"backbone": tiny_siglip, "epochs": 4, "lr": 0.01, "baselines": False}


def train_without_static_graphs(settings, output_directory):
    class EagerPass(MethodPass):
        def __new__(cls, *arguments):
            return MethodPass(*arguments)

    with mock.patch.object(train_step, "StaticMethodPass", EagerPass):
        return muap_fast.train(**settings | {"output": output_directory})


@pytest.mark.parametrize("method", ["muap", "mpvr", "muap-lora", "mora", "dcp"])
def test_replayed_run_is_bit_identical_to_eager_run(settings, tmp_path, replay, method):
    settings["method"] = method
    expected = train_without_static_graphs(settings, tmp_path / "eager")
    assert replay.call_count == 0
    run = muap_fast.train(**settings)
    assert replay.call_count >= 3 * (run.metrics["steps"] - 2)
    assert_runs_identical(run, expected)


def test_resumed_run_captures_again_and_is_bit_identical(settings, tmp_path, replay):
    expected = muap_fast.train(**settings | {"output": tmp_path / "whole"})
    muap_fast.train(**settings, max_steps=7)
    assert_runs_identical(muap_fast.train(**settings, resume=True), expected)


@pytest.mark.parametrize("step_number", [6, 11], ids=["in a capture", "in a replay"])
def test_replay_skips_an_fp16_overflow(settings, tmp_path, replay, monkeypatch, step_number):
    settings["precision"] = "fp16"
    inject_overflow(monkeypatch, step_number)
    expected = train_without_static_graphs(settings, tmp_path / "eager")
    assert_runs_identical(muap_fast.train(**settings), expected)


def test_subclass_of_a_built_in_method_is_called_in_every_step(settings, replay, isolated_registries):
    call_counts = []

    class CountingMuap(Muap, name="counting-muap"):
        def forward(self, run):
            call_counts.append(self.training and torch.is_grad_enabled())
            return super().forward(run)

    run = muap_fast.train(**settings | {"method": "counting-muap"})
    assert replay.call_count == 0
    assert sum(call_counts) >= run.metrics["steps"]


def test_graph_that_misses_a_host_value_is_refused(replay):
    graphs = StaticGraphCache(torch.device("cpu"))
    total = torch.zeros(())
    increments = iter([1.0, 2.0, 30.0])

    def add_increment():
        total.add_(next(increments))
        return ()

    graphs("key", add_increment, get_state=lambda: [total])
    with pytest.raises(DeviceError, match="run with --no-graphs"):
        graphs("key", add_increment, get_state=lambda: [total])
    assert total == 1


def emulate_tower_graphs(monkeypatch):
    """A batch runs with the host's fields of the first one of its shape. Returns the batches that differed in those.

    Only the CPU's kernels may use the host, and they get the offsets that a GPU's would read from the device.
    """
    first_batches, differing_batches = {}, []
    get_varlen_metadata, dispatch = PackedSequences.get_varlen_metadata, KernelDispatcher.__call__

    def get_metadata_from_device(sequences, insertion_count):
        varlen = get_varlen_metadata(sequences, insertion_count)
        with _disable_current_modes():
            return replace(varlen, host_cu_seqlens=varlen.cu_seqlens.numpy().astype(int))

    def dispatch_unchecked(*arguments, **keywords):
        with _disable_current_modes():
            return dispatch(*arguments, **keywords)

    def run_like_a_replay(graphs, function, batch, *tensors):
        first_batch = first_batches.get((graphs, get_shape_key(batch)))
        if first_batch is None or not batch.is_padded:
            first_batches[graphs, get_shape_key(batch)] = batch.clone()
            return function(batch, *tensors)
        if any(len(first_batch.towers[i].output_index) != len(batch.towers[i].output_index) for i in batch.towers):
            differing_batches.append(batch)
        copy_tensors(first_batch.list_tensors(), batch.list_tensors())
        with CaptureCheck():
            return function(first_batch, *tensors)

    monkeypatch.setattr(PackedSequences, "get_varlen_metadata", get_metadata_from_device)
    monkeypatch.setattr(KernelDispatcher, "__call__", dispatch_unchecked)
    monkeypatch.setattr(GraphCache, "__call__", run_like_a_replay)
    return differing_batches


@pytest.mark.parametrize("is_pair", [False, True], ids=["siglip", "pair"])
@pytest.mark.parametrize("method", ["auto", "muap-lora", "mora", "dcp"])
def test_tower_graph_depends_only_on_the_shape_and_the_tensors(
    settings, tmp_path, replay, monkeypatch, method, is_pair
):
    settings |= {"method": method, "batch_size": 16, "epochs": 8, "shuffle": "uniform"}
    if is_pair:
        encoders = EncoderDirectories(tmp_path)
        settings |= {"backbone": None, "text_backbone": encoders["sentence"], "image_backbone": encoders["dinov2"]}
    expected = train_without_static_graphs(settings, tmp_path / "eager")
    differing_batches = emulate_tower_graphs(monkeypatch)
    assert_runs_identical(train_without_static_graphs(settings, settings["output"]), expected)
    assert differing_batches


def test_static_method_with_an_unused_parameter_trains_as_without_graphs(
    settings, tmp_path, replay, isolated_registries
):
    class StaticMuap(Muap, name="static-muap"):
        is_static = True

        def __init__(self, options, width):
            super().__init__(options, width)
            self.divergence_scale = torch.nn.Parameter(torch.ones(()))  # Alignment steps don't use it.

        def forward(self, run):
            prompts = super().forward(run)
            return prompts._replace(divergence=prompts.divergence * self.divergence_scale)

        def public_tensors(self):
            return super().public_tensors() | {"divergence_scale": self.divergence_scale}

    settings["method"] = "static-muap"
    expected = train_without_static_graphs(settings, tmp_path / "eager")
    assert_runs_identical(muap_fast.train(**settings), expected)
    assert replay.call_count


def test_tower_graphs_stop_at_their_memory_limit(settings, monkeypatch):
    def count_graphs(output_name):
        with (
            mock_idle_graphs(),
            mock.patch.object(cuda_graphs, "_CapturedGraph", wraps=cuda_graphs._CapturedGraph) as spy,
        ):
            muap_fast.train(**settings | {"epochs": 8, "output": settings["output"] / output_name}, val_fraction=0)
        return spy.call_count

    unlimited_count = count_graphs("unlimited")
    monkeypatch.setattr(cuda_graphs, "MAX_STATIC_BYTES", 1)
    assert count_graphs("limited") < unlimited_count
