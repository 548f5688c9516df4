"""A run's estimate of its primary metric on new samples. A score that selected the model is never used as one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from muap_fast.evaluation.cross_fit import CrossFit
from muap_fast.evaluation.intervals import CROSS_FIT_VARIANCE_FACTOR, compute_interval
from muap_fast.evaluation.metrics import get_primary_metric
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.weighted_metrics import compute_weighted_metrics
from muap_fast.modalities.modality import get_case_name

# The reasons why a run has no estimate.
TEST_SPLIT_HINT = "Give labeled test samples with --test"
NO_LABELED_SPLIT = (
    f"no labeled samples were held out. {TEST_SPLIT_HINT}, or a validation split with --val or --val-fraction"
)
ONE_GROUP = f"the validation samples form one group, which selected the weights. {TEST_SPLIT_HINT}"
SEARCHED_LAYER = f"the validation samples selected the fusion layer. {TEST_SPLIT_HINT}"
INHERITED_WEIGHTS = f"the validation samples may have selected the weights of --init-from. {TEST_SPLIT_HINT}"
UNRECORDED_CANDIDATES = (
    f"the checkpoint has no record of the candidates that validation selected among. {TEST_SPLIT_HINT}"
)


def describe_missing_estimate(reason: str) -> dict[str, Any]:
    """Returns the entry `estimate` of metrics.json for a run that has no estimate."""
    return {"source": None, "value": None, "interval": None, "reason": reason}


@dataclass(frozen=True)
class Estimator:
    """Computes the entry `estimate` of metrics.json on one split, for the model and for each baseline."""

    scenarios: Scenarios
    groups: np.ndarray  # [samples]

    def _build_estimate(self, logits: np.ndarray, variance_factor: float) -> dict[str, Any]:
        sample_count = self.scenarios.sample_count
        metric = get_primary_metric(self.scenarios.labels)
        logits = logits[:sample_count]
        targets = self.scenarios.targets[:sample_count]
        missing_mask = self.scenarios.missing_mask[:sample_count]

        def score_samples(is_included: np.ndarray) -> dict[str, Any]:
            (value,) = compute_weighted_metrics(logits, targets, is_included[None].astype(float))[metric].tolist()
            return {"value": None if np.isnan(value) else value, "samples": int(is_included.sum())}

        present_cases = np.unique(missing_mask).tolist()
        return {
            **score_samples(np.ones(sample_count, bool)),
            "interval": compute_interval(metric, logits, targets, self.groups, variance_factor=variance_factor),
            "groups": len(np.unique(self.groups)),
            "by_case": {get_case_name(case): score_samples(missing_mask == case) for case in present_cases},
        }

    def estimate_from_test(self, logits: np.ndarray) -> dict[str, Any]:
        """Returns the estimate from the test split's `logits` [scenarios, classes]."""
        return {"source": "test", **self._build_estimate(logits, variance_factor=1.0)}

    def estimate_from_cross_fit(self, cross_fit: CrossFit) -> dict[str, Any]:
        """Returns the estimate from the validation split, with a wider interval if there were several candidates."""
        variance_factor = CROSS_FIT_VARIANCE_FACTOR if cross_fit.candidate_count > 1 else 1.0
        estimate = self._build_estimate(cross_fit.logits, variance_factor)
        return {"source": "cross_fit", **estimate, "candidates": cross_fit.candidate_count}
