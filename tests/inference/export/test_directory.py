"""The files that `muap export` writes, and those that it refuses to replace."""

import json
import shutil
import sys

import pytest

import muap_fast
from muap_fast.errors import BackboneError, DeviceError, OutputError
from tests.support import tiny
from tests.support.exports import EXPORT_FILES, script

bundling = pytest.importorskip("muap_fast.inference.export.bundling", exc_type=ImportError)
RENAMABLE_FILES = ("requirements.txt", "serve.py")
pytestmark = pytest.mark.usefixtures("cached_conversion")


def test_export_contains_no_local_path_and_labels_only_as_json(export_directory, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run.folder, tmp_path / "run")
    labels = ['"""; import os #', "{é}\\", "\n"]
    metadata = json.loads((run / "adapter.json").read_text())
    (run / "adapter.json").write_text(json.dumps(metadata | {"labels": labels}))
    directory = muap_fast.export(run, tmp_path / "out")
    assert sorted(file.name for file in directory.iterdir()) == sorted([".muap", *RENAMABLE_FILES, *EXPORT_FILES])
    assert (directory / "predict.py").read_text(encoding="utf-8") == bundling.build_script()
    (row,) = script.Predictor(directory).predict(["one"])
    assert list(row)[4:] == [f"p_{label}" for label in labels]
    for local_path in (tmp_path.parent.name, sys.prefix, muap_fast.__path__[0]):
        assert not any(local_path.encode() in (directory / name).read_bytes() for name in EXPORT_FILES)
    # `export_directory` was traced separately, so this shows that tracing is deterministic.
    assert (directory / "model.onnx").read_bytes() == (export_directory / "model.onnx").read_bytes()


@pytest.mark.parametrize("name", EXPORT_FILES)
def test_only_unmodified_export_files_are_replaced(export_directory, tiny_run, tmp_path, name):
    directory = shutil.copytree(export_directory, tmp_path / "out")
    (directory / "notes.txt").write_text("user content")
    muap_fast.export(tiny_run, directory)
    (directory / name).write_text("edited")
    with pytest.raises(OutputError, match=f"{name}, which has been changed"):
        muap_fast.export(tiny_run, directory)
    assert (directory / name).read_text() == "edited"
    assert (directory / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize("name", RENAMABLE_FILES)
def test_user_requirements_and_server_files_are_kept(export_directory, tiny_run, tmp_path, name):
    stem, suffix = name.split(".")
    (tmp_path / name).write_text("flask")
    for _ in range(2):
        muap_fast.export(tiny_run, tmp_path)
    actual = {path.name: path.read_text() for path in tmp_path.glob(f"{stem}*")}
    assert actual == {name: "flask", f"{stem}.2.{suffix}": (export_directory / name).read_text()}


@pytest.mark.parametrize("name", ["model.onnx", "served.ZIP", "served.tar.gz"])
def test_output_with_file_suffix_is_rejected(tiny_run, tmp_path, name):
    with pytest.raises(OutputError, match="this command writes a directory"):
        muap_fast.export(tiny_run, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_error_names_conflicting_file(tiny_run, tiny_backbone):
    with pytest.raises(OutputError, match=r"tokenizer\.json, which .* `muap export`"):
        muap_fast.export(tiny_run, tiny_backbone)
    with pytest.raises(OutputError, match=r"adapter\.json is a file"):
        muap_fast.export(tiny_run, tiny_run.folder / "adapter.json")


def test_different_backbone_is_rejected(tiny_run, tmp_path):
    other_backbone = tiny.write_backbone(tmp_path / "other", seed=1)
    with pytest.raises(BackboneError, match="aren't those that this adapter was trained on"):
        muap_fast.export(tiny_run, tmp_path / "out", backbone=other_backbone)


def test_error_names_missing_package(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(DeviceError, match=r"needs onnxscript: pip install 'muap-fast\[export\]'"):
        muap_fast.export(tiny_run, tmp_path / "out")
