"""Builds the mock of the CUDA runtime, and the variables under which a process and its children use the emulator."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[3]
LIBRARY_NAME = "libcuda.so.1"  # torch also loads the driver by this name.
IGNORED_PREFIXES = ("CUDA_VISIBLE_DEVICES", "PYTORCH_", "PYTEST_")  # of variables that describe the real machine or run


def build_emulator_environment(directory):
    """Writes into `directory`, which must outlive the processes."""
    packages = Path(find_spec("torch").origin).parents[1]
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY_NAME}"]
    # The headers of torch's runtime include some of the compiler's, which Triton has.
    flags += [f"-I{packages / 'nvidia/cu13/include'}", f"-I{packages / 'triton/backends/nvidia/include'}"]
    source = ROOT / "csrc" / "testing" / "mock_runtime.c"
    subprocess.run(["gcc", *flags, source, "-o", directory / LIBRARY_NAME], check=True)
    startup_code = "from tests.support.emulated_gpu.installation import install_emulator\ninstall_emulator()\n"
    (directory / "sitecustomize.py").write_text(startup_code)
    import_paths = [directory, ROOT, ROOT / "kernels", os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(IGNORED_PREFIXES)}
    return inherited | {
        "LD_PRELOAD": str(directory / LIBRARY_NAME),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, import_paths))),
        "TRITON_INTERPRET": "0",
        "DS_ACCELERATOR": "cuda",
    }
