"""Builds MuAP's prompt table for all layers in one launch. All tensors are float32.

`prompts` is [2, layers, length, hidden_size]: the text prompt, then the image prompt. When modality m is missing, which
is case 1 + m, its prompt is replaced by one that is generated from the other modality's prompt, the source:

    generated_prompts[m] = f_missing[m](source) = GELU(Linear(LayerNorm(source))) + source

The table has one entry for each case, which fuses that case's text and image prompt. By default they are added, and the
table is [CASE_COUNT, layers, length, hidden_size]. With `concatenate`, they are concatenated to twice the length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import Int, cdiv, launch_kernel, next_power_of_2
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.ops.residual_norm import normalize_block
from muap_kernels.primitives.gelu import apply_gelu, compute_erf_gelu_and_grad, compute_gelu_grad
from muap_kernels.primitives.tiles import Tile, load_tile, load_vector, mask_first_column_tile, store_tile
from muap_kernels.primitives.varlen import CASE_COUNT

EPSILON = tl.constexpr(1e-5)
BLOCK_M = tl.constexpr(16)
BLOCK_N = tl.constexpr(128 if hardware.INTERPRETED else 64)
BLOCK_K = tl.constexpr(32)


class FMissingWeights(NamedTuple):
    """The LayerNorm and Linear of `f_missing`, for each missing modality and layer."""

    norm_weight: Tensor  # [2, layers, hidden_size]
    norm_bias: Tensor  # [2, layers, hidden_size]
    weight: Tensor  # [2, layers, hidden_size (output), hidden_size (input)]
    bias: Tensor  # [2, layers, hidden_size]


class FusedPrompts(NamedTuple):
    """The last three fields are for the backward pass. All but `table` are indexed by the missing modality."""

    table: Tensor
    generated_prompts: Tensor  # [2, layers, length, hidden_size]
    gelu_grad: Tensor  # [2, layers, length, hidden_size]: the GELU's derivative
    normalized: Tensor  # [2, layers, length, hidden_size]: the sources, normalized but not yet scaled and shifted
    rstd: Tensor  # [2, layers, length]: the reciprocal standard deviations of the sources


def stack_prompts_by_case(prompts: Tensor, generated_prompts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the text prompt and the image prompt of each case, both [CASE_COUNT, layers, length, hidden_size]."""
    text, image = prompts
    return torch.stack([text, generated_prompts[0], text]), torch.stack([image, image, generated_prompts[1]])


def compute_reference(prompts: Tensor, weights: FMissingWeights, concatenate: bool) -> FusedPrompts:
    sources = prompts.flip(0)
    normalized, _, rstd = torch.native_layer_norm(sources, sources.shape[3:], None, None, EPSILON.value)
    linear_input = normalized * weights.norm_weight[:, :, None] + weights.norm_bias[:, :, None]
    preactivation = linear_input @ weights.weight.mT + weights.bias[:, :, None]
    generated_prompts = apply_gelu(preactivation) + sources
    text, image = stack_prompts_by_case(prompts, generated_prompts)
    table = torch.cat([text, image], dim=2) if concatenate else text + image
    return FusedPrompts(table, generated_prompts, compute_gelu_grad(preactivation), normalized, rstd.squeeze(3))


@triton.jit
def prompt_table_kernel(
    prompts_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    table_ptr: tl.tensor,
    generated_ptr: tl.tensor,
    gelu_grad_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    layer_count: Int,
    length: Int,
    CONCATENATE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    PADDED_HIDDEN_SIZE: tl.constexpr,
) -> None:
    """Each program computes one tile of one generated prompt, and the parts of the table that depend on it."""
    column_start = tl.program_id(0) * BLOCK_N
    token_start = tl.program_id(1) * BLOCK_M
    prompt_index = tl.program_id(2)  # in the flattened [2, layers]
    missing_modality = prompt_index // layer_count
    layer = prompt_index % layer_count
    prompt_size = length * HIDDEN_SIZE
    source_ptr = prompts_ptr + ((1 - missing_modality) * layer_count + layer) * prompt_size
    token_indices = token_start + tl.arange(0, BLOCK_M)
    tile = Tile(token_start, column_start, length, HIDDEN_SIZE)

    # The LayerNorm's statistics need all columns of these tokens.
    tokens = load_tile(source_ptr, Tile(token_start, 0, length, HIDDEN_SIZE), BLOCK_M, PADDED_HIDDEN_SIZE)
    mean = tl.sum(tokens, 1)[:, None] / HIDDEN_SIZE
    _, rstd = normalize_block(tokens, tl.arange(0, PADDED_HIDDEN_SIZE)[None, :] < HIDDEN_SIZE, EPSILON, HIDDEN_SIZE)

    preactivation = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_start in range(0, HIDDEN_SIZE, BLOCK_K):
        linear_input = load_tile(source_ptr, Tile(token_start, k_start, length, HIDDEN_SIZE), BLOCK_M, BLOCK_K)
        linear_input = (linear_input - mean) * rstd[:, None]
        linear_input *= load_vector(norm_weight_ptr + prompt_index * HIDDEN_SIZE, k_start, HIDDEN_SIZE, BLOCK_K)[
            None, :
        ]
        linear_input += load_vector(norm_bias_ptr + prompt_index * HIDDEN_SIZE, k_start, HIDDEN_SIZE, BLOCK_K)[None, :]
        weight_tile = Tile(column_start, k_start, HIDDEN_SIZE, HIDDEN_SIZE)
        weight = load_tile(weight_ptr + prompt_index * (HIDDEN_SIZE * HIDDEN_SIZE), weight_tile, BLOCK_N, BLOCK_K)
        preactivation = tl.dot(linear_input, weight.T, preactivation, input_precision="ieee")
    preactivation += load_vector(bias_ptr + prompt_index * HIDDEN_SIZE, column_start, HIDDEN_SIZE, BLOCK_N)[None, :]

    activations, gelu_grad = compute_erf_gelu_and_grad(preactivation)
    source = load_tile(source_ptr, tile, BLOCK_M, BLOCK_N)
    generated = activations + source
    store_tile(generated_ptr + prompt_index * prompt_size, tile, generated)
    store_tile(gelu_grad_ptr + prompt_index * prompt_size, tile, gelu_grad)
    store_tile(normalized_ptr + prompt_index * prompt_size, tile, (source - mean) * rstd[:, None])
    tl.store(
        rstd_ptr + prompt_index * length + token_indices,
        rstd,
        mask=mask_first_column_tile(token_indices, length, column_start),
    )

    # In the flattened [CASE_COUNT, layers], this case's entry is `entry_index`, and the complete case's is `layer`.
    entry_index = (1 + missing_modality) * layer_count + layer
    if CONCATENATE:
        store_tile(table_ptr + (2 * entry_index + missing_modality) * prompt_size, tile, generated)
        store_tile(table_ptr + (2 * entry_index + 1 - missing_modality) * prompt_size, tile, source)
        store_tile(table_ptr + (2 * layer + 1 - missing_modality) * prompt_size, tile, source)
    else:
        store_tile(table_ptr + entry_index * prompt_size, tile, generated + source)
        if missing_modality == 0:  # `source` is the image prompt. This program also writes the complete case.
            text = load_tile(prompts_ptr + layer * prompt_size, tile, BLOCK_M, BLOCK_N)
            store_tile(table_ptr + layer * prompt_size, tile, text + source)


def launch_forward(prompts: Tensor, weights: FMissingWeights, concatenate: bool) -> FusedPrompts:
    _, layer_count, length, hidden_size = prompts.shape
    table_length = 2 * length if concatenate else length
    fused = FusedPrompts(
        table=prompts.new_empty(CASE_COUNT, layer_count, table_length, hidden_size),
        generated_prompts=torch.empty_like(prompts),
        gelu_grad=torch.empty_like(prompts),
        normalized=torch.empty_like(prompts),
        rstd=prompts.new_empty(2, layer_count, length),
    )
    grid = (cdiv(hidden_size, BLOCK_N.value), cdiv(length, BLOCK_M.value), 2 * layer_count)
    launch_kernel(
        prompt_table_kernel,
        grid,
        prompts,
        *weights,
        *fused,
        layer_count,
        length,
        CONCATENATE=concatenate,
        HIDDEN_SIZE=hidden_size,
        PADDED_HIDDEN_SIZE=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return fused


PROMPT_TABLE = make_untuned_operation("prompt table", compute_reference, launch_forward)
