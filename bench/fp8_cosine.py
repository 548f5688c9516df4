"""Prints the cosine similarity of the prompts' gradient under `--fp8-backward` and under bf16. A CPU emulates FP8.

python -m bench.fp8_cosine --backbone DIR --data DIR
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from bench.workloads import get_batch_indices
from muap_fast.config.training import TrainOptions
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.preparation import build_executor, build_loader
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import Loader


def compute_prompt_gradient(loader: Loader, step_index: int, use_fp8: bool) -> Tensor:
    """Returns the task loss's gradient for the text and image prompts, flattened into one vector."""
    loader.model.fp8_backward = use_fp8
    parameters, _ = loader.executor.call_method(step_index)
    table = parameters.prompt_table
    batch = loader.pack_micro_batch(loader.samples, get_batch_indices(loader, step_index), step_index)
    gradients = loader.executor.compute_gradients(batch, step_index, parameters.detach(), table.new_ones(()))
    prompts = list(loader.model.trainables.method.alternating().values())
    return torch.cat(torch.autograd.grad(table, prompts, gradients.tensors[0])).flatten()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", required=True, help="a trained backbone; random weights are not representative")
    parser.add_argument("--data", required=True)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--batches", type=int, default=8)
    arguments = parser.parse_args(argv)
    options = TrainOptions(
        backbone=arguments.backbone,
        data=arguments.data,
        batch_size=arguments.batch_size,
        precision="bf16",
        missing="both",
        graphs=False,
    )
    device_config = resolve_device_config(options.compute)
    with tempfile.TemporaryDirectory() as run_directory:
        inputs = load_inputs(options, Path(run_directory), device_config, ResourceCache())
    loader = build_loader(inputs, build_executor(inputs, device_config), DistributedContext())
    print(device_config.description)
    for step_index in range(arguments.batches):
        bf16_gradient = compute_prompt_gradient(loader, step_index, use_fp8=False)
        fp8_gradient = compute_prompt_gradient(loader, step_index, use_fp8=True)
        print(f"batch {step_index + 1}: cosine {torch.cosine_similarity(bf16_gradient, fp8_gradient, dim=0):.4f}")


if __name__ == "__main__":
    main()
