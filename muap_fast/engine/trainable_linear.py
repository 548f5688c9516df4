"""The interface between a layer's backward pass and a Linear whose weight a method changes.

A layer runs with merged weights, so its own kernels give the gradient of its input. Only the gradients of the method's
tensors need extra products.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from muap_kernels.primitives.fp8 import Operand
from muap_kernels.primitives.weights import FrozenLinear


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainableLinear(FrozenLinear):
    """A Linear whose weight and bias include a method's update. It holds the gradients of the last backward pass."""

    needs_contiguous: bool  # Otherwise `transposed` is a view, so that a merge does not have to copy the weight again.

    @cached_property
    def transposed(self) -> FrozenLinear:
        return FrozenLinear(self.weight.T.contiguous() if self.needs_contiguous else self.weight.T)

    def write_gradients(self, inputs: Tensor, d_outputs: Tensor) -> None:
        """Overwrites the gradients, given `inputs` [tokens, input size] and `d_outputs` [tokens, output size]."""
        raise NotImplementedError

    def write_weight_gradients(self, d_weight: Tensor, d_bias: Tensor) -> None:
        """Overwrites the gradients of a Linear that follows a norm, given the float32 ones of its weight and bias."""
        raise NotImplementedError


def is_trainable(linear: FrozenLinear) -> bool:
    return isinstance(linear, TrainableLinear)


def write_gradients(linear: FrozenLinear, inputs: Tensor, d_outputs: Operand) -> None:
    """Calls `TrainableLinear.write_gradients`, unless `linear` is frozen."""
    if isinstance(linear, TrainableLinear):
        assert isinstance(d_outputs, Tensor), "a trainable Linear needs gradients that are not quantized"
        linear.write_gradients(inputs, d_outputs)
