"""Reduces the precision of the backbone's large weights in an ONNX graph. The head, norms and biases stay float32."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from torch import nn

from muap_fast.inference.export.errors import UnsupportedExportError
from muap_fast.inference.export.graph_editing import GraphEditor, get_array, get_name
from muap_fast.inference.export.quantization import (
    collect_input_statistics,
    quantize_embeddings,
    quantize_linear_layers,
)
from muap_fast.inference.predictor import Predictor

# The exporter names an initializer after its attribute in `PaddedModel`.
BACKBONE_PREFIX = "encoders."
LAYER_INFIX = ".tower.layers."
EMBEDDINGS_SUFFIX = ".word_embeddings"


def require_reducible_towers(predictor: Predictor, precision: str) -> None:
    """Raises `UnsupportedExportError` if the export would contain a whole model of transformers, which stays fp32."""
    for tower in predictor.model.encoder.towers:
        if not tower.layers and tower.modalities[0].name in predictor.adapter.modalities:
            raise UnsupportedExportError(
                f"can't export the {tower.name} encoder in {precision}, because it runs as a model of transformers: "
                "use --precision fp32"
            )


def _find_linear_layers(graph: ir.Graph) -> list[ir.Node]:
    """Returns the `MatMul` nodes whose second input is the weight of a tower's layer."""
    matmuls = [node for node in graph if node.op_type == "MatMul"]
    names = [get_name(matmul.inputs[1]) for matmul in matmuls]
    return [
        matmul
        for matmul, name in zip(matmuls, names, strict=True)
        if name.startswith(BACKBONE_PREFIX) and LAYER_INFIX in name
    ]


def _find_embeddings(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.op_type == "Gather" and get_name(node.inputs[0]).endswith(EMBEDDINGS_SUFFIX)]


def convert_to_fp16(graph: ir.Graph) -> None:
    """Stores the weights in float16. onnxruntime casts those of the linear layers to float32 once, as it loads them."""
    for matmul in _find_linear_layers(graph):
        weight = get_array(matmul.inputs[1]).astype(np.float16)
        matmul.replace_input_with(1, GraphEditor(matmul).add_node("Cast", weight, to=ir.DataType.FLOAT))
    for gather in _find_embeddings(graph):
        editor = GraphEditor(gather)
        embeddings = editor.add_node("Gather", get_array(gather.inputs[0]).astype(np.float16), gather.inputs[1])
        editor.replace_output(editor.add_node("Cast", embeddings, to=ir.DataType.FLOAT))


def convert_to_int8(
    graph: ir.Graph, padded_model: nn.Module, calibration_batches: Iterable[Mapping[str, np.ndarray]]
) -> None:
    """Quantizes `graph`, which was traced from `padded_model`. `calibration_batches` must reach each of its towers."""
    matmuls_by_input = defaultdict(list)
    for matmul in _find_linear_layers(graph):
        matmuls_by_input[matmul.inputs[0]].append(matmul)
    weight_names = [get_name(matmuls[0].inputs[1]) for matmuls in matmuls_by_input.values()]
    statistics_by_name = collect_input_statistics(padded_model, calibration_batches, weight_names)
    for matmuls in matmuls_by_input.values():
        quantize_linear_layers(matmuls, statistics_by_name)
    for gather in _find_embeddings(graph):
        quantize_embeddings(gather)
