"""The recipe that compares six methods, and the second-hand scores that its report quotes."""

import json

import pytest

from muap_fast.backbones.families.dual_encoder import DEFAULTS
from muap_fast.cli.main import main
from muap_fast.config.presets import DEFAULT_BACKBONE
from muap_fast.config.resolve import apply_recipe
from muap_fast.config.training import TrainOptions
from muap_fast.report.published import find_published_score
from muap_fast.report.table import SCORE_NAME, Entry, Table
from muap_fast.sweep import runner
from muap_fast.sweep.grid import read_sweep
from tests.support import tiny
from tests.support.sweep_jobs import InProcessPool

CLIP = "openai/clip-vit-base-patch16"
METHODS_BY_LABEL = {"Probe": "probe", "MPVR": "mpvr", "MuAP": "muap", "DCP": "dcp", "LoRA": "lora", "MoRA": "mora"}


def find_memes_score(**overrides):
    settings = apply_recipe(TrainOptions(**{"backbone": CLIP} | overrides), "hateful_memes", DEFAULTS).to_saved_dict()
    return find_published_score("hateful_memes", settings, 1000)


def test_every_run_of_the_recipe_has_the_same_backbone():
    trials = read_sweep("compare-methods", data=["memes"]).trials
    assert len(trials) == 6 * 4 * 3
    assert {trial.overrides["backbone"] for trial in trials} == {DEFAULT_BACKBONE}


def test_pair_of_encoders_replaces_the_backbone_of_the_recipe():
    encoders = {"text_backbone": "a/text", "image_backbone": "a/image"}
    for trial in read_sweep("compare-methods", encoders, data=["memes"]).trials:
        assert "backbone" not in trial.overrides and encoders.items() <= trial.overrides.items()


def test_recipe_trains_and_reports_every_method(tiny_data, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "WorkerPool", InProcessPool)
    settings = {"data": tiny_data, "backbone": tiny_clip, "output": tmp_path, "seeds": 0, "missing_rate": 0.7}
    main(["sweep", "compare-methods", *tiny.to_flags(settings | {"epochs": 1, "prompt_layers": 2}), "--no-estimate"])
    main(["report", str(tmp_path)])
    scores = {row["method"]: float(row["mean"]) for row in tiny.read_csv(tmp_path / "report" / "scores.csv")}
    assert list(scores) == list(METHODS_BY_LABEL)
    for label, method in METHODS_BY_LABEL.items():
        (run_directory,) = tmp_path.glob(f"*method={method},*")
        assert json.loads((run_directory / "adapter.json").read_text())["method"] == method
        metrics = json.loads((run_directory / "metrics.json").read_text())
        assert scores[label] == pytest.approx(100 * metrics["test"]["accuracy"])


def test_only_the_published_rate_has_second_hand_scores():
    trials = read_sweep("compare-methods", data=["memes"], seeds=[0], backbones=[CLIP]).trials
    scores = {
        (trial.labels["method"], trial.overrides["missing_rate"]): find_memes_score(**trial.overrides)
        for trial in trials
    }
    assert {key: score.value for key, score in scores.items() if score and score.is_second_hand} == {
        ("Probe", 0.7): 61.52,
        ("DCP", 0.7): 66.08,
        ("LoRA", 0.7): 67.97,
        ("MoRA", 0.7): 70.15,
    }


@pytest.mark.parametrize(
    ("overrides", "departures"),
    [
        ({"method": "mora"}, ()),
        ({"method": "dcp"}, ()),
        ({"method": "mora", "mora_dropout": 0.0}, ("mora_dropout is 0.0, not 0.1",)),
        ({"method": "dcp", "start_from_probe": True}, ("start_from_probe is True, not False",)),
        ({"method": "dcp", "weight_decay": 0.1}, ("weight_decay is 0.1, not 0.02",)),
        ({"method": "dcp", "backbone": DEFAULT_BACKBONE}, (f"the backbone is {DEFAULT_BACKBONE}, not {CLIP}",)),
        ({"method": "lora"}, ("the settings behind the published score of --method lora are not known",)),
    ],
)
def test_departures_from_the_recipe_are_listed(overrides, departures):
    assert find_memes_score(**overrides).departures == departures


def test_table_notes_that_scores_are_second_hand():
    score = find_memes_score(method="mora")
    notes = " ".join(Table("scores", "Scores", [Entry({SCORE_NAME: "AUROC"}, [50.0], score)], SCORE_NAME).notes)
    assert "others' results" in notes and "second-hand" in notes and "MuAP paper" not in notes
    assert score.citation == "the papers of DCP and MoRA, second-hand"
