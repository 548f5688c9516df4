"""`resolve_config`, on plain metadata."""

import pickle
from dataclasses import replace

import pytest

from muap_fast.config.resolve import BackboneMetadata, DatasetMetadata, needs_text_length, resolve_config
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError

DATA = DatasetMetadata(
    benchmark=None, primary_metric="accuracy", is_binary=False, has_class_names=False, text_length=64
)
BACKBONE = BackboneMetadata(
    name="/models/a", is_demo=False, family_defaults={}, norm_epsilon=1e-12, max_text_length=None
)
MMIMDB = replace(DATA, benchmark="mmimdb", text_length=None)


def resolve_settings(data=DATA, backbone=BACKBONE, **settings):
    return resolve_config(TrainOptions(**settings), data, backbone, "fp32")


def test_only_optional_and_detected_settings_stay_none():
    unset_names = {name for name, value in resolve_settings().to_flat_dict().items() if value is None}
    optional_names = {"data", "train", "val", "test", "output", "config", "max_steps", "init_from", "resnet"}
    optional_names |= {"region_features", "missing_tables", "missing_rate", "test_missing_rate", "group_column"}
    optional_names |= {"split_values", "unlabelled", "keep_labels", "lora_from", "target_precision", "feature_column"}
    optional_names |= {"text_backbone", "image_backbone", "report_to"}
    detected_names = {"image_column", "text_column", "id_column", "label_column", "split_column", "image_dir"}
    detected_names |= {"task", "image_bits", "row_budget"}
    assert unset_names == optional_names | detected_names


def test_user_precedes_family_which_precedes_recipe():
    backbone = replace(BACKBONE, family_defaults={"lr": 0.3, "epochs": 2, "norm_epsilon": 1e-5})
    config = resolve_settings(MMIMDB, backbone, lr=0.5, prompt_init="authors")
    assert (config.schedule.lr, config.schedule.epochs, config.schedule.batch_size) == (0.5, 2, 256)
    assert config.norm_epsilon == 1e-5


@pytest.mark.parametrize(
    ("data", "limit", "settings", "expected", "is_measured"),
    [
        (DATA, None, {}, 64, True),
        (DATA, 40, {}, 40, True),
        (DATA, None, {"max_text_len": 10}, 10, False),
        (MMIMDB, None, {}, 1024, False),
        (MMIMDB, 512, {}, 512, False),
    ],
)
def test_default_text_length_respects_backbone_limit(data, limit, settings, expected, is_measured):
    backbone = replace(BACKBONE, max_text_length=limit)
    assert needs_text_length(TrainOptions(**settings), data.benchmark, backbone) == is_measured
    assert resolve_settings(data, backbone, **settings).max_text_len == expected


def test_implicit_defaults_are_saved_as_none_after_replace_and_pickle():
    config = resolve_settings(backbone=replace(BACKBONE, is_demo=True), class_weight="balanced")
    expected = {"metric": "f1_macro", "label_smoothing": 0.0, "classifier_lr_scale": 1.0, "backbone": BACKBONE.name}
    for copy in (config, config.replace(seed=1), pickle.loads(pickle.dumps(config))):
        assert copy.to_flat_dict().items() >= expected.items()
        assert copy.to_saved_dict().items() >= dict.fromkeys(expected).items()
    assert config.replace(metric="loss").to_saved_dict()["metric"] == "loss"
    assert resolve_settings(label_smoothing=0.0).to_saved_dict()["label_smoothing"] == 0.0


def test_auroc_requires_binary_labels():
    assert resolve_settings(replace(DATA, is_binary=True), metric="auroc").scoring.metric == "auroc"
    with pytest.raises(ConfigError, match="--metric auroc"):
        resolve_settings(metric="auroc")
