"""Loading --text-backbone and --image-backbone: pooling, length limits, fingerprints and errors."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.loading import BackboneCache, list_encoder_locations
from muap_fast.backbones.pretrained import read_weights
from muap_fast.config.compute import ComputeOptions
from muap_fast.errors import BackboneError
from muap_fast.modalities.text import tokenize_texts
from muap_fast.runtime.device_config import resolve_device_config
from tests.support.tiny_encoders import POSITIONS, write_image_encoder, write_sentence_files, write_text_encoder

DEVICE_CONFIG = resolve_device_config(ComputeOptions(precision="fp32", kernels="torch"))
TEXTS = ["one two three", "four", "five six seven eight nine", "ten ten"]
# Each maps the states [tokens, hidden_size] of one text to its vector.
EXPECTED_POOLING = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(0).values,
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: torch.tensor(np.average(states, 0, range(1, len(states) + 1))).float(),
}


@pytest.fixture
def load_pair(tiny_encoders):
    def load(text=None, image=None):
        names = map(str, (text or tiny_encoders["bert"], image or tiny_encoders["vit"]))
        return BackboneCache().load_encoder_pair(list_encoder_locations("", *names), DEVICE_CONFIG)

    return load


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def compute_frozen_features(backbone):
    tokens = tokenize_texts(TEXTS, backbone.tokenizer, backbone.max_text_length)
    return backbone.text_embedder(tokens.ids, np.diff(tokens.offsets)).cpu()


def compute_token_states(directory):
    model, tokenizer = AutoModel.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    with torch.no_grad():
        return [model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0] for text in TEXTS]


def test_frozen_features_have_every_pooling_mode(load_pair, tmp_path, monkeypatch):
    monkeypatch.setattr("muap_fast.backbones.frozen_embedders.MAX_PADDED_TOKENS", {"cpu": 14, "cuda": 14})
    pooling = {"pooling_mode": list(EXPECTED_POOLING)}
    directory = write_sentence_files(write_text_encoder(tmp_path, "bert"), pooling, later_modules=())
    backbone = load_pair(text=directory)
    assert backbone.towers[0].frozen_reason.startswith("its pooling is cls and lasttoken")
    expected = [
        torch.cat([pool(states) for pool in EXPECTED_POOLING.values()]) for states in compute_token_states(directory)
    ]
    torch.testing.assert_close(compute_frozen_features(backbone), torch.stack(expected), atol=1e-5, rtol=1e-5)


def test_dense_module_follows_the_pooling(load_pair, tmp_path):
    directory = write_text_encoder(tmp_path, "bert")
    write_sentence_files(directory, {"pooling_mode_cls_token": True}, later_modules=("Dense", "Normalize"))
    (directory / "2_Dense").mkdir()
    config = {"in_features": 32, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    (directory / "2_Dense" / "config.json").write_text(json.dumps(config))
    weight, bias = torch.linspace(-0.3, 0.3, 160).view(5, 32), torch.linspace(-1, 1, 5)
    save_file({"linear.weight": weight, "linear.bias": bias}, directory / "2_Dense" / "model.safetensors")
    backbone = load_pair(text=directory)
    assert backbone.towers[0].output_size == 5
    expected = torch.stack([(weight @ states[0] + bias).tanh() for states in compute_token_states(directory)])
    torch.testing.assert_close(compute_frozen_features(backbone), expected / expected.norm(dim=1, keepdim=True))


@pytest.mark.parametrize(
    ("name", "limit"),
    [("bert", POSITIONS), ("roberta", POSITIONS - 2), ("mpnet", POSITIONS - 2), ("sentence", 16), ("t5", 512)],
)
def test_length_limit_is_the_models(tiny_encoders, load_pair, name, limit):
    assert load_pair(text=tiny_encoders[name]).max_text_length == limit


def test_tokenizer_has_the_default_prompt_and_lower_case(load_pair, tmp_path):
    directory = write_sentence_files(write_text_encoder(tmp_path, "bert"), {}, do_lower_case=True)
    prompts = {"prompts": {"query": "ten ", "document": "nine "}, "default_prompt_name": "query"}
    (directory / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    tokens = load_pair(text=directory).tokenizer.encode("ONE <pad>").tokens
    assert tokens == ["<s>", "ten", "one", "<unk>", "<unk>", "<unk>", "</s>"]


def test_decoder_gets_an_end_token(tiny_encoders, load_pair):
    assert load_pair(text=tiny_encoders["gpt2"]).tokenizer.encode("one").tokens == ["one", "</s>"]


def test_unsupported_variant_serves_as_frozen_features(load_pair, tmp_path):
    text = write_text_encoder(tmp_path / "text", "bert", hidden_act="relu")
    image = write_image_encoder(tmp_path / "image", "dinov2", use_swiglu_ffn=True)
    text_tower, image_tower = load_pair(text, image).towers
    assert text_tower.frozen_reason.startswith("its activation is relu")
    assert image_tower.frozen_reason == "its MLP is a SwiGLU"


@pytest.mark.parametrize("name", ["roberta", "mpnet", "dinov2", "resnet"])
def test_fingerprint_covers_the_weights_and_not_the_path(tiny_encoders, load_pair, tmp_path, name):
    side = "text" if name in ("roberta", "mpnet") else "image"
    directory = shutil.copytree(tiny_encoders[name], tmp_path / name)
    original = load_pair(**{side: tiny_encoders[name]}).identity
    assert load_pair(**{side: directory}).identity.is_compatible_with(original)
    weights = {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}
    key = next(key for key in sorted(weights) if "encoder" in key and key.endswith(("lambda1", "weight")))
    save_file(weights | {key: weights[key] + 1}, directory / "model.safetensors", {"format": "pt"})
    assert not load_pair(**{side: directory}).identity.is_compatible_with(original)


@pytest.mark.parametrize(
    ("side", "name", "file_name", "changes"),
    [
        ("text", "sentence", "1_Pooling/config.json", {"pooling_mode": "cls"}),
        ("text", "sentence", "sentence_bert_config.json", {"max_seq_length": 8}),
        ("image", "dinov2", "preprocessor_config.json", {"size": {"shortest_edge": 14}}),
        ("image", "resnet", "preprocessor_config.json", {"image_mean": [0.4] * 3}),
    ],
)
def test_fingerprint_covers_pooling_and_preprocessing(
    tiny_encoders, load_pair, tmp_path, side, name, file_name, changes
):
    directory = shutil.copytree(tiny_encoders[name], tmp_path / name)
    original = load_pair(**{side: directory}).identity
    update_json(directory / file_name, **changes)
    assert not load_pair(**{side: directory}).identity.is_compatible_with(original)


@pytest.mark.parametrize(
    ("side", "name", "cause"),
    [
        ("text", "dinov2", "it is a dinov2 model without tokenizer files"),
        ("image", "bert", "it is a bert model without an image processor"),
        ("image", "vit_mae", "its output for one image is random"),
        ("image", "mobilevit", "its MobileViTImageProcessor.* does more than resize"),
    ],
)
def test_unusable_encoder_is_named(tiny_encoders, load_pair, side, name, cause):
    with pytest.raises(BackboneError, match=f"can't load --{side}-backbone {tiny_encoders[name]}: {cause}"):
        load_pair(**{side: tiny_encoders[name]})


def test_joint_backbone_and_missing_directory_are_named(tiny_encoders, tiny_backbone, load_pair, tmp_path):
    with pytest.raises(BackboneError, match=f"--text-backbone {tiny_backbone}: it is a ViLT, which has no separate"):
        load_pair(text=tiny_backbone)
    with pytest.raises(BackboneError, match=f"--image-backbone {tmp_path}/absent: there is no such directory"):
        load_pair(image=tmp_path / "absent")
    locations = list_encoder_locations(str(tiny_encoders["vit"]), str(tiny_encoders["bert"]), None)
    with pytest.raises(BackboneError, match=r"--backbone .*vit: it is a vit model.*must be a dual encoder"):
        BackboneCache().load_encoder_pair(locations, DEVICE_CONFIG)


@pytest.mark.parametrize(
    ("pooling", "later_modules", "cause"),
    [
        ({"pooling_mode": "median"}, (), "its pooling mode is median"),
        ({}, ("LSTM",), "lists Transformer, Pooling, LSTM"),
    ],
)
def test_unknown_sentence_module_is_refused(load_pair, tmp_path, pooling, later_modules, cause):
    with pytest.raises(BackboneError, match=cause):
        load_pair(text=write_sentence_files(write_text_encoder(tmp_path, "bert"), pooling, later_modules))


def test_missing_weights_other_than_the_pooler_are_refused(tiny_encoders, load_pair, tmp_path):
    directory = shutil.copytree(tiny_encoders["roberta"], tmp_path / "roberta")
    update_json(directory / "config.json", num_hidden_layers=4)
    with pytest.raises(BackboneError, match=r"it lacks \d+ of its weights, including encoder\.layer\.3"):
        load_pair(text=directory)


def test_cache_reuses_only_the_same_pair(tiny_encoders):
    backbones = BackboneCache()

    def load(*names):
        locations = list_encoder_locations("", *(str(tiny_encoders[name]) for name in names))
        return backbones.load_encoder_pair(locations, DEVICE_CONFIG)

    first = load("bert", "vit")
    assert load("bert", "vit") is first
    assert load("bert", "dinov2").identity.fingerprint != first.identity.fingerprint


def test_converted_encoders_are_stored_until_a_file_changes(tiny_encoders, load_pair, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("muap_fast.backbones.conversion_cache.MIN_FREE_BYTES", 1)
    directory = shutil.copytree(tiny_encoders["sentence"], tmp_path / "sentence")
    converted = load_pair(directory, tiny_encoders["dinov2"])
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "read_model", lambda _: pytest.fail("the checkpoint was read again"))
        stored = load_pair(directory, tiny_encoders["dinov2"])
    assert stored.identity == converted.identity
    assert stored.tokenizer.encode_special_tokens and stored.towers[0].normalizes_output
    update_json(directory / "1_Pooling" / "config.json", pooling_mode="cls")
    assert load_pair(directory).towers[0].format.readout == "first"


def test_model_uses_no_kernel_from_the_hub(tmp_path):
    directory = write_text_encoder(tmp_path, "bert")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"attn_implementation": "example/attention"}))
    model = read_weights(str(directory), directory)
    assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")
