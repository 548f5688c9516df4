"""Measures how the commands' time and memory grow with the row count. A tiny backbone excludes the model's cost."""

import time
from pathlib import Path
from typing import Any

from bench.fill import write_samples
from bench.isolation import use_empty_cache
from bench.job import Job
from bench.runs import run_muap
from bench.sizes import SIZES
from muap_fast.backbones.random_vilt import write_random_vilt


def measure_scaling(job: Job, row_count: int) -> None:
    def time_command(name: str, *arguments: str | Path, **settings: Any) -> None:
        start_time = time.perf_counter()
        peak_gib = run_muap(*arguments, **settings)
        job.record_metrics(seconds={name: time.perf_counter() - start_time}, peak_host_gib={name: peak_gib})

    with use_empty_cache(job) as directory:
        data = directory / "data"
        backbone = directory / "vilt"
        write_samples(data, row_count, (16, 16))
        write_random_vilt(backbone, ["a", "caption", "of"], **SIZES["tiny"].vilt_config | {"image_size": 16})
        settings = {"data": data, "backbone": backbone, "prompt_layers": 1, "max_steps": 1, "val_fraction": 0}
        for cache_state in ("cold", "warm"):
            time_command(f"start, {cache_state} cache", "train", output=directory / cache_state, **settings)
        time_command("predict", "predict", directory / "warm", data=data / "train.csv", output=directory / "out.csv")
