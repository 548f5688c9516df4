"""Runs with feature columns and a second image, from training to prediction, evaluation and the report."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ArtifactError, ConfigError, DataError, MethodError
from muap_fast.model.methods import PromptMethod
from muap_fast.training.auto import selection
from tests.support import catalog, tiny
from tests.support.predictions import get_probabilities

COLUMNS = {"feature_column": catalog.FEATURE_COLUMNS, "image_column": ["image", "back"]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return catalog.write_catalog(tmp_path_factory.mktemp("catalog"))


@pytest.fixture(scope="module")
def run(data, tiny_siglip, tmp_path_factory):
    """The default method, with every member selected."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "is_significantly_better", lambda *_: True)
        patch.setattr("muap_fast.training.auto.member_fitting.MIN_VALIDATION_SAMPLES", 0)
        output = tmp_path_factory.mktemp("run")
        return muap_fast.train(data=data, backbone=tiny_siglip, output=output, precision="fp32", **COLUMNS)


@pytest.fixture(scope="module")
def predictor(run):
    return muap_fast.load(run, precision="fp32")


@pytest.fixture
def settings(data, tiny_siglip, tmp_path):
    return {"data": data, "backbone": tiny_siglip, "output": tmp_path / "run", "precision": "fp32", "baselines": False}


def read_test_frame(data):
    frame = pd.read_csv(data / "test.csv")
    return frame.assign(**{name: f"{data}/" + frame[name] for name in ("image", "back")})


def assert_same_predictions(actual, expected):
    assert [row["case"] for row in actual] == [row["case"] for row in expected]
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), atol=1e-4)


def test_label_is_predicted_from_a_single_extra_modality(run, predictor, data):
    assert run.metrics["method"] == "auto" and run.metrics["steps"] == 0
    assert list(run.metrics["test"]["without"]) == ["text", "image", "features", "image2"]
    assert run.metrics["test"]["by_case"]["text+image_missing"]["samples"] == 3
    frame = read_test_frame(data).dropna(subset=["brand", "back"])
    for names in (["brand", "price"], ["back"]):
        rows = predictor.predict(columns=frame[names])
        assert np.mean(frame["label"] == [row["prediction"] for row in rows]) > 0.9
    assert run.metrics["baselines"]["tfidf"]["test"]["accuracy"] < 0.6
    assert run.metrics["baselines"]["probe"]["test"]["accuracy"] > 0.9


def test_files_tables_and_lists_predict_as_the_run_did(run, predictor, data, tmp_path):
    expected = tiny.read_csv(run.folder / "test_predictions.csv")
    main(
        [
            "predict",
            str(run.folder),
            "--data",
            str(data / "test.csv"),
            "--output",
            str(tmp_path / "out.csv"),
            "--precision",
            "fp32",
        ]
    )
    assert_same_predictions(tiny.read_csv(tmp_path / "out.csv"), expected)
    frame = read_test_frame(data)
    assert_same_predictions(pickle.loads(pickle.dumps(predictor)).predict(frame), expected)
    prices = frame["price"].str.replace("[$,]", "", regex=True).astype(float)
    columns = {"back": frame["back"], "Price": prices.to_numpy(), "brand": frame["brand"].str.upper().tolist()}
    assert_same_predictions(predictor.predict(frame["text"], frame["image"], columns=columns), expected)


def test_columns_can_be_renamed_reordered_or_omitted(predictor, data):
    frame = read_test_frame(data).dropna(subset=["text"])
    expected = predictor.predict(frame)
    assert_same_predictions(predictor.predict(frame, feature_column=["price", "brand"]), expected)
    renamed = frame.rename(columns={"price": "cost"})
    assert_same_predictions(predictor.predict(renamed, feature_column=["brand", "cost"]), expected)
    with pytest.raises(DataError, match="no column 'price'"):
        predictor.predict(renamed)
    with pytest.raises(ConfigError, match="one column for each of the adapter's, which are 'brand', 'price'"):
        predictor.predict(renamed, feature_column="cost")
    assert_same_predictions(
        predictor.predict(frame, feature_column="", image_column="image"),
        predictor.predict(frame["text"], frame["image"]),
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prize": [1]}, "columns has 'prize', and the model's extra columns are 'brand', 'price', 'back'"),
        ({"price": [1, 2]}, "has 2 entries for 1 samples"),
        ({"brand": "Acme"}, "must be a list"),
        ({"price": ["cheap"]}, "sample 0: 'cheap' in the column 'price' is not a number"),
        ({"price": [[1]]}, r"columns\['price'\]\[0\]"),
        ({"back": ["absent.png"]}, "image not found: absent.png"),
    ],
)
def test_invalid_lists_are_named(predictor, columns, message):
    with pytest.raises(DataError, match=message):
        predictor.predict(["one"], columns=columns)


def test_unusable_cells_become_missing_on_request(predictor):
    columns = {"price": ["cheap", "cheap", 5], "back": [b"broken", b"broken", b"broken"]}
    rows = predictor.predict(["one", None, None], columns=columns, on_bad_rows="missing")
    assert [(row["id"], row["case"]) for row in rows] == [
        ("0", "image+features+image2_missing"),
        ("2", "text+image+image2_missing"),
    ]


def test_an_adapter_without_feature_columns_refuses_them(tiny_run, tiny_data):
    predictor = muap_fast.load(tiny_run)
    with pytest.raises(DataError, match="extra columns are none"):
        predictor.predict(["one"], columns={"price": [1]})
    with pytest.raises(ConfigError, match="which are none"):
        predictor.predict(data=tiny_data / "test.csv", feature_column="id")
    with pytest.raises(ConfigError, match="names more columns than the adapter's 1"):
        muap_fast.evaluate(tiny_run, data=tiny_data, image_column=["image", "id"])


def test_evaluate_reproduces_the_scores_with_and_without_each_modality(run, data):
    report = muap_fast.evaluate(
        run, data=data, missing=["none", "features"], missing_rate=[1.0], resamples=0, precision="fp32"
    )
    unmodified, without_features = report["results"]
    assert unmodified["by_case"].keys() == run.metrics["test"]["by_case"].keys()
    assert unmodified["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)
    assert without_features["by_case"]["complete"]["samples"] == 0
    assert without_features["loss"] > unmodified["loss"]


def test_report_and_model_card_name_the_modalities(run, tmp_path):
    main(["report", str(run.folder), "--output", str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert "without image2" in page and "text+image missing" in page
    assert "with the columns brand, price, back" in (run.folder / "README.md").read_text()


def test_corrupt_knots_are_refused(run, tmp_path):
    directory = shutil.copytree(run.folder, tmp_path / "run")
    content = json.loads((directory / "adapter.json").read_text())
    content["extras"]["feature_columns"][1]["knots"].reverse()
    (directory / "adapter.json").write_text(json.dumps(content))
    with pytest.raises(ArtifactError, match=r"knots.*ascend"):
        muap_fast.load(directory)


def test_probe_without_texts_resumes_only_with_the_same_features(settings, data, tmp_path):
    directory = shutil.copytree(data, tmp_path / "data")
    settings |= {"data": directory, "method": "probe", "text_column": "", "feature_column": ["brand", "price"]}
    run = muap_fast.train(**settings, on_bad_rows="skip")
    assert list(run.metrics["test"]["without"]) == ["image", "features"]
    assert run.metrics["test"]["without"]["image"]["accuracy"] > 0.9
    assert muap_fast.train(output=run.folder, resume=True).metrics["test"] == run.metrics["test"]
    (directory / "train.csv").write_text((data / "train.csv").read_text().replace("Acme", "Bolt", 1))
    with pytest.raises(ArtifactError, match="data set changed"):
        muap_fast.train(output=run.folder, resume=True)


def test_multilabel_run_on_a_pair_of_encoders_has_thresholds_for_extra_cases(settings, data, tiny_clip):
    frame = pd.read_csv(data / "train.csv")
    frame["label"] = [[label, "any"] for label in frame["label"]]
    settings |= {"data": frame, "image_dir": data, "image_backbone": tiny_clip, "val_fraction": 0.3, **COLUMNS}
    run = muap_fast.train(**settings)
    assert run.metrics["estimate"]["value"] > 0.8
    predictor = muap_fast.load(run)
    assert "features_missing" in predictor.decision_rule.thresholds
    (row,) = predictor.predict(columns={"brand": ["Acme"], "price": [100]})
    assert row["prediction"] == ["a", "any"]


def test_auto_selects_the_kernel_for_an_interaction_of_two_columns(settings, monkeypatch):
    monkeypatch.setattr("muap_fast.training.auto.member_fitting.MIN_VALIDATION_SAMPLES", 0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"text": "one", "size": rng.normal(size=600), "shop": rng.choice(["x", "y"], 600)})
    frame["label"] = np.where((frame["size"] > 0) == (frame["shop"] == "x"), "a", "b")
    settings |= {"data": None, "train": frame[:300], "val": frame[300:450], "test": frame[450:], "image_column": ""}
    run = muap_fast.train(**settings, feature_column=["size", "shop"], task="multiclass", metric="accuracy")
    assert run.metrics["leaderboard"][0]["score"] < 0.7
    assert run.metrics["test"]["accuracy"] > 0.9


@pytest.mark.usefixtures("isolated_registries")
def test_method_with_prompts_cannot_declare_more_modalities(settings):
    class Prompted(PromptMethod, name="prompted"):
        max_modalities = 3

    with pytest.raises(MethodError, match="must leave the towers frozen"):
        muap_fast.train(**settings, method="prompted", feature_column="brand", on_bad_rows="skip")


def test_samples_that_share_an_image_across_columns_are_held_out_together(settings, data, tmp_path):
    rows = [
        {"image": f"train{index}.png", "back": f"train{index ^ 1}.png", "label": "ab"[index // 2 % 2]}
        for index in range(40)
    ]
    settings |= {"data": rows, "image_dir": data, "image_column": ["image", "back"], "text_column": ""}
    run = muap_fast.train(**settings, method="probe", val_fraction=0.3)
    held_out = {int(row["id"]) for row in tiny.read_csv(run.folder / "val_predictions.csv")}
    assert len(held_out) == 12 and held_out == {index ^ 1 for index in held_out}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "muap"}, r"takes 2 modalities.* 4 \(text, image, features, image2\).*'auto' or 'probe'"),
        ({"lora_layers": 2}, "LoRA takes 2 modalities"),
        ({"missing": "image3"}, "image3 names a modality that the data lacks"),
    ],
)
def test_unsupported_settings_are_refused_before_any_file_is_read(settings, changes, message):
    with pytest.raises(ConfigError, match=message):
        muap_fast.train(**settings | COLUMNS | changes | {"data": "absent", "backbone": "./absent"})


def test_a_joint_backbone_and_init_from_are_refused(settings, tiny_backbone, run):
    with pytest.raises(ConfigError, match="needs a dual encoder"):
        muap_fast.train(**settings | COLUMNS | {"backbone": tiny_backbone})
    with pytest.raises(ConfigError, match="init_from supports only a text and one image"):
        muap_fast.train(**settings, init_from=run)


@pytest.mark.gpu
def test_extra_modalities_train_and_predict_on_a_gpu(settings, data):
    run = muap_fast.train(**settings | COLUMNS | {"precision": None})
    assert run.metrics["test"]["accuracy"] > 0.9
    rows = muap_fast.load(run).predict(data=data / "test.csv")
    assert np.mean(pd.read_csv(data / "test.csv")["label"] == [row["prediction"] for row in rows]) > 0.9
