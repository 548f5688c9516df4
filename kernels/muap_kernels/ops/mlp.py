"""The two GEMMs of a transformer's MLP whose outputs have the intermediate size, with their fused epilogues.

`MLP` is the up projection, with the GELU and dropout in its epilogue. It can save the GELU's derivative, `gelu_grad`.
`MLP_BACKWARD` is the backward pass of the down projection, and multiplies by `gelu_grad` in its epilogue. The MLP's
other two GEMMs are `LINEAR`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.backends import mlp_cpu, torch_private
from muap_kernels.backends.cublaslt import Matmul
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import Int
from muap_kernels.dispatch.operation import Implementations, Operation
from muap_kernels.ops import linear
from muap_kernels.primitives import gemm
from muap_kernels.primitives.dropout import (
    Dropout,
    DropoutArguments,
    get_dropout_arguments,
    get_dropout_scale,
    load_keep_mask,
)
from muap_kernels.primitives.fp8 import Operand, QuantizedMatrix, make_empty_quantized, quantize_rows
from muap_kernels.primitives.gelu import MAX_GELU_GRAD, apply_gelu, compute_gelu_grad, get_gelu_approximation
from muap_kernels.primitives.gemm import GemmConfig, run_tile_loop, wrap_for_epilogue
from muap_kernels.primitives.mlp_epilogue import (
    apply_activation,
    compute_fp8_scale,
    decode_grad,
    encode_grad,
    get_gelu_grad_dtype,
    multiply_by_gelu_grad,
)
from muap_kernels.primitives.tiles import Tile, load_tile, load_vector, mask_first_column_tile, store_tile
from muap_kernels.primitives.weights import FrozenLinear

type MlpOutput = tuple[Tensor, Tensor | None]  # the activations, and `gelu_grad` if it is saved
type GluonLauncher = Callable[..., None]  # `mlp_hopper.launch_mlp`

GLUON = "gluon-warp-specialised"  # the Gluon kernel's name in the autotune cache
SIZE_CLASSES = gemm.SIZE_CLASSES | {GLUON: gemm.LARGE_SIZE_CLASSES}


class _Fp8Arguments(NamedTuple):
    """A kernel's arguments for an FP8 result. `compute_fp8_scale` describes them."""

    output_scale: Tensor | None
    x_row_norm: Tensor | None
    max_weight_norm: Tensor | None
    max_gelu_grad: float


_NO_FP8 = _Fp8Arguments(None, None, None, 1.0)


def compute_reference(
    x: Tensor, up: FrozenLinear, dropout: Dropout | None, save_grad: bool, *, matmul: Matmul = linear.compute_reference
) -> MlpOutput:
    """Returns dropout(GELU(up(x))) for `x` [tokens, hidden_size], and with `save_grad` the encoded `gelu_grad`.

    Both results are [tokens, intermediate_size].
    """
    preactivation = matmul(x, up).float()
    activations = apply_gelu(preactivation, up.activation)
    dropout_factors = None
    if dropout is not None:
        dropout_factors = dropout.compute_factors(preactivation.shape[1])
        activations.mul_(dropout_factors)
    if not save_grad:
        return activations.to(x.dtype), None
    scaled_grad = compute_gelu_grad(preactivation, dropout_factors, up.activation)
    return activations.to(x.dtype), encode_grad(scaled_grad, get_dropout_scale(dropout), x.dtype)


def compute_backward_reference(
    grad_output: Operand,
    down_transposed: FrozenLinear,
    gelu_grad: Tensor,
    dropout: Dropout | None,
    *,
    matmul: Matmul = linear.compute_reference,
) -> Operand:
    """Maps `grad_output` [tokens, hidden_size] to the preactivation's gradient, [tokens, intermediate_size].

    The result is quantized if `grad_output` is.
    """
    dropout_scale = get_dropout_scale(dropout)
    grad_preactivation = matmul(grad_output, down_transposed).mul_(decode_grad(gelu_grad, dropout_scale))
    if not isinstance(grad_output, QuantizedMatrix):
        return grad_preactivation
    assert grad_output.row_norm is not None
    bound = grad_output.row_norm * down_transposed.max_row_norm * (MAX_GELU_GRAD * dropout_scale)
    return quantize_rows(grad_preactivation, grad_output.dtype, bound)


@triton.jit
def _apply_forward_epilogue(
    values: tl.tensor,
    tile: Tile,
    output: tl.tensor,
    gelu_grad: tl.tensor,
    bias_ptr: tl.tensor,
    dropout_keys_ptr: tl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    ACTIVATION: tl.constexpr,
    FAST_TANH: tl.constexpr,
    GRAD_AS_BYTES: tl.constexpr,
) -> None:
    values += load_vector(bias_ptr, tile.column_start, tile.column_count, values.shape[1])[None, :]
    keep_mask = None
    if dropout_keys_ptr is not None:
        token_indices = tile.row_start + tl.arange(0, values.shape[0])
        keep_mask = load_keep_mask(
            dropout_keys_ptr,
            dropout_salt,
            dropout_threshold,
            token_indices,
            tile.row_count,
            tile.column_start,
            values.shape[1],
        )
    activations, grad = apply_activation(values, keep_mask, dropout_scale, ACTIVATION, FAST_TANH, GRAD_AS_BYTES)
    store_tile(output, tile, activations)
    if gelu_grad is not None:
        store_tile(gelu_grad, tile, grad)


@triton.jit(do_not_specialize=["M", "dropout_salt"])
def mlp_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    M: Int,
    N: Int,
    K: Int,
    output: tl.tensor,
    gelu_grad: tl.tensor,
    bias_ptr: tl.tensor,
    dropout_keys_ptr: tl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    ACTIVATION: tl.constexpr,
    FAST_TANH: tl.constexpr,
    GRAD_AS_BYTES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """`x`, `weight`, `output` and `gelu_grad` are TMA descriptors if `CONFIG.tma` is set, and otherwise pointers."""
    run_tile_loop(
        (x, weight, x_scale_ptr, weight_scale_ptr, M, N, K),
        _apply_forward_epilogue,
        (
            output,
            gelu_grad,
            bias_ptr,
            dropout_keys_ptr,
            dropout_salt,
            dropout_threshold,
            dropout_scale,
            ACTIVATION,
            FAST_TANH,
            GRAD_AS_BYTES,
        ),
        CONFIG,
    )


@triton.jit
def _apply_backward_epilogue(
    values: tl.tensor,
    tile: Tile,
    output: tl.tensor,
    gelu_grad: tl.tensor,
    dropout_scale: float,
    output_scale_ptr: tl.tensor,
    x_row_norm_ptr: tl.tensor,
    max_weight_norm_ptr: tl.tensor,
    max_gelu_grad: float,
) -> None:
    values = multiply_by_gelu_grad(values, load_tile(gelu_grad, tile, values.shape[0], values.shape[1]), dropout_scale)
    if output_scale_ptr is not None:
        row_norms = load_vector(x_row_norm_ptr, tile.row_start, tile.row_count, values.shape[0])
        output_scale = compute_fp8_scale(row_norms, max_weight_norm_ptr, max_gelu_grad)
        token_indices = tile.row_start + tl.arange(0, values.shape[0])
        scale_pointers = output_scale_ptr + token_indices
        scale_mask = mask_first_column_tile(token_indices, tile.row_count, tile.column_start)
        tl.store(scale_pointers, output_scale, mask=scale_mask)
        values *= (1.0 / output_scale)[:, None]
    store_tile(output, tile, values)


@triton.jit(do_not_specialize=["M"])
def mlp_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    M: Int,
    N: Int,
    K: Int,
    output: tl.tensor,
    gelu_grad: tl.tensor,
    dropout_scale: float,
    output_scale_ptr: tl.tensor,
    x_row_norm_ptr: tl.tensor,
    max_weight_norm_ptr: tl.tensor,
    max_gelu_grad: float,
    CONFIG: tl.constexpr,
) -> None:
    """`x` is the gradient of the MLP's output, and `output` that of the preactivation."""
    arguments = (output, gelu_grad, dropout_scale, output_scale_ptr, x_row_norm_ptr, max_weight_norm_ptr, max_gelu_grad)
    run_tile_loop((x, weight, x_scale_ptr, weight_scale_ptr, M, N, K), _apply_backward_epilogue, arguments, CONFIG)


def launch_forward(
    x: Tensor,
    up: FrozenLinear,
    dropout: Dropout | None,
    save_grad: bool,
    *,
    config: GemmConfig,
    launch_gluon: GluonLauncher | None = None,
) -> MlpOutput:
    """Launches `mlp_kernel` with `config`, or the Gluon kernel if there is a `launch_gluon`."""
    output = x.new_empty(x.shape[0], up.weight.shape[0])
    gelu_grad_dtype = get_gelu_grad_dtype(x.dtype)
    gelu_grad = torch.empty_like(output, dtype=gelu_grad_dtype) if save_grad else None
    dropout_arguments = get_dropout_arguments(dropout)
    activation = up.activation or "gelu"
    if launch_gluon is not None:
        subtile_m = 8 if save_grad and dropout is None else 16  # the fastest sizes on an H200
        launch_gluon(
            x, up, output, gelu_grad, up.bias, *dropout_arguments, *_NO_FP8, ACTIVATION=activation, SUBTILE_M=subtile_m
        )
    else:
        gemm.launch_gemm(
            mlp_kernel,
            config,
            x,
            up,
            wrap_for_epilogue(output, config),
            wrap_for_epilogue(gelu_grad, config),
            up.bias,
            *dropout_arguments,
            ACTIVATION=activation,
            FAST_TANH=hardware.has_tensor_cores_for(x.dtype),
            GRAD_AS_BYTES=gelu_grad_dtype == torch.uint8,
        )
    return output, gelu_grad


def launch_backward(
    grad_output: Operand,
    down_transposed: FrozenLinear,
    gelu_grad: Tensor,
    dropout: Dropout | None,
    *,
    config: GemmConfig,
    launch_gluon: GluonLauncher | None = None,
) -> Operand:
    """Launches `mlp_backward_kernel` with `config`, or the Gluon kernel if there is a `launch_gluon`."""
    dropout_scale = get_dropout_scale(dropout)
    grad_preactivation: Operand
    if isinstance(grad_output, QuantizedMatrix):
        grad_preactivation = make_empty_quantized(gelu_grad.shape, grad_output, with_row_norm=False)
        output = grad_preactivation.values
        fp8_arguments = _Fp8Arguments(
            grad_preactivation.scale, grad_output.row_norm, down_transposed.max_row_norm, MAX_GELU_GRAD * dropout_scale
        )
    else:
        grad_preactivation = output = torch.empty_like(gelu_grad, dtype=grad_output.dtype)
        fp8_arguments = _NO_FP8

    if launch_gluon is not None:
        bias = None
        # `gelu_grad` is already 0 for the dropped elements, so only the scale applies.
        dropout_arguments = DropoutArguments(keys=None, salt=0, threshold=0, scale=dropout_scale)
        launch_gluon(
            grad_output,
            down_transposed,
            output,
            gelu_grad,
            bias,
            *dropout_arguments,
            *fp8_arguments,
            ACTIVATION=None,
            SUBTILE_M=32,
        )
    else:
        matrices = (wrap_for_epilogue(output, config), wrap_for_epilogue(gelu_grad, config))
        gemm.launch_gemm(
            mlp_backward_kernel, config, grad_output, down_transposed, *matrices, dropout_scale, *fp8_arguments
        )
    return grad_preactivation


def _can_use_gluon(x: Operand, projection: FrozenLinear) -> bool:
    """The Gluon kernel computes in bf16, and has no masks along N and K."""
    N, K = projection.weight.shape
    block_k = gemm.PERSISTENT.BLOCK_K * (2 if isinstance(x, QuantizedMatrix) else 1)
    has_full_tiles = N % gemm.PERSISTENT.BLOCK_N == 0 and K % block_k == 0
    return x.dtype == torch.bfloat16 and has_full_tiles and hardware.get_gluon_unavailable_reason() is None


def _get_kernels[R](
    launcher: Callable[..., R], large_config: GemmConfig, x: Operand, projection: FrozenLinear, *_: Any
) -> Implementations[R]:
    kernels = gemm.bind_configs(launcher, x, projection, large_config)
    if _can_use_gluon(x, projection):
        # The import would fail under a Triton release with a different Gluon API.
        from muap_kernels.backends import mlp_hopper

        kernels[GLUON] = partial(launcher, config=gemm.PERSISTENT, launch_gluon=mlp_hopper.launch_mlp)
    return kernels


def _bind_torch_matmuls[R](reference: Callable[..., R], x: Operand, *_: Any) -> Implementations[R]:
    """Returns `reference` with each of torch's GEMMs as its `matmul`."""
    return {name: partial(reference, matmul=matmul) for name, matmul in linear.get_torch_matmuls(x).items()}


def _run_fused_onednn(x: Tensor, up: FrozenLinear, dropout: None, save_grad: bool) -> MlpOutput:
    return torch_private.run_onednn_linear(x, up.onednn_weight, up.bias, get_gelu_approximation(up.activation)), None


def _run_blockwise_tanh_gelu(x: Tensor, up: FrozenLinear, dropout: None, save_grad: bool) -> MlpOutput:
    return mlp_cpu.compute_tanh_gelu_projection(x, up, save_grad)


def _get_forward_libraries(
    x: Tensor, up: FrozenLinear, dropout: Dropout | None, save_grad: bool
) -> Implementations[MlpOutput]:
    libraries = _bind_torch_matmuls(compute_reference, x)
    if dropout is not None:
        return libraries
    if "onednn" in libraries and not save_grad and up.activation != "quick_gelu":
        libraries["onednn"] = _run_fused_onednn
    if x.is_cpu and x.dtype == torch.float32 and up.activation == "gelu_tanh":
        libraries["torch"] = _run_blockwise_tanh_gelu
    return libraries


def _get_forward_variant(x: Tensor, up: FrozenLinear, dropout: Dropout | None, save_grad: bool) -> str:
    variant = f"{up.description} {up.activation or 'gelu'}"
    if dropout is not None:
        variant += " dropout"
    if save_grad:
        variant += " gelu_grad"
    return variant


MLP: Operation[[Tensor, FrozenLinear, Dropout | None, bool], MlpOutput] = Operation(
    "mlp",
    compute_reference,
    get_kernels=partial(_get_kernels, launch_forward, gemm.PAIRED),
    get_libraries=_get_forward_libraries,
    get_variant=_get_forward_variant,
    size_classes=SIZE_CLASSES,
)
MLP_BACKWARD: Operation[[Operand, FrozenLinear, Tensor, Dropout | None], Operand] = Operation(
    "mlp backward",
    compute_backward_reference,
    get_kernels=partial(_get_kernels, launch_backward, gemm.PERSISTENT),
    get_libraries=partial(_bind_torch_matmuls, compute_backward_reference),
    get_variant=lambda grad_output, down_transposed, *_: gemm.describe_operands(grad_output, down_transposed),
    size_classes=SIZE_CLASSES,
)
