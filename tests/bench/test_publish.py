import json

import pytest
from PIL import Image

from bench import RESULTS_DIRECTORY
from bench.chart import collect_speedups
from bench.publish import END_MARKER, PAGE_PATH, START_MARKER, publish_results, read_results, update_page


def read_chart_data(page_path):
    with Image.open(page_path.with_suffix(".png")) as chart:
        return json.loads(chart.info["Description"])


def publish_measurements(directory, device, measurements):
    """Publishes the `measurements` of a GPU into a new page. Returns that page's results and its chart's data."""
    defaults = {"status": "done", "commit": "abc1234", "versions": {"torch": "9"}}
    results = {"device": device, "on_gpu": True, "size": "gpu"}
    results["measurements"] = {name: defaults | entry for name, entry in measurements.items()}
    (directory / "gpu.json").write_text(json.dumps(results))
    (directory / "tiny.json").write_text(json.dumps(results | {"device": "a tiny device", "size": "tiny"}))
    page_path = directory / "speed.md"
    sections = [f"{START_MARKER.format(name)}\nstale\n{END_MARKER.format(name)}\n" for name in ("targets", "results")]
    page_path.write_text(f"before\n{''.join(sections)}after\n")

    publish_results(directory, page_path)
    text = page_path.read_text(encoding="utf-8")
    assert text.startswith("before\n")
    assert text.endswith("after\n")
    assert "stale" not in text
    assert "a tiny device" not in text
    return text.partition(START_MARKER.format("results"))[2], read_chart_data(page_path)


def make_kernel_timing(implementation, seconds):
    return {
        "operation": "mlp",
        "contender": implementation,
        "seconds": seconds,
        "achieved": 1 / seconds,
        "ceiling": 800.0,
        "unit": "TFLOP/s",
    }


def test_speed_page_matches_stored_results():
    device_results = read_results(RESULTS_DIRECTORY)
    text = PAGE_PATH.read_text(encoding="utf-8")
    assert text == update_page(text, device_results), "run python -m bench.publish"
    assert read_chart_data(PAGE_PATH) == collect_speedups(device_results), "run python -m bench.publish"


@pytest.mark.parametrize("device", ["NVIDIA H100 PCIe", "NVIDIA H200"])
def test_metrics_show_their_targets_and_unmeasured_rows_are_omitted(tmp_path, device):
    timings = {
        "a": make_kernel_timing("engine:slow", 0.004),
        "b": make_kernel_timing("engine:quick", 0.002),
        "c": make_kernel_timing("eager", 0.003),
    }
    breakdown = {"step": 0.05, "kernels": 0.04, "host": 0.008, "loader": 0.002, "idle_share": 0.2, "host_share": 0.2}
    speedups = {"compiled": 2.5, "packed": 1.2}
    measurements = {
        "compare/memes/head": {"status": "cut", "figures": {"speedup": {"engine": speedups}}},
        "memory/memes": {"figures": {"peak_gib": {"allocated": 13.0}}, "commit": "older12"},
        "kernels/memes/mlp": {"figures": {"passed": timings}},
        "step/memes": {"figures": {"breakdown": {"head fusion": breakdown}}},
    }
    text, chart_data = publish_measurements(tmp_path, device, measurements)
    for expected in (
        "| bf16, batch 256 | Against compiled | Against packed |\n",
        "| memes, head | 2.50× (target 2×) | 1.20×, **missed** (target 1.6×) |\n\n",
        "| 13.0 GiB, **missed** (target at most 9 GiB) |",
        "| 20% (target at most 25%) |",
        "| step/memes: head fusion | 50.0 | 40.0 | 8.00 | 2.00 | 20% |",
        "| mlp, memes | 2.00 (quick) | 500 of 800 TFLOP/s | 3.00 |\n",
        "`compare/memes/head` (cut)",
        "Commit older12; torch 9: `memory/memes`.",
    ):
        assert expected in text
    assert "food" not in text
    assert "Prediction" not in text
    assert chart_data == {device: {"memes": speedups}}


def test_targets_are_omitted_for_other_gpus(tmp_path):
    measurements = {"compare/imdb/head": {"figures": {"speedup": {"engine": {"packed": 1.2}}}}}
    text, _ = publish_measurements(tmp_path, "NVIDIA A100", measurements)
    assert "| imdb, head | 1.20× |" in text
    assert "Commit abc1234; torch 9.\n" in text
