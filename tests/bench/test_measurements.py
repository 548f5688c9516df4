"""Runs the measurements at the tiny size, and checks that they produce the metrics that the tables read."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import muap_fast
from bench import fp8_cosine, gpu_report, startup
from bench.default_run import BASELINE_SCRIPT
from bench.parts import MA_VARIANT, METHOD_VARIANTS, PEFT_SCRIPT_BASELINE, TORCH_GEMM_VARIANT, build_parts
from bench.tables import render_markdown
from bench.targets import get_cpu_comparisons, get_gpu_comparisons, iter_gpu_targets, iter_siglip_targets
from bench.workloads import ensure_backbone_directory, ensure_data_directory
from muap_fast.storage.run_files import LOG
from muap_kernels import ops
from muap_kernels.dispatch.operation import Operation
from tests.support import tiny

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="on a GPU these would tune every kernel; run bench.gpu_report there instead"
)


def run_measurement(job, part_name, name, on_gpu=False):
    """Runs a measurement of the CPU's or the GPU's catalog in this process. Returns it as a results file has it."""
    measurement = build_parts(on_gpu, "tiny")[part_name][name]
    pkgutil.resolve_name(measurement.function)(job, **measurement.keywords)
    assert "errors" not in job.metrics
    return {"measurements": {name: {"figures": job.metrics}}}


def get_target_values(targets, results):
    """Returns the value of each of `targets` that belongs to a measurement in `results`."""
    return [target.get_value(results) for target in targets if target.path[0] in results["measurements"]]


def list_operation_names():
    modules = [pkgutil.resolve_name(module.name) for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")]
    return {value.name for module in modules for value in vars(module).values() if isinstance(value, Operation)}


def test_cpu_step_fills_its_table_rows(job):
    results = run_measurement(job, "step", "step/memes")
    for row_label in ("memes", "memes, on torch's GEMM"):
        assert all(target.get_value(results) for target in get_cpu_comparisons()[row_label])
    assert "onednn" not in job.metrics["plan"][TORCH_GEMM_VARIANT].values()


def test_gpu_comparison_fills_its_table_row(job):
    results = run_measurement(job, "memes", "compare/memes/cross", on_gpu=True)
    assert all(target.get_value(results) > 0 for target in get_gpu_comparisons()["memes, cross"])
    assert set(job.metrics["loss_error"]) == {"published", "compiled", "sorted", "packed"}


@pytest.mark.parametrize(("on_gpu", "baseline_count"), [(False, 2), (True, 4)])
def test_siglip_step_fills_its_table(job, on_gpu, baseline_count):
    values = get_target_values(iter_siglip_targets(on_gpu), run_measurement(job, "siglip", "compare/siglip", on_gpu))
    assert len(job.metrics["loss_error"]) == baseline_count
    assert len(values) == 2 + baseline_count
    assert min(values) > 0


def test_probe_command_uses_data_and_backbone_arguments(job, tmp_path, monkeypatch):
    data = ensure_data_directory(job, "siglip", (12, 5, 6))
    backbone = ensure_backbone_directory(job, "siglip")
    monkeypatch.chdir(job.directory)
    flags = ["--tiny", "--output", str(tmp_path / "results.json"), "--data", data.name, "--backbone", backbone.name]
    with pytest.raises(SystemExit):
        gpu_report.main(["step", *flags])
    assert gpu_report.main(["probe", *flags]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    metrics = results["measurements"]["probe"]["figures"]
    assert metrics["samples"] == {"train": 12, "val": 5, "test": 6}
    assert len(metrics["test_accuracy"]) == 2
    expected_rows = f"| {data.name}, on siglip |\n| The probe against transformers and scikit-learn | "
    assert expected_rows in render_markdown([results])


def test_every_method_has_rate_and_breakdown(job):
    run_measurement(job, "methods", "methods")
    assert list(job.metrics["samples_per_second"]) == list(job.metrics["breakdown"]) == [*METHOD_VARIANTS, MA_VARIANT]


@pytest.mark.parametrize(
    ("part_name", "name"), [("step", "step/memes"), ("options", "options/batch 32"), ("predict", "predict")]
)
def test_gpu_measurement_has_values_for_its_targets(job, part_name, name):
    values = get_target_values(iter_gpu_targets(), run_measurement(job, part_name, name, on_gpu=True))
    assert len(values) == 2
    assert min(values) > 0


def test_startup_is_timed_to_first_step_with_cold_then_warm_caches(job, monkeypatch):
    is_cold_by_run = []

    def train_in_process(_command, output, **settings):
        is_cold = not any(Path(os.environ["MUAP_CACHE"]).iterdir())
        is_cold_by_run.append(is_cold)
        muap_fast.train(output=output, **settings)
        assert len((output / LOG).read_text().splitlines()) == 1
        os.utime(output / LOG, (0, 130 if is_cold else 107))

    monkeypatch.setattr(startup, "run_muap", train_in_process)
    monkeypatch.setattr(startup, "time", SimpleNamespace(time=lambda: 100))
    results = run_measurement(job, "startup", "startup", on_gpu=True)
    assert is_cold_by_run == [True, False]
    assert get_target_values(iter_gpu_targets(), results) == [30, 7]


@pytest.mark.parametrize("name", ["run-untuned", "files-small"])
def test_command_line_and_python_api_are_both_timed(job, name):
    run_measurement(job, name, name)
    assert job.metrics["seconds"].keys() >= {"command line", "Python"}


def test_prediction_backends_are_timed_and_agree(job):
    pytest.importorskip("muap_fast.inference.export.directory", exc_type=ImportError)
    run_measurement(job, "latency", "latency/siglip")
    seconds = job.metrics["seconds"]
    for backend in ("engine", "ONNX"):
        assert 0 < seconds[f"{backend}, loaded"] < seconds[f"{backend}, first answer"]
    assert len(job.metrics["one_sample_seconds"]) == 6
    assert job.metrics["probability_error"]["ONNX"] < 1e-3


def test_servers_are_timed_and_agree(job):
    pytest.importorskip("fastapi")
    results = run_measurement(job, "serve", "serve")
    assert [value > 0 for value in get_target_values(iter_siglip_targets(on_gpu=False), results)] == [True, True]
    assert len(job.metrics["samples_per_second"]) == 6
    assert max(job.metrics["probability_error"].values()) < 1e-4


def test_int8_export_is_timed_and_smaller(job):
    pytest.importorskip("muap_fast.inference.export.directory", exc_type=ImportError)
    results = run_measurement(job, "export-int8", "export-int8")
    assert [value > 0 for value in get_target_values(iter_siglip_targets(on_gpu=False), results)] == [True]
    assert job.metrics["megabytes"]["engine, int8"] < job.metrics["megabytes"]["fp32"]


def test_kernels_command_measures_every_operation(tmp_path):
    results_path = tmp_path / "results.json"
    assert gpu_report.main(["kernels", "--tiny", "--output", str(results_path)]) == 0
    assert list(tmp_path.iterdir()) == [results_path]
    results = json.loads(results_path.read_text())
    assert results["versions"]["torch"]
    metrics = results["measurements"]["kernels/tiny"]["figures"]
    timings = [timing for timing in metrics["passed"].values() if timing["achieved"] > 0]
    operation_names = list_operation_names()
    assert "attention" in operation_names
    for name in operation_names:
        implementations = {timing["contender"] for timing in timings if timing["operation"].startswith(name)}
        assert implementations >= {"engine:torch", "eager", "compiled"}, name
    assert any("interpreted" in reason for reason in metrics["skipped"].values())


def test_fp8_cosine_command_prints_similarity(tiny_data, tmp_path, capsys):
    backbone = tiny.write_backbone(tmp_path, num_hidden_layers=7)
    fp8_cosine.main(["--backbone", str(backbone), "--data", str(tiny_data), "--batch-size", "2", "--batches", "1"])
    assert 0.9 < float(capsys.readouterr().out.split()[-1]) <= 1


def test_default_run_is_compared_with_the_script(job):
    run_measurement(job, "default-40", "default-40")
    assert job.metrics["speedup"]["engine"][PEFT_SCRIPT_BASELINE] > 0
    assert job.metrics["test_accuracy"].keys() == {"engine", PEFT_SCRIPT_BASELINE}


def test_default_run_script_learns_separable_classes(job, tmp_path):
    for split, row_count in (("train", 36), ("val", 6), ("test", 9)):
        lines = ["image,text,label"]
        for index in range(row_count):
            label = index % 3
            Image.new("RGB", (32, 32), ("red", "green", "blue")[label]).save(tmp_path / f"{split}{index}.jpg")
            lines.append(f"{split}{index}.jpg,w{label} w{100 + index},{label}")
        (tmp_path / f"{split}.csv").write_text("\n".join(lines))
    backbone = ensure_backbone_directory(job, "siglip")
    subprocess.run([sys.executable, "-P", BASELINE_SCRIPT, tmp_path, backbone, tmp_path / "run"], check=True)
    assert json.loads((tmp_path / "run" / "metrics.json").read_text()) == {"test": {"accuracy": 1.0}}


def test_encoding_is_compared_with_transformers(job):
    results = run_measurement(job, "encoding", "encoding")
    (speedup,) = get_target_values(iter_siglip_targets(on_gpu=False), results)
    assert speedup > 0
