"""Benchmarks of the compute-bound operations: linear layers, the MLP and attention."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.operations.benchmark import LibraryUnavailableError, NamedBenchmark, OperationBenchmark, TorchBaseline
from bench.operations.inputs import InputFactory
from muap_kernels.ops.attention import ATTENTION
from muap_kernels.ops.attention_backward import ATTENTION_BACKWARD
from muap_kernels.ops.linear import LINEAR
from muap_kernels.ops.mlp import MLP, MLP_BACKWARD
from muap_kernels.ops.sample_scale import SAMPLE_SCALE
from muap_kernels.primitives.fp8 import FP8, quantize_rows
from muap_kernels.primitives.gelu import compute_gelu_grad
from muap_kernels.primitives.mlp_epilogue import encode_grad
from muap_kernels.primitives.weights import FrozenLinear

SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION}


def _build_linear_benchmark(
    factory: InputFactory, linear: FrozenLinear, has_residual: bool = False, use_fp8: bool = False
) -> OperationBenchmark:
    x = factory.make_activations(linear.weight.shape[1])
    optional_residual = [factory.make_activations()] if has_residual else []

    def run_eager(x: Tensor, residual: Tensor | None = None) -> Tensor:
        output = F.linear(x, linear.weight, linear.bias)
        return output if residual is None else output.add_(residual)

    engine_input = quantize_rows(x, x.dtype) if use_fp8 else x
    eager = TorchBaseline(run_eager, (x, *optional_residual))
    flop_count = 2 * len(x) * linear.weight.numel()
    return OperationBenchmark(LINEAR, (engine_input, linear, *optional_residual), eager, flop_count)


def iter_linear_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    hidden_size = factory.shape.hidden_size
    intermediate_size = factory.shape.intermediate_size
    qkv = factory.make_linear(hidden_size, 3 * hidden_size)
    out = factory.make_linear(hidden_size, hidden_size)
    up = factory.make_linear(hidden_size, intermediate_size)
    down = factory.make_linear(intermediate_size, hidden_size)
    has_residual = factory.dropout is None  # With dropout, the norm operation adds the residual instead.
    yield "linear qkv", _build_linear_benchmark(factory, qkv)
    yield "linear out", _build_linear_benchmark(factory, out, has_residual)
    yield "linear down", _build_linear_benchmark(factory, down, has_residual)
    yield "linear qkv backward", _build_linear_benchmark(factory, qkv.transposed)
    yield "linear out backward", _build_linear_benchmark(factory, out.transposed)
    yield "linear up backward", _build_linear_benchmark(factory, up.transposed)
    yield "linear qkv backward fp8", _build_linear_benchmark(factory, qkv.transposed, use_fp8=True)
    yield "linear up backward fp8", _build_linear_benchmark(factory, up.transposed, use_fp8=True)


def iter_mlp_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    shape = factory.shape
    up = factory.make_linear(shape.hidden_size, shape.intermediate_size)
    down = factory.make_linear(shape.intermediate_size, shape.hidden_size)
    x = factory.make_activations()
    d_output = factory.make_activations()
    preactivation = factory.make_activations(shape.intermediate_size)
    flop_count = 2 * len(x) * up.weight.numel()

    def run_up_projection(x: Tensor) -> Tensor:
        return F.dropout(F.gelu(F.linear(x, up.weight, up.bias)), shape.dropout_rate)

    def run_down_projection(preactivation: Tensor) -> Tensor:
        return F.linear(F.dropout(F.gelu(preactivation), shape.dropout_rate), down.weight)

    # Both the engine and the baseline save what their backward pass needs.
    eager = TorchBaseline(run_up_projection, (x.detach().requires_grad_(),))
    yield "mlp", OperationBenchmark(MLP, (x, up, factory.dropout, True), eager, flop_count)

    gelu_grad = encode_grad(compute_gelu_grad(preactivation.float()), 1.0, x.dtype)
    eager = TorchBaseline(run_down_projection, (preactivation,), (d_output,))
    for name, gradient in (("mlp backward", d_output), ("mlp backward fp8", quantize_rows(d_output, x.dtype))):
        arguments = gradient, down.transposed, gelu_grad, factory.dropout
        yield name, OperationBenchmark(MLP_BACKWARD, arguments, eager, flop_count)


def _build_sample_scale_benchmark(factory: InputFactory, d_context: Tensor) -> OperationBenchmark:
    metadata = factory.metadata
    token_norms = d_context.float().norm(dim=1)
    max_row_norm = d_context.new_ones((), dtype=torch.float32)
    sample_indices = factory.to_int32_tensor(np.repeat(np.arange(metadata.sample_count), factory.sequence_lengths))

    def run_eager(token_norms: Tensor) -> Tensor:
        sums = token_norms.new_zeros(metadata.sample_count).index_add_(0, sample_indices, token_norms * token_norms)
        return (sums.sqrt() * max_row_norm / torch.finfo(FP8).max)[sample_indices]

    eager = TorchBaseline(run_eager, (token_norms,))
    return OperationBenchmark(SAMPLE_SCALE, (token_norms, max_row_norm, metadata), eager)


def iter_attention_benchmarks(factory: InputFactory) -> Iterator[NamedBenchmark]:
    head_count = factory.shape.head_count
    hidden_size = factory.shape.hidden_size
    metadata = factory.metadata
    qkv = factory.make_activations(3 * hidden_size)
    d_context = factory.make_activations()
    mask = factory.make_additive_mask()[:, None, None]

    def run_sdpa(qkv: Tensor) -> Tensor:
        queries, keys, values = (tensor.transpose(1, 2) for tensor in qkv.unflatten(2, (3, head_count, -1)).unbind(2))
        return F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)

    def run_sdpa_backend(backend: SDPBackend, qkv: Tensor) -> Tensor:
        if not qkv.is_cuda:
            raise LibraryUnavailableError("this SDPA backend needs a GPU")
        with sdpa_kernel(backend):
            return run_sdpa(qkv)

    def run_varlen_attention(qkv: Tensor) -> Tensor:
        if not qkv.is_cuda or qkv.itemsize != 2:
            raise LibraryUnavailableError("varlen_attn needs a GPU and a 16-bit dtype")
        from torch.nn.attention.varlen import varlen_attn

        queries, keys, values = qkv.unflatten(1, (3, head_count, -1)).unbind(1)
        cu_seqlens = metadata.cu_seqlens
        context = varlen_attn(queries, keys, values, cu_seqlens, cu_seqlens, metadata.max_seqlen, metadata.max_seqlen)
        assert isinstance(context, Tensor)
        return context.flatten(1)

    make_padded_baseline = partial(TorchBaseline, inputs=(factory.pad_tokens(qkv),), pack_output=factory.pack_tokens)
    eager = make_padded_baseline(run_sdpa)
    padded_libraries = {
        name: make_padded_baseline(partial(run_sdpa_backend, backend)) for name, backend in SDPA_BACKENDS.items()
    }
    varlen = TorchBaseline(run_varlen_attention, (qkv,))
    arguments = qkv, metadata, head_count, None
    flop_count = 4 * hidden_size * int(factory.sequence_lengths @ factory.sequence_lengths)
    libraries = padded_libraries | {"varlen_attn": varlen}
    yield "attention", OperationBenchmark(ATTENTION, arguments, eager, flop_count, libraries)

    d_padded_context = factory.pad_tokens(d_context)
    eager = eager.to_backward(d_padded_context)
    libraries = {name: baseline.to_backward(d_padded_context) for name, baseline in padded_libraries.items()}
    libraries["varlen_attn"] = varlen.to_backward(d_context)
    backward_arguments = *arguments, ATTENTION.reference(*arguments), d_context, None
    backward = OperationBenchmark(ATTENTION_BACKWARD, backward_arguments, eager, 2 * flop_count, libraries)
    yield "attention backward", backward

    sample_scale = _build_sample_scale_benchmark(factory, d_context)
    yield "sample scale", sample_scale
    fp8_arguments = *backward_arguments, SAMPLE_SCALE.reference(*sample_scale.arguments)
    yield "attention backward fp8", OperationBenchmark(ATTENTION_BACKWARD, fp8_arguments, eager, 2 * flop_count)
