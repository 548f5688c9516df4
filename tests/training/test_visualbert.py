"""VisualBERT on the product's ordinary path, with both kinds of regions."""

import json
import pickle
import shutil
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import VisualBertForPreTraining

import muap_fast
from muap_fast.backbones import pretrained
from muap_fast.backbones.embedders import RegionEmbedder
from muap_fast.backbones.families.visualbert import BERT_VOCAB_SIZE
from muap_fast.cli.main import main
from muap_fast.config.presets import RECIPES
from muap_fast.engine.executor import Executor
from muap_fast.errors import ArtifactError, BackboneError, ConfigError, DataError
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.sweep import runner
from muap_fast.sweep.manifest import read_current_evaluation
from tests.support import reference_visualbert as reference
from tests.support import tiny
from tests.support.data_builders import write_file, write_jsonl
from tests.support.predictions import get_probabilities
from tests.support.sweep_jobs import InProcessPool
from tests.support.training_processes import build_two_rank_launcher, launch_training, wait_for_success

TEXTS = ["One two", None, "ten", "three four " * 30, "five"]


@pytest.fixture(scope="module")
def shared(tiny_data, tmp_path_factory):
    """Shared: tests only read it."""
    root = tmp_path_factory.mktemp("visualbert")
    backbone, resnet = reference.write_visualbert(root / "visualbert"), reference.write_resnet(root / "resnet")
    features = reference.write_features(root / "features", tiny_data)
    common = tiny.SETTINGS | {"data": tiny_data, "backbone": backbone, "method": "probe"}
    settings = {"files": common | {"region_features": features}, "grid": common | {"resnet": resnet}}
    runs = {source: muap_fast.train(**value, output=root / source) for source, value in settings.items()}
    images = [tiny_data / "test0.png", tiny_data / "test1.png", None, tiny_data / "test2.png", tiny_data / "val3.png"]
    return SimpleNamespace(
        backbone=backbone,
        resnet=resnet,
        features=features,
        settings=settings,
        runs=runs,
        images=images,
        reading={"files": {"region_features": features}, "grid": {}},
    )


for_both_sources = pytest.mark.parametrize("source", ["files", "grid"])


def load_tensors(run):
    return load_file(run.folder / "adapter.safetensors")


@for_both_sources
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_predictions_match_transformers(shared, source, kernels):
    regions = (
        reference.make_file_reader(shared.features) if source == "files" else reference.make_grid_reader(shared.resnet)
    )
    expected = reference.compute_probabilities(
        shared.runs[source].folder, shared.backbone, regions, TEXTS, shared.images
    )
    model = muap_fast.load(shared.runs[source], precision="fp32", decoder="pillow", kernels=kernels)
    predictions = model.predict(TEXTS, shared.images, **shared.reading[source])
    assert get_probabilities(predictions) == pytest.approx(expected, abs=1e-5)
    assert np.diff(np.sort(expected[:, 0])).min() > 1e-4


@for_both_sources
def test_a_file_a_pickled_predictor_and_evaluate_agree_with_the_run(shared, source, tiny_data, tmp_path):
    run, reading = shared.runs[source], shared.reading[source]
    (result,) = muap_fast.evaluate(run, data=tiny_data, precision="fp32", resamples=0, cache=False, **reading)[
        "results"
    ]
    assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-5)
    copy = pickle.loads(pickle.dumps(muap_fast.load(run, precision="fp32")))
    copy.predict_file(tiny_data / "test.csv", tmp_path / "out.csv", **reading)
    actual = get_probabilities(tiny.read_csv(tmp_path / "out.csv"))[np.arange(15), np.arange(15) % 3]
    (complete,) = muap_fast.evaluate(run, data=tiny_data, missing="none", precision="fp32", **reading)["results"]
    assert -np.log(actual).mean() == pytest.approx(complete["loss"], rel=1e-4)
    with pytest.raises(DataError, match="trained on about 29"):
        muap_fast.evaluate(run, data=tiny_data / "train.csv", **reading)


def test_region_source_must_match_the_adapter(shared, tiny_data, tiny_run):
    files, grid = (muap_fast.load(run) for run in shared.runs.values())
    assert files.predict(["one"])[0]["case"] == "image_missing"
    for call in (
        lambda: files.predict(TEXTS, shared.images, on_bad_rows="missing"),
        lambda: muap_fast.evaluate(shared.runs["files"], data=tiny_data, on_bad_rows="missing"),
    ):
        with pytest.raises(ConfigError, match="trained on region features"):
            call()
    with pytest.raises(ConfigError, match="trained on a ResNet's grid"):
        grid.predict(TEXTS, shared.images, region_features=shared.features)
    with pytest.raises(ConfigError, match="trained on a ResNet's grid"):
        muap_fast.evaluate(shared.runs["grid"], data=tiny_data, region_features=shared.features)
    with pytest.raises(ConfigError, match="its regions come from region_features"):
        muap_fast.load(shared.runs["files"], resnet=shared.resnet)
    with pytest.raises(ConfigError, match="region_features is for VisualBERT"):
        muap_fast.load(tiny_run).predict(["one"], region_features=shared.features)
    with pytest.raises(ConfigError, match="a ViLT reads pixels"):
        muap_fast.load(tiny_run, resnet=shared.resnet)


def test_shared_adapter_has_no_absolute_path_and_verifies_its_resnet(shared, tmp_path, monkeypatch):
    for name in ("adapter.json", "adapter.safetensors"):
        shutil.copy(shared.runs["grid"].folder / name, tmp_path)
    content = read_json_object(tmp_path / "adapter.json")
    assert (content["format_version"], content["backbone"]["regions"]["name"]) == (3, "./resnet")
    assert str(shared.features.parent) not in (shared.runs["files"].folder / "adapter.json").read_text()
    expected = muap_fast.load(tmp_path).predict(TEXTS, shared.images)
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    with pytest.raises(BackboneError, match="pass its path as resnet"):
        muap_fast.load(tmp_path, backbone=shared.backbone)
    with pytest.raises(BackboneError, match="point resnet at those"):
        muap_fast.load(tmp_path, backbone=shared.backbone, resnet=reference.write_resnet(tmp_path / "other", seed=1))
    moved = {"backbone": shared.backbone, "resnet": shutil.copytree(shared.resnet, tmp_path / "moved")}
    assert muap_fast.load(tmp_path, **moved).predict(TEXTS, shared.images) == expected
    write_json(tmp_path / "adapter.json", content | {"backbone": content["backbone"] | {"regions": None}})
    with pytest.raises(ArtifactError, match="adapter is corrupt"):
        muap_fast.load(tmp_path, backbone=shared.backbone)


def test_a_run_resumes_with_moved_features_but_not_with_changed_ones(shared, tmp_path):
    features, run = shutil.copytree(shared.features, tmp_path / "moved"), {"output": tmp_path / "run"}
    muap_fast.train(**shared.settings["files"], **run, max_steps=5)
    np.save(features / "train4.npy", np.load(features / "train4.npy") + 1)
    with pytest.raises(ArtifactError, match="the data set changed"):
        muap_fast.train(**run, resume=True, region_features=features)
    shutil.copy(shared.features / "train4.npy", features)
    resumed = muap_fast.train(**run, resume=True, region_features=features)
    torch.testing.assert_close(load_tensors(resumed), load_tensors(shared.runs["files"]), rtol=0, atol=0)


def test_resume_requires_the_same_resnet(shared, tmp_path):
    run = {"output": tmp_path / "run"}
    muap_fast.train(**shared.settings["grid"], **run, max_steps=5)
    other_source = reference.write_resnet(tmp_path / "other", seed=1)
    for change in ({"resnet": other_source}, {"resnet": "", "region_features": shared.features}):
        with pytest.raises(ArtifactError, match="the source of regions changed"):
            muap_fast.train(**run, resume=True, **change)
    torch.testing.assert_close(
        load_tensors(muap_fast.train(**run, resume=True)), load_tensors(shared.runs["grid"]), rtol=0, atol=0
    )


def test_features_need_no_images_and_only_changed_files_are_embedded_again(shared, tiny_data, tmp_path, monkeypatch):
    data = shutil.copytree(tiny_data, tmp_path / "data", ignore=shutil.ignore_patterns("*.png"))
    features, embedded, embed = shutil.copytree(shared.features, tmp_path / "features"), [], RegionEmbedder.__call__
    monkeypatch.setattr(
        RegionEmbedder,
        "__call__",
        lambda self, predictions: embedded.append(len(predictions)) or embed(self, predictions),
    )

    def evaluate_loss(**options):
        scores = muap_fast.evaluate(
            shared.runs["files"], data=data, region_features=features, missing="none", **options
        )
        return scores["results"][0]["loss"]

    before = evaluate_loss(precision="fp32")
    assert evaluate_loss(precision="fp32", image_column="id") == before
    np.save(features / "test3.npy", np.ones((77, reference.FEATURE_SIZE)))
    after = evaluate_loss(precision="fp32")
    assert embedded == [77]
    assert before != after == evaluate_loss(precision="fp32", cache=False)


@pytest.mark.parametrize("cache", [True, False])
def test_bad_files_are_bad_rows(shared, tmp_path, cache):
    features = shutil.copytree(shared.features, tmp_path / "features")
    (features / "train1.npy").unlink()
    np.save(features / "val2.npy", np.full((2, reference.FEATURE_SIZE), np.nan))
    settings = shared.settings["files"] | {"region_features": features, "output": tmp_path / "run", "cache": cache}
    with pytest.raises(DataError, match=r"line 3: region features not found: .*train1.npy\n.*line 4: .*aren't finite"):
        muap_fast.train(**settings)
    run = muap_fast.train(**settings, on_bad_rows="skip")
    assert [row["id"] for row in tiny.read_csv(run.folder / "bad_rows.csv")] == ["train1", "val2"]
    images = ["train1.png", "val2.png", shared.images[0].read_bytes(), "val1.png"]
    predictions = muap_fast.load(run).predict(["one"] * 4, images, region_features=features, on_bad_rows="missing")
    assert [row["case"] for row in predictions] == ["image_missing"] * 3 + ["complete"]


@pytest.mark.parametrize(
    ("overrides", "error_class", "message"),
    [
        ({"method": "muap"}, ConfigError, "method must be probe, not muap"),
        ({"method": "ma"}, ConfigError, "method must be probe, not ma"),
        ({"backbone_dropout": 0.1}, ConfigError, "backbone_dropout must be 0"),
        ({"max_text_len": reference.POSITION_COUNT + 1}, ConfigError, "max_text_len must be at most 24"),
        ({"resize": "aspect"}, ConfigError, "no effect on a VisualBERT"),
        ({"resnet": "./unused"}, ConfigError, "resnet has no effect"),
        ({"region_features": "./absent"}, ConfigError, "is not a directory"),
        ({"region_features": None, "resnet": "./absent"}, BackboneError, "can't load the ResNet .*no such directory"),
    ],
)
def test_unsupported_settings_are_refused(shared, overrides, error_class, message, tmp_path):
    with pytest.raises(error_class, match=message):
        muap_fast.train(**shared.settings["files"] | overrides, output=tmp_path / "run")


def test_a_run_starts_only_from_an_adapter_with_its_kind_of_regions(shared, tiny_data, tmp_path):
    settings = {"data": tiny_data, "init_from": shared.runs["files"].folder, "output": tmp_path / "run", "max_steps": 1}
    from_grid = settings | {"init_from": shared.runs["grid"].folder}
    with mock.patch("muap_fast.training.resource_cache.ResourceCache.load", side_effect=AssertionError):
        with pytest.raises(ConfigError, match="trained on region features: pass region_features"):
            muap_fast.train(**settings)
        with pytest.raises(ConfigError, match="trained on a ResNet's grid: leave out region_features"):
            muap_fast.train(**from_grid, region_features=shared.features)
    with pytest.raises(BackboneError, match="the adapter has other regions"):
        muap_fast.train(**from_grid, resnet=reference.write_resnet(tmp_path / "other", seed=1))
    assert muap_fast.train(**settings, region_features=shared.features).metrics["steps"] == 1


@pytest.mark.parametrize(("source", "other_source"), [("files", "grid"), ("grid", "files")])
def test_region_flag_overrides_the_config_file(shared, source, other_source, tmp_path):
    overrides = {"files": {"region_features": shared.features}, "grid": {"resnet": shared.resnet}}[source]
    run = muap_fast.train(
        config=shared.runs[other_source].folder / "settings.json", output=tmp_path / "run", **overrides
    )
    torch.testing.assert_close(load_tensors(run), load_tensors(shared.runs[source]), rtol=0, atol=0)


def test_the_resnet_never_convolves_in_tf32(shared):
    cudnn, model, seen = torch.backends.cudnn, muap_fast.load(shared.runs["grid"]), []
    model.model.backbone.image_embedder.resnet.register_forward_hook(lambda *_: seen.append(cudnn.conv.fp32_precision))
    for ambient in (nullcontext(), cudnn.flags(enabled=True, allow_tf32=True)):
        with ambient:
            before = cudnn.fp32_precision, cudnn.conv.fp32_precision, cudnn.allow_tf32
            model.predict(images=shared.images[:1])
            assert (cudnn.fp32_precision, cudnn.conv.fp32_precision, cudnn.allow_tf32) == before
    assert seen == ["ieee", "ieee"]


def test_a_resnet_of_another_width_is_refused(shared, tmp_path):
    resnet = reference.write_resnet(tmp_path / "resnet", features=12)
    with pytest.raises(BackboneError, match="it gives 12 features, and the backbone takes 8"):
        muap_fast.train(**shared.settings["grid"] | {"resnet": resnet}, output=tmp_path / "run")


def test_the_papers_recipe_runs_and_encodes_each_sample_once(shared, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, None, RECIPES["mmimdb"])
    encoded, compute_features = [], Executor.compute_features
    monkeypatch.setattr(
        Executor,
        "compute_features",
        lambda self, *overrides: encoded.append(len(overrides[0])) or compute_features(self, *overrides),
    )
    run = muap_fast.train(**shared.settings["files"], prompt_init="authors", output=tmp_path / "run")
    saved = read_json_object(run.folder / "settings.json")
    assert [saved[name] for name in ("backbone_dropout", "max_text_len", "norm_epsilon")] == [
        0,
        reference.POSITION_COUNT,
        1e-12,
    ]
    assert sum(encoded) == sum(tiny.SPLIT_SIZES.values())


def test_the_published_layout_loads_with_berts_tokenizer(tiny_data, shared, tmp_path, monkeypatch):
    """Only config.json and a pytorch_model.bin, which has the pre-training heads too."""
    complete = reference.write_visualbert(tmp_path / "whole", VisualBertForPreTraining, vocab_size=BERT_VOCAB_SIZE)
    published = shutil.copytree(complete, tmp_path / "published", ignore=shutil.ignore_patterns("tok*", "model.*"))
    weights = load_file(complete / "model.safetensors") | {
        "visual_bert.embeddings.position_ids": torch.arange(24)[None]
    }
    torch.save(weights, published / "pytorch_model.bin")
    settings, hub = shared.settings["files"] | {"backbone": published, "output": tmp_path / "run"}, {}
    monkeypatch.setattr(pretrained, "fetch_metadata", lambda name, revision: hub[name])
    with pytest.raises(
        BackboneError, match="no tokenizer files, and the hub didn't serve those of google-bert/bert-base-uncased"
    ):
        muap_fast.train(**settings)
    hub["google-bert/bert-base-uncased"] = shared.backbone
    run = muap_fast.train(**settings)
    predictions = muap_fast.load(run, precision="fp32").predict(TEXTS, shared.images, region_features=shared.features)
    expected = reference.compute_probabilities(
        run.folder, complete, reference.make_file_reader(shared.features), TEXTS, shared.images
    )
    assert get_probabilities(predictions) == pytest.approx(expected, abs=1e-5)


@for_both_sources
def test_an_export_is_refused(shared, source, tmp_path):
    with pytest.raises(ConfigError, match="an adapter on VisualBERT"):
        muap_fast.export(shared.runs[source], tmp_path / "onnx")


@for_both_sources
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.005)])
def test_half_precision_is_close_to_fp32(shared, source, precision, tolerance):
    exact, rounded = (
        get_probabilities(
            muap_fast.load(shared.runs[source], precision=value).predict(TEXTS, shared.images, **shared.reading[source])
        )
        for value in ("fp32", precision)
    )
    assert 0 < np.abs(rounded - exact).max() < tolerance


@for_both_sources
def test_model_card_example_runs(shared, source, tmp_path, monkeypatch):
    directory = shared.runs[source].folder
    example = (directory / "README.md").read_text().partition("```python")[2].partition("```")[0]
    shutil.copy(shared.images[0], tmp_path / "image.jpg")
    write_file(tmp_path / "features/image.npy", (shared.features / "test0.npy").read_bytes())
    monkeypatch.chdir(tmp_path)
    *lines, last = example.replace("this directory, or its hub id", str(directory)).splitlines()
    exec("\n".join([*lines, f"rows = {last}"]), names := {})
    assert [row["case"] for row in names["rows"]] == ["image_missing", "text_missing"]


def test_hateful_memes_trains_from_mmf_features_without_images(shared, tmp_path):
    (tmp_path / "features").mkdir()
    for first, split in ((0, "train"), (4, "dev_seen"), (8, "test_seen")):
        predictions = [
            {"id": n, "img": f"img/{n:05}.png", "text": "one", "label": n % 2} for n in range(first, first + 4)
        ]
        write_jsonl(tmp_path / f"memes/{split}.jsonl", predictions)
        for row in predictions:
            shutil.copy(shared.features / f"train{row['id']}.npy", tmp_path / f"features/{row['id']:05}.npy")
    paths = {"data": tmp_path / "memes", "region_features": tmp_path / "features", "output": tmp_path / "run"}
    metrics = muap_fast.train(**paths, backbone=shared.backbone, method="probe", epochs=1).metrics
    assert (metrics["benchmark"], metrics["steps"], metrics["test"]["samples"]) == ("hateful_memes", 1, 4)


def test_one_sweep_has_vilt_and_both_kinds_of_regions(shared, tiny_backbone, tmp_path, monkeypatch):
    common = tiny.SETTINGS | {"data": shared.settings["grid"]["data"], "method": "probe", "prompt_init": "authors"}
    groups = {"vilt": {"backbone": tiny_backbone}, "grid": {"backbone": shared.backbone, "resnet": shared.resnet}}
    groups["files"] = {"backbone": shared.backbone, "region_features": shared.features}
    study = {"settings": common, "grid": {"model": groups}, "evaluate": {"missing": ["both"], "missing_rate": [0.6]}}
    monkeypatch.setattr(runner, "WorkerPool", lambda *_: nullcontext(InProcessPool()))
    file = write_file(tmp_path / "study.yaml", json.dumps(study, default=str))
    assert not main(["sweep", str(file), "--output", str(tmp_path / "out")])
    for source, single_run in shared.runs.items():
        (directory,) = (tmp_path / "out").glob(f"*model={source},seed=0")
        torch.testing.assert_close(
            load_file(directory / "adapter.safetensors"), load_tensors(single_run), rtol=0, atol=0
        )
        assert read_current_evaluation(directory)["results"][0]["loss"] == pytest.approx(
            single_run.metrics["test"]["loss"], rel=1e-4
        )


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a CPU run in this process")
def test_two_ranks_match_one_rank(shared, tmp_path):
    with launch_training(
        build_two_rank_launcher(), shared.settings["files"] | {"output": tmp_path / "run"}, cache=tmp_path / "cache"
    ) as job:
        wait_for_success(job)
    losses = [[line["loss"] for line in tiny.read_log(run)] for run in (tmp_path / "run", shared.runs["files"].folder)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert read_json_object(tmp_path / "run/metrics.json")["ranks"] == 2
