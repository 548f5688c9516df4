"""Every kernel's machine code for an A100 and an H100, and the launch path, on the mock GPU driver."""

import json
import re
from pathlib import Path

import pytest

import muap_kernels
from bench.mock_gpu import SHARED_BYTES

GEMM_KERNELS = {"linear_kernel", "mlp_kernel", "mlp_backward_kernel"}
ATTENTION_KERNELS = {"attention_kernel", "attention_dq_kernel", "attention_dkdv_kernel"}
GLUON_KERNEL = "hopper_mlp_kernel"
FP8_SCALE_KERNEL = "sample_scale_kernel"
PROTOCOL_DIRECTORY = Path(__file__).parent / "protocols"


def find_kernel_names():
    names = set()
    for path in Path(muap_kernels.__file__).parent.rglob("*.py"):
        names.update(re.findall(r"@\w+\.jit.*\ndef (\w+_kernel)\(", path.read_text()))
    return names


def has_opcode(kernel, pattern):
    return any(re.match(pattern, opcode) for opcode in kernel["opcodes"])


def get_matmul_opcode(kernel, capability):
    if capability == 80:
        return "HMMA"
    has_fp8_operands = kernel["uses_fp8"] and kernel["name"] not in ATTENTION_KERNELS  # Attention only stores FP8.
    return "QGMMA" if has_fp8_operands else "HGMMA"


def check_machine_code(kernel, capability, triton_release):
    name = kernel["name"]
    label = f"{name} ({kernel['implementation']})"
    assert kernel["shared_memory_bytes"] <= SHARED_BYTES[capability], label
    assert kernel["spilled_bytes"] == 0, label
    assert name == FP8_SCALE_KERNEL or has_opcode(kernel, r"UTMALDG|LDG.*\.128"), f"{label} has no 16-byte loads"
    assert not has_opcode(kernel, r".*MMA.*TF32"), label
    if name in GEMM_KERNELS | ATTENTION_KERNELS | {GLUON_KERNEL}:
        assert has_opcode(kernel, get_matmul_opcode(kernel, capability)), label
    if name == GLUON_KERNEL:
        step_count = 6 if kernel["uses_fp8"] else 12  # K = 768, divided by BLOCK_K
        protocol_path = PROTOCOL_DIRECTORY / f"{triton_release}-{step_count}-steps.txt"
        assert kernel["protocol"] == protocol_path.read_text().splitlines()
    if name in GEMM_KERNELS and capability == 90:
        assert has_opcode(kernel, "UTMALDG") and has_opcode(kernel, "UTMASTG"), label
        if kernel["implementation"].startswith("triton-128x128"):  # Two programs must fit one multiprocessor.
            assert 2 * (kernel["shared_memory_bytes"] + 1024) <= 228 * 1024, label
            assert 2 * kernel["register_count"] * 32 * kernel["warp_count"] <= 65536, label


@pytest.mark.parametrize("capability", [80, 90])
def test_machine_code(run_on_mock_gpu, capability):
    report = json.loads(run_on_mock_gpu("tests.support.ahead_of_time", capability).splitlines()[-1])
    unsupported_names = {GLUON_KERNEL, FP8_SCALE_KERNEL} if capability == 80 else set()
    assert {kernel["name"] for kernel in report["kernels"]} == find_kernel_names() - unsupported_names
    assert report["recompiled_count"] == 0, "a different token or sample count caused a recompilation"
    triton_release = report["triton"].rpartition(".")[0]
    for kernel in report["kernels"]:
        check_machine_code(kernel, capability, triton_release)


@pytest.mark.parametrize(
    "check_name",
    [
        "check_direct_launch_matches_triton",
        "check_compile_ahead_covers_first_step",
        "check_single_token_prompt_compiles",
        "check_failed_compile_ahead_is_retried",
    ],
)
def test_launch_path_on_hopper(run_on_mock_gpu, check_name):
    run_on_mock_gpu("tests.support.launch_checks", check_name, 90)


@pytest.mark.parametrize("run_on_mock_gpu", ["installed"], indirect=True)
@pytest.mark.parametrize("capability", [100, 120])
def test_gemm_candidates_fit_blackwell(run_on_mock_gpu, capability):
    run_on_mock_gpu("tests.support.launch_checks", "check_gemm_candidates_fit_device", capability)


@pytest.mark.parametrize("run_on_mock_gpu", ["installed"], indirect=True)
def test_uncached_gluon_compilation_leaves_stderr_empty(run_on_mock_gpu, capfd):
    run_on_mock_gpu("tests.support.launch_checks", "compile_gluon_kernel_without_cache", 90)
    assert capfd.readouterr().err == ""
