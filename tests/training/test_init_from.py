"""--init-from: a run that starts from another's adapter."""

import json
import shutil
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import muap_fast
from muap_fast.config.data import DatasetOptions, extract_in_memory_tables
from muap_fast.data.hold_out import hold_out_validation
from muap_fast.data.overlap import Overlap
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import ArtifactError, BackboneError, ConfigError, DataError, OutputError
from muap_fast.sweep.grid import Trial
from muap_fast.sweep.validation import validate_trial
from muap_fast.training.init_from import inherit_adapter_settings
from tests.support import tiny

FAST_SETTINGS = {"batch_size": 8, "epochs": 1, "precision": "fp32", "baselines": False, "calibrate": False}


def load_weights(run):
    return load_file(run.folder / "adapter.safetensors")


def write_data_with_classes(directory, names):
    return tiny.write_data(directory, lambda index: names[index % len(names)], {"train": 29})


def test_weights_are_copied_and_classes_are_matched_by_name(tiny_run, tmp_path, capfd):
    data = write_data_with_classes(tmp_path / "data", ["b", "bb", "c", "d"])
    run = muap_fast.train(**FAST_SETTINGS, data=data, init_from=tiny_run, max_steps=0, output=tmp_path / "run")
    expected = load_weights(tiny_run)
    for name in ("classifier.out.weight", "classifier.out.bias"):
        initial = expected[name]
        expected[name] = torch.stack([initial[1], initial.mean(0), initial[2], initial.mean(0)])
    torch.testing.assert_close(load_weights(run), expected)
    messages = capfd.readouterr().err
    assert "New classes: bb, d\n" in messages and "won't have: a\n" in messages


def test_incompatible_adapter_is_rejected(tiny_run, tiny_data, tmp_path):
    settings = {"data": tiny_data, "init_from": tiny_run, "output": tmp_path / "run"}
    for change, error_type, message in [
        ({"prompt_length": 5}, ConfigError, "prompt_length is 5, and was 3"),
        ({"method": "mpvr"}, ConfigError, "method is mpvr, and was muap"),
        ({"backbone": tiny.write_backbone(tmp_path / "other", seed=1)}, BackboneError, "has other weights"),
        ({"init_from": tmp_path}, ArtifactError, r"init_from: .* has no adapter\.json"),
    ]:
        with pytest.raises(error_type, match=message):
            muap_fast.train(**settings | change)
    assert not settings["output"].exists()


def test_initial_weights_are_selected_if_training_only_worsens(tiny_run, tiny_data, tmp_path, capfd):
    settings = FAST_SETTINGS | {"data": tiny_data, "output": tmp_path, "lr": 10.0, "metric": "loss"}
    torch.testing.assert_close(load_weights(muap_fast.train(**settings, init_from=tiny_run)), load_weights(tiny_run))
    assert "as the starting weights, so the adapter holds those" in capfd.readouterr().err


@pytest.mark.parametrize("is_dual_encoder", [False, True])
def test_run_resumes_after_original_adapter_is_deleted(
    tiny_settings, tiny_siglip, tmp_path, monkeypatch, is_dual_encoder
):
    monkeypatch.chdir(tmp_path)
    first = {"output": "first", "data": tiny.write_data(tmp_path / "old", splits={"train": 12}), "val_fraction": 0}
    muap_fast.train(**tiny_settings | FAST_SETTINGS | first | ({"backbone": tiny_siglip} if is_dual_encoder else {}))
    settings = FAST_SETTINGS | {
        "data": write_data_with_classes(tmp_path / "data", "abcd"),
        "init_from": "first",
        "calibrate": True,
    }
    uninterrupted = muap_fast.train(**settings, output="uninterrupted")
    muap_fast.train(**settings, output="resumed", max_steps=2, resume=True)
    shutil.rmtree("first")
    resumed = muap_fast.train(**settings, output="resumed", resume=True)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)
    assert resumed.metrics["val"] == uninterrupted.metrics["val"]
    with pytest.raises(ConfigError, match="with other settings: init_from"):
        muap_fast.train(output="resumed", resume=True, init_from="uninterrupted")


def test_samples_seen_by_ancestor_runs_count_as_overlap(tiny_run, tiny_data, tmp_path):
    extended_data = tiny.write_data(
        tmp_path / "more", splits={"train": 41}
    )  # the first run's training and validation rows
    second = muap_fast.train(
        **FAST_SETTINGS, data=extended_data, init_from=tiny_run, max_steps=0, output=tmp_path / "second"
    )
    held_out = [int(row["id"].removeprefix("train")) for row in tiny.read_csv(second.folder / "val_predictions.csv")]
    assert len(held_out) >= 3 and min(held_out) >= 29

    source = tiny_run
    tables = {"train": tiny_data / "test.csv", "test": tiny_data / "train.csv", "val_fraction": 0}
    for name in ("child", "grandchild"):
        source = muap_fast.train(**FAST_SETTINGS, **tables, init_from=source, max_steps=0, output=tmp_path / name)
        assert source.metrics["overlap"]["test"]["whole"] == 29
    with pytest.raises(DataError, match="trained on about 29 of these 29"):
        muap_fast.evaluate(source, data=tiny_data / "train.csv")


@pytest.mark.parametrize(
    ("old_counts", "new_counts", "expected_counts"),
    [
        ({"a": 90, "b": 90}, {"a": 10, "b": 10, "c": 20}, {"a": 5, "b": 5, "c": 2}),
        ({"a": 90, "b": 90}, {"a": 10, "b": 210}, {"a": 5, "b": 30}),
        ({"a": 90, "b": 90}, {"c": 200}, {}),  # A validation of the new class alone would favor forgetting the old.
    ],
)
def test_new_samples_of_one_class_do_not_dominate_validation(old_counts, new_counts, expected_counts):
    def read_class_counts(counts):
        rows = [{"text": f"{name} {n}", "label": name} for name, count in counts.items() for n in range(count)]
        settings, tables = extract_in_memory_tables({"train": rows})
        return read_dataset(DatasetOptions(**settings), tables=tables)

    extended_data = read_class_counts(Counter(old_counts) + Counter(new_counts))
    is_seen = np.array([int(text[2:]) < old_counts.get(text[0], 0) for text in extended_data.splits["train"].texts])
    val = hold_out_validation(
        extended_data, 0.1, 0, trained_on=Mock(find_overlap=lambda _: Overlap(is_seen, is_seen))
    ).splits.get("val")
    assert Counter(text[0] for text in (val.texts if val else ())) == expected_counts


def test_adapter_trained_on_validation_samples_is_not_selected(tiny_run, tiny_data, tmp_path):
    adapter_without_sketch = shutil.copytree(tiny_run, tmp_path / "early")
    description = json.loads((adapter_without_sketch / "adapter.json").read_text())
    (adapter_without_sketch / "adapter.json").write_text(json.dumps(description | {"trained_on": None}))
    settings = FAST_SETTINGS | {"train": tiny_data / "test.csv", "lr": 10.0, "metric": "loss"}
    for name, source in (("train", tiny_run), ("val", adapter_without_sketch)):
        run = muap_fast.train(**settings, val=tiny_data / f"{name}.csv", init_from=source, output=tmp_path / name)
        assert run.metrics["best_step"] == 2


def test_data_settings_default_to_those_of_the_adapter(tiny_backbone, tmp_path):
    def make_rows(indices, labels):
        return [{"text": f"one {n}", "label": labels[n % 2], "product": n // 4} for n in indices]

    settings = FAST_SETTINGS | {"max_steps": 0, "val_fraction": 0.2}
    first = muap_fast.train(
        **tiny.SETTINGS | settings,
        backbone=tiny_backbone,
        train=make_rows(range(8), ["a|b", "b"]),
        task="multilabel",
        group_column="product",
        output=tmp_path / "first",
    )
    second = muap_fast.train(
        **settings, train=make_rows(range(8, 48), "ab"), init_from=first, output=tmp_path / "second"
    )
    held_out = Counter(row["group"] for row in tiny.read_csv(second.folder / "val_predictions.csv"))
    assert second.metrics["headline"] == "f1_macro" and list(held_out.values()) == [4, 4]
    # A ClassLabel must be read as names, to match the classes that the adapter read from a table.
    assert inherit_adapter_settings({"init_from": str(first.folder)})["class_names"]
    assert inherit_adapter_settings({"init_from": str(first.folder), "task": "multiclass"})["task"] == "multiclass"


def test_adapter_copy_never_overwrites_another_run(tiny_run, tiny_data, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "init_from")
    with pytest.raises(OutputError, match=r"would overwrite .*init_from"):
        muap_fast.train(data=tiny_data, init_from=tiny_run, output=tmp_path)


def test_dual_encoder_probe_starts_from_initial_adapter(tiny_siglip, tiny_data, tmp_path):
    """The new data is three rows, so only the initial adapter can know the first run's samples."""
    settings = FAST_SETTINGS | {"val_fraction": 0, "missing": "none"}
    old_data = tiny.write_data(tmp_path / "old", splits={"train": 29})
    first = muap_fast.train(**settings, data=old_data, backbone=tiny_siglip, method="probe", output=tmp_path / "first")
    new_rows = [row | {"image": str(tiny_data / row["image"])} for row in tiny.read_csv(tiny_data / "test.csv")[:3]]
    settings |= {"train": new_rows, "test": old_data / "train.csv", "method": "probe"}
    initialized = muap_fast.train(**settings, init_from=first, output=tmp_path / "kept")
    from_scratch = muap_fast.train(**settings, backbone=tiny_siglip, output=tmp_path / "anew")
    assert initialized.metrics["test"]["accuracy"] > 0.9 > 0.7 > from_scratch.metrics["test"]["accuracy"]
    prompted = muap_fast.train(**settings | {"method": "mpvr"}, init_from=first, max_steps=0, output=tmp_path / "mpvr")
    torch.testing.assert_close(load_weights(prompted)["feature_mean"], load_weights(first)["feature_mean"])


def test_sweep_trial_inherits_model_settings(tiny_run, tiny_data, tiny_backbone):
    settings = validate_trial(
        Trial({}, {"data": str(tiny_data), "init_from": str(tiny_run.folder), "seed": 0})
    ).overrides
    assert (settings["prompt_length"], settings["backbone"]) == (3, str(tiny_backbone))


def test_added_class_is_learned_with_existing_classes(tiny_run, tmp_path):
    rows = [{"text": word, "label": label} for word, label in zip(tiny.WORDS, "abcd", strict=False)]
    settings = FAST_SETTINGS | {"train": rows * 2, "test": rows, "val_fraction": 0, "epochs": 40, "lr": 3e-3}
    assert muap_fast.train(**settings, init_from=tiny_run, output=tmp_path).metrics["test"]["accuracy"] == 1
