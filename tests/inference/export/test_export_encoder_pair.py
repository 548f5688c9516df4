"""`muap export` of adapters on a pair of encoders."""

import shutil

import pytest

import muap_fast
from muap_fast.errors import ConfigError
from tests.support.exports import SAMPLES, assert_same_predictions, script, write_random_adapter

LORA_SETTINGS = {"method": "muap-lora", "lora_rank": 2, "lora_alpha": 3.0, "lora_layers": 1}


def write_pair_adapter(directory, pair):
    return write_random_adapter(directory, pair, max_text_len=16, first_prompt_layer=-2, **LORA_SETTINGS)


@pytest.mark.parametrize("names", [("sentence", "resnet"), ("mpnet", "dinov2")], ids="+".join)
def test_export_predicts_as_the_adapter_does(tiny_encoders, tmp_path, names):
    text_encoder = shutil.copytree(tiny_encoders[names[0]], tmp_path / "text")
    run = write_pair_adapter(tmp_path / "run", (text_encoder, tiny_encoders[names[1]]))
    texts, images = zip(*SAMPLES, strict=True)
    expected = muap_fast.load(run).predict(texts, images)
    directory = muap_fast.export(run, tmp_path / "export", text_backbone=text_encoder.rename(tmp_path / "moved"))
    assert_same_predictions(script.Predictor(directory).predict(texts, images), expected)


def test_peft_format_is_refused(tiny_encoders, tmp_path):
    run = write_pair_adapter(tmp_path / "run", (tiny_encoders["bert"], tiny_encoders["vit"]))
    with pytest.raises(ConfigError, match="peft's format has one base model"):
        muap_fast.export(run, tmp_path / "export", format="peft")
