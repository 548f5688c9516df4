"""A frozen linear layer. Its transposed, quantized and packed copies are created on first use, and cached."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from muap_kernels.backends import torch_private
from muap_kernels.primitives.fp8 import QuantizedMatrix, quantize_rows

Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]


@dataclass(frozen=True, eq=False)
class FrozenLinear:
    weight: Tensor  # [out_features, in_features], contiguous for every implementation but the CPU's libraries
    bias: Tensor | None = None  # [out_features]
    activation: Activation | None = None  # what the `MLP` operation applies to the output; None means "gelu"
    # The weight's TMA and cuBLASLt descriptors, under keys that their launchers choose.
    descriptors: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def description(self) -> str:
        """The layer's part of a variant name, such as "768>3072 bias"."""
        out_features, in_features = self.weight.shape
        sizes = f"{in_features}>{out_features}"
        return sizes if self.bias is None else f"{sizes} bias"

    @cached_property
    def transposed(self) -> "FrozenLinear":
        """The layer that maps the output's gradient to the input's, so that both passes use the same GEMM."""
        return FrozenLinear(self.weight.T.contiguous())

    @cached_property
    def fp8(self) -> QuantizedMatrix:
        return quantize_rows(self.weight, self.weight.dtype)

    @cached_property
    def max_row_norm(self) -> Tensor:
        """The largest Euclidean norm of a row of `weight`, as a float32 scalar on the device."""
        return self.weight.float().norm(dim=1).max()

    @cached_property
    def onednn_weight(self) -> Tensor:
        """`weight` in oneDNN's blocked memory format."""
        return torch_private.pack_onednn_weight(self.weight)

    def refresh_copies(self) -> None:
        """Call this after overwriting `weight` in place. `transposed` keeps its address, so descriptors stay valid."""
        cached = vars(self)
        assert "fp8" not in cached and "max_row_norm" not in cached, "a quantized weight must not change"
        cached.pop("onednn_weight", None)
        if "transposed" in cached:
            self.transposed.weight.copy_(self.weight.T)
            self.transposed.refresh_copies()
