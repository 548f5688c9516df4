"""Measures `muap train` with its defaults, from JPEG files and an empty cache to a saved adapter."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import ROOT
from bench.isolation import use_empty_cache
from bench.job import Job
from bench.parts import PEFT_SCRIPT_BASELINE
from bench.runs import run_muap
from bench.timing import record_durations
from bench.workloads import ensure_backbone_directory, ensure_data_directory
from muap_fast.cache.directory import clear_stores
from muap_fast.storage.files import read_json_object

BASELINE_SCRIPT = ROOT / "bench" / "baselines" / "default_run.py"
CLASS_COUNT = 10
HELD_OUT_DIVISOR = 10  # The validation and test splits each have this fraction of the rows.


def measure_default_run(job: Job, row_count: int) -> None:
    """Times each side once as a new process, including its imports.

    On a GPU the engine runs twice, so that one run compiles and tunes the kernels and the other does not.
    """
    held_out_count = row_count // HELD_OUT_DIVISOR
    sample_counts = (row_count - 2 * held_out_count, held_out_count, held_out_count)
    data = ensure_data_directory(job, "siglip", sample_counts, class_count=CLASS_COUNT)
    backbone = ensure_backbone_directory(job, "siglip")

    def run_engine(output: Path) -> None:
        clear_stores()
        run_muap("train", data=data, backbone=backbone, output=output)

    def run_baseline(output: Path) -> None:
        subprocess.run([sys.executable, "-P", BASELINE_SCRIPT, data, backbone, output], check=True)

    def run_and_record_accuracy(name: str, run: Callable[[Path], None], _round_index: int) -> None:
        with tempfile.TemporaryDirectory(dir=job.directory) as directory:
            run(Path(directory, "run"))
            metrics = read_json_object(Path(directory, "run", "metrics.json"))
        job.record_metrics(test_accuracy={name: metrics["test"]["accuracy"]})

    runs: dict[str, Callable[[Path], None]] = {"engine, the first time": run_engine} if job.size_name == "gpu" else {}
    runs |= {"engine": run_engine, PEFT_SCRIPT_BASELINE: run_baseline}
    with use_empty_cache(job):
        for name, run in runs.items():
            record_durations(job, "seconds", {name: partial(run_and_record_accuracy, name, run)}, round_count=1)
    seconds = job.metrics["seconds"]
    if seconds.keys() == runs.keys():  # No run failed.
        job.record_metrics(
            speedup={"engine": {PEFT_SCRIPT_BASELINE: seconds[PEFT_SCRIPT_BASELINE] / seconds["engine"]}}
        )
