"""The CPU's attention libraries against autograd in float64, at lengths around the padding and block boundaries."""

from collections import defaultdict

import pytest
import torch

from muap_kernels.backends import attention_cpu
from muap_kernels.backends.attention_cpu import BACKWARD_LIBRARIES, FORWARD_LIBRARIES, LENGTH_MULTIPLE
from muap_kernels.dispatch.agreement import compute_relative_error

parametrize_libraries = pytest.mark.parametrize("library", FORWARD_LIBRARIES)


def make_sample(head_count, length, prefix_length, head_dim):
    """Returns q, k, v and the context's gradient, as strided views of one packed tensor."""
    generator = torch.Generator().manual_seed(length)
    packed = torch.randn(length + prefix_length, 4, head_count, head_dim, generator=generator)
    q, k, v, grad_context = packed.permute(1, 2, 0, 3)
    return q[:, :length], k, v, grad_context[:, :length]


def assert_matches_autograd(library, sample, first_position=0, tolerance=1e-5, mask=None):
    *qkv, grad_context = sample
    q, k, v = (tensor.double().requires_grad_() for tensor in qkv)
    scores = q @ k.mT / q.shape[2] ** 0.5
    if mask is not None:
        scores = scores + mask
    context = scores.softmax(2) @ v
    gradients = torch.autograd.grad(context, (q, k, v), grad_context.double())
    expected_tensors = (context, scores.logsumexp(2), *(gradient[:, first_position:] for gradient in gradients))

    outputs = FORWARD_LIBRARIES[library](*qkv, mask)
    actual_tensors = (*outputs, *BACKWARD_LIBRARIES[library](*qkv, mask, *outputs, grad_context, first_position))
    for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        assert compute_relative_error(actual, expected.float()) <= tolerance, index


@parametrize_libraries
@pytest.mark.parametrize(("head_count", "head_dim"), [(1, 16), (3, 5), (2, 64)])
@pytest.mark.parametrize(("length", "prefix_length"), [(1, 2), (15, 1), (16, 0), (16, 1), (17, 0), (33, 40), (530, 0)])
def test_outputs_and_gradients_match_autograd(library, head_count, head_dim, length, prefix_length):
    assert_matches_autograd(library, make_sample(head_count, length, prefix_length, head_dim))


@parametrize_libraries
@pytest.mark.parametrize("prefix_length", [0, 5])
@pytest.mark.parametrize("tail_length", [0, 1, 16, 36])
def test_tail_gradients_match_autograd(library, prefix_length, tail_length):
    assert_matches_autograd(library, make_sample(2, 37, prefix_length, 16), first_position=37 - tail_length)


@parametrize_libraries
@pytest.mark.parametrize(("length", "prefix_length"), [(1, 2), (16, 0), (37, 5), (530, 0)])
def test_causal_mask_matches_autograd(library, length, prefix_length):
    mask = torch.zeros(length, length + prefix_length)
    mask[:, :length] = torch.full((length, length), -torch.inf).triu(1)
    assert_matches_autograd(library, make_sample(2, length, prefix_length, 16), mask=mask)


@parametrize_libraries
@pytest.mark.parametrize("sign", [-1, 1])
def test_scores_whose_exponentials_exceed_float32_range(library, sign):
    """Padding keys score 0, which is then far above or below the scores of the real keys."""
    q, k, v, grad_context = make_sample(2, 21, 0, 16)
    q[..., 0] = 20
    k[..., 0] = 20 * sign
    # float32 represents a score of 100 to within 4e-6, and dq multiplies that error by the keys' 20.
    assert_matches_autograd(library, (q, k, v, grad_context), tolerance=2e-4)


@pytest.mark.skipif("onednn" not in FORWARD_LIBRARIES, reason="torch was built without oneDNN")
def test_similar_lengths_share_onednn_shapes(monkeypatch):
    """oneDNN generates code for each new shape."""
    shapes_by_length = defaultdict(set)
    original_multiply = attention_cpu._multiply_per_head

    def multiply_and_record(x, weight, bias=None):
        shapes_by_length[length].add((x.shape, weight.shape))
        return original_multiply(x, weight, bias)

    monkeypatch.setattr(attention_cpu, "_multiply_per_head", multiply_and_record)
    for length in range(2 * LENGTH_MULTIPLE + 1, 3 * LENGTH_MULTIPLE + 1):
        assert_matches_autograd("onednn", make_sample(2, length, 0, 16))
    assert len({frozenset(shapes) for shapes in shapes_by_length.values()}) == 1
