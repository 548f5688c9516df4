"""Times what follows the logits: decisions and their files, scores, and fitting thresholds. Prints CPU seconds.

python -m bench.decisions --rows 1000000 --classes 2000
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.special import expit

from muap_fast.data.dataset import Labels
from muap_fast.evaluation.decisions import DecisionRule, PredictionBatch
from muap_fast.evaluation.metrics import ScoringContext
from muap_fast.evaluation.rule_fitting import fit_abstention, fit_case_thresholds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.inference.input_reader import CHUNK_SIZE
from muap_fast.inference.prediction_files import select_writer
from muap_fast.inference.predictions import make_predictions

TOP_K = 5


def time_call[T](title: str, call: Callable[[], T]) -> T:
    start_time = time.process_time()
    result = call()
    print(f"{title:<60} {time.process_time() - start_time:7.2f} s")
    return result


def iter_batches(rule: DecisionRule, logits: np.ndarray, row_count: int) -> Iterator[PredictionBatch]:
    """Yields `row_count` predictions in the predictor's chunks, cycling through `logits` [samples, classes]."""
    for start in range(0, row_count, CHUNK_SIZE):
        indices = np.arange(start, min(start + CHUNK_SIZE, row_count))
        yield make_predictions(list(map(str, indices.tolist())), indices % 3, logits[indices % len(logits)], rule)


def time_task(labels: Labels, row_count: int, validation_size: int, directory: Path) -> None:
    """Uses calibrated random logits, with about three labels a sample in a multi-label task."""
    rng = np.random.default_rng(0)
    class_count = len(labels.names)
    logits = 3 * rng.standard_normal((validation_size, class_count), np.float32) - np.float32(np.log(class_count) + 2.5)
    if labels.multilabel:
        targets = (rng.random(logits.shape, np.float32) < expit(logits)).astype(np.uint8)
    else:
        targets = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    scenarios = Scenarios(labels, targets, (np.arange(validation_size) % 3).astype(np.uint8))
    task = "multi-label" if labels.multilabel else "one label"
    prefix = f"{task}, {validation_size:,} samples"
    thresholds = {}
    if labels.multilabel:
        thresholds = time_call(f"{prefix}: fit thresholds", partial(fit_case_thresholds, scenarios, logits, 1.0))
    rule = DecisionRule(labels.names, labels.multilabel, thresholds)
    rule = time_call(f"{prefix}: fit abstention", partial(fit_abstention, rule, scenarios, logits, 0.8))
    context = ScoringContext(rule, rule, labels.names[::2])
    time_call(f"{prefix}: score", partial(scenarios.compute_scores, logits, context))

    rule = rule.with_options(top_k=TOP_K)
    for suffix in ("parquet", "csv"):
        path = directory / f"predictions.{suffix}"
        write_file = partial(select_writer(path, rule, "|"), iter_batches(rule, logits, row_count), path)
        time_call(f"{task}, {row_count:,} rows: decide and write top {TOP_K} as {suffix}", write_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=2000)
    parser.add_argument("--validation-size", type=int, default=20_000)
    arguments = parser.parse_args()
    names = tuple(f"class {index}" for index in range(arguments.classes))
    with TemporaryDirectory() as directory:
        for multilabel in (False, True):
            time_task(Labels(names, multilabel), arguments.rows, arguments.validation_size, Path(directory))


if __name__ == "__main__":
    main()
