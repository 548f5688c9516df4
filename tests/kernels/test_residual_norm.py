"""The `RESIDUAL_NORM` and `PROMPT_INPUT` operations, which share their kernels."""

from dataclasses import replace

import pytest
import torch

from muap_kernels.ops import residual_norm
from muap_kernels.ops.prompt_input import PROMPT_INPUT, PROMPT_INPUT_BACKWARD
from muap_kernels.ops.residual_norm import RESIDUAL_NORM, RESIDUAL_NORM_BACKWARD
from tests.support.operands import HALF_DTYPE, parametrize_dtypes, requires_fp8

parametrize_shapes = pytest.mark.parametrize(("token_count", "hidden_size"), [(1, 48), (259, 37), (5, 768)])
parametrize_batches = pytest.mark.parametrize(
    ("lengths", "prompt_length", "hidden_size"), [([4], 1, 48), ([1, 260, 7, 33], 5, 37)]
)
parametrize_updates = pytest.mark.parametrize(("has_update", "dropout_rate"), [(False, 0), (True, 0), (True, 0.3)])


def make_backward_arguments(factory, token_count, hidden_size, dropout_rate=0, use_fp8=False):
    """Returns the arguments of `RESIDUAL_NORM_BACKWARD`, with which those of `PROMPT_INPUT_BACKWARD` begin."""
    hidden_states = factory.make_normal(token_count, hidden_size, scale=3) + 1
    norm_output = residual_norm.normalize_tokens(hidden_states, 1e-6, factory.dtype)
    grad_output = factory.make_normal(token_count, hidden_size)
    grad_normalized = factory.make_normal(token_count, hidden_size)
    return grad_output, grad_normalized, norm_output, factory.make_dropout(token_count, dropout_rate), use_fp8


@parametrize_dtypes
@parametrize_shapes
@parametrize_updates
def test_residual_norm_matches_reference(factory, token_count, hidden_size, has_update, dropout_rate):
    update = factory.make_normal(token_count, hidden_size) if has_update else None
    residual = factory.make_normal(token_count, hidden_size) + 5
    dropout = factory.make_dropout(token_count, dropout_rate)
    factory.check_implementations(RESIDUAL_NORM, residual, update, dropout, 0.01)


@parametrize_dtypes
@parametrize_shapes
@pytest.mark.parametrize("dropout_rate", [0, 0.3])
def test_residual_norm_backward_matches_reference(factory, token_count, hidden_size, dropout_rate):
    arguments = make_backward_arguments(factory, token_count, hidden_size, dropout_rate)
    factory.check_implementations(RESIDUAL_NORM_BACKWARD, *arguments)


@parametrize_dtypes
@parametrize_batches
@parametrize_updates
def test_prompt_input_matches_reference(factory, lengths, prompt_length, hidden_size, has_update, dropout_rate):
    varlen = factory.make_varlen(lengths, prompt_length)
    table = factory.make_normal(3, 2, prompt_length, hidden_size, dtype=torch.float32)
    prompts = table[:, 1]  # One layer of the table is not contiguous.
    residual = factory.make_normal(sum(lengths), hidden_size)
    update = factory.make_normal(sum(lengths), hidden_size) if has_update else None
    dropout = factory.make_dropout(len(varlen.source_indices), dropout_rate)
    factory.check_implementations(PROMPT_INPUT, residual, update, dropout, 1e-12, prompts, varlen)


def test_per_sample_prompts_are_inserted_at_arbitrary_positions(factory):
    """The samples have 3 and 2 tokens. The first gets its 2 prompt tokens at the front, the second in the middle."""
    varlen = replace(
        factory.make_varlen([3, 2], prompt_length=2),
        source_indices=factory.make_indices([5, 6, 0, 1, 2, 3, 7, 8, 4]),
        table_index=factory.make_indices([4, 1]),
    )
    residual = factory.make_normal(5, 48)
    prompts = factory.make_normal(5, 2, 48)
    arguments = (residual, None, None, 1e-6, prompts, varlen)
    factory.check_implementations(PROMPT_INPUT, *arguments)
    output, _ = PROMPT_INPUT.reference(*arguments)
    assert torch.equal(output, torch.cat([prompts[4], residual[:4], prompts[1], residual[4:]]))

    backward_arguments = make_backward_arguments(factory, 9, 48)
    factory.check_implementations(PROMPT_INPUT_BACKWARD, *backward_arguments, 2, varlen)
    gradient, _ = RESIDUAL_NORM_BACKWARD.reference(*backward_arguments)
    _, _, grad_prompts = PROMPT_INPUT_BACKWARD.reference(*backward_arguments, 2, varlen)
    assert torch.equal(grad_prompts, torch.stack([gradient[:2], gradient[6:8]]))


@parametrize_dtypes
@parametrize_batches
@pytest.mark.parametrize("dropout_rate", [0, 0.3])
def test_prompt_input_backward_matches_reference(factory, lengths, prompt_length, hidden_size, dropout_rate):
    varlen = factory.make_varlen(lengths, prompt_length)
    arguments = make_backward_arguments(factory, len(varlen.source_indices), hidden_size, dropout_rate)
    factory.check_implementations(PROMPT_INPUT_BACKWARD, *arguments, prompt_length, varlen)


@requires_fp8
@pytest.mark.parametrize("dtype", [HALF_DTYPE], ids=str)
@pytest.mark.parametrize("dropout_rate", [0, 0.3])
def test_fp8_update_gradient_matches_reference(factory, dropout_rate):
    arguments = make_backward_arguments(factory, 45, 48, dropout_rate, use_fp8=True)
    factory.check_implementations(RESIDUAL_NORM_BACKWARD, *arguments)
    factory.check_implementations(PROMPT_INPUT_BACKWARD, *arguments, 3, factory.make_varlen([9, 30], prompt_length=3))
    _, actual = residual_norm.launch_backward(*arguments)
    _, expected = RESIDUAL_NORM_BACKWARD.reference(*arguments)
    torch.testing.assert_close((actual.scale, actual.row_norm), (expected.scale, expected.row_norm))
