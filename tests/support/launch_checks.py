"""Checks that need a process with the mock GPU driver.

`test_ahead_of_time` runs this module with the name of a check and a compute capability as its arguments.
"""

import ctypes
import sys
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

from bench.mock_gpu import MockGpu
from muap_kernels.dispatch import dispatcher, hardware, launching
from muap_kernels.dispatch.launching import compile_ahead, launch_kernel
from muap_kernels.ops import prompt_input
from muap_kernels.ops.attention import ATTENTION
from muap_kernels.ops.attention_backward import ATTENTION_BACKWARD
from muap_kernels.ops.linear import LINEAR
from muap_kernels.ops.mlp import GLUON, MLP, MLP_BACKWARD
from muap_kernels.primitives.fp8 import quantize_rows
from tests.support import tiny
from tests.support.ahead_of_time import inspect_kernel
from tests.support.operands import OperandFactory, make_gelu_grad
from tests.support.parity import ParityInputs, build_executor, build_model


@triton.jit
def fill_kernel(output_ptr, value, offset, count, optional_ptr, BLOCK: tl.constexpr):
    tl.store(output_ptr + tl.arange(0, BLOCK), value + offset, mask=tl.arange(0, BLOCK) < count)
    if optional_ptr is not None:
        tl.store(optional_ptr, value)


def check_direct_launch_matches_triton(gpu):
    """The driver gets the same module, grid and arguments, for every property that Triton specializes on."""
    gpu.get_variable("argument_count", ctypes.c_int).value = 3
    last_launch = gpu.get_variable("last_launch", ctypes.c_uint32 * 8)
    buffer = torch.zeros(64)
    base_call = {"output": buffer, "count": 7, "optional": None, "block": 16, "warp_count": 4}
    alternatives = {
        "output": [buffer[1:], buffer[4:], buffer.half()],
        "count": [1, 16, 32, 9, 2**31 + 1],
        "optional": [buffer],
        "block": [32],
        "warp_count": [2],
    }
    calls = [base_call]
    for name, values in alternatives.items():
        calls += [base_call | {name: value} for value in values]

    module_ids = set()
    for index, call in enumerate(calls + calls):  # The second pass finds each kernel in the cache.
        value = index + 1.5
        offset = index % 14 + 2  # never 1 or a multiple of 16, so it does not specialize the kernel
        arguments = (call["output"], value, offset, call["count"], call["optional"])
        constants = {"BLOCK": call["block"], "num_warps": call["warp_count"]}
        fill_kernel[3, 2, 1](*arguments, **constants, enable_fp_fusion=True)
        expected = list(last_launch)
        last_launch[:] = [0] * 8
        launch_kernel(fill_kernel, (3, 2, 1), *arguments, **constants)
        assert list(last_launch) == expected, call
        module_ids.add(expected[0])
    assert len(module_ids) == 9


def check_compile_ahead_covers_first_step(gpu):
    """After compiling ahead, neither the first step nor its autotuning compiles a kernel."""
    with tempfile.TemporaryDirectory() as directory:
        sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 256}
        model = build_model(tiny.write_backbone(Path(directory), **sizes), precision="bf16")
    executor = build_executor(model)
    executor.dispatcher = dispatcher.KernelDispatcher(executor.dispatcher.device, use_triton=True)
    thread_names = []
    original_compile = triton.compiler.compile

    def compile_and_record_thread(*args, **kwargs):
        thread_names.append(threading.current_thread().name)
        return original_compile(*args, **kwargs)

    def select_last_kernel(operation_name, calls, expected, on_gpu):
        for call in calls.values():
            call()
        return [name for name in calls if name.startswith(("triton", "gluon"))][-1]

    triton.compiler.compile = compile_and_record_thread
    dispatcher.find_fastest = select_last_kernel
    batch = ParityInputs.from_random([5, 9], [0, 1]).pack_batch(executor, typical_token_count=5000)
    executor._compile_kernels(batch, training=True)
    module_count = gpu.get_variable("module_count").value
    assert gpu.get_variable("launch_count").value == 0

    executor.warm_up(batch, training=True)
    assert gpu.get_variable("launch_count").value > 0
    assert gpu.get_variable("module_count").value == module_count == len(thread_names)
    assert all(name.startswith("compile") for name in thread_names)


def check_failed_compile_ahead_is_retried(gpu):
    original_compile = triton.compiler.compile
    pending_errors = [MemoryError()]

    def compile_after_one_failure(*args, **kwargs):
        if pending_errors:
            raise pending_errors.pop()
        return original_compile(*args, **kwargs)

    triton.compiler.compile = compile_after_one_failure
    launch = partial(launch_kernel, fill_kernel, (1, 1, 1), torch.zeros(16), 0.5, 2, 7, None, BLOCK=16)
    with compile_ahead():
        launch()
    assert not pending_errors
    launch()
    assert gpu.get_variable("launch_count").value == 1


def check_gemm_candidates_fit_device(gpu):
    """A launch raises an error if the kernel needs more shared memory than the device has."""
    compiled_kernels = []
    original_load = launching._load_kernel

    def load_and_record(kernel):
        compiled_kernels.append(kernel)
        return original_load(kernel)

    launching._load_kernel = load_and_record
    factory = OperandFactory("cpu", torch.bfloat16)
    x = factory.make_normal(7, 768)
    fp8_x = quantize_rows(x, x.dtype)
    up = factory.make_linear(3072, 768)
    down_transposed = factory.make_linear(768, 3072).transposed
    for operation, *arguments in [
        (LINEAR, x, up, factory.make_normal(7, 3072)),
        (LINEAR, fp8_x, down_transposed),
        (MLP, x, up, factory.make_dropout(7, 0.1), True),
        (MLP_BACKWARD, fp8_x, down_transposed, make_gelu_grad(factory, 7, 3072), None),
    ]:
        candidates = operation.get_kernels(*arguments)
        size_classes = {size_class for name in candidates for size_class in operation.size_classes[name]}
        assert size_classes == {"small", "medium", "large"}
        for launch in candidates.values():
            launch(*arguments)

    if hardware.get_hardware().capability == 100:
        with tempfile.TemporaryDirectory() as directory:
            for kernel in compiled_kernels:
                assert inspect_kernel(kernel, "triton", Path(directory))["spilled_bytes"] == 0


def compile_gluon_kernel_without_cache(gpu):
    """The caller checks that the process prints nothing at exit."""
    factory = OperandFactory("cpu", torch.bfloat16)
    arguments = (factory.make_normal(7, 64), factory.make_linear(256, 64), None, False)
    triton.knobs.compilation.always_compile = True
    MLP.get_kernels(*arguments)[GLUON](*arguments)
    assert gpu.get_variable("launch_count").value == 1


def check_single_token_prompt_compiles(gpu):
    """A class token is such a prompt. The compiler makes an argument of 1 a constant, and the interpreter does not."""
    factory = OperandFactory("cpu", torch.bfloat16)
    varlen = replace(factory.make_varlen([7]), source_indices=torch.arange(7, dtype=torch.int32))
    prompt_input.launch_forward(factory.make_normal(6, 64), None, None, 1e-6, factory.make_normal(3, 1, 64), varlen)

    forward_arguments = (factory.make_normal(7, 3 * 64), varlen, 1, None)
    tail_length = 1
    arguments = (*forward_arguments, ATTENTION.reference(*forward_arguments), factory.make_normal(7, 64), tail_length)
    (launch,) = ATTENTION_BACKWARD.get_kernels(*arguments).values()
    launch(*arguments)
    assert gpu.get_variable("launch_count").value == 3


if __name__ == "__main__":
    check_name, capability = sys.argv[1:]
    globals()[check_name](MockGpu(int(capability)))
