"""Fits what follows a classifier's logits on the validation split: the temperature, the thresholds and abstention."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from muap_fast.errors import ConfigError
from muap_fast.evaluation.calibration import fit_temperature
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.evaluation.rule_fitting import fit_abstention, fit_case_thresholds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.training.inputs import TrainingInputs


@dataclass(frozen=True)
class Calibration:
    temperature: float
    rule: DecisionRule  # for the logits divided by `temperature`
    compared_rule: DecisionRule | None = None  # It has the fitted thresholds, even under --no-fit-thresholds.


def _covers_kept_classes(inputs: TrainingInputs) -> bool:
    """Returns whether validation has at least half of the kept classes.

    A new class takes samples from those, so a precision that is measured without them is too high.
    """
    validation_labels = set(chain.from_iterable(inputs.dataset.splits["val"].labels or ()))
    return 2 * len(validation_labels.intersection(inputs.kept_classes)) >= len(inputs.kept_classes)


def validate_target_precision(inputs: TrainingInputs) -> None:
    if inputs.config.scoring.target_precision is None:
        return
    validation_split = inputs.dataset.splits.get("val")
    if validation_split is None or validation_split.labels is None:
        raise ConfigError("--target-precision is fitted on a labeled validation split: give --val or --val-fraction")
    if not _covers_kept_classes(inputs):
        raise ConfigError("--target-precision with --keep-classes needs --val with at least half of the kept classes")


def fit_calibration(inputs: TrainingInputs, scenarios: Scenarios | None, logits: np.ndarray | None) -> Calibration:
    """Fits to validation's `logits` [scenarios, classes]. Without them, the result leaves every default."""
    scoring = inputs.config.scoring
    rule = DecisionRule(inputs.labels.names, inputs.labels.multilabel)
    if scenarios is None or logits is None:
        return Calibration(1.0, rule)
    temperature = fit_temperature(*scenarios.select_mixture(logits)) if scoring.calibrate else 1.0
    compared_rule = None
    if rule.multilabel:
        compared_rule = replace(rule, thresholds=fit_case_thresholds(scenarios, logits, temperature))
        if scoring.fit_thresholds:
            rule = compared_rule
    if _covers_kept_classes(inputs):
        rule = fit_abstention(rule, scenarios, logits / temperature, scoring.target_precision)
    return Calibration(temperature, rule, compared_rule)
