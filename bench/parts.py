"""The catalog of measurements. A part is a group of them that fits in one timeout. Imports nothing heavy.

Measurement, variant and baseline names are keys of the files in bench/results/.
"""

from dataclasses import dataclass, field
from typing import Any

from bench.sizes import SIZES, BenchmarkSize

VILT_WORKLOADS = ("memes", "food", "imdb")
FUSIONS = ("head", "cross")
DROPOUT_RATE = 0.1
DROPOUT_SETTINGS = {"backbone_dropout": DROPOUT_RATE}

GPU_BASELINES = ("published", "compiled", "sorted", "packed")
CPU_BASELINES = ("published", "eager SDPA", "packed")
SIGLIP_BASELINES = ("plain", "skipping", "plain compiled", "skipping compiled")
DEFAULT_BATCH_LORA = "compare/lora-32"
ALL_LORA_LAYERS = 128
SCIKIT_LEARN_BASELINE = "transformers and scikit-learn"
DATA_LOADER_BASELINE = "transformers with a DataLoader"
PEFT_SCRIPT_BASELINE = "transformers, peft and scikit-learn"
SERVER_BASELINE = "FastAPI and transformers"
BATCHED_SERVER_BASELINE = "transformers with dynamic batching"
CLIENT_COUNTS = (1, 32)

ENCODING_VARIANT = "encoding, once"
TORCH_GEMM_VARIANT = "engine on torch's GEMM"
MA_VARIANT = "ma, fused halfway up"
METHOD_VARIANTS: dict[str, dict[str, Any]] = {
    "muap, head fusion": {},
    "muap, cross fusion": {"fusion": "cross"},
    "mpvr, input level": {"method": "mpvr"},
    "mpvr, attention level": {"method": "mpvr", "level": "attention"},
    "lora": {"method": "lora"},
    "muap-lora": {"method": "muap-lora"},
    "probe, encoded once": {"method": "probe"},
    "probe, dropout 0.1": {"method": "probe"} | DROPOUT_SETTINGS,
}


@dataclass(frozen=True)
class Measurement:
    function: str  # `module:name` of a function that takes a `Job` and `keywords`
    keywords: dict[str, Any] = field(default_factory=dict)


type Part = dict[str, Measurement]


def get_server_variant_name(name: str, client_count: int) -> str:
    return f"{name}, {client_count} client{'s' if client_count > 1 else ''}"


def get_siglip_baselines(on_gpu: bool) -> list[str]:
    return [name for name in SIGLIP_BASELINES if on_gpu or not name.endswith("compiled")]


def get_lora_baselines(on_gpu: bool) -> dict[str, list[str]]:
    """Returns the baselines of each LoRA measurement. With all layers adapted, there is nothing to cache."""
    name = "peft compiled" if on_gpu else "peft"
    baselines = {"compare/lora": [name, f"cached {name}"], "compare/lora-all": [name]}
    # A GPU's batch is the default one already.
    return baselines if on_gpu else baselines | {DEFAULT_BATCH_LORA: [f"cached {name}"]}


def _build_lora_parts(on_gpu: bool) -> dict[str, Part]:
    parts = {}
    for name, baselines in get_lora_baselines(on_gpu).items():
        keywords = {
            "layer_count": ALL_LORA_LAYERS if name.endswith("all") else None,
            "baselines": baselines,
            "uses_default_batch": name == DEFAULT_BATCH_LORA,
        }
        parts[name.removeprefix("compare/")] = {name: Measurement("bench.lora:measure_lora_steps", keywords)}
    return parts


def get_adapter_baselines(on_gpu: bool) -> dict[str, list[str]]:
    """Returns the baselines of MoRA and DCP, by method. The first computes what the authors' code computes."""
    name = "plain compiled" if on_gpu else "plain"
    return {"mora": [name, f"cached {name}"], "dcp": [name, f"skipping {name}"]}


def _build_adapter_parts(on_gpu: bool) -> dict[str, Part]:
    function = "bench.adapters:measure_adapter_steps"
    return {
        method: {f"compare/{method}": Measurement(function, {"method": method, "baselines": baselines})}
        for method, baselines in get_adapter_baselines(on_gpu).items()
    }


def _define_steps(workload: str, settings_by_variant: dict[str, dict[str, Any]], **keywords: Any) -> Measurement:
    keywords = {"workload": workload, "settings_by_variant": settings_by_variant, **keywords}
    return Measurement("bench.steps:measure_steps", keywords)


def _define_gpu_comparison(workload: str, fusion: str, dropout_rate: float) -> Measurement:
    settings = {"fusion": fusion, "backbone_dropout": dropout_rate}
    return _define_steps(workload, {"engine": settings}, dropout_by_baseline=dict.fromkeys(GPU_BASELINES, dropout_rate))


def _define_siglip_steps(baselines: list[str]) -> Measurement:
    return Measurement("bench.siglip:measure_siglip_steps", {"dropout_by_baseline": dict.fromkeys(baselines, 0.0)})


def _define_pytest_run(*arguments: str) -> Measurement:
    return Measurement("bench.pytest_runs:run_pytest", {"arguments": arguments})


def _build_kernel_part(shape: str, on_gpu: bool) -> Part:
    """A CUDA error breaks the rest of its process, so on a GPU each family of operations is a separate measurement."""
    if not on_gpu:
        return {f"kernels/{shape}": _define_pytest_run("bench", "--shapes", shape)}
    filter_by_family = {
        "linear": "linear",
        "mlp": "mlp",
        "attention": "attention",
        "norm": "norm or prompt or case_sum",
    }
    return {
        f"kernels/{shape}/{family}": _define_pytest_run("bench", "--shapes", shape, "-k", test_filter)
        for family, test_filter in filter_by_family.items()
    }


def _build_gpu_parts(batch_size: int) -> dict[str, Part]:
    fusion_variants = {f"{fusion} fusion": {"fusion": fusion} for fusion in FUSIONS}
    step_part = {f"step/{workload}": _define_steps(workload, fusion_variants) for workload in VILT_WORKLOADS}
    step_part["step/siglip"] = _define_siglip_steps([])
    step_part["tests"] = _define_pytest_run("-m", "gpu", "-n", "8", "tests")
    parts = {"step": step_part}

    for suffix, dropout_rate in (("", 0.0), ("-dropout", DROPOUT_RATE)):
        for workload in VILT_WORKLOADS:
            parts[workload + suffix] = {
                f"compare/{workload}{suffix}/{fusion}": _define_gpu_comparison(workload, fusion, dropout_rate)
                for fusion in FUSIONS
            }

    settings_by_option: dict[str, Any] = {
        "dropout 0.1": DROPOUT_SETTINGS,
        "batch 32": {"batch_size": batch_size // 8},
        "FP8 backward": {"fp8_backward": True},
    }
    parts["options"] = {
        f"options/{name}": _define_steps("memes", {"engine": {}, f"engine, {name}": settings})
        for name, settings in settings_by_option.items()
    }

    large_batch_settings = {"fusion": "cross", "batch_size": 1024} | DROPOUT_SETTINGS
    parts["memory"] = {
        "memory/memes": Measurement("bench.steps:measure_memory", {"workload": "memes", "settings": {}}),
        "memory/8 GiB card": Measurement(
            "bench.steps:measure_memory", {"workload": "imdb", "settings": large_batch_settings, "memory_limit_gib": 8}
        ),
    }
    return parts


def _build_cpu_parts() -> dict[str, Part]:
    step_part = {
        f"step/{workload}": _define_steps(
            workload,
            {"engine": {}, TORCH_GEMM_VARIANT: {}},
            dropout_by_baseline=dict.fromkeys(CPU_BASELINES, 0.0),
            torch_gemm_variants=[TORCH_GEMM_VARIANT],
        )
        for workload in VILT_WORKLOADS
    }
    return {"step": step_part}


def _define_setting_measurements(size: BenchmarkSize) -> dict[str, Measurement]:
    """Returns the measurements of training steps under other methods and settings."""
    ma_settings = {"method": "ma", "fusion_layer": size.vilt_config.get("num_hidden_layers", 12) // 2}
    untuned_settings = {"batch_size": size.batch_size * 2 // 5}
    return {
        "methods": _define_steps("memes", METHOD_VARIANTS | {MA_VARIANT: ma_settings}),
        "placeholder": _define_steps("memes", {"white": {}, "drop": {"placeholder": "drop"}}),
        "untuned": _define_steps("untuned", {"engine": untuned_settings}, dropout_by_baseline={"compiled": 0.0}),
    }


def _define_end_to_end_measurements(size: BenchmarkSize) -> dict[str, Measurement]:
    untuned_run = {"workload": "untuned", "benchmark": None, "sample_divisor": 8, "batch_size": 27}
    round_sample_count = size.batch_size * size.round_step_count
    return {
        "run": Measurement("bench.runs:measure_run", {"workload": "memes", "benchmark": "hateful_memes"}),
        "run-untuned": Measurement("bench.runs:measure_run", untuned_run),
        "predict": Measurement("bench.runs:measure_prediction", {"workload": "memes"}),
        "predict-untuned": Measurement("bench.runs:measure_prediction", {"workload": "untuned"}),
        "files": Measurement("bench.runs:measure_files", {"workload": "memes", "row_count": round_sample_count}),
        "files-small": Measurement("bench.runs:measure_files", {"workload": "untuned", "row_count": 3}),
        "startup": Measurement("bench.startup:measure_startup"),
        "startup-predict": Measurement("bench.startup:measure_prediction_startup"),
    }


def _get_row_counts(on_gpu: bool, is_tiny: bool) -> tuple[int, ...]:
    if is_tiny:
        return (20,)
    # Writing and embedding a million files exceeds the timeout of a GPU part.
    return (100_000,) if on_gpu else (100_000, 1_000_000)


def get_default_run_row_counts(on_gpu: bool) -> tuple[int, ...]:
    return (5000, 50_000) if on_gpu else (100, 500)


def build_parts(on_gpu: bool, size_name: str, data: str | None = None, backbone: str | None = None) -> dict[str, Part]:
    """Returns the device's parts by name. `data` and `backbone` are the inputs of the part `probe`."""
    size = SIZES[size_name]
    is_tiny = size_name == "tiny"
    parts = _build_gpu_parts(size.batch_size) if on_gpu else _build_cpu_parts()
    parts["siglip"] = {"compare/siglip": _define_siglip_steps(get_siglip_baselines(on_gpu))}
    parts |= _build_lora_parts(on_gpu) | _build_adapter_parts(on_gpu)
    parts["kernels"] = _build_kernel_part("tiny" if is_tiny else "memes", on_gpu)
    if not is_tiny:
        for shape in ("dropout", "small", "untuned"):
            parts[f"kernels-{shape}"] = _build_kernel_part(shape, on_gpu)
    parts["latency"] = {
        f"latency/{workload}": Measurement("bench.latency:measure_latency", {"workload": workload})
        for workload in ("memes", "siglip")
    }

    # Each of these is a part with one measurement.
    measurements = _define_setting_measurements(size) | _define_end_to_end_measurements(size)
    measurements["probe"] = Measurement("bench.siglip:measure_probe", {"data": data, "backbone": backbone})
    measurements["encoding"] = Measurement("bench.encoding:measure_encoding", {"row_count": size.encoding_row_count})
    measurements["serve"] = Measurement("bench.serving:measure_serving")
    measurements["export-int8"] = Measurement("bench.export_precision:measure_export_precision")
    measurements["fill"] = Measurement("bench.fill:measure_cache_fill", {"image_count": 4} if is_tiny else {})
    for row_count in _get_row_counts(on_gpu, is_tiny):
        measurements[f"rows-{row_count}"] = Measurement("bench.scale:measure_scaling", {"row_count": row_count})
    for row_count in (40,) if is_tiny else get_default_run_row_counts(on_gpu):
        keywords = {"row_count": row_count}
        measurements[f"default-{row_count}"] = Measurement("bench.default_run:measure_default_run", keywords)
    return parts | {name: {name: measurement} for name, measurement in measurements.items()}
