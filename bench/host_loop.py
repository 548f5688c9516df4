"""Measures the host's time for a step of `muap train` on SigLIP, without a GPU: `python -m bench.host_loop`.

It runs the real training loop, with its loader, monitor and log, on narrow towers. Each CUDA graph is a mock whose
replay does nothing, so the time is that of the Python code around the graphs. A GPU's launches would add to it.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

import muap_fast
from bench.isolation import use_empty_cache
from bench.job import Job
from bench.sizes import SIZES
from bench.workloads import ensure_backbone_directory, ensure_data_directory
from muap_fast.embedding import stores
from muap_fast.engine import cuda_graphs
from muap_fast.engine.executor import Executor
from muap_fast.training import preparation

METHODS = ("muap", "lora", "mora", "dcp")
BATCH_SIZE = 32
STEPS_PER_EPOCH = 25
EPOCH_COUNT = 8
NARROW_SIGLIP_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 6,
    "image_size": 32,
    "patch_size": 16,
}


@contextmanager
def mock_cuda_graphs(graph_class: Any, capture: Any) -> Iterator[None]:
    """Makes training on a CPU take a GPU's path. The arguments replace `torch.cuda`'s `CUDAGraph` and `graph`."""
    build_executor = preparation.build_executor

    def build_padding_executor(*arguments: Any) -> Executor:
        executor = build_executor(*arguments)
        executor.packer = replace(executor.packer, max_graph_tokens=executor.packer.token_budget)
        return executor

    replacements = {
        "CUDAGraph": graph_class,
        "graph": capture,
        "Stream": object,
        "stream": lambda stream: nullcontext(),
        "graph_pool_handle": object,
        "synchronize": lambda: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replacements))
        stack.enter_context(mock.patch.object(cuda_graphs, "supports_graphs", lambda device: True))
        stack.enter_context(mock.patch.object(preparation, "build_executor", build_padding_executor))
        stack.enter_context(mock.patch.object(stores, "get_spare_device_bytes", lambda device: 2**30))
        yield


class _IdleGraph:
    def replay(self) -> None:
        pass


@contextmanager
def mock_idle_graphs() -> Iterator[None]:
    """A graph's results stay those of its capture, so they are not compared with a new call's."""
    with (
        mock_cuda_graphs(_IdleGraph, lambda *_, **__: nullcontext()),
        mock.patch.object(cuda_graphs, "require_agreement", lambda *_: None),
    ):
        yield


class _StepClock(muap_fast.Callback):
    """Records the CPU time of all threads after each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, record: dict[str, Any]) -> None:
        self.times.append(time.process_time())


def measure_step_milliseconds(job: Job, method: str, epoch_count: int = EPOCH_COUNT) -> float:
    """Returns the median, which excludes the steps that capture a graph or write a checkpoint."""
    clock = _StepClock()
    with use_empty_cache(job) as directory, mock_idle_graphs():
        muap_fast.train(
            data=ensure_data_directory(job, "siglip", (BATCH_SIZE * STEPS_PER_EPOCH,)),
            backbone=ensure_backbone_directory(job, "siglip"),
            output=directory / "run",
            method=method,
            missing="both",
            batch_size=BATCH_SIZE,
            epochs=epoch_count,
            val_fraction=0.0,
            baselines=False,
            callbacks=[clock],
        )
    return 1000 * median(end - start for start, end in pairwise(clock.times))


def main() -> None:
    torch.set_num_threads(1)
    size = replace(SIZES["tiny"], siglip_config=NARROW_SIGLIP_CONFIG)
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(SIZES, narrow=size):
        job = Job("narrow", Path(directory))
        milliseconds = {method: measure_step_milliseconds(job, method) for method in METHODS}
    for method, value in milliseconds.items():
        print(f"{method}: {value:.2f} ms")


if __name__ == "__main__":
    main()
