"""Measures this device, and merges the metrics into its results file. Needs no network."""

import argparse
import platform
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from bench import RESULTS_DIRECTORY, ROOT
from bench.isolation import run_isolated
from bench.job import Job
from bench.parts import Part, build_parts
from bench.provenance import get_commit, strip_directories
from muap_fast.storage.files import read_json_object, write_json

GPU_TIMEOUT_MINUTES = 7.75  # for each part
CPU_TIMEOUT_MINUTES = 20.0
PRINTED_SECTIONS = ("samples_per_second", "seconds", "one_sample_seconds", "peak_gib", "test_accuracy")


def _get_processor_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    return match[1] if match else platform.machine()


def describe_device() -> dict[str, Any]:
    import torch

    from muap_fast.training.environment import get_library_versions

    on_gpu = torch.cuda.is_available()
    thread_count = torch.get_num_threads()
    threads = "1 thread" if thread_count == 1 else f"{thread_count} threads"
    # Virtual machines report one name for different processors, so the instruction set is part of the description.
    cpu = f"{_get_processor_name()} with {torch.backends.cpu.get_cpu_capability()}, {threads}"
    name = torch.cuda.get_device_name() if on_gpu else cpu
    return {"device": name, "on_gpu": on_gpu, "cpu": cpu, "versions": get_library_versions()}


class ResultsFile:
    """One device's results. Saving a measurement replaces only the entry of the same name."""

    def __init__(self, path: Path, device: dict[str, Any], job: Job, commit: str | None) -> None:
        self.path = path
        self._scratch_directory = job.directory
        self._provenance = {"date": date.today().isoformat(), "commit": commit, "versions": device["versions"]}
        identity = {"device": device["device"], "size": job.size_name}
        stored = read_json_object(path) if path.exists() else identity
        if any(stored.get(key) != value for key, value in identity.items()):
            raise SystemExit(f"{path} holds the results of another device or size: pass another --output")
        self.entries: dict[str, Any] = stored.get("measurements", {})
        self._header = device | identity
        path.parent.mkdir(parents=True, exist_ok=True)

    def save_entry(self, name: str, entry: dict[str, Any]) -> None:
        self.entries[name] = strip_directories(entry | self._provenance, self._scratch_directory, ROOT)
        write_json(self.path, self._header | {"measurements": dict(sorted(self.entries.items()))})


def _print_entry(name: str, entry: dict[str, Any]) -> None:
    metrics = entry["figures"]
    print(f"{name}: {entry['status']} after {entry['seconds']:.0f} s")
    for section in PRINTED_SECTIONS:
        for variant, value in metrics.get(section, {}).items():
            print(f"  {variant}: {value:,.5g} {section.replace('_', ' ')}")
    for baseline, speedup in metrics.get("speedup", {}).get("engine", {}).items():
        print(f"  engine against {baseline}: {speedup:.2f} times")
    for variant, breakdown in metrics.get("breakdown", {}).items():
        durations = ", ".join(f"{key} {1000 * breakdown[key]:.1f} ms" for key in ("step", "kernels", "host"))
        print(f"  {variant}: {durations}, idle {breakdown['idle_share']:.0%}")
    for variant, error in metrics.get("errors", {}).items():
        print(f"  {variant} failed: {error.strip()[-200:]}")
    sys.stdout.flush()


def run_part(job: Job, part: Part, results: ResultsFile, timeout_seconds: float, start_time: float) -> None:
    """Runs the measurements of `part`, which must end `timeout_seconds` after `start_time`.

    A measurement may use all the remaining time, except for half an equal share for each measurement after it.
    """
    half_share_seconds = timeout_seconds / len(part) / 2
    for index, (name, measurement) in enumerate(part.items()):
        reserved_seconds = (len(part) - 1 - index) * half_share_seconds
        remaining_seconds = start_time + timeout_seconds - time.monotonic()
        run_isolated(job, measurement, remaining_seconds - reserved_seconds, partial(results.save_entry, name))
        _print_entry(name, results.entries[name])


def _resolve_if_path(name: str) -> str:
    """Makes an existing path absolute, because measurements have another working directory. A hub id is unchanged."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step"], help="parts, single measurements, or all (default: step)")
    parser.add_argument("--list", action="store_true", help="list this device's parts and their measurements")
    parser.add_argument("--output", type=Path, help="the JSON file (default: this device's, in bench/results)")
    parser.add_argument(
        "--minutes", type=float, help=f"a part's timeout ({GPU_TIMEOUT_MINUTES}; {CPU_TIMEOUT_MINUTES:g} on a CPU)"
    )
    parser.add_argument("--scratch", type=Path, help="keep generated data and compiled code here for later commands")
    parser.add_argument("--commit", help="the commit to record (default: the checkout's)")
    parser.add_argument("--data", type=_resolve_if_path, help="the probe's data set (default: a generated one)")
    parser.add_argument(
        "--backbone", type=_resolve_if_path, help="the probe's SigLIP: a directory, or a hub id already downloaded"
    )
    parser.add_argument("--tiny", action="store_true", help="test the benchmarks on a tiny model; needs --output")
    return parser


def _select_parts(parser: argparse.ArgumentParser, names: list[str], parts: dict[str, Part]) -> list[Part]:
    """Each of `names` is a part or a single measurement. A part takes precedence over a measurement of its name."""
    if names == ["all"]:
        return list(parts.values())
    selectable = {name: {name: measurement} for part in parts.values() for name, measurement in part.items()} | parts
    for name in names:
        if name not in selectable:
            parser.error(f"this device has no part {name}: see --list")
    return [selectable[name] for name in names]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 1 if any measurement did not end with the status `done`."""
    start_time = time.monotonic()
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    if arguments.tiny and not (arguments.output or arguments.list):
        parser.error("--tiny needs --output, because its metrics don't belong in bench/results")

    device = describe_device()
    size_name = "gpu" if device["on_gpu"] else "cpu"
    if arguments.tiny:
        size_name = "tiny"
    parts = build_parts(device["on_gpu"], size_name, arguments.data, arguments.backbone)
    if arguments.list:
        for name, part in parts.items():
            print(f"{name}: {'; '.join(part)}")
        return 0
    selected_parts = _select_parts(parser, arguments.parts, parts)
    selected_names = [name for part in selected_parts for name in part]
    if (arguments.data or arguments.backbone) and "probe" not in selected_names:
        parser.error("--data and --backbone are for the part probe")

    timeout_minutes = arguments.minutes or (GPU_TIMEOUT_MINUTES if device["on_gpu"] else CPU_TIMEOUT_MINUTES)
    device_slug = re.sub(r"[^a-z0-9]+", "-", device["device"].lower())
    results_path = arguments.output or RESULTS_DIRECTORY / f"{device_slug}.json"
    with ExitStack() as stack:
        scratch_directory = arguments.scratch or stack.enter_context(tempfile.TemporaryDirectory(prefix="muap-"))
        job = Job(size_name, Path(scratch_directory, size_name).resolve())
        job.directory.mkdir(parents=True, exist_ok=True)
        results = ResultsFile(results_path, device, job, arguments.commit or get_commit(ROOT))
        for part in selected_parts:
            run_part(job, part, results, 60 * timeout_minutes, start_time)
            start_time = time.monotonic()
    print(f"Results: {results_path}")
    return 0 if all(results.entries[name]["status"] == "done" for name in selected_names) else 1


if __name__ == "__main__":
    # SystemExit unwinds the stack, so `run_isolated` kills the worker process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    sys.exit(main())
