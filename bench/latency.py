"""Measures one prediction at a time, through `muap_fast.load` and through the export's `predict.py`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import muap_fast
from bench import latency_process
from bench.job import Job
from bench.runs import LARGE_IMAGE_SIZE, save_random_adapter
from bench.workloads import build_loader, ensure_data_directory
from muap_fast.training.resource_cache import ResourceCache

REQUEST_COUNT = 9  # for each case


def measure_latency(job: Job, workload: str) -> None:
    """Starts one new process for each backend. Exporting has loaded both backends' files into the page cache."""
    adapter_directory = save_random_adapter(job, build_loader(job, ResourceCache(), workload))
    table_path = ensure_data_directory(job, workload, (REQUEST_COUNT,), LARGE_IMAGE_SIZE) / "train.csv"
    thread_count = torch.get_num_threads()
    probabilities = {}
    with tempfile.TemporaryDirectory(dir=job.directory) as scratch_directory:
        export_directory = muap_fast.export(adapter_directory, Path(scratch_directory))
        for backend, model_directory in {"engine": adapter_directory, "ONNX": export_directory}.items():
            arguments = [backend, str(model_directory), str(table_path), str(thread_count)]
            start_time = time.time()
            output = json.loads(subprocess.check_output([sys.executable, "-m", latency_process.__name__, *arguments]))
            elapsed = {f"{backend}, {event}": end_time - start_time for event, end_time in output["times"].items()}
            latencies = {f"{backend}, {case}": median(values) for case, values in output["latencies"].items()}
            job.record_metrics(seconds=elapsed, one_sample_seconds=latencies)
            probabilities[backend] = np.array(output["probabilities"])
    max_error = np.abs(probabilities["engine"] - probabilities["ONNX"]).max()
    job.record_metrics(probability_error={"ONNX": float(max_error)})
