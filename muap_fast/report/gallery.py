"""A run's most confident errors, each with its text and image if the data still has them."""

import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from muap_fast.cache.digests import compute_digest
from muap_fast.config.data import IN_MEMORY, SOURCE_SETTINGS, DatasetOptions
from muap_fast.data.hashes import format_short_hash, hash_strings
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.split import Split
from muap_fast.errors import DataError, MuapError
from muap_fast.evaluation.weighted_metrics import pad_classes, predict_multi_hot, to_multi_hot
from muap_fast.modalities.image.preprocessing import make_preview
from muap_fast.modalities.image.sources import BadImageError
from muap_fast.report.results import RunResult
from muap_fast.report.scored_samples import ScoredSamples
from muap_fast.storage.escaping import strip_escapes
from muap_fast.storage.run_files import DEMO

THUMBNAIL_SIZE = 256  # pixels
MAX_TEXT_LENGTH = 280
MISSING_CONTENT_HASH = format_short_hash(0)
DATA_HINT = "`muap report --data` takes their directory or table."


class LabelProbability(NamedTuple):
    name: str
    probability: float
    is_error: bool  # a false positive or a false negative


@dataclass(frozen=True)
class MisclassifiedSample:
    id: str
    case_name: str
    true_labels: list[LabelProbability]
    predicted_labels: list[LabelProbability]
    text_hash: str
    image_hash: str
    text: str | None = None  # None unless it was found in the data
    jpeg: bytes | None = None  # None unless the image was found in the data

    @property
    def missing_modalities(self) -> list[str]:
        """The names of the modalities that the model didn't receive."""
        return [] if self.case_name == "complete" else self.case_name.removesuffix("_missing").split("+")

    @property
    def has_text(self) -> bool:
        """Whether the run's data had a text. `case_name` says whether the model received it."""
        return self.text_hash != MISSING_CONTENT_HASH

    @property
    def has_image(self) -> bool:
        return self.image_hash != MISSING_CONTENT_HASH


class ClassCounts(NamedTuple):
    name: str
    true_positives: int
    false_negatives: int
    false_positives: int


@dataclass(frozen=True)
class Gallery:
    samples: list[MisclassifiedSample]  # the most confident first
    error_count: int  # among all scored samples
    class_counts: list[ClassCounts]  # the class with the most errors first
    notice: str = ""  # why texts or images are missing


def _list_labels(
    class_names: list[str], probabilities: np.ndarray, is_listed: np.ndarray, is_error: np.ndarray
) -> list[LabelProbability]:
    """Returns the classes that `is_listed` selects: errors first, then by confidence. Each array is [classes]."""
    labels = [
        LabelProbability(class_names[index], probabilities[index].item(), bool(is_error[index]))
        for index in np.flatnonzero(is_listed)
    ]
    return sorted(labels, key=lambda label: (not label.is_error, -abs(label.probability - 0.5)))


def _count_by_class(class_names: list[str], is_true: np.ndarray, is_predicted: np.ndarray) -> list[ClassCounts]:
    """`is_true` and `is_predicted` are bool [samples, classes]."""
    true_positives = (is_true & is_predicted).sum(0).tolist()
    false_negatives = (is_true & ~is_predicted).sum(0).tolist()
    false_positives = (~is_true & is_predicted).sum(0).tolist()
    class_counts = map(ClassCounts, class_names, true_positives, false_negatives, false_positives)
    return sorted(class_counts, key=lambda counts: -(counts.false_negatives + counts.false_positives))


def _select_confident_errors(scored: ScoredSamples, max_count: int) -> Gallery:
    """Returns a gallery without texts and images. In a multi-label task, a sample's worst label ranks it."""
    class_names = [*scored.class_names, *scored.unseen_labels]
    probabilities = pad_classes(scored.probabilities, len(class_names))
    is_true = to_multi_hot(scored.targets, len(class_names))
    is_predicted = pad_classes(predict_multi_hot(scored.logits, scored.is_multilabel), len(class_names))
    is_error = is_true != is_predicted  # [samples, classes]
    confidence = np.abs(probabilities - is_true).max(1) if scored.is_multilabel else probabilities.max(1)
    error_indices = np.flatnonzero(is_error.any(1))
    error_indices = error_indices[np.argsort(-confidence[error_indices], kind="stable")]

    samples = []
    for index in error_indices[:max_count].tolist():
        list_labels = partial(_list_labels, class_names, probabilities[index], is_error=is_error[index])
        sample = MisclassifiedSample(
            id=scored.ids[index],
            case_name=scored.case_names[index],
            true_labels=list_labels(is_true[index]),
            predicted_labels=list_labels(is_predicted[index]),
            text_hash=scored.text_hashes[index],
            image_hash=scored.image_hashes[index],
        )
        samples.append(sample)
    return Gallery(samples, len(error_indices), _count_by_class(class_names, is_true, is_predicted))


def _get_dataset_options(run: RunResult, data_locations: Mapping[str, str]) -> DatasetOptions:
    settings = run.settings | {"check_files": False, "group_column": None}
    if "data" in data_locations:
        settings |= dict.fromkeys([*SOURCE_SETTINGS, "image_dir"])
    elif settings[run.split_name]:  # The split has a source of its own, so the other sources need not exist.
        settings |= dict.fromkeys(set(SOURCE_SETTINGS) - {run.split_name})
    elif not any(settings[name] for name in SOURCE_SETTINGS):
        settings["data"] = str(run.directory / DEMO / "data")
    return DatasetOptions.from_known_settings(settings | dict(data_locations))


def _read_scored_split(run: RunResult, data_locations: Mapping[str, str]) -> Split:
    """Reads the split that `run` was scored on, or the training split if validation was held out from it."""
    options = _get_dataset_options(run, data_locations)
    if options.source == IN_MEMORY:
        raise DataError("the run was given a table in memory")
    read = partial(read_dataset, options, classes=tuple(run.scores["by_class"]), multilabel=run.is_multilabel)
    try:
        return read(only_split=run.split_name).splits[run.split_name]
    except MuapError:
        if run.split_name == "test":
            raise
        return read(only_split="train").splits["train"]


def _attach_content(sample: MisclassifiedSample, text: str | None, image: Any) -> MisclassifiedSample:
    """Attaches `text` and `image` only if their hashes match: an id may be a row number, and a file may change."""
    if text is not None and format_short_hash(hash_strings([text])[0]) == sample.text_hash:
        if len(text) > MAX_TEXT_LENGTH:
            text = text[:MAX_TEXT_LENGTH] + "…"
        sample = replace(sample, text=text)
    if image is not None:
        with suppress(BadImageError):
            image_hash = int.from_bytes(compute_digest(image)[:8], "little")
            if format_short_hash(image_hash) == sample.image_hash:
                buffer = io.BytesIO()
                make_preview(image, THUMBNAIL_SIZE).save(buffer, "JPEG", quality=85)
                sample = replace(sample, jpeg=buffer.getvalue())
    return sample


def _is_content_lost(sample: MisclassifiedSample, run: RunResult) -> bool:
    if sample.has_text and not sample.text:
        return True
    # With region features, `image_hash` is that of the features, so no image can match it.
    return sample.has_image and not sample.jpeg and not run.settings.get("region_features")


def build_gallery(run: RunResult, scored: ScoredSamples, max_count: int, data_locations: Mapping[str, str]) -> Gallery:
    """Returns the `max_count` most confident errors in `scored`.

    `data_locations` has the `data` and `image_dir` that the user passed. With either, unreadable data raises an error.
    Otherwise it gives a notice.
    """
    gallery = _select_confident_errors(scored, max_count)
    if not gallery.samples:
        return gallery
    try:
        split = _read_scored_split(run, data_locations)
    except MuapError as error:
        if data_locations:
            raise
        cause = str(error).splitlines()[0].rstrip(".:")
        return replace(gallery, notice=f"The errors are shown without their data, as {cause}. {DATA_HINT}")

    content_by_id = {
        strip_escapes(sample_id): (text, image)
        for sample_id, text, image in zip(split.ids, split.texts, split.images, strict=True)
    }
    samples = []
    for sample in gallery.samples:
        text, image = content_by_id.get(strip_escapes(sample.id), (None, None))
        samples.append(_attach_content(sample, text, image))
    notice = ""
    if lost_count := sum(_is_content_lost(sample, run) for sample in samples):
        notice = f"For {lost_count} of the errors, the data no longer has the text or image that the run read."
        notice += f" {DATA_HINT}"
    return replace(gallery, samples=samples, notice=notice)
