"""Times every operation, forward and backward, against PyTorch and libraries: `pytest bench [--shapes memes] [-k mlp]`.

Each implementation's output is compared with the operation's reference before it is timed.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import pytest
import torch
import torch._functorch.config

from bench.operations import matmuls, memory_bound
from bench.operations.benchmark import LibraryUnavailableError, NamedBenchmark, OperationBenchmark, TorchBaseline
from bench.operations.inputs import InputFactory, Shape, get_shapes
from bench.sizes import SIZES
from bench.tables import ENGINE_PREFIX
from bench.timing import measure_peak_rates
from muap_fast.config.compute import ComputeOptions
from muap_fast.runtime.device_config import resolve_device_config
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.agreement import TOLERANCES, compute_relative_error, iter_tensors, require_agreement
from muap_kernels.dispatch.autotuning import make_timer
from muap_kernels.primitives.fp8 import FP8

type Family = Callable[[InputFactory], Iterator[NamedBenchmark]]
FAMILIES: tuple[Family, ...] = (
    matmuls.iter_linear_benchmarks,
    matmuls.iter_mlp_benchmarks,
    matmuls.iter_attention_benchmarks,
    memory_bound.iter_norm_benchmarks,
    memory_bound.iter_prompt_input_benchmarks,
    memory_bound.iter_prompt_table_benchmarks,
    memory_bound.iter_pooled_attention_benchmarks,
)
DEVICE_CONFIG = resolve_device_config(ComputeOptions())
DEVICE_SIZE = SIZES["gpu" if DEVICE_CONFIG.on_gpu else "cpu"]
SHAPES = get_shapes(DEVICE_SIZE.batch_size)


class DeviceClock:
    """pytest-benchmark's timer. It advances by the device time of one call, which excludes the launch overhead."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self) -> float:
        return self.seconds

    def add_timing(self, time_call: Callable[[], float]) -> None:
        self.seconds += time_call()


CLOCK = DeviceClock()


@lru_cache(maxsize=1)
def _build_benchmarks(family: Family, shape: Shape) -> dict[str, OperationBenchmark]:
    torch.manual_seed(0)
    return dict(family(InputFactory(shape, DEVICE_CONFIG)))


@cache
def _get_peak_rates(matmul_size: int) -> dict[str, float]:
    return measure_peak_rates(DEVICE_CONFIG, matmul_size)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Queries each operation's candidates on two samples, so that a new implementation is benchmarked automatically."""
    parameters = []
    for shape_name in metafunc.config.getoption("shapes").split(","):
        small_shape = replace(SHAPES[shape_name], sample_count=2)
        for family in FAMILIES:
            for name, spec in _build_benchmarks(family, small_shape).items():
                candidates = [ENGINE_PREFIX + candidate for candidate in spec.get_candidates(DEVICE_CONFIG.on_gpu)]
                for implementation in (*candidates, "eager", "compiled", *spec.libraries):
                    test_id = f"{shape_name}-{name.replace(' ', '_')}-{implementation}"
                    parameters.append(pytest.param(shape_name, family, name, implementation, id=test_id))
    metafunc.parametrize(("shape_name", "family", "name", "implementation"), parameters)


def _make_verified_engine_call(spec: OperationBenchmark, candidate: str, expected: Any) -> Callable[[], Any]:
    if hardware.INTERPRETED and candidate in spec.operation.get_kernels(*spec.arguments):
        raise LibraryUnavailableError("without a GPU Triton is interpreted, so its timing is meaningless")
    call = partial(spec.get_candidates(DEVICE_CONFIG.on_gpu)[candidate], *spec.arguments)
    require_agreement(candidate, call(), expected)
    return call


def _make_verified_baseline_call(
    baseline: TorchBaseline, expected: Any, is_fp8: bool, has_dropout: bool
) -> Callable[[], Any]:
    call = baseline.make_timed_call()
    actual_tensor = baseline.pack_output(next(iter_tensors(call())).float())
    expected_tensor = next(iter_tensors(expected)).float()
    if not has_dropout:  # The baseline and the reference draw different dropout masks.
        tolerance = TOLERANCES[FP8 if is_fp8 else DEVICE_CONFIG.dtype]
        assert compute_relative_error(actual_tensor, expected_tensor) <= tolerance
    return call


@pytest.fixture(autouse=True)
def _repeatable_backward() -> Iterator[None]:
    """Lets a compiled backward pass run many times, which donated buffers would prevent."""
    with torch._functorch.config.patch(donated_buffer=False):
        yield


@pytest.mark.benchmark(timer=CLOCK)
def test_kernel(
    benchmark: Any, record_property: Any, shape_name: str, family: Family, name: str, implementation: str
) -> None:
    size = SIZES["tiny"] if shape_name == "tiny" else DEVICE_SIZE
    shape = SHAPES[shape_name]
    is_fp8 = "fp8" in name
    if is_fp8 and hardware.get_hardware().capability < 90 and shape_name != "tiny":
        pytest.skip("FP8 needs a Hopper GPU or a later one")
    spec = _build_benchmarks(family, shape)[name]
    expected = spec.operation.reference(*spec.arguments)
    try:
        if implementation.startswith(ENGINE_PREFIX):
            call = _make_verified_engine_call(spec, implementation.removeprefix(ENGINE_PREFIX), expected)
        else:
            torch._dynamo.reset()
            baseline = spec.get_baselines(size.compile_backend)[implementation]
            call = _make_verified_baseline_call(baseline, expected, is_fp8, has_dropout=bool(shape.dropout_rate))
    except LibraryUnavailableError as error:
        pytest.skip(str(error))

    benchmark.group = f"{shape_name}: {name}"
    time_call = make_timer(call, DEVICE_CONFIG.on_gpu)
    benchmark.pedantic(CLOCK.add_timing, (time_call,), rounds=3 * size.round_count, warmup_rounds=1)
    seconds = benchmark.stats["median"]
    if spec.flop_count:
        unit = "TFLOP/s"
        achieved_rate = spec.flop_count / 1e12 / seconds
    else:
        unit = "GB/s"
        achieved_rate = spec.count_min_bytes(expected) / 1e9 / seconds
    peak_rate = _get_peak_rates(size.matmul_size)[unit]
    row = {"seconds": seconds, "achieved": achieved_rate, "unit": unit, "ceiling": peak_rate}
    benchmark.extra_info.update(row)
    record_property("row", row | {"operation": name, "contender": implementation})
