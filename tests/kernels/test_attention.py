from functools import partial

import pytest
import torch
import torch.nn.functional as F

from muap_kernels.dispatch import hardware
from muap_kernels.ops import attention, attention_backward
from muap_kernels.ops.attention import ATTENTION
from muap_kernels.ops.attention_backward import ATTENTION_BACKWARD
from muap_kernels.ops.linear import LINEAR
from muap_kernels.ops.pooled_attention import POOLED_ATTENTION, POOLED_ATTENTION_BACKWARD
from muap_kernels.ops.sample_scale import SAMPLE_SCALE
from muap_kernels.primitives.attention_blocks import NO_TENSOR_CORES, TENSOR_CORES
from muap_kernels.primitives.fp8 import quantize_rows
from tests.support.operands import HALF_DTYPE, parametrize_dtypes, requires_fp8

parametrize_batches = pytest.mark.parametrize(
    ("lengths", "head_count", "head_dim"), [([5], 3, 24), ([129, 3, 128, 70], 2, 64)]
)


def make_forward_arguments(factory, lengths, head_count, head_dim, prefix_length, causal=False):
    hidden_size = head_count * head_dim
    prefix_kv = factory.make_normal(3, 2 * prefix_length, hidden_size) if prefix_length else None
    qkv = factory.make_normal(sum(lengths), 3 * hidden_size)
    return qkv, factory.make_varlen(lengths, causal=causal), head_count, prefix_kv


def make_backward_arguments(factory, forward_arguments, tail_length):
    output = ATTENTION.reference(*forward_arguments)
    return *forward_arguments, output, factory.make_normal(*output.context.shape), tail_length


@parametrize_dtypes
@parametrize_batches
@pytest.mark.parametrize("prefix_length", [0, 3, 130])
def test_forward_matches_reference(factory, lengths, head_count, head_dim, prefix_length):
    arguments = make_forward_arguments(factory, lengths, head_count, head_dim, prefix_length)
    factory.check_implementations(ATTENTION, *arguments)


@parametrize_dtypes
@parametrize_batches
@pytest.mark.parametrize(("prefix_length", "tail_length"), [(0, None), (0, 3), (3, None), (130, 0)])
def test_backward_matches_reference(factory, lengths, head_count, head_dim, prefix_length, tail_length):
    arguments = make_forward_arguments(factory, lengths, head_count, head_dim, prefix_length)
    factory.check_implementations(ATTENTION_BACKWARD, *make_backward_arguments(factory, arguments, tail_length))


@parametrize_dtypes
@pytest.mark.parametrize(("prefix_length", "tail_length"), [(0, None), (3, 2)])
def test_causal_attention_matches_reference(factory, prefix_length, tail_length):
    arguments = make_forward_arguments(factory, [131, 2, 77], 2, 24, prefix_length, causal=True)
    factory.check_implementations(ATTENTION, *arguments)
    factory.check_implementations(ATTENTION_BACKWARD, *make_backward_arguments(factory, arguments, tail_length))


@pytest.mark.parametrize("causal", [False, True])
def test_references_match_autograd(factory, causal):
    """torch attends over the prefix followed by the sample, so that its causal mask hides no prefix key."""
    arguments = make_forward_arguments(factory, [9], 2, 8, prefix_length=3, causal=causal)
    qkv, varlen, head_count, prefix_kv = arguments
    backward_arguments = make_backward_arguments(factory, arguments, None)
    *_, output, grad_context, _ = backward_arguments

    qkv = qkv.double().requires_grad_()
    prefix_kv = prefix_kv[varlen.table_index].double().requires_grad_()
    prefix_qkv = torch.cat([qkv.new_zeros(3, 16), *prefix_kv[0].chunk(2)], 1)
    q, k, v = torch.cat([prefix_qkv, qkv]).view(12, 3, head_count, 8).permute(1, 2, 0, 3)
    context = F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(0, 1).flatten(1)[3:]
    expected = (context, *torch.autograd.grad(context, [qkv, prefix_kv], grad_context.double()))

    actual = (output.context, *ATTENTION_BACKWARD.reference(*backward_arguments))
    torch.testing.assert_close(actual, tuple(tensor.float() for tensor in expected))
    assert ATTENTION.get_variant(*arguments).endswith("causal") == causal


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_causal_kernels_skip_fully_masked_blocks(factory):
    """A masked block that was loaded would propagate its NaN, since 0 * NaN is NaN."""
    config = NO_TENSOR_CORES
    arguments = make_forward_arguments(factory, [2 * config.BLOCK_M], 1, 16, prefix_length=0, causal=True)
    qkv = arguments[0]
    *_, output, grad_context, _ = make_backward_arguments(factory, arguments, None)
    first_block = slice(config.BLOCK_M)
    second_block = slice(config.BLOCK_M, None)

    grad_context[first_block] = torch.nan
    grad_qkv, _ = attention_backward.launch_backward(*arguments, output, grad_context, None, config=config)
    assert grad_qkv[second_block].isfinite().all()

    grad_context[first_block] = 1
    qkv[second_block] = torch.nan
    assert attention.launch_forward(*arguments, config=config).context[first_block].isfinite().all()
    grad_qkv, _ = attention_backward.launch_backward(*arguments, output, grad_context, None, config=config)
    assert grad_qkv[first_block, :16].isfinite().all()


@requires_fp8
@pytest.mark.parametrize("dtype", [HALF_DTYPE], ids=str)
@pytest.mark.parametrize("prefix_length", [0, 3])
def test_fp8_gradient_is_precise_for_every_sample(factory, prefix_length):
    """The samples' gradients have very different magnitudes, and one is zero."""
    arguments = make_forward_arguments(factory, [300, 3, 70], 2, 64, prefix_length)
    varlen = arguments[1]
    magnitudes = torch.tensor([1e-2] * 300 + [0] * 3 + [1e2] * 70, device=factory.device)[:, None]
    grad_projected = quantize_rows(factory.make_normal(373, 128) * magnitudes, factory.dtype)
    transposed = factory.make_linear(128, 128).transposed
    scale_arguments = (grad_projected.row_norm, transposed.max_row_norm, varlen)
    factory.check_implementations(SAMPLE_SCALE, *scale_arguments)

    fp8_scale = SAMPLE_SCALE.reference(*scale_arguments)
    grad_context = LINEAR.reference(grad_projected, transposed)
    backward_arguments = (*arguments, ATTENTION.reference(*arguments), grad_context, None)
    factory.check_implementations(ATTENTION_BACKWARD, *backward_arguments, fp8_scale)
    expected = ATTENTION_BACKWARD.reference(*backward_arguments)[0].float()
    for launch in ATTENTION_BACKWARD.get_kernels(*backward_arguments).values():
        actual = launch(*backward_arguments, fp8_scale)[0].float()
        for token_slice in varlen.iter_sample_slices():
            assert (actual[token_slice] - expected[token_slice]).norm() <= 0.04 * expected[token_slice].norm()


@pytest.mark.skipif(not hardware.INTERPRETED, reason="on a GPU, the other tests run these configs")
@pytest.mark.parametrize("config", [*TENSOR_CORES, NO_TENSOR_CORES])
@pytest.mark.parametrize("causal", [False, True])
def test_gpu_configs_match_reference_in_interpreter(factory, config, causal):
    arguments = make_forward_arguments(factory, [131, 64, 40], 1, 16, prefix_length=5, causal=causal)
    implementations = {config.name: partial(attention.launch_forward, config=config)}
    factory.check_implementations(ATTENTION, *arguments, implementations=implementations)
    implementations = {config.name: partial(attention_backward.launch_backward, config=config)}
    for tail_length in (None, 37):
        backward_arguments = make_backward_arguments(factory, arguments, tail_length)
        factory.check_implementations(ATTENTION_BACKWARD, *backward_arguments, implementations=implementations)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The overflow is in padding that is never stored.
def test_large_negative_scores_do_not_overflow_in_partial_block(factory):
    arguments = make_forward_arguments(factory, [5, 9], 1, 16, prefix_length=0)
    q, k, _ = arguments[0].chunk(3, dim=1)
    q[:, 0] = 20
    k[:, 0] = -20
    backward_arguments = make_backward_arguments(factory, arguments, None)
    *_, output, _, _ = backward_arguments
    assert output.lse.max() < -89
    expected, _ = ATTENTION_BACKWARD.reference(*backward_arguments)
    for launch in ATTENTION_BACKWARD.get_kernels(*backward_arguments).values():
        actual, _ = launch(*backward_arguments)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@parametrize_dtypes
@pytest.mark.parametrize(("lengths", "head_count", "hidden_size"), [([1], 3, 48), ([129, 3, 64], 17, 150)])
def test_pooled_attention_matches_reference(factory, lengths, head_count, hidden_size):
    x = factory.make_normal(sum(lengths), hidden_size)
    queries = factory.make_normal(len(lengths), head_count, hidden_size, scale=0.1)
    arguments = (x, queries, factory.make_varlen(lengths))
    factory.check_implementations(POOLED_ATTENTION, *arguments)

    output = POOLED_ATTENTION.reference(*arguments)
    grad_average = factory.make_normal(*queries.shape, scale=0.1)
    grad_lse = factory.make_normal(*output.lse.shape, dtype=torch.float32)
    factory.check_implementations(POOLED_ATTENTION_BACKWARD, *arguments, output, grad_average, grad_lse)
