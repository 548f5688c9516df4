"""`--method auto`: its candidates, its selection, and the adapter that it produces."""

import csv
import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.cli.main import main
from muap_fast.errors import ArtifactError, ConfigError
from muap_fast.runtime.device_config import DeviceConfig
from muap_fast.training.auto import member_fitting, selection
from tests.support import tiny
from tests.support.predictions import get_probabilities
from tests.support.training_processes import build_two_rank_launcher, launch_training, wait_for_success

CANDIDATE_NAMES = ["probe", "probe+kernel", "probe+kernel+tfidf", "lora", "lora+kernel", "lora+kernel+tfidf"]


@pytest.fixture
def settings(tiny_siglip, tiny_data, tmp_path):
    return {
        "data": tiny_data,
        "backbone": tiny_siglip,
        "output": tmp_path / "run",
        "batch_size": 8,
        "precision": "fp32",
    }


@pytest.fixture
def force_candidate(monkeypatch):
    def force(name):
        monkeypatch.setattr(selection, "is_significantly_better", lambda challenger, *_: challenger.name == name)

    return force


def get_selected_name(run):
    (name,) = (entry["name"] for entry in run.metrics["leaderboard"] if entry["selected"])
    return name


def read_tensors(run):
    return load_file(run.folder / "adapter.safetensors")


def write_color_data(directory, get_label, split_sizes):
    """Writes images of one random gray level, whose labels are a function of that level."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for split_name, size in split_sizes.items():
        with (directory / f"{split_name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "text", "label"])
            for index in range(size):
                level = rng.integers(20, 236)
                pixels = level + rng.integers(-20, 21, (12, 12, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{split_name}{index}.png")
                writer.writerow([f"{split_name}{index}.png", tiny.make_caption(rng, 8), get_label(level, rng)])
    return directory


@pytest.mark.parametrize("name", CANDIDATE_NAMES)
def test_every_candidate_predicts_evaluates_and_resumes(settings, towers, tmp_path, force_candidate, name):
    force_candidate(name)
    settings |= {"backbone": towers, "missing": "both", "missing_rate": 0.4}
    run = muap_fast.train(**settings)
    assert [entry["name"] for entry in run.metrics["leaderboard"]] == CANDIDATE_NAMES
    assert (run.metrics["method"], get_selected_name(run)) == ("auto", name)
    tensors = read_tensors(run)
    assert any(key.startswith("lora.") for key in tensors) == name.startswith("lora")
    assert bool(len(tensors["regressors.image.landmarks"])) == ("kernel" in name)
    assert ("individual training samples" in (run.folder / "README.md").read_text()) == ("kernel" in name)
    assert ("vocabulary/tfidf" in tensors) == ("tfidf" in name)
    assert ("words of the training texts" in (run.folder / "README.md").read_text()) == ("tfidf" in name)

    for cache in (True, False):
        (scores,) = muap_fast.evaluate(run, data=settings["data"], resamples=0, precision="fp32", cache=cache)[
            "results"
        ]
        assert scores["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)
    muap_fast.train(**settings | {"output": tmp_path / "resumed"}, max_steps=3)
    resumed = muap_fast.train(output=tmp_path / "resumed", resume=True)
    torch.testing.assert_close(read_tensors(resumed), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "name"), [("siglip", "lora+kernel+tfidf"), ("clip", "probe")])
def test_export_matches_prediction(settings, request, tmp_path, force_candidate, family, name):
    pytest.importorskip("onnxscript")
    force_candidate(name)
    run = muap_fast.train(**settings | {"backbone": request.getfixturevalue(f"tiny_{family}")})
    texts = ["one two", None, "three " * 9]
    images = [settings["data"] / "test0.png", settings["data"] / "test1.png", None]
    expected = get_probabilities(muap_fast.load(run, precision="fp32").predict(texts, images))
    directory = muap_fast.export(run, tmp_path / "export")
    exported_model = runpy.run_path(str(directory / "predict.py"))["Predictor"](directory)
    assert get_probabilities(exported_model.predict(texts, images)) == pytest.approx(expected, abs=1e-4)


def test_kernel_is_selected_when_labels_are_nonlinear(settings, tmp_path):
    def get_label(level, _):
        return "abc"[level // 24 % 3]

    data = write_color_data(tmp_path / "data", get_label, {"train": 300, "val": 10, "test": 150})
    run = muap_fast.train(**settings | {"data": data}, preset="fast", missing="none", group_column="")
    probe, kernel, _ = run.metrics["leaderboard"]
    assert (run.metrics["steps"], probe["samples"], kernel["selected"]) == (0, 310, True)
    assert kernel["difference"] == pytest.approx(kernel["score"] - probe["score"])
    assert kernel["interval"][0] < kernel["difference"] < kernel["interval"][1]
    assert run.metrics["test"]["accuracy"] > run.metrics["baselines"]["probe"]["test"]["accuracy"]


def write_long_text_data(directory):
    """Only the last word of a text depends on its label, and the text tower truncates it."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for split_name, size in {"train": 90, "val": 30, "test": 30}.items():
        with (directory / f"{split_name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "text", "label"])
            for index in range(size):
                Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).save(
                    directory / f"{split_name}{index}.png"
                )
                filler = " ".join(tiny.make_caption(rng, 8) for _ in range(tiny.TOWER_POSITIONS))
                keyword = ["walrus", "cactus", "violin"][index % 3]
                text = f"{filler} {keyword} xq{split_name}{index}"
                writer.writerow([f"{split_name}{index}.png", text, "abc"[index % 3]])
    return directory


def test_tfidf_reads_past_the_towers_limit_and_is_masked_with_the_text(settings, tmp_path):
    data = write_long_text_data(tmp_path / "data")
    run = muap_fast.train(**settings | {"data": data}, preset="fast", missing="text", missing_rate=0.5)
    assert get_selected_name(run) == "probe+kernel+tfidf"
    scores_by_case = run.metrics["test"]["by_case"]
    assert scores_by_case["complete"]["accuracy"] == 1.0
    assert scores_by_case["text_missing"]["accuracy"] < 0.7
    terms = load_adapter(str(run.folder)).vocabularies["tfidf"]
    assert "=walrus" in terms
    assert not [term for term in terms if term.startswith("=xq")]


def test_class_names_are_encoded_by_the_text_tower(settings, tmp_path, force_candidate):
    force_candidate("probe+kernel")
    data = tiny.write_data(tmp_path / "data", lambda index: ["OneTwo", "red_cat", "three"][index % 3])
    run = muap_fast.train(**settings | {"data": data}, preset="fast")
    tokenizer = AutoTokenizer.from_pretrained(settings["backbone"])
    ids = tokenizer(["one two", "red cat", "three"], padding="max_length", max_length=tiny.TOWER_POSITIONS).input_ids
    with torch.no_grad():
        outputs = AutoModel.from_pretrained(settings["backbone"]).text_model(torch.tensor(ids)).pooler_output
    expected = torch.nn.functional.normalize(outputs, dim=1)
    expected -= expected.mean(0)
    expected /= expected.norm(dim=1).mean()
    torch.testing.assert_close(read_tensors(run)["name_embeddings"], expected, atol=1e-3, rtol=0)


def test_selection_does_not_depend_on_the_test_split(settings, tmp_path):
    runs = []
    for test_size in (15, 6):
        data = tiny.write_data(tmp_path / f"data{test_size}", splits=tiny.SPLIT_SIZES | {"test": test_size})
        runs.append(muap_fast.train(**settings | {"data": data, "output": tmp_path / f"run{test_size}"}))
    torch.testing.assert_close(read_tensors(runs[0]), read_tensors(runs[1]), rtol=0, atol=0)


def test_estimate_is_cross_fitted_without_a_test_split(settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 40, "val": 20})
    estimate = muap_fast.train(**settings | {"data": data}).metrics["estimate"]
    assert (estimate["source"], estimate["candidates"], estimate["samples"]) == ("cross_fit", 6, 20)


def test_folds_select_without_a_validation_split(settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 40})
    metrics = muap_fast.train(**settings | {"data": data}, val_fraction=0).metrics
    assert metrics["steps"] == 0
    assert [(entry["name"], entry["samples"]) for entry in metrics["leaderboard"]] == [
        ("probe", 40),
        ("probe+kernel", 40),
        ("probe+kernel+tfidf", 40),
    ]


@pytest.mark.parametrize(
    ("get_label", "overrides"),
    [
        (lambda index: ["a|b", "b", "c|a", "c"][index % 4], {"class_weight": "balanced", "task": "multilabel"}),
        (lambda index: "ab"[index % 5 == 0], {"class_weight": "balanced"}),
        (lambda index: "abc"[index % 3], {"metric": "loss", "missing": "text", "missing_rate": 1.0}),
    ],
)
def test_other_tasks_predict_as_they_were_scored(settings, tmp_path, force_candidate, device, get_label, overrides):
    force_candidate("lora+kernel+tfidf")
    data = tiny.write_data(tmp_path / "data", get_label)
    run = muap_fast.train(**settings | {"data": data} | overrides)
    (scores,) = muap_fast.evaluate(run, data=data, resamples=0, precision="fp32")["results"]
    assert scores["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)


def test_adapter_with_factors_and_every_member_exports_to_peft(settings, tmp_path, force_candidate):
    force_candidate("lora+kernel+tfidf")
    run = muap_fast.train(**settings)
    exported = load_file(muap_fast.export(run, tmp_path / "peft", format="peft") / "adapter_model.safetensors")
    stored_factors = [tensor for name, tensor in read_tensors(run).items() if name.startswith("lora.")]
    assert sum(map(torch.numel, exported.values())) == sum(map(torch.numel, stored_factors)) > 0


@pytest.mark.parametrize("setting", ["init_from", "lora_from"])
@pytest.mark.parametrize("has_validation", [False, True])
def test_given_factors_are_kept_without_validation_or_steps(
    settings, tmp_path, force_candidate, setting, has_validation
):
    force_candidate("lora")
    first_run = muap_fast.train(**settings)
    source = (
        first_run.folder if setting == "init_from" else muap_fast.export(first_run, tmp_path / "peft", format="peft")
    )
    if not has_validation:
        settings |= {"data": tiny.write_data(tmp_path / "data", splits={"train": 16, "test": 6}), "val_fraction": 0}
    run = muap_fast.train(**settings | {setting: source, "output": tmp_path / "second"}, max_steps=0)
    factors = {name: tensor for name, tensor in read_tensors(first_run).items() if name.startswith("lora.")}
    torch.testing.assert_close({name: read_tensors(run)[name] for name in factors}, factors)
    assert factors and run.metrics["total_steps"] > 0
    run = muap_fast.train(output=run.folder, resume=True)
    (scores,) = muap_fast.evaluate(run, data=settings["data"], resamples=0, precision="fp32")["results"]
    assert scores["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)


@pytest.mark.parametrize("has_test_split", [True, False])
def test_probe_baseline_is_the_candidate_of_the_leaderboard(settings, tmp_path, monkeypatch, has_test_split):
    monkeypatch.setattr(selection, "is_significantly_better", lambda *_: False)
    monkeypatch.setattr(selection, "_select_inverse_strength", lambda *_: 0.01)
    sizes = {"train": 60, "val": 30} | ({"test": 60} if has_test_split else {})
    data = write_color_data(tmp_path / "data", lambda level, _: "abc"[level // 86], sizes)
    settings |= {"data": data, "missing": "none"}
    metrics = muap_fast.train(**settings, preset="fast").metrics
    baseline = metrics["baselines"]["probe"]
    assert baseline["c"] == metrics["probe"]["c"] == 0.01
    assert baseline["estimate"]["value"] == metrics["estimate"]["value"]
    assert baseline["val"]["accuracy"] == metrics["probe"]["val"]["accuracy"] == metrics["val"]["accuracy"]
    tuned_metrics = muap_fast.train(**settings | {"output": tmp_path / "probe"}, method="probe").metrics
    assert tuned_metrics["estimate"]["value"] > baseline["estimate"]["value"]


def test_training_folds_supplement_a_validation_split_of_few_groups(settings, monkeypatch):
    monkeypatch.setattr(member_fitting, "MIN_VALIDATION_SAMPLES", 1)
    monkeypatch.setattr(member_fitting, "SUFFICIENT_SAMPLES", 1)
    monkeypatch.setattr(member_fitting, "SUFFICIENT_GROUPS", tiny.SPLIT_SIZES["val"] + 1)
    probe_entry, *_ = muap_fast.train(**settings, preset="fast").metrics["leaderboard"]
    fold_size = probe_entry["samples"] - tiny.SPLIT_SIZES["val"]
    assert fold_size == pytest.approx(tiny.SPLIT_SIZES["train"] / member_fitting.FOLD_COUNT, abs=1)


def test_every_executor_of_a_run_shares_one_autotune_cache(settings, monkeypatch):
    dispatchers = []
    create_dispatcher = DeviceConfig.create_dispatcher

    def record_dispatcher(device_config):
        dispatchers.append(create_dispatcher(device_config))
        return dispatchers[-1]

    monkeypatch.setattr(DeviceConfig, "create_dispatcher", record_dispatcher)
    muap_fast.train(**settings)
    assert len(dispatchers) == 1


def test_modality_that_the_initial_adapter_lacks_is_standardized(settings, tiny_data, tmp_path):
    settings |= {"method": "probe", "missing": "none"}
    text_run = muap_fast.train(**settings | {"output": tmp_path / "text"}, image_column="")
    new_run = muap_fast.train(**settings | {"output": tmp_path / "new"})
    other_texts = tiny.read_csv(tiny_data / "train.csv")
    for row in other_texts:
        row |= {"text": f"one {row['text']}", "image": str(tiny_data / row["image"])}
    del settings["data"]
    run = muap_fast.train(
        **settings, train=other_texts, val_fraction=0, init_from=text_run.folder, image_column="image"
    )
    for name in ("feature_mean", "feature_scale"):
        expected = torch.stack([read_tensors(text_run)[name][0], read_tensors(new_run)[name][1]])
        torch.testing.assert_close(read_tensors(run)[name], expected)


@pytest.mark.parametrize("name", ["probe+kernel", "lora+kernel+tfidf"])
def test_adapter_initializes_a_run_with_other_classes(settings, tmp_path, force_candidate, name):
    force_candidate(name)
    first_run = muap_fast.train(**settings)
    data = tiny.write_data(tmp_path / "data", lambda index: "abcd"[index % 4])
    run = muap_fast.train(data=data, init_from=first_run.folder, output=tmp_path / "second", precision="fp32")
    assert read_tensors(run)["regressors.text.coefficients"].shape == (tiny.SPLIT_SIZES["train"], 4)


@pytest.mark.parametrize(
    ("overrides", "expected_method"),
    [({}, "auto"), ({"method": "muap"}, "muap"), ({"prompt_length": 2, "probe_fallback": False}, "muap")],
)
def test_adapter_without_factors_starts_a_run_that_trains(
    settings, tmp_path, force_candidate, overrides, expected_method
):
    force_candidate("probe+kernel+tfidf")
    first_run = muap_fast.train(**settings)
    run = muap_fast.train(data=settings["data"], init_from=first_run.folder, output=tmp_path / "second", **overrides)
    assert (run.metrics["method"], run.metrics["steps"] > 0) == (expected_method, True)
    # The adapter was trained on the training split, so no fold of it is held out.
    assert {entry["samples"] for entry in run.metrics.get("leaderboard", ())} <= {tiny.SPLIT_SIZES["val"]}


def test_setting_of_muap_overrides_auto_in_a_config(settings, tmp_path):
    config_path = muap_fast.train(**settings, preset="fast").folder / "settings.json"
    run = muap_fast.train(config=config_path, fusion="head", output=tmp_path / "second", max_steps=0)
    assert run.metrics["method"] == "muap"


@pytest.mark.parametrize("samples_per_class", [1, 2])
def test_rare_classes_never_get_negative_weights(settings, tmp_path, samples_per_class):
    data = tiny.write_data(tmp_path / "data", lambda index: "abcde"[index % 5], splits={"train": 5 * samples_per_class})
    weights = read_tensors(muap_fast.train(**settings | {"data": data}, val_fraction=0))["mixing_weights"]
    assert (weights[:, 0] > 0).all() and (weights >= 0).all()


def test_probe_stays_with_too_few_held_out_groups(settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 3, "val": 1})
    assert get_selected_name(muap_fast.train(**settings | {"data": data})) == "probe"


def test_inconsistent_landmarks_are_refused(settings, force_candidate):
    force_candidate("probe+kernel")
    run = muap_fast.train(**settings, preset="fast")
    tensors = {name: tensor.clone() for name, tensor in read_tensors(run).items()}
    tensors["regressors.text.landmarks"] = tensors["regressors.text.landmarks"][1:]
    save_file(tensors, run.folder / "adapter.safetensors")
    with pytest.raises(ArtifactError, match=r"regressors\.text\.coefficients"):
        muap_fast.load(run)


@pytest.mark.parametrize(
    ("backbone", "overrides", "expected_method"),
    [
        ("tiny_siglip", {}, "auto"),
        ("tiny_siglip", {"lora_rank": 2}, "auto"),
        ("tiny_siglip", {"fusion": "head"}, "muap"),
        ("tiny_siglip", {"prompt_length": 2}, "muap"),
        ("tiny_siglip", {"kl_text": 0.1}, "muap"),
        ("tiny_siglip", {"method": "muap", "probe_fallback": True}, "muap"),
        ("tiny_backbone", {"prompt_layers": 2}, "muap"),
    ],
)
def test_default_method(settings, request, backbone, overrides, expected_method):
    run = muap_fast.train(**settings | {"backbone": request.getfixturevalue(backbone)} | overrides, max_steps=0)
    stored_settings = json.loads((run.folder / "settings.json").read_text())
    assert stored_settings["method"] == expected_method
    assert "has_default_method" not in stored_settings


def test_single_tower_backbone_is_refused(settings, tiny_backbone):
    with pytest.raises(ConfigError, match="dual encoder"):
        muap_fast.train(**settings | {"backbone": tiny_backbone}, method="auto")


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a CPU run in this process")
def test_two_ranks_match_one_rank(settings, tmp_path):
    expected = muap_fast.train(**settings).metrics
    with launch_training(
        build_two_rank_launcher(), settings | {"output": tmp_path / "two"}, cache=tmp_path / "cache"
    ) as job:
        wait_for_success(job)
    actual = json.loads((tmp_path / "two" / "metrics.json").read_text())
    assert [entry["selected"] for entry in actual["leaderboard"]] == [
        entry["selected"] for entry in expected["leaderboard"]
    ]
    assert (actual["ranks"], actual["test"]["loss"]) == (2, pytest.approx(expected["test"]["loss"], rel=1e-3))


@pytest.mark.parametrize("flags", [["--preset", "fast"], ["--lora-rank", "2", "--epochs", "1"]])
def test_command_selects_auto_by_its_setting(settings, tmp_path, flags):
    paths = ["--data", settings["data"], "--backbone", settings["backbone"], "--output", tmp_path / "run"]
    main(["train", *map(str, paths), *flags])
    assert json.loads((tmp_path / "run/settings.json").read_text())["method"] == "auto"
