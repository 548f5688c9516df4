"""Launches compiled kernels directly, and compiles kernels in parallel. Only this module uses Triton's internals."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from muap_kernels.dispatch import hardware

# The annotation for a kernel's integer parameter. Under `int`, Triton would compile neither None nor 1 as a constant.
Int = tl.tensor

# The `launch_metadata`, `launch_enter_hook` and `launch_exit_hook` arguments of a compiled kernel's launcher.
_NO_LAUNCH_HOOKS = (None, None, None)
# For each specialization: the compiled kernel, and the values of its `tl.constexpr` parameters in their order.
_compiled_kernels: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
# Inside `compile_ahead`, the kernels that have been submitted for compilation.
_pending_kernels: ContextVar[set[Any] | None] = ContextVar("pending_kernels", default=None)


def cdiv(size: int, block_size: int) -> int:
    """Divides and rounds up. `triton.cdiv` takes microseconds on the host, as does `triton.next_power_of_2`."""
    return -(-size // block_size)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def launch_kernel(kernel: Any, grid: tuple[int, int, int], *arguments: Any, **constants: Any) -> None:
    """Equals `kernel[grid](*arguments, **constants)`, without Triton's slower lookup of the compiled kernel.

    `constants` are the `tl.constexpr` parameters, which must come last in the kernel's signature, and compiler options
    such as `num_warps`.
    """
    if hardware.INTERPRETED:
        kernel[grid](*arguments, **constants)
        return
    pending_kernels = _pending_kernels.get()
    if pending_kernels is not None:
        pending_kernels.add(_compile_kernel(kernel, arguments, constants))
        return

    active_driver = driver.active
    device_index = active_driver.get_current_device()
    # The key has every property that Triton specializes a kernel on.
    key = [kernel.fn, device_index, *constants, *constants.values()]
    raw_arguments = list(arguments)
    for index, argument in enumerate(arguments):
        argument_type = type(argument)
        if argument_type is int:
            # Whether it is 1, whether it is a multiple of 16, and the bits that decide its integer type.
            key.append((argument == 1, argument & 15 == 0, argument >> 31))
        elif argument is None or argument_type is float:
            key.append(argument_type)
        elif argument_type is Tensor or isinstance(argument, Tensor):  # The identity test is the faster one.
            address = argument.data_ptr()
            raw_arguments[index] = address
            key += (argument.dtype, address & 15 == 0)
        else:  # The argument is a TMA descriptor.
            key += (argument_type, argument.base.dtype, *argument.block_shape)

    entry = _compiled_kernels.get(tuple(key))
    if entry is None:
        constexpr_values = [constants[name] for name in kernel.arg_names[len(arguments) :]]
        entry = (_load_kernel(_compile_kernel(kernel, arguments, constants)), constexpr_values)
        _compiled_kernels[tuple(key)] = entry
    compiled, constexpr_values = entry
    stream = active_driver.get_current_stream(device_index)
    compiled.run(
        *grid, stream, compiled.function, compiled.packed_metadata, *_NO_LAUNCH_HOOKS, *raw_arguments, *constexpr_values
    )


def _compile_kernel(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    """Returns the compiled kernel, or inside `compile_ahead` a future of it."""
    assert not any(parameter.is_constexpr for parameter in kernel.params[: len(arguments)])
    # Triton 3.10 stops fusing multiplications and additions by default, which would change both speed and rounding.
    return kernel.run(*arguments, grid=None, warmup=True, **constants, enable_fp_fusion=True)


def _load_kernel(kernel: Any) -> Any:
    """Loads a result of `_compile_kernel` onto the device, and returns the compiled kernel.

    Triton 3.6 also builds a launcher in C here, which takes as long as compiling a small kernel.
    """
    compiled = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
    compiled[1, 1, 1]  # Indexing with a grid loads the kernel, and does not launch it.
    return compiled


@contextmanager
def compile_ahead() -> Iterator[None]:
    """Makes `launch_kernel` compile its kernel on another thread instead of running it. Exiting waits for them all.

    A kernel that fails to compile here is compiled again at its first real launch, which reports the error.
    """
    active_driver = driver.active
    pending_kernels: set[Any] = set()
    with ThreadPoolExecutor(
        max_workers=len(os.sched_getaffinity(0)),
        thread_name_prefix="compile",
        initializer=active_driver.set_current_device,
        initargs=(active_driver.get_current_device(),),
    ) as pool:
        reset_token = _pending_kernels.set(pending_kernels)
        try:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield
        finally:
            _pending_kernels.reset(reset_token)
        for kernel in pending_kernels:
            pool.submit(_load_kernel, kernel)
