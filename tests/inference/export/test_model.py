"""The exported model gives the probabilities of `predict`, or the export fails."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import muap_fast
from muap_fast.inference.export.errors import UnsupportedExportError
from muap_fast.inference.export.padded_model import PaddedModel
from muap_fast.model.heads import Head, PoolerHead
from muap_fast.model.low_rank import LowRankFactors, LowRankTarget
from muap_fast.model.methods import PromptMethod, Prompts
from tests.support import docs, tiny
from tests.support.exports import IMAGES, SAMPLES, assert_same_predictions, script, write_random_adapter
from tests.support.predictions import get_probabilities

onnx = pytest.importorskip("onnx")
script_files = pytest.importorskip("muap_fast.inference.export.script_files", exc_type=ImportError)

ATTENTION_LEVEL = {"method": "mpvr", "level": "attention", "prompt_length": 4}


class EagerSession:
    """Replaces onnxruntime's session with `padded_model` itself, which avoids the time that tracing takes."""

    def __init__(self, padded_model):
        self.padded_model = padded_model

    def run(self, output_names, inputs):
        assert output_names == ["probabilities"]
        probabilities, _ = self.padded_model(**{name: torch.tensor(array) for name, array in inputs.items()})
        return [probabilities.numpy()]


def load_export(run, directory):
    muap_fast.export(run, directory)
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    return script.Predictor(directory)


def load_eager_export(run, directory, monkeypatch):
    predictor = muap_fast.load(run, precision="fp32")
    session = EagerSession(PaddedModel(predictor.model, predictor.encoder_parameters))
    monkeypatch.setattr(script.onnxruntime, "InferenceSession", lambda path, providers: session)
    directory.mkdir()
    (directory / "model.onnx").touch()
    script_files.write_script_files(predictor, directory)
    return script.Predictor(directory)


def assert_matches_predict(exported_predictor, run):
    texts, images = zip(*SAMPLES, strict=True)
    expected = muap_fast.load(run, precision="fp32").predict(texts, images, decoder="pillow")
    assert np.ptp(get_probabilities(expected), axis=0).max() > 0.05
    assert_same_predictions(exported_predictor.predict(texts, images), expected)
    # In a batch of one sample, a tower may have no input.
    for text, image, row in zip(texts, images, expected, strict=True):
        assert_same_predictions(exported_predictor.predict([text], [image]), [row | {"id": "0"}])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fusion": "cross", "max_text_len": 20, "first_prompt_layer": -2, "norm_epsilon": 0.1, "multilabel": True},
        {"method": "mpvr", "resize": "aspect", "first_prompt_layer": 1},
        ATTENTION_LEVEL | {"prompt_layers": 4, "placeholder": "drop", "resize": "aspect"},
        {"method": "probe", "placeholder": "drop"},
        {"method": "ma", "fusion_layer": 2, "resize": "aspect"},
    ],
    ids=str,
)
def test_vilt_export_matches_predict(tiny_backbone, tmp_path, options):
    run = write_random_adapter(tmp_path / "run", tiny_backbone, **options)
    assert_matches_predict(load_export(run, tmp_path / "out"), run)


@pytest.mark.parametrize(
    "options",
    [
        {"fusion": "cross", "norm_epsilon": 0.1, "multilabel": True},
        {"method": "mpvr", "first_prompt_layer": 1, "prompt_layers": 1},
        ATTENTION_LEVEL | {"first_prompt_layer": -2},
        {"method": "probe", "first_prompt_layer": -1},
        {"method": "muap-lora", "first_prompt_layer": -2, "lora_rank": 3, "lora_layers": 1},
    ],
    ids=str,
)
def test_dual_encoder_padded_model_matches_predict(towers, tmp_path, monkeypatch, options):
    run = write_random_adapter(tmp_path / "run", towers, max_text_len=tiny.TOWER_POSITIONS, **options)
    assert_matches_predict(load_eager_export(run, tmp_path / "out", monkeypatch), run)


@pytest.fixture(scope="module", params=["tiny_siglip", "tiny_clip"])
def dual_encoder_export(request, tmp_path_factory):
    """An adapter and its export. Tests share them, because tracing the conditional towers takes about 20 seconds."""
    directory = tmp_path_factory.mktemp("dual_encoder")
    backbone = request.getfixturevalue(request.param)
    run = write_random_adapter(directory / "run", backbone, max_text_len=tiny.TOWER_POSITIONS, first_prompt_layer=-2)
    return run, muap_fast.export(run, directory / "out")


def test_dual_encoder_export_matches_predict(dual_encoder_export):
    run, directory = dual_encoder_export
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    assert_matches_predict(script.Predictor(directory), run)


def test_graph_has_documented_signature_and_loads_without_warnings(dual_encoder_export, capfd):
    _, directory = dual_encoder_export
    session = script.Predictor(directory).session
    assert capfd.readouterr().err == ""
    assert [(value.name, value.type, value.shape) for value in session.get_inputs() + session.get_outputs()] == [
        ("input_ids", "tensor(int64)", ["samples", "tokens"]),
        ("lengths", "tensor(int64)", ["samples"]),
        ("pixels", "tensor(uint8)", ["samples", "height", "width", 3]),
        ("cases", "tensor(int64)", ["samples"]),
        ("probabilities", "tensor(float)", ["samples", 3]),
        ("logits", "tensor(float)", ["samples", 3]),
    ]
    graph_bytes = (directory / "model.onnx").read_bytes()
    assert [(opset.domain, opset.version) for opset in onnx.load_from_string(graph_bytes).opset_import] == [("", 20)]
    assert muap_fast.__path__[0].encode() not in graph_bytes


def test_one_call_accepts_all_cases_and_skips_the_tower_of_a_missing_modality(dual_encoder_export):
    _, directory = dual_encoder_export
    predictor = script.Predictor(directory)
    expected = get_probabilities(predictor.predict(["one", None, "one"], [IMAGES[0], IMAGES[0], None]))
    input_ids = np.array([predictor.encode_text("one")] * 3)
    input_ids[1] = 10**9  # The text tower would fail on these ids.
    inputs = {
        "input_ids": input_ids,
        "lengths": np.full(3, input_ids.shape[1]),
        "pixels": np.stack([IMAGES[0]] * 3),
        "cases": np.arange(3),
    }
    probabilities, logits = predictor.session.run(None, inputs)
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    np.testing.assert_allclose(torch.tensor(logits).softmax(1).numpy(), expected, atol=1e-5)

    inputs["pixels"] = inputs["pixels"][:, :1]  # The image tower would fail on less than one patch.
    probabilities, _ = predictor.session.run(None, {name: array[2:] for name, array in inputs.items()})
    np.testing.assert_allclose(probabilities, expected[2:], atol=1e-5)


def test_documented_custom_method_exports(tiny_backbone, tmp_path, isolated_registries):
    exec(docs.read_python_example("extending.md", "class Offsets"), {"__name__": "offsets"})
    run = write_random_adapter(tmp_path / "run", tiny_backbone, method="offsets")
    assert_matches_predict(load_export(run, tmp_path / "out"), run)


class PrototypeHead(Head):
    """A head that the package does not have: a normalized Gaussian kernel on learned prototypes."""

    def __init__(self, feature_size, class_count):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(8, feature_size))
        self.classifier = nn.Linear(8, class_count)

    def forward(self, features, present):
        distances = (features["joint"][:, None] - self.prototypes).square().mean(2)
        return 5 * self.classifier((-10 * distances).softmax(1) * present["joint"][:, None])


def test_custom_head_low_rank_factors_and_post_norm_layers_export(tiny_backbone, tmp_path, isolated_registries):
    class Extended(PromptMethod, name="extended"):
        def __init__(self, options, width):
            super().__init__(options, width)
            self.a = nn.Parameter(0.3 * torch.randn(2, width))
            self.b = nn.Parameter(0.3 * torch.randn(width, 2))

        @classmethod
        def build_head(cls, options, backbone, class_count):
            return PrototypeHead(backbone.hidden_size, class_count)

        def adapt_tower(self, tower, options):
            return replace(tower, layers=tuple(replace(layer, is_post_norm=True) for layer in tower.layers))

        def get_low_rank_factors(self):
            return {LowRankTarget("joint", 1, "value"): LowRankFactors(self.a, self.b)}

    run = write_random_adapter(tmp_path / "run", tiny_backbone, method="extended")
    assert_matches_predict(load_export(run, tmp_path / "out"), run)


def test_per_sample_method_is_rejected(tiny_backbone, tmp_path, isolated_registries):
    class PerSample(PromptMethod, name="conditional"):
        def per_sample(self, prompts, samples):
            return Prompts(prompts + samples.text.mean()[:, None, None])

    run = write_random_adapter(tmp_path / "run", tiny_backbone, method="conditional")
    with pytest.raises(UnsupportedExportError, match="the method conditional, which makes each sample's prompts"):
        muap_fast.export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_untraceable_head_is_rejected(tiny_run, tmp_path, monkeypatch):
    def branch_on_values(self, features, present):
        values = features["joint"]
        return self.classifier(values if values.sum() > 0 else -values)

    monkeypatch.setattr(PoolerHead, "forward", branch_on_values)
    torch_log_level = logging.getLogger("torch.onnx").level
    with pytest.raises(UnsupportedExportError, match=r"torch\.onnx\.export rejects"):
        muap_fast.export(tiny_run, tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert logging.getLogger("torch.onnx").level == torch_log_level


def test_graph_that_differs_from_predict_is_rejected(tiny_run, tmp_path, monkeypatch):
    def change_when_exported(self, features, present):
        frequency = 9 if torch.onnx.is_in_onnx_export() else 1
        return self.classifier(torch.sin(frequency * features["joint"]))

    monkeypatch.setattr(PoolerHead, "forward", change_when_exported)
    with pytest.raises(UnsupportedExportError, match="probabilities differ by"):
        muap_fast.export(tiny_run, tmp_path)
    assert list(tmp_path.iterdir()) == []
