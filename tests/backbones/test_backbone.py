import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, ViltConfig, ViltForMaskedLM

import muap_fast
from muap_fast.backbones.loading import BackboneCache
from muap_fast.errors import BackboneError
from muap_fast.runtime.device_config import DeviceConfig
from tests.support import tiny

CPU = DeviceConfig(torch.device("cpu"), "fp32", use_triton=False)


def load_backbone(name):
    return BackboneCache().load_backbone(str(name), CPU)


@pytest.fixture
def directory(tiny_backbone, tmp_path):
    return shutil.copytree(tiny_backbone, tmp_path / "copy")


def test_published_layout_loads_the_same_weights(directory, tiny_backbone):
    """Only pytorch_model.bin, saved from ViltForMaskedLM, and only vocab.txt."""
    weights = ViltForMaskedLM(ViltConfig.from_pretrained(directory)).state_dict()
    weights |= {f"vilt.{name}": tensor for name, tensor in load_file(directory / "model.safetensors").items()}
    weights["mlm_score.decoder.weight"] = weights["vilt.embeddings.text_embeddings.word_embeddings.weight"]
    torch.save(weights, directory / "pytorch_model.bin")
    vocabulary = json.loads((directory / "tokenizer.json").read_text())["model"]["vocab"]
    (directory / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n")
    for name in ("model.safetensors", "tokenizer.json"):
        (directory / name).unlink()
    assert load_backbone(directory).identity.is_compatible_with(load_backbone(tiny_backbone).identity)


@pytest.mark.parametrize(
    "change",
    [
        {"do_lower_case": False},
        {"strip_accents": False},
        {"tokenize_chinese_chars": False},
        {"split_special_tokens": True},
        {"unk_token": "[MASK]"},
        {"cls_token": "[SEP]"},
    ],
)
def test_an_adapter_refuses_other_tokenizer_settings(directory, tiny_run, change):
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BackboneError, match="weights or tokenizer"):
        muap_fast.load(tiny_run, backbone=directory)


def test_every_frozen_weight_is_in_the_fingerprint(directory):
    weights, fingerprints = load_file(directory / "model.safetensors"), {load_backbone(directory).identity.fingerprint}
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    frozen = [name for name in weights if not name.startswith(("pooler", *(f"encoder.layer.{n}" for n in range(3))))]
    for name in frozen:
        weights[name].view(-1)[-1] += 1
        save_file(weights, directory / "model.safetensors", {"format": "pt"})
        fingerprints.add(load_backbone(directory).identity.fingerprint)
    assert len(fingerprints) == len(frozen) + 1


def remove_one_weight(directory):
    weights = load_file(directory / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in weights.items() if name != "layernorm.bias"},
        directory / "model.safetensors",
    )


def make_config_editor(**changes):
    def corrupt_checkpoint(directory):
        (directory / "config.json").write_text(
            json.dumps(json.loads((directory / "config.json").read_text()) | changes)
        )

    return corrupt_checkpoint


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "cause"),
    [
        (shutil.rmtree, "no such directory"),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (lambda directory: (directory / "model.safetensors").unlink(), "model.safetensors"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut short"), "header"),
        (remove_one_weight, "lacks 1 of its weights, including layernorm.bias"),
        (lambda directory: [path.unlink() for path in directory.glob("tokenizer*")], "tokenizer"),
        (lambda directory: BertConfig().save_pretrained(directory), "a bert model"),
        (make_config_editor(hidden_act="gelu_new"), "erf GELU"),
        (make_config_editor(intermediate_size=81), "shape"),
    ],
)
def test_loading_error_names_the_cause(directory, corrupt_checkpoint, cause):
    corrupt_checkpoint(directory)
    with pytest.raises(BackboneError, match=f"can't load the backbone .*{cause}"):
        load_backbone(directory)


def test_a_backbone_is_loaded_once(tiny_backbone, tmp_path):
    backbones = BackboneCache()
    first = backbones.load_backbone(str(tiny_backbone), CPU)
    assert backbones.load_backbone(f"{tiny_backbone}/.", CPU) is first
    assert backbones.load_backbone(str(tiny.write_backbone(tmp_path, seed=1)), CPU).identity != first.identity
