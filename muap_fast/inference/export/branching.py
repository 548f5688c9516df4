"""Makes an ONNX graph skip a tower when no sample has its modality.

`torch.cond` would give the same `If` nodes, but tracing it takes three times as long.
"""

from copy import copy

import onnx_ir as ir


def _find_update_nodes(scatter: ir.Node) -> list[ir.Node]:
    """Returns, in topological order, the nodes whose results only the `updates` input of `scatter` depends on."""
    assert scatter.graph is not None
    data, indices, _ = scatter.inputs
    nodes = {scatter: None}  # an ordered set
    for node in reversed(scatter.graph):
        consumers = [consumer for output in node.outputs for consumer in output.consumers()]
        is_needed_outside = any(output.is_graph_output() or output in (data, indices) for output in node.outputs)
        has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if consumers and not (is_needed_outside or has_subgraph) and all(consumer in nodes for consumer in consumers):
            nodes[node] = None
    return list(reversed(nodes))[:-1]


def _make_branch(name: str, nodes: list[ir.Node], result: ir.Value) -> ir.Graph:
    """Returns a graph of `nodes`. The last one's output is a value like `result`."""
    (output,) = nodes[-1].outputs
    output.name = f"{result.name}_{name}"
    output.type, output.shape = result.type, copy(result.shape)
    return ir.Graph([], [output], nodes=nodes, name=output.name)


def _wrap_in_condition(scatter: ir.Node) -> None:
    graph = scatter.graph
    assert graph is not None
    data, indices, _ = scatter.inputs
    (result,) = scatter.outputs
    update_nodes = _find_update_nodes(scatter)
    graph.remove(update_nodes)
    branches = {
        "then_branch": _make_branch("run", [*update_nodes, ir.node("ScatterND", scatter.inputs)], result),
        "else_branch": _make_branch("skip", [ir.node("Identity", [data])], result),
    }
    tape = ir.tape.Tape()
    has_indices = tape.op("Cast", [tape.op("Size", [indices])], {"to": ir.DataType.BOOL})
    output = tape.op("If", [has_indices], branches)
    ir.convenience.replace_nodes_and_values(graph, scatter, [scatter], tape.nodes, [result], [output])


def skip_empty_scatters(onnx_model: ir.Model) -> None:
    """Moves each `ScatterND`, with the nodes that compute its updates, into an `If` on whether it has any index.

    This changes no result. `PaddedUnimodalEncoder` scatters its tower's output to the samples that have its modality.
    """
    for node in list(onnx_model.graph):
        is_overwriting_scatter = (
            node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") == "none"
        )
        if is_overwriting_scatter and node.graph is onnx_model.graph:
            _wrap_in_condition(node)
