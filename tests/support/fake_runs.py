"""Run directories with fake results, for tests of reports."""

import json

import numpy as np

from muap_fast.config.presets import PAPER_BACKBONE
from muap_fast.config.resolve import apply_recipe
from muap_fast.config.training import TrainOptions
from muap_fast.data.dataset import Labels
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.evaluation.metrics import compute_scores, get_primary_metric
from muap_fast.inference.prediction_csv import write_predictions
from muap_fast.inference.predictions import make_predictions
from muap_fast.storage.files import read_json_object, write_json

PAPER_SETTINGS = {
    "data": "/memes",
    "backbone": PAPER_BACKBONE,
    "plots": "all",
    "prompt_init": "authors",
    "missing": "image",
}
# Has syntax of spreadsheets, HTML, mathtext, LaTeX and Markdown.
MARKUP_TEXT = r"=<script>x</script> $\broken{$ | a_b & [c](d) 100%"
VISUALBERT_FINGERPRINTS = dict.fromkeys(["source of regions", "data set", "backbone", "tokenizer"], "a")


def resolve_settings(benchmark="hateful_memes", **overrides):
    """Returns the settings that a run on `benchmark` with the paper's protocol and `overrides` would store."""
    return apply_recipe(TrainOptions(**PAPER_SETTINGS | overrides), benchmark).to_saved_dict()


def write_run(
    directory, score, benchmark="hateful_memes", split="test", steps=4, label="hateful", samples=1000, **overrides
):
    """Writes a run with the AUROC `score` on `split`. Its log ends in a truncated line, as after a kill."""
    directory.mkdir(parents=True)
    case_scores = {"samples": samples, "auroc": score}
    split_scores = case_scores | {
        "by_case": {"complete": case_scores, "text_missing": {"samples": 0}},
        "by_class": {label: {"samples": samples, "precision": 0.5, "recall": 0.5, "f1": 0.5}},
    }
    metrics = {
        "headline": "auroc",
        split: split_scores,
        "best_step": steps,
        "steps": steps,
        "total_steps": 4,
        "benchmark": benchmark,
        "training_seconds": 1,
        "seconds": 2,
        "compute": "CPU",
        "ranks": 1,
    }
    write_json(directory / "settings.json", resolve_settings(benchmark, **overrides))
    write_json(directory / "metrics.json", metrics)
    log_line = json.dumps({"step": 1, "task_loss": 0.7, "val_auroc": score})
    (directory / "log.jsonl").write_text(log_line + '\n{"step": 2')
    return directory


def update_metrics(directory, **changes):
    write_json(directory / "metrics.json", read_json_object(directory / "metrics.json") | changes)
    return directory


def make_probe_result(**values):
    """Returns the `probe` entry of `metrics.json`, with `values` such as `won`."""
    return {"c": 1.0, "val": None} | values


def write_scored_run(
    directory,
    logits,
    targets,
    missing_mask=None,
    groups=None,
    class_names=None,
    id_prefix="",
    hashes="1-2",
    **overrides,
):
    """Writes a run with the scores and the `test_predictions.csv` of `logits` [samples, classes]."""
    sample_count = len(targets)
    logits = np.asarray(logits, np.float32)
    labels = Labels(tuple(class_names or map(str, range(logits.shape[1]))), targets.ndim == 2)
    missing_mask = np.zeros(sample_count, np.uint8) if missing_mask is None else missing_mask.astype(np.uint8)
    multi_hot = targets if labels.multilabel else np.eye(len(labels.names))[targets]
    true_labels = [[labels.names[index] for index in sample.nonzero()[0]] for sample in multi_hot]
    extra_columns = {"group": range(sample_count) if groups is None else groups, "hash": [hashes] * sample_count}

    write_run(directory, 0.5, **{"benchmark": None} | overrides)
    sample_ids = [f"{id_prefix}{index}" for index in range(sample_count)]
    rule = DecisionRule(labels.names, labels.multilabel)
    batch = make_predictions(sample_ids, missing_mask, logits, rule)
    write_predictions([batch], rule, "|", directory / "test_predictions.csv", true_labels, extra_columns)
    scores = compute_scores(logits, targets, missing_mask, labels)
    return update_metrics(directory, headline=get_primary_metric(labels), test=scores)
