"""A Linear with a low-rank update: its merged weight, and the gradients of its factors."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.backbones.tower import Layer
from muap_fast.engine.trainable_linear import TrainableLinear


class FoldedFactors(NamedTuple):
    """One Linear's update `(inputs @ a.T + a_bias) @ b_transposed`, on inputs that lack their norm's scale and shift.

    The factors of Q, K and V are concatenated along the rank, so `b_transposed` is block-diagonal.
    """

    a: Tensor  # [rank, input size]
    a_bias: Tensor | None  # [rank], if a norm precedes the Linear
    b_transposed: Tensor  # [rank, output size]

    def select_layer(self, index: int) -> "FoldedFactors":
        """Returns views, for factors that have a leading axis of layers."""
        a_bias = None if self.a_bias is None else self.a_bias[index]
        return FoldedFactors(self.a[index], a_bias, self.b_transposed[index])


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedLinear(TrainableLinear):
    """A Linear whose weight and bias include the update of `factors`. Each backward pass overwrites `gradients`."""

    factors: FoldedFactors
    gradients: FoldedFactors

    def write_gradients(self, inputs: Tensor, d_outputs: Tensor) -> None:
        """Each product has the rank as one dimension."""
        a, a_bias, b_transposed = self.factors
        d_a, d_a_bias, d_b_transposed = self.gradients
        torch.mm(F.linear(inputs, a, a_bias).T, d_outputs, out=d_b_transposed)
        d_bottleneck = F.linear(d_outputs, b_transposed)
        torch.mm(d_bottleneck.T, inputs, out=d_a)
        if d_a_bias is not None:
            torch.sum(d_bottleneck, 0, out=d_a_bias)

    def write_weight_gradients(self, d_weight: Tensor, d_bias: Tensor) -> None:
        a, a_bias, b_transposed = self.factors
        d_a, d_a_bias, d_b_transposed = self.gradients
        assert a_bias is not None and d_a_bias is not None
        b_transposed = b_transposed.float()
        d_a.copy_(b_transposed @ d_weight)
        d_a_bias.copy_(b_transposed @ d_bias)
        d_b_transposed.copy_((a.float() @ d_weight.T).addr_(a_bias.float(), d_bias))


class WeightBuffer:
    """The memory that several `SharedLinear`s of one shape use in turn."""

    def __init__(self, values: Tensor) -> None:
        self.values = values  # [output size, input size]
        self._owner: weakref.ref[SharedLinear] | None = None

    @property
    def owner(self) -> "SharedLinear | None":
        """The Linear whose weight `values` holds."""
        return self._owner() if self._owner else None

    def release_owner(self) -> None:
        if owner := self.owner:
            owner.refresh_copies()  # This frees oneDNN's packed copies.
        self._owner = None

    def merge_weight(self, linear: "SharedLinear") -> None:
        self.release_owner()
        torch.addmm(linear.frozen_weight, linear.factors.b_transposed.T, linear.factors.a, out=self.values)
        self._owner = weakref.ref(linear)


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedLinear(MergedLinear):
    """Its `weight` is the `values` of `buffer`, so it is valid only after `load_shared_weights`."""

    frozen_weight: Tensor
    buffer: WeightBuffer


def load_shared_weights(layer: Layer) -> None:
    """Merges the weight of each `SharedLinear` of `layer`, unless its buffer still holds that."""
    for linear in (layer.qkv, layer.out, layer.up, layer.down):
        if isinstance(linear, SharedLinear) and linear.buffer.owner is not linear:
            linear.buffer.merge_weight(linear)
            if linear is layer.qkv:
                for part in layer.query_key_value:
                    part.refresh_copies()
