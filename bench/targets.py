"""The speed targets, each with the path of its metric in a device's results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bench.parts import (
    CLIENT_COUNTS,
    CPU_BASELINES,
    DATA_LOADER_BASELINE,
    DEFAULT_BATCH_LORA,
    ENCODING_VARIANT,
    FUSIONS,
    GPU_BASELINES,
    PEFT_SCRIPT_BASELINE,
    SCIKIT_LEARN_BASELINE,
    SERVER_BASELINE,
    TORCH_GEMM_VARIANT,
    VILT_WORKLOADS,
    get_adapter_baselines,
    get_default_run_row_counts,
    get_lora_baselines,
    get_server_variant_name,
    get_siglip_baselines,
)

type Results = dict[str, Any]  # the content of one device's file
type MetricPath = tuple[str, ...]  # a measurement's name, then the keys within its metrics

TARGET_GPUS = ("H100", "H200")
# By workload and baseline. They hold for both fusions, with the same dropout on both sides.
SPEEDUP_GOALS = {
    "memes": {"published": 7, "compiled": 2, "packed": 1.6},
    "food": {"published": 12, "compiled": 2, "packed": 1.6},
    "imdb": {"published": 12, "compiled": 2, "packed": 1.6},
}
SIGLIP_SPEEDUP_GOALS = {"plain": 4, "plain compiled": 5}
ADAPTER_SPEEDUP_GOAL = 2  # of MoRA and DCP, against "plain compiled"
LORA_SPEEDUP_GOALS = {"compare/lora": 2, "compare/lora-all": 1.3}  # against "peft compiled"

SPEEDUP_FORMAT = "{:.2f}\N{MULTIPLICATION SIGN}"
GPU_RATE_FORMAT = "{:,.0f} samples/s"
CPU_RATE_FORMAT = "{:.2f} samples/s"
SHARE_FORMAT = "{:.0%}"
SECONDS_FORMAT = "{:.0f} s"


def get_metric(results: Results, measurement: str, *keys: str) -> Any:
    """Returns the value under `keys` in the metrics of `measurement`, or None if it was not measured."""
    value = results.get("measurements", {}).get(measurement, {}).get("figures")
    for key in keys:
        value = (value or {}).get(key)
    return value


@dataclass(frozen=True)
class Target:
    label: str
    path: MetricPath
    goal: float | None  # None for a metric that is only reported
    format_string: str = SPEEDUP_FORMAT
    is_upper_bound: bool = False
    scale: float = 1  # converts the stored value to the unit of `goal` and `format_string`

    def get_value(self, results: Results) -> float | None:
        value = get_metric(results, *self.path)
        return None if value is None else value * self.scale

    def is_met(self, value: float) -> bool:
        if self.goal is None:
            return True
        return value <= self.goal if self.is_upper_bound else value >= self.goal


def _get_speedup_path(measurement: str, baseline: str, variant: str = "engine") -> MetricPath:
    return measurement, "speedup", variant, baseline


def _get_rate_path(measurement: str, variant: str) -> MetricPath:
    return measurement, "samples_per_second", variant


def iter_gpu_targets() -> Iterator[Target]:
    yield Target("memes, head fusion, bf16", _get_rate_path("step/memes", "head fusion"), 6500, GPU_RATE_FORMAT)
    for option, goal in (("dropout 0.1", 6200), ("batch 32", 5000), ("FP8 backward", 7200)):
        path = _get_rate_path(f"options/{option}", f"engine, {option}")
        yield Target(f"The same with {option}", path, goal, GPU_RATE_FORMAT)

    path = "memory/memes", "peak_gib", "allocated"
    yield Target("Peak memory, without the image cache", path, 9, "{:.1f} GiB", is_upper_bound=True)
    for label, measurement, variant in (
        ("The host's time for a step, as a share of the kernels'", "step/memes", "head fusion"),
        ("That share at batch 32", "options/batch 32", "engine, batch 32"),
    ):
        yield Target(label, (measurement, "breakdown", variant, "host_share"), 0.25, SHARE_FORMAT, is_upper_bound=True)

    yield Target("Prediction against compiled", _get_speedup_path("predict", "compiled"), 2)
    path = "predict", "one_sample_seconds", "from a decoded image"
    yield Target("One prediction, once decoded", path, 1.5, "{:.2f} ms", is_upper_bound=True, scale=1000)
    path = _get_rate_path("files", "predict_file")
    yield Target("`predict_file` on small JPEG files, without DALI", path, 10_000, GPU_RATE_FORMAT)

    path = "run", "seconds", "Python"
    yield Target("Hateful Memes' 20 epochs from a warm cache", path, 33, SECONDS_FORMAT, is_upper_bound=True)
    for variant, goal in (("the first time", 25), ("after that", 10)):
        label = f"From the command to the first step, {variant}"
        yield Target(label, ("startup", "seconds", variant), goal, SECONDS_FORMAT, is_upper_bound=True)
    path = _get_speedup_path("fill", "Pillow DataLoader", "engine, DALI")
    yield Target("Filling the cache with DALI, against a Pillow DataLoader", path, 2)


def iter_cpu_targets() -> Iterator[Target]:
    for workload in VILT_WORKLOADS:
        path: MetricPath = f"step/{workload}", "share_of_ceiling", "engine"
        yield Target(f"Share of the matrix rate, {workload}", path, 0.85, SHARE_FORMAT)
    path = _get_speedup_path("fill", "Pillow DataLoader", "engine, Pillow")
    yield Target("Filling the cache, against a Pillow DataLoader", path, 1)


def iter_siglip_targets(on_gpu: bool) -> Iterator[Target]:
    measurement = "compare/siglip"
    rate_format = GPU_RATE_FORMAT if on_gpu else CPU_RATE_FORMAT
    for label, variant, gpu_goal in (
        ("A step, from a warm cache", "engine", 13_000),
        ("Filling that cache, once", ENCODING_VARIANT, 6000),
    ):
        yield Target(label, _get_rate_path(measurement, variant), gpu_goal if on_gpu else None, rate_format)
    for baseline in get_siglip_baselines(on_gpu):
        goal = SIGLIP_SPEEDUP_GOALS.get(baseline)
        yield Target(f"A step against {baseline}", _get_speedup_path(measurement, baseline), goal)
    path = _get_speedup_path("encoding", DATA_LOADER_BASELINE)
    yield Target(f"Encoding, against {DATA_LOADER_BASELINE}", path, 2 if on_gpu else None)
    yield Target("The probe's data", ("probe", "inputs", "data"), None, "{}")
    yield Target(f"The probe against {SCIKIT_LEARN_BASELINE}", _get_speedup_path("probe", SCIKIT_LEARN_BASELINE), 1)
    for row_count in get_default_run_row_counts(on_gpu):
        path = _get_speedup_path(f"default-{row_count}", PEFT_SCRIPT_BASELINE)
        yield Target(
            f"A default run on {row_count:,} rows, against {PEFT_SCRIPT_BASELINE}", path, 3 if on_gpu else None
        )
    for client_count, gpu_goal in zip(CLIENT_COUNTS, (1, 2), strict=True):
        baseline = get_server_variant_name(SERVER_BASELINE, client_count)
        path = _get_speedup_path("serve", baseline, get_server_variant_name("engine", client_count))
        yield Target(f"`muap serve` against {baseline}", path, gpu_goal if on_gpu else 1)
    yield Target(
        "An int8 export against fp32, on the CPU", _get_speedup_path("export-int8", "fp32", "engine, int8"), None
    )


def iter_lora_targets(on_gpu: bool) -> Iterator[Target]:
    rate_format = GPU_RATE_FORMAT if on_gpu else CPU_RATE_FORMAT
    for measurement, baselines in get_lora_baselines(on_gpu).items():
        label = "All layers" if measurement.endswith("all") else "The last three layers"
        if measurement == DEFAULT_BATCH_LORA:
            label += " at batch 32"
        yield Target(label, _get_rate_path(measurement, "engine"), None, rate_format)
        for baseline in baselines:
            goal = LORA_SPEEDUP_GOALS[measurement] if baseline == "peft compiled" else None
            yield Target(f"{label}, against {baseline}", _get_speedup_path(measurement, baseline), goal)
        for variant in ("engine", *baselines):
            yield Target(f"{label}, peak memory of {variant}", (measurement, "peak_gib", variant), None, "{:.2f} GiB")


def iter_adapter_targets(on_gpu: bool) -> Iterator[Target]:
    rate_format = GPU_RATE_FORMAT if on_gpu else CPU_RATE_FORMAT
    for method, baselines in get_adapter_baselines(on_gpu).items():
        measurement, label = f"compare/{method}", f"`--method {method}` on SigLIP"
        yield Target(label, _get_rate_path(measurement, "engine"), None, rate_format)
        for baseline in baselines:
            goal = ADAPTER_SPEEDUP_GOAL if baseline == "plain compiled" else None
            yield Target(f"{label}, against {baseline}", _get_speedup_path(measurement, baseline), goal)


def _iter_gpu_comparison_targets(measurement: str, goals: dict[str, float]) -> Iterator[Target]:
    yield Target("Engine", _get_rate_path(measurement, "engine"), None, GPU_RATE_FORMAT)
    for baseline in GPU_BASELINES:
        yield Target(f"Against {baseline}", _get_speedup_path(measurement, baseline), goals.get(baseline))


def get_gpu_comparisons() -> dict[str, list[Target]]:
    """Returns the cells of the GPU's comparison table, by row label."""
    rows = {}
    for name_suffix, label_suffix in (("", ""), ("-dropout", ", dropout 0.1")):
        for workload in VILT_WORKLOADS:
            for fusion in FUSIONS:
                measurement = f"compare/{workload}{name_suffix}/{fusion}"
                targets = _iter_gpu_comparison_targets(measurement, SPEEDUP_GOALS[workload])
                rows[f"{workload}, {fusion}{label_suffix}"] = list(targets)
    return rows


def _iter_cpu_comparison_targets(measurement: str, variant: str) -> Iterator[Target]:
    yield Target("Engine", _get_rate_path(measurement, variant), None, CPU_RATE_FORMAT)
    for baseline in CPU_BASELINES:
        yield Target(f"Against {baseline}", _get_speedup_path(measurement, baseline, variant), None)
    if variant != TORCH_GEMM_VARIANT:
        yield Target("Matrix rate", (measurement, "ceiling", "TFLOP/s"), None, "{:.0f} GFLOP/s", scale=1000)
        yield Target("Its library", (measurement, "ceiling", "library"), None, "{}")


def get_cpu_comparisons() -> dict[str, list[Target]]:
    """Returns the cells of the CPU's comparison table, by row label."""
    rows = {}
    for variant, label_suffix in (("engine", ""), (TORCH_GEMM_VARIANT, ", on torch's GEMM")):
        for workload in VILT_WORKLOADS:
            rows[workload + label_suffix] = list(_iter_cpu_comparison_targets(f"step/{workload}", variant))
    return rows
