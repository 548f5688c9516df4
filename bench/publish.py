"""Updates the tables and the chart of docs/benchmarks/speed.md from bench/results/: `python -m bench.publish`."""

from pathlib import Path

from bench import RESULTS_DIRECTORY, ROOT
from bench.chart import collect_speedups, draw_chart
from bench.tables import render_markdown, render_targets_table
from bench.targets import Results
from muap_fast.storage.files import read_json_object, write_text

PAGE_PATH = ROOT / "docs" / "benchmarks" / "speed.md"
START_MARKER = "<!-- {}: made by python -m bench.publish -->"
END_MARKER = "<!-- end of {} -->"


def read_results(directory: Path) -> list[Results]:
    """Returns the results files in `directory`, GPUs first, without those of the tiny size."""
    device_results = [read_json_object(path) for path in sorted(directory.glob("*.json"))]
    full_size_results = [results for results in device_results if results.get("size") in ("gpu", "cpu")]
    return sorted(full_size_results, key=lambda results: not results["on_gpu"])


def update_page(text: str, device_results: list[Results]) -> str:
    """Returns `text` with new tables between each pair of markers."""
    tables_by_section = {"results": render_markdown(device_results), "targets": render_targets_table()}
    for section, tables in tables_by_section.items():
        start_marker = START_MARKER.format(section)
        prefix = text[: text.index(start_marker)]
        suffix = text[text.index(END_MARKER.format(section)) :]
        text = f"{prefix}{start_marker}\n\n{tables}\n\n{suffix}"
    return text


def publish_results(directory: Path = RESULTS_DIRECTORY, page_path: Path = PAGE_PATH) -> None:
    device_results = read_results(directory)
    write_text(page_path, update_page(page_path.read_text(encoding="utf-8"), device_results))
    draw_chart(collect_speedups(device_results), page_path.with_suffix(".png"))


if __name__ == "__main__":
    publish_results()
