"""The addresses, masks and arithmetic of the Gluon kernel's epilogue, in Triton's interpreter, which has no layouts."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl

from muap_kernels.dispatch import hardware
from muap_kernels.ops import mlp
from muap_kernels.ops.mlp import MLP, MLP_BACKWARD
from muap_kernels.primitives import gemm
from muap_kernels.primitives.fp8 import QuantizedMatrix, quantize_rows
from tests.support.operands import make_gelu_grad

pytestmark = pytest.mark.skipif(not hardware.INTERPRETED, reason="on a GPU, test_gemms runs the kernel itself")

PROGRAM_COUNT = 3
BLOCK_M = gemm.PERSISTENT.BLOCK_M
BLOCK_N = gemm.PERSISTENT.BLOCK_N


class MockGluonLanguage:
    """Forwards to `triton.language`, and ignores layouts."""

    BlockedLayout = SliceLayout = Mock()

    def __getattr__(self, name):
        return getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def convert_layout(self, values, layout, assert_trivial):
        return values


class MockAccumulator:
    """Replaces the shared memory that the MMA partition fills, with tiles of a precomputed product [M, N]."""

    dtype = layout = None

    def __init__(self, product_ptr, M, N):
        self.product_ptr = product_ptr
        self.M = M
        self.N = N
        self.tile_index = tl.program_id(0) - PROGRAM_COUNT

    def advance_tile(self):
        self.tile_index += PROGRAM_COUNT

    def reinterpret_as_subtiles(self, dtype, shape, layout):
        _, subtile_m, _ = shape
        return SimpleNamespace(index=lambda index: SimpleNamespace(load=partial(self.load_subtile, index, subtile_m)))

    def load_subtile(self, subtile_index, subtile_m, layout):
        tiles_per_row = self.N // BLOCK_N
        row_start = self.tile_index // tiles_per_row * BLOCK_M + subtile_index * subtile_m
        row_indices = (row_start + tl.arange(0, subtile_m))[:, None]
        column_indices = self.tile_index % tiles_per_row * BLOCK_N + tl.arange(0, BLOCK_N)
        return tl.load(self.product_ptr + row_indices * self.N + column_indices, row_indices < self.M)


@triton.jit
def epilogue_kernel(
    product_ptr,
    tile_count,
    M,
    arguments,
    PARTITION: tl.constexpr,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUBTILE_M: tl.constexpr,
):
    accumulator = MockAccumulator(product_ptr, M, N)
    # The accumulator is also its `full` mbarrier, so that each wait advances it.
    PARTITION(accumulator, accumulator, None, tile_count, M, *arguments, N, ACTIVATION, SUBTILE_M)


@pytest.fixture
def launch_gluon(monkeypatch):
    """Replaces `mlp_hopper.launch_mlp` with a product in PyTorch, followed by the real epilogue partition."""
    from muap_kernels.backends import mlp_hopper

    monkeypatch.setattr(mlp_hopper, "gl", MockGluonLanguage())
    # The interpreter needs Python integers as loop bounds.
    monkeypatch.setattr(mlp_hopper, "BLOCK_M", BLOCK_M)
    monkeypatch.setattr(mlp_hopper, "BLOCK_N", BLOCK_N)
    monkeypatch.setattr(mlp_hopper, "barrier", Mock())
    monkeypatch.setattr(mlp_hopper, "reinterpret", MockAccumulator.reinterpret_as_subtiles)
    monkeypatch.setattr(mlp_hopper, "mbarrier", Mock(wait=lambda accumulator, phase: accumulator.advance_tile()))

    def launch_epilogue(x, projection, *epilogue_arguments, ACTIVATION, SUBTILE_M):
        if isinstance(x, QuantizedMatrix):
            product = x.values.float() @ projection.fp8.values.float().T
            scales = (x.scale, projection.fp8.scale)
        else:
            product = x.float() @ projection.weight.float().T
            scales = (None, None)
        M, N = product.shape
        tile_count = triton.cdiv(M, BLOCK_M) * N // BLOCK_N
        arguments = (*scales, *epilogue_arguments)
        partition = mlp_hopper._epilogue_partition.fn
        epilogue_kernel[(PROGRAM_COUNT,)](product, tile_count, M, arguments, partition, N, ACTIVATION, SUBTILE_M)

    return launch_epilogue


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize(
    ("dropout_rate", "save_grad", "activation"),
    [(0, False, None), (0, True, None), (0.3, True, None), (0, True, "gelu_tanh"), (0.3, True, "quick_gelu")],
)
def test_forward_epilogue_matches_reference(factory, launch_gluon, dropout_rate, save_grad, activation):
    x = factory.make_normal(133, 64)
    up = factory.make_linear(512, 64, activation=activation)
    dropout = factory.make_dropout(133, dropout_rate)
    implementations = {"gluon": partial(mlp.launch_forward, config=gemm.PERSISTENT, launch_gluon=launch_gluon)}
    factory.check_implementations(MLP, x, up, dropout, save_grad, implementations=implementations)


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize("use_fp8", [False, True])
def test_backward_epilogue_matches_reference(factory, launch_gluon, use_fp8):
    grad_output = factory.make_normal(133, 64) * torch.logspace(-1, 1, 133).half()[:, None]
    if use_fp8:
        grad_output = quantize_rows(grad_output, grad_output.dtype)
    down_transposed = factory.make_linear(64, 512).transposed
    arguments = (grad_output, down_transposed, make_gelu_grad(factory, 133, 512), factory.make_dropout(133, 0.3))
    implementations = {"gluon": partial(mlp.launch_backward, config=gemm.PERSISTENT, launch_gluon=launch_gluon)}
    factory.check_implementations(MLP_BACKWARD, *arguments, implementations=implementations)
