"""CUDA graphs for the CPU: a capture records torch's operations, and a replay repeats them on the same memory.

As on a GPU, a replay runs none of the captured Python code, and a capture changes no existing tensor.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These wait for a value from the device, or create a tensor from the host's data.
HOST_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount", "lift_fresh")


def require_capturable(operation, arguments):
    name = operation.overloadpacket.__name__
    assert name not in HOST_OPERATIONS, f"a capture can't run {name}"
    if name.startswith("index") and isinstance(arguments[1], list):
        assert not any(index is not None and index.dtype == torch.bool for index in arguments[1]), "a mask as an index"


class CaptureCheck(TorchDispatchMode):
    """Fails on an operation that a CUDA graph can't contain."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        require_capturable(operation, arguments)
        return operation(*arguments, **(keywords or {}))


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten_values = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        require_capturable(operation, arguments)
        keywords = keywords or {}
        parameters = operation._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | keywords
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten_values += [(tensor, tensor.clone()) for tensor in tree_leaves(values[parameter.name])]
        result = operation(*arguments, **keywords)
        if operation.namespace == "aten" and not operation.is_view:
            self.calls.append((operation, arguments, keywords, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, arguments, keywords, result in self.calls:
            for output, value in zip(tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if isinstance(output, torch.Tensor) and output is not value:
                    output.data.copy_(value)


@contextmanager
def record_graph(graph, **_options):
    """Replaces `torch.cuda.graph`."""
    with graph:
        yield
    for tensor, value in reversed(graph.overwritten_values):
        tensor.data.copy_(value)
