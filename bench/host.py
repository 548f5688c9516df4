"""Measures the host's time to launch a training step on Hopper, without a GPU: `python -m bench.host`.

The model has ViLT's depth but is narrow, and the batch has one sample, so that torch's own arithmetic is negligible.
Triton and the cuBLASLt binding run as on a GPU, down to mocks of the driver and the matmul, which return immediately.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench import ROOT, mock_gpu
from bench.job import Job
from bench.sizes import SIZES
from bench.workloads import build_loader
from muap_fast.engine.executor import Gradients
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import Loader, StepBatch
from muap_fast.training.step.optimizer import Optimizer
from muap_fast.training.step.train_step import TrainStep
from muap_kernels.backends import cublaslt, cublaslt_build
from muap_kernels.dispatch import dispatcher

NARROW_VILT_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 1,
    "image_size": 48,
    "patch_size": 4,
}
# The implementations that autotuning selects on an H200, in order of preference.
H200_IMPLEMENTATION_PREFIXES = ("cublaslt-1", "gluon", "triton")
STEP_COUNT = 100


def _build_idle_cublaslt(directory: Path) -> cublaslt.Binding:
    """Returns the binding, compiled against a mock of cuBLASLt that computes nothing."""
    library_path = directory / "cublaslt.so"
    cublaslt_build.compile_binding(library_path, ROOT / "csrc" / "testing" / "mock_cublaslt.cu", "-Xlinker=-Bsymbolic")
    ctypes.c_int.in_dll(ctypes.CDLL(str(library_path)), "mock_idle").value = 1
    return cublaslt.Binding(library_path)


def _select_as_on_h200(name: str, calls: Mapping[str, Any], expected: Any, on_gpu: bool) -> str:
    """Replaces `find_fastest`, which cannot time anything on the mock."""
    return next(key for prefix in H200_IMPLEMENTATION_PREFIXES for key in calls if key.startswith(prefix))


def _measure_median_milliseconds(run_step: Callable[[int], object]) -> float:
    durations = []
    for step_index in range(STEP_COUNT):
        start_time = time.thread_time()
        run_step(step_index)
        durations.append(time.thread_time() - start_time)
    return 1000 * median(durations)


def _measure_step_parts(loader: Loader) -> dict[str, float]:
    executor = loader.executor
    executor.dispatcher = dispatcher.KernelDispatcher(executor.dispatcher.device, use_triton=True)
    loader.typical_token_count = 2 * dispatcher.MAX_MEDIUM_TOKEN_COUNT  # selects the kernels of a large batch
    batch = loader.pack_micro_batch(loader.samples, np.arange(1), 0)
    parameters = executor.compute_parameters()
    run_encoder = partial(executor.compute_gradients, batch, 0, parameters, parameters.prompt_table.new_ones(()))
    zero_tensors = [torch.zeros_like(gradient) for gradient in run_encoder().tensors]
    zero_gradients = Gradients(parameters.prompt_table.new_zeros(()), None, zero_tensors)
    optimizer = Optimizer(loader.model.trainables, "torch", scales_loss=False)
    train_step = TrainStep(executor, optimizer, loader.distributed)

    def run_step_without_encoder(step_index: int) -> None:
        step_batch = StepBatch(step_index, np.ones(3, int), 0.0, iter([lambda *_: zero_gradients]))
        train_step.step(step_batch, loader.schedule.get_phase(step_index), 1e-3)

    with closing(train_step):
        return {
            "the encoder, forward and backward": _measure_median_milliseconds(lambda _: run_encoder()),
            "prompts, DeepSpeed and the optimizer": _measure_median_milliseconds(run_step_without_encoder),
        }


def measure_host_time(directory: Path) -> dict[str, float]:
    """Returns the milliseconds of each part of a step. The process must have the mock driver's environment."""
    torch.set_num_threads(1)
    mock_gpu.MockGpu(90)
    size = replace(SIZES["gpu"], vilt_config=NARROW_VILT_CONFIG, batch_size=8, batch_count=1)
    with (
        mock.patch.dict(SIZES, narrow=size),
        mock.patch.object(cublaslt, "get_implementations", _build_idle_cublaslt(directory).get_implementations),
        mock.patch.object(cublaslt, "get_current_stream", lambda device: 0),
        mock.patch.object(dispatcher, "find_fastest", _select_as_on_h200),
    ):
        job = Job("narrow", directory)
        return _measure_step_parts(build_loader(job, ResourceCache(), "memes", precision="bf16", backbone_dropout=0.1))


def main() -> None:
    """Starts this module again with a directory as its argument, because the mock driver must be set at startup."""
    if len(sys.argv) > 1:
        for name, milliseconds in measure_host_time(Path(sys.argv[1])).items():
            print(f"{name}: {milliseconds:.2f} ms")
        return
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | mock_gpu.build_mock_environment(Path(directory)) | {"MUAP_CACHE": directory}
        subprocess.run([sys.executable, "-m", "bench.host", directory], env=environment, check=True)


if __name__ == "__main__":
    main()
