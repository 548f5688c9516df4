"""The cuBLASLt binding: its build, its calls to a CPU mock of the library, and on a GPU its calls to cuBLASLt."""

import ctypes
import itertools
import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from muap_kernels.backends import cublaslt, cublaslt_build
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.agreement import compute_relative_error
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.linear import LINEAR
from muap_kernels.primitives.fp8 import quantize_rows
from muap_kernels.primitives.weights import FrozenLinear

STRICT_WARNINGS_FLAG = "-Xcompiler=-Wall,-Wextra,-Werror"
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
# The fp32 tolerance detects TF32, whose error is 3e-4.
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3, "fp8": 2e-2}
MOCK_STREAM = 0x7F00_0000_1230
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_32F_PEDANTIC = 69
CUBLAS_STATUS_EXECUTION_FAILED = 13

parametrize_variants = pytest.mark.parametrize(
    ("precision", "has_bias", "has_residual"),
    [*itertools.product(["fp32", "fp16", "bf16"], [False, True], [False, True]), ("fp8", False, False)],
)


def make_arguments(precision, token_count, has_bias=True, has_residual=True, weight_shape=(32, 48), device="cpu"):
    """Returns `x`, `projection` and `residual` for `LINEAR`."""
    generator = torch.Generator(device).manual_seed(token_count)

    def make_normal(*shape):
        return torch.randn(shape, generator=generator, device=device).to(DTYPES[precision])

    # Each matrix row has a different magnitude, which exposes an FP8 scale that is applied to the wrong row.
    N, K = weight_shape
    x = make_normal(token_count, K) * make_normal(token_count, 1)
    weight = make_normal(N, K) * make_normal(N, 1) / K**0.5
    bias = make_normal(N) if has_bias else None
    residual = make_normal(token_count, N) if has_residual else None
    if precision == "fp8":
        x = quantize_rows(x, x.dtype)
    return x, FrozenLinear(weight, bias), residual


def fail_on_fallback(*_):
    raise AssertionError("cuBLASLt does not support the call")


@pytest.fixture(scope="session")
def compiler():
    try:
        return cublaslt_build.find_compiler()
    except cublaslt_build.BindingUnavailableError as error:
        if "CI" in os.environ:
            pytest.fail(str(error))
        pytest.skip(str(error))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    cublaslt.load_binding.cache_clear()
    yield tmp_path / "cache"
    cublaslt.load_binding.cache_clear()


@pytest.fixture
def source_copy(tmp_path, monkeypatch):
    path = Path(shutil.copy(cublaslt_build.SOURCE, tmp_path))
    monkeypatch.setattr(cublaslt_build, "SOURCE", path)
    return path


@pytest.fixture(scope="session")
def mock_path(compiler, tmp_path_factory):
    path = tmp_path_factory.mktemp("mock") / "mock.so"
    mock_source = cublaslt_build.SOURCE.parent / "testing" / "mock_cublaslt.cu"
    # Without -Bsymbolic, the calls would resolve to the cuBLASLt that torch has loaded.
    cublaslt_build.compile_binding(path, mock_source, STRICT_WARNINGS_FLAG, "-Xlinker=-Bsymbolic")
    return path


class MockCublasLt:
    """The binding, linked with csrc/testing/mock_cublaslt.cu."""

    def __init__(self, path):
        self.binding = cublaslt.Binding(path)
        self.library = ctypes.CDLL(str(path))

    def get_variable(self, name, c_type=ctypes.c_int):
        return c_type.in_dll(self.library, f"mock_{name}")

    def get_matmul(self, algorithm_id, arguments, fallback=fail_on_fallback):
        x, projection, _ = arguments
        return self.binding.get_implementations(x, projection, fallback)[f"cublaslt-{algorithm_id}.1.2.3.4.5.6.7.8"]


@pytest.fixture
def mock(mock_path, monkeypatch):
    monkeypatch.setattr(cublaslt, "get_current_stream", lambda device: MOCK_STREAM)
    mock = MockCublasLt(mock_path)
    mock.get_variable("status").value = cublaslt.CUBLAS_STATUS_SUCCESS
    return mock


def test_binding_compiles_without_warnings_and_calls_cublaslt(compiler, tmp_path, caplog):
    cublaslt_build.compile_binding(tmp_path / "strict.so", STRICT_WARNINGS_FLAG)
    x, projection, _ = make_arguments("fp16", 5)
    with caplog.at_level(logging.INFO):
        implementations = cublaslt.Binding(tmp_path / "strict.so").get_implementations(x, projection, fail_on_fallback)
    if torch.cuda.is_available():
        assert implementations
    else:
        assert not implementations
        assert "CUBLAS_STATUS_" in caplog.text


def test_concurrent_ranks_compile_once(compiler, empty_cache, monkeypatch):
    compiled_paths = []
    original_compile = cublaslt_build.compile_binding

    def compile_and_record(path):
        compiled_paths.append(path)
        original_compile(path)

    monkeypatch.setattr(cublaslt_build, "compile_binding", compile_and_record)
    assert "would be built" in cublaslt.describe_binding(on_gpu=False)
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: cublaslt.Binding(cublaslt_build.build_binding()).path, range(3)))
    assert path.is_relative_to(empty_cache)
    assert cublaslt.describe_binding(on_gpu=True) == f"built: {path}"
    assert compiled_paths == [path]


def test_binding_path_depends_on_source_and_toolkit(compiler, source_copy, monkeypatch):
    paths = {cublaslt_build.get_binding_path()}
    source_copy.write_text(source_copy.read_text() + "\n")
    paths.add(cublaslt_build.get_binding_path())
    monkeypatch.setattr(cublaslt_build, "_run_nvcc", lambda *_: "release 99")
    paths.add(cublaslt_build.get_binding_path())
    assert len(paths) == 3


def test_failed_build_reports_compiler_error_and_leaves_no_library(compiler, empty_cache, source_copy):
    source_copy.write_text("#error injected failure\n")
    assert "injected failure" in cublaslt.describe_binding(on_gpu=True)
    assert not list(empty_cache.rglob("*.so"))


def test_unwritable_cache_is_reported(compiler, empty_cache):
    empty_cache.write_text("a file")
    assert cublaslt.describe_binding(on_gpu=True).startswith("running without it: [Errno 20]")


@pytest.mark.parametrize("on_gpu", [False, True])
def test_missing_compiler_is_reported(compiler, empty_cache, tmp_path, monkeypatch, on_gpu):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert cublaslt.describe_binding(on_gpu) == f"running without it: no nvcc in CUDA_HOME ({tmp_path})"


def test_prebuilt_binding_needs_no_compiler(mock_path, empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(cublaslt_build, "PACKAGE_DIRECTORY", tmp_path)
    prebuilt_path = shutil.copy(mock_path, tmp_path / cublaslt_build.get_binding_file_name())
    assert cublaslt.load_binding().path == prebuilt_path


def test_cpu_dispatch_does_not_build_binding(empty_cache, monkeypatch):
    monkeypatch.setattr(cublaslt_build, "build_binding", lambda: pytest.fail("the binding was built"))
    dispatcher = KernelDispatcher(torch.device("cpu"), use_triton=False)
    dispatcher(LINEAR, *make_arguments("fp32", 5))
    assert set(dispatcher.autotune_cache.values()) <= {"torch", "onednn"}


@parametrize_variants
def test_one_search_serves_every_token_count(mock, precision, has_bias, has_residual):
    matmul = mock.get_matmul(1, make_arguments(precision, 3, has_bias, has_residual))
    search_count = mock.get_variable("search_count").value
    for token_count in (1, 7, 50):
        arguments = make_arguments(precision, token_count, has_bias, has_residual)
        # The reference runs second, so that the comparison detects an overwritten residual.
        assert compute_relative_error(matmul(*arguments), LINEAR.reference(*arguments)) < TOLERANCES[precision]
    assert mock.get_variable("search_count").value == search_count
    assert mock.get_variable("stream", ctypes.c_void_p).value == MOCK_STREAM
    expected_compute_type = CUBLAS_COMPUTE_32F_PEDANTIC if precision == "fp32" else CUBLAS_COMPUTE_32F
    assert mock.get_variable("compute_type").value == expected_compute_type


def test_names_identify_algorithms_independently_of_first_input(mock):
    x, projection, _ = make_arguments("bf16", 9)
    for first_x in (x, x[:0], x[::2]):
        implementations = mock.binding.get_implementations(first_x, projection, fail_on_fallback)
        # Algorithm 4 reduces in place, and algorithm 5 needs more alignment than a call checks.
        assert list(implementations) == [f"cublaslt-{algorithm_id}.1.2.3.4.5.6.7.8" for algorithm_id in (1, 2, 3)]
        for algorithm_id, matmul in enumerate(implementations.values(), start=1):
            matmul(x, projection)
            assert mock.get_variable("algorithm_id").value == algorithm_id


def test_algorithm_is_checked_once_per_token_count(mock):
    matmul = mock.get_matmul(1, make_arguments("bf16", 7))
    check_count = mock.get_variable("check_count").value
    for token_count in (7, 9, 7, 9, 7):
        matmul(*make_arguments("bf16", token_count))
    assert mock.get_variable("check_count").value == check_count + 2


def make_unaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.parametrize(
    ("algorithm_id", "modify_arguments"),
    [
        pytest.param(2, lambda *_: make_arguments("bf16", 8), id="unsupported token count"),
        pytest.param(3, lambda *_: make_arguments("bf16", 33), id="workspace too small"),
        pytest.param(1, lambda x, projection, _: (x[:0], projection), id="no tokens"),
        pytest.param(1, lambda x, projection, _: (x[::2], projection), id="strided x"),
        pytest.param(1, lambda x, projection, _: (make_unaligned(x), projection), id="unaligned x"),
        pytest.param(
            1,
            lambda x, projection, _: (x, FrozenLinear(projection.weight, make_unaligned(projection.bias))),
            id="unaligned bias",
        ),
        pytest.param(1, lambda x, projection, residual: (x, projection, residual.float()), id="float32 residual"),
        pytest.param(1, lambda x, projection, residual: (x, projection, residual[:1]), id="broadcast residual"),
    ],
)
def test_unsupported_arguments_fall_back_for_that_call_only(mock, algorithm_id, modify_arguments):
    arguments = make_arguments("bf16", 7)
    matmul = mock.get_matmul(algorithm_id, arguments, fallback=lambda *_: "fallback")
    assert matmul(*modify_arguments(*arguments)) == "fallback"
    assert compute_relative_error(matmul(*arguments), LINEAR.reference(*arguments)) < TOLERANCES["bf16"]


def test_failed_launch_raises_and_failed_search_returns_no_algorithms(mock):
    arguments = make_arguments("bf16", 7)
    x, projection, _ = arguments
    matmul = mock.get_matmul(1, arguments)
    mock.get_variable("status").value = CUBLAS_STATUS_EXECUTION_FAILED
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_EXECUTION_FAILED"):
        matmul(x, projection)
    assert mock.binding.get_implementations(x, projection, fail_on_fallback) == {}


def make_gpu_arguments(precision, token_count, has_bias=True, has_residual=True):
    capability = hardware.get_hardware().capability
    if (precision == "fp8" and capability != 90) or (precision == "bf16" and capability < 80):
        pytest.skip(f"cuBLASLt has no such {precision} GEMM on this GPU")
    return make_arguments(precision, token_count, has_bias, has_residual, weight_shape=(768, 3072), device="cuda")


def get_gpu_implementations(arguments):
    x, projection, _ = arguments
    implementations = cublaslt.get_implementations(x, projection, fail_on_fallback)
    assert implementations, cublaslt.describe_binding(on_gpu=True)
    return implementations


@pytest.mark.gpu
@parametrize_variants
def test_every_algorithm_matches_reference_deterministically(compiler, precision, has_bias, has_residual):
    implementations = get_gpu_implementations(make_gpu_arguments(precision, 200, has_bias, has_residual))
    for token_count in (200, 1031, 16384, 70001):
        arguments = make_gpu_arguments(precision, token_count, has_bias, has_residual)
        expected = LINEAR.reference(*arguments)
        for name, matmul in implementations.items():
            actual = matmul(*arguments)
            assert compute_relative_error(actual, expected) < TOLERANCES[precision], (name, token_count)
            assert torch.equal(actual, matmul(*arguments)), (name, token_count)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "has_bias", "has_residual"), [("bf16", True, True), ("fp32", True, True), ("fp8", False, False)]
)
def test_cuda_graph_replays_matmul_on_new_values(compiler, precision, has_bias, has_residual):
    arguments = make_gpu_arguments(precision, 333, has_bias, has_residual)
    x = arguments[0]
    modified_input = x.scale if precision == "fp8" else x
    for name, matmul in get_gpu_implementations(arguments).items():
        matmul(*arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = matmul(*arguments)
        modified_input.mul_(0.5)
        graph.replay()
        assert torch.equal(output, matmul(*arguments)), name


def compute_checksums():
    arguments = make_gpu_arguments("fp16", 1031)
    implementations = LINEAR.get_libraries(*arguments)
    return {name: matmul(*arguments).view(torch.int16).sum().item() for name, matmul in implementations.items()}


@pytest.mark.gpu
def test_names_and_results_are_identical_in_another_process(compiler):
    script = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['compute_checksums']()))"
    environment = os.environ | {"PYTHONPATH": str(cublaslt_build.PACKAGE_DIRECTORY.parent)}
    subprocess_checksums = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert subprocess_checksums == compute_checksums()
    assert any(name.startswith("cublaslt-") for name in subprocess_checksums)
