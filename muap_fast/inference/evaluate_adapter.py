"""`muap evaluate`: scores an adapter under several missing patterns and rates.

A `MissingSpec` is one pattern with one rate. Each sample is computed at most once in each case, and the scores of every
spec are selected from those logits.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import mean
from typing import Any

import numpy as np

from muap_fast.artifacts.adapter import Adapter
from muap_fast.artifacts.stored_metrics import load_metrics
from muap_fast.batching.samples import Samples
from muap_fast.config.data import MissingSpec, extract_in_memory_tables, resolve_path
from muap_fast.config.inference import EvaluateOptions
from muap_fast.config.resolve import expand_missing_specs
from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy
from muap_fast.data.dataset import Dataset
from muap_fast.data.groups import resolve_groups
from muap_fast.data.missing import resolve_missing_mask
from muap_fast.data.overlap import Overlap
from muap_fast.data.placeholder_images import find_placeholder_images
from muap_fast.data.readers.layouts.discovery import find_layout
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.tables import TableReader
from muap_fast.data.split import Split
from muap_fast.data.untrained_modalities import (
    get_untrained_modality,
    is_cross_pattern_test,
    mask_split,
    remove_unusable_rows,
)
from muap_fast.embedding.attach import attach_backbone_images
from muap_fast.embedding.images import PreparedImages
from muap_fast.embedding.make_samples import make_samples, precompute_samples
from muap_fast.embedding.placeholders import remove_placeholder_images
from muap_fast.errors import ArtifactError, ConfigError, DataError
from muap_fast.evaluation.metrics import ScoringContext, compute_overlap_scores, get_primary_metric
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.inference.logits import compute_once_per_case
from muap_fast.inference.predictions import apply_decision_options
from muap_fast.inference.predictor import Predictor
from muap_fast.inference.reading_defaults import get_reading_defaults
from muap_fast.modalities.modality import ModalityName
from muap_fast.runtime.console import Progress, logger
from muap_fast.runtime.isolation import use_torch_defaults


def evaluate_adapter(
    run: str, missing: Sequence[str], missing_rate: Sequence[float], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Returns the report of the adapter `run` for each combination of `missing` and `missing_rate`.

    `overrides` holds fields of `EvaluateOptions`. The reader settings that it omits default to the run's.
    """
    overrides, tables = extract_in_memory_tables(overrides)
    options = EvaluateOptions(**overrides)
    if options.dataset.source is None:
        raise ConfigError("--data is needed: the labeled samples to score")
    predictor = Predictor(run, options.load)
    adapter = predictor.adapter
    apply_decision_options(predictor.decision_rule, options.abstention)  # rejects them before the data is read
    options = inherit_run_settings(adapter, overrides, tables)
    if adapter.data.get("drawn_by_tables") and not (missing or options.dataset.missing_tables):
        raise ConfigError(
            "the run's missing samples came from tables: pass --missing-tables, or --missing to draw them at random"
        )
    missing_specs = expand_missing_specs(missing, missing_rate, adapter.data)
    with predictor.select_device():
        dataset, images, bad_rows = load_dataset(predictor, options, tables, missing_specs)
        _log_scored_split(adapter, dataset, options.split, bad_rows)
        overlap = _check_overlap(adapter, dataset.splits[options.split], options)
        return score_missing_specs(predictor, dataset, images, options, missing_specs, overlap)


def inherit_run_settings(adapter: Adapter, overrides: dict[str, Any], tables: Mapping[str, Any]) -> EvaluateOptions:
    """Returns `overrides`, completed with the reader settings of the run that trained `adapter`."""
    options = EvaluateOptions.from_known_settings(adapter.data | overrides)
    options = options.replace(
        **adapter.extra_schema.resolve_column_settings(adapter.data.get("image_column"), overrides)
    )

    def read_rows(image_dir: str | None) -> Iterable[Row]:
        dataset_options = options.dataset.replace(image_dir=image_dir)
        _, layout = find_layout(dataset_options, tables, TableReader(dataset_options))
        first_source = next(iter(layout.sources.values()))
        return layout.sources.get(options.split, first_source).rows

    return options.replace(**get_reading_defaults(adapter, overrides, read_rows, options.split))


def load_dataset(
    predictor: Predictor, options: EvaluateOptions, tables: Mapping[str, Any], missing_specs: Sequence[MissingSpec]
) -> tuple[Dataset, PreparedImages, list[BadRow]]:
    """Reads the split `options.split`, prepares its images, and applies --on-bad-rows."""
    adapter = predictor.adapter
    dataset = read_dataset(
        options.dataset,
        classes=adapter.labels.names,
        multilabel=adapter.labels.multilabel,
        only_split=options.split,
        tables=tables,
        extra_schema=adapter.extra_schema,
    )
    dataset.encode_targets(options.split)  # This rejects an unlabeled split before its images are embedded.
    dataset, images, bad_image_rows = attach_backbone_images(
        predictor.model.backbone,
        dataset,
        options.dataset,
        adapter.options.get_image_options(),
        predictor.min_peak_value,
    )
    placeholders = find_placeholder_images(dataset, options.dataset.repeated_image, adapter.placeholder_images)
    dataset, empty_rows = remove_placeholder_images(dataset, placeholders, options.dataset.on_bad_rows)
    dataset, unusable_rows = _remove_unusable_rows(adapter, dataset, options, missing_specs)
    return dataset, images, bad_image_rows + empty_rows + unusable_rows


def _get_ignored_modality(adapter: Adapter, missing_spec: MissingSpec) -> ModalityName | None:
    """Returns the modality that `adapter` was trained without, unless `missing_spec` deliberately tests with it."""
    untrained_modality = get_untrained_modality(adapter.modalities)
    if (
        untrained_modality
        and adapter.data.get("has_withheld_modality")
        and is_cross_pattern_test(untrained_modality, missing_spec, adapter.data.get("missing", "none"))
    ):
        return None
    return untrained_modality


def _remove_unusable_rows(
    adapter: Adapter, dataset: Dataset, options: EvaluateOptions, missing_specs: Sequence[MissingSpec]
) -> tuple[Dataset, list[BadRow]]:
    """Applies --on-bad-rows to the samples whose only modality is ignored under one of `missing_specs`."""
    ignored_modalities = (_get_ignored_modality(adapter, missing_spec) for missing_spec in missing_specs)
    ignored_modality = next(filter(None, ignored_modalities), None)
    if ignored_modality is None:
        return dataset, []
    split, bad_rows = remove_unusable_rows(dataset.splits[options.split], ignored_modality)
    enforce_bad_row_policy(bad_rows, options.dataset.on_bad_rows, is_split_empty=not len(split))
    return replace(dataset, splits={options.split: split}), bad_rows


def is_selection_split(adapter: Adapter, split: Split) -> bool:
    """Returns whether `split`, under any name, is the validation split in the adapter directory's `metrics.json`."""
    if adapter.directory is None:
        return False
    try:
        metrics = load_metrics(adapter.directory)
    except ArtifactError:  # An adapter is usually shared without this file.
        return False
    return metrics["fingerprints"].get("val split") == split.fingerprint


def _log_scored_split(adapter: Adapter, dataset: Dataset, split_name: str, bad_rows: Sequence[BadRow]) -> None:
    split = dataset.splits[split_name]
    logger.info(f"Scoring {len(split):,} samples: {dataset.split_files[split_name]} in {dataset.root}")
    if is_selection_split(adapter, split):
        logger.info("These samples selected the adapter's weights, so their scores are too high to be an estimate.")
    elif split_name == "val":
        logger.info("If these samples selected the adapter's weights, their scores are too high to be an estimate.")
    if bad_rows:
        logger.info(f"{len(bad_rows):,} bad rows, such as {bad_rows[0]}")


def _check_overlap(adapter: Adapter, split: Split, options: EvaluateOptions) -> Overlap | None:
    """Returns the overlap of `split` with the training samples, or None if `adapter` has no sketch of those.

    Raises `DataError` if most of a validation or test split was trained on, unless `options.check_overlap` is off.
    """
    if not adapter.trained_on:
        logger.info("This adapter has no sketch of its training samples, so they can't be told from others.")
        return None
    overlap = adapter.trained_on.find_overlap(split)
    duplicate_count = overlap.is_duplicate.sum()
    if options.check_overlap and options.split != "train" and 2 * duplicate_count > len(split):
        raise DataError(
            f"the adapter trained on about {duplicate_count:,} of these {len(split):,} samples, so they are no "
            f"{options.split} set. Give other samples, or pass --no-check-overlap to score them and the rest separately"
        )
    return overlap


def _draw_missing_mask(
    adapter: Adapter, dataset: Dataset, options: EvaluateOptions, missing_spec: MissingSpec, seed: int
) -> np.ndarray:
    """Returns the missing mask [samples] of the scored split under `missing_spec`.

    An ignored modality is removed first, so that the draw never leaves a sample with only that modality.
    """
    if ignored_modality := _get_ignored_modality(adapter, missing_spec):
        masked_split = mask_split(dataset.splits[options.split], ignored_modality)
        dataset = replace(dataset, splits={options.split: masked_split})
    return resolve_missing_mask(dataset, options.split, options.dataset, *missing_spec, seed)


def iter_logits(
    predictor: Predictor, split: Split, images: PreparedImages, missing_masks: np.ndarray
) -> Iterable[np.ndarray]:
    """Yields the logits [samples, classes] of `split` under each of `missing_masks` [specs, samples]."""

    def compute_logits(samples: Samples, sample_indices: np.ndarray, progress: Progress) -> list[np.ndarray]:
        return [predictor.compute_logits(samples, sample_indices, progress)]

    with use_torch_defaults():
        samples = precompute_samples(predictor.executor, make_samples(predictor.model, split, images), missing_masks)
    logit_batches, result_indices = compute_once_per_case(compute_logits, samples, missing_masks)
    images.release_retained_embeddings()
    logits = np.concatenate(logit_batches)
    for missing_mask in missing_masks:
        yield logits[result_indices[missing_mask, np.arange(len(split))]]


def score_missing_specs(
    predictor: Predictor,
    dataset: Dataset,
    images: PreparedImages,
    options: EvaluateOptions,
    missing_specs: Sequence[MissingSpec],
    overlap: Overlap | None,
) -> dict[str, Any]:
    """Returns the report on the split `options.split` of `dataset`, with one result for each of `missing_specs`.

    `overlap` is that split's overlap with the training samples, or None if it is unknown.
    """
    adapter = predictor.adapter
    split = dataset.splits[options.split]
    targets = dataset.encode_targets(options.split)
    seed = adapter.data.get("seed", 0) if options.seed is None else options.seed
    missing_masks = np.stack([_draw_missing_mask(adapter, dataset, options, spec, seed) for spec in missing_specs])
    groups = resolve_groups(split, options.dataset.group_column) if options.resamples else np.arange(len(split))
    rule = apply_decision_options(predictor.decision_rule, options.abstention)
    context = ScoringContext(
        rule, rule, adapter.data.get("rare_classes", ()), dataset.find_unseen_labels(options.split)
    )

    results = []
    logits_by_spec = iter_logits(predictor, split, images, missing_masks)
    for spec, missing_mask, logits in zip(missing_specs, missing_masks, logits_by_spec, strict=True):
        scenarios = Scenarios(adapter.labels, targets, missing_mask)
        score_samples = partial(
            scenarios.score_samples, logits, resamples=options.resamples, seed=seed, groups=groups, context=context
        )
        results.append(
            {
                "missing": spec.missing,
                "missing_rate": spec.rate,
                **score_samples(),
                "overlap": None if overlap is None else compute_overlap_scores(overlap, score_samples),
            }
        )
    primary_metric = get_primary_metric(adapter.labels)
    return {
        "adapter_sha256": adapter.sha256,
        "data": resolve_path(getattr(options.dataset, options.split) or options.dataset.source or ""),
        "fingerprint": split.fingerprint,
        "used_for_selection": is_selection_split(adapter, split),
        "split": options.split,
        "headline": primary_metric,
        "results": results,
        "mean_drop": compute_mean_drops(results, primary_metric),
    }


def compute_mean_drops(results: Sequence[dict[str, Any]], metric: str) -> dict[str, dict[str, float]]:
    """Returns, for each missing pattern in `results`, the mean decrease of `metric` from one rate to the next.

    The decrease is given as a difference ("absolute") and as a fraction of the previous score ("relative").
    """
    drops = {}
    for pattern in dict.fromkeys(result["missing"] for result in results):
        scores = [result[metric] for result in results if result["missing"] == pattern]
        if len(scores) > 1 and None not in scores:
            steps = list(pairwise(scores))
            drops[pattern] = {
                "absolute": mean(before - after for before, after in steps),
                "relative": mean(1 - after / before if before else 0.0 for before, after in steps),
            }
    return drops
