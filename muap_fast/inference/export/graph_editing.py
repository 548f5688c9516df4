"""Replaces nodes of an ONNX graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


def get_name(value: ir.Value | None) -> str:
    return "" if value is None else value.name or ""


def get_array(initializer: ir.Value | None) -> np.ndarray:
    assert initializer is not None and initializer.const_value is not None
    return initializer.const_value.numpy()


class GraphEditor:
    """Inserts nodes before `node`, which has one output. Their values are named after that output."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self._graph = node.graph
        self._node = node
        self._value_count = 0

    def _make_name(self) -> str:
        self._value_count += 1
        return f"{get_name(self._node.outputs[0])}.{self._value_count}"

    def _convert_input(self, value: ir.Value | np.ndarray | np.generic | None) -> ir.Value | None:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        name = self._make_name()
        initializer = ir.val(name, const_value=ir.tensor(np.asarray(value), name=name))
        self._graph.register_initializer(initializer)
        return initializer

    def add_node(
        self, op_type: str, *inputs: ir.Value | np.ndarray | np.generic | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Returns the new node's output. An array in `inputs` becomes an initializer."""
        output = ir.val(self._make_name())
        values = list(map(self._convert_input, inputs))
        self._graph.insert_before(self._node, ir.node(op_type, values, attributes, domain=domain, outputs=[output]))
        return output

    def replace_output(self, value: ir.Value) -> None:
        """Makes the consumers of the node read `value`. The node remains, unused."""
        self._node.outputs[0].replace_all_uses_with(value)
