"""The baselines that a run is compared with, and how its summary reports them."""

import re

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import muap_fast
from muap_fast.engine.executor import Executor
from muap_fast.runtime.library_versions import set_inverse_strength
from muap_fast.training import baselines, probe, tfidf
from tests.support import tiny
from tests.support.data_builders import write_csv

# The model takes no step, and the baselines' logits are not calibrated.
UNTRAINED_SETTINGS = {"max_steps": 0, "calibrate": False, "missing": "none", "missing_rate": None, "val_fraction": 0}


def train_on_texts(settings, directory, train_rows, test_rows, **overrides):
    for name, rows in (("train", train_rows), ("test", test_rows)):
        write_csv(directory / "data" / f"{name}.csv", [["text", "label"], *rows])
    return muap_fast.train(**settings | UNTRAINED_SETTINGS | {"data": directory / "data"} | overrides).metrics


@pytest.mark.parametrize(("class_count", "class_weight"), [(2, "none"), (3, "none"), (3, "balanced")])
def test_tfidf_matches_sklearn(tiny_settings, tmp_path, class_count, class_weight):
    rng = np.random.default_rng(0)
    rows = [(tiny.make_caption(rng, 5), "abc"[min(index % 7, class_count - 1)]) for index in range(60)]
    entries = train_on_texts(tiny_settings, tmp_path, rows[:40], rows[40:], class_weight=class_weight)["baselines"]
    texts, labels = zip(*rows, strict=True)
    features = TfidfVectorizer(sublinear_tf=True).fit(texts[:40]).transform(texts)
    reference = set_inverse_strength(
        LogisticRegression(tol=1e-8, max_iter=5000, class_weight=None if class_weight == "none" else class_weight), 100
    )
    expected = log_loss(labels[40:], reference.fit(features[:40], labels[:40]).predict_proba(features[40:]))
    assert entries["tfidf"]["test"]["loss"] == pytest.approx(expected, rel=0.01)
    assert entries["majority"]["test"]["accuracy"] == labels[40:].count("abc"[class_count - 1]) / 20


def test_summary_names_better_baseline_and_low_recall_classes(tiny_settings, tmp_path, capfd):
    rows = [("一只猫", "cat"), ("一只狗", "dog"), ("🐟", "fish")]  # The backbone knows none of these words.
    metrics = train_on_texts(
        tiny_settings, tmp_path, rows, [(f"{text}{index}", label) for index in range(3) for text, label in rows]
    )
    assert metrics["baselines"]["tfidf"]["test"]["accuracy"] == 1
    output = capfd.readouterr().err
    assert re.search(rf"accuracy of {metrics['test']['accuracy']:.3f} is beaten by .*TF-IDF \(1\.000\)\.", output)
    unrecalled_classes = [name for name, scores in metrics["test"]["by_class"].items() if scores["recall"] == 0]
    assert (
        unrecalled_classes
        and f"Hardly ever found: {', '.join(f'{name} (0 of 3)' for name in unrecalled_classes)}.\n" in output
    )


def test_recall_of_small_classes_is_pooled(tiny_settings, tmp_path, capfd):
    rows = [("one", "common")] * 21 + [("one", name) for name in "xyz"]
    train_on_texts(tiny_settings, tmp_path, rows, rows[-6:], max_steps=3, baselines=False)
    assert "found: x (0 of 1), y (0 of 1), z (0 of 1). Try --class-weight balanced." in capfd.readouterr().err


def test_multilabel_baselines_handle_constant_label(tiny_settings, tmp_path):
    rows = [("one", "all|a"), ("two", "all|b"), ("one two", "all|a|b"), ("ten", "all")]
    entries = train_on_texts(tiny_settings, tmp_path, rows, rows, task="multilabel")["baselines"]
    assert (entries["tfidf"]["test"]["f1_macro"], entries["majority"]["test"]["accuracy"]) == (1, 0.25)


def test_tfidf_reads_only_texts_that_model_receives(tiny_run, tiny_settings):
    entries = tiny_run.metrics["baselines"]
    assert entries["tfidf"]["trained_on"] == 29 - 9
    text_missing_scores = [entries[name]["test"]["by_case"]["text_missing"] for name in ("tfidf", "majority", "probe")]
    assert text_missing_scores[0]["accuracy"] == text_missing_scores[1]["accuracy"] and {
        scores["samples"] for scores in text_missing_scores
    } == {5}
    for index, overrides in enumerate([{"missing": "text", "missing_rate": 1}, {"text_column": ""}]):
        run = muap_fast.train(
            **tiny_settings | UNTRAINED_SETTINGS | overrides | {"output": tiny_settings["output"] / str(index)}
        )
        assert list(run.metrics["baselines"]) == ["majority", "probe"]


def test_probe_matches_sklearn_on_frozen_features(tiny_settings, tmp_path, monkeypatch):
    features = []
    compute_features = Executor.compute_features
    monkeypatch.setattr(
        Executor, "compute_features", lambda *args: features.append(compute_features(*args)) or features[-1]
    )
    data = tiny.write_data(tmp_path / "data", splits={"train": 29})
    (data / "test.csv").write_text((data / "train.csv").read_text().replace("ten", "two"))
    entry = muap_fast.train(**tiny_settings | UNTRAINED_SETTINGS | {"data": data}).metrics["baselines"]["probe"]
    # The model's pass over the test split is first.
    _, train, test = torch.cat([batch.matrix for batch in features]).cpu().split(29)
    scaler = StandardScaler().fit(train)
    labels = np.arange(29) % 3
    reference = set_inverse_strength(
        LogisticRegression(tol=1e-8, max_iter=5000), probe.DEFAULT_INVERSE_STRENGTH / 48
    ).fit(scaler.transform(train), labels)
    assert entry["test"]["loss"] == pytest.approx(
        log_loss(labels, reference.predict_proba(scaler.transform(test))), rel=0.01
    )


def test_probe_method_reuses_its_scores_as_baseline(tiny_settings, monkeypatch):
    monkeypatch.setattr("muap_fast.training.assessment.fit_probe_baseline", None)
    metrics = muap_fast.train(**tiny_settings, method="probe", max_steps=1).metrics
    assert metrics["baselines"]["probe"]["test"]["loss"] == metrics["test"]["loss"]


def test_large_training_split_is_subsampled_and_reported(tiny_settings, monkeypatch, capfd):
    monkeypatch.setattr(baselines, "MAX_SAMPLES", 2)  # This excludes one of the three classes.
    monkeypatch.setattr(baselines, "MIN_SAMPLES_PER_CLASS", 0)
    entries = muap_fast.train(**tiny_settings | UNTRAINED_SETTINGS | {"missing": "auto"}).metrics["baselines"]
    assert entries["tfidf"]["test"]["samples"] == entries["probe"]["test"]["without"]["text"]["samples"] == 15
    assert capfd.readouterr().err.count("saw 2 of 29 samples") == 2


def test_tfidf_keeps_every_word_with_many_classes(tiny_settings, tmp_path):
    """Each class's keyword is rarer than any of the 7,500 uninformative words."""
    rng = np.random.default_rng(0)
    class_count = 600
    noise = np.concatenate([rng.permutation(7500) for _ in range(4)]).reshape(3 * class_count - 300, -1)

    def make_row(index, words):
        label = f"c{index % class_count}"
        return " ".join([f"key{index % class_count}", *(f"w{word}" for word in words)]), label

    train = [make_row(index, words) for index, words in enumerate(noise)]
    test = [make_row(index, rng.choice(7500, 1)) for index in range(0, class_count, 6)]
    metrics = train_on_texts(tiny_settings, tmp_path, train, test, method="probe", max_text_len=4)
    entry = metrics["baselines"]["tfidf"]
    assert (entry["words"], entry["classifier"]) == (8100, "linear SVM")
    assert entry["test"]["accuracy"] > 0.95


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_subsample_keeps_rare_classes(monkeypatch, is_multilabel):
    monkeypatch.setattr(baselines, "MAX_SAMPLES", 400)
    classes = np.r_[np.zeros(20_000, int), np.arange(1, 10).repeat(3)]
    targets = np.eye(10, dtype=bool)[classes] if is_multilabel else classes
    indices = baselines.subsample_indices(np.arange(len(classes)), targets, 10)
    assert np.bincount(classes[indices]).tolist() == [400 - 27] + [3] * 9


def test_omitted_baseline_is_reported_with_reason(tiny_settings, monkeypatch, capfd):
    monkeypatch.setattr(baselines, "MAX_SAMPLES", 20)
    metrics = muap_fast.train(**tiny_settings | UNTRAINED_SETTINGS).metrics
    assert (list(metrics["baselines"]), list(metrics["omitted_baselines"])) == (["majority"], ["tfidf", "probe"])
    assert "Not compared with TF-IDF: its time limit allows only 20 of 29 samples" in capfd.readouterr().err


def test_svm_predicts_labels_independently(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(tfidf, "MAX_REGRESSION_WEIGHTS", 0)
    rows = [("one", "all|a"), ("two", "all|b"), ("one two", "all|a|b"), ("ten", "all")]
    entry = train_on_texts(tiny_settings, tmp_path, rows, rows, task="multilabel")["baselines"]["tfidf"]
    assert (entry["classifier"], entry["test"]["accuracy"]) == ("linear SVM", 1)


def test_word_pattern_keeps_combining_characters():
    assert re.findall(tfidf.WORD_PATTERN, "किताब cafe\u0301, 猫狗") == ["किताब", "cafe\u0301", "猫", "狗"]


@pytest.mark.parametrize("backbone", ["tiny_backbone", "tiny_siglip"])
def test_probe_selects_strong_penalty_on_random_labels(tiny_settings, tmp_path, request, backbone):
    rng = np.random.default_rng(0)
    data = tiny.write_data(tmp_path / "data", lambda _: rng.choice(list("abc")), {"train": 30, "val": 90})
    settings = tiny_settings | UNTRAINED_SETTINGS | {"data": data, "backbone": request.getfixturevalue(backbone)}
    assert muap_fast.train(**settings, metric="loss", method="muap").metrics["baselines"]["probe"]["c"] <= 0.1
