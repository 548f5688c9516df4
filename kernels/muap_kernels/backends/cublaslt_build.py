"""Compiles csrc/cublaslt.cu against the cuBLASLt that torch has loaded, and caches the shared library."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import triton
from filelock import FileLock

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# An installed package contains csrc/. In a checkout, csrc/ is in the repository's root.
_CSRC_PARENT = PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "csrc").is_dir() else PACKAGE_DIRECTORY.parents[1]
SOURCE = _CSRC_PARENT / "csrc" / "cublaslt.cu"
# The source has no device code, so the library depends on no GPU architecture and no CUDA runtime.
NVCC_FLAGS = ("-x=c++", "-std=c++17", "-O2", "--shared", "-Xcompiler=-fPIC", "--cudart=none", "--no-device-link")
TIMEOUT_SECONDS = 120


class BindingUnavailableError(RuntimeError):
    """The binding cannot be built: cuBLASLt or nvcc is missing, or the compilation failed."""


def find_cublaslt_library() -> Path:
    """Returns the path of the libcublasLt that torch has loaded, wherever it was installed from."""
    match = re.search(r"/.*/libcublasLt\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    if not match:
        raise BindingUnavailableError("this build of torch has no cuBLASLt")
    return Path(match[0])


def find_compiler() -> str:
    """Returns the path of nvcc. If CUDA_HOME is set, only that toolkit is searched."""
    toolkit_directory = find_cublaslt_library().parents[1]
    cuda_home = os.environ.get("CUDA_HOME")
    if cuda_home:
        directories = [f"{cuda_home}/bin"]
        message = f"no nvcc in CUDA_HOME ({cuda_home})"
    else:
        directories = [str(toolkit_directory / "bin"), *os.get_exec_path(), "/usr/local/cuda/bin"]
        message = "no nvcc on PATH, and CUDA_HOME isn't set"
    compiler = shutil.which("nvcc", path=os.pathsep.join(directories))
    if compiler is None:
        raise BindingUnavailableError(message)
    return compiler


def _run_nvcc(*arguments: str | Path) -> str:
    """Returns nvcc's standard output."""
    command = [find_compiler(), *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise BindingUnavailableError(f"nvcc timed out after {TIMEOUT_SECONDS} seconds") from error
    if process.returncode != 0:
        lines = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[0])
        raise BindingUnavailableError(f"nvcc failed: {first_error}")
    return process.stdout


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def get_binding_file_name() -> str:
    """Returns a name that depends on the source and on cuBLASLt's major version, within which its ABI is stable."""
    soname_parts = find_cublaslt_library().name.split(".")[:3]  # such as libcublasLt, so, 13
    return f"cublaslt-{_compute_digest(SOURCE.read_bytes(), NVCC_FLAGS, soname_parts, platform.machine())}.so"


def get_binding_path() -> Path:
    """Returns the binding's path in the package if setup.py built it, and otherwise its path in Triton's cache."""
    prebuilt_path = PACKAGE_DIRECTORY / get_binding_file_name()
    if prebuilt_path.exists():
        return prebuilt_path
    library = find_cublaslt_library()
    toolkit_digest = _compute_digest(_run_nvcc("--version"), library, library.stat().st_size, platform.libc_ver())
    return Path(triton.knobs.cache.dir) / f"muap-{toolkit_digest}" / get_binding_file_name()


def compile_binding(output_path: Path, *extra_arguments: str | Path) -> None:
    """Compiles the binding with `extra_arguments` for nvcc, and creates `output_path` atomically."""
    library = find_cublaslt_library()
    include_flags = ("-isystem", library.parents[1] / "include")
    # The library is linked by name only, so at run time it resolves to the copy that torch has loaded.
    link_flags = (f"-L{library.parent}", f"-l:{library.name}")
    with tempfile.TemporaryDirectory(dir=output_path.parent) as directory:
        temporary_path = Path(directory) / output_path.name
        _run_nvcc(*NVCC_FLAGS, *include_flags, SOURCE, *extra_arguments, *link_flags, "-o", temporary_path)
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(output_path)


def build_binding() -> Path:
    """Compiles the binding unless it exists, and returns its path. Of concurrent ranks, one compiles and all wait."""
    path = get_binding_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=TIMEOUT_SECONDS):
            if not path.exists():
                compile_binding(path)
    return path
