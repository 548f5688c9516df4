"""Measures the start-up of `muap train` and `muap predict`: with every cache empty, and then with them full."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import muap_fast
from bench.isolation import get_cache_environment
from bench.job import Job
from bench.runs import MAX_PROCESS_ROUND_COUNT, run_muap, save_random_adapter
from bench.timing import record_durations
from bench.workloads import build_loader, ensure_data_directory, get_model_settings
from muap_fast.config.presets import RECIPES
from muap_fast.storage.run_files import LOG
from muap_fast.training.resource_cache import ResourceCache


def measure_startup(job: Job) -> None:
    """Uses Hateful Memes' settings on a few batches of samples, so that compiling and tuning dominate a cold start."""
    size = job.size
    settings = RECIPES["hateful_memes"] | get_model_settings(job, "memes")
    settings |= {
        "data": ensure_data_directory(job, "memes", (size.batch_size * size.batch_count,)),
        "batch_size": size.batch_size,
        "max_steps": 1,
        "val_fraction": 0,
    }

    def time_first_step(output_directory: Path) -> float:
        start_time = time.time()
        run_muap("train", output=output_directory, **settings)
        # The log's only line is written when the device has finished the step.
        return (output_directory / LOG).stat().st_mtime - start_time

    with (
        tempfile.TemporaryDirectory(dir=job.directory) as directory,
        mock.patch.dict(os.environ, get_cache_environment(Path(directory))),
    ):
        job.record_metrics(seconds={"the first time": time_first_step(Path(directory, "cold"))})
        round_count = min(size.round_count, MAX_PROCESS_ROUND_COUNT)
        durations = [time_first_step(Path(directory, f"warm-{index}")) for index in range(round_count)]
        job.record_metrics(seconds={"after that": median(durations)})


def measure_prediction_startup(job: Job) -> None:
    """Times `muap predict` on one row, beside importing torch and the same prediction in a running process."""
    adapter_directory = save_random_adapter(job, build_loader(job, ResourceCache(), "siglip"))
    table_path = ensure_data_directory(job, "siglip", (1,)) / "train.csv"
    predictor = muap_fast.load(adapter_directory)
    predictor.predict(data=table_path)
    backbone_name = predictor.model.backbone.identity.name  # An empty cache has no record of the adapter's backbone.

    with tempfile.TemporaryDirectory(dir=job.directory) as directory, mock.patch.dict(os.environ, MUAP_CACHE=directory):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode, as torch does.
        output_path = Path(directory, "predictions.csv")

        def run_command(_round_index: int) -> None:
            run_muap("predict", adapter_directory, data=table_path, output=output_path, backbone=backbone_name)

        record_durations(job, "seconds", {"command line, empty cache": run_command}, round_count=1)
        actions = {
            "importing torch": lambda _: subprocess.check_call([sys.executable, "-c", "import torch"]),
            "command line": run_command,
            "Python": lambda _: predictor.predict_file(table_path, output_path),
        }
        record_durations(job, "seconds", actions, job.size.round_count)
