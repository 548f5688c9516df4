"""Runs on --text-backbone and --image-backbone: training, the cache, resuming, moving the encoders and exporting."""

import json
import logging
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ArtifactError, BackboneError, ConfigError
from tests.support import tiny
from tests.support.predictions import get_probabilities
from tests.support.tiny_encoders import write_image_encoder, write_text_encoder

SETTINGS = {"batch_size": 8, "precision": "fp32", "missing": "both", "missing_rate": 0.6, "baselines": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def train(data, tmp_path):
    return lambda name="run", **settings: muap_fast.train(data=data, output=tmp_path / name, **SETTINGS | settings)


def get_pair_settings(tiny_encoders, text_name="sentence", image_name="dinov2"):
    return {"text_backbone": tiny_encoders[text_name], "image_backbone": tiny_encoders[image_name]}


def predict_probabilities(run, **settings):
    image = tiny.make_image(np.random.default_rng(0), (20, 14))
    rows = muap_fast.load(run, **settings).predict(["one two", "three", None, "three"], [image, None, image, image])
    return get_probabilities(rows)


def list_store_directories(cache_directory):
    return {path for path in (cache_directory / "images").iterdir() if path.is_dir()}


@pytest.mark.parametrize(
    ("method", "text_name", "image_name"),
    [
        (None, "sentence", "dinov2"),
        (None, "mpnet", "resnet"),
        ("auto", "gpt2", "vit"),
        ("probe", "roberta", "vit"),
        ("lora", "distilbert", "resnet"),
        ("muap", "mpnet", "dinov2"),
        ("mpvr", "bert", "vit"),
        ("mora", "sentence", "dinov2"),
    ],
)
def test_loaded_adapter_scores_as_in_training(tiny_encoders, data, train, method, text_name, image_name):
    run = train(**get_pair_settings(tiny_encoders, text_name, image_name), **({"method": method} if method else {}))
    assert json.loads((run.folder / "settings.json").read_text())["method"] == (method or "auto")
    (result,) = muap_fast.evaluate(run, data=data, resamples=0)["results"]
    assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)
    assert len(np.unique(predict_probabilities(run).round(6), axis=0)) == 4  # Both the text and the image matter.


def test_run_logs_the_frozen_encoder(tiny_encoders, train, caplog):
    with caplog.at_level(logging.INFO, "muap_fast"):
        run = train(**get_pair_settings(tiny_encoders, "sentence", "resnet"), method="lora", max_steps=1)
    assert f"The image encoder {tiny_encoders['resnet']} serves as frozen features" in caplog.text
    assert "its model_type is resnet" in caplog.text
    assert "The text encoder" not in caplog.text
    names = load_file(run.folder / "adapter.safetensors")
    assert {name.split(".")[1] for name in names if name.startswith("lora.")} == {"text"}


def test_towers_are_cached_separately(tiny_encoders, train, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    train("first", **get_pair_settings(tiny_encoders, "bert", "vit"), method="probe")
    train("second", **get_pair_settings(tiny_encoders, "roberta", "dinov2"), method="probe")
    sizes = {path: path.stat().st_size for path in (tmp_path / "cache" / "images").rglob("*") if path.is_file()}
    store_count = len(list_store_directories(tmp_path / "cache"))
    assert store_count >= 4
    train("crossed", **get_pair_settings(tiny_encoders, "roberta", "vit"), method="probe")
    assert len(list_store_directories(tmp_path / "cache")) == store_count
    assert {path: path.stat().st_size for path in sizes} == sizes


def test_one_flag_keeps_the_other_tower_of_the_backbone(tiny_encoders, tiny_clip, train, tmp_path):
    clip = shutil.copytree(tiny_clip, tmp_path / "clip")
    run = train(backbone=clip, text_backbone=tiny_encoders["bert"], method="mpvr", max_steps=2)
    text_tower, image_tower = muap_fast.load(run).model.backbone.towers
    assert text_tower.layers[0].is_post_norm and image_tower.output_size == 20
    assert load_file(run.folder / "adapter.safetensors")["prompts.table"].shape[3] == 32 + 48
    expected = predict_probabilities(run)
    moved = clip.rename(tmp_path / "moved")
    with pytest.raises(BackboneError, match=r"named 'clip'.*pass its path as backbone"):
        muap_fast.load(run)
    np.testing.assert_array_equal(predict_probabilities(run, backbone=moved), expected)
    np.testing.assert_array_equal(predict_probabilities(run, image_backbone=moved), expected)


def test_both_towers_of_one_model_are_that_model(tiny_siglip, train):
    expected = train("whole", backbone=tiny_siglip, method="probe")
    actual = train("halves", text_backbone=tiny_siglip, image_backbone=tiny_siglip, method="probe")
    np.testing.assert_array_equal(predict_probabilities(actual), predict_probabilities(expected))


def test_resumed_run_with_moved_encoders_equals_an_uninterrupted_one(train, tmp_path):
    pair = {
        "text_backbone": write_text_encoder(tmp_path / "text", "bert"),
        "image_backbone": write_image_encoder(tmp_path / "image", "vit"),
    }
    expected = predict_probabilities(train("whole", **pair, method="muap-lora"))
    run = train(**pair, method="muap-lora", max_steps=3)
    moved = {name: path.rename(path.with_name(f"moved-{path.name}")) for name, path in pair.items()}
    other = write_image_encoder(tmp_path / "other", "vit", seed=1)
    with pytest.raises(ArtifactError, match="the backbone changed"):
        muap_fast.train(output=run.folder, resume=True, **moved | {"image_backbone": other})
    with pytest.raises(BackboneError, match=r"named 'text'.*pass its path as text_backbone"):
        muap_fast.load(run)
    with pytest.raises(BackboneError, match=r"of .*other aren't those.*point image_backbone at"):
        muap_fast.load(run, **moved | {"image_backbone": other})
    with pytest.raises(ConfigError, match="backbone has no effect on this adapter"):
        muap_fast.load(run, **moved, backbone=other)
    resumed = muap_fast.train(output=run.folder, resume=True, **moved)
    np.testing.assert_array_equal(predict_probabilities(resumed), expected)
    for file_name in ("adapter.json", "README.md"):
        assert str(tmp_path) not in (run.folder / file_name).read_text()


def test_later_runs_inherit_the_encoders(tiny_encoders, tiny_siglip, train, tmp_path):
    first = train(**get_pair_settings(tiny_encoders), method="lora", epochs=1)
    fingerprint = first.metrics["fingerprints"]["backbone"]
    assert train("continued", init_from=first, max_steps=1).metrics["fingerprints"]["backbone"] == fingerprint
    config = first.folder / "settings.json"
    assert train("repeated", config=config, max_steps=1).metrics["fingerprints"]["backbone"] == fingerprint
    replaced = train("replaced", config=config, backbone=tiny_siglip, max_text_len=tiny.TOWER_POSITIONS, max_steps=1)
    assert not muap_fast.load(replaced).model.backbone.is_pair

    main(["report", str(first.folder), "--output", str(tmp_path / "report")])
    page = (tmp_path / "report" / "report.html").read_text()
    assert "sentence and dinov2" in page and str(tiny_encoders["dinov2"]) not in page


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (("mpnet", "resnet"), {"method": "lora"}, "mpnet and .*resnet both serve only as frozen features"),
        (("bert", "resnet"), {"method": "dcp"}, "image encoder serves only as frozen features"),
        (("bert", "vit"), {"method": "ma"}, "needs a ViLT"),
        (("bert", "vit"), {"backbone": "other/model"}, "backbone has no effect with both"),
        (("sentence", "vit"), {"max_text_len": 17}, "must be at most 16"),
    ],
)
def test_unusable_settings_are_refused_before_any_work(
    tiny_encoders, train, tmp_path, monkeypatch, names, settings, message
):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ConfigError, match=message):
        train(**get_pair_settings(tiny_encoders, *names), **settings)
    assert not (tmp_path / "cache" / "images").exists()


@pytest.mark.parametrize("names", [("sentence", "resnet"), ("mpnet", "dinov2")], ids="+".join)
def test_cache_does_not_change_the_result(tiny_encoders, train, names):
    settings = get_pair_settings(tiny_encoders, *names) | {"method": "lora", "augment": "crop", "epochs": 1}
    expected = predict_probabilities(train("uncached", cache=False, **settings))
    np.testing.assert_allclose(predict_probabilities(train(**settings)), expected, atol=1e-3)


def test_pair_takes_a_second_image_and_a_feature_column(tiny_encoders, data, tmp_path):
    tables = {
        name: [
            {"text": row["text"], "label": row["label"], "price": 1.5 * (index % 4)}
            | {"front": str(data / row["image"]), "back": str(data / f"train{index}.png") if name == "train" else None}
            for index, row in enumerate(tiny.read_csv(data / f"{name}.csv"))
        ]
        for name in ("train", "test")
    }
    settings = {"image_column": ["front", "back"], "feature_column": ["price"], "precision": "fp32", "baselines": False}
    pair = get_pair_settings(tiny_encoders, "sentence", "resnet")
    run = muap_fast.train(**tables, **pair, **settings, output=tmp_path / "run")
    (result,) = muap_fast.evaluate(run, test=tables["test"], resamples=0)["results"]
    assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)
