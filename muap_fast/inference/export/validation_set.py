"""The labeled samples that calibrate an int8 export, and on which it must score as the float32 model does."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from muap_fast.artifacts.data_location import load_data_record
from muap_fast.artifacts.stored_split import load_split
from muap_fast.config.data import IN_MEMORY, SOURCE_SETTINGS, MissingSpec, extract_in_memory_tables
from muap_fast.data.dataset import Dataset
from muap_fast.data.split import Split
from muap_fast.data.untrained_modalities import find_modalities, get_untrained_modality, mask_split
from muap_fast.embedding.images import PreparedImages
from muap_fast.errors import DataError, MuapError
from muap_fast.evaluation.metrics import compute_margins, compute_weighted_scores, get_primary_metric
from muap_fast.inference.evaluate_adapter import inherit_run_settings, is_selection_split, iter_logits, load_dataset
from muap_fast.inference.export.errors import UnsupportedExportError
from muap_fast.inference.export.predict import BATCH_SIZE, SETTINGS_FILE, Preprocessor
from muap_fast.inference.predictor import Predictor
from muap_fast.modalities.image.sources import read_source
from muap_fast.modalities.modality import IMAGE, MODALITIES, TEXT, Case
from muap_fast.runtime.console import logger, show_progress

MAX_SCORE_LOSS = 0.005
MAX_SAMPLE_COUNT = 2000  # A larger split is subsampled, which bounds the duration of an export.
CALIBRATION_SAMPLE_COUNT = 16  # for each modality
MIN_PROBABILITY = 1e-30  # keeps a logarithm finite
_VAL_HINT = "Pass --val with a labeled table"


def get_probabilities(rows: Sequence[dict[str, Any]], labels: Sequence[str]) -> np.ndarray:
    """Returns [samples, classes] from the `rows` of `predict`."""
    return np.array([[row[f"p_{label}"] for label in labels] for row in rows])


def _select_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Returns up to `max_count` evenly spaced elements of `indices`, since a table may be sorted by label."""
    count = min(max_count, len(indices))
    return indices[np.arange(count) * len(indices) // count]


@dataclass(frozen=True)
class ValidationSet:
    split: Split
    targets: np.ndarray  # [samples] or [samples, classes]
    images: PreparedImages

    def _read_sample(self, index: int, case: int) -> tuple[str | None, Any]:
        """Returns the text and the image of the sample at `index`, without the modality that `case` lacks."""
        image: Any = self.split.images[index]
        return None if case & TEXT.bit else self.split.texts[index], None if case & IMAGE.bit else read_source(image)

    def iter_calibration_inputs(self, directory: Path) -> Iterator[dict[str, np.ndarray]]:
        """Yields the model's inputs for one sample at a time. `directory` has the export's settings and tokenizer."""
        preprocessor = Preprocessor(directory, json.loads((directory / SETTINGS_FILE).read_bytes()))
        missing_mask = self.split.missing_mask
        indices = set()
        for modality in MODALITIES:
            if len(candidates := np.flatnonzero(modality.is_present(missing_mask))):
                indices.update(_select_evenly(candidates, CALIBRATION_SAMPLE_COUNT).tolist())
        for index in sorted(indices):
            sample = preprocessor.prepare_sample(index, *self._read_sample(index, missing_mask[index]))
            yield preprocessor.make_inputs([sample])

    def _list_missing_masks(self) -> np.ndarray:
        """Returns [cases, samples]: the split's mask, with each case in turn for its complete samples."""
        missing_mask = self.split.missing_mask
        return np.stack([np.where(missing_mask == Case.COMPLETE, np.uint8(case), missing_mask) for case in Case])

    def _compute_exported_logits(self, exported_predictor: Any, indices: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """Returns [len(indices), classes], up to a constant for each sample of a multiclass task."""
        batches = []
        with show_progress("Checking int8", len(indices)) as progress:
            for batch in batched(zip(indices, cases, strict=True), BATCH_SIZE):
                texts, images = zip(*(self._read_sample(*sample) for sample in batch), strict=True)
                batches.append(get_probabilities(exported_predictor.predict(texts, images), exported_predictor.labels))
                progress.advance(len(batch))
        probabilities = np.concatenate(batches).clip(MIN_PROBABILITY, np.nextafter(1, 0))
        return logit(probabilities) if self.targets.ndim == 2 else np.log(probabilities)

    def require_same_score(self, predictor: Predictor, exported_predictor: Any) -> None:
        """Raises `UnsupportedExportError` if the script's `exported_predictor` loses more than `MAX_SCORE_LOSS`.

        A complete sample is also scored without each modality, since a server receives all three cases.
        """
        missing_masks = self._list_missing_masks()
        is_scored = missing_masks != self.split.missing_mask
        is_scored[0] = True
        indices, cases = is_scored.nonzero()[1], missing_masks[is_scored]
        with predictor.select_device():
            expected = np.stack(list(iter_logits(predictor, self.split, self.images, missing_masks)))[is_scored]
        actual = self._compute_exported_logits(exported_predictor, indices, cases)
        if not np.isfinite(actual).all():
            raise UnsupportedExportError("this model's output isn't finite in int8: use --precision fp32")

        expected_scores, actual_scores = (
            compute_weighted_scores(
                logits, self.targets[indices], margins=compute_margins(logits, cases, predictor.decision_rule)
            )
            for logits in (expected, actual)
        )
        metric = get_primary_metric(predictor.adapter.labels)
        if expected_scores[metric] is None:  # AUROC is undefined on one class.
            metric = "accuracy"
        summary = (
            f"{metric} is {100 * actual_scores[metric]:.2f} in int8 and {100 * expected_scores[metric]:.2f} in fp32, "
            f"over {len(indices):,} predictions for {len(self.split):,} validation samples"
        )
        if round(expected_scores[metric] - actual_scores[metric], 9) > MAX_SCORE_LOSS:
            raise UnsupportedExportError(
                f"int8 costs more than {100 * MAX_SCORE_LOSS:g} points: {summary}. Use --precision fp16, or pass --val "
                "with more samples if a few predictions make that difference"
            )
        logger.info(summary)


def _read_split(predictor: Predictor, sources: dict[str, Any], split_name: str) -> tuple[Dataset, PreparedImages]:
    """Reads the split `split_name` of `sources` as `muap evaluate` does."""
    overrides, tables = extract_in_memory_tables(sources | {"split": split_name})
    options = inherit_run_settings(predictor.adapter, overrides, tables)
    with predictor.select_device():
        dataset, images, _ = load_dataset(predictor, options, tables, [MissingSpec("none", 0.0)])
    return dataset, images


def _read_run_validation(predictor: Predictor) -> tuple[Dataset, PreparedImages]:
    """Returns a data set whose split "val" is the run's, from the files that the run's data record names."""
    adapter = predictor.adapter
    record = load_data_record(adapter.directory) if adapter.directory else {}
    sources = {name: record[name] for name in SOURCE_SETTINGS if record.get(name)}
    if adapter.directory is None or not sources or IN_MEMORY in sources.values():
        raise DataError("no file of them is recorded on this machine")
    stored_split = load_split(adapter.directory)
    if not (stored_split and stored_split.held_out_indices):
        return _read_split(predictor, sources, "val")
    dataset, images = _read_split(predictor, sources, "train")
    train_split = dataset.splits["train"]
    indices = np.array(stored_split.held_out_indices)
    held_out_split = train_split.take(indices[indices < len(train_split)])
    if not is_selection_split(adapter, held_out_split):
        raise DataError("the training data that they were held out of has changed")
    return replace(dataset, splits={"val": held_out_split}), images


def load_validation_set(predictor: Predictor, val: Any) -> ValidationSet:
    """Loads the labeled table `val`, a path or a table in memory. If that is None, it loads the run's samples."""
    if val is not None:
        dataset, images = _read_split(predictor, {"val": val}, "val")
    else:
        try:
            dataset, images = _read_run_validation(predictor)
        except MuapError as error:
            raise DataError(f"int8 is checked on the run's validation samples, but {error}. {_VAL_HINT}") from error
    split = dataset.splits["val"]
    indices = _select_evenly(np.arange(len(split)), MAX_SAMPLE_COUNT)
    split = split.take(indices)
    modalities = predictor.adapter.modalities
    if untrained_modality := get_untrained_modality(modalities):
        split = mask_split(split, untrained_modality)
    if missing_modalities := set(modalities) - set(find_modalities(split.missing_mask)):
        raise DataError(
            f"int8 can't be checked, since no validation sample has its {missing_modalities.pop()}. {_VAL_HINT}"
        )
    return ValidationSet(split, dataset.encode_targets("val")[indices], images)
