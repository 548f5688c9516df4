"""Rewrites the linear layers of an ONNX graph to multiply in 8-bit integers.

A few channels of a transformer's activations are far larger than the others, which would round to zero beside them. So
each layer's input is centered, scaled by channel and rotated, and its weights and bias get the inverse transform. Each
token then has its own scale, so a sample's result does not depend on the other samples of its batch.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from muap_fast.inference.export.graph_editing import GraphEditor, get_array, get_name

MAX_INTEGER = 127
INPUT_ZERO_POINT = 128  # onnxruntime's fast kernels multiply unsigned inputs with signed weights.
MAX_BLOCK_SIZE = 32  # Channels are rotated in blocks, which costs this many float32 multiplications for each input.
# A channel's standard deviation is increased by this fraction of the mean one, since calibration sees few samples.
STD_FLOOR_FRACTION = 0.05
EPSILON = 1e-12  # keeps a scale positive if all of its values are zero
ONNXRUNTIME_DOMAIN = "com.microsoft"


@dataclass
class InputStatistics:
    """The moments of each channel of one linear layer's input, over all tokens."""

    token_count: int = 0
    total: np.ndarray | float = 0.0  # float64 [input_size]
    squared_total: np.ndarray | float = 0.0

    def add_inputs(self, inputs: Tensor) -> None:
        """`inputs` is [..., input_size]."""
        tokens = inputs.flatten(0, -2).double().numpy()
        self.token_count += len(tokens)
        self.total += tokens.sum(0)
        self.squared_total += np.square(tokens).sum(0)

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self.total) / self.token_count

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.squared_total / self.token_count - np.square(self.mean), 0))


@torch.no_grad()
def collect_input_statistics(
    model: nn.Module, batches: Iterable[Mapping[str, np.ndarray]], weight_names: Iterable[str]
) -> dict[str, InputStatistics]:
    """Runs `model` on `batches`, and returns the statistics of the input of each layer in `weight_names`."""

    def record_inputs(statistics: InputStatistics, _module: nn.Module, arguments: tuple[Tensor]) -> None:
        statistics.add_inputs(*arguments)

    statistics_by_name = {name: InputStatistics() for name in weight_names}
    hooks = [
        model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(partial(record_inputs, statistics))
        for name, statistics in statistics_by_name.items()
    ]
    for batch in batches:
        model(**{name: torch.from_numpy(array) for name, array in batch.items()})
    for hook in hooks:
        hook.remove()
    return statistics_by_name


def quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 [input_size, output_size] and the float32 scales [output_size] of `weight`.

    Without VNNI, x86 adds the products of two adjacent inputs in a saturating int16. The scales keep the sum of each
    such pair of weights within 128, so 255 times it fits, and every CPU computes the exact product.
    """
    pair_sums = np.add.reduceat(weight, np.arange(0, len(weight), 2))
    peaks = np.maximum(np.abs(weight).max(0), np.abs(pair_sums).max(0))
    scales = np.maximum(peaks, EPSILON) / MAX_INTEGER
    return np.rint(weight / scales).astype(np.int8), scales.astype(np.float32)


def _compute_channel_factors(statistics: InputStatistics, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the factors [input_size] that give each channel the same relative magnitude in inputs and `weights`."""
    input_magnitudes = statistics.std + STD_FLOOR_FRACTION * statistics.std.mean() + EPSILON
    weight_magnitudes = np.linalg.norm(np.concatenate(weights, 1), axis=1) + EPSILON
    factors = np.sqrt(weight_magnitudes / input_magnitudes)
    return (factors / np.median(factors)).astype(np.float32)


def _quantize_inputs(
    editor: GraphEditor, inputs: ir.Value, mean: np.ndarray, factors: np.ndarray, rotation: np.ndarray
) -> tuple[ir.Value, ir.Value]:
    """Returns uint8 [samples, tokens, input_size], and each token's largest magnitude [samples, tokens, 1]."""
    smoothed = editor.add_node("Mul", editor.add_node("Sub", inputs, mean), factors)
    blocks = editor.add_node("Reshape", smoothed, np.array([0, 0, len(factors) // len(rotation), len(rotation)]))
    rotated = editor.add_node("Reshape", editor.add_node("MatMul", blocks, rotation), np.array([0, 0, len(factors)]))
    peaks = editor.add_node("ReduceMax", editor.add_node("Abs", rotated), np.array([-1]))
    peaks = editor.add_node("Max", peaks, np.float32(EPSILON))
    normalized = editor.add_node("Div", rotated, peaks)
    return editor.add_node("QuantizeLinear", normalized, np.float32(1 / MAX_INTEGER), np.uint8(INPUT_ZERO_POINT)), peaks


def quantize_linear_layers(matmuls: Sequence[ir.Node], statistics_by_name: Mapping[str, InputStatistics]) -> None:
    """Replaces `matmuls`, which share one input [samples, tokens, input_size], and the additions of their biases."""
    inputs = matmuls[0].inputs[0]
    assert inputs is not None and matmuls[0].graph is not None
    matmuls[0].graph.opset_imports[ONNXRUNTIME_DOMAIN] = 1
    weights = [get_array(matmul.inputs[1]) for matmul in matmuls]  # each [input_size, output_size]
    statistics = statistics_by_name[get_name(matmuls[0].inputs[1])]
    mean = statistics.mean.astype(np.float32)
    factors = _compute_channel_factors(statistics, weights)
    block_size = math.gcd(len(factors), MAX_BLOCK_SIZE)
    rotation = (hadamard(block_size) / block_size**0.5).astype(np.float32)  # symmetric, and its own inverse
    integer_inputs, peaks = _quantize_inputs(GraphEditor(matmuls[0]), inputs, mean, factors, rotation)

    for matmul, weight in zip(matmuls, weights, strict=True):
        weight_blocks = (weight / factors[:, None]).reshape(-1, block_size, weight.shape[1])
        integer_weight, scales = quantize_weight((rotation @ weight_blocks).reshape(weight.shape))
        (bias_addition,) = matmul.successors()
        editor = GraphEditor(bias_addition)
        operands = integer_inputs, integer_weight, np.float32(1 / MAX_INTEGER), scales, np.uint8(INPUT_ZERO_POINT)
        products = editor.add_node("MatMulIntegerToFloat", *operands, domain=ONNXRUNTIME_DOMAIN)
        bias = get_array(bias_addition.inputs[1]) + mean @ weight
        editor.replace_output(editor.add_node("Add", editor.add_node("Mul", products, peaks), bias))


def quantize_embeddings(gather: ir.Node) -> None:
    """Replaces `gather`, which reads a table [vocabulary size, hidden_size], with one scale for each of its rows."""
    table, token_ids = get_array(gather.inputs[0]), gather.inputs[1]
    scales = np.maximum(np.abs(table).max(1, keepdims=True), EPSILON) / MAX_INTEGER
    editor = GraphEditor(gather)
    integers = editor.add_node("Gather", np.rint(table / scales).astype(np.int8), token_ids)
    values = editor.add_node("Cast", integers, to=ir.DataType.FLOAT)
    editor.replace_output(editor.add_node("Mul", values, editor.add_node("Gather", scales, token_ids)))
