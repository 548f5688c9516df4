"""Runs of --method ma, and the search for its fusion layer."""

import os
import shutil
import signal
from unittest import mock

import pytest

import muap_fast
from muap_fast.errors import ArtifactError, ConfigError, Stopped
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.training.fusion_search import estimate_relative_cost, list_candidate_layers
from muap_fast.training.step.loader import Loader
from muap_fast.training.step.train_step import TrainStep
from tests.support import tiny
from tests.support.run_comparison import assert_matches_single_rank, assert_runs_identical
from tests.support.training_processes import build_two_rank_launcher, launch_training, wait_for_success

# The run has 12 steps, so each of the 4 layers gets 3. Each step has several micro-batches.
OVERRIDES = {"method": "ma", "backbone_dropout": 0.1, "lr": 1e-3, "row_budget": 100, "class_weight": "balanced"}


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | OVERRIDES


@pytest.fixture(scope="module")
def searched_run(tiny_backbone, tiny_data, tmp_path_factory):
    output = tmp_path_factory.mktemp("searched")
    return muap_fast.train(**tiny.SETTINGS | OVERRIDES, data=tiny_data, backbone=tiny_backbone, output=output)


def get_scores_by_layer(metrics):
    return {run["layer"]: run["val"] for run in metrics["fusion_search"]}


def read_fusion_layer(directory, name="settings.json"):
    return read_json_object(directory / name)["fusion_layer"]


def stop_during_step(settings, step_number):
    """Resumes the run, and sends SIGTERM during its step `step_number`. The count includes the search's steps."""
    step_numbers = iter(range(1, 1000))
    original_step = TrainStep.step

    def step_with_signal(*arguments):
        if next(step_numbers) == step_number:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(*arguments)

    with mock.patch.object(TrainStep, "step", step_with_signal), pytest.raises(Stopped) as stopped:
        muap_fast.train(**settings, resume=True)
    assert (
        str(stopped.value).endswith(f"resume=True, output='{settings['output']}'") and stopped.value.exit_status == 143
    )


def test_candidate_layers_span_depth_and_do_not_outnumber_steps():
    plans = [(12, 216), (4, 15), (12, 2), (1, 9)]
    assert [list_candidate_layers(*plan) for plan in plans] == [[0, 2, 4, 7, 9, 11], [0, 1, 2, 3], [0, 11], [0]]


@pytest.mark.parametrize("missing", [{"missing_rate": 0.7}, {"missing": "auto", "missing_rate": None}])
def test_search_cost_is_below_full_run_and_matches_estimate(settings, missing, tmp_path, monkeypatch):
    """The dataset is large enough that an epoch's incomplete last batch is negligible."""
    settings |= {"data": tiny.write_data(tmp_path / "data", splits={"train": 160, "val": 10}), "row_budget": None}
    settings |= {"batch_size": 20, "epochs": 1}
    token_counts = {False: 0, True: 0}
    typical_token_counts = {False: 0, True: 0}
    estimates = []
    original_pack = Loader.pack_micro_batch

    def count_and_pack(loader, samples, sample_indices, step_index):
        packer = loader.executor.packer
        token_counts[packer.trains_every_view] += packer.count_tokens(samples, sample_indices).sum()
        typical_token_counts[packer.trains_every_view] += loader.typical_token_count
        if packer.trains_every_view:
            estimates.append(estimate_relative_cost(loader))
        return original_pack(loader, samples, sample_indices, step_index)

    monkeypatch.setattr(Loader, "pack_micro_batch", count_and_pack)
    monkeypatch.setattr("muap_fast.training.trainer.warm_up_kernels", lambda _: None)
    muap_fast.train(**settings | missing, baselines=False)
    assert 0.8 * estimates[0] < token_counts[False] / token_counts[True] < min(1, 1.1 * estimates[0])
    assert typical_token_counts == pytest.approx(token_counts, rel=0.05)  # On a GPU, it selects the kernels.


def test_best_validating_layer_is_stored(searched_run):
    scores = get_scores_by_layer(read_json_object(searched_run.folder / "metrics.json"))
    assert [(run["layer"], run["steps"]) for run in searched_run.metrics["fusion_search"]] == [
        (layer, 3) for layer in range(4)
    ]
    assert len({layer_scores["loss"] for layer_scores in scores.values()}) == 4
    best = max(scores, key=lambda layer: (scores[layer]["f1_macro"], -scores[layer]["loss"]))
    assert read_fusion_layer(searched_run.folder) == read_fusion_layer(searched_run.folder, "adapter.json") == best
    assert not list(searched_run.folder.glob("fusion-search/*/*.safetensors"))


def test_run_after_search_equals_run_with_selected_layer(searched_run, settings):
    fixed = muap_fast.train(**settings, fusion_layer=read_fusion_layer(searched_run.folder))
    assert_runs_identical(fixed, searched_run)
    assert "fusion_search" not in fixed.metrics and not (fixed.folder / "fusion-search").exists()


def test_short_run_equals_standalone_run_of_same_length(settings, tmp_path):
    """The last short run must not depend on earlier ones. Adam is invariant to the joint view's weight in the loss."""
    settings |= {"missing": "none", "missing_rate": None, "calibrate": False, "baselines": False}
    search = muap_fast.train(**settings | {"epochs": 4}, max_steps=0)
    standalone = muap_fast.train(**settings | {"epochs": 1, "output": tmp_path / "alone"}, fusion_layer=3)
    matches = [
        scores["loss"] == pytest.approx(standalone.metrics["val"]["loss"], rel=1e-5)
        for scores in get_scores_by_layer(search.metrics).values()
    ]
    assert matches == [False, False, False, True]


def test_run_resumes_identically_from_stops_during_and_after_search(searched_run, settings):
    for step_number in (5, 1):  # within the second short run, and at its end
        stop_during_step(settings, step_number)
        assert read_fusion_layer(settings["output"]) is None
    stop_during_step(settings, 6 + 2)
    assert len(tiny.read_log(settings["output"])) == 2
    with mock.patch("muap_fast.training.fusion_search._complete_search", side_effect=AssertionError):
        run = muap_fast.train(**settings, resume=True)
    assert_runs_identical(run, searched_run)
    assert get_scores_by_layer(run.metrics) == get_scores_by_layer(searched_run.metrics)


def test_search_rejects_changed_data_on_resume(settings, tmp_path):
    settings["data"] = shutil.copytree(settings["data"], tmp_path / "data")
    stop_during_step(settings, 1)
    table = settings["data"] / "train.csv"
    table.write_text(table.read_text().replace("ten", "two", 1))
    with pytest.raises(ArtifactError, match="the data set changed"):
        muap_fast.train(**settings, resume=True)


def test_two_ranks_resume_search_and_match_single_rank(searched_run, settings, device):
    if device.type != "cpu":
        pytest.skip("compares with a CPU run in this process")
    stop_during_step(settings, 5)
    with launch_training(build_two_rank_launcher(), settings, "--resume") as job:
        assert wait_for_success(job).count("Fusion layer: ") == 1
    assert_matches_single_rank(settings)
    actual = get_scores_by_layer(read_json_object(settings["output"] / "metrics.json"))
    expected = get_scores_by_layer(searched_run.metrics)
    assert [scores["loss"] for scores in actual.values()] == pytest.approx(
        [scores["loss"] for scores in expected.values()], rel=1e-4
    )


@pytest.mark.parametrize(
    ("split_description", "overrides"), [("labeled validation", {"val_fraction": 0}), ("training", {"missing_rate": 1})]
)
def test_search_without_complete_samples_requires_fusion_layer(settings, tmp_path, split_description, overrides):
    settings |= {"data": tiny.write_data(tmp_path / "data", splits={"train": 9}), "epochs": 1} | overrides
    with pytest.raises(ConfigError, match=rf"needs {split_description} samples with both.*give fusion_layer"):
        muap_fast.train(**settings)
    assert muap_fast.train(**settings, fusion_layer=1).metrics["steps"] > 0


def test_dual_encoder_is_rejected_before_images_are_read(settings, tiny_siglip):
    with (
        mock.patch("muap_fast.training.resource_cache.attach_backbone_images", side_effect=AssertionError),
        pytest.raises(ConfigError, match="method='ma' needs a ViLT"),
    ):
        muap_fast.train(**settings | {"backbone": tiny_siglip})


def test_init_from_inherits_layer_and_weights(searched_run, tiny_data, tmp_path):
    settings = {"data": tiny_data, "missing": "both", "missing_rate": 0.6, "precision": "fp32", "max_steps": 0}
    run = muap_fast.train(**settings, init_from=searched_run.folder, output=tmp_path / "run", calibrate=False)
    assert "fusion_search" not in run.metrics and read_fusion_layer(run.folder) == read_fusion_layer(
        searched_run.folder
    )
    assert run.metrics["test"]["loss"] == pytest.approx(searched_run.metrics["test"]["loss"], rel=1e-5)


def test_adapter_reproduces_run_scores(searched_run, tiny_data):
    assert searched_run.metrics["temperature"] != 1
    (result,) = muap_fast.evaluate(searched_run, data=tiny_data, precision="fp32", resamples=0)["results"]
    assert result["loss"] == pytest.approx(searched_run.metrics["test"]["loss"], rel=1e-5)


def test_adapter_without_fusion_layer_is_rejected(searched_run, tmp_path):
    directory = shutil.copytree(searched_run.folder, tmp_path / "run")
    write_json(directory / "adapter.json", read_json_object(directory / "adapter.json") | {"fusion_layer": None})
    with pytest.raises(ArtifactError, match="it lacks 'fusion_layer'"):
        muap_fast.load(directory)
