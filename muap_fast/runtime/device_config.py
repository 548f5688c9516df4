"""The device, precision and kernels that a process uses, and the autotune cache on disk for that combination."""

import hashlib
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from muap_fast.config.compute import ComputeOptions, Precision
from muap_fast.errors import ArtifactError, DeviceError
from muap_fast.runtime.console import ONCE_PER_PROCESS, logger
from muap_fast.runtime.distributed import select_gpu
from muap_fast.storage.files import get_cache_root, read_json_object, write_json
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.dispatcher import KernelDispatcher, compute_source_digest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AUTOTUNE_CACHE_FILE = "plans/{}.json"  # relative to the cache root, and formatted with `DeviceConfig.signature`


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    precision: Precision
    use_triton: bool

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def description(self) -> str:
        """A summary for the user, such as "NVIDIA H200, bf16, Triton kernels"."""
        if self.on_gpu:
            device_name = torch.cuda.get_device_name(self.device)
        else:
            device_name = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
        if not self.use_triton:
            backend_name = "PyTorch operations"
        elif hardware.INTERPRETED:
            backend_name = "Triton kernels (interpreted)"
        else:
            backend_name = "Triton kernels"
        return f"{device_name}, {self.precision}, {backend_name}"

    @cached_property
    def signature(self) -> str:
        """A hash of the hardware and software. An autotune cache is reused only under the same signature."""
        components = (
            self.description,
            torch.backends.cpu.get_cpu_capability(),
            torch.__version__,
            hardware.TRITON_VERSION,
            compute_source_digest(),
        )
        return hashlib.sha256(repr(components).encode()).hexdigest()[:16]

    def create_dispatcher(self) -> KernelDispatcher:
        """Returns a dispatcher that starts with the saved autotune cache."""
        return KernelDispatcher(self.device, self.use_triton, self._load_autotune_cache())

    def save_autotune_cache(self, autotune_cache: dict[str, str]) -> None:
        """Adds the new entries of `autotune_cache` to the file, and keeps the entries that are already there.

        A failure to write is ignored, since its only effect is that the next process tunes again.
        """
        saved_cache = self._load_autotune_cache()
        if autotune_cache.keys() - saved_cache.keys():
            with suppress(OSError):
                write_json(self._get_autotune_cache_path(), autotune_cache | saved_cache)

    def _get_autotune_cache_path(self) -> Path:
        return get_cache_root() / AUTOTUNE_CACHE_FILE.format(self.signature)

    def _load_autotune_cache(self) -> dict[str, str]:
        try:
            return read_json_object(self._get_autotune_cache_path())
        except ArtifactError:  # The file is missing or corrupt.
            return {}


def _get_named_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return device
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= gpu_count:
        raise DeviceError(f"--device names {name}, but the number of usable GPUs is {gpu_count}")
    return select_gpu() if device.index is None else device


def _select_device() -> torch.device:
    if torch.cuda.is_available():
        return select_gpu()
    if reason := hardware.get_gpu_unavailable_reason():
        logger.warning(f"This machine's GPU can't be used, so this runs on the CPU: {reason}", extra=ONCE_PER_PROCESS)
    return torch.device("cpu")


def _resolve_precision(requested_precision: Precision | None, on_gpu: bool) -> Precision:
    if not on_gpu:
        return requested_precision or "fp32"
    if hardware.get_hardware().capability >= hardware.AMPERE_CAPABILITY:
        return requested_precision or "bf16"
    if requested_precision == "bf16":
        raise DeviceError("--precision bf16 needs an Ampere GPU or a later one: use fp16")
    return requested_precision or "fp16"


def _check_triton_support(precision: Precision) -> None:
    """Raises `DeviceError` if the Triton kernels cannot run, and warns if a Hopper GPU cannot use the Gluon kernel."""
    if reason := hardware.get_triton_unavailable_reason(DTYPES[precision]):
        raise DeviceError(f"the Triton kernels can't run here ({reason}): use --kernels torch")
    is_gluon_target = precision == "bf16" and hardware.get_hardware().capability == hardware.HOPPER_CAPABILITY
    if is_gluon_target and (reason := hardware.get_gluon_unavailable_reason()):
        logger.warning(
            f"The Gluon MLP kernel is off, so this run falls back to slower Triton kernels: {reason}",
            extra=ONCE_PER_PROCESS,
        )


def resolve_device_config(options: ComputeOptions, device_name: str | None = None) -> DeviceConfig:
    """Selects the device unless `device_name` does, and the precision and kernels that `options` leaves unset."""
    device = _select_device() if device_name is None else _get_named_device(device_name)
    if device_name == "cpu" and options.kernels == "triton":
        raise DeviceError("--kernels triton needs a GPU, but --device names the CPU")
    on_gpu = device.type == "cuda"
    # A device that was selected here is already the current one.
    with torch.accelerator.device_index(None if device_name is None else device.index):
        precision = _resolve_precision(options.precision, on_gpu)
    on_nvidia_gpu = on_gpu and not hardware.is_rocm()
    use_triton = options.kernels == "triton" or (options.kernels == "auto" and on_nvidia_gpu)
    if use_triton:
        _check_triton_support(precision)
    return DeviceConfig(device, precision, use_triton)
