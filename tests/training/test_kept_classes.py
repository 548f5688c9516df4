"""`--init-from` with `--keep-classes`."""

import numpy as np
import pytest
import torch
from PIL import Image

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.errors import ConfigError

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220), "black": (10, 10, 10)}
OLD_CLASSES = ("blue", "green", "red")


def make_table(class_names, count, seed):
    rng = np.random.default_rng(seed)
    pixels = {name: np.clip(rng.normal(COLORS[name], 25, (count, 12, 12, 3)), 0, 255) for name in class_names}
    return [
        {"image": Image.fromarray(image.astype(np.uint8)), "label": name} for name in pixels for image in pixels[name]
    ]


@pytest.fixture(scope="module", params=[{"method": "probe"}, {"preset": "fast"}], ids=["probe", "auto"])
def old_run(request, tiny_siglip, tmp_path_factory):
    settings = {"backbone": tiny_siglip, "baselines": False, "output": tmp_path_factory.mktemp("old"), **request.param}
    return muap_fast.train(data=make_table(OLD_CLASSES, 20, seed=0), **settings)


def test_one_new_class_joins_the_unchanged_old_ones(old_run, tmp_path):
    new_table = make_table(["black"], 40, seed=1)
    run = muap_fast.train(data=new_table, init_from=old_run, keep_classes=True, output=tmp_path / "new")
    old_adapter, adapter = (load_adapter(str(path.folder)) for path in (old_run, run))
    assert adapter.labels.names == (*OLD_CLASSES, "black")
    for name in ("classifier.weight", "classifier.bias"):
        assert torch.equal(adapter.tensors[name][:3], old_adapter.tensors[name])
    test_table = make_table(COLORS, 5, seed=2)
    rows = muap_fast.load(run).predict(images=[row["image"] for row in test_table])
    assert [row["prediction"] for row in rows] == [row["label"] for row in test_table]
    muap_fast.train(data=new_table, output=run, resume=True)
    assert load_adapter(str(run.folder)).sha256 == adapter.sha256


def test_precision_is_fitted_only_if_validation_has_the_kept_classes(old_run, tmp_path):
    settings = {"train": make_table(["black"], 40, seed=1), "init_from": old_run, "keep_classes": True}
    run = muap_fast.train(**settings, output=tmp_path / "without")
    assert run.metrics["val"]["accuracy"] == 1
    with pytest.raises(ConfigError, match="needs the precision on validation"):
        muap_fast.load(run).predict(["one"], target_precision=0.5)
    with pytest.raises(ConfigError, match="at least half of the kept classes"):
        muap_fast.train(**settings, target_precision=0.5, output=tmp_path / "refused")
    run = muap_fast.train(**settings, val=make_table(COLORS, 5, seed=2), target_precision=0.5, output=tmp_path / "with")
    assert run.metrics["max_precision"] == 0.89  # the bound for 20 correct samples


def test_test_split_of_only_kept_classes_is_scored(old_run, tmp_path):
    tables = {"train": make_table(["black"], 40, seed=1), "test": make_table(OLD_CLASSES, 5, seed=2)}
    scores = muap_fast.train(**tables, init_from=old_run, keep_classes=True, output=tmp_path).metrics["test"]
    assert (scores["samples"], scores["accuracy"]) == (15, 1) and "unseen_labels" not in scores


def test_kept_class_is_rare_only_if_it_was_in_its_own_run(tiny_siglip, tmp_path):
    table = make_table(["red"], 73, seed=0)
    table = [row | {"label": f"common{index % 9}" if index else "rare"} for index, row in enumerate(table)]
    old_run = muap_fast.train(data=table, backbone=tiny_siglip, method="probe", baselines=False, output=tmp_path / "a")
    new_table = make_table(["black"], 40, seed=1) + make_table(["blue"], 4, seed=1)
    run = muap_fast.train(data=new_table, init_from=old_run, keep_classes=True, output=tmp_path / "b")
    assert list(load_adapter(str(run.folder)).data["rare_classes"]) == ["rare", "blue"]


def test_unsupported_uses_are_refused(old_run, tiny_run, tmp_path):
    settings = {"data": make_table(["red", "blue"], 5, seed=1), "keep_classes": True, "output": tmp_path / "new"}
    for changes, message in [
        ({}, "needs init_from"),
        ({"init_from": tiny_run}, "is a probe, or of auto without LoRA"),
        ({"init_from": old_run, "method": "lora"}, "can't be used with method='lora'"),
        ({"init_from": old_run}, "the adapter has every class"),
    ]:
        with pytest.raises(ConfigError, match=message):
            muap_fast.train(**settings, **changes)
