"""The schema of the optional key `decisions` of `adapter.json`, which has the fitted fields of a `DecisionRule`."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field, StringConstraints, field_validator

from muap_fast.config.base import StoredModel
from muap_fast.errors import ArtifactError

MAX_CASE_COUNT = 256
MAX_CURVE_LENGTH = 1024

Probability = Annotated[float, Field(ge=0, le=1)]
Threshold = Annotated[float, Field(gt=0, lt=1)]
CaseName = Annotated[str, StringConstraints(max_length=4096)]
CurvePoint = Annotated[list[Probability], Field(min_length=2, max_length=2)]


class DecisionsEntry(StoredModel):
    thresholds: dict[CaseName, list[Threshold]] = Field(default={}, max_length=MAX_CASE_COUNT)
    precision_curve: list[CurvePoint] = Field(default=[], max_length=MAX_CURVE_LENGTH)
    min_confidence: Probability = 0.0

    @field_validator("precision_curve")
    @classmethod
    def _require_ascending_order(cls, curve: list[list[float]]) -> list[list[float]]:
        if any(point[0] >= next_point[0] or point[1] > next_point[1] for point, next_point in pairwise(curve)):
            raise ValueError("its precisions and confidences must ascend")
        return curve

    def require_matching_labels(self, label_count: int, multilabel: bool) -> None:
        if self.thresholds and not multilabel:
            raise ArtifactError("decisions.thresholds needs a multi-label task")
        if any(len(thresholds) != label_count for thresholds in self.thresholds.values()):
            raise ArtifactError(
                f"each case in decisions.thresholds must have {label_count:,} values, one for each label"
            )
