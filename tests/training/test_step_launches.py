"""Counts the operations that the host dispatches around a step's CUDA graphs, which bound a small batch's rate.

The graphs are mocks on the CPU. Views and allocations are not counted, because they launch nothing.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.adapters import build_adapter_loader
from bench.host_loop import mock_idle_graphs
from bench.job import Job
from bench.lora import build_lora_loader
from bench.steps import EngineTrainer
from muap_fast.engine.cuda_graphs import GraphCache
from muap_fast.model.parameters import EncoderParameters

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU replays real graphs: see test_gpu.py")


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.section = "step"
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            self.counts["synchronizations"] += 1
        elif not operation.is_view and operation.namespace == "aten" and "empty" not in operation.__name__:
            self.counts[self.section] += 1
        return operation(*arguments, **(keywords or {}))

    @contextmanager
    def enter_section(self, section):
        previous_section, self.section = self.section, section
        yield
        self.section = previous_section


@pytest.fixture
def fixed_graph_arguments(monkeypatch):
    """As in a replay, the tensor arguments of a padded batch's function are always the same objects."""
    static_tensors = {}

    def emulate_replay(graphs, function, batch, *tensors):
        if batch.is_padded:
            static_inputs = static_tensors.setdefault(id(graphs), [tensor.clone() for tensor in tensors])
            function(batch, *static_inputs)  # A capture follows an eager call with the same tensors.
            tensors = [static.copy_(tensor) for static, tensor in zip(static_inputs, tensors, strict=True)]
        return function(batch, *tensors)

    monkeypatch.setattr(GraphCache, "__call__", emulate_replay)


def build_test_loader(directory, max_graph_tokens, method="lora", **overrides):
    job = Job("tiny", directory)
    if method == "lora":
        loader = build_lora_loader(job, None, **overrides)
    else:
        loader = build_adapter_loader(job, method, **overrides)
    loader.executor.packer = replace(loader.executor.packer, max_graph_tokens=max_graph_tokens)
    return loader


@pytest.mark.parametrize("method", ["muap", "mpvr", "lora", "muap-lora", "mora", "dcp"])
def test_step_dispatches_few_operations_outside_its_graphs(tmp_path, method):
    """It counts the copies into and out of the graphs too. Two cycles of MuAP's phases capture every graph."""
    counter = OperationCounter()
    with mock_idle_graphs(), ExitStack() as stack:
        loader = build_test_loader(tmp_path, 10**6, method)
        pack_micro_batch = loader.pack_micro_batch
        loader.pack_micro_batch = counter.enter_section("packing")(pack_micro_batch)
        trainer = EngineTrainer(loader, stack)
        trainer.run_steps(10)
        with counter:
            trainer.run_steps(5)
    assert counter.counts["synchronizations"] == 0
    assert 0 < counter.counts["step"] <= 5 * 12
    assert 0 < counter.counts["packing"] <= 5 * (24 if method == "mora" else 18)


@pytest.mark.parametrize("method", ["lora", "mora", "dcp"])
def test_graph_merges_the_updates_of_every_step(tmp_path, fixed_graph_arguments, method):
    lr = 0.1 if method == "lora" else 0.01
    losses = []
    for max_graph_tokens in (0, 10**6):
        with ExitStack() as stack:
            trainer = EngineTrainer(build_test_loader(tmp_path, max_graph_tokens, method, lr=lr, epochs=3), stack)
            trainer.run_steps(6)
            losses.append(trainer.read_losses())
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_evaluation_merges_again_after_a_replay(tmp_path, monkeypatch):
    loader = build_test_loader(tmp_path, max_graph_tokens=10**6)
    executor = loader.executor
    batch = loader.pack_micro_batch(loader.samples, np.arange(4), 0)
    parameters = executor.compute_parameters()
    expected = executor.compute_features(batch, parameters).matrix

    def replay_only_the_merge(function, batch, grad_scale, *tensors):
        for tower in executor.merged_weights.towers:
            tower.merge_parameters(EncoderParameters(*tensors))
        return [grad_scale]

    monkeypatch.setattr(executor, "_training_graphs", replay_only_the_merge)
    executor.compute_gradients(batch, 0, parameters._replace(low_rank=3 * parameters.low_rank), torch.ones(()))
    assert torch.equal(executor.compute_features(batch, parameters).matrix, expected)
