"""The selection of the device, precision and kernels, with torch's description of the GPUs mocked."""

import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from muap_fast.config.compute import ComputeOptions
from muap_fast.config.training import TrainOptions
from muap_fast.errors import DeviceError
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.distributed import initialize_process_group
from muap_fast.training.environment import describe_environment
from muap_fast.training.preparation import validate_device_support
from muap_kernels.dispatch import hardware

PYPROJECT_PATH = Path(__file__).parents[2] / "pyproject.toml"


def mock_gpus(monkeypatch, device_count, current_index, capability=hardware.HOPPER_CAPABILITY):
    state = SimpleNamespace(current_index=current_index)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current_index)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(state, "current_index", index))
    monkeypatch.setattr(hardware, "get_hardware", lambda: SimpleNamespace(capability=capability))


def set_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_amd_gpu_is_not_detected_as_hopper(monkeypatch):
    properties = SimpleNamespace(major=9, minor=4, multi_processor_count=304)
    return_values = {
        "is_available": True,
        "current_device": 0,
        "set_device": None,
        "get_device_name": "MI300X",
        "get_device_properties": properties,
    }
    for name, return_value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=return_value))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(hardware, "INTERPRETED", False)
    monkeypatch.setattr(hardware, "get_hardware", hardware.get_hardware.__wrapped__)

    device_config = resolve_device_config(ComputeOptions())
    assert (device_config.on_gpu, device_config.precision, device_config.use_triton) == (True, "bf16", False)
    with pytest.raises(DeviceError, match=r"NVIDIA.*--kernels torch"):
        resolve_device_config(ComputeOptions(kernels="triton"))
    with pytest.raises(DeviceError, match=r"--fp8-backward.*MI300X"):
        validate_device_support(TrainOptions(fp8_backward=True), device_config)


def test_gpu_before_ampere_defaults_to_fp16_and_rejects_bf16(monkeypatch):
    mock_gpus(monkeypatch, device_count=1, current_index=0, capability=75)
    assert resolve_device_config(ComputeOptions(kernels="torch")).precision == "fp16"
    with pytest.raises(DeviceError, match="--precision bf16"):
        resolve_device_config(ComputeOptions(kernels="torch", precision="bf16"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_unusable_gpu_is_reported_with_cause(monkeypatch, capsys):
    driver_error = RuntimeError("The NVIDIA driver on your system is too old")
    monkeypatch.setattr(hardware, "_has_nvidia_device", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=driver_error))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not resolve_device_config(ComputeOptions()).on_gpu
    assert f"runs on the CPU: torch is built for CUDA 13.0, and reports: {driver_error}" in capsys.readouterr().err
    assert describe_environment(ComputeOptions())["GPUs"].endswith(str(driver_error))

    monkeypatch.setattr(torch.version, "cuda", None)
    assert hardware.get_gpu_unavailable_reason().endswith("built without CUDA")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert describe_environment(ComputeOptions())["GPUs"] == "none"


def test_rank_with_one_visible_gpu_uses_index_zero(monkeypatch):
    set_environment(monkeypatch, {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"})
    mock_gpus(monkeypatch, device_count=1, current_index=None)
    assert resolve_device_config(ComputeOptions(kernels="torch")).device == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("variables", "expected_index"),
    [
        ({}, 1),
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}, 0),
        # Under `mpirun --map-by node`, the rank modulo the GPU count is 2, which differs from the local rank.
        (
            {
                "OMPI_COMM_WORLD_RANK": "6",
                "OMPI_COMM_WORLD_SIZE": "8",
                "OMPI_COMM_WORLD_LOCAL_RANK": "3",
                "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
            },
            3,
        ),
    ],
)
def test_nccl_binds_to_gpu_of_device_config(monkeypatch, variables, expected_index):
    set_environment(monkeypatch, variables)
    mock_gpus(monkeypatch, device_count=4, current_index=1)
    init_process_group = Mock()
    monkeypatch.setattr("muap_fast.runtime.distributed._connect_to_store", Mock())
    monkeypatch.setattr("muap_fast.runtime.distributed._limit_threads_to_rank_cores", Mock())
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    initialize_process_group()
    device = resolve_device_config(ComputeOptions(kernels="torch")).device
    assert init_process_group.call_args.kwargs["device_id"] == device == torch.device("cuda", expected_index)


def test_gluon_supports_installed_triton():
    assert hardware.get_triton_release() in hardware.GLUON_RELEASES


def test_gluon_supports_every_triton_release_within_dependency_bounds():
    requirements = map(Requirement, tomllib.loads(PYPROJECT_PATH.read_text())["project"]["dependencies"])
    (triton_requirement,) = (requirement for requirement in requirements if requirement.name == "triton")
    releases = [f"{major}.{minor}" for major in range(2, 6) for minor in range(30)]
    allowed_releases = set(triton_requirement.specifier.filter(releases))
    assert allowed_releases
    assert allowed_releases <= set(hardware.GLUON_RELEASES)


@pytest.mark.parametrize(("triton_version", "is_fallback"), [("3.9.1", False), ("3.10.0", True)])
def test_fallback_from_gluon_is_reported_on_hopper(monkeypatch, capsys, triton_version, is_fallback):
    mock_gpus(monkeypatch, device_count=1, current_index=0)
    monkeypatch.setattr(hardware, "INTERPRETED", False)
    monkeypatch.setattr(hardware, "TRITON_VERSION", triton_version)
    monkeypatch.setattr(hardware, "get_triton_unavailable_reason", lambda dtype: None)
    assert resolve_device_config(ComputeOptions()).use_triton
    assert (triton_version in capsys.readouterr().err) == is_fallback
