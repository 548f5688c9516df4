"""A mock GPU that executes no kernel. Triton compiles, loads and launches as usual, on tensors in host memory."""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia import driver

from bench import ROOT
from muap_kernels.dispatch import hardware

# By compute capability.
MULTIPROCESSOR_COUNTS = {80: 108, 90: 132, 100: 148, 120: 170}
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
DRIVER_FILE_NAME = "libcuda.so.1"


def build_mock_environment(directory: Path) -> dict[str, str]:
    """Compiles the mock driver into `directory`. Returns the variables that a process needs to create a `MockGpu`."""
    source = ROOT / "csrc" / "testing" / "mock_driver.c"
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{DRIVER_FILE_NAME}", f"-I{driver.include_dirs[0]}"]
    subprocess.run(["gcc", *flags, source, "-o", directory / DRIVER_FILE_NAME], check=True)
    search_paths = [str(directory)]
    if inherited_path := os.environ.get("LD_LIBRARY_PATH"):
        search_paths.append(inherited_path)
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(search_paths),
        "TRITON_LIBCUDA_PATH": str(directory),
        "TRITON_INTERPRET": "0",
    }


class MockGpu:
    """Becomes Triton's active device for the rest of the process. torch still detects no GPU."""

    def __init__(self, capability: int) -> None:
        self._library = ctypes.CDLL(str(Path(os.environ["TRITON_LIBCUDA_PATH"], DRIVER_FILE_NAME)))
        self.get_variable("shared_bytes", ctypes.c_int).value = SHARED_BYTES[capability]
        cuda_driver = driver.CudaDriver()
        cuda_driver.get_current_device = lambda: 0
        cuda_driver.get_current_stream = lambda device: 0
        cuda_driver.set_current_device = lambda device: None
        cuda_driver.get_device_capability = lambda device: divmod(capability, 10)
        triton.runtime.driver.set_active(cuda_driver)
        mock_hardware = hardware.Hardware(capability, MULTIPROCESSOR_COUNTS[capability], SHARED_BYTES[capability])
        hardware.get_hardware = lambda: mock_hardware  # type: ignore[assignment]

    def get_variable(self, name: str, c_type: Any = ctypes.c_uint64) -> Any:
        """Returns a live reference to the driver's global variable `mock_<name>`."""
        return c_type.in_dll(self._library, f"mock_{name}")
