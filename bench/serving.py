"""Measures `muap serve` under concurrent clients, against FastAPI around transformers."""

import base64
import csv
import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from bench import ROOT
from bench.job import Job
from bench.parts import BATCHED_SERVER_BASELINE, CLIENT_COUNTS, SERVER_BASELINE, get_server_variant_name
from bench.runs import LARGE_IMAGE_SIZE, save_random_probe
from bench.timing import measure_interleaved, record_rates
from bench.workloads import ensure_backbone_directory, ensure_data_directory

DISTINCT_REQUEST_COUNT = 32
TIMEOUT_SECONDS = 300
# By size: the requests of one round for each of `CLIENT_COUNTS`.
REQUEST_COUNTS = {"gpu": (100, 640), "cpu": (6, 32), "tiny": (2, 32)}


def read_requests(table_path: Path) -> list[bytes]:
    """Returns a JSON body with one sample for each row."""
    bodies = []
    for row in csv.DictReader(table_path.read_text().splitlines()):
        image = base64.b64encode(table_path.with_name(row["image"]).read_bytes()).decode()
        bodies.append(json.dumps({"samples": [{"text": row["text"], "image": image}]}).encode())
    return bodies


@contextmanager
def start_server(*module_and_arguments: str | Path) -> Iterator[int]:
    """Yields the port of a new server process, once it has loaded its model."""
    command = [sys.executable, "-m", *map(str, module_and_arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            matches = (re.match(r"Serving at http://[\d.]+:(\d+)", line) for line in process.stdout or ())
            match = next(filter(None, matches), None)
            if match is None:
                raise subprocess.CalledProcessError(process.wait(), command)
            yield int(match[1])
        finally:
            process.terminate()


def send_requests(port: int, bodies: Sequence[bytes]) -> list[tuple[float, dict[str, Any]]]:
    """Sends `bodies` in turn on one connection. Returns each one's latency in seconds, and its prediction."""
    results = []
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        for body in bodies:
            start_time = time.perf_counter()
            connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {content[:200]!r}")
            results.append((time.perf_counter() - start_time, json.loads(content)["predictions"][0]))
    return results


def _measure_clients(job: Job, ports: dict[str, int], bodies: list[bytes], client_count: int) -> None:
    """Each client sends its next request when it has the answer to the last."""
    latencies: dict[str, list[float]] = defaultdict(list)

    def run_round(name: str, port: int, _round_index: int) -> float:
        with ThreadPoolExecutor(client_count) as pool:
            shares = [bodies[index::client_count] for index in range(client_count)]
            for results in pool.map(partial(send_requests, port), shares):
                latencies[name] += [latency for latency, _ in results]
        return len(bodies)

    names = {get_server_variant_name(name, client_count): port for name, port in ports.items()}
    variants = {name: partial(run_round, name, port) for name, port in names.items()}
    if job.size_name == "gpu":  # A CUDA graph is captured when a batch's shape recurs.
        for variant in variants.values():
            variant(0)
        latencies.clear()
    for rates in measure_interleaved(job, variants, job.size.round_count):
        record_rates(job, rates)
    for name, values in latencies.items():
        median, tail = np.percentile(values, [50, 95]).tolist()
        job.record_metrics(one_sample_seconds={f"{name}, median": median, f"{name}, 95th percentile": tail})


def measure_serving(job: Job) -> None:
    """Every server is a process that serves one SigLIP probe. A request has a text and a JPEG file."""
    backbone = ensure_backbone_directory(job, "siglip")
    run = save_random_probe(job)
    table_path = ensure_data_directory(job, "siglip", (DISTINCT_REQUEST_COUNT,), LARGE_IMAGE_SIZE) / "train.csv"
    bodies = read_requests(table_path)
    commands: dict[str, tuple[str | Path, ...]] = {
        "engine": ("muap_fast", "serve", run, "--port", "0"),
        SERVER_BASELINE: ("bench.baselines.http_server", "unbatched", backbone, run),
    }
    if job.size_name != "cpu":  # On a CPU, this would only double the baselines' time.
        commands[BATCHED_SERVER_BASELINE] = ("bench.baselines.http_server", "batched", backbone, run)
    with ExitStack() as stack:
        ports = {name: stack.enter_context(start_server(*command)) for name, command in commands.items()}
        probabilities = {
            name: np.array([row["p_0"] for _, row in send_requests(port, bodies[:3])]) for name, port in ports.items()
        }
        expected = probabilities.pop("engine")
        job.record_metrics(
            probability_error={name: float(np.abs(actual - expected).max()) for name, actual in probabilities.items()}
        )
        for client_count, request_count in zip(CLIENT_COUNTS, REQUEST_COUNTS[job.size_name], strict=True):
            _measure_clients(job, ports, list(islice(cycle(bodies), request_count)), client_count)
