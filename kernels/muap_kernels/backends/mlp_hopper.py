"""The MLP's wide GEMMs on Hopper, as one warp-specialized Gluon kernel.

The kernel has three partitions, which run concurrently. One warp loads tiles of `x` and `weight` into a ring of STAGES
buffers in shared memory. Eight warps multiply them, and store the finished tile in `accumulator_smem`. Four warps apply
the epilogue to that tile while the next one is multiplied. Each buffer has two mbarriers: its producer signals `full`,
and its consumer signals `empty`.

Gluon has no interpreter, and a wrong barrier hangs the GPU. A test therefore compares the barriers, TMA loads and
matrix instructions in the machine code with a sequence that has run on a GPU.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from muap_kernels.backends.gluon_versions import barrier, reinterpret, tma_load
from muap_kernels.dispatch.launching import Int, launch_kernel
from muap_kernels.primitives import gemm
from muap_kernels.primitives.dropout import compute_keep_mask
from muap_kernels.primitives.fp8 import Operand
from muap_kernels.primitives.mlp_epilogue import apply_activation, compute_fp8_scale, multiply_by_gelu_grad
from muap_kernels.primitives.tiles import mask_first_column_tile
from muap_kernels.primitives.weights import FrozenLinear

CONFIG = gemm.PERSISTENT
BLOCK_M = gl.constexpr(CONFIG.BLOCK_M)
BLOCK_N = gl.constexpr(CONFIG.BLOCK_N)
STAGES = gl.constexpr(CONFIG.num_stages)
SHARED_LAYOUT_BY_ITEMSIZE = {
    itemsize: gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * itemsize, rank=2) for itemsize in (1, 2)
}


@gluon.jit
def _advance_stage(stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the next stage of the ring, and the mbarriers' phase, which flips when the ring wraps around."""
    is_last_stage = stage == STAGES - 1
    return gl.where(is_last_stage, 0, stage + 1), gl.where(is_last_stage, phase ^ 1, phase)


@gluon.jit
def _load_partition(
    x: gl.tensor,
    weight: gl.tensor,
    x_smem: gl.tensor,
    weight_smem: gl.tensor,
    stage_full: gl.tensor,
    stage_empty: gl.tensor,
    tile_count: Int,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    stage = gl.to_tensor(0)
    phase = gl.to_tensor(1)  # A wait for phase 1 of a new mbarrier returns at once: every stage starts empty.
    for tile_index in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        row_start = tile_index // (N // BLOCK_N) * BLOCK_M
        column_start = tile_index % (N // BLOCK_N) * BLOCK_N
        for k_start in range(0, K, x_smem.shape[2]):
            mbarrier.wait(stage_empty.index(stage), phase)
            mbarrier.expect(stage_full.index(stage), x.block_type.nbytes + weight.block_type.nbytes)
            tma_load(x, [row_start, k_start], stage_full.index(stage), x_smem.index(stage))
            tma_load(weight, [column_start, k_start], stage_full.index(stage), weight_smem.index(stage))
            stage, phase = _advance_stage(stage, phase)


@gluon.jit
def _mma_partition(
    x_smem: gl.tensor,
    weight_smem: gl.tensor,
    stage_full: gl.tensor,
    stage_empty: gl.tensor,
    accumulator_smem: gl.tensor,
    accumulator_full: gl.tensor,
    accumulator_empty: gl.tensor,
    tile_count: Int,
    K: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = x_smem.shape[2]
    # An instruction covers 128 columns. With 256 a thread needs 154 registers at launch, and 512 threads have 128 each.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, BLOCK_K // 4])
    accumulator = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, LAYOUT)
    stage = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    accumulator_phase = 1
    for _ in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        mbarrier.wait(stage_full.index(stage), phase)
        pending_mma = warpgroup_mma(
            x_smem.index(stage), weight_smem.index(stage).permute((1, 0)), accumulator, use_acc=False, is_async=True
        )
        for _k_start in range(BLOCK_K, K, BLOCK_K):
            previous_stage = stage
            stage, phase = _advance_stage(stage, phase)
            mbarrier.wait(stage_full.index(stage), phase)
            pending_mma = warpgroup_mma(
                x_smem.index(stage), weight_smem.index(stage).permute((1, 0)), pending_mma, is_async=True
            )
            # With at most one multiplication pending, the previous stage has been read and can be released.
            accumulator = warpgroup_mma_wait(1, (pending_mma,))
            barrier()
            mbarrier.arrive(stage_empty.index(previous_stage))
            pending_mma = warpgroup_mma_init(accumulator)
        accumulator = warpgroup_mma_wait(0, (pending_mma,))
        barrier()
        mbarrier.arrive(stage_empty.index(stage))
        stage, phase = _advance_stage(stage, phase)

        mbarrier.wait(accumulator_empty, accumulator_phase)
        accumulator_smem.store(accumulator.to(accumulator_smem.dtype))
        barrier()
        mbarrier.arrive(accumulator_full)
        accumulator_phase ^= 1


@gluon.jit
def _epilogue_partition(
    accumulator_smem: gl.tensor,
    accumulator_full: gl.tensor,
    accumulator_empty: gl.tensor,
    tile_count: Int,
    M: Int,
    x_scale_ptr: gl.tensor,
    weight_scale_ptr: gl.tensor,
    output_ptr: gl.tensor,
    gelu_grad_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    dropout_keys_ptr: gl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    output_scale_ptr: gl.tensor,
    x_row_norm_ptr: gl.tensor,
    max_weight_norm_ptr: gl.tensor,
    max_gelu_grad: float,
    N: gl.constexpr,
    ACTIVATION: gl.constexpr,
    SUBTILE_M: gl.constexpr,
) -> None:
    """Processes each tile in subtiles of SUBTILE_M tokens, and loads `gelu_grad` or the dropout keys one ahead."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
    PAIR_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])  # of pairs of adjacent columns
    subtiles = reinterpret(
        accumulator_smem, accumulator_smem.dtype, [BLOCK_M // SUBTILE_M, SUBTILE_M, BLOCK_N], accumulator_smem.layout
    )
    accumulator_phase = 0
    for tile_index in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        row_start = tile_index // (N // BLOCK_N) * BLOCK_M
        column_start = tile_index % (N // BLOCK_N) * BLOCK_N
        column_indices = (column_start + gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT)))[None, :]
        row_indices = (row_start + gl.arange(0, SUBTILE_M, gl.SliceLayout(1, LAYOUT)))[:, None]

        # These loads and stores do not depend on the product, so they precede the wait for it.
        if bias_ptr is None:
            next_gelu_grad = gl.load(gelu_grad_ptr + row_indices * N + column_indices, row_indices < M)
        else:
            bias = gl.load(bias_ptr + column_indices).to(gl.float32)
        if dropout_keys_ptr is not None:
            next_keys = gl.load(dropout_keys_ptr + row_indices, row_indices < M)
        if x_scale_ptr is not None:
            weight_scale = gl.load(weight_scale_ptr + column_indices)
            # Each thread stores the output scale of one row of the tile.
            scale_indices = row_start + gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
            scale_mask = mask_first_column_tile(scale_indices, M, column_start)
            scale_pointers = output_scale_ptr + scale_indices
            tile_row_norms = gl.load(x_row_norm_ptr + scale_indices, scale_mask)
            gl.store(scale_pointers, compute_fp8_scale(tile_row_norms, max_weight_norm_ptr, max_gelu_grad), scale_mask)

        mbarrier.wait(accumulator_full, accumulator_phase)
        for subtile_index in range(BLOCK_M // SUBTILE_M):
            offsets = row_indices * N + column_indices
            mask = row_indices < M
            next_mask = (row_indices + SUBTILE_M < M) & (subtile_index + 1 < BLOCK_M // SUBTILE_M)
            if bias_ptr is None:  # the backward pass
                gelu_grad = next_gelu_grad
                next_gelu_grad = gl.load(gelu_grad_ptr + offsets + SUBTILE_M * N, next_mask)
                values = subtiles.index(subtile_index).load(LAYOUT).to(gl.float32)
                values = multiply_by_gelu_grad(values, gelu_grad, dropout_scale)
                if x_scale_ptr is not None:
                    row_norms = gl.load(x_row_norm_ptr + row_indices, mask)
                    output_scale = compute_fp8_scale(row_norms, max_weight_norm_ptr, max_gelu_grad)
                    values *= gl.load(x_scale_ptr + row_indices, mask) / output_scale * weight_scale
            else:  # the forward pass
                values = subtiles.index(subtile_index).load(LAYOUT).to(gl.float32) + bias
                keep_mask = None
                if dropout_keys_ptr is not None:
                    pair_indices = (column_start // 2 + gl.arange(0, BLOCK_N // 2, gl.SliceLayout(0, PAIR_LAYOUT)))[
                        None, :
                    ]
                    salted_keys = gl.convert_layout(next_keys ^ dropout_salt, PAIR_LAYOUT, assert_trivial=True)
                    keep_mask = compute_keep_mask(salted_keys, pair_indices, dropout_threshold)
                    next_keys = gl.load(dropout_keys_ptr + row_indices + SUBTILE_M, next_mask)
                    keep_mask = gl.convert_layout(keep_mask, LAYOUT, assert_trivial=True)
                values, gelu_grad = apply_activation(
                    values, keep_mask, dropout_scale, ACTIVATION, FAST_TANH=True, GRAD_AS_BYTES=True
                )
                if gelu_grad_ptr is not None:
                    gl.store(gelu_grad_ptr + offsets, gelu_grad, mask)
            gl.store(output_ptr + offsets, values, mask)
            row_indices += SUBTILE_M
        barrier()
        mbarrier.arrive(accumulator_empty)
        accumulator_phase ^= 1


@gluon.jit(do_not_specialize=["M", "dropout_salt"])
def hopper_mlp_kernel(
    x: gl.tensor,
    weight: gl.tensor,
    x_scale_ptr: gl.tensor,
    weight_scale_ptr: gl.tensor,
    M: Int,
    output_ptr: gl.tensor,
    gelu_grad_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    dropout_keys_ptr: gl.tensor,
    dropout_salt: Int,
    dropout_threshold: Int,
    dropout_scale: float,
    output_scale_ptr: gl.tensor,
    x_row_norm_ptr: gl.tensor,
    max_weight_norm_ptr: gl.tensor,
    max_gelu_grad: float,
    N: gl.constexpr,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    SUBTILE_M: gl.constexpr,
) -> None:
    """Computes `MLP` if there is a `bias_ptr`, and otherwise `MLP_BACKWARD`. `x` and `weight` are TMA descriptors."""
    BLOCK_K: gl.constexpr = x.block_type.shape[1]
    x_smem = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    weight_smem = gl.allocate_shared_memory(weight.dtype, [STAGES, BLOCK_N, BLOCK_K], weight.layout)
    accumulator_smem = gl.allocate_shared_memory(
        gl.bfloat16, [BLOCK_M, BLOCK_N], gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    )

    stage_full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    stage_empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    accumulator_full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    accumulator_empty = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(stage_full.index(stage), count=1)
        mbarrier.init(stage_empty.index(stage), count=1)
    mbarrier.init(accumulator_full, count=1)
    mbarrier.init(accumulator_empty, count=1)

    tile_count = gl.cdiv(M, BLOCK_M) * (N // BLOCK_N)
    # The argument tuples must be inline: assigning one to a variable would convert its constants to tensors.
    gl.warp_specialize(
        [
            (
                _mma_partition,
                (
                    x_smem,
                    weight_smem,
                    stage_full,
                    stage_empty,
                    accumulator_smem,
                    accumulator_full,
                    accumulator_empty,
                    tile_count,
                    K,
                ),
            ),
            (
                _epilogue_partition,
                (
                    accumulator_smem,
                    accumulator_full,
                    accumulator_empty,
                    tile_count,
                    M,
                    x_scale_ptr,
                    weight_scale_ptr,
                    output_ptr,
                    gelu_grad_ptr,
                    bias_ptr,
                    dropout_keys_ptr,
                    dropout_salt,
                    dropout_threshold,
                    dropout_scale,
                    output_scale_ptr,
                    x_row_norm_ptr,
                    max_weight_norm_ptr,
                    max_gelu_grad,
                    N,
                    ACTIVATION,
                    SUBTILE_M,
                ),
            ),
            (_load_partition, (x, weight, x_smem, weight_smem, stage_full, stage_empty, tile_count, N, K)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[152, 24],
    )


def _make_descriptor(matrix: Tensor, block_shape: list[int]) -> Any:
    return TensorDescriptor.from_tensor(matrix, block_shape, SHARED_LAYOUT_BY_ITEMSIZE[matrix.itemsize])


def launch_mlp(x: Operand, projection: FrozenLinear, *epilogue_arguments: Any, **constants: Any) -> None:
    """Launches `hopper_mlp_kernel`. `epilogue_arguments` are its arguments from `output_ptr` to `max_gelu_grad`."""
    N, K = projection.weight.shape
    operand_arguments = gemm.get_operand_arguments(x, projection, CONFIG, _make_descriptor)
    grid = gemm.compute_grid(x.shape[0], N, CONFIG)
    launch_kernel(
        hopper_mlp_kernel,
        grid,
        *operand_arguments,
        *epilogue_arguments,
        N=N,
        K=K,
        num_warps=8,
        maxnreg=128,
        **constants,
    )
