"""The backward pass of `PROMPT_TABLE`, whose module defines the terms and shapes.

It takes the gradients of `table` and `generated_prompts`, and returns those of `prompts` and `weights`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch.launching import Int, cdiv, launch_kernel
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.ops.prompt_table import BLOCK_K, BLOCK_M, BLOCK_N, FMissingWeights, FusedPrompts
from muap_kernels.ops.residual_norm import (
    NormOutput,
    compute_input_gradient,
    get_token_block,
    launch_per_token_block,
    load_input_gradient,
)
from muap_kernels.primitives.tiles import Tile, load_tile, load_vector, store_tile


def compute_reference(
    weights: FMissingWeights, concatenate: bool, fused: FusedPrompts, grad_table: Tensor, grad_generated: Tensor
) -> tuple[Tensor, FMissingWeights]:
    # These are indexed by case: 0 is complete, 1 has a generated text prompt, and 2 a generated image prompt.
    grad_text, grad_image = grad_table.chunk(2, dim=2) if concatenate else (grad_table, grad_table)
    grad_generated = grad_generated + torch.stack([grad_text[1], grad_image[2]])
    # A source also reaches the output without passing the LayerNorm: by the skip connection, and as itself.
    grad_skip = grad_generated + torch.stack([grad_image[0] + grad_image[1], grad_text[0] + grad_text[2]])

    norm_weight = weights.norm_weight[:, :, None]
    linear_input = fused.normalized * norm_weight + weights.norm_bias[:, :, None]
    grad_preactivation = grad_generated * fused.gelu_grad
    grad_linear_input = grad_preactivation @ weights.weight
    grad_weights = FMissingWeights(
        norm_weight=(grad_linear_input * fused.normalized).sum(2),
        norm_bias=grad_linear_input.sum(2),
        weight=grad_preactivation.mT @ linear_input,
        bias=grad_preactivation.sum(2),
    )

    norm_output = NormOutput(fused.normalized.flatten(0, 2), fused.rstd.flatten())
    grad_normalized = grad_linear_input * norm_weight
    grad_sources = compute_input_gradient(grad_skip.flatten(0, 2), grad_normalized.flatten(0, 2), norm_output)
    return grad_sources.view_as(fused.normalized).flip(0), grad_weights


@triton.jit
def _get_table_block_index(
    case: tl.tensor, layer: tl.tensor, modality: tl.tensor, layer_count: Int, CONCATENATE: tl.constexpr
) -> tl.tensor:
    """Returns which [length, hidden_size] block of the table holds the prompt of `modality` in `case` and `layer`."""
    return 2 * (case * layer_count + layer) + modality if CONCATENATE else case * layer_count + layer


@triton.jit
def _load_grad_preactivation(pointers: tl.tuple, tile: Tile, BLOCK_COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns [BLOCK_M, BLOCK_COLUMNS] of the gradient of the GELU's input."""
    grad_table_ptr, grad_generated_ptr, gelu_grad_ptr = pointers
    gradient = load_tile(grad_table_ptr, tile, BLOCK_M, BLOCK_COLUMNS)
    gradient += load_tile(grad_generated_ptr, tile, BLOCK_M, BLOCK_COLUMNS)
    return gradient * load_tile(gelu_grad_ptr, tile, BLOCK_M, BLOCK_COLUMNS)


@triton.jit
def missing_weights_gradient_kernel(
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gelu_grad_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    grad_table_ptr: tl.tensor,
    grad_generated_ptr: tl.tensor,
    grad_norm_weight_ptr: tl.tensor,
    grad_norm_bias_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    grad_normalized_ptr: tl.tensor,
    layer_count: Int,
    length: Int,
    CONCATENATE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
) -> None:
    """Computes the gradients of `FMissingWeights` and of the normalized sources.

    Each program processes BLOCK_N input columns of one missing modality and layer, and sums over all their tokens.
    """
    WEIGHT_SIZE: tl.constexpr = HIDDEN_SIZE * HIDDEN_SIZE
    column_start = tl.program_id(0) * BLOCK_N
    prompt_index = tl.program_id(1)  # in the flattened [2, layers]
    missing_modality = prompt_index // layer_count
    prompt_size = length * HIDDEN_SIZE
    block_index = _get_table_block_index(
        1 + missing_modality, prompt_index % layer_count, missing_modality, layer_count, CONCATENATE
    )
    grad_table_ptr += block_index * prompt_size
    prompt_offset = prompt_index * prompt_size
    pointers = (grad_table_ptr, grad_generated_ptr + prompt_offset, gelu_grad_ptr + prompt_offset)
    normalized_ptr += prompt_offset
    vector_offset = prompt_index * HIDDEN_SIZE
    norm_weight = load_vector(norm_weight_ptr + vector_offset, column_start, HIDDEN_SIZE, BLOCK_N)[None, :]
    norm_bias = load_vector(norm_bias_ptr + vector_offset, column_start, HIDDEN_SIZE, BLOCK_N)[None, :]

    # grad_weight = grad_preactivation.T @ linear_input
    for k_start in range(0, HIDDEN_SIZE, BLOCK_K):
        grad_weight = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
        for token_start in range(0, length, BLOCK_M):
            grad_preactivation = _load_grad_preactivation(
                pointers, Tile(token_start, k_start, length, HIDDEN_SIZE), BLOCK_K
            )
            tile = Tile(token_start, column_start, length, HIDDEN_SIZE)
            linear_input = load_tile(normalized_ptr, tile, BLOCK_M, BLOCK_N) * norm_weight + norm_bias
            grad_weight = tl.dot(grad_preactivation.T, linear_input, grad_weight, input_precision="ieee")
        weight_tile = Tile(k_start, column_start, HIDDEN_SIZE, HIDDEN_SIZE)
        store_tile(grad_weight_ptr + prompt_index * WEIGHT_SIZE, weight_tile, grad_weight)

    # grad_linear_input = grad_preactivation @ weight
    grad_norm_weight = tl.zeros((BLOCK_N,), tl.float32)
    grad_norm_bias = tl.zeros_like(grad_norm_weight)
    grad_bias = tl.zeros_like(grad_norm_weight)
    for token_start in range(0, length, BLOCK_M):
        grad_linear_input = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        tile = Tile(token_start, column_start, length, HIDDEN_SIZE)
        for k_start in range(0, HIDDEN_SIZE, BLOCK_K):
            grad_preactivation = _load_grad_preactivation(
                pointers, Tile(token_start, k_start, length, HIDDEN_SIZE), BLOCK_K
            )
            weight_tile = Tile(k_start, column_start, HIDDEN_SIZE, HIDDEN_SIZE)
            weight = load_tile(weight_ptr + prompt_index * WEIGHT_SIZE, weight_tile, BLOCK_K, BLOCK_N)
            grad_linear_input = tl.dot(grad_preactivation, weight, grad_linear_input, input_precision="ieee")
        store_tile(grad_normalized_ptr + prompt_offset, tile, grad_linear_input * norm_weight)
        grad_norm_weight += tl.sum(grad_linear_input * load_tile(normalized_ptr, tile, BLOCK_M, BLOCK_N), 0)
        grad_norm_bias += tl.sum(grad_linear_input, 0)
        grad_bias += tl.sum(_load_grad_preactivation(pointers, tile, BLOCK_N), 0)

    column_indices = column_start + tl.arange(0, BLOCK_N)
    tl.store(grad_norm_weight_ptr + vector_offset + column_indices, grad_norm_weight, mask=column_indices < HIDDEN_SIZE)
    tl.store(grad_norm_bias_ptr + vector_offset + column_indices, grad_norm_bias, mask=column_indices < HIDDEN_SIZE)
    tl.store(grad_bias_ptr + vector_offset + column_indices, grad_bias, mask=column_indices < HIDDEN_SIZE)


@triton.jit
def prompts_gradient_kernel(
    normalized_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    grad_normalized_ptr: tl.tensor,
    grad_table_ptr: tl.tensor,
    grad_generated_ptr: tl.tensor,
    grad_prompts_ptr: tl.tensor,
    layer_count: Int,
    length: Int,
    token_count: Int,
    CONCATENATE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Computes the gradient of `prompts`. The tokens are those of the sources, the flattened [2, layers, length]."""
    token_indices, column_indices, mask = get_token_block(token_count, HIDDEN_SIZE, BLOCK_M, BLOCK_N)
    offsets = token_indices[:, None] * HIDDEN_SIZE + column_indices
    gradient = load_input_gradient(
        grad_generated_ptr,
        grad_normalized_ptr,
        normalized_ptr,
        rstd_ptr,
        offsets,
        mask,
        token_indices,
        token_count,
        HIDDEN_SIZE,
    )

    prompt_index = token_indices[:, None] // length
    prompt_size = length * HIDDEN_SIZE
    missing_modality = prompt_index // layer_count
    layer = prompt_index % layer_count
    offsets = token_indices[:, None] % length * HIDDEN_SIZE + column_indices  # within a prompt

    # The source, of modality `1 - missing_modality`, reaches the table in the complete case,
    block_index = _get_table_block_index(0, layer, 1 - missing_modality, layer_count, CONCATENATE)
    gradient += tl.load(grad_table_ptr + block_index * prompt_size + offsets, mask=mask)
    # as itself in the case in which the other modality is missing,
    block_index = _get_table_block_index(1 + missing_modality, layer, 1 - missing_modality, layer_count, CONCATENATE)
    gradient += tl.load(grad_table_ptr + block_index * prompt_size + offsets, mask=mask)
    # and through the skip connection of that case's generated prompt.
    block_index = _get_table_block_index(1 + missing_modality, layer, missing_modality, layer_count, CONCATENATE)
    gradient += tl.load(grad_table_ptr + block_index * prompt_size + offsets, mask=mask)
    source_index = (1 - missing_modality) * layer_count + layer
    tl.store(grad_prompts_ptr + source_index * prompt_size + offsets, gradient, mask=mask)


def launch_backward(
    weights: FMissingWeights, concatenate: bool, fused: FusedPrompts, grad_table: Tensor, grad_generated: Tensor
) -> tuple[Tensor, FMissingWeights]:
    _, layer_count, length, hidden_size = fused.normalized.shape
    grad_weights = FMissingWeights(*map(torch.empty_like, weights))
    grad_normalized = torch.empty_like(fused.normalized)
    grad_prompts = torch.empty_like(fused.normalized)
    launch_kernel(
        missing_weights_gradient_kernel,
        (cdiv(hidden_size, BLOCK_N.value), 2 * layer_count, 1),
        weights.norm_weight,
        weights.norm_bias,
        weights.weight,
        fused.gelu_grad,
        fused.normalized,
        grad_table,
        grad_generated,
        *grad_weights,
        grad_normalized,
        layer_count,
        length,
        CONCATENATE=concatenate,
        HIDDEN_SIZE=hidden_size,
        num_warps=8,
    )
    launch_per_token_block(
        prompts_gradient_kernel,
        (2 * layer_count * length, hidden_size),
        fused.normalized,
        fused.rstd,
        grad_normalized,
        grad_table,
        grad_generated,
        grad_prompts,
        layer_count,
        length,
        CONCATENATE=concatenate,
    )
    return grad_prompts, grad_weights


PROMPT_TABLE_BACKWARD = make_untuned_operation("prompt table backward", compute_reference, launch_backward)
