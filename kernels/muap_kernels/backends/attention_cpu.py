"""One sample's attention through the CPU's libraries, forward and backward.

`q`, `k`, `v`, `context` and their gradients are [heads, tokens, head_dim]. `lse` is [heads, queries]: the log-sum-exp
of each query's scores. `mask` is None or [queries, keys], and is added to the scores. All are float32.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from muap_kernels.backends.torch_private import HAS_ONEDNN, run_flash_cpu, run_flash_cpu_backward, run_onednn_conv1x1

# (q, k, v, mask) → (context, lse)
type SampleForward = Callable[..., tuple[Tensor, Tensor]]
# (q, k, v, mask, context, lse, grad_context, first_position) → (dq, dk, dv), each from `first_position` on
type SampleBackward = Callable[..., tuple[Tensor, ...]]

LN_2 = math.log(2)  # Scores are in base 2, since torch's exp2 measured twice as fast as its exp.
# oneDNN generates code for each new shape, which takes longer than the product. Padding makes shapes recur.
LENGTH_MULTIPLE = 16


def _pad_tokens(x: Tensor, dim: int = 1) -> Tensor:
    """Returns a contiguous copy of `x`, padded with zeros to a multiple of `LENGTH_MULTIPLE` along `dim`."""
    padding_shape = list(x.shape)
    padding_shape[dim] = -x.shape[dim] % LENGTH_MULTIPLE
    return torch.cat([x, x.new_zeros(padding_shape)], dim).contiguous()


def _to_token_major(x: Tensor) -> Tensor:
    """Converts [heads, tokens, head_dim] to [padded tokens, heads, head_dim]."""
    return _pad_tokens(x.transpose(0, 1), dim=0)


def _multiply_per_head(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Maps `x` [M, heads, K] to [M, heads, N], with one matrix of `weight` for each head.

    Without a `bias`, `weight` is [heads, K, N] and each head computes `x @ weight`. With a `bias` [heads, N], `weight`
    is [heads, N, K] and each head computes `x @ weight.T + bias`. torch has no batched float32 product on oneDNN, but
    a 1x1 convolution with one group for each head is equivalent.
    """
    token_count, head_count, _ = x.shape
    image = x.view(1, 1, token_count, -1).permute(0, 3, 1, 2)  # channels last, which oneDNN takes without a copy
    filters = weight.view(-1, weight.shape[2], 1, 1)
    flat_bias = None if bias is None else bias.flatten()
    output = run_onednn_conv1x1(image, filters, flat_bias, head_count, transposed=bias is None)
    return output.permute(0, 2, 3, 1).reshape(token_count, head_count, -1)


def _run_onednn(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    head_count, query_count, head_dim = q.shape
    key_count = k.shape[1]
    padded_k = _pad_tokens(k)
    padding_mask = F.pad(k.new_zeros(head_count, key_count), (0, padded_k.shape[1] - key_count), value=-math.inf)
    scaled_q = _to_token_major(q).mul_(head_dim**-0.5 / LN_2)
    scores = _multiply_per_head(scaled_q, padded_k, padding_mask)  # [queries, heads, keys]
    if mask is not None:
        scores[:query_count, :, :key_count] += mask[:, None]

    max_scores = scores.amax(2, keepdim=True)
    exp_scores = scores.sub_(max_scores).exp2_()
    exp_sums = exp_scores.sum(2, keepdim=True)
    context = _multiply_per_head(exp_scores, _pad_tokens(v)).div_(exp_sums)
    lse = exp_sums.log_().add_(max_scores, alpha=LN_2)
    return context[:query_count].transpose(0, 1), lse[:query_count, :, 0].T


def _run_onednn_backward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, context: Tensor, lse: Tensor, grad_context: Tensor
) -> tuple[Tensor, ...]:
    """Returns dq, dk and dv. The scores are [keys, heads, queries], so that `lse` and `delta` enter as biases.

    Padding queries have a zero gradient and so contribute nothing. The gradients of padding keys are never read.
    """
    _, query_count, head_dim = q.shape
    key_count = k.shape[1]
    softmax_scale = head_dim**-0.5
    delta = torch.linalg.vecdot(context, grad_context)
    scaled_q = _pad_tokens(q).mul_(softmax_scale / LN_2)
    grad_context = _pad_tokens(grad_context)

    log2_probabilities = _multiply_per_head(_to_token_major(k), scaled_q, _pad_tokens(lse / -LN_2))
    if mask is not None:
        log2_probabilities[:key_count, :, :query_count] += mask.T[:, None]
    probabilities = log2_probabilities.exp2_()
    grad_scores = _multiply_per_head(_to_token_major(v), grad_context, _pad_tokens(-delta)).mul_(probabilities)

    # dq sums over the convolution's spatial dimension. oneDNN's weight gradient does that, but at half the speed.
    dq = (grad_scores[:key_count, :, :query_count].permute(1, 2, 0) @ k).mul_(softmax_scale)
    dk = _multiply_per_head(grad_scores, scaled_q).mul_(LN_2)
    dv = _multiply_per_head(probabilities, grad_context)
    return dq, dk[:key_count].transpose(0, 1), dv[:key_count].transpose(0, 1)


def _run_backward_from_position(
    run_full_backward: Callable[..., tuple[Tensor, ...]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    context: Tensor,
    lse: Tensor,
    grad_context: Tensor,
    first_position: int,
) -> tuple[Tensor, ...]:
    """Returns dq, dk and dv from `first_position` on.

    Given `lse` and `context`, the gradients of any subset of the queries or keys can be computed separately. Such
    small products do not amortize oneDNN's overhead, so `run_full_backward` is used only if `first_position` is 0.
    """
    if first_position == 0:
        return run_full_backward(q, k, v, mask, context, lse, grad_context)

    tail = slice(first_position, None)
    dq = dk = dv = q[:, :0]
    if first_position < q.shape[1]:
        tail_mask = None if mask is None else mask[tail]
        dq, _, _ = run_flash_cpu_backward(
            q[:, tail], k, v, tail_mask, context[:, tail], lse[:, tail], grad_context[:, tail]
        )
    if first_position < k.shape[1]:
        tail_mask = None if mask is None else mask[:, tail]
        _, dk, dv = run_flash_cpu_backward(q, k[:, tail], v[:, tail], tail_mask, context, lse, grad_context)
    return dq, dk, dv


FORWARD_LIBRARIES: dict[str, SampleForward] = {"flash-cpu": run_flash_cpu}
BACKWARD_LIBRARIES: dict[str, SampleBackward] = {
    "flash-cpu": partial(_run_backward_from_position, run_flash_cpu_backward)
}
# torch's own products use MKL, which has half of oneDNN's speed on AMD processors with AVX-512.
if HAS_ONEDNN:
    FORWARD_LIBRARIES["onednn"] = _run_onednn
    BACKWARD_LIBRARIES["onednn"] = partial(_run_backward_from_position, _run_onednn_backward)
