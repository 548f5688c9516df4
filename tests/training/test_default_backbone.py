"""The choice between the English and the multilingual default backbone."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import muap_fast
from muap_fast.config.presets import DEFAULT_BACKBONE, MULTILINGUAL_BACKBONE, PAPER_BACKBONE
from muap_fast.config.training import TrainOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import BackboneError
from muap_fast.training import default_backbone
from tests.support import tiny

ENGLISH = ["one two three", "Four, 1234567890 five"]
RUSSIAN = ["один два три", "четыре пять"]


@pytest.fixture(autouse=True)
def local_backbones(tiny_siglip, tmp_path, monkeypatch):
    """A local directory takes precedence over a hub id. As in SigLIP's tokenizer, other words fall back to bytes."""
    for name in (DEFAULT_BACKBONE, MULTILINGUAL_BACKBONE):
        shutil.copytree(tiny_siglip, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    pieces = ["<unk>", *tiny.WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    monkeypatch.setattr(default_backbone, "_load_default_tokenizer", lambda: tokenizer)


def write_table(directory, texts):
    tiny.make_image(np.random.default_rng(0)).save(directory / "image.png")
    rows = [{"image": "image.png", "text": text, "label": "ab"[index % 2]} for index, text in enumerate(texts)]
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"train": str(directory / "rows.jsonl"), "repeated_image": "keep"}


def load_backbone_name(run):
    return json.loads((run.folder / "settings.json").read_text())["backbone"]


@pytest.mark.parametrize(
    ("texts", "overrides", "expected"),
    [
        (ENGLISH, {}, DEFAULT_BACKBONE),
        (["12 34", None], {}, DEFAULT_BACKBONE),
        (RUSSIAN, {}, MULTILINGUAL_BACKBONE),
        (ENGLISH * 1000 + RUSSIAN * 500, {}, MULTILINGUAL_BACKBONE),
        (ENGLISH * 1000 + RUSSIAN, {}, DEFAULT_BACKBONE),
        (RUSSIAN, {"image_backbone": "other/images"}, MULTILINGUAL_BACKBONE),
        (RUSSIAN, {"text_backbone": "other/texts"}, DEFAULT_BACKBONE),
        (RUSSIAN, {"backbone": DEFAULT_BACKBONE}, DEFAULT_BACKBONE),
        (RUSSIAN, {"method": "lora", "lora_from": "factors"}, DEFAULT_BACKBONE),
        (RUSSIAN, {"method": "ma"}, PAPER_BACKBONE),
    ],
)
def test_backbone_follows_the_training_texts(texts, overrides, expected, tmp_path):
    options = TrainOptions(**write_table(tmp_path, texts), **overrides)
    assert default_backbone.select_backbone_name(options, read_dataset(options.dataset)) == expected


def test_run_stores_the_selected_backbone(tmp_path):
    run = muap_fast.train(**write_table(tmp_path, RUSSIAN * 4), preset="fast", val_fraction=0, output="run")
    assert load_backbone_name(run) == str(tmp_path / MULTILINGUAL_BACKBONE)


@pytest.mark.parametrize(
    ("base_model", "expected"), [(MULTILINGUAL_BACKBONE, MULTILINGUAL_BACKBONE), ("./moved", DEFAULT_BACKBONE)]
)
def test_lora_from_defaults_to_its_base_model(base_model, expected, tiny_data, tmp_path):
    settings = {"data": tiny_data, "method": "lora", "max_steps": 0, "baselines": False}
    directory = muap_fast.export(muap_fast.train(**settings, output="first"), "factors", format="peft")
    config_path = directory / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"base_model_name_or_path": base_model}))
    run = muap_fast.train(**settings, lora_from=directory, output="second")
    assert load_backbone_name(run) == str(tmp_path / expected)


def test_unreadable_default_tokenizer_is_a_backbone_error(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    (tmp_path / DEFAULT_BACKBONE / "tokenizer.json").unlink()
    with pytest.raises(BackboneError, match=f"can't load the backbone {DEFAULT_BACKBONE}"):
        muap_fast.train(**write_table(tmp_path, ENGLISH), output="run")
