"""Provides cuBLASLt's algorithms as implementations of `LINEAR`, through the C interface of csrc/cublaslt.cu."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from muap_kernels.backends import cublaslt_build
from muap_kernels.backends.cublaslt_build import BindingUnavailableError
from muap_kernels.backends.torch_private import get_current_stream
from muap_kernels.primitives.fp8 import FP8, Operand, QuantizedMatrix
from muap_kernels.primitives.weights import FrozenLinear

# Searches use these token counts and never the caller's, so every process finds the same algorithms. They are odd, so
# that the algorithms do not depend on an aligned token count.
SEARCH_TOKEN_COUNTS = (255, 4095, 32767)
ALGORITHMS_PER_SEARCH = 4
WORKSPACE_BYTES = 32 * 2**20
CUDA_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, FP8: 28}  # cudaDataType_t
CUBLAS_STATUS_SUCCESS = 0
CUBLAS_STATUS_NOT_SUPPORTED = 15

logger = logging.getLogger(__name__)

Matmul = Callable[..., Tensor]  # (x, projection, residual=None) → x @ weight.T + bias + residual


class _Gemm(ctypes.Structure):
    """Mirrors `Gemm` in cublaslt.cu: the properties that all calls with one weight [n, k] share."""

    _fields_ = (
        ("n", c_int64),
        ("k", c_int64),
        ("operand_type", c_int),
        ("output_type", c_int),
        ("workspace_bytes", c_uint64),
        ("weight", c_void_p),
        ("weight_scale", c_void_p),
        ("bias", c_void_p),
    )


class _Algorithm(ctypes.Structure):
    """Mirrors `Algorithm` in cublaslt.cu."""

    _fields_ = (("opaque", c_uint64 * 8), ("attributes", c_int32 * 9))


def _get_address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _describe_gemm(projection: FrozenLinear, use_fp8: bool) -> _Gemm | None:
    """Returns None if a tensor of `projection` is not contiguous, which the C code assumes."""
    weight_scale: Tensor | None
    bias: Tensor | None
    if use_fp8:
        weight, weight_scale, bias = projection.fp8.values, projection.fp8.scale, None
    else:
        weight, weight_scale, bias = projection.weight, None, projection.bias
    if not all(tensor is None or tensor.is_contiguous() for tensor in (weight, weight_scale, bias)):
        return None
    return _Gemm(
        n=weight.shape[0],
        k=weight.shape[1],
        operand_type=CUDA_DATA_TYPES[weight.dtype],
        output_type=CUDA_DATA_TYPES[projection.weight.dtype],
        workspace_bytes=WORKSPACE_BYTES,
        weight=_get_address(weight),
        weight_scale=_get_address(weight_scale),
        bias=_get_address(bias),
    )


def _get_gemm(projection: FrozenLinear, use_fp8: bool) -> _Gemm | None:
    """Returns the result of `_describe_gemm`, which `projection` caches."""
    key = ("cublaslt", use_fp8)
    if key not in projection.descriptors:
        projection.descriptors[key] = _describe_gemm(projection, use_fp8)
    return projection.descriptors[key]


def _is_contiguous_as(tensor: Tensor, dtype: torch.dtype, *shape: int) -> bool:
    return tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous()


class Binding:
    """The shared library at `path`, compiled from cublaslt.cu."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._library = ctypes.CDLL(str(path))
        self._library.muap_search.argtypes = (POINTER(_Gemm), c_int64, c_int, POINTER(_Algorithm), POINTER(c_int))
        self._library.muap_check.argtypes = (POINTER(_Gemm), POINTER(_Algorithm), c_int64)
        self._library.muap_multiply.argtypes = (
            POINTER(_Gemm),
            POINTER(_Algorithm),
            c_int64,  # token_count
            c_void_p,  # x
            c_void_p,  # x_scale
            c_void_p,  # residual
            c_void_p,  # output
            c_void_p,  # workspace
            c_void_p,  # stream
        )
        self._library.muap_status_name.restype = c_char_p

    def get_implementations(self, x: Operand, projection: FrozenLinear, fallback: Matmul) -> dict[str, Matmul]:
        """Returns one implementation for each algorithm, named by the algorithm's attributes.

        Each accepts any token count, and any layer with the shape and dtype of `projection`. It calls `fallback` for
        arguments that its algorithm does not support.
        """
        gemm = _get_gemm(projection, use_fp8=isinstance(x, QuantizedMatrix))
        if gemm is None:
            return {}
        implementations: dict[str, Matmul] = {}
        for token_count in SEARCH_TOKEN_COUNTS:
            for algorithm in self._search_algorithms(gemm, token_count):
                name = "cublaslt-" + ".".join(map(str, algorithm.attributes))
                supports_token_count = cache(partial(self._supports_token_count, gemm, algorithm))
                implementations.setdefault(
                    name, partial(self._run_algorithm, algorithm, supports_token_count, fallback)
                )
        return implementations

    def _search_algorithms(self, gemm: _Gemm, token_count: int) -> list[_Algorithm]:
        algorithms = (_Algorithm * ALGORITHMS_PER_SEARCH)()
        algorithm_count = c_int()
        status = self._library.muap_search(gemm, token_count, len(algorithms), algorithms, algorithm_count)
        if status != CUBLAS_STATUS_SUCCESS:
            logger.info("cuBLASLt has no algorithm for %d>%d: %s", gemm.k, gemm.n, self._get_status_name(status))
        return algorithms[: algorithm_count.value]

    def _supports_token_count(self, gemm: _Gemm, algorithm: _Algorithm, token_count: int) -> bool:
        return bool(self._library.muap_check(gemm, algorithm, token_count) == CUBLAS_STATUS_SUCCESS)

    def _run_algorithm(
        self,
        algorithm: _Algorithm,
        supports_token_count: Callable[[int], bool],
        fallback: Matmul,
        x: Operand,
        projection: FrozenLinear,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Whether `fallback` runs depends only on this call's tensors, so the result is reproducible either way."""
        dtype = projection.weight.dtype
        x_scale: Tensor | None
        if isinstance(x, QuantizedMatrix):
            x_values, x_scale, x_dtype = x.values, x.scale, FP8
        else:
            x_values, x_scale, x_dtype = x, None, dtype
        token_count = x_values.shape[0]
        gemm = _get_gemm(projection, use_fp8=x_scale is not None)
        if not (
            gemm is not None
            and supports_token_count(token_count)
            and _is_contiguous_as(x_values, x_dtype, token_count, gemm.k)
            and (x_scale is None or _is_contiguous_as(x_scale, torch.float32, token_count))
            and (residual is None or _is_contiguous_as(residual, dtype, token_count, gemm.n))
        ):
            return fallback(x, projection, residual)

        device = x_values.device
        output = torch.empty(token_count, gemm.n, dtype=dtype, device=device)
        # It is allocated at each call, so that torch's allocator prevents streams and graphs from sharing it.
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        status = self._library.muap_multiply(
            gemm,
            algorithm,
            token_count,
            x_values.data_ptr(),
            _get_address(x_scale),
            _get_address(residual),
            output.data_ptr(),
            workspace.data_ptr(),
            get_current_stream(device),
        )
        if status == CUBLAS_STATUS_NOT_SUPPORTED:
            return fallback(x, projection, residual)
        if status != CUBLAS_STATUS_SUCCESS:
            raise RuntimeError(f"cuBLASLt failed: {self._get_status_name(status)}")
        return output

    def _get_status_name(self, status: int) -> str:
        return self._library.muap_status_name(status).decode()


@cache
def load_binding() -> Binding | str:
    """Returns the binding, which it builds if necessary, or the reason why it is unavailable."""
    try:
        return Binding(cublaslt_build.build_binding())
    except (BindingUnavailableError, OSError) as error:
        logger.warning("running without the cuBLASLt binding: %s", error)
        return str(error)


def get_implementations(x: Operand, projection: FrozenLinear, fallback: Matmul) -> dict[str, Matmul]:
    """Calls `Binding.get_implementations`. If `x` is not on a GPU, it returns none and does not build the binding."""
    if x.device.type != "cuda":
        return {}
    binding = load_binding()
    return binding.get_implementations(x, projection, fallback) if isinstance(binding, Binding) else {}


def describe_binding(on_gpu: bool) -> str:
    """Returns the binding's status. With `on_gpu` it builds the binding, since only that shows whether it compiles."""
    if on_gpu:
        binding = load_binding()
        return f"built: {binding.path}" if isinstance(binding, Binding) else f"running without it: {binding}"
    try:
        path = cublaslt_build.get_binding_path()
    except (BindingUnavailableError, OSError) as error:
        return f"running without it: {error}"
    status = "built" if path.exists() else "would be built on first use"
    return f"needs a GPU; {status}: {path}"
