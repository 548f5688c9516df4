"""`evaluate` scores an adapter under missing patterns and rates."""

import numpy as np
import pytest

import muap_fast
from muap_fast.cli.main import main
from muap_fast.engine.executor import Executor
from muap_fast.errors import ConfigError, DataError
from muap_fast.inference.evaluate_adapter import compute_mean_drops


@pytest.fixture
def evaluate(tiny_run, tiny_data):
    return lambda **options: muap_fast.evaluate(tiny_run, **{"data": tiny_data, "precision": "fp32"} | options)


def test_defaults_reproduce_the_run_test_scores(evaluate, tiny_run):
    (result,) = evaluate()["results"]
    expected = tiny_run.metrics["test"]
    assert (result["missing"], result["missing_rate"], result["by_class"]) == ("both", 0.6, expected["by_class"])
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    low, high = result["intervals"]["accuracy"]
    assert low < result["accuracy"] < high


def test_all_missing_specs_take_three_passes_and_match_a_trained_run(evaluate, tiny_settings, monkeypatch):
    def record_batch_size(executor, batch, parameters):
        batch_sizes.append(len(batch))
        return compute_features(executor, batch, parameters)

    batch_sizes = []
    compute_features = Executor.compute_features
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "compute_features", record_batch_size)
        report = evaluate(missing=["text", "image", "both", "none"], missing_rate=np.array([1, 0, 0.4]), resamples=0)
    assert batch_sizes == [15, 15, 15]
    results = {(result["missing"], result["missing_rate"]): result for result in report["results"]}
    assert len(results) == 10 and list(report["mean_drop"]) == ["text", "image", "both"]
    run = muap_fast.train(**tiny_settings, test_missing="image", test_missing_rate=0.4)
    assert results["image", 0.4]["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-5)
    assert results["image", 0.4]["by_case"]["image_missing"]["samples"] == 6


def test_mean_drop_averages_consecutive_rates():
    results = [{"missing": "text", "auroc": value} for value in (0.8, 0.6, 0.66)]
    assert compute_mean_drops(results, "auroc") == {"text": pytest.approx({"absolute": 0.07, "relative": 0.075})}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "data is needed"),
        ({"missing_rate": 70}, "from 0 to 1"),
        ({"missing": "all"}, "missing must be"),
    ],
)
def test_invalid_options_are_rejected(evaluate, options, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(**options)


def test_unseen_label_counts_as_an_error(evaluate, tmp_path):
    rows = "image,text,label\n,one,a\n,one,b\n,one,c\n"  # Exactly one of these is predicted.
    (tmp_path / "other.csv").write_text(f"{rows},two,z\n")
    (result,) = evaluate(data=tmp_path / "other.csv", check_overlap=False)["results"]
    assert (result["samples"], result["accuracy"], result["unseen_labels"]) == (4, 0.25, {"z": 1})


@pytest.mark.parametrize(
    ("known_label", "label", "options"),
    [("a", "z", {"score_unseen_labels": False}), ("y", "z", {}), ("a", "B", {}), ("a", "-1", {})],
    ids=["option", "another task", "spelling", "null marker"],
)
def test_error_names_unknown_label(evaluate, tmp_path, known_label, label, options):
    (tmp_path / "other.csv").write_text(f"image,text,label\n,one,{known_label}\n,two,{label}\n")
    with pytest.raises(DataError, match=rf"unknown to the training set: '{label}'"):
        evaluate(data=tmp_path / "other.csv", **options)


def test_validation_split_is_marked_under_any_name(tiny_run, tiny_data, capsys):
    assert not muap_fast.evaluate(tiny_run, data=tiny_data)["used_for_selection"]
    assert muap_fast.evaluate(tiny_run, data=tiny_data, split="val")["used_for_selection"]
    main(["evaluate", str(tiny_run.folder), "--test", str(tiny_data / "val.csv")])
    output = capsys.readouterr()
    assert "(used for selection), accuracy" in output.out
    assert "These samples selected the adapter's weights" in output.err
