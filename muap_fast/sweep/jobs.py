"""The job that trains and evaluates one run of a sweep, in a worker process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.artifacts.run_directory import load_resume_settings
from muap_fast.config.data import MissingSpec
from muap_fast.config.inference import EvaluateOptions
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.config.resolve import build_options, merge_resumed_settings
from muap_fast.errors import ConfigError, MuapError
from muap_fast.evaluation.descriptions import describe_estimate, describe_probe_result
from muap_fast.inference.evaluate_adapter import score_missing_specs
from muap_fast.inference.predictor import Predictor
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.storage.files import write_json
from muap_fast.storage.outputs import rename_if_protected, write_output
from muap_fast.storage.run_files import CHECKPOINT
from muap_fast.sweep.manifest import (
    EVALUATION_FILE,
    has_started,
    read_completed_metrics,
    read_current_evaluation,
    read_recorded_fingerprints,
)
from muap_fast.training.fingerprints import compute_fingerprints, find_changed_fingerprint
from muap_fast.training.input_loading import load_data
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.run import train
from muap_fast.training.run_data import RunData


@dataclass(frozen=True)
class RunJob:
    directory: Path
    overrides: dict[str, Any]
    missing_specs: list[MissingSpec]  # to evaluate after training; empty if the sweep has no `evaluate`

    def read_completed_metrics(self) -> dict[str, Any] | None:
        return read_completed_metrics(self.directory, self.overrides.get("max_steps"))

    def _is_evaluation_pending(self) -> bool:
        if not self.missing_specs:
            return False
        try:
            results = read_current_evaluation(self.directory)["results"]
            evaluated_specs = [MissingSpec(result["missing"], result["missing_rate"]) for result in results]
        except (MuapError, KeyError, TypeError):
            return True
        return evaluated_specs != self.missing_specs

    def is_finished(self) -> bool:
        return bool(self.read_completed_metrics()) and not self._is_evaluation_pending()

    def _load_data(self, resource_cache: ResourceCache) -> RunData:
        stored_settings = load_resume_settings(self.directory) if has_started(self.directory) else {}
        options = build_options({"probe_fallback": False} | merge_resumed_settings(stored_settings, self.overrides))
        return load_data(options, self.directory, resolve_device_config(options.compute), resource_cache)

    def find_changed_input(self, resource_cache: ResourceCache) -> str | None:
        """Returns the name of an input that changed since the run started, or None. Workers run this as a job too."""
        stored_fingerprints = read_recorded_fingerprints(self.directory)
        if not stored_fingerprints and (self.directory / CHECKPOINT).exists():
            stored_fingerprints = load_checkpoint(self.directory / CHECKPOINT).fingerprints
        data = self._load_data(resource_cache)
        return find_changed_fingerprint(stored_fingerprints, compute_fingerprints(data), data.dataset)

    def _prepare_evaluation(self, resource_cache: ResourceCache) -> tuple[RunData, EvaluateOptions]:
        """Selects the test split if it has labels, and otherwise the validation split."""
        data = self._load_data(resource_cache)
        for split_name in ("test", "val"):
            split = data.dataset.splits.get(split_name)
            if split is not None and split.labels is not None:
                settings = data.config.to_flat_dict() | {"split": split_name, "resamples": 0}
                del settings["target_precision"]  # The adapter has it, or the highest that validation supports.
                if all(settings[name] for name in ENCODER_SETTINGS):
                    del settings["backbone"]  # It is the pair's display name, not a location.
                return data, EvaluateOptions.from_known_settings(settings)
        raise ConfigError(
            "`evaluate` has nothing to score: add a labeled test or validation split, or raise val_fraction"
        )

    def _write_evaluation(self, data: RunData, options: EvaluateOptions, resource_cache: ResourceCache) -> None:
        predictor = Predictor(self.directory, options.load, resource_cache.backbones)
        overlap = data.find_overlap(options.split)
        evaluation = score_missing_specs(predictor, data.dataset, data.images, options, self.missing_specs, overlap)
        rename_if_protected(self.directory / EVALUATION_FILE, "evaluate")
        with write_output(self.directory / EVALUATION_FILE, "evaluate") as partial_path:
            write_json(partial_path, evaluation)

    def __call__(self, resource_cache: ResourceCache) -> str:
        """Trains and evaluates what is pending, and returns a summary of the run's scores."""
        # The evaluation is prepared first, so that a run without a split to score fails before it trains.
        prepared_evaluation = self._prepare_evaluation(resource_cache) if self.missing_specs else None
        metrics = self.read_completed_metrics()
        if not metrics:
            # The report attributes a run to its method, so the probe must not replace even the default method.
            settings = {"probe_fallback": False} | self.overrides | {"output": self.directory, "resume": True}
            metrics = train(settings, resource_cache).metrics
        if prepared_evaluation and self._is_evaluation_pending():
            self._write_evaluation(*prepared_evaluation, resource_cache)

        sentences = [describe_estimate(metrics), *describe_probe_result(metrics)]
        if metrics["steps"] < metrics["total_steps"]:
            sentences.append("The run was stopped early.")
        return " ".join(sentences)
