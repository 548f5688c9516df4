"""The run's estimate, which comes from the test split, is cross-fitted on validation, or is omitted with a reason."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from scipy.stats import binomtest

import muap_fast
from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.data.dataset import Labels
from muap_fast.evaluation.cross_fit import CrossFit, Folds
from muap_fast.evaluation.estimate import Estimator
from muap_fast.evaluation.metrics import get_primary_metric
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.weighted_metrics import compute_weighted_metrics
from tests.support import tiny


def simulate_selection(draw_logits, class_count, group_count, group_size=1, candidate_count=20, trial_count=150):
    """Returns each trial's best validation score and its cross-fitted estimate. Labels are stratified."""
    rng = np.random.default_rng(0)
    groups = np.arange(group_count).repeat(group_size)
    labels = Labels(tuple(map(str, range(class_count))), False)
    scenarios = Scenarios(labels, groups % class_count, np.zeros(len(groups), int))
    metric = get_primary_metric(labels)
    folds = Folds(scenarios, groups, metric, scenarios.targets)
    estimator = Estimator(scenarios, groups)
    best_scores = []
    estimates = []
    for _ in range(trial_count):
        candidates = [draw_logits(rng, (group_count, class_count))[groups] for _ in range(candidate_count)]
        weights = np.ones((1, len(groups)))
        best_scores.append(
            max(compute_weighted_metrics(logits, scenarios.targets, weights)[metric][0] for logits in candidates)
        )
        cross_fit = reduce(CrossFit.merge, map(folds.score_candidate, candidates))
        estimates.append(estimator.estimate_from_cross_fit(cross_fit))
    return np.array(best_scores), estimates


def draw_noise(rng, shape):
    return rng.normal(size=shape) * rng.uniform(0.1, 5)


def draw_nearly_constant(rng, shape):
    return rng.normal(size=shape) + 9 * rng.normal(size=shape[1])


@pytest.mark.parametrize(
    ("draw_logits", "class_count", "group_size", "min_selection_bias"),
    [(draw_noise, 4, 1, 0.1), (draw_noise, 4, 4, 0.1), (draw_noise, 2, 1, 0.1), (draw_nearly_constant, 4, 1, 0.02)],
)
def test_estimate_is_unbiased_on_random_labels(draw_logits, class_count, group_size, min_selection_bias):
    best_scores, estimates = simulate_selection(draw_logits, class_count, 28, group_size)
    random_score = 1 / class_count
    values = np.array([estimate["value"] for estimate in estimates])
    assert best_scores.mean() > random_score + min_selection_bias
    assert values.mean() == pytest.approx(random_score, abs=3 * values.std() / len(values) ** 0.5)
    assert (
        np.mean([estimate["interval"][0] <= random_score <= estimate["interval"][1] for estimate in estimates]) >= 0.94
    )


def test_estimate_is_unbiased_when_validation_class_frequencies_vary():
    rng = np.random.default_rng(0)
    groups = np.arange(28)
    values = []
    for _ in range(150):
        scenarios = Scenarios(Labels(tuple("abcd"), False), rng.integers(4, size=28), np.zeros(28, int))
        folds = Folds(scenarios, groups, "accuracy", rng.integers(4, size=250))
        cross_fit = reduce(
            CrossFit.merge, (folds.score_candidate(draw_nearly_constant(rng, (28, 4))) for _ in range(20))
        )
        values.append((cross_fit.logits.argmax(1) == scenarios.targets).mean())
    assert np.mean(values) == pytest.approx(0.25, abs=3 * np.std(values) / len(values) ** 0.5)


@pytest.mark.parametrize("metric", ["accuracy", "f1_macro", "loss"])
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_dominant_candidate_predicts_every_fold(metric, is_multilabel):
    rng = np.random.default_rng(0)
    multi_hot = np.eye(3)[np.arange(30) % 3]
    scenarios = Scenarios(
        Labels(tuple("abc"), is_multilabel), multi_hot if is_multilabel else multi_hot.argmax(1), np.zeros(30, int)
    )
    candidates = [rng.normal(size=(30, 3)), 8 * multi_hot - 4, rng.normal(size=(30, 3))]
    cross_fit = reduce(
        CrossFit.merge, map(Folds(scenarios, np.arange(30), metric, scenarios.targets).score_candidate, candidates)
    )
    assert cross_fit.candidate_count == 3 and np.array_equal(cross_fit.logits, candidates[1])


@pytest.fixture(scope="module")
def table_data(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("table"), splits={"train": 45})


@pytest.fixture
def table_settings(tiny_settings, table_data):
    return tiny_settings | {"data": table_data, "val_fraction": 0.4, "missing": "auto", "missing_rate": None}


def test_estimate_uses_test_split_if_present(tiny_run):
    estimate = tiny_run.metrics["estimate"]
    accuracy = tiny_run.metrics["test"]["accuracy"]
    assert (estimate["source"], estimate["value"]) == ("test", accuracy)
    assert estimate["interval"] == pytest.approx(list(binomtest(round(15 * accuracy), 15).proportion_ci()))
    assert "95% interval {:.3f} to {:.3f}".format(*estimate["interval"]) in (tiny_run.folder / "README.md").read_text()


def test_estimate_is_cross_fitted_without_test_split(table_settings, capfd):
    run = muap_fast.train(**table_settings)
    estimate = run.metrics["estimate"]
    baselines = run.metrics["baselines"]
    assert (estimate["source"], estimate["candidates"]) == ("cross_fit", 3)
    assert estimate["samples"] == run.metrics["val"]["samples"]
    assert {name: baseline["estimate"]["candidates"] for name, baseline in baselines.items()} == {
        "majority": 1,
        "tfidf": 4,
        "probe": 10,
    }
    assert run.metrics["val"]["used_for_selection"]
    for text in (capfd.readouterr().err, (run.folder / "README.md").read_text()):
        assert f"Cross-fitted accuracy {estimate['value']:.3f} (95% interval" in text
        assert "too high to be an estimate" in text


@pytest.mark.parametrize("backbone", ["tiny_backbone", "tiny_siglip"])
def test_resumed_run_has_same_estimate(table_settings, tmp_path, request, backbone):
    table_settings |= {"backbone": request.getfixturevalue(backbone), "baselines": False}
    expected = muap_fast.train(**table_settings | {"output": tmp_path / "uninterrupted"})
    for max_steps in (0, 5, 8, None, None):
        run = muap_fast.train(**table_settings, max_steps=max_steps, resume=True)
    assert run.metrics["estimate"] == expected.metrics["estimate"]
    assert len({(result.folder / "cross_fitted_logits.npy").read_bytes() for result in (run, expected)}) == 1


@pytest.mark.parametrize(
    ("overrides", "candidate_count"), [({}, 13), ({"method": "muap"}, 3), ({"method": "probe"}, 10)]
)
def test_cross_fit_counts_probe_and_prompt_candidates(table_settings, tiny_siglip, overrides, candidate_count):
    run = muap_fast.train(**table_settings | overrides | {"backbone": tiny_siglip}, baselines=False)
    assert run.metrics["estimate"]["candidates"] == candidate_count


def assert_no_estimate(run, reason, output):
    assert run.metrics["estimate"]["value"] is None and reason in run.metrics["estimate"]["reason"]
    assert "No estimate of the accuracy" in output and "--test" in output and "is beaten by" not in output


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [({"val_fraction": 0}, "no labeled samples"), ({"method": "ma", "epochs": 1}, "selected the fusion layer")],
)
def test_missing_estimate_reports_reason_and_flag(table_settings, capfd, overrides, reason):
    assert_no_estimate(muap_fast.train(**table_settings | overrides), reason, capfd.readouterr().err)


def test_init_from_gives_no_cross_fitted_estimate(table_settings, tmp_path, capfd):
    initial_run = muap_fast.train(**table_settings | {"output": tmp_path / "source"}, baselines=False)
    capfd.readouterr()
    run = muap_fast.train(**table_settings, init_from=initial_run.folder, max_steps=1)
    assert_no_estimate(run, "--init-from", capfd.readouterr().err)


@pytest.mark.parametrize("dropped_fields", [{}, {"best": None, "best_weights": {}}], ids=["with best", "without best"])
def test_checkpoint_without_cross_fit_gives_no_estimate(table_settings, capfd, dropped_fields):
    path = muap_fast.train(**table_settings, max_steps=5).folder / "checkpoint.safetensors"
    replace(load_checkpoint(path), cross_fit={}, **dropped_fields).save(path)
    for max_steps in (9, None):
        capfd.readouterr()
        run = muap_fast.train(**table_settings, max_steps=max_steps, resume=True)
    assert_no_estimate(run, "the checkpoint", capfd.readouterr().err)
