"""Loads a run's predictions for its scored samples, and verifies that they reproduce the run's score."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from muap_fast.errors import ArtifactError
from muap_fast.evaluation.weighted_metrics import compute_weighted_metrics
from muap_fast.report.results import RunResult
from muap_fast.storage.escaping import strip_escapes
from muap_fast.storage.outputs import find_replaceable_path
from muap_fast.storage.run_files import CROSS_FITTED_LOGITS, SCORED_PREDICTIONS

SCORE_TOLERANCE = 1e-3  # Probabilities that are stored with eight digits may tie where the logits didn't.


@dataclass(frozen=True, eq=False)
class ScoredSamples:
    class_names: list[str]
    ids: list[str]  # as stored, and so escaped for spreadsheets
    labels: list[str]  # the cells with the true labels, also escaped
    case_names: list[str]
    text_hashes: list[str]
    image_hashes: list[str]
    groups: np.ndarray  # [samples]
    targets: np.ndarray  # class indices [samples], or bool [samples, classes] in a multi-label task
    probabilities: np.ndarray  # [samples, classes]
    is_predicted: np.ndarray | None = None  # bool [samples, classes] in a multi-label task
    unseen_labels: tuple[str, ...] = ()  # the classes of `targets` that follow `class_names`

    @property
    def is_multilabel(self) -> bool:
        return self.targets.ndim == 2

    @property
    def logits(self) -> np.ndarray:
        """Values [samples, classes] that give the same accuracy, F1 and AUROC as the model's logits."""
        if self.is_predicted is not None:
            return self.is_predicted - 0.5
        return np.log(self.probabilities.clip(1e-300))


def _parse_class_indices(cells: list[str], class_names: list[str]) -> np.ndarray:
    index_by_name = {strip_escapes(name): index for index, name in enumerate(class_names)}
    return np.array([index_by_name[strip_escapes(cell)] for cell in cells])


def _parse_multi_hot(cells: list[str], class_names: list[str], separator: str) -> np.ndarray:
    @cache
    def parse_cell(cell: str) -> list[bool]:
        # The cell is searched instead of split, since a class name may contain `separator`.
        padded_cell = separator + strip_escapes(cell) + separator
        return [separator + strip_escapes(name) + separator in padded_cell for name in class_names]

    return np.array([parse_cell(cell) for cell in cells])


def _find_output(run: RunResult, file_name: str) -> Path:
    path = run.directory / file_name
    latest_path = find_replaceable_path(path, "train")  # It has a number if the user edited the first file.
    if latest_path.exists():
        return latest_path
    if not path.exists():
        raise ArtifactError(f"{path.name} is missing (`muap train --resume --output RUN` writes it)")
    return path


def _is_score_reproduced(run: RunResult, logits: np.ndarray, targets: np.ndarray, expected: float | None) -> bool:
    (actual,) = compute_weighted_metrics(logits, targets, np.ones((1, len(logits))))[run.primary_metric]
    return expected is None or abs(actual - expected) <= SCORE_TOLERANCE


def _read_samples(run: RunResult, path: Path) -> ScoredSamples:
    with path.open(encoding="utf-8-sig", newline="") as file:
        columns = {strip_escapes(name): cells for name, *cells in zip(*csv.reader(file), strict=True)}
    class_names = list(run.scores["by_class"])
    unseen_labels = tuple(run.scores.get("unseen_labels", ()))
    is_predicted = None
    if run.is_multilabel:
        separator = run.settings["label_separator"]
        targets = _parse_multi_hot(columns["truth"], [*class_names, *unseen_labels], separator)
        is_predicted = _parse_multi_hot(columns["prediction"], class_names, separator)
    else:
        targets = _parse_class_indices(columns["truth"], [*class_names, *unseen_labels])
    hash_pairs = [cell.partition("-") for cell in columns["hash"]]
    return ScoredSamples(
        class_names=class_names,
        ids=columns["id"],
        labels=columns["truth"],
        case_names=columns["case"],
        text_hashes=[text_hash for text_hash, _, _ in hash_pairs],
        image_hashes=[image_hash for _, _, image_hash in hash_pairs],
        groups=np.array(columns["group"], int),
        targets=targets,
        probabilities=np.array([columns[strip_escapes(f"p_{name}")] for name in class_names], float).T,
        is_predicted=is_predicted,
        unseen_labels=unseen_labels,
    )


def load_scored_samples(run: RunResult) -> ScoredSamples:
    """Loads the predictions for the split that the report shows. Raises ArtifactError if they are missing or edited."""
    path = _find_output(run, SCORED_PREDICTIONS[run.split_name])
    with suppress(OSError, ValueError, KeyError, IndexError, csv.Error):
        samples = _read_samples(run, path)
        is_complete = len(samples.ids) == run.scores["samples"]
        if is_complete and _is_score_reproduced(run, samples.logits, samples.targets, run.scores[run.primary_metric]):
            return samples
    raise ArtifactError(f"{path.name} isn't as training wrote it")


def load_cross_fitted_logits(run: RunResult, samples: ScoredSamples) -> np.ndarray:
    """Returns the logits [samples, classes] behind the cross-fitted estimate of `run`, in the order of `samples`."""
    path = _find_output(run, CROSS_FITTED_LOGITS)
    with suppress(OSError, ValueError, EOFError):
        logits = np.load(path)
        is_complete = logits.shape == samples.probabilities.shape
        if is_complete and _is_score_reproduced(run, logits, samples.targets, run.estimate["value"]):
            return logits
    raise ArtifactError(f"{path.name} isn't as training wrote it")
