"""Pairs of encoders against transformers: their outputs, and logits and gradients under every method."""

import os

import numpy as np
import pytest
import torch

from muap_fast.batching.features import concatenate_features
from muap_fast.inference.logits import compute_features
from tests.support import tiny
from tests.support.parity import METHOD_SETTINGS, ParityInputs, assert_parity, build_executor, build_model
from tests.support.reference_encoders import ReferencePair
from tests.support.tiny_encoders import write_sentence_files, write_text_encoder

# A text past the limit, an image that has its final size and must still be cropped, and images that must be resized.
MIXED_INPUTS = ParityInputs.from_random([1, 30, 2, 3, 4], [0, 0, 1, 2, 0], image_sizes=[(12, 12), (31, 20), (14, 25)])
SETTINGS_BY_METHOD = METHOD_SETTINGS | {
    "lora": {"method": "lora", "lora_rank": 3, "lora_alpha": 4.0, "lora_layers": 2},
    "muap-lora": {"method": "muap-lora", "lora_rank": 2, "lora_alpha": 3.0, "lora_layers": 3},
}


def build_pair_model(pair, **options):
    return build_model(pair, **{"max_text_len": 16, "first_prompt_layer": -2} | options)


def assert_pair_parity(pair, inputs=MIXED_INPUTS, max_graph_tokens=0, **options):
    model = build_pair_model(pair, **options)
    return assert_parity(pair, model, inputs, ReferencePair, max_graph_tokens=max_graph_tokens)


def compute_output_errors(pair, texts, images, **options):
    """Returns the largest difference of each unadapted encoder's output, relative to its largest value."""
    model = build_pair_model(pair, method="probe", **options)
    executor = build_executor(model)
    samples = ParityInputs(texts, images, [0] * len(texts), None).build_samples(model)
    batches = compute_features(executor, executor.compute_parameters(), samples, np.arange(len(texts)))
    actual = concatenate_features(batches).values
    reference = ReferencePair(pair, model.options, model.trainables.copy_tensors(), torch.float32)
    expected = {
        "text": torch.stack([reference.encode_text(text.strip()) for text in texts]),
        "image": torch.stack([reference.encode_image(image) for image in images]),
    }
    return {
        name: ((actual[name].cpu() - values).abs().max() / values.abs().max()).item()
        for name, values in expected.items()
    }


@pytest.mark.parametrize(
    "names",
    [
        ("bert", "vit"),
        ("distilbert", "dinov2"),
        ("roberta", "resnet"),
        ("xlm-roberta", "deit"),
        ("sentence", "vit"),
        ("mpnet", "vit"),
        ("t5", "vit"),
    ],
    ids="+".join,
)
def test_unadapted_encoders_match_transformers(tiny_encoders, names):
    pair = tuple(tiny_encoders[name] for name in names)
    errors = compute_output_errors(pair, MIXED_INPUTS.texts, MIXED_INPUTS.images)
    assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("method", SETTINGS_BY_METHOD)
def test_every_method_matches_transformers(tiny_encoders, method, dropout):
    pair = tiny_encoders["sentence"], tiny_encoders["dinov2"]
    assert_pair_parity(pair, dropout=dropout, **SETTINGS_BY_METHOD[method])


@pytest.mark.parametrize(
    "names",
    [("distilbert", "vit"), ("roberta", "resnet"), ("xlm-roberta", "vit"), ("mpnet", "dinov2")],
    ids="+".join,
)
def test_every_architecture_matches_transformers_in_gradients(tiny_encoders, names):
    pair = tuple(tiny_encoders[name] for name in names)
    assert_pair_parity(pair, dropout=0.1, max_graph_tokens=1000, **SETTINGS_BY_METHOD["muap-lora"])


@pytest.mark.parametrize(("first", "layers"), [(0, 3), (0, 1), (-1, 1)])
@pytest.mark.parametrize("pooling", ["pooling_mode_cls_token", "pooling_mode_mean_tokens"])
def test_prompts_in_any_range_of_layers(tiny_encoders, tmp_path, pooling, first, layers):
    text_encoder = write_sentence_files(write_text_encoder(tmp_path, "bert"), {pooling: True})
    assert_pair_parity((text_encoder, tiny_encoders["vit"]), first_prompt_layer=first, prompt_layers=layers)


@pytest.mark.parametrize("names", [("sentence", "dinov2"), ("mpnet", "vit"), ("bert", "resnet")], ids="+".join)
def test_triton_kernels_match_transformers(tiny_encoders, device, names):
    inputs = ParityInputs.from_random([1, 2, 3], [0, 1, 2])
    pair = tuple(tiny_encoders[name] for name in names)
    settings = SETTINGS_BY_METHOD["muap-lora"] | {"lora_layers": 1, "prompt_layers": 1, "first_prompt_layer": -1}
    assert_pair_parity(pair, inputs, max_graph_tokens=1000, kernels="triton", **settings)


@pytest.mark.parametrize("names", os.environ.get("MUAP_TEST_ENCODERS", "").split())
def test_pretrained_weights_match_transformers(names):
    pair = tuple(names.split(","))
    texts = ["A Red/Blue <flag>, waving!", "naïve  CAFÉ 猫 🙂", "word " * 100]
    sizes = [(224, 224), (640, 480), (90, 300)]
    images = [tiny.make_image(np.random.default_rng(0), (9, 7)).resize(size) for size in sizes]
    errors = compute_output_errors(pair, texts, images, max_text_len=64)
    print("output errors", errors)
    assert max(errors.values()) < 1e-4

    if build_pair_model(pair).encoder.is_adapted:
        inputs = ParityInputs([text.strip() for text in texts], images, [0, 1, 2], np.arange(3))
        # With this alpha the random updates are smaller than the pretrained weights, as trained ones are.
        settings = SETTINGS_BY_METHOD["muap-lora"] | {"lora_alpha": 0.1, "max_text_len": 64}
        errors = assert_pair_parity(pair, inputs, **settings)
        print("largest error of the logits and gradients", max(errors.values()))
