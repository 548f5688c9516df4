"""Flips some of a data set's training labels, and compares what `muap audit` and cleanlab find on the same features."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss, precision_recall_fscore_support
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from muap_fast.auditing.inputs import AuditInputs, load_audit_inputs
from muap_fast.auditing.label_errors import find_label_errors
from muap_fast.auditing.out_of_fold import fit_kernel
from muap_fast.storage.markdown import format_markdown_table

CLEANLAB_FILTERS = ("prune_by_noise_rate", "both", "confident_learning")  # The first is its default.
PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0)
FOLD_COUNT = 10
HEADER = ("Method", "Flagged", "Precision", "Recall", "F1", "Average precision", "Right suggestion")


class Detection(NamedTuple):
    """Each array is [samples]."""

    is_flagged: np.ndarray
    suspicion: np.ndarray  # ranks the samples
    suggested_targets: np.ndarray


def flip_labels(targets: np.ndarray, class_count: int, flip_rate: float, seed: int) -> np.ndarray:
    """Gives `flip_rate` of `targets` [samples] one of the other classes, uniformly at random."""
    rng = np.random.default_rng(seed)
    indices = rng.choice(len(targets), round(flip_rate * len(targets)), replace=False)
    flipped = targets.copy()
    flipped[indices] = (targets[indices] + rng.integers(1, class_count, len(indices))) % class_count
    return flipped


def build_feature_matrix(inputs: AuditInputs) -> np.ndarray:
    """Returns the features that the audit's kernels read, side by side, with zeros for a missing modality."""
    blocks = []
    for tower in inputs.towers:
        standardized = fit_kernel(tower, np.flatnonzero(tower.is_present)).standardize_features(tower.values)
        blocks.append(standardized.cpu() * torch.from_numpy(tower.is_present)[:, None])
    # An L2-regularized fit is invariant to this rotation, which leaves at most as many columns as samples.
    left_vectors, singular_values, _ = torch.linalg.svd(torch.cat(blocks, dim=1), full_matrices=False)
    return (left_vectors * singular_values).numpy()


def iter_detections(inputs: AuditInputs, matrix: np.ndarray, targets: np.ndarray) -> Iterator[tuple[str, Detection]]:
    errors = find_label_errors(
        inputs.towers,
        targets,
        len(inputs.labels.names),
        groups=inputs.groups,
        missing_mask=inputs.split.missing_mask,
        is_fitted=inputs.is_training,
    )
    yield "`muap audit`", Detection(errors.is_error, np.nan_to_num(errors.probabilities), errors.suggested_targets)

    folds = list(StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0).split(matrix, targets, inputs.groups))
    candidates = [
        cross_val_predict(
            LogisticRegression(alpha=penalty, max_iter=1000), matrix, targets, cv=folds, method="predict_proba"
        )
        for penalty in PENALTIES
    ]
    probabilities = min(candidates, key=lambda candidate: log_loss(targets, candidate))
    suspicion = 1 - get_label_quality_scores(targets, probabilities)
    for filter_name in CLEANLAB_FILTERS:
        is_flagged = find_label_issues(targets, probabilities, filter_by=filter_name, n_jobs=1)
        yield f"cleanlab, `{filter_name}`", Detection(is_flagged, suspicion, probabilities.argmax(1))


def score_detection(detection: Detection, true_targets: np.ndarray, noisy_targets: np.ndarray) -> list[float]:
    """Returns the columns of `HEADER` after the first. Suggestions are scored on the flips that were found."""
    is_flipped = true_targets != noisy_targets
    precision, recall, f1, _ = precision_recall_fscore_support(
        is_flipped, detection.is_flagged, average="binary", zero_division=0
    )
    is_detected = is_flipped & detection.is_flagged
    suggestion_accuracy = (detection.suggested_targets == true_targets)[is_detected].sum() / max(1, is_detected.sum())
    average_precision = average_precision_score(is_flipped, detection.suspicion)
    return [detection.is_flagged.sum(), precision, recall, f1, average_precision, suggestion_accuracy]


def compare_methods(inputs: AuditInputs, flip_rate: float, seed_count: int) -> str:
    """Returns a table of means over the seeds, followed by what each method flags without any flip."""
    matrix = build_feature_matrix(inputs)
    scores_by_method = defaultdict(list)
    for seed in range(seed_count):
        noisy_targets = flip_labels(inputs.targets, len(inputs.labels.names), flip_rate, seed)
        for method, detection in iter_detections(inputs, matrix, noisy_targets):
            scores_by_method[method].append(score_detection(detection, inputs.targets, noisy_targets))
    rows = []
    for method, detection in iter_detections(inputs, matrix, inputs.targets):
        flagged_count, *means = np.mean(scores_by_method[method], axis=0)
        _, *deviations = np.std(scores_by_method[method], axis=0)
        cells = [f"{mean:.3f} ± {deviation:.3f}" for mean, deviation in zip(means, deviations, strict=True)]
        rows.append([method, f"{flagged_count:.1f}", *cells, str(detection.is_flagged.sum())])
    return format_markdown_table([*HEADER, "Flagged without flips"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.audit", description=__doc__)
    parser.add_argument("train", help="table with one label for each sample")
    parser.add_argument("--backbone", help="directory or hub id (default: that of muap audit)")
    parser.add_argument("--flip-rate", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=10, help="number of seeds, from 0")
    parser.add_argument("--missing-rate", type=float, default=0.0, help="fraction of samples that lack a modality")
    arguments = parser.parse_args(argv)
    settings = {"train": arguments.train, "backbone": arguments.backbone}
    if arguments.missing_rate:
        settings |= {"missing": "both", "missing_rate": arguments.missing_rate}
    print(compare_methods(load_audit_inputs(settings, tables={}), arguments.flip_rate, arguments.seeds))


if __name__ == "__main__":
    main()
