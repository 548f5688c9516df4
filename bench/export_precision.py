"""Measures the size and the speed of an int8 export against those of a float32 one, on the CPU."""

import csv
import tempfile
from functools import partial
from pathlib import Path

import torch

import muap_fast
from bench.job import Job
from bench.runs import SMALL_IMAGE_SIZE, save_random_probe
from bench.timing import measure_interleaved, record_rates
from bench.workloads import ensure_data_directory
from muap_fast.inference.export import predict

SAMPLE_COUNT = 4
ROUND_COUNT = 5


def measure_export_precision(job: Job) -> None:
    """Times one complete sample at a time. The head is zero, since a random one could fail the check of int8."""
    run = save_random_probe(job, classifier_std=0)
    table_path = ensure_data_directory(job, "siglip", (SAMPLE_COUNT,), SMALL_IMAGE_SIZE) / "train.csv"
    rows = list(csv.DictReader(table_path.read_text().splitlines()))
    session_options = predict.onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    # The threads of an idle session would otherwise spin while the other session is timed.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")

    def predict_rows(predictor: predict.Predictor, _round_index: int) -> float:
        return sum(len(predictor.predict([row["text"]], [table_path.with_name(row["image"])])) for row in rows)

    variants = {}
    with tempfile.TemporaryDirectory(dir=job.directory) as scratch_directory:
        for name, directory in {
            "engine, int8": muap_fast.export(run, Path(scratch_directory, "int8"), precision="int8", val=table_path),
            "fp32": muap_fast.export(run, Path(scratch_directory, "fp32")),
        }.items():
            job.record_metrics(megabytes={name: sum(path.stat().st_size for path in directory.glob("model.*")) / 1e6})
            variants[name] = partial(predict_rows, predict.Predictor(directory, sess_options=session_options))
            variants[name](0)
        for rates in measure_interleaved(job, variants, ROUND_COUNT):
            record_rates(job, rates)
