"""Training behavior that requires a GPU: synchronization, CUDA graphs and autotuning."""

import pytest
import torch
from safetensors.torch import load_file

import muap_fast
from muap_fast.engine import cuda_graphs as graphs
from muap_fast.training.monitoring.monitor import Monitor
from muap_fast.training.step.train_step import TrainStep
from muap_kernels.dispatch import dispatcher

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["muap", "mpvr", "lora", "muap-lora", "mora", "dcp"])
def settings(tiny_settings, tiny_siglip, request):
    """With factors or weight updates, a CUDA graph also reads merged weights that change between its replays."""
    if request.param in ("lora", "mora", "dcp"):
        tiny_settings["backbone"] = tiny_siglip
    return tiny_settings | {"method": request.param, "precision": "bf16", "backbone_dropout": 0.1, "validations": 1}


def train_adapter(settings, name, **overrides):
    return load_file(
        muap_fast.train(**settings | {"output": settings["output"] / name} | overrides).folder / "adapter.safetensors"
    )


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("use_graphs", [False, True])
def test_warm_step_never_synchronizes(settings, monkeypatch, use_graphs):
    """The debug mode also covers the loader's thread. With one batch per epoch, every step has the same shape."""
    original_step = TrainStep.step
    original_add_step = Monitor.add_step
    checked_steps = []

    def step_in_debug_mode(self, batch, *args):
        if batch.step_index >= 7:  # By then every phase has occurred twice, which captures its graphs.
            checked_steps.append(batch.step_index)
            torch.cuda.set_sync_debug_mode("error")
        return original_step(self, batch, *args)

    def add_step_and_leave_debug_mode(*arguments):
        original_add_step(*arguments)
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "step", step_in_debug_mode)
    monkeypatch.setattr(Monitor, "add_step", add_step_and_leave_debug_mode)
    try:
        muap_fast.train(**settings | {"batch_size": 29, "epochs": 14}, graphs=use_graphs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert checked_steps == list(range(7, 14))


def test_graphs_are_replayed_and_bit_identical_to_eager_calls(settings, monkeypatch):
    replays = []
    original_replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or original_replay(graph))
    graphed = train_adapter(settings, "graphed", epochs=8)
    assert len(replays) > 2 * len(set(replays)) > 0
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)
    torch.testing.assert_close(train_adapter(settings, "eager", epochs=8), graphed, atol=0, rtol=0)


def test_second_run_skips_autotuning_and_is_bit_identical(settings, monkeypatch):
    first = train_adapter(settings, "first")
    monkeypatch.setattr(dispatcher, "find_fastest", lambda name, *_, **__: pytest.fail(f"{name} was tuned again"))
    torch.testing.assert_close(train_adapter(settings, "second"), first, atol=0, rtol=0)
