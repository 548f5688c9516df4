"""Combines the three checks of an audit, and ranks the samples."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np

from muap_fast.auditing.duplicates import Conflict, find_conflicts
from muap_fast.auditing.inputs import AuditInputs
from muap_fast.auditing.label_errors import LabelErrors, find_label_errors
from muap_fast.auditing.outliers import MAX_INLIER_SCORE, compute_outlier_scores

IssueKind = Literal["label_error", "conflicting_duplicate", "outlier"]
AuditRow = dict[str, Any]  # Its keys are `COLUMN_NAMES`.
COLUMN_NAMES = (
    *("id", "split", "issues", "label", "suggested_label", "error_probability"),
    *("duplicate_id", "duplicate_split", "outlier_score", "outlier_feature"),
)


@dataclass(frozen=True)
class Findings:
    inputs: AuditInputs
    label_errors: LabelErrors
    conflicts: dict[int, Conflict]  # by sample index
    outlier_scores: np.ndarray  # [towers, samples], -inf where a sample is not scored

    def get_issue_masks(self) -> dict[IssueKind, np.ndarray]:
        """Returns bool [samples] for each kind of issue."""
        return {
            "label_error": self.label_errors.is_error,
            "conflicting_duplicate": np.isin(np.arange(len(self.inputs.split)), list(self.conflicts)),
            "outlier": self.outlier_scores.max(0) > MAX_INLIER_SCORE,
        }

    def rank_samples(self) -> np.ndarray:
        """Returns all sample indices, worst first: problems with the label, then outliers, then the other samples."""
        masks = self.get_issue_masks()
        severities = np.nan_to_num(self.label_errors.probabilities)
        for index, conflict in self.conflicts.items():
            severities[index] = max(severities[index], conflict.disagreement)
        has_label_issue = masks["label_error"] | masks["conflicting_duplicate"]
        is_only_outlier = masks["outlier"] & ~has_label_issue
        severities = np.where(is_only_outlier, self.outlier_scores.max(0), severities)
        return np.lexsort([-severities, ~is_only_outlier, ~has_label_issue])

    def _format_target(self, target: np.ndarray) -> str | list[str]:
        labels = self.inputs.labels
        return list(compress(labels.names, target)) if labels.multilabel else labels.names[int(target)]

    def _suggest_label(self, index: int) -> str | list[str] | None:
        if self.label_errors.is_error[index]:
            return self._format_target(self.label_errors.suggested_targets[index])
        conflict = self.conflicts.get(index)
        if conflict is None or not conflict.is_outvoted:
            return None
        if self.inputs.is_training[index] and not self.inputs.is_training[conflict.other_index]:
            return None  # The suggestion would copy a validation or test label into the training split.
        return self._format_target(self.inputs.targets[conflict.other_index])

    def _build_row(self, index: int, issues: list[IssueKind]) -> AuditRow:
        inputs = self.inputs
        row = dict.fromkeys(COLUMN_NAMES) | {
            "id": inputs.split.ids[index],
            "split": str(inputs.split_names[index]),
            "issues": issues,
            "label": self._format_target(inputs.targets[index]),
            "suggested_label": self._suggest_label(index),
        }
        if np.isfinite(probability := self.label_errors.probabilities[index]):
            row["error_probability"] = float(probability)
        if conflict := self.conflicts.get(index):
            row["duplicate_id"] = inputs.split.ids[conflict.other_index]
            row["duplicate_split"] = str(inputs.split_names[conflict.other_index])
        tower_index = self.outlier_scores[:, index].argmax()
        if np.isfinite(outlier_score := self.outlier_scores[tower_index, index]):
            row["outlier_score"] = float(outlier_score)
            row["outlier_feature"] = inputs.towers[tower_index].name
        return row

    def build_rows(self, all_rows: bool = False) -> dict[int, AuditRow]:
        """Returns the rows by sample index, worst first. Without `all_rows`, only samples with an issue have one."""
        masks = self.get_issue_masks()
        rows = {}
        for index in self.rank_samples().tolist():
            issues = [kind for kind, mask in masks.items() if mask[index]]
            if not (issues or all_rows):
                break
            rows[index] = self._build_row(index, issues)
        return rows


def collect_findings(inputs: AuditInputs) -> Findings:
    label_errors = find_label_errors(
        inputs.towers,
        inputs.targets,
        len(inputs.labels.names),
        groups=inputs.groups,
        missing_mask=inputs.split.missing_mask,
        is_fitted=inputs.is_training,
    )
    outlier_scores = [
        compute_outlier_scores(tower, inputs.groups, inputs.split.missing_mask) for tower in inputs.towers
    ]
    return Findings(inputs, label_errors, find_conflicts(inputs.split), np.stack(outlier_scores))
