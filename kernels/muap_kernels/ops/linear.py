"""Computes `x @ weight.T + bias + residual` with the weight and bias of a frozen `projection`.

`x` is [tokens, in_features]. `residual` and the result are [tokens, out_features]. A quantized `x` is a gradient in the
backward pass, which has no bias or residual.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.backends import cublaslt, torch_private
from muap_kernels.backends.cublaslt import Matmul
from muap_kernels.dispatch.launching import Int
from muap_kernels.dispatch.operation import Operation
from muap_kernels.primitives import gemm
from muap_kernels.primitives.fp8 import Operand, QuantizedMatrix
from muap_kernels.primitives.gemm import GemmConfig, run_tile_loop, wrap_for_epilogue
from muap_kernels.primitives.tiles import Tile, load_tile, load_vector, store_tile
from muap_kernels.primitives.weights import FrozenLinear


def compute_reference(x: Operand, projection: FrozenLinear, residual: Tensor | None = None) -> Tensor:
    if isinstance(x, QuantizedMatrix):
        return F.linear(x.float(), projection.fp8.float()).to(x.dtype)
    output = F.linear(x, projection.weight, projection.bias)
    return output if residual is None else output.add_(residual)


@triton.jit
def _apply_epilogue(values: tl.tensor, tile: Tile, bias_ptr: tl.tensor, residual: tl.tensor, output: tl.tensor) -> None:
    if bias_ptr is not None:
        values += load_vector(bias_ptr, tile.column_start, tile.column_count, values.shape[1])[None, :]
    if residual is not None:
        values += load_tile(residual, tile, values.shape[0], values.shape[1]).to(tl.float32)
    store_tile(output, tile, values)


@triton.jit(do_not_specialize=["M"])
def linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    M: Int,
    N: Int,
    K: Int,
    bias_ptr: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`x`, `weight`, `residual` and `output` are TMA descriptors if `CONFIG.tma` is set, and otherwise pointers."""
    run_tile_loop(
        (x, weight, x_scale_ptr, weight_scale_ptr, M, N, K), _apply_epilogue, (bias_ptr, residual, output), CONFIG
    )


def launch_forward(
    x: Operand, projection: FrozenLinear, residual: Tensor | None = None, *, config: GemmConfig
) -> Tensor:
    output = torch.empty(x.shape[0], projection.weight.shape[0], dtype=x.dtype, device=x.device)
    gemm.launch_gemm(
        linear_kernel,
        config,
        x,
        projection,
        projection.bias,
        wrap_for_epilogue(residual, config),
        wrap_for_epilogue(output, config),
    )
    return output


def _run_onednn(x: Tensor, projection: FrozenLinear, residual: Tensor | None = None) -> Tensor:
    output = torch_private.run_onednn_linear(x, projection.onednn_weight, projection.bias)
    return output if residual is None else output.add_(residual)


def _run_in_float32(x: Tensor, projection: FrozenLinear, residual: Tensor | None = None) -> Tensor:
    """Rounds as a 16-bit GEMM does, which a CPU without such instructions emulates at a seventh of the speed."""
    bias = None if projection.bias is None else projection.bias.float()
    output = F.linear(x.float(), projection.weight.float(), bias).to(x.dtype)
    return output if residual is None else output.add_(residual)


def _run_scaled_mm(x: QuantizedMatrix, projection: FrozenLinear, residual: None = None) -> Tensor:
    return torch_private.run_scaled_mm(x.values, projection.fp8.values.T, x.scale, projection.fp8.scale, x.dtype)


def get_torch_matmuls(x: Operand) -> dict[str, Matmul]:
    """Returns the implementations that torch itself provides for `x`. The first is the default."""
    on_gpu = x.device.type == "cuda"
    if isinstance(x, QuantizedMatrix):
        return {"scaled-mm": _run_scaled_mm} if on_gpu else {"torch": compute_reference}
    matmuls: dict[str, Matmul] = {"torch": compute_reference}
    if on_gpu:
        return matmuls
    # torch multiplies float32 with MKL, which has half of oneDNN's speed on AMD processors.
    if torch_private.is_onednn_supported(x.dtype):
        matmuls["onednn"] = _run_onednn
    if x.dtype.itemsize == 2:
        matmuls["float32"] = _run_in_float32
    return matmuls


def _get_kernels(x: Operand, projection: FrozenLinear, residual: Tensor | None = None) -> dict[str, Matmul]:
    return gemm.bind_configs(launch_forward, x, projection, gemm.PERSISTENT)


def _get_libraries(x: Operand, projection: FrozenLinear, residual: Tensor | None = None) -> dict[str, Matmul]:
    torch_matmuls = get_torch_matmuls(x)
    default_matmul = next(iter(torch_matmuls.values()))
    return torch_matmuls | cublaslt.get_implementations(x, projection, fallback=default_matmul)


def _get_variant(x: Operand, projection: FrozenLinear, residual: Tensor | None = None) -> str:
    variant = gemm.describe_operands(x, projection)
    return variant if residual is None else f"{variant} residual"


LINEAR = Operation("linear", compute_reference, _get_kernels, _get_libraries, _get_variant, gemm.SIZE_CLASSES)
