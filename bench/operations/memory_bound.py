"""Benchmarks of the memory-bound operations: norms, prompts, and the last layer's attention."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.baselines.prompts import compute_case_prompts
from bench.operations.benchmark import LibraryUnavailableError, NamedBenchmark, OperationBenchmark, TorchBaseline
from bench.operations.inputs import InputFactory
from muap_kernels.ops.case_sum import CASE_SUM
from muap_kernels.ops.offset_dropout import OFFSET_DROPOUT
from muap_kernels.ops.pooled_attention import POOLED_ATTENTION, POOLED_ATTENTION_BACKWARD
from muap_kernels.ops.prompt_input import PROMPT_INPUT, PROMPT_INPUT_BACKWARD
from muap_kernels.ops.prompt_table import PROMPT_TABLE, FMissingWeights
from muap_kernels.ops.prompt_table_backward import PROMPT_TABLE_BACKWARD
from muap_kernels.ops.residual_norm import RESIDUAL_NORM, RESIDUAL_NORM_BACKWARD
from muap_kernels.primitives.varlen import CASE_COUNT

NORM_EPSILON = 1e-12
PROMPT_LAYER_COUNT = 6


def iter_norm_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    shape = factory.shape
    residual, update, d_residual, d_normalized = (factory.make_activations() for _ in range(4))

    def run_eager(residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = residual + F.dropout(update, shape.dropout_rate)
        return hidden_states, F.layer_norm(hidden_states, (shape.hidden_size,), eps=NORM_EPSILON)

    def run_apex(residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        try:
            from apex.normalization.fused_layer_norm import fused_layer_norm
        except ImportError as error:
            raise LibraryUnavailableError("NVIDIA's apex is not installed") from error
        hidden_states = residual + F.dropout(update, shape.dropout_rate)
        return hidden_states, fused_layer_norm(hidden_states, (shape.hidden_size,), NORM_EPSILON)

    eager = TorchBaseline(run_eager, (residual, update))
    apex = TorchBaseline(run_apex, (residual, update))
    arguments = residual, update, factory.dropout, NORM_EPSILON
    yield "residual norm", OperationBenchmark(RESIDUAL_NORM, arguments, eager, libraries={"apex": apex})

    eager = eager.to_backward(d_residual, d_normalized)
    libraries = {"apex": apex.to_backward(d_residual, d_normalized)}
    # The operation's next argument selects an FP8 gradient.
    backward_arguments = d_residual, d_normalized, RESIDUAL_NORM.reference(*arguments)[1], factory.dropout
    backward = OperationBenchmark(RESIDUAL_NORM_BACKWARD, (*backward_arguments, False), eager, libraries=libraries)
    yield "residual norm backward", backward
    yield "residual norm backward fp8", OperationBenchmark(RESIDUAL_NORM_BACKWARD, (*backward_arguments, True), eager)

    def drop_with_offset(normalized: Tensor, offset: Tensor) -> Tensor:
        return (F.dropout(normalized + offset, shape.dropout_rate) - offset).to(normalized.dtype)

    offset = factory.make_tensor(shape.hidden_size, dtype=torch.float32)
    eager = TorchBaseline(drop_with_offset, (update, offset))
    yield "offset dropout", OperationBenchmark(OFFSET_DROPOUT, (update, offset, factory.make_dropout()), eager)


def iter_prompt_input_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    shape = factory.shape
    metadata = factory.metadata
    assert metadata.source_indices is not None
    token_count = factory.token_count
    input_token_count = token_count - shape.sample_count * shape.prompt_length
    residual, update = factory.make_tensor(2, input_token_count, shape.hidden_size)
    table = factory.make_tensor(CASE_COUNT, shape.prompt_length, shape.hidden_size, dtype=torch.float32)
    input_destinations, prompt_destinations = metadata.source_indices.long().argsort().tensor_split([input_token_count])

    def run_eager(residual: Tensor, update: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Scatters the tokens, because the backward pass of a gather would need atomic additions."""
        hidden_states = residual.new_empty(token_count, shape.hidden_size)
        hidden_states.index_copy_(0, input_destinations, residual + F.dropout(update, shape.dropout_rate))
        hidden_states.index_copy_(0, prompt_destinations, prompts.flatten(0, 1))
        return hidden_states, F.layer_norm(hidden_states, (shape.hidden_size,), eps=NORM_EPSILON)

    arguments = residual, update, factory.dropout, NORM_EPSILON, table, metadata
    eager = TorchBaseline(run_eager, (residual, update, table[metadata.table_index].to(residual.dtype)))
    yield "prompt input", OperationBenchmark(PROMPT_INPUT, arguments, eager)

    gradients = factory.make_activations(), factory.make_activations()
    normalized = PROMPT_INPUT.reference(*arguments)[1]
    backward_arguments = *gradients, normalized, factory.dropout, False, shape.prompt_length, metadata
    backward = OperationBenchmark(PROMPT_INPUT_BACKWARD, backward_arguments, eager.to_backward(*gradients))
    yield "prompt input backward", backward

    one_hot_cases = F.one_hot(metadata.table_index.long(), CASE_COUNT).to(residual.dtype)
    d_prompts = factory.make_tensor(shape.sample_count, shape.prompt_length, shape.hidden_size)

    def sum_by_case(d_prompts: Tensor) -> Tensor:
        return (one_hot_cases.T @ d_prompts.flatten(1)).view_as(table).float()

    eager = TorchBaseline(sum_by_case, (d_prompts,))
    yield "case sum", OperationBenchmark(CASE_SUM, (d_prompts, metadata.table_index), eager)


def iter_prompt_table_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    hidden_size = factory.shape.hidden_size

    def make_parameter(*sizes: int) -> Tensor:
        """Returns a float32 tensor of [2 modalities, layers, *sizes]."""
        return factory.make_tensor(2, PROMPT_LAYER_COUNT, *sizes, dtype=torch.float32)

    prompts = make_parameter(factory.shape.prompt_length, hidden_size)
    weights = FMissingWeights(
        norm_weight=make_parameter(hidden_size),
        norm_bias=make_parameter(hidden_size),
        weight=make_parameter(hidden_size, hidden_size) * hidden_size**-0.5,
        bias=make_parameter(hidden_size),
    )

    def run_eager(prompts: Tensor, *weights: Tensor) -> Tensor:
        text_prompts, image_prompts = compute_case_prompts(prompts, FMissingWeights(*weights))
        return text_prompts + image_prompts

    eager = TorchBaseline(run_eager, (prompts, *weights))
    yield "prompt table", OperationBenchmark(PROMPT_TABLE, (prompts, weights, False), eager)

    output = PROMPT_TABLE.reference(prompts, weights, False)
    d_table = torch.randn_like(output.table)
    backward_arguments = weights, False, output, d_table, torch.zeros_like(prompts)
    backward = OperationBenchmark(PROMPT_TABLE_BACKWARD, backward_arguments, eager.to_backward(d_table))
    yield "prompt table backward", backward


def iter_pooled_attention_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    shape = factory.shape
    hidden_states = factory.make_activations()
    query_scale = shape.hidden_size**-0.5
    queries, d_average = factory.make_tensor(2, shape.sample_count, shape.head_count, shape.hidden_size) * query_scale
    mask = factory.make_additive_mask()[:, None]

    def run_eager(hidden_states: Tensor, queries: Tensor) -> Tensor:
        return torch.baddbmm(mask, queries, hidden_states.mT).softmax(2) @ hidden_states

    arguments = hidden_states, queries, factory.metadata
    padded_inputs = factory.pad_tokens(hidden_states), queries
    yield "pooled attention", OperationBenchmark(POOLED_ATTENTION, arguments, TorchBaseline(run_eager, padded_inputs))

    output = POOLED_ATTENTION.reference(*arguments)
    backward_arguments = *arguments, output, d_average, torch.zeros_like(output.lse)
    eager = TorchBaseline(run_eager, padded_inputs, (d_average,), factory.pack_tokens)
    yield "pooled attention backward", OperationBenchmark(POOLED_ATTENTION_BACKWARD, backward_arguments, eager)
