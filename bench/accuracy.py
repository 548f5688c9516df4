"""Trains each variant on each data set at 70% missing, over several seeds, and tabulates the test scores.

`make accuracy` builds the default data sets first. Finished runs are skipped, and interrupted runs resume.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import pyarrow.parquet as pq

import muap_fast
from muap_fast.artifacts.run_directory import RELOCATABLE_SETTINGS, load_resume_settings
from muap_fast.artifacts.stored_metrics import load_metrics
from muap_fast.config.changes import describe_changes, find_conflicting_overrides
from muap_fast.config.training import PERFORMANCE_SETTINGS, TrainOptions
from muap_fast.errors import ArtifactError, ConfigError, MuapError
from muap_fast.report.comparison import compare_with_baseline
from muap_fast.report.loading import load_study
from muap_fast.report.results import LabeledRun, RunResult, Study
from muap_fast.storage.markdown import format_markdown_table
from muap_fast.sweep.manifest import read_completed_metrics

DEFAULT_DATA = [Path("runs/data", name) for name in ("openmoji", "tabler", "tabler-by-family", "apps", "stamps")]
DEFAULT_VARIANTS = ["fast", "auto", "lora", "muap"]
COMMON_SETTINGS = {"backbone": "google/siglip-base-patch16-224", "missing": "both", "missing_rate": 0.7}
# A run stores its baselines' scores but not their predictions, so a paired interval needs a run of the probe.
REFERENCE_VARIANT = "probe"
FAMILY_COLUMN = "family"
CASE_TITLES = {"complete": "Complete", "text_missing": "Text missing", "image_missing": "Image missing"}
HEADER = (
    "Data",
    "Variant",
    "Selected",
    "All",
    *CASE_TITLES.values(),
    "Probe baseline",
    "Against the probe",
    "Time",
)
NOTES = """\
- Scores are the data's primary metric on the test split in percent, as mean ± standard deviation over seeds {seeds}.
- "Selected" counts the candidates that `--method auto` kept. "Probe baseline" is the probe that the same runs fitted.
- "Against the probe" is the difference from the `probe` row, with the 95% interval of a paired bootstrap.
- Time is the mean wall time of a run's last invocation. It includes filling the cache where that was cold."""


def get_variant_settings(variant: str) -> dict[str, Any]:
    return {"method": "auto", "preset": "fast"} if variant == "fast" else {"method": variant}


def find_data_settings(data_directory: Path) -> dict[str, Any]:
    """Groups the samples by their family if the data has that column, so that folds and resamples keep it whole."""
    settings: dict[str, Any] = {"data": data_directory}
    table_path = data_directory / "train.parquet"
    if table_path.exists() and FAMILY_COLUMN in pq.read_schema(table_path).names:
        settings["group_column"] = FAMILY_COLUMN
    return settings


def train_each_seed(
    variant_directory: Path, settings: Mapping[str, Any], seeds: Sequence[int]
) -> dict[Path, Mapping[str, Any]]:
    """Returns the metrics of each seed's run, by its directory, which is `variant_directory` with a suffix."""
    directories = {seed: variant_directory.with_name(f"{variant_directory.name}-seed{seed}") for seed in seeds}
    return {path: train_unless_finished(path, {**settings, "seed": seed}) for seed, path in directories.items()}


def train_unless_finished(run_directory: Path, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the run's metrics."""
    if read_completed_metrics(run_directory) is None:
        muap_fast.train(**settings, output=run_directory, resume=True)
    else:
        requested = TrainOptions.validate_individually(settings)
        if Path(requested["backbone"]).is_dir():  # A run stores a hub id as it is, and a directory as an absolute path.
            requested["backbone"] = str(Path(requested["backbone"]).resolve())
        ignored = {*RELOCATABLE_SETTINGS, *PERFORMANCE_SETTINGS} - {"backbone"}
        if conflicts := find_conflicting_overrides(load_resume_settings(run_directory), requested, ignored):
            raise ConfigError(f"{run_directory} has other settings ({describe_changes(conflicts)}): change --output")
    return load_metrics(run_directory)


def load_tested_run(run_directory: Path) -> RunResult:
    run = load_study(run_directory).only_run
    if run is None or "test" not in run.metrics:
        raise ArtifactError(f"{run_directory} has no test scores: it needs all its steps and a labeled test split")
    return run


def format_scores(seed_scores: Sequence[Mapping[str, Any]], metric: str) -> str:
    """Returns "" unless each seed has a value of `metric`, which an empty case and an omitted baseline lack."""
    if any(scores.get(metric) is None for scores in seed_scores):
        return ""
    percentages = [100 * scores[metric] for scores in seed_scores]
    if len(percentages) == 1:
        return f"{percentages[0]:.1f}"
    return f"{mean(percentages):.1f} ± {stdev(percentages):.1f}"


def format_selected_candidates(runs: Sequence[RunResult]) -> str:
    counts = Counter(entry["name"] for run in runs for entry in run.metrics.get("leaderboard", ()) if entry["selected"])
    return ", ".join(f"{name} ({count})" for name, count in counts.most_common())


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


def format_differences(runs_by_variant: Mapping[str, Sequence[RunResult]]) -> dict[str, str]:
    """Returns each variant's paired difference from `REFERENCE_VARIANT`, in points."""
    labeled_runs = [LabeledRun({"variant": variant}, run) for variant, runs in runs_by_variant.items() for run in runs]
    if len(runs_by_variant) == 1:
        return {}
    comparison = compare_with_baseline(Study("accuracy", labeled_runs, {}, []), REFERENCE_VARIANT)
    for notice in comparison.notices:
        print(notice)
    cells = {}
    for entry in comparison.table.entries if comparison.table else ():
        assert entry.interval is not None
        low, high = entry.interval
        cells[entry.labels["variant"]] = f"{entry.mean:+z.1f} [{low:+z.1f}, {high:+z.1f}]"
    return cells


def build_rows(data_name: str, runs_by_variant: Mapping[str, Sequence[RunResult]]) -> list[list[str]]:
    differences = format_differences(runs_by_variant)
    rows = []
    for variant, runs in runs_by_variant.items():
        probe_scores = [run.metrics.get("baselines", {}).get("probe", {}).get("test", {}) for run in runs]
        metric = runs[0].primary_metric
        rows.append(
            [
                f"{data_name}, {metric}",
                variant,
                format_selected_candidates(runs),
                format_scores([run.scores for run in runs], metric),
                *(format_scores([run.scores["by_case"][case] for run in runs], metric) for case in CASE_TITLES),
                format_scores(probe_scores, metric),
                differences.get(variant, ""),
                format_duration(mean(run.metrics["seconds"] for run in runs)),
            ]
        )
    return rows


def run_benchmark(
    data_directories: Sequence[Path],
    variants: Sequence[str],
    seeds: Sequence[int],
    overrides: Mapping[str, Any],
    output_directory: Path,
) -> str:
    """Returns the table as Markdown. It is also written to accuracy.md after each data set."""
    rows = []
    markdown = ""
    for data_directory in data_directories:
        data_name = data_directory.resolve().name
        data_settings = COMMON_SETTINGS | find_data_settings(data_directory) | dict(overrides)
        runs_by_variant: dict[str, list[RunResult]] = {variant: [] for variant in (REFERENCE_VARIANT, *variants)}
        for variant, runs in runs_by_variant.items():
            settings = data_settings | get_variant_settings(variant)
            for run_directory in train_each_seed(output_directory / data_name / variant, settings, seeds):
                run = load_tested_run(run_directory)
                print(f"{run_directory}: {format_scores([run.scores], run.primary_metric)}", flush=True)
                runs.append(run)
        rows += build_rows(data_name, runs_by_variant)
        table = format_markdown_table(HEADER, rows, label_column_count=3)
        markdown = f"{table}\n\n{NOTES.format(seeds=', '.join(map(str, seeds)))}\n"
        (output_directory / "accuracy.md").write_text(markdown, encoding="utf-8")
    return markdown


def parse_setting(argument: str) -> tuple[str, Any]:
    """Parses NAME=VALUE. The value is JSON, or else a string."""
    name, separator, value = argument.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {argument!r}")
    with suppress(ValueError):
        value = json.loads(value)
    return name.replace("-", "_"), value


def add_run_arguments(parser: argparse.ArgumentParser, default_output: Path) -> None:
    parser.add_argument(
        "--data", nargs="+", type=Path, default=DEFAULT_DATA, help="directories with a table for each split"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        type=parse_setting,
        default=[],
        metavar="NAME=VALUE",
        help="settings of every run, such as precision=bf16 or backbone=DIR",
    )
    parser.add_argument("--output", type=Path, default=default_output, help="default: %(default)s")


def parse_run_arguments(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = parser.parse_args(argv)
    for directory in arguments.data:
        if not directory.is_dir():
            parser.error(f"{directory} is not a directory (`make data` builds the default data sets)")
    if len({directory.resolve().name for directory in arguments.data}) < len(arguments.data):
        parser.error("the --data directories need distinct names, which their runs are stored under")
    arguments.seeds = sorted(set(arguments.seeds))
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument(
        "--variants",
        nargs="+",
        default=DEFAULT_VARIANTS,
        help=f"values of --method, or fast for --preset fast; the probe always runs (default: {DEFAULT_VARIANTS})",
    )
    add_run_arguments(parser, Path("runs/accuracy"))
    arguments = parse_run_arguments(parser, argv)
    try:
        print(run_benchmark(arguments.data, arguments.variants, arguments.seeds, dict(arguments.set), arguments.output))
    except MuapError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
