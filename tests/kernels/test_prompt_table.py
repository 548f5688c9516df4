"""The operations that build the prompt table and accumulate its gradient."""

import pytest

from muap_kernels.ops.case_sum import CASE_SUM
from muap_kernels.ops.prompt_table import PROMPT_TABLE, FMissingWeights
from muap_kernels.ops.prompt_table_backward import PROMPT_TABLE_BACKWARD
from tests.support.operands import parametrize_dtypes


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize(("layer_count", "length", "hidden_size"), [(1, 1, 37), (2, 19, 150)])
def test_prompt_table_matches_reference(factory, layer_count, length, hidden_size, concatenate):
    weights = FMissingWeights(
        norm_weight=factory.make_normal(2, layer_count, hidden_size),
        norm_bias=factory.make_normal(2, layer_count, hidden_size),
        bias=factory.make_normal(2, layer_count, hidden_size),
        weight=factory.make_normal(2, layer_count, hidden_size, hidden_size, scale=hidden_size**-0.5),
    )
    prompts = factory.make_normal(2, layer_count, length, hidden_size) + 0.5
    factory.check_implementations(PROMPT_TABLE, prompts, weights, concatenate)

    fused = PROMPT_TABLE.reference(prompts, weights, concatenate)
    grad_table = factory.make_normal(*fused.table.shape)
    grad_generated = factory.make_normal(*prompts.shape)
    factory.check_implementations(PROMPT_TABLE_BACKWARD, weights, concatenate, fused, grad_table, grad_generated)


@parametrize_dtypes
@pytest.mark.parametrize("sample_count", [1, 2, 67])
def test_case_sum_matches_reference(factory, sample_count):
    missing_mask = factory.make_varlen([1] * sample_count).table_index
    factory.check_implementations(CASE_SUM, factory.make_normal(sample_count, 29, 37), missing_mask)
