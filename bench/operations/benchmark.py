"""The description of one operation's benchmark: its arguments, the engine's implementations and PyTorch's baselines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muap_kernels.dispatch.agreement import iter_tensors
from muap_kernels.dispatch.operation import Operation
from muap_kernels.primitives.fp8 import QuantizedMatrix


class LibraryUnavailableError(Exception):
    """A library cannot run on this machine. The message is the reason for skipping its benchmark."""


@dataclass(frozen=True)
class TorchBaseline:
    """PyTorch code for the same work as an operation, in the engine's dtype.

    The first output of `function` must match the operation's first output. With `output_gradients`, only the backward
    pass is timed, and the gradient of the first input is compared instead.
    """

    function: Callable[..., Any]
    inputs: Sequence[Tensor]
    output_gradients: Sequence[Tensor] = ()
    pack_output: Callable[[Tensor], Tensor] = lambda output: output  # removes padding for the comparison; not timed

    def make_timed_call(self) -> Callable[[], Any]:
        if not self.output_gradients:
            return partial(self.function, *self.inputs)
        leaves = [tensor.detach().requires_grad_() for tensor in self.inputs]
        return partial(torch.autograd.grad, self.function(*leaves), leaves, self.output_gradients, retain_graph=True)

    def to_backward(self, *output_gradients: Tensor) -> "TorchBaseline":
        return replace(self, output_gradients=output_gradients)


@dataclass(frozen=True)
class OperationBenchmark:
    operation: Operation[..., Any]
    arguments: tuple[Any, ...]
    eager: TorchBaseline
    flop_count: float = 0.0  # 0 for a memory-bound operation, whose rate is reported in GB/s
    libraries: Mapping[str, TorchBaseline] = field(default_factory=dict)

    def get_candidates(self, on_gpu: bool) -> dict[str, Callable[..., Any]]:
        """Returns every implementation that the engine's autotuning may select."""
        libraries = self.operation.get_libraries(*self.arguments)
        candidates = self.operation.get_kernels(*self.arguments) | libraries
        if not on_gpu and not libraries:
            candidates["torch"] = self.operation.reference
        return candidates

    def get_baselines(self, compile_backend: str) -> dict[str, TorchBaseline]:
        compiled = torch.compile(self.eager.function, backend=compile_backend, dynamic=False, fullgraph=True)
        return {"eager": self.eager, "compiled": replace(self.eager, function=compiled), **self.libraries}

    def count_min_bytes(self, output: Any) -> int:
        """Returns the memory traffic of reading each input once and writing `output` once. Aliases count once."""
        byte_count_by_address = {}
        for value in iter_tensors((self.arguments, output)):
            tensor = value.values if isinstance(value, QuantizedMatrix) else value
            byte_count_by_address[tensor.data_ptr()] = tensor.nbytes
        return sum(byte_count_by_address.values())


type NamedBenchmark = tuple[str, OperationBenchmark]
