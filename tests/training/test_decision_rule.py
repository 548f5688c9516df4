"""A run's thresholds, abstention and unseen labels agree between its scores, predictions, report and export."""

import json
import runpy
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score

import muap_fast
from muap_fast.cli.main import main
from muap_fast.config.resolve import apply_recipe
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ArtifactError, ConfigError
from muap_fast.evaluation.cross_fit import MAX_FOLD_COUNT
from muap_fast.modalities.image.preprocessing import PILLOW_SETTINGS
from muap_fast.report import page
from muap_fast.report.loading import load_study
from muap_fast.report.scored_samples import load_cross_fitted_logits, load_scored_samples
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.storage.run_files import CROSS_FITTED_LOGITS
from tests.support import tiny
from tests.support.predictions import get_probabilities

SPLIT_SIZES = {"train": 150, "val": 120, "test": 80}


def make_rows(split_name, multilabel):
    """Returns texts whose words give the labels, with noise. Later words are rarer, and the test has a new label."""
    rng = np.random.default_rng(SPLIT_SIZES[split_name])
    shares = 1 / np.arange(1, 11)
    rows = []
    for index in range(SPLIT_SIZES[split_name]):
        words = rng.choice(tiny.WORDS, 2, p=shares / shares.sum()).tolist()
        if index < 10:
            words[0] = tiny.WORDS[index]
        is_ambiguous = index % 3 == 0
        text = " ".join(["one", *rng.choice(tiny.WORDS, 8)] if is_ambiguous else words[: 1 + multilabel])
        if split_name == "test" and index == 10:
            words[0] = "new"
        label = sorted(set(words)) if multilabel else words[0]
        rows.append({"id": f"{split_name}{index}", "text": text, "image": tiny.make_image(rng), "label": label})
    return rows


@pytest.fixture(scope="module")
def train_run(tiny_siglip, tmp_path_factory):
    def train_run(multilabel, split_names=tuple(SPLIT_SIZES), **settings):
        tables = {name: make_rows(name, multilabel) for name in split_names}
        defaults = {"backbone": tiny_siglip, "precision": "fp32", "method": "probe"}
        return muap_fast.train(**tables, **defaults | {"output": tmp_path_factory.mktemp("run")} | settings)

    return train_run


@pytest.fixture(scope="module")
def multilabel_run(train_run):
    return train_run(multilabel=True)


@pytest.fixture(scope="module")
def abstaining_run(train_run):
    return train_run(multilabel=False, target_precision=0.85)


def predict_test(predictor, multilabel, **options):
    rows = make_rows("test", multilabel)
    predictions = predictor.predict([row["text"] for row in rows], [row["image"] for row in rows], **options)
    return predictions, [row["label"] for row in rows]


def compute_f1(label_lists, predicted_lists):
    names = sorted(set().union(*label_lists, *predicted_lists))
    multi_hots = ([[name in labels for name in names] for labels in lists] for lists in (label_lists, predicted_lists))
    return f1_score(*multi_hots, average="macro")


def test_scores_are_those_of_the_predictions_at_the_fitted_thresholds(multilabel_run):
    predictor = muap_fast.load(multilabel_run, precision="fp32")
    predictions, label_lists = predict_test(predictor, multilabel=True)
    fitted_f1 = compute_f1(label_lists, [row["prediction"] for row in predictions])
    fixed_lists = [np.array(predictor.labels)[row > 0.5].tolist() for row in get_probabilities(predictions)]
    fixed_f1 = compute_f1(label_lists, fixed_lists)
    assert fitted_f1 != pytest.approx(fixed_f1)
    assert multilabel_run.metrics["estimate"]["value"] == pytest.approx(fitted_f1)
    evaluation = muap_fast.evaluate(multilabel_run, test=make_rows("test", True), precision="fp32", resamples=10)
    for scores in (multilabel_run.metrics["test"], *evaluation["results"]):
        by_threshold = {name: entry["f1_macro"] for name, entry in scores["by_threshold"].items()}
        assert by_threshold == pytest.approx({"fixed": fixed_f1, "fitted": fitted_f1})
        assert (scores["f1_macro"], scores["unseen_labels"]) == (by_threshold["fitted"], {"new": 1})


def test_every_baseline_gets_fitted_thresholds(multilabel_run):
    assert len(multilabel_run.metrics["baselines"]) == 3
    for baseline in multilabel_run.metrics["baselines"].values():
        fixed_f1, fitted_f1 = (entry["f1_macro"] for entry in baseline["test"]["by_threshold"].values())
        assert baseline["estimate"]["value"] == pytest.approx(fitted_f1) != fixed_f1


def test_run_without_thresholds_decides_at_one_half_and_reports_both(train_run, multilabel_run):
    run = train_run(multilabel=True, fit_thresholds=False, baselines=False)
    scores = run.metrics["test"]
    assert scores["by_threshold"] == multilabel_run.metrics["test"]["by_threshold"]
    assert scores["f1_macro"] == scores["by_threshold"]["fixed"]["f1_macro"]
    assert not muap_fast.load(run).decision_rule.thresholds


@pytest.mark.parametrize("benchmark_name", [None, "mmimdb", "food101", "hateful_memes"])
def test_only_the_benchmarks_keep_one_half(benchmark_name):
    assert apply_recipe(TrainOptions(), benchmark_name).scoring.fit_thresholds == (benchmark_name is None)


def test_cross_fitted_estimate_of_auto_and_the_baselines_uses_thresholds(train_run):
    settings = {"multilabel": True, "split_names": ("train", "val"), "method": "auto", "preset": "fast"}
    run = train_run(**settings)
    fixed_run = train_run(**settings, fit_thresholds=False, baselines=False)
    margins, logits = (np.load(result.folder / CROSS_FITTED_LOGITS) for result in (run, fixed_run))
    thresholds = logits - margins
    is_same_fold = np.abs(thresholds[:, None] - thresholds).max(2) < 1e-4  # All samples are complete.
    assert len(np.unique(is_same_fold, axis=0)) == MAX_FOLD_COUNT
    majority = run.metrics["baselines"]["majority"]
    assert majority["estimate"]["value"] > 2 * majority["val"]["by_threshold"]["fixed"]["f1_macro"]
    result = load_study(run.folder).only_run
    load_cross_fitted_logits(result, load_scored_samples(result))  # It raises unless they give the estimate.


def test_abstention_is_scored_as_the_adapter_predicts(abstaining_run):
    predictions, labels = predict_test(muap_fast.load(abstaining_run, precision="fp32"), multilabel=False)
    is_correct = [
        row["prediction"] == label for row, label in zip(predictions, labels, strict=True) if not row["abstained"]
    ]
    assert 0 < len(is_correct) < len(labels)
    evaluation = muap_fast.evaluate(abstaining_run, test=make_rows("test", False), precision="fp32", resamples=0)
    for scores in (abstaining_run.metrics["test"], *evaluation["results"]):
        assert scores["abstention"]["coverage"] == pytest.approx(len(is_correct) / len(labels))
        assert scores["abstention"]["precision"] == pytest.approx(np.mean(is_correct))
        assert scores["top5_accuracy"] > scores["accuracy"]
        assert sum(entry["samples"] for entry in scores["by_frequency"].values()) == len(labels) - 1
    assert abstaining_run.metrics["val"]["mixture"]["accuracy"] < 0.85


def test_commands_take_the_decision_options(abstaining_run, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("text,label\ntwo,two\nten nine four,new\n")
    arguments = [str(abstaining_run.folder), "--data", str(tmp_path / "new.csv")]
    output = ["--output", str(tmp_path / "out.jsonl")]
    main(["predict", *arguments, *output, "--top-k", "1", "--min-confidence", "0", "--device", "cpu"])
    row = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert list(row) == ["id", "prediction", "case", "confidence", "top1_label", "top1_probability"]
    main(["evaluate", *arguments, "--min-confidence", "1", "--no-check-overlap"])
    printed = capsys.readouterr().out
    assert "count as errors: new (1)" in printed and "leaves 0 of 2 samples" in printed and "Rare classes" in printed
    with pytest.raises(SystemExit):
        main(["predict", *arguments, *output, "--target-precision", "1"])
    assert "--target-precision 1 is above" in capsys.readouterr().err


def test_unsupported_target_precision_does_not_lose_the_run(tiny_settings, capsys):
    run = muap_fast.train(**tiny_settings, max_steps=1, baselines=False, target_precision=0.99)
    assert f"so the adapter aims for {run.metrics['max_precision']:g}" in capsys.readouterr().err


def test_target_precision_needs_validation(train_run):
    with pytest.raises(ConfigError, match="target_precision is fitted on a labeled validation split"):
        train_run(multilabel=False, split_names=("train",), val_fraction=0.0, target_precision=0.9)


@pytest.mark.parametrize(
    ("run_name", "score_name"),
    [("multilabel_run", "macro F1 at fitted thresholds"), ("abstaining_run", "precision with abstention")],
)
def test_report_reproduces_the_decisions(request, tmp_path, monkeypatch, run_name, score_name):
    monkeypatch.setattr(page, "render_charts", lambda *_: [])
    study = page.write_report(request.getfixturevalue(run_name).folder, tmp_path, max_error_count=80)
    assert not any("aren't shown" in notice for notice in study.notices)
    html = (tmp_path / "report.html").read_text()
    assert score_name in html and 'title="new"' in html


def test_export_decides_as_the_adapter_does(multilabel_run, tmp_path):
    pytest.importorskip("onnxscript")
    muap_fast.export(multilabel_run, tmp_path)
    options = {"top_k": 2, "min_confidence": 0.2}
    expected, _ = predict_test(muap_fast.load(multilabel_run, precision="fp32"), True, **options)
    with PILLOW_SETTINGS:
        actual, _ = predict_test(runpy.run_path(tmp_path / "predict.py")["Predictor"](tmp_path), True, **options)
    assert [row.pop("prediction") for row in actual] == [row.pop("prediction") for row in expected]
    assert actual == [pytest.approx(row, abs=1e-4) for row in expected]
    assert {row["abstained"] for row in actual} == {False, True}


@pytest.mark.parametrize(
    "decisions",
    [
        {"thresholds": {"complete": [0.5]}},
        {"thresholds": {"complete": [0.0] * 10}},
        {"precision_curve": [[0.9, 0.5], [0.8, 0.6]]},
        {"min_confidence": 2.0},
        {"top_k": 1},
    ],
)
def test_corrupt_decisions_are_rejected(multilabel_run, tmp_path, decisions):
    directory = shutil.copytree(multilabel_run.folder, tmp_path / "run")
    write_json(directory / "adapter.json", read_json_object(directory / "adapter.json") | {"decisions": decisions})
    with pytest.raises(ArtifactError, match=r"corrupt.*decisions"):
        muap_fast.load(directory)


def test_adapter_without_decisions_decides_at_one_half(multilabel_run, tmp_path):
    directory = shutil.copytree(multilabel_run.folder, tmp_path / "run")
    content = read_json_object(directory / "adapter.json")
    del content["decisions"]
    write_json(directory / "adapter.json", content)
    predictor = muap_fast.load(directory)
    for row in predict_test(predictor, multilabel=True)[0]:
        assert row["prediction"] == [label for label in predictor.labels if row[f"p_{label}"] > 0.5]
    with pytest.raises(ConfigError, match="which this adapter lacks"):
        predictor.predict(["one"], target_precision=0.5)
