"""The MLP's up projection and tanh GELU on a CPU, in float32.

torch's tanh GELU and its derivative take twice as long as their sigmoid forms, and `addmm` first copies the bias to
every row of its output. Here the bias and the activation are applied in place, to blocks that stay in the L2 cache.
"""

import math

import torch
from torch import Tensor

from muap_kernels.primitives.weights import FrozenLinear

VALUES_PER_THREAD = 3 * 2**14  # in one block. torch gives a thread at least 2**15 values.
# gelu(x) = x * sigmoid(x * (LINEAR_COEFFICIENT + CUBIC_COEFFICIENT * x²)), because (1 + tanh(u)) / 2 = sigmoid(2u).
LINEAR_COEFFICIENT = math.sqrt(8 / math.pi)
CUBIC_COEFFICIENT = 0.044715 * LINEAR_COEFFICIENT


def compute_tanh_gelu_projection(x: Tensor, up: FrozenLinear, save_grad: bool) -> tuple[Tensor, Tensor | None]:
    """Maps `x` [tokens, hidden_size] to gelu(up(x)), and with `save_grad` to the GELU's derivative there.

    Both are [tokens, intermediate_size].
    """
    output = x @ up.weight.T
    gelu_grad = torch.empty_like(output) if save_grad else None
    linear_coefficient = output.new_full((), LINEAR_COEFFICIENT)
    block_row_count = max(1, VALUES_PER_THREAD * torch.get_num_threads() // output.shape[1])
    for start in range(0, len(output), block_row_count):
        rows = slice(start, start + block_row_count)
        block = output[rows] if up.bias is None else output[rows].add_(up.bias)
        gates = torch.addcmul(linear_coefficient, block, block, value=CUBIC_COEFFICIENT).mul_(block).sigmoid_()
        if gelu_grad is not None:
            slopes = torch.addcmul(linear_coefficient, block, block, value=3 * CUBIC_COEFFICIENT)
            torch.addcmul(gates, block, torch.ops.aten.sigmoid_backward(slopes, gates), out=gelu_grad[rows])
        block.mul_(gates)
    return output, gelu_grad
