"""Converts logits to the rows that `predict` returns and writes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from muap_fast.config.base import format_flag
from muap_fast.config.inference import AbstentionOptions
from muap_fast.errors import ConfigError
from muap_fast.evaluation.calibration import compute_probabilities
from muap_fast.evaluation.decisions import DecisionRule, PredictionBatch
from muap_fast.evaluation.metrics import get_case_names

Prediction = dict[str, Any]  # One row, whose keys are those of `DecisionRule.column_types`, in that order.
PREDICTION_COLUMN_INDEX = 1


def apply_decision_options(rule: DecisionRule, options: AbstentionOptions) -> DecisionRule:
    """Returns `rule` with `options`. Raises `ConfigError` if the rule can't satisfy them."""
    try:
        return rule.with_options(**options.to_flat_dict())
    except ValueError as error:
        message = str(error)
        for name in type(options).model_fields:
            message = message.replace(name, format_flag(name))
        raise ConfigError(message) from None


def make_predictions(
    ids: Sequence[str], missing_mask: np.ndarray, logits: np.ndarray, rule: DecisionRule
) -> PredictionBatch:
    """Returns the predictions of `rule` for `missing_mask` [samples] and `logits` [samples, classes]."""
    return rule.make_batch(ids, get_case_names(missing_mask), compute_probabilities(logits, rule.multilabel))


def iter_rows(batches: Iterable[PredictionBatch]) -> Iterator[Prediction]:
    for batch in batches:
        yield from batch.iter_rows()


def iter_table_rows(batch: PredictionBatch, separator: str) -> Iterator[tuple[list[Any], list[float]]]:
    """Yields each sample's cells and probabilities, with `separator` between the labels of a multi-label prediction."""
    for *cells, probabilities in zip(*batch.columns, batch.probabilities, strict=True):
        if isinstance(cells[PREDICTION_COLUMN_INDEX], list):
            cells[PREDICTION_COLUMN_INDEX] = separator.join(cells[PREDICTION_COLUMN_INDEX])
        yield cells, probabilities.tolist()
