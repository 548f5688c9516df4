"""Compares LoRA's settings, and the candidates of `--method auto`, at 70% missing. No test split is read."""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from bench.accuracy import (
    COMMON_SETTINGS,
    add_run_arguments,
    find_data_settings,
    format_duration,
    parse_run_arguments,
    parse_setting,
    train_each_seed,
)
from muap_fast.errors import MuapError
from muap_fast.storage.markdown import format_markdown_table

LORA_CHANGES = ("lr=3e-4", "lr=3e-3", "lora_rank=4,lora_alpha=4", "epochs=4", "lora_layers=1", "lora_layers=6")
DEFAULT_VARIANTS = [
    "preset=fast",
    "method=lora",
    *(f"method=lora,{change}" for change in LORA_CHANGES),
]
HEADER = ("Data", "Settings", "Validation score", "Validation loss", "The probe's score", "Its loss", "Training time")
LEADERBOARD_HEADER = ("Data", "Candidate", "Held-out score", "Samples")


def get_data_settings(data_directory: Path) -> dict[str, Any]:
    """Names the training and validation tables, instead of the directory that has the test split too."""
    settings = find_data_settings(data_directory)
    del settings["data"]
    for split_name in ("train", "val"):
        paths = list(data_directory.glob(f"{split_name}.*"))
        if len(paths) != 1:
            raise MuapError(f"{data_directory} must have one table named {split_name}, but has {len(paths)}")
        settings[split_name] = paths[0]
    return settings


def format_means(seed_scores: Sequence[Mapping[str, Any]], metric: str) -> list[str]:
    """Returns the mean of `metric` in percent, and the mean loss."""
    score, loss = (mean(scores[key] for scores in seed_scores) for key in (metric, "loss"))
    return [f"{100 * score:.1f}", f"{loss:.3f}"]


def build_leaderboard_rows(data_name: str, seed_metrics: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    entries_by_name = defaultdict(list)
    for metrics in seed_metrics:
        for entry in metrics.get("leaderboard", ()):
            entries_by_name[entry["name"]].append(entry)
    return [
        [data_name, name, f"{100 * mean(entry['score'] for entry in entries):.1f}", f"{entries[0]['samples']:,}"]
        for name, entries in entries_by_name.items()
    ]


def run_comparison(
    data_directories: Sequence[Path],
    variants: Sequence[str],
    seeds: Sequence[int],
    overrides: Mapping[str, Any],
    output_directory: Path,
) -> str:
    """Returns two Markdown tables of means over `seeds`."""
    rows = []
    leaderboard_rows = []
    for data_directory in data_directories:
        data_name = data_directory.resolve().name
        data_settings = COMMON_SETTINGS | get_data_settings(data_directory) | dict(overrides)
        for variant in variants:
            settings = data_settings | dict(map(parse_setting, variant.split(",")))
            seed_metrics = list(train_each_seed(output_directory / data_name / variant, settings, seeds).values())
            metric = seed_metrics[0]["metric"]
            cells = format_means([metrics["val"] for metrics in seed_metrics], metric)
            probe_scores = [metrics.get("baselines", {}).get("probe", {}).get("val") for metrics in seed_metrics]
            cells += format_means(probe_scores, metric) if all(probe_scores) else ["", ""]
            seconds = mean(metrics["training_seconds"] for metrics in seed_metrics)
            rows.append([data_name, variant, *cells, format_duration(seconds)])
            print(*rows[-1], sep=" | ", flush=True)
            leaderboard_rows += build_leaderboard_rows(data_name, seed_metrics)
    tables = ((HEADER, rows), (LEADERBOARD_HEADER, leaderboard_rows))
    return "\n\n".join(format_markdown_table(header, body, label_column_count=2) for header, body in tables if body)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tuning", description=__doc__)
    parser.add_argument(
        "--variants", nargs="+", default=DEFAULT_VARIANTS, help="each is NAME=VALUE,… (default: %(default)s)"
    )
    add_run_arguments(parser, Path("runs/tuning"))
    arguments = parse_run_arguments(parser, argv)
    try:
        print(
            run_comparison(arguments.data, arguments.variants, arguments.seeds, dict(arguments.set), arguments.output)
        )
    except (MuapError, argparse.ArgumentTypeError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
