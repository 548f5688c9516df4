"""The properties of the device that launchers depend on, and the reasons why a kernel cannot run on it."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

INTERPRETED: bool = triton.knobs.runtime.interpret
TRITON_VERSION: str = triton.__version__
# The Triton releases for which the Gluon kernel's barriers are verified in its machine code. A wrong barrier hangs
# the GPU.
GLUON_RELEASES = ("3.6", "3.9")

AMPERE_CAPABILITY = 80
HOPPER_CAPABILITY = 90


@dataclass(frozen=True)
class Hardware:
    capability: int  # CUDA compute capability times 10: 80 for an A100, 90 for an H100, 0 without a GPU
    multiprocessor_count: int
    shared_memory_bytes: int = 0  # the maximum for one Triton program


def is_rocm() -> bool:
    return torch.version.hip is not None


@cache
def get_hardware() -> Hardware:
    """Describes the current device. The result is cached, since a process uses only one device."""
    if not torch.cuda.is_available():
        return Hardware(capability=0, multiprocessor_count=1)
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    if is_rocm():
        # AMD numbers its GPUs separately, and an MI300's 9.4 would be taken for Hopper. Like Ampere, they have bf16.
        return Hardware(AMPERE_CAPABILITY, properties.multi_processor_count)
    capability = properties.major * 10 + properties.minor
    return Hardware(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def has_tensor_cores_for(dtype: torch.dtype) -> bool:
    """Whether Triton multiplies matrices of `dtype` on tensor cores.

    It uses none before Ampere. The kernels multiply float32 in IEEE precision, which tensor cores do not support.
    """
    return dtype.itemsize == 2 and get_hardware().capability >= AMPERE_CAPABILITY


def get_triton_release() -> str:
    """Returns the installed Triton's major and minor version, such as "3.9"."""
    return ".".join(TRITON_VERSION.split(".")[:2])


def get_gluon_unavailable_reason() -> str | None:
    """Returns why the Gluon kernel is not a candidate in this process, or None if it is one."""
    if INTERPRETED or get_hardware().capability != HOPPER_CAPABILITY:
        return "it needs a Hopper GPU"
    if get_triton_release() not in GLUON_RELEASES:
        return f"its barriers are verified under Triton {' and '.join(GLUON_RELEASES)}, and this is {TRITON_VERSION}"
    return None


def get_triton_unavailable_reason(dtype: torch.dtype) -> str | None:
    """Returns why the Triton kernels cannot run on `dtype` in this process, or None if they can."""
    if not INTERPRETED and torch.cuda.is_available():
        return _get_compiler_unavailable_reason()
    return _get_interpreter_unavailable_reason(dtype)


def _get_compiler_unavailable_reason() -> str | None:
    if is_rocm():
        return "they are written for NVIDIA's GPUs"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # This call builds a C module, and the exception's type depends on how that fails.
        return f"Triton needs a C compiler and Python's headers: {error}"
    return None


def _get_interpreter_unavailable_reason(dtype: torch.dtype) -> str | None:
    if not isinstance(tl.sum, InterpretedFunction):
        return "without a GPU they need Triton's interpreter: set TRITON_INTERPRET=1 before Triton is imported"
    if dtype == torch.bfloat16:
        return "Triton's interpreter computes bf16 incorrectly"
    if get_triton_release() == "3.6" and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        return "Triton 3.6's interpreter needs numpy below 2.4"
    return None


def _has_nvidia_device() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def get_gpu_unavailable_reason() -> str | None:
    """Returns why torch cannot use an installed GPU, or None if it can, none is installed or the user has hidden it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not _has_nvidia_device():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # Only this error states the cause, such as a driver that is too old.
        return f"torch is built for CUDA {torch.version.cuda}, and reports: {' '.join(str(error).split())}"
    return None
