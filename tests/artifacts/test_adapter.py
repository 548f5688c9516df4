import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.errors import ArtifactError, BackboneError, DataError
from muap_fast.model import trainables
from tests.support import tiny


@pytest.fixture
def shared_directory(tiny_run, tmp_path):
    """A directory with only the files that the manual says to upload."""
    (tmp_path / "shared").mkdir()
    for name in ("adapter.json", "adapter.safetensors", "README.md"):
        shutil.copy(tiny_run.folder / name, tmp_path / "shared")
    return tmp_path / "shared"


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "another machine's cache"))


@pytest.fixture(scope="module")
def expected(tiny_run):
    return predict_sample(tiny_run)


def predict_sample(run, **options):
    return muap_fast.load(run, precision="fp32", **options).predict(["one"])


def set_json_value(directory, key_path, value):
    """Sets the entry at the dotted `key_path` in `adapter.json` to `value`, or deletes it for `...`."""
    content = json.loads((directory / "adapter.json").read_text())
    *parent_keys, key = key_path.split(".")
    parent = content
    for name in parent_keys:
        parent = parent[name]
    if value is ...:
        del parent[key]
    else:
        parent[key] = value
    (directory / "adapter.json").write_text(json.dumps(content))


def test_shared_adapter_has_no_path_and_loads_through_cache(shared_directory, expected, tmp_path_factory):
    for file in shared_directory.iterdir():
        assert tmp_path_factory.getbasetemp().name.encode() not in file.read_bytes()
    assert predict_sample(shared_directory) == expected


def test_run_directory_finds_backbone_without_cache(tiny_run, expected, empty_cache):
    assert predict_sample(tiny_run) == expected


def test_shared_adapter_needs_backbone_on_other_machine(
    shared_directory, expected, empty_cache, tiny_backbone, tmp_path
):
    with pytest.raises(BackboneError, match=rf"directory named '{tiny_backbone.name}'.*as backbone"):
        predict_sample(shared_directory)
    with pytest.raises(BackboneError, match="aren't those that this adapter was trained on"):
        predict_sample(shared_directory, backbone=tiny.write_backbone(tmp_path / "other", seed=1))
    moved = shutil.copytree(tiny_backbone, tmp_path / "moved")
    assert predict_sample(shared_directory, backbone=moved) == expected
    (shared_directory / tiny_backbone.name).symlink_to(moved)
    with pytest.raises(BackboneError, match="as backbone"):
        predict_sample(shared_directory)
    (shared_directory / tiny_backbone.name).unlink()
    moved.rename(shared_directory / tiny_backbone.name)
    assert predict_sample(shared_directory) == expected


def test_absolute_backbone_path_is_followed(shared_directory, expected, empty_cache, tiny_backbone):
    set_json_value(shared_directory, "backbone.name", str(tiny_backbone))
    assert predict_sample(shared_directory) == expected


def test_same_name_in_run_directory_is_not_used_as_backbone(tiny_settings, tiny_backbone):
    tiny.write_backbone(tiny_settings["output"] / tiny_backbone.name, seed=1)
    run = muap_fast.train(**tiny_settings, max_steps=0)
    assert load_adapter(str(run.folder)).find_backbone() == (str(tiny_backbone), None)


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        ("format_version", 4, "has format 4, and this release reads up to 3: upgrade"),
        ("format_version", None, "no format_version"),
        ("labels", ["a", "b"], r"classifier\.out\.bias is \[3\], but the stored settings make it \[2\]"),
        ("labels", "abc", "'labels'"),
        ("labels", ["a", "b", "a"], "'a' is given twice"),
        ("labels", ["a", "b", "\ud800"], "'labels.2'"),
        ("labels", [str(index) for index in range(100_001)], "at most 100000"),
        ("multilabel", "false", "'multilabel'"),
        ("fusion", "tail", "corrupt: fusion"),
        ("resize", ..., "it lacks 'resize'"),
        ("prompt_layers", 1e9, "prompt_layers must be a whole number"),
        ("prompt_layers", 10**9, "prompt_layers must be from 1 to 128"),
        ("precision", "fp16", "can't set 'precision'"),
        ("data.split", "train", "can't set 'data.split'"),
        ("data.on_bad_rows", "skip", "can't set 'data.on_bad_rows'"),
        ("data.missing_tables", "tables", "can't set 'data.missing_tables'"),
        ("data.check_files", False, "can't set 'data.check_files'"),
        ("data.missing_rate", float("nan"), "'data.missing_rate'"),
        ("backbone.name", "./../other", "can't lead out"),
        ("backbone.name", "../other", "can't lead out"),
        ("backbone.name", "~/other", "must be a hub id"),
        ("backbone.name", "some/other/folder", "must be a hub id"),
        ("backbone.revision", "../main", "'backbone.revision'"),
        ("backbone.fingerprint", "../plans/x", "'backbone.fingerprint'"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_invalid_adapter_json_is_refused(shared_directory, key_path, value, message):
    set_json_value(shared_directory, key_path, value)
    with pytest.raises(ArtifactError, match=message):
        muap_fast.load(shared_directory)


def test_every_key_refuses_value_of_wrong_type(shared_directory):
    text = (shared_directory / "adapter.json").read_text()
    content = json.loads(text)
    key_paths = [*content, *(f"{section}.{key}" for section in ("backbone", "data") for key in content[section])]
    for key_path in key_paths:
        for value in ([[]], {"a": {}}, -1000 if key_path == "first_prompt_layer" else -1, 10**400, float("inf")):
            (shared_directory / "adapter.json").write_text(text)
            set_json_value(shared_directory, key_path, value)
            with pytest.raises(ArtifactError):
                load_adapter(str(shared_directory))


@pytest.mark.parametrize("bias", [torch.tensor([0, 0, torch.nan]), torch.tensor([1e300] * 3, dtype=torch.float64)])
def test_non_finite_weights_are_refused(shared_directory, bias):
    path = shared_directory / "adapter.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | {"classifier.out.bias": bias}, path)
    with pytest.raises(ArtifactError, match=r"classifier\.out\.bias' must hold finite"):
        muap_fast.load(shared_directory)


def test_training_refuses_more_than_max_labels(tiny_settings, monkeypatch):
    monkeypatch.setattr(trainables, "MAX_LABELS", 2)
    with pytest.raises(DataError, match="3 classes, and the limit is 2"):
        muap_fast.train(**tiny_settings)
