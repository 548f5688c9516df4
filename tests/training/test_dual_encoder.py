"""Complete runs on SigLIP and CLIP: the probe, the steps that start from it, the cache, and the adapter."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.cache.directory import list_stores
from muap_fast.engine import executor as executor_module
from muap_fast.errors import ArtifactError, ConfigError, DataError
from muap_fast.model.heads import MIN_FEATURE_SCALE, DualEncoderHead
from muap_fast.runtime.library_versions import set_inverse_strength
from muap_fast.training import preparation, probe
from tests.support import tiny
from tests.support.parity import METHOD_SETTINGS
from tests.support.reference_dual_encoder import ReferenceDualEncoder
from tests.support.run_comparison import assert_matches_single_rank, load_weights, read_losses
from tests.support.training_processes import build_two_rank_launcher, launch_training, wait_for_success
from tests.support.training_reference import train_reference_model

NO_VALIDATION = {"val_fraction": 0, "epochs": 6, "shuffle": "uniform"}


@pytest.fixture
def settings(tiny_settings, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    return tiny_settings | {"backbone": tiny_siglip}


@pytest.fixture
def train_only_data(tmp_path):
    return tiny.write_data(tmp_path / "data", splits={"train": 29})


def train_in_subdirectory(settings, name, **overrides):
    return muap_fast.train(**settings | {"output": settings["output"] / name} | overrides)


@pytest.mark.parametrize(
    ("method", "dropout"), [("head", 0.0), ("cross", 0.1), ("mpvr input", 0.0), ("mpvr attention", 0.0)]
)
def test_ten_steps_match_reference_model(settings, train_only_data, towers, device, method, dropout):
    settings |= METHOD_SETTINGS[method] | NO_VALIDATION | {"data": train_only_data, "backbone": towers, "lr": 1e-3}
    settings |= {"backbone_dropout": dropout, "label_smoothing": 0.1, "classifier_lr_scale": 2.0}
    initial_adapter = load_adapter(str(muap_fast.train(**settings, max_steps=0).folder))
    run = muap_fast.train(**settings, max_steps=10, resume=True)
    expected, losses = train_reference_model(settings, initial_adapter, steps=10, reference_class=ReferenceDualEncoder)
    assert read_losses(run.folder) == pytest.approx(losses, rel=1e-4)
    actual = load_weights(run)
    for name, tensor in expected.items():
        update_norm = (tensor.detach() - initial_adapter.tensors[name]).norm()
        assert (actual[name] - tensor.detach()).norm() <= 1e-3 * update_norm, name


@pytest.mark.parametrize("multilabel", [False, True])
def test_probe_matches_sklearn_logistic_regression(settings, tmp_path, multilabel):
    data = tiny.write_data(
        tmp_path / "data", lambda index: ["a", "b", "a|c" if multilabel else "c"][index % 3], {"train": 29}
    )
    task = {"task": "multilabel"} if multilabel else {}
    run = muap_fast.train(
        **settings | task | {"data": data, "val_fraction": 0, "missing": "none", "missing_rate": None}, method="probe"
    )
    rows = tiny.read_csv(data / "train.csv")
    tensors = load_weights(run)
    texts = [row["text"] for row in rows]
    images = [Image.open(data / row["image"]) for row in rows]
    reference = ReferenceDualEncoder(settings["backbone"], load_adapter(str(run.folder)).options, tensors)
    output = reference.model(*reference.preprocess_inputs(texts, images))
    text_features, image_features = (unit - unit.mean(0) for unit in (output.text_embeds, output.image_embeds))
    text_features, image_features = (
        features / features.norm(dim=1).mean() for features in (text_features, image_features)
    )
    inputs = torch.cat([text_features + image_features, text_features, image_features], 1).numpy()
    labels = [row["label"] for row in rows]

    def predict_with_sklearn(targets):
        regression = set_inverse_strength(LogisticRegression(tol=1e-8, max_iter=5000), probe.DEFAULT_INVERSE_STRENGTH)
        return regression.fit(inputs, targets).predict_proba(inputs)

    if multilabel:
        expected = np.stack([predict_with_sklearn([name in label for label in labels])[:, 1] for name in "abc"], 1)
    else:
        expected = predict_with_sklearn(labels)
    actual = [[row[f"p_{name}"] for name in "abc"] for row in muap_fast.load(run).predict(texts, images)]
    assert np.abs(actual - expected).max() < 2e-3 and run.metrics["steps"] == 0


@pytest.mark.parametrize(("missing", "has_ablations"), [("none", False), ("auto", True), ("both", True)])
def test_probe_examples_include_ablations_and_no_withheld_modality(settings, monkeypatch, missing, has_ablations):
    calls = []
    original_collect = probe.collect_cached_examples

    def collect_and_record(job, *arguments):
        examples = original_collect(job, *arguments)
        calls.append((job, examples))
        return examples

    monkeypatch.setattr(probe, "collect_cached_examples", collect_and_record)
    missing_rate = 0.5 if missing == "both" else None
    muap_fast.train(**settings | {"missing": missing, "missing_rate": missing_rate}, method="probe")
    ((job, examples),) = calls
    complete_count, image_only_count, text_only_count = np.bincount(job.inputs.draw_missing_mask("train"), minlength=3)
    ablation_count = complete_count if has_ablations else 0
    has_text, has_image = (values.any(1) for values in examples.features.values.values())
    actual = [int(mask.sum()) for mask in (has_text & has_image, ~has_text & has_image, has_text & ~has_image)]
    assert actual == [complete_count, image_only_count + ablation_count, text_only_count + ablation_count]
    assert sum(actual) == len(examples.targets)


def test_initial_head_has_smaller_weights_than_probe(settings, monkeypatch):
    settings |= {"val_fraction": 0, "data": None, "train": settings["data"] / "train.csv"}

    def fit_classifier_weight(name, method):
        return load_weights(train_in_subdirectory(settings, name, method=method, max_steps=0))["classifier.weight"]

    initial_weight = fit_classifier_weight("muap", "muap")
    probe_weight = fit_classifier_weight("probe", "probe")
    monkeypatch.setattr(probe, "DEFAULT_INVERSE_STRENGTH", probe.INITIAL_INVERSE_STRENGTH)
    torch.testing.assert_close(initial_weight, fit_classifier_weight("regularized", "probe"), atol=1e-3, rtol=0)
    assert probe_weight.norm() > 2 * initial_weight.norm()


def test_probe_that_validates_best_becomes_adapter(settings):
    probe_only = train_in_subdirectory(settings, "probe", method="probe")
    diverged = train_in_subdirectory(settings, "diverged", lr=100.0, epochs=1, batch_size=29)
    assert diverged.metrics["probe"]["won"] and load_adapter(str(diverged.folder)).options.method == "probe"
    torch.testing.assert_close(load_weights(diverged), load_weights(probe_only), atol=1e-3, rtol=0)
    assert diverged.metrics["test"]["loss"] == pytest.approx(probe_only.metrics["test"]["loss"], rel=1e-3)
    resumed = train_in_subdirectory(settings, "diverged", lr=100.0, epochs=1, batch_size=29, resume=True)
    assert resumed.metrics["probe"] == diverged.metrics["probe"]
    assert 0 < probe_only.metrics["training_seconds"] < probe_only.metrics["seconds"]  # The fit counts as training.


@pytest.mark.parametrize("method", ["muap", "probe"])
def test_run_evaluate_and_predict_agree(settings, towers, tiny_data, method):
    run = muap_fast.train(**settings | {"backbone": towers}, method=method)
    assert json.loads((run.folder / "adapter.json").read_text())["format_version"] == 3
    assert ("prompts.text" in load_weights(run)) == (method == "muap")
    for cache in (True, False):
        as_trained, complete = muap_fast.evaluate(run, data=tiny_data, missing=["both", "none"], cache=cache)["results"]
        assert as_trained["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)
    rows = tiny.read_csv(tiny_data / "test.csv")
    predicted = muap_fast.load(run).predict([row["text"] for row in rows], [tiny_data / row["image"] for row in rows])
    loss = -np.mean([np.log(prediction[f"p_{row['label']}"]) for prediction, row in zip(predicted, rows, strict=True)])
    assert loss == pytest.approx(complete["loss"], rel=1e-4)


def test_frozen_layers_run_once_and_only_for_present_modalities(settings, train_only_data, monkeypatch):
    sequence_counts = [0, 0]  # by tower
    original_compute = executor_module.compute_prefix_outputs

    def count_and_compute(encoder, dispatcher, batch):
        for tower_index, sequences in batch.towers.items():
            sequence_counts[tower_index] += len(sequences["output_index"])
        return original_compute(encoder, dispatcher, batch)

    monkeypatch.setattr(executor_module, "compute_prefix_outputs", count_and_compute)
    settings |= NO_VALIDATION | {"data": train_only_data, "kernels": "torch"}
    first = train_in_subdirectory(settings, "first")
    assert sequence_counts == [29 - 9, 29 - 8]  # Of 17 incomplete samples, 9 lack their text.
    second = train_in_subdirectory(settings, "second")
    assert sequence_counts == [29 - 9, 29 - 8]
    torch.testing.assert_close(load_weights(second), load_weights(first), atol=0, rtol=0)
    train_in_subdirectory(settings, "all cases", missing="auto", missing_rate=None, max_steps=1)
    assert sequence_counts == [29, 29]
    assert sum(store.size_bytes for store in list_stores() if "holds" not in store.settings) < 29 * 9 * 48


def test_cached_run_matches_uncached_after_files_change(settings, train_only_data):
    settings |= NO_VALIDATION | {"data": train_only_data, "max_steps": 3, "missing": "auto", "missing_rate": None}
    train_in_subdirectory(settings, "before")
    tiny.make_image(np.random.default_rng(9)).save(train_only_data / "train0.png")
    table = train_only_data / "train.csv"
    table.write_text(table.read_text().replace("ten", "two"))
    logs = [tiny.read_log(train_in_subdirectory(settings, str(cache), cache=cache).folder) for cache in (True, False)]
    cached, uncached = ([line["loss"] for line in log] for log in logs)
    assert cached == pytest.approx(uncached, rel=1e-3)


def test_resumed_run_is_bit_identical(settings):
    settings |= {"method": "muap"}
    train_in_subdirectory(settings, "resumed", max_steps=5)
    torch.testing.assert_close(
        load_weights(train_in_subdirectory(settings, "resumed", resume=True)),
        load_weights(train_in_subdirectory(settings, "uninterrupted")),
        atol=0,
        rtol=0,
    )


def test_feature_cache_is_keyed_by_precision(settings, tmp_path, monkeypatch):
    exact = train_in_subdirectory(settings, "fresh", method="probe").metrics["test"]["loss"]
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "another cache"))
    assert train_in_subdirectory(settings, "half", method="probe", precision="fp16").metrics["test"]["loss"] != exact
    assert train_in_subdirectory(settings, "after half", method="probe").metrics["test"]["loss"] == pytest.approx(
        exact, rel=1e-6
    )


def test_standardization_bounds_low_variance_modality():
    head = DualEncoderHead(8, 2)
    text, image = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)).chunk(2, dim=1)
    present = dict.fromkeys(["text", "image"], torch.ones(50, dtype=torch.bool))
    head.fit_standardization({"text": text, "image": 1 + 0.01 * image}, present)
    standardized = head.standardize_features({"text": text, "image": image}, present)
    assert standardized.unflatten(1, (2, 8)).norm(dim=2).max() <= 2 / MIN_FEATURE_SCALE


@pytest.mark.parametrize(("cache", "retention_bytes"), [(True, 0), (False, 0), (True, 2**30)])
def test_touched_file_fails_only_if_it_is_decoded_again_for_the_cache(
    settings, train_only_data, monkeypatch, cache, retention_bytes
):
    monkeypatch.setattr("muap_fast.embedding.images.get_retention_budget", lambda *_: retention_bytes)
    original_build = preparation.build_executor
    monkeypatch.setattr(
        preparation,
        "build_executor",
        lambda *args: (train_only_data / "train0.png").chmod(0o400) or original_build(*args),
    )
    should_fail = cache and not retention_bytes
    with pytest.raises(DataError, match="changed while it was being read") if should_fail else nullcontext():
        muap_fast.train(
            **settings | {"data": train_only_data, "missing": "none", "missing_rate": None}, cache=cache, max_steps=1
        )


def test_resuming_probe_with_changed_data_keeps_adapter(settings, tiny_data, tmp_path):
    settings |= {"data": shutil.copytree(tiny_data, tmp_path / "data"), "method": "probe"}
    muap_fast.train(**settings)
    tiny.make_image(np.random.default_rng(9)).save(tmp_path / "data/train0.png")
    with pytest.raises(ArtifactError, match="the data set changed"):
        muap_fast.train(**settings, resume=True)
    (settings["output"] / "checkpoint.safetensors").unlink()
    with pytest.raises(ArtifactError, match="would replace its adapter"):
        muap_fast.train(**settings, resume=True)


def test_text_only_data_trains_and_predicts(settings, tiny_data):
    run = muap_fast.train(**settings | {"image_column": "", "missing": "auto", "missing_rate": None}, max_steps=2)
    (row,) = muap_fast.load(run).predict(["one"], [tiny_data / "test0.png"])
    assert row["p_a"] + row["p_b"] + row["p_c"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_text_len": 16}, "max_text_len must be 24 for this backbone"),
        ({"placeholder": "drop"}, "placeholder have no effect on a SigLIP"),
        ({"prompt_layers": 5}, "more than the backbone's 4 layers"),
        ({"first_prompt_layer": -1}, "from layer -1 is more than"),
    ],
)
def test_inapplicable_settings_are_rejected(settings, overrides, message):
    with pytest.raises(ConfigError, match=message):
        muap_fast.train(**settings | overrides)
    assert not settings["output"].exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a CPU run in this process")
def test_two_ranks_match_one(settings):
    settings |= {"max_steps": 4, "lr": 1e-3}
    with launch_training(build_two_rank_launcher(), settings) as process:
        wait_for_success(process)
    assert_matches_single_rank(settings)


def test_sweep_and_report_keep_requested_methods(settings, tmp_path):
    (tmp_path / "grid.yaml").write_text("grid:\n  method: [probe, mpvr]\n")
    flags = tiny.to_flags(
        settings | {"output": tmp_path / "sweep", "prompt_length": None, "epochs": 1, "lr": 100, "batch_size": 29}
    )
    result = tiny.run_cli("sweep", tmp_path / "grid.yaml", *flags)
    assert result.returncode == 0 and "for 2 of 2 runs" in result.stderr, result.stderr
    assert tiny.run_cli("report", tmp_path / "sweep").returncode == 0
    assert [row["method"] for row in tiny.read_csv(tmp_path / "sweep/report/scores.csv")] == ["probe", "mpvr"]
    (row,) = tiny.read_csv(tmp_path / "sweep/report/probe.csv")
    assert (row["method"], float(row["mean"])) == ("mpvr", 100) and "scores are mpvr's" in result.stderr
    assert load_adapter(str(next(tmp_path.glob("sweep/*method=mpvr*")))).options.method == "mpvr"


@pytest.mark.parametrize(
    ("overrides", "shape"), [({}, (8, 3, -3)), ({"prompt_length": 16, "prompt_layers": 1}, (16, 1, -1))]
)
def test_prompts_default_to_last_layers(tiny_siglip, tiny_data, tmp_path, overrides, shape):
    run = muap_fast.train(data=tiny_data, backbone=tiny_siglip, output=tmp_path, max_steps=0, **overrides)
    saved = json.loads((run.folder / "settings.json").read_text())
    assert (saved["prompt_length"], saved["prompt_layers"], saved["first_prompt_layer"]) == shape
