"""An adapter ignores a modality that it was not trained on."""

import csv
import json

import pytest

import muap_fast
from muap_fast.errors import DataError
from tests.support import tiny

CASE_WITHOUT = {"text": "text_missing", "image": "image_missing"}
OTHER_MODALITY = {"text": "image", "image": "text"}


def clear_column(path, column, row_indices=None, *, drop=False):
    """Empties `column` in `row_indices`, or in every row. With `drop`, the column is removed."""
    rows = tiny.read_csv(path)
    if row_indices is None:
        row_indices = range(len(rows))
    for index in row_indices:
        rows[index][column] = ""
    with path.open("w", newline="") as file:
        names = [name for name in rows[0] if not (drop and name == column)]
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def count_cases(scores):
    return {case: case_scores["samples"] for case, case_scores in scores["by_case"].items() if case_scores["samples"]}


@pytest.fixture
def settings(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data")
    return tiny_settings | {"data": data, "missing": None, "missing_rate": None, "epochs": 1, "baselines": False}


@pytest.mark.parametrize("untrained", ["text", "image"])
@pytest.mark.parametrize("omission", ["no column", "empty column", "flag", "pattern"])
def test_untrained_modality_is_ignored_everywhere(settings, tmp_path, untrained, omission):
    data = settings["data"]
    case = CASE_WITHOUT[untrained]
    if omission == "flag":
        settings[f"{untrained}_column"] = ""
    elif omission == "pattern":
        settings |= {"missing": untrained, "missing_rate": 1}
    else:
        clear_column(data / "train.csv", untrained, drop=omission == "no column")
    run = muap_fast.train(**settings)
    assert json.loads((run.folder / "adapter.json").read_text())["modalities"] == [OTHER_MODALITY[untrained]]
    assert (count_cases(run.metrics["val"]), count_cases(run.metrics["test"])) == ({case: 12}, {case: 15})
    for missing in (None, "none"):
        (result,) = muap_fast.evaluate(run, data=data, missing=missing, precision="fp32", resamples=0)["results"]
        assert result["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-5)

    predictor = muap_fast.load(run, precision="fp32")
    rows = tiny.read_csv(data / "test.csv")
    inputs = {"texts": [row["text"] for row in rows], "images": [data / row["image"] for row in rows]}
    expected = predictor.predict(**inputs | {f"{untrained}s": None})
    assert predictor.predict(**inputs) == expected
    table = [{"text": text, "image": str(image)} for text, image in zip(*inputs.values(), strict=True)]
    assert predictor.predict(data=table) == expected
    predictor.predict_file(data / "test.csv", tmp_path / "out.csv")
    assert {row["case"] for row in tiny.read_csv(tmp_path / "out.csv")} == {case}
    with pytest.raises(DataError, match=f"sample 0 .* trained without {untrained}s"):
        predictor.predict(**inputs | {f"{OTHER_MODALITY[untrained]}s": None})


def test_sample_with_only_the_untrained_modality_is_a_bad_row(settings):
    data = settings["data"]
    message = "test.csv, line 4: .* trained without texts"
    clear_column(data / "train.csv", "text")
    clear_column(data / "test.csv", "image", [2])
    with pytest.raises(DataError, match=message):
        muap_fast.train(**settings)
    run = muap_fast.train(**settings, on_bad_rows="skip")
    assert run.metrics["test"]["samples"] == 14
    assert [row["id"] for row in tiny.read_csv(run.folder / "bad_rows.csv")] == ["test2"]
    assert muap_fast.evaluate(run, data=data)["results"][0]["samples"] == 14
    with pytest.raises(DataError, match=message):
        muap_fast.evaluate(run, data=data, on_bad_rows="stop")
    with pytest.raises(DataError, match=message):
        muap_fast.load(run).predict(data=data / "test.csv")
    assert len(muap_fast.load(run).predict(data=data / "test.csv", on_bad_rows="skip")) == 14


def test_draw_never_leaves_only_a_modality_missing_from_the_training_files(settings):
    clear_column(settings["data"] / "train.csv", "text")
    run = muap_fast.train(**settings | {"missing": "both"})
    (result,) = muap_fast.evaluate(run, data=settings["data"], missing="image", missing_rate=1)["results"]
    assert count_cases(run.metrics["test"]) == count_cases(result) == {"text_missing": 15}


@pytest.mark.parametrize(("test_missing", "expected"), [("image", {"image_missing": 15}), ("none", {"complete": 15})])
def test_withheld_modality_can_be_tested_explicitly(settings, test_missing, expected):
    run = muap_fast.train(**settings | {"missing": "text", "missing_rate": 1}, test_missing=test_missing)
    assert count_cases(run.metrics["test"]) == expected
    assert count_cases(muap_fast.evaluate(run, data=settings["data"])["results"][0]) == expected
    (result,) = muap_fast.evaluate(run, data=settings["data"], missing="text", missing_rate=0.4)["results"]
    assert count_cases(result) == {"complete": 9, "text_missing": 6}


def test_init_from_adds_the_starting_adapters_modalities(settings, tiny_data, tmp_path):
    clear_column(settings["data"] / "train.csv", "text")
    images_only = muap_fast.train(**settings)

    def train_from(source, data, name):
        run = muap_fast.train(init_from=source, data=data, output=tmp_path / name, epochs=1, baselines=False)
        return run, muap_fast.load(run).adapter.modalities

    assert train_from(images_only, settings["data"], "same")[1] == ("image",)
    both, modalities = train_from(images_only, tiny_data, "both")
    assert modalities == ("text", "image") and both.metrics["best_step"] > 0
    assert train_from(both, settings["data"], "back")[1] == ("text", "image")


@pytest.mark.parametrize("untrained", ["text", "image"])
def test_model_card_example_uses_only_the_trained_modality(settings, tmp_path, monkeypatch, untrained):
    run = muap_fast.train(**settings | {f"{untrained}_column": "", "max_steps": 0})
    call = (run.folder / "README.md").read_text().partition("```python")[2].partition("\n```")[0].splitlines()[-1]
    (tmp_path / "image.jpg").write_bytes((settings["data"] / "test0.png").read_bytes())
    monkeypatch.chdir(tmp_path)
    (row,) = eval(call, {"model": muap_fast.load(run)})
    assert row["case"] == f"{untrained}_missing"
