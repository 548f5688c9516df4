"""Installs the emulator in a process that has preloaded the mock runtime."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from muap_fast.modalities.image import decoding
from muap_kernels.dispatch import dispatcher, hardware
from muap_kernels.primitives.varlen import VarlenMetadata
from tests.support.emulated_gpu.launches import install_graphs, launch_on_host, list_tensors
from tests.support.emulated_gpu.torch_kernels import install_torch_kernels


def _read_lengths_from_device(argument):
    """A kernel has only `cu_seqlens`, whose values differ between the replays of a graph."""
    if not isinstance(argument, VarlenMetadata):
        return argument
    assert argument.cu_seqlens.diff().max() <= argument.max_seqlen
    return replace(argument, host_cu_seqlens=argument.cu_seqlens.numpy())


def _launch_reference(operation, *arguments, **keywords):
    def compute_reference(host_arguments):
        return operation.reference(*map(_read_lengths_from_device, host_arguments[0]), **host_arguments[1])

    assert all(tensor.is_cuda for tensor in list_tensors((arguments, keywords))), f"{operation.name} got a CPU tensor"
    return launch_on_host(operation.name, compute_reference, (arguments, keywords))


def _install_triton_kernels():
    collect_candidates = dispatcher.KernelDispatcher._collect_candidates

    def collect_emulated_candidates(self, operation, arguments, keywords):
        if self.use_triton:
            return {"emulated": partial(_launch_reference, operation)}
        return collect_candidates(self, operation, arguments, keywords)

    dispatcher.KernelDispatcher._collect_candidates = collect_emulated_candidates
    hardware._get_compiler_unavailable_reason = lambda: None
    dispatcher.KernelDispatcher.compile_ahead = lambda self: nullcontext(self)


def _replace_nccl_with_gloo():
    create_group = dist.init_process_group
    dist.init_process_group = lambda backend=None, device_id=None, **options: create_group("gloo", **options)


def _refuse_profiling(*_arguments, **_keywords):
    raise NotImplementedError("torch's profiler needs the real driver")


def install_emulator():
    install_torch_kernels()
    install_graphs()
    _install_triton_kernels()
    _replace_nccl_with_gloo()
    torch.profiler.profile.start = _refuse_profiling
    decoding.get_dali_version = lambda: None  # DALI would need the real driver.
