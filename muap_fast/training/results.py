"""The last stage of a run: writes the predictions, the adapter with its model card, and metrics.json."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from muap_fast.artifacts.adapter import Adapter
from muap_fast.artifacts.adapter_schema import RECORDED_SETTINGS
from muap_fast.artifacts.data_location import save_data_record
from muap_fast.artifacts.model_card import render_model_card
from muap_fast.artifacts.run_directory import write_editable_output
from muap_fast.artifacts.stored_metrics import save_metrics
from muap_fast.artifacts.stored_settings import get_migrated_names
from muap_fast.config.data import get_column_names
from muap_fast.data.hashes import format_short_hash
from muap_fast.data.split import Split
from muap_fast.embedding.bit_depth import compute_min_peak_value
from muap_fast.embedding.image_embedding import ImageEmbedding
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.evaluation.metrics import MANY_CLASSES
from muap_fast.inference.prediction_csv import write_predictions
from muap_fast.inference.predictions import make_predictions
from muap_fast.inference.reading_defaults import has_ambiguous_image_paths, make_data_record
from muap_fast.modalities.image.conversion import PER_IMAGE_BITS
from muap_fast.model.model import Model
from muap_fast.runtime.console import logger
from muap_fast.storage import run_files
from muap_fast.storage.files import write_text
from muap_fast.training.assessment import Assessment
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.job import Job
from muap_fast.training.modalities import has_withheld_modality
from muap_fast.training.outcome import Outcome


def _build_identity_columns(split: Split, groups: np.ndarray) -> dict[str, list[Any]]:
    """Returns the columns by which a report resamples groups, and recognizes each row's text and image."""
    hashes = [
        f"{format_short_hash(text_hash)}-{format_short_hash(image_hash)}"
        for text_hash, image_hash in zip(split.hashes.texts, split.hashes.images, strict=True)
    ]
    return {"group": groups.tolist(), "hash": hashes}


def _write_split_predictions(job: Job, split_name: str, logits: np.ndarray, rule: DecisionRule) -> None:
    """Writes the table for `logits` [samples, classes]. An unlabeled validation split has no table."""
    inputs = job.inputs
    split = inputs.dataset.splits[split_name]
    if split.labels is not None:
        path = job.output_directory / run_files.SCORED_PREDICTIONS[split_name]
        rule = rule.with_options(min_confidence=0)  # The table has every prediction that the scores count.
        extra_columns = _build_identity_columns(split, job.groups_by_split[split_name])
    elif split_name == "test":
        path = job.output_directory / run_files.PREDICTIONS
        extra_columns = {}
    else:
        return
    batch = make_predictions(split.ids, inputs.get_initial_missing_mask(split_name), logits, rule)
    separator = inputs.config.dataset.label_separator
    with write_editable_output(path) as temporary_path:
        write_predictions([batch], rule, separator, temporary_path, split.labels, extra_columns)
    if split.labels is None:
        logger.info(f"Test predictions: {path}")


def _build_adapter(inputs: TrainingInputs, model: Model, rule: DecisionRule, run_directory: Path) -> Adapter:
    config = inputs.config
    embedding = inputs.images.embedding
    data_settings = {name: getattr(config.dataset, name) for name in RECORDED_SETTINGS} | {
        "seed": config.schedule.seed,
        "drawn_by_tables": config.dataset.missing_tables is not None,
        "missing": config.missing.test_missing,
        "missing_rate": config.missing.test_missing_rate,
        "has_withheld_modality": has_withheld_modality(inputs.dataset, inputs.modalities),
        "has_namesake_images": has_ambiguous_image_paths(inputs.dataset, config.dataset.image_dir),
        "min_peak_value": compute_min_peak_value(inputs.images.peak_values),
    }
    if len(inputs.labels.names) >= MANY_CLASSES:
        data_settings["rare_classes"] = inputs.find_rare_classes()
    if inputs.dataset.extra_schema.image_columns:  # The schema has the other names.
        data_settings["image_column"] = get_column_names(config.dataset.image_column)[0]
    migrated_names = get_migrated_names(run_directory, config)
    if not config.scoring.ignore_untrained:
        migrated_names.append("modalities")  # The modalities were assumed instead of measured.
    image_bits = embedding.decode_config.image_bits if isinstance(embedding, ImageEmbedding) else PER_IMAGE_BITS
    return replace(
        Adapter.from_model(model, data_settings, image_bits),
        decisions=rule.get_fitted_fields(),
        trained_on=inputs.build_sketch(),
        migrated_names=tuple(migrated_names),
        modalities=inputs.modalities,
        placeholder_images=tuple(inputs.stored_split.placeholder_images),
    )


def _write_files(job: Job, outcome: Outcome, metrics: dict[str, Any], assessment: Assessment) -> None:
    inputs = job.inputs
    directory = job.output_directory
    if outcome.cross_fit and metrics["estimate"]["source"]:
        with write_editable_output(directory / run_files.CROSS_FITTED_LOGITS) as path, path.open("wb") as file:
            np.save(file, outcome.cross_fit.logits)
    for split_name, logits in assessment.logits_by_split.items():
        _write_split_predictions(job, split_name, logits, assessment.decision_rule)
    adapter = _build_adapter(inputs, outcome.candidate.executor.model, assessment.decision_rule, directory)
    adapter.save(directory)
    save_data_record(directory, make_data_record(inputs.dataset, inputs.config.dataset))
    with write_editable_output(directory / run_files.MODEL_CARD) as path:
        write_text(path, render_model_card(adapter, metrics))
    save_metrics(directory, metrics)  # This must be last, because metrics.json marks the run as complete.


def write_results(job: Job, outcome: Outcome, metrics: dict[str, Any], assessment: Assessment) -> None:
    """Writes the files on the main rank, while the other ranks wait."""
    job.distributed.run_on_main_and_broadcast(lambda: _write_files(job, outcome, metrics, assessment))
    logger.info(f"Adapter and scores: {job.output_directory}")
