"""The tile loop of `x @ weight.T`, to which each GEMM kernel adds its epilogue, and the launcher of such kernels.

`x` is [M, K], `weight` is [N, K] and the result is [M, N]. M is the token count.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.launching import cdiv, launch_kernel
from muap_kernels.dispatch.operation import Implementations, SizeClass
from muap_kernels.primitives.fp8 import Operand, QuantizedMatrix
from muap_kernels.primitives.tiles import Tile, load_tile, load_vector
from muap_kernels.primitives.weights import FrozenLinear


class GemmConfig(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int  # in 16-bit elements; an FP8 tile has twice as many
    num_warps: int
    num_stages: int
    tma: bool = False  # whether tiles move through the Tensor Memory Accelerator, which Hopper introduced
    maxnreg: int | None = None
    persistent: bool = False  # one program for each multiprocessor, which loads its next tile during an epilogue

    @property
    def name(self) -> str:
        """The implementation's name in the autotune cache."""
        name = f"triton-{self.BLOCK_M}x{self.BLOCK_N}x{self.BLOCK_K}-w{self.num_warps}-s{self.num_stages}"
        if self.tma:
            name += "-tma"
        if self.persistent:
            name += "-persistent"
        return name


# On Hopper, an operation's candidates are SMALL and one large config: the faster in training calls on an H200.
PERSISTENT = GemmConfig(128, 256, 64, num_warps=8, num_stages=3, tma=True, persistent=True)
# Two programs of this config fit a multiprocessor, so that the epilogue of one overlaps the main loop of the other.
PAIRED = GemmConfig(128, 128, 64, num_warps=8, num_stages=3, tma=True, maxnreg=128)
SMALL = GemmConfig(64, 64, 64, num_warps=4, num_stages=4, tma=True)
AMPERE = (GemmConfig(128, 128, 32, num_warps=8, num_stages=4), GemmConfig(64, 64, 64, num_warps=4, num_stages=3))
NO_TENSOR_CORES = GemmConfig(64, 64, 16, num_warps=4, num_stages=2)
INTERPRETER = GemmConfig(512, 256, 128, num_warps=4, num_stages=1)

# The shared memory of sm_90 and sm_100. PERSISTENT needs at least 128 KB, and sm_120 has 99 KB.
PERSISTENT_SHARED_MEMORY_BYTES = 227 * 1024
TMA_ALIGNMENT = 16  # in elements, so that the rows of an FP8 matrix are 16-byte aligned too

LARGE_SIZE_CLASSES: tuple[SizeClass, ...] = ("medium", "large")
SIZE_CLASSES: dict[str, tuple[SizeClass, ...]] = {
    PERSISTENT.name: LARGE_SIZE_CLASSES,
    PAIRED.name: LARGE_SIZE_CLASSES,
    SMALL.name: ("small",),
}


def _select_configs(x: Operand, projection: FrozenLinear, large_config: GemmConfig) -> tuple[GemmConfig, ...]:
    if hardware.INTERPRETED:
        return (INTERPRETER,)
    if not hardware.has_tensor_cores_for(x.dtype):
        return (NO_TENSOR_CORES,)
    gpu = hardware.get_hardware()
    is_aligned = all(size % TMA_ALIGNMENT == 0 for size in projection.weight.shape)
    if gpu.capability < hardware.HOPPER_CAPABILITY or not is_aligned:
        return AMPERE
    if gpu.shared_memory_bytes < PERSISTENT_SHARED_MEMORY_BYTES:
        return PAIRED, SMALL
    # Only on Hopper has it been measured that PAIRED is never faster where `large_config` is PERSISTENT.
    if gpu.capability == hardware.HOPPER_CAPABILITY:
        return large_config, SMALL
    return large_config, PAIRED, SMALL


def bind_configs[R](
    launcher: Callable[..., R], x: Operand, projection: FrozenLinear, large_config: GemmConfig
) -> Implementations[R]:
    """Returns `launcher` bound to each config that supports this device and these operands.

    `large_config` is the operation's fastest config for large token counts on Hopper.
    """
    configs = _select_configs(x, projection, large_config)
    return {config.name: partial(launcher, config=config) for config in configs}


def describe_operands(x: Operand, projection: FrozenLinear) -> str:
    """Returns the prefix of a GEMM's variant name, such as "768>3072 bias"."""
    if isinstance(x, QuantizedMatrix):
        return f"{projection.description} fp8"
    return projection.description


def wrap_for_epilogue(matrix: Tensor | None, config: GemmConfig) -> Any:
    """Returns `matrix` [M, N] as an epilogue's `load_tile` and `store_tile` take it.

    With TMA that is a descriptor of half tiles, and otherwise the tensor itself.
    """
    if matrix is None or not config.tma:
        return matrix
    return TensorDescriptor.from_tensor(matrix, [config.BLOCK_M, config.BLOCK_N // 2])


def get_operand_arguments(
    x: Operand, projection: FrozenLinear, config: GemmConfig, make_descriptor: Callable[..., Any]
) -> tuple[Any, ...]:
    """Returns a GEMM kernel's first five arguments: `x`, `weight`, `x_scale_ptr`, `weight_scale_ptr` and `M`.

    With TMA, `make_descriptor(matrix, block_shape)` wraps both matrices. `projection` caches the weight's descriptor.
    """
    x_scale: Tensor | None
    weight_scale: Tensor | None
    if isinstance(x, QuantizedMatrix):
        x_values, x_scale = x.values, x.scale
        weight, weight_scale = projection.fp8.values, projection.fp8.scale
        block_k = 2 * config.BLOCK_K
    else:
        x_values, x_scale = x, None
        weight, weight_scale = projection.weight, None
        block_k = config.BLOCK_K
    token_count = x_values.shape[0]
    if not config.tma:
        return x_values, weight, x_scale, weight_scale, token_count

    descriptor_key = (make_descriptor, config, weight.dtype)
    if descriptor_key not in projection.descriptors:
        projection.descriptors[descriptor_key] = make_descriptor(weight, [config.BLOCK_N, block_k])
    x_descriptor = make_descriptor(x_values, [config.BLOCK_M, block_k])
    return x_descriptor, projection.descriptors[descriptor_key], x_scale, weight_scale, token_count


def compute_grid(M: int, N: int, config: GemmConfig) -> tuple[int, int, int]:
    program_count = cdiv(M, config.BLOCK_M) * cdiv(N, config.BLOCK_N)
    if config.persistent:
        program_count = min(program_count, hardware.get_hardware().multiprocessor_count)
    return program_count, 1, 1


def launch_gemm(
    kernel: Any, config: GemmConfig, x: Operand, projection: FrozenLinear, *epilogue_arguments: Any, **constants: Any
) -> None:
    """Launches `kernel` on `x` and the weight of `projection`.

    The kernel's parameters are those of `get_operand_arguments`, N, K, `epilogue_arguments`, `constants` and CONFIG.
    """
    N, K = projection.weight.shape
    launch_kernel(
        kernel,
        compute_grid(x.shape[0], N, config),
        *get_operand_arguments(x, projection, config, TensorDescriptor.from_tensor),
        N,
        K,
        *epilogue_arguments,
        **constants,
        CONFIG=config,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        maxnreg=config.maxnreg,
    )


@triton.jit
def run_tile_loop(
    operands: tl.tuple, epilogue: tl.constexpr, epilogue_arguments: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Computes this program's tiles of the product, and calls `epilogue(values, tile, *epilogue_arguments)`.

    `values` is one float32 half of a tile, [BLOCK_M, BLOCK_N / 2]. Tiles are ordered row by row: the weight stays in
    the L2 cache, so `x` is read from memory once.
    """
    x, weight, x_scale_ptr, weight_scale_ptr, M, N, K = operands
    BLOCK_M: tl.constexpr = CONFIG.BLOCK_M
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    BLOCK_K: tl.constexpr = CONFIG.BLOCK_K if x_scale_ptr is None else 2 * CONFIG.BLOCK_K
    tiles_per_program = 1  # The compiler removes a loop of one iteration, together with its pipeline buffers.
    if CONFIG.persistent:
        tiles_per_program = tl.cdiv(tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N) - tl.program_id(0), tl.num_programs(0))

    for iteration in tl.range(tiles_per_program, flatten=CONFIG.persistent):
        tile_index = tl.program_id(0) + iteration * tl.num_programs(0)
        tiles_per_row = tl.cdiv(N, BLOCK_N)
        row_start = tile_index // tiles_per_row * BLOCK_M
        column_start = tile_index % tiles_per_row * BLOCK_N

        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k_step in range(tl.cdiv(K, BLOCK_K)):
            x_tile = load_tile(x, Tile(row_start, k_step * BLOCK_K, M, K), BLOCK_M, BLOCK_K)
            weight_tile = load_tile(weight, Tile(column_start, k_step * BLOCK_K, N, K), BLOCK_N, BLOCK_K)
            accumulator = tl.dot(x_tile, weight_tile.T, accumulator, input_precision="ieee")

        # The epilogue takes half a tile at a time, since it would run out of registers on a full tile.
        halves = tl.split(accumulator.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1))
        for half_index in tl.static_range(2):
            values = halves[half_index]
            half_start = column_start + half_index * (BLOCK_N // 2)
            if x_scale_ptr is not None:
                values *= load_vector(x_scale_ptr, row_start, M, BLOCK_M)[:, None]
                values *= load_vector(weight_scale_ptr, half_start, N, BLOCK_N // 2)[None, :]
            epilogue(values, Tile(row_start, half_start, M, N), *epilogue_arguments)
