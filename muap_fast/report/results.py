"""The results of a finished run, and a study, which is the set of runs that one report shows."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from muap_fast.config.data import DatasetOptions, MissingOptions, get_column_names
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.config.training import PERFORMANCE_SETTINGS
from muap_fast.report.published import BENCHMARK_TITLES
from muap_fast.storage.files import parse_json
from muap_fast.storage.run_files import LOG
from muap_fast.sweep.grid import Trial

SELECTION_SUFFIX = "(used for selection)"  # ends the name of a score that is not an estimate
METRIC_TITLES = {"accuracy": "accuracy", "auroc": "AUROC", "f1_macro": "macro F1"}
# The settings that decide which samples and labels a data source gives.
TASK_SETTINGS = ("label_column", "split_column", "unlabelled", "keep_labels", "plots", "missing_tables")

AxisLabels = dict[str, str]  # a run's label on each axis of a report


class VersionAxis(NamedTuple):
    """An axis that separates runs that found different contents at the same path."""

    fingerprint_names: tuple[str, ...]  # the fingerprints of the contents
    setting_names: tuple[str, ...]  # the settings that select the files and how they are read


VERSION_AXES = {
    "data version": VersionAxis(
        ("data set",), tuple(name for name in DatasetOptions.model_fields if name not in PERFORMANCE_SETTINGS)
    ),
    "backbone version": VersionAxis(("backbone", "tokenizer"), ("backbone", *ENCODER_SETTINGS)),
}


@dataclass(frozen=True)
class RunResult:
    """A run that has completed its schedule, or its sweep's `max_steps`."""

    directory: Path
    trial: Trial
    settings: dict[str, Any]
    metrics: dict[str, Any]  # from `load_metrics`, so it follows `RunMetrics`
    evaluation: dict[str, Any]  # the content of a sweep's `evaluation.json`, or empty

    @property
    def split_name(self) -> str:
        """The split whose scores the report shows."""
        return "test" if "test" in self.metrics else "val"

    @property
    def primary_metric(self) -> str:
        return self.metrics["headline"]

    @property
    def scores(self) -> dict[str, Any]:
        """The scores on `split_name`. They are empty if the run had no labeled split other than training."""
        return self.metrics.get(self.split_name, {})

    @property
    def is_multilabel(self) -> bool:
        return self.primary_metric == "f1_macro"  # No other task has this primary metric.

    @property
    def has_extra_modalities(self) -> bool:
        return bool(self.settings.get("feature_column")) or len(get_column_names(self.settings.get("image_column"))) > 1

    @property
    def stopped_early(self) -> bool:
        return self.metrics["steps"] < self.metrics["total_steps"]

    @property
    def data_source(self) -> str | None:
        return self.settings["data"] or self.settings.get("train")

    @property
    def estimate(self) -> dict[str, Any]:
        return self.metrics["estimate"]

    @property
    def is_cross_fitted(self) -> bool:
        return self.estimate["source"] == "cross_fit"

    @property
    def has_estimate(self) -> bool:
        return self.estimate["source"] is not None

    @property
    def primary_score(self) -> float | None:
        """The estimate, or the validation score if the run has none."""
        return self.estimate["value"] if self.is_cross_fitted else self.scores.get(self.primary_metric)

    @property
    def primary_score_name(self) -> str:
        if self.is_cross_fitted:
            return f"cross-fitted {METRIC_TITLES[self.primary_metric]}"
        return self.format_score_name(self.split_name)

    @property
    def has_probe_adapter(self) -> bool:
        """Whether the linear probe replaced the prompts."""
        return self.metrics.get("probe", {}).get("won", False)

    @property
    def probe_validated_better(self) -> bool | None:
        """None unless the run compared its prompts with the linear probe."""
        return self.metrics.get("probe", {}).get("validated_better")

    @property
    def uses_regions(self) -> bool:
        """Whether the backbone takes region features instead of image patches."""
        return "source of regions" in self.metrics["fingerprints"]

    @property
    def is_demo(self) -> bool:
        return self.data_source is None or Path(self.data_source).parts[-2:] == ("demo", "data")

    @property
    def data_name(self) -> str:
        if self.is_demo:
            return "demo"
        return BENCHMARK_TITLES.get(self.metrics["benchmark"]) or Path(self.data_source or "").name

    @property
    def overlap(self) -> dict[str, Any]:
        return self.metrics["overlap"].get(self.split_name, {})

    @property
    def task_key(self) -> tuple[Any, ...]:
        """Identifies the scored samples, their labels and their missing pattern. Ranks are within one key."""
        setting_names = [self.split_name, *TASK_SETTINGS]
        if self.split_name == "val":
            setting_names.append("val_fraction")
        missing_spec = MissingOptions.from_known_settings(self.settings).get_spec(self.split_name)
        values = [self.settings[name] for name in setting_names]
        return self.data_source, *values, missing_spec if missing_spec.rate else None

    @property
    def trainable_weights(self) -> int | None:
        return self.metrics["trainable_weights"]

    @property
    def training_seconds(self) -> float:
        return self.metrics["training_seconds"]

    def get_version(self, axis: str) -> str | None:
        """Returns the run's label on `axis`, a key of VERSION_AXES, or None if it has no such fingerprints."""
        digests = [self.metrics["fingerprints"].get(name) for name in VERSION_AXES[axis].fingerprint_names]
        return None if None in digests else "-".join(digest[:8] for digest in digests)

    def format_score_name(self, split_name: str, metric_title: str | None = None) -> str:
        """Returns a name such as "test AUROC". The default `metric_title` is that of the primary metric."""
        metric_title = metric_title or METRIC_TITLES[self.primary_metric]
        if split_name == "val":
            return f"validation {metric_title} {SELECTION_SUFFIX}"
        return f"{split_name} {metric_title}"

    def read_log(self) -> list[dict[str, Any]]:
        """Returns the records of `log.jsonl`, up to the first unreadable line."""
        records = []
        with suppress(OSError, ValueError), (self.directory / LOG).open("rb") as file:
            for line in file:
                records.append(parse_json(line))
        return records


class LabeledRun(NamedTuple):
    labels: AxisLabels
    run: RunResult


@dataclass(frozen=True)
class Study:
    title: str
    runs: list[LabeledRun]
    problems_by_run: dict[str, str]  # why each failed, unfinished or unreadable run has no result
    notices: list[str]  # what the report omits, and why
    baseline: str = ""  # the label that the sweep's file names

    @property
    def axes(self) -> list[str]:
        return list(self.runs[0].labels) if self.runs else []

    @property
    def only_run(self) -> RunResult | None:
        return self.runs[0].run if len(self.runs) == 1 else None
