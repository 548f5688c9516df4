import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import muap_fast
from muap_fast.backbones import conversion_cache, loading
from muap_fast.cache.directory import list_converted_backbones
from muap_fast.cli.main import main
from muap_fast.config.compute import ComputeOptions
from muap_fast.runtime.device_config import resolve_device_config
from tests.formats.write_release_runs import DATA, FORMATS, IMAGES, get_run_settings

TEXTS = ["One </s> two <|endoftext|> [SEP]", None, "ten"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(conversion_cache, "MIN_FREE_BYTES", 1)


@pytest.fixture
def checkpoint(tiny_siglip, tmp_path):
    return shutil.copytree(tiny_siglip, tmp_path / "checkpoint")


def load_identity(directory, precision="fp32"):
    device_config = resolve_device_config(ComputeOptions(precision=precision))
    return loading.load_backbone(str(directory), None, device_config).identity


@pytest.mark.parametrize("run_name", ["0.4.0/siglip-auto", "0.4.0/vilt-lora", "209359a/clip-mpvr"])
def test_stored_backbone_predicts_identically(run_name, device, monkeypatch):
    run_directory = FORMATS / "releases" / run_name
    backbone = get_run_settings(run_directory.name)["backbone"]
    expected = muap_fast.load(run_directory, backbone=backbone).predict(TEXTS, IMAGES)
    monkeypatch.setattr(loading, "read_pretrained", lambda *_: pytest.fail("the checkpoint was read again"))
    assert muap_fast.load(run_directory, backbone=backbone).predict(TEXTS, IMAGES) == expected


def test_replaced_weights_are_converted_again(checkpoint):
    original = load_identity(checkpoint)
    path = checkpoint / "model.safetensors"
    status = path.stat()
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_identity(checkpoint).fingerprint != original.fingerprint


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("fault", ["truncated", "code"])
def test_invalid_entry_is_replaced(checkpoint, tmp_path, fault):
    expected = load_identity(checkpoint)
    (path,) = list_converted_backbones()
    size = path.stat().st_size
    if fault == "truncated":
        os.truncate(path, size // 2)
    else:
        torch.save(FileCreator(tmp_path / "created"), path)
    assert load_identity(checkpoint) == expected
    assert path.stat().st_size == size
    assert not (tmp_path / "created").exists()


def test_oldest_entry_is_evicted_and_command_clears_the_rest(checkpoint, monkeypatch):
    monkeypatch.setattr(conversion_cache, "MAX_ENTRIES", 1)
    load_identity(checkpoint)
    (first_path,) = list_converted_backbones()
    load_identity(checkpoint, "bf16")
    (second_path,) = list_converted_backbones()
    assert second_path != first_path
    main(["cache", "--clear"])
    assert list_converted_backbones() == []


def test_predict_command_imports_no_training_library(tmp_path):
    run_directory = FORMATS / "releases/0.4.0/siglip-auto"
    backbone = get_run_settings(run_directory.name)["backbone"]
    muap_fast.load(run_directory, backbone=backbone)
    arguments = [run_directory, "--backbone", backbone, "--data", DATA / "test.csv", "--output", tmp_path / "out.csv"]
    script = "import sys; from muap_fast.cli.main import main; main(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, "predict", *arguments], text=True).split()
    assert "torch" in modules
    assert {"transformers", "deepspeed", "sklearn", "matplotlib", "torch._dynamo", "scipy.spatial"}.isdisjoint(modules)
