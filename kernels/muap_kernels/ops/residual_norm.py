"""Dropout, residual addition and LayerNorm in one pass over [tokens, hidden_size].

The LayerNorm has no weight or bias, because they are folded into the linear layer that follows it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import Int, cdiv, launch_kernel, next_power_of_2
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.primitives.dropout import Dropout, apply_dropout, get_dropout_arguments, load_keep_mask
from muap_kernels.primitives.fp8 import FP8_MAX, MIN_SCALE, Operand, make_empty_quantized, quantize_rows


class NormOutput(NamedTuple):
    """A LayerNorm's result, which is all that its backward pass needs."""

    values: Tensor  # [tokens, hidden_size], with mean 0 and variance 1 for each token
    rstd: Tensor  # float32 [tokens]: the reciprocal standard deviation of each input token


class PromptArguments(NamedTuple):
    """The arguments with which `residual_norm_kernel` inserts prompt tokens, for `PROMPT_INPUT`."""

    prompts: Tensor | None = None
    entry_stride: int | None = None
    prompt_length: int | None = None
    source_indices: Tensor | None = None
    table_index: Tensor | None = None
    input_token_count: int | None = None


NO_PROMPTS = PromptArguments()


def add_update(residual: Tensor, update: Tensor | None, dropout: Dropout | None) -> Tensor:
    return residual if update is None else residual + apply_dropout(update.float(), dropout)


def normalize_tokens(hidden_states: Tensor, eps: float, dtype: torch.dtype) -> NormOutput:
    values, _, rstd = torch.native_layer_norm(hidden_states.float(), hidden_states.shape[1:], None, None, eps)
    return NormOutput(values.to(dtype), rstd.flatten())


def compute_reference(
    residual: Tensor, update: Tensor | None, dropout: Dropout | None, eps: float
) -> tuple[Tensor, NormOutput]:
    """Returns `residual + dropout(update)` and its LayerNorm."""
    hidden_states = add_update(residual, update, dropout)
    return hidden_states.to(residual.dtype), normalize_tokens(hidden_states, eps, residual.dtype)


def compute_input_gradient(grad_output: Tensor, grad_normalized: Tensor, norm_output: NormOutput) -> Tensor:
    """Returns the float32 gradient of the LayerNorm's input: `grad_output` plus the LayerNorm's backward pass."""
    # The values are already normalized, so torch's backward pass gets a mean of 0 and an rstd of 1.
    projected_gradient, _, _ = torch.ops.aten.native_layer_norm_backward(
        grad_normalized.float(),
        norm_output.values.float(),
        grad_normalized.shape[1:],
        mean=torch.zeros_like(norm_output.rstd),
        rstd=torch.ones_like(norm_output.rstd),
        weight=None,
        bias=None,
        output_mask=[True, False, False],
    )
    return torch.addcmul(grad_output.float(), projected_gradient, norm_output.rstd[:, None])


def split_gradient(
    gradient: Tensor, dropout: Dropout | None, use_fp8: bool, dtype: torch.dtype
) -> tuple[Tensor, Operand]:
    """Returns the gradients of the `residual` and `update` of `add_update`, from the `gradient` of its result."""
    grad_update = apply_dropout(gradient, dropout)
    if use_fp8:
        return gradient.to(dtype), quantize_rows(grad_update, dtype)
    return gradient.to(dtype), grad_update.to(dtype)


def compute_backward_reference(
    grad_output: Tensor, grad_normalized: Tensor, norm_output: NormOutput, dropout: Dropout | None, use_fp8: bool
) -> tuple[Tensor, Operand]:
    """Returns the gradients of `residual` and `update`. With `use_fp8`, the latter is quantized for its GEMM."""
    gradient = compute_input_gradient(grad_output, grad_normalized, norm_output)
    return split_gradient(gradient, dropout, use_fp8, grad_output.dtype)


@triton.jit
def get_token_block(
    token_count: Int, HIDDEN_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns this program's token indices [BLOCK_M], the column indices [1, BLOCK_N], and their bounds mask."""
    token_indices = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column_indices = tl.arange(0, BLOCK_N)[None, :]
    return token_indices, column_indices, (token_indices < token_count)[:, None] & (column_indices < HIDDEN_SIZE)


@triton.jit
def normalize_block(
    x: tl.tensor, mask: tl.tensor, eps: float, HIDDEN_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the fields of `NormOutput` for the tokens `x`, which must be 0 outside `mask`."""
    centered = tl.where(mask, x - tl.sum(x, 1)[:, None] / HIDDEN_SIZE, 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered, 1) / HIDDEN_SIZE + eps)
    return centered * rstd[:, None], rstd


@triton.jit
def load_input_gradient(
    grad_output_ptr: tl.tensor,
    grad_normalized_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    token_indices: tl.tensor,
    token_count: Int,
    HIDDEN_SIZE: tl.constexpr,
) -> tl.tensor:
    """Computes `compute_input_gradient` for a block from `get_token_block`."""
    grad_output = tl.load(grad_output_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    grad_normalized = tl.load(grad_normalized_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    normalized = tl.load(normalized_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + token_indices, mask=token_indices < token_count, other=0.0)
    mean_product = tl.sum(grad_normalized * normalized, 1)[:, None] / HIDDEN_SIZE
    mean_gradient = tl.sum(grad_normalized, 1)[:, None] / HIDDEN_SIZE
    return grad_output + (grad_normalized - mean_gradient - normalized * mean_product) * rstd[:, None]


@triton.jit(do_not_specialize=["token_count", "input_token_count", "dropout_salt"])
def residual_norm_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    output_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    prompts_ptr: tl.tensor,
    entry_stride: Int,
    prompt_length: Int,
    source_indices_ptr: tl.tensor,
    table_index_ptr: tl.tensor,
    input_token_count: Int,
    eps: float,
    dropout_keys_ptr: tl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    token_count: Int,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """With `prompts_ptr`, token i comes from `source_indices[i]`, which from `input_token_count` on is a prompt's."""
    token_indices, column_indices, mask = get_token_block(token_count, HIDDEN_SIZE, BLOCK_M, BLOCK_N)
    source_indices = token_indices
    input_mask = mask
    if prompts_ptr is not None:
        source_indices = tl.load(source_indices_ptr + token_indices, mask=token_indices < token_count, other=0)
        is_prompt = source_indices >= input_token_count
        input_mask = mask & (source_indices < input_token_count)[:, None]

    offsets = source_indices[:, None] * HIDDEN_SIZE + column_indices
    x = tl.load(residual_ptr + offsets, mask=input_mask, other=0.0).to(tl.float32)
    if update_ptr is not None:
        update = tl.load(update_ptr + offsets, mask=input_mask, other=0.0).to(tl.float32)
        if dropout_keys_ptr is not None:
            keep_mask = load_keep_mask(
                dropout_keys_ptr, dropout_salt, dropout_threshold, token_indices, token_count, 0, BLOCK_N
            )
            update = tl.where(keep_mask, update * dropout_scale, 0.0)
        x += update

    if prompts_ptr is not None:
        prompt_token_indices = tl.maximum(source_indices - input_token_count, 0)  # in [samples * prompt_length]
        entries = tl.load(table_index_ptr + prompt_token_indices // prompt_length, mask=is_prompt, other=0)
        prompt_starts = entries * entry_stride + prompt_token_indices % prompt_length * HIDDEN_SIZE
        prompt_offsets = prompt_starts[:, None] + column_indices
        x += tl.load(prompts_ptr + prompt_offsets, mask=mask & is_prompt[:, None], other=0.0)
        offsets = token_indices[:, None] * HIDDEN_SIZE + column_indices
    elif update_ptr is not None:
        tl.store(output_ptr + offsets, x, mask=mask)

    normalized, rstd = normalize_block(x, mask, eps, HIDDEN_SIZE)
    if prompts_ptr is not None:
        tl.store(output_ptr + offsets, x, mask=mask)
    tl.store(normalized_ptr + offsets, normalized, mask=mask)
    tl.store(rstd_ptr + token_indices, rstd, mask=token_indices < token_count)


@triton.jit(do_not_specialize=["token_count", "dropout_salt"])
def residual_norm_backward_kernel(
    grad_output_ptr: tl.tensor,
    grad_normalized_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    source_indices_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    grad_update_ptr: tl.tensor,
    grad_update_scale_ptr: tl.tensor,
    grad_update_norm_ptr: tl.tensor,
    dropout_keys_ptr: tl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    token_count: Int,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token_indices, column_indices, mask = get_token_block(token_count, HIDDEN_SIZE, BLOCK_M, BLOCK_N)
    offsets = token_indices[:, None] * HIDDEN_SIZE + column_indices
    gradient = load_input_gradient(
        grad_output_ptr,
        grad_normalized_ptr,
        normalized_ptr,
        rstd_ptr,
        offsets,
        mask,
        token_indices,
        token_count,
        HIDDEN_SIZE,
    )

    target_indices = token_indices
    if source_indices_ptr is not None:
        target_indices = tl.load(source_indices_ptr + token_indices, mask=token_indices < token_count, other=0)
        offsets = target_indices[:, None] * HIDDEN_SIZE + column_indices
    tl.store(grad_residual_ptr + offsets, gradient, mask=mask)

    if dropout_keys_ptr is not None:
        keep_mask = load_keep_mask(
            dropout_keys_ptr, dropout_salt, dropout_threshold, token_indices, token_count, 0, BLOCK_N
        )
        gradient = tl.where(keep_mask, gradient * dropout_scale, 0.0)
    if grad_update_scale_ptr is not None:  # quantization to FP8
        gradient = tl.where(mask, gradient, 0.0)
        fp8_scale = tl.maximum(tl.max(tl.abs(gradient), 1) / FP8_MAX, MIN_SCALE)
        tl.store(grad_update_scale_ptr + target_indices, fp8_scale, mask=token_indices < token_count)
        norm_pointers = grad_update_norm_ptr + target_indices
        tl.store(norm_pointers, tl.sqrt(tl.sum(gradient * gradient, 1)), mask=token_indices < token_count)
        gradient *= (1.0 / fp8_scale)[:, None]
    if grad_update_ptr is not None:
        tl.store(grad_update_ptr + offsets, gradient, mask=mask)


def launch_per_token_block(kernel: Any, shape: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launches `kernel` over `shape`, which is (token_count, hidden_size).

    The kernel's parameters are `arguments`, then those of `get_token_block` and `constants`.
    """
    token_count, hidden_size = shape
    block_m = 256 if hardware.INTERPRETED else 2  # The interpreter's cost is proportional to the program count.
    grid = (cdiv(token_count, block_m), 1, 1)
    launch_kernel(
        kernel,
        grid,
        *arguments,
        token_count,
        HIDDEN_SIZE=hidden_size,
        BLOCK_M=block_m,
        BLOCK_N=next_power_of_2(hidden_size),
        **constants,
    )


def launch_forward(
    residual: Tensor,
    update: Tensor | None,
    dropout: Dropout | None,
    eps: float,
    output: Tensor | None = None,
    prompt_arguments: PromptArguments = NO_PROMPTS,
) -> tuple[Tensor, NormOutput]:
    """`PROMPT_INPUT` passes `prompt_arguments`, and an `output` that has room for the prompt tokens."""
    if output is None:
        output = residual if update is None else torch.empty_like(residual)
    norm_output = NormOutput(torch.empty_like(output), output.new_empty(output.shape[0], dtype=torch.float32))
    launch_per_token_block(
        residual_norm_kernel,
        output.shape,
        residual,
        update,
        output,
        *norm_output,
        *prompt_arguments,
        eps,
        *get_dropout_arguments(dropout),
    )
    return output, norm_output


def launch_backward(
    grad_output: Tensor,
    grad_normalized: Tensor,
    norm_output: NormOutput,
    dropout: Dropout | None,
    use_fp8: bool,
    source_indices: Tensor | None = None,
) -> tuple[Tensor, Operand]:
    """With `source_indices` [tokens], the gradients of token i are stored at index `source_indices[i]`."""
    grad_residual = torch.empty_like(grad_output)
    grad_update: Operand
    update_outputs: tuple[Tensor | None, ...]  # the values, FP8 scale and norm of `grad_update`
    if use_fp8:
        grad_update = make_empty_quantized(grad_residual.shape, grad_residual, with_row_norm=True)
        update_outputs = (grad_update.values, grad_update.scale, grad_update.row_norm)
    elif dropout is not None:
        grad_update = torch.empty_like(grad_residual)
        update_outputs = (grad_update, None, None)
    else:  # The two gradients are equal, so they share one tensor.
        grad_update = grad_residual
        update_outputs = (None, None, None)
    launch_per_token_block(
        residual_norm_backward_kernel,
        grad_residual.shape,
        grad_output,
        grad_normalized,
        *norm_output,
        source_indices,
        grad_residual,
        *update_outputs,
        *get_dropout_arguments(dropout),
    )
    return grad_residual, grad_update


RESIDUAL_NORM = make_untuned_operation("residual norm", compute_reference, launch_forward)
RESIDUAL_NORM_BACKWARD = make_untuned_operation("residual norm backward", compute_backward_reference, launch_backward)
