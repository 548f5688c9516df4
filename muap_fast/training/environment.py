"""Describes the devices, kernels and libraries that a run on this machine would use."""

import platform
from collections import Counter
from importlib import metadata

import torch

from muap_fast.config.compute import ComputeOptions
from muap_fast.errors import DeviceError
from muap_fast.modalities.image.decoding import get_decoder
from muap_fast.runtime.device_config import DeviceConfig, resolve_device_config
from muap_fast.storage.files import get_cache_root
from muap_fast.training.step.optimizer import import_apex_adam
from muap_kernels.backends import cublaslt
from muap_kernels.dispatch import hardware

REPORTED_DISTRIBUTIONS = ("muap-fast", "torch", "triton", "transformers", "deepspeed")
DALI_DISTRIBUTIONS = ("nvidia-dali-cuda130", "nvidia-dali-cuda120")


def get_installed_version(*distribution_names: str) -> str | None:
    """Returns the version of the first of `distribution_names` that is installed, or None."""
    for name in distribution_names:
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return None


def get_library_versions() -> dict[str, str | None]:
    return {
        "python": platform.python_version(),
        **{name: get_installed_version(name) for name in REPORTED_DISTRIBUTIONS},
        "cuda": torch.version.cuda,
        "dali": get_installed_version(*DALI_DISTRIBUTIONS),
    }


def _describe_gpus(device_config: DeviceConfig) -> str:
    if device_config.on_gpu:
        memory_gib = torch.cuda.get_device_properties(device_config.device).total_memory / 2**30
        architecture = "ROCm" if hardware.is_rocm() else f"sm_{hardware.get_hardware().capability}"
        return f"{torch.cuda.device_count()}, {architecture}, {memory_gib:.0f} GiB each"
    reason = hardware.get_gpu_unavailable_reason()
    return f"can't be used: {reason}" if reason else "none"


def _describe_triton(device_config: DeviceConfig) -> str:
    if reason := hardware.get_triton_unavailable_reason(device_config.dtype):
        return f"can't run: {reason}"
    return "run in the interpreter, with --kernels triton" if hardware.INTERPRETED else "compiled on first use"


def _describe_gluon() -> str:
    reason = hardware.get_gluon_unavailable_reason()
    return f"not a candidate: {reason}" if reason else "a candidate in bf16"


def _describe_autotune_cache(device_config: DeviceConfig) -> str:
    implementation_names = device_config.create_dispatcher().autotune_cache.values()
    counts_by_backend = Counter(name.partition("-")[0] for name in implementation_names)
    return ", ".join(f"{name} for {count} calls" for name, count in counts_by_backend.most_common()) or "nothing"


def _describe_decoder(device_config: DeviceConfig) -> str:
    name = get_decoder("auto", device_config.device).name
    return name if get_installed_version(*DALI_DISTRIBUTIONS) else f"{name}; DALI isn't installed"


def _describe_apex() -> str:
    try:
        import_apex_adam()
    except DeviceError:
        return "not installed with its CUDA extensions; only --optimizer apex needs it"
    return "installed; used with --optimizer apex"


def describe_environment(options: ComputeOptions) -> dict[str, str]:
    """Maps the title of each line of `muap doctor` to its text."""
    device_config = resolve_device_config(options)
    return {
        "A run uses": device_config.description,
        "GPUs": _describe_gpus(device_config),
        "Triton": _describe_triton(device_config),
        "Gluon MLP": _describe_gluon(),
        "cuBLASLt": cublaslt.describe_binding(device_config.on_gpu),
        "Tuned so far": _describe_autotune_cache(device_config),
        "Decoder": _describe_decoder(device_config),
        "apex": _describe_apex(),
        "Cache": str(get_cache_root()),
        "Versions": ", ".join(f"{name} {version or 'absent'}" for name, version in get_library_versions().items()),
    }
