"""A backbone family and a method that are defined outside the package train, resume, predict and export."""

import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    BertTokenizer,
    ChineseCLIPConfig,
    ChineseCLIPImageProcessor,
    ChineseCLIPModel,
)

import muap_fast
from muap_fast.backbones.families import BackboneFamily
from muap_fast.backbones.random_vilt import SPECIAL_TOKENS, save_with_random_weights
from muap_fast.errors import BackboneError, MethodError
from muap_fast.inference.logits import compute_features
from muap_fast.model.methods import Head, LowRankFactors, LowRankTarget, PromptMethod, Prompts
from tests.support import docs, tiny
from tests.support.parity import ParityInputs, build_dual_encoder_model, build_executor
from tests.support.predictions import get_probabilities


@pytest.fixture(scope="module")
def chinese_clip(tmp_path_factory):
    """Its towers have different LayerNorm epsilons, as the published checkpoints do."""
    directory = tmp_path_factory.mktemp("chinese-clip")
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *tiny.WORDS])}
    text_config = tiny.ENCODER_SIZES | {"vocab_size": len(vocabulary), "max_position_embeddings": tiny.TOWER_POSITIONS}
    text_config["layer_norm_eps"] = 1e-12
    vision_config = tiny.SIZES | {"layer_norm_eps": 0.05}
    config = ChineseCLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=20)
    save_with_random_weights(ChineseCLIPModel, config, directory)
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    processor = ChineseCLIPImageProcessor(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    processor.save_pretrained(directory)
    return directory


@pytest.fixture
def custom_family():
    with mock.patch.dict(BackboneFamily.registry):
        exec(docs.read_python_example("extending.md", "class ChineseClip"), {"__name__": "chinese_clip"})
        yield


def assert_full_workflow(settings, tmp_path):
    """Returns the run, having checked that it resumes bit-identically and that its export predicts the same."""
    run = muap_fast.train(**settings)
    muap_fast.train(**settings | {"output": tmp_path / "resumed"}, max_steps=3)
    resumed = muap_fast.train(output=tmp_path / "resumed", resume=True)
    tensors, resumed_tensors = (load_file(result.folder / "adapter.safetensors") for result in (run, resumed))
    torch.testing.assert_close(resumed_tensors, tensors, rtol=0, atol=0)

    texts = ["one two", None, "three"]
    images = [settings["data"] / "test0.png", settings["data"] / "test1.png", None]
    expected = get_probabilities(muap_fast.load(run, precision="fp32").predict(texts, images))
    pytest.importorskip("onnxscript")
    export_directory = muap_fast.export(run, tmp_path / "export")
    exported_model = runpy.run_path(str(export_directory / "predict.py"))["Predictor"](export_directory)
    assert get_probabilities(exported_model.predict(texts, images)) == pytest.approx(expected, abs=1e-4)
    return run


def test_unregistered_family_is_refused(chinese_clip, tiny_settings):
    with pytest.raises(BackboneError, match="chinese_clip"):
        muap_fast.train(**tiny_settings | {"backbone": chinese_clip})


def test_custom_family_matches_transformers(chinese_clip, custom_family):
    inputs = ParityInputs.from_random([1, 9, 4], [0, 0, 0], image_sizes=[(12, 12), (31, 20)])
    model = build_dual_encoder_model(chinese_clip, method="probe")
    executor = build_executor(model)
    (features,) = compute_features(executor, executor.compute_parameters(), inputs.build_samples(model), np.arange(3))

    reference = ChineseCLIPModel.from_pretrained(chinese_clip).requires_grad_(False)
    encoding = AutoTokenizer.from_pretrained(chinese_clip)(inputs.texts, padding=True, return_tensors="pt")
    pixels = AutoImageProcessor.from_pretrained(chinese_clip, backend="pil")(
        inputs.images, return_tensors="pt"
    ).pixel_values
    expected = {
        "text": reference.get_text_features(**encoding).pooler_output,
        "image": reference.get_image_features(pixel_values=pixels).pooler_output,
    }
    torch.testing.assert_close(features.values, expected, atol=1e-4, rtol=0, check_device=False)


def test_custom_family_supports_the_full_workflow(chinese_clip, custom_family, tiny_settings, tmp_path):
    run = assert_full_workflow(tiny_settings | {"backbone": chinese_clip, "method": "muap"}, tmp_path)
    assert run.metrics["method"] == "muap"


class MaxHead(Head):
    """Classifies the elementwise maximum of the features that are present."""

    def __init__(self, feature_size, class_count):
        super().__init__()
        self.classifier = nn.Linear(feature_size, class_count)

    def get_output_layers(self):
        return [self.classifier]

    def get_vocabularies(self):
        return {"terms": ("猫", "two words")}

    def load_vocabularies(self, vocabularies):
        self.loaded_vocabularies = vocabularies

    def forward(self, features, present):
        masked = [features[name].masked_fill(~present[name][:, None], -1e4) for name in features]
        return self.classifier(torch.stack(masked).amax(0))


def define_factor_method(target, output_size=48):
    class ValueUpdate(PromptMethod, name="value-update"):
        def __init__(self, options, width):
            super().__init__(options, width)
            self.a = nn.Parameter(torch.randn(2, width) / width**0.5)
            self.b = nn.Parameter(torch.zeros(output_size, 2))

        @classmethod
        def build_head(cls, options, backbone, class_count):
            return MaxHead(backbone.towers[0].output_size, class_count)

        def forward(self, run):
            return Prompts(self.a.new_zeros(3, 0, 0, self.a.shape[1]))

        def get_low_rank_factors(self):
            return {target: LowRankFactors(self.a, self.b)}


def test_custom_method_with_factors_and_head_supports_the_full_workflow(
    tiny_siglip, tiny_settings, tmp_path, isolated_registries
):
    define_factor_method(LowRankTarget("image", 2, "value"))
    run = assert_full_workflow(tiny_settings | {"backbone": tiny_siglip, "method": "value-update"}, tmp_path)
    assert load_file(run.folder / "adapter.safetensors")["prompts.b"].abs().min() > 0
    assert muap_fast.load(run).model.trainables.head.loaded_vocabularies == {"terms": ("猫", "two words")}


@pytest.mark.parametrize(
    ("target", "output_size", "message"),
    [
        (LowRankTarget("joint", 0, "value"), 48, "text with 4 layers, image with 4 layers"),
        (LowRankTarget("image", 4, "value"), 48, "text with 4 layers, image with 4 layers"),
        (LowRankTarget("image", 0, "gate"), 48, "query, key, value, output, up, down"),
        (LowRankTarget("image", 0, "up"), 48, r"\[rank, 48\] and \[80, rank\]"),
    ],
)
def test_invalid_factors_are_refused(tiny_siglip, isolated_registries, target, output_size, message):
    define_factor_method(target, output_size)
    with pytest.raises(MethodError, match=message):
        build_dual_encoder_model(tiny_siglip, method="value-update")
