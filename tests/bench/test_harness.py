"""The benchmarks' process isolation, interleaved timing and catalog of measurements."""

import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import time
from functools import partial

import pytest

from bench import gpu_report, targets
from bench.job import Job
from bench.parts import Measurement, build_parts
from bench.timing import measure_interleaved, record_rates
from muap_fast.model.methods import PromptMethod

DEVICE = {"device": "a device", "versions": {"torch": "1"}}
FAKE_MEASUREMENT_SOURCE = """
import os, time

def run_measurement(job, expression):
    job.record_metrics(seconds={"early": 1.0}, cache={"at": os.environ["MUAP_CACHE"]})
    eval(expression)
"""
INDUCTOR_CHECK_SOURCE = """
from concurrent.futures import ThreadPoolExecutor
import torch
from torch._inductor import config

def test_config():
    is_enabled = ThreadPoolExecutor().submit(lambda: config.triton.coalesce_tiling_analysis).result()
    assert is_enabled is not torch.__version__.startswith("2.11.")
"""


def test_failure_crash_and_timeout_keep_partial_metrics_and_other_measurements(tmp_path, monkeypatch):
    (tmp_path / "fake_measurement.py").write_text(FAKE_MEASUREMENT_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    job = Job("tiny", tmp_path)
    results_path = tmp_path / "results.json"

    def run_part(timeout_seconds, **expression_by_name):
        part = {
            name: Measurement("fake_measurement:run_measurement", {"expression": expression})
            for name, expression in expression_by_name.items()
        }
        results = gpu_report.ResultsFile(results_path, DEVICE, job, "abc")
        gpu_report.run_part(job, part, results, timeout_seconds, time.monotonic())

    # Each measurement is named after the status that it must end with.
    run_part(600, failed="__import__('statistics').mean([])", crashed="os._exit(9)", done="None")
    run_part(0.5, cut="time.sleep(600)")
    entries = json.loads(results_path.read_text())["measurements"]
    assert entries.keys() == {"failed", "crashed", "done", "cut"}
    for name, entry in entries.items():
        assert (entry["status"], entry["commit"]) == (name, "abc")
    for name in ("failed", "crashed", "done"):
        assert entries[name]["figures"]["seconds"] == {"early": 1.0}
    for trace in (entries["failed"]["log"], entries["failed"]["figures"]["tracebacks"]["the measurement"]):
        assert re.findall(r'File "(.+)"', trace)[-3:] == ["fake_measurement.py", "<string>", "statistics.py"]
        assert 'File "bench/worker.py"' in trace
        assert "StatisticsError" in trace
    assert entries["done"]["figures"]["cache"] == {"at": "muap_cache"}
    with pytest.raises(SystemExit, match="another device"):
        gpu_report.ResultsFile(results_path, DEVICE | {"device": "another"}, job, None)


def test_variants_are_interleaved_and_failed_variant_is_dropped(job):
    calls = []

    def run_variant(name, round_index):
        calls.append((name, round_index))
        if name == "bad" and round_index > 0:
            raise RuntimeError("injected failure")
        return 1

    variants = {name: partial(run_variant, name) for name in ("good", "bad")}
    *_, rates = measure_interleaved(job, variants, round_count=3)
    assert calls == [("good", 0), ("bad", 0), ("good", 1), ("bad", 1), ("good", 2)]
    assert list(rates) == ["good"]
    assert list(job.metrics["errors"]) == ["bad"]


def test_speedup_is_median_of_paired_rounds(job):
    record_rates(job, {"engine": [2.0, 30.0, 8.0], "baseline": [1.0, 15.0, 2.0]})
    assert job.metrics["speedup"] == {"engine": {"baseline": 2.0}}
    assert job.metrics["samples_per_second"] == {"engine": 8.0, "baseline": 2.0}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_every_target_has_a_measurement(on_gpu):
    all_targets = list(targets.iter_gpu_targets() if on_gpu else targets.iter_cpu_targets())
    all_targets += targets.iter_siglip_targets(on_gpu)
    for row in (targets.get_gpu_comparisons() if on_gpu else targets.get_cpu_comparisons()).values():
        all_targets += row
    measurement_names = {name for part in build_parts(on_gpu, "cpu").values() for name in part}
    assert {target.path[0] for target in all_targets} <= measurement_names


@pytest.mark.parametrize("size_name", ["cpu", "gpu", "tiny"])
def test_every_measurement_matches_its_function_signature(job, size_name):
    """This covers the measurements that can run only on a GPU."""
    for part in build_parts(size_name == "gpu", size_name).values():
        for measurement in part.values():
            inspect.signature(pkgutil.resolve_name(measurement.function)).bind(job, **measurement.keywords)


def test_every_built_in_method_has_a_measurement():
    """`auto` is exempt, because its optimizer steps are those of `lora`."""
    built_in_names = {name for name, cls in PromptMethod.registry.items() if cls.__module__.startswith("muap_fast")}
    parts = build_parts(False, "tiny")
    all_settings = [*parts["methods"]["methods"].keywords["settings_by_variant"].values()]
    all_settings += [measurement.keywords for name in ("mora", "dcp") for measurement in parts[name].values()]
    assert {settings.get("method", "muap") for settings in all_settings} == built_in_names - {"auto"}


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import bench.worker, check; check.test_config()"], ["-m", "pytest", "-p", "bench.conftest", "check.py"]],
)
def test_inductor_tiling_analysis_is_disabled_only_under_torch_2_11(tmp_path, monkeypatch, arguments):
    (tmp_path / "check.py").write_text(INDUCTOR_CHECK_SOURCE)
    monkeypatch.delenv("TORCHINDUCTOR_COALESCE_TILING_ANALYSIS", raising=False)
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
