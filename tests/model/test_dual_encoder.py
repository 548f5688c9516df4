"""SigLIP and CLIP against transformers: their outputs without prompts, and logits and gradients with them."""

import json
import os
import shutil

import numpy as np
import pytest
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from muap_fast.batching.features import concatenate_features
from muap_fast.errors import BackboneError
from muap_fast.inference.logits import compute_features
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from tests.support import tiny
from tests.support.conditional_method import CONDITIONAL_SETTINGS, ConditionalPrompts, define_conditional_method
from tests.support.parity import (
    METHOD_SETTINGS,
    ParityInputs,
    assert_parity,
    build_dual_encoder_model,
    build_executor,
)
from tests.support.reference_dual_encoder import ReferenceDualEncoder

# Texts past the towers' positions, and images that must be resized.
MIXED_INPUTS = ParityInputs.from_random(
    [1, 30, 2, 3, 1, 4], [0, 0, 1, 2, 2, 1], image_sizes=[(12, 12), (31, 20), (14, 25)]
)


def assert_dual_encoder_parity(
    backbone, model, inputs=MIXED_INPUTS, reference_class=ReferenceDualEncoder, **packer_fields
):
    assert_parity(backbone, model, inputs, reference_class, **packer_fields)


def compute_max_output_error(backbone, texts, images, positions):
    model = build_dual_encoder_model(backbone, method="probe", max_text_len=positions)
    executor, inputs = build_executor(model), ParityInputs(texts, images, [0] * len(texts), None)
    samples = inputs.build_samples(model)
    batches = compute_features(executor, executor.compute_parameters(), samples, np.arange(len(texts)))
    outputs = concatenate_features(batches).values.values()
    reference = AutoModel.from_pretrained(backbone).requires_grad_(False)
    padding = {"padding": "max_length", "truncation": True, "max_length": positions, "return_tensors": "pt"}
    ids = AutoTokenizer.from_pretrained(backbone)([text.strip().lower() for text in texts], **padding).input_ids
    pixels = AutoImageProcessor.from_pretrained(backbone, backend="pil")(images, return_tensors="pt").pixel_values
    expected = reference.get_text_features(input_ids=ids), reference.get_image_features(pixel_values=pixels)
    pairs = zip(outputs, expected, strict=True)
    return max((output.cpu() - result.pooler_output).abs().max().item() for output, result in pairs)


def test_unadapted_towers_match_transformers(towers):
    assert (
        compute_max_output_error(
            towers, [text.title() for text in MIXED_INPUTS.texts], MIXED_INPUTS.images, tiny.TOWER_POSITIONS
        )
        < 1e-4
    )


@pytest.mark.parametrize("backbone", os.environ.get("MUAP_TEST_SIGLIP", "").split())
def test_pretrained_weights_match_transformers(backbone):
    texts = ["A Red/Blue <flag>, waving!", "  naïve  CAFÉ 猫 🙂 ", "word " * 100, "it's 12.5% off: e-mail me"]
    images = [
        tiny.make_image(np.random.default_rng(0), (9, 7)).resize(size)
        for size in [(224, 224), (640, 480), (90, 300), (96, 96)]
    ]
    error = compute_max_output_error(backbone, texts, images, 64)
    print("largest error", error)
    assert error < 1e-4


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("method", METHOD_SETTINGS)
def test_every_method_matches_the_reference(towers, method, dropout):
    assert_dual_encoder_parity(towers, build_dual_encoder_model(towers, dropout=dropout, **METHOD_SETTINGS[method]))


@pytest.mark.parametrize("method", ["head", "mpvr attention"])
def test_triton_kernels_match_the_reference(towers, device, method):
    model = build_dual_encoder_model(towers, kernels="triton", dropout=0.1, **METHOD_SETTINGS[method])
    assert_dual_encoder_parity(towers, model, ParityInputs.from_random([1, 2, 3], [0, 1, 2]), max_graph_tokens=1000)


@pytest.mark.parametrize(("first", "layers"), [(0, 3), (0, 1), (-1, 1), (1, 1)])
@pytest.mark.parametrize("method", ["cross", "mpvr attention"])
def test_prompts_in_any_range_of_layers(towers, method, first, layers):
    assert_dual_encoder_parity(
        towers,
        build_dual_encoder_model(towers, first_prompt_layer=first, prompt_layers=layers, **METHOD_SETTINGS[method]),
    )


def test_per_sample_method_matches_the_reference(towers, isolated_registries, monkeypatch):
    class ReferenceConditional(ConditionalPrompts, ReferenceDualEncoder):
        pass

    define_conditional_method(monkeypatch)
    assert_dual_encoder_parity(
        towers,
        build_dual_encoder_model(towers, **CONDITIONAL_SETTINGS),
        reference_class=ReferenceConditional,
        max_graph_tokens=1000,
    )
    assert_dual_encoder_parity(
        towers,
        build_dual_encoder_model(towers, **CONDITIONAL_SETTINGS),
        ParityInputs.from_random([2, 1], [1, 1]),
        reference_class=ReferenceConditional,
    )


@pytest.mark.parametrize(("case", "token_counts"), [(1, [9 + 3] * 4 + [9 + 6] + [9] * 3), (2, [24 + 3] * 4)])
def test_only_needed_tokens_are_multiplied(tiny_siglip, monkeypatch, case, token_counts):
    """One tower runs. Its last layer serves the text's last token, or the patches and not the prompts."""
    model, inputs, actual_counts, call = (
        build_dual_encoder_model(tiny_siglip),
        ParityInputs.from_random([3], [case]),
        [],
        KernelDispatcher.__call__,
    )
    executor = build_executor(model)
    batch, parameters = executor.run_frozen_layers(inputs.pack_batch(executor)), executor.compute_parameters()

    def record_call(self, operation, *arguments):
        if operation.name in ("linear", "mlp"):
            actual_counts.append(len(arguments[0]))
        return call(self, operation, *arguments)

    monkeypatch.setattr(KernelDispatcher, "__call__", record_call)
    executor.compute_features(batch, parameters)
    assert actual_counts == token_counts + [1] * 4


def test_quoted_end_of_text_token_is_not_special(tiny_clip):
    tokenizer = build_dual_encoder_model(tiny_clip).backbone.tokenizer
    assert tokenizer.encode("a <|endoftext|> b").ids.count(tokenizer.token_to_id("<|endoftext|>")) == 1


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("preprocessor_config.json", {"size": {"height": 16, "width": 12}}, "neither resizes to 12 pixels square"),
        ("preprocessor_config.json", {"resample": 0}, "another filter"),
        ("tokenizer_config.json", {"pad_token": None}, "no padding token"),
    ],
)
def test_unsupported_preprocessing_is_refused(tiny_siglip, tmp_path, file, change, message):
    path = shutil.copytree(tiny_siglip, tmp_path / "copy") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BackboneError, match=message):
        build_dual_encoder_model(path.parent)


def test_fingerprint_covers_image_preprocessing(tiny_siglip, tmp_path):
    path = shutil.copytree(tiny_siglip, tmp_path / "copy") / "preprocessor_config.json"
    original = build_dual_encoder_model(tiny_siglip).backbone.identity
    assert build_dual_encoder_model(path.parent).backbone.identity.is_compatible_with(original)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0.4] * 3}))
    assert not build_dual_encoder_model(path.parent).backbone.identity.is_compatible_with(original)
