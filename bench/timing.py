"""Interleaved timing of variants, and the device's peak rates."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median

import torch

from bench.job import Job
from muap_fast.runtime.device_config import DeviceConfig
from muap_kernels.ops.linear import Matmul, get_torch_matmuls
from muap_kernels.primitives.weights import FrozenLinear

# Takes a round's index, runs that round, and returns the amount of work that it did, such as a sample count.
type Variant = Callable[[int], float]
MATMUL_REPEAT_COUNT = 8


def synchronize_device() -> None:
    """Waits until the GPU is idle. Does nothing if this process has not used one."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _get_synchronized_time() -> float:
    synchronize_device()
    return time.perf_counter()


def measure_rate(variant: Variant, round_index: int = 0) -> float:
    """Returns the work per second of one call of `variant`. The device is idle at both ends of the interval."""
    start_time = _get_synchronized_time()
    work_amount = variant(round_index)
    return work_amount / (_get_synchronized_time() - start_time)


def measure_interleaved(
    job: Job, variants: Mapping[str, Variant], round_count: int
) -> Iterator[dict[str, list[float]]]:
    """Runs every variant once a round, and yields each variant's rates so far after each round.

    A variant that raises is recorded in `job`, and omitted from that round and all later ones.
    """
    rates: dict[str, list[float]] = defaultdict(list)
    for round_index in range(round_count):
        for name, variant in variants.items():
            if len(rates[name]) == round_index:
                with job.catch_failure(name):
                    rates[name].append(measure_rate(variant, round_index))
        yield {name: values for name, values in rates.items() if len(values) > round_index}


def record_durations(job: Job, section: str, actions: Mapping[str, Callable[[int], object]], round_count: int) -> None:
    """Runs `actions` interleaved, and records each one's median duration in seconds under `section`."""

    def run_action(action: Callable[[int], object], round_index: int) -> float:
        action(round_index)
        return 1

    variants = {name: partial(run_action, action) for name, action in actions.items()}
    for rates in measure_interleaved(job, variants, round_count):
        job.record_metrics(**{section: {name: 1 / median(values) for name, values in rates.items()}})


def _compute_speedup(rates: list[float], baseline_rates: list[float]) -> float:
    """Returns the median of the rounds' ratios. Rounds are paired because the variants of a round share batches."""
    return median(rate / baseline_rate for rate, baseline_rate in zip(rates, baseline_rates, strict=True))


def record_rates(job: Job, rates: Mapping[str, list[float]]) -> None:
    """Records `rates`, in samples a second, and the speedup of each variant named `engine…` over every other."""
    job.record_metrics(samples_per_second={name: median(values) for name, values in rates.items()}, rounds=dict(rates))
    for engine_name, engine_rates in rates.items():
        if engine_name.startswith("engine"):
            speedups = {name: _compute_speedup(engine_rates, rates[name]) for name in rates if name != engine_name}
            job.record_metrics(speedup={engine_name: speedups})


def _get_library_name(matmul_name: str, on_gpu: bool) -> str:
    if matmul_name == "onednn":
        return "oneDNN"
    if matmul_name != "torch":
        return matmul_name
    if on_gpu:
        return "cuBLAS"
    return "MKL" if torch.backends.mkl.is_available() else "BLAS"


def make_matmul_variants(device_config: DeviceConfig, matmul_size: int) -> dict[str, Variant]:
    """Returns a warmed-up square matmul for each library that torch offers. Its work is counted in FLOPs."""
    x, weight = torch.randn(2, matmul_size, matmul_size, device=device_config.device, dtype=device_config.dtype)
    linear = FrozenLinear(weight)

    def run_matmul(matmul: Matmul, _round_index: int) -> float:
        for _ in range(MATMUL_REPEAT_COUNT):
            matmul(x, linear)
        return MATMUL_REPEAT_COUNT * 2 * matmul_size**3

    variants: dict[str, Variant] = {}
    for name, matmul in get_torch_matmuls(x).items():
        matmul(x, linear)
        variants[_get_library_name(name, device_config.on_gpu)] = partial(run_matmul, matmul)
    return variants


def measure_peak_rates(device_config: DeviceConfig, matmul_size: int) -> dict[str, float]:
    """Returns the fastest library's TFLOP/s, and the GB/s of a large copy, counting bytes read and written."""
    source = torch.randn(8 * matmul_size, matmul_size, device=device_config.device)
    destination = source.clone()

    def copy_tensor(_round_index: int) -> float:
        destination.copy_(source)
        return 2 * source.nbytes

    matmul_variants = make_matmul_variants(device_config, matmul_size).values()
    flop_rate = max(median(measure_rate(variant) for _ in range(3)) for variant in matmul_variants)
    byte_rate = median(measure_rate(copy_tensor) for _ in range(9))
    return {"TFLOP/s": flop_rate / 1e12, "GB/s": byte_rate / 1e9}
