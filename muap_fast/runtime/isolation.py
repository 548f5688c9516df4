"""Makes a public call independent of torch's global state, and restores that state afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from muap_fast.runtime.overrides import Override, SharedOverrides, restore_keys_on_exit
from muap_fast.runtime.threads import shut_down_pools

# torch, DeepSpeed and an export's script set these environment variables on import, and need them only then.
IMPORT_TIME_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK", "ORT_DISABLE_TELEMETRY"}
# Each backend and operation that may compute float32 in TF32 or bf16. They are read through torch's private accessors,
# because the public attributes in `torch.backends` are too slow to read at every call.
PRECISION_TARGETS = (("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"))


class _Float32Precision(NamedTuple):
    """torch has two APIs for this setting."""

    global_precision: str  # of `torch.set_float32_matmul_precision`
    target_precisions: list[str]  # the `fp32_precision` of each of `PRECISION_TARGETS`


_IEEE_PRECISION = _Float32Precision("highest", ["ieee" for _ in PRECISION_TARGETS])


def _get_float32_precision() -> _Float32Precision:
    """Returns `_IEEE_PRECISION` for any setting under which no target has a reduced precision."""
    target_precisions = [torch._C._get_fp32_precision_getter(*target) for target in PRECISION_TARGETS]
    if "tf32" not in target_precisions and "bf16" not in target_precisions:
        return _IEEE_PRECISION
    try:
        global_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch raises this once `fp32_precision` has been set.
        global_precision = "highest"
    return _Float32Precision(global_precision, target_precisions)


def _set_float32_precision(precision: _Float32Precision) -> None:
    torch.set_float32_matmul_precision(precision.global_precision)
    for target, target_precision in zip(PRECISION_TARGETS, precision.target_precisions, strict=True):
        # "none" inherits the backend's precision. It is tried first, since the target may have inherited before.
        torch._C._set_fp32_precision_setter(*target, "none")
        if torch._C._get_fp32_precision_getter(*target) != target_precision:
            torch._C._set_fp32_precision_setter(*target, target_precision)


_FLOAT32_OVERRIDES = SharedOverrides(
    Override(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    Override(_get_float32_precision, _set_float32_precision, _IEEE_PRECISION),
)


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Makes IEEE float32 and the CPU the defaults, and disables autocast and inference mode.

    The modes are thread-local, so threads that the package starts need no such reset.
    """
    with _FLOAT32_OVERRIDES, ExitStack() as stack:
        if torch.is_inference_mode_enabled():  # Tensors created in inference mode could never be trained or modified.
            stack.enter_context(torch.inference_mode(False))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch._C._len_torch_function_stack():  # torch implements a default device as a function mode.
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def isolate_global_state() -> Iterator[None]:
    """Wraps an entire job, including its imports, in `use_torch_defaults` with gradients enabled.

    On exit it removes the environment variables that the imports added, and shuts down the package's thread pools.
    """
    unset_variables = IMPORT_TIME_VARIABLES - os.environ.keys()
    try:
        with restore_keys_on_exit(os.environ, *unset_variables), use_torch_defaults(), torch.enable_grad():
            yield
    finally:
        shut_down_pools()
