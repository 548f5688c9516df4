"""`metrics.json` is validated when it is saved and loaded, and older files are migrated."""

import copy
import shutil

import pytest
from pydantic import BaseModel, ValidationError

from muap_fast.artifacts import metrics_schema
from muap_fast.artifacts.stored_metrics import has_completed_steps, load_metrics, save_metrics
from muap_fast.errors import ArtifactError
from muap_fast.evaluation.descriptions import describe_estimate
from muap_fast.report.loading import load_study
from muap_fast.storage.files import write_json
from tests.support.fake_runs import make_probe_result, update_metrics, write_run


def test_every_field_has_description():
    models = [value for value in vars(metrics_schema).values() if isinstance(value, type(BaseModel))]
    assert metrics_schema.RunMetrics in models
    assert [name for model in models for name, field in model.model_fields.items() if not field.description] == []


def test_current_file_loads_unchanged_as_dict(tiny_run):
    assert type(tiny_run.metrics) is dict
    assert load_metrics(tiny_run.folder) == tiny_run.metrics


def test_undeclared_key_is_refused_on_save_and_kept_on_load(tiny_run, tmp_path):
    metrics = copy.deepcopy(tiny_run.metrics)
    metrics["test"]["by_case"]["complete"]["brier"] = 0.5
    with pytest.raises(ValidationError, match=r"test\.by_case\.complete\.brier"):
        save_metrics(tmp_path, metrics)
    assert not (tmp_path / "metrics.json").exists()
    write_json(tmp_path / "metrics.json", metrics)
    assert load_metrics(tmp_path) == metrics


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"steps": "4"}, "steps"),
        ({"headline": ["auroc"]}, "headline"),
        ({"test": None}, "test"),
        ({"test": {"samples": 3}}, "test.by_case"),
        ({"probe": [1]}, "probe"),
        ({"fingerprints": {"backbone": 1}}, "fingerprints.backbone"),
        ({"estimate": {"source": None, "value": None, "interval": None}}, "reason"),
        ({"estimate": {"source": "test", "value": 0.5, "samples": 2, "interval": [0.1]}}, "estimate.interval"),
    ],
)
def test_invalid_value_is_named_by_loader_and_report(tiny_run, tmp_path, changes, key):
    for file_name in ("settings.json", "metrics.json"):
        shutil.copy(tiny_run.folder / file_name, tmp_path)
    update_metrics(tmp_path, **changes)
    with pytest.raises(ArtifactError, match=rf"metrics\.json is corrupt: .*'{key}'"):
        load_metrics(tmp_path)
    (problem,) = load_study(tmp_path).problems_by_run.values()
    assert problem.startswith("unreadable") and key in problem


def test_migration_derives_estimate_from_test_score(tmp_path):
    metrics = load_metrics(write_run(tmp_path / "run", 0.6))
    assert describe_estimate(metrics) == "Test auroc 0.600, on 1,000 samples."


def test_migration_never_uses_validation_score_as_estimate(tmp_path):
    estimate = load_metrics(write_run(tmp_path / "run", 0.6, split="val"))["estimate"]
    assert estimate["value"] is None and "--test" in estimate["reason"]


@pytest.mark.parametrize("won", [False, True])
def test_migration_infers_probe_comparison(tmp_path, won):
    run_directory = update_metrics(write_run(tmp_path / "run", 0.6), probe=make_probe_result(won=won))
    assert load_metrics(run_directory)["probe"]["validated_better"] is won


@pytest.mark.parametrize(
    ("steps", "max_steps", "expected"), [(8, None, True), (3, None, False), (3, 3, True), (3, 4, False), (8, 9, True)]
)
def test_run_is_complete_at_total_steps_or_max_steps(steps, max_steps, expected):
    assert has_completed_steps({"steps": steps, "total_steps": 8}, max_steps) is expected
