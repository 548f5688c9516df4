"""`RESIDUAL_NORM` at the input of a prompted layer, which also inserts each sample's prompt tokens.

`residual` and `update` are [input tokens, hidden_size], and `prompts` is [entries, prompt_length, hidden_size]. The
results have `samples * prompt_length` more tokens, in the order of `varlen.source_indices`. `varlen` and the keys of
`dropout` describe the tokens after the insertion. The kernels are those of `residual_norm`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.ops import residual_norm
from muap_kernels.ops.residual_norm import NormOutput, PromptArguments
from muap_kernels.primitives.dropout import Dropout
from muap_kernels.primitives.fp8 import Operand
from muap_kernels.primitives.varlen import VarlenMetadata


def _locate_tokens(varlen: VarlenMetadata, input_token_count: int) -> tuple[Tensor, Tensor]:
    """Returns the indices of the input tokens and of the prompt tokens after the insertion."""
    assert varlen.source_indices is not None
    input_indices, prompt_indices = varlen.source_indices.argsort().tensor_split([input_token_count])
    return input_indices, prompt_indices


def _select_dropout_keys(dropout: Dropout | None, token_indices: Tensor) -> Dropout | None:
    return None if dropout is None else replace(dropout, keys=dropout.keys[token_indices])


def compute_reference(
    residual: Tensor,
    update: Tensor | None,
    dropout: Dropout | None,
    eps: float,
    prompts: Tensor,
    varlen: VarlenMetadata,
) -> tuple[Tensor, NormOutput]:
    input_indices, _ = _locate_tokens(varlen, len(residual))
    input_tokens = residual_norm.add_update(residual, update, _select_dropout_keys(dropout, input_indices))
    prompt_tokens = prompts[varlen.table_index].flatten(0, 1)
    hidden_states = torch.cat([input_tokens.float(), prompt_tokens])[varlen.source_indices]
    return hidden_states.to(residual.dtype), residual_norm.normalize_tokens(hidden_states, eps, residual.dtype)


def compute_backward_reference(
    grad_output: Tensor,
    grad_normalized: Tensor,
    norm_output: NormOutput,
    dropout: Dropout | None,
    use_fp8: bool,
    prompt_length: int,
    varlen: VarlenMetadata,
) -> tuple[Tensor, Operand, Tensor]:
    """Returns the gradients of `residual`, `update` and each sample's prompt, [samples, prompt_length, hidden_size]."""
    gradient = residual_norm.compute_input_gradient(grad_output, grad_normalized, norm_output)
    input_indices, prompt_indices = _locate_tokens(varlen, len(gradient) - varlen.sample_count * prompt_length)
    grad_residual, grad_update = residual_norm.split_gradient(
        gradient[input_indices], _select_dropout_keys(dropout, input_indices), use_fp8, grad_output.dtype
    )
    grad_prompts = gradient[prompt_indices].unflatten(0, (-1, prompt_length)).to(grad_output.dtype)
    return grad_residual, grad_update, grad_prompts


def launch_forward(
    residual: Tensor,
    update: Tensor | None,
    dropout: Dropout | None,
    eps: float,
    prompts: Tensor,
    varlen: VarlenMetadata,
) -> tuple[Tensor, NormOutput]:
    input_token_count, hidden_size = residual.shape
    prompt_length = prompts.shape[1]
    output = residual.new_empty(input_token_count + varlen.sample_count * prompt_length, hidden_size)
    prompt_arguments = PromptArguments(
        prompts, prompts.stride(0), prompt_length, varlen.source_indices, varlen.table_index, input_token_count
    )
    return residual_norm.launch_forward(residual, update, dropout, eps, output, prompt_arguments)


def launch_backward(
    grad_output: Tensor,
    grad_normalized: Tensor,
    norm_output: NormOutput,
    dropout: Dropout | None,
    use_fp8: bool,
    prompt_length: int,
    varlen: VarlenMetadata,
) -> tuple[Tensor, Operand, Tensor]:
    # The kernel inverts the permutation, so both gradients have the input tokens first and the prompt tokens last.
    gradient, grad_update = residual_norm.launch_backward(
        grad_output, grad_normalized, norm_output, dropout, use_fp8, varlen.source_indices
    )
    input_token_count = gradient.shape[0] - varlen.sample_count * prompt_length
    grad_residual = gradient[:input_token_count]
    grad_prompts = gradient[input_token_count:].view(varlen.sample_count, prompt_length, -1)
    if grad_update is gradient:
        return grad_residual, grad_residual, grad_prompts
    return grad_residual, grad_update[:input_token_count], grad_prompts


PROMPT_INPUT = make_untuned_operation("prompt input", compute_reference, launch_forward)
PROMPT_INPUT_BACKWARD = make_untuned_operation("prompt input backward", compute_backward_reference, launch_backward)
