import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from bench import mock_gpu
from tests.support.operands import OperandFactory


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture
def factory(device, dtype):
    return OperandFactory(device, dtype)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Makes `torch.empty` return NaN, so that a test detects an element that a kernel fails to write."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def hardware_fp8_rounding(monkeypatch):
    """Corrects Triton's interpreter, which loses the carry when it rounds up to a power of two: 1.99 becomes 1."""
    original_convert = interpreter._convert_float

    def convert_float(values, source_dtype, target_dtype, rounding):
        if (source_dtype, target_dtype) == (tl.float32, tl.float8e4nv):
            return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return original_convert(values, source_dtype, target_dtype, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)


@pytest.fixture(params=["installed", "3.6"])
def run_on_mock_gpu(request, tmp_path):
    """Runs a module in a process with the mock driver, under the installed Triton or that in MUAP_TEST_OLD_TRITON."""
    environment = os.environ | mock_gpu.build_mock_environment(tmp_path)
    if request.param == "3.6":
        triton_directory = os.environ.get("MUAP_TEST_OLD_TRITON")
        if not triton_directory:
            pytest.skip("`make test` fetches Triton 3.6")
        assert list(Path(triton_directory).glob("triton-3.6.*"))
        environment["PYTHONPATH"] = os.pathsep.join([triton_directory, environment["PYTHONPATH"]])

    def run_module(module, *arguments):
        command = [sys.executable, "-W", "error::UserWarning", "-W", "error::FutureWarning", "-m", module]
        return subprocess.check_output([*command, *map(str, arguments)], env=environment, text=True)

    return run_module
