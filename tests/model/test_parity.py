"""Logits and every trainable gradient against the padded reference model."""

import os

import pytest
import torch

from muap_fast.backbones.random_vilt import write_random_vilt
from tests.support import tiny
from tests.support.parity import (
    METHOD_SETTINGS,
    MIXED_INPUTS,
    ParityInputs,
    assert_parity,
    build_executor,
    build_model,
    compute_engine_results,
    compute_reference_results,
)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("method", METHOD_SETTINGS)
def test_every_method_matches_the_reference(tiny_backbone, device, method, dropout, kernels):
    assert_parity(
        tiny_backbone,
        build_model(tiny_backbone, kernels=kernels, dropout=dropout, **METHOD_SETTINGS[method]),
        MIXED_INPUTS,
    )


@pytest.mark.parametrize("case", [0, 1, 2])
@pytest.mark.parametrize("fusion", ["head", "cross"])
def test_single_sample_batch_matches_the_reference(tiny_backbone, fusion, case):
    assert_parity(tiny_backbone, build_model(tiny_backbone, fusion=fusion), ParityInputs.from_random([44], [case]))


@pytest.mark.parametrize(("first", "layers"), [(0, 4), (1, 2), (2, 2), (3, 1), (0, 1)])
@pytest.mark.parametrize("method", ["cross", "mpvr attention"])
def test_prompts_in_any_range_of_layers(tiny_backbone, method, first, layers):
    model = build_model(
        tiny_backbone, dropout=0.1, first_prompt_layer=first, prompt_layers=layers, **METHOD_SETTINGS[method]
    )
    assert_parity(tiny_backbone, model, MIXED_INPUTS)


@pytest.mark.parametrize("method", ["head", "mpvr attention"])
def test_kernels_with_prompts_in_the_last_layer(tiny_backbone, device, method):
    model = build_model(tiny_backbone, kernels="triton", first_prompt_layer=2, **METHOD_SETTINGS[method])
    assert_parity(tiny_backbone, model, ParityInputs.from_random([4, 9, 2], [0, 1, 2]))


def test_multilabel_loss_matches_the_reference(tiny_backbone):
    inputs = ParityInputs.from_random([3, 8, 5], [0, 1, 2], multilabel=True)
    assert_parity(tiny_backbone, build_model(tiny_backbone, multilabel=True), inputs)


def test_images_of_different_sizes_match_the_reference(tiny_backbone):
    inputs = ParityInputs.from_random([3, 8, 5, 6], [0, 1, 2, 0], image_sizes=[(16, 12), (12, 16), (12, 12)])
    assert_parity(tiny_backbone, build_model(tiny_backbone, resize="aspect", placeholder="drop"), inputs)


def test_padding_sample_does_not_change_the_results(tiny_backbone):
    model = build_model(tiny_backbone, dropout=0.1)
    assert (
        len(MIXED_INPUTS.pack_batch(build_executor(model, max_graph_tokens=1000)).towers[0].token_counts)
        == len(MIXED_INPUTS.cases) + 1
    )
    assert_parity(tiny_backbone, model, MIXED_INPUTS, max_graph_tokens=1000)


def test_custom_epsilon_and_bias_free_qkv_match_the_reference(tmp_path):
    backbone = tiny.write_backbone(tmp_path, qkv_bias=False, layer_norm_eps=0.01)
    assert_parity(backbone, build_model(backbone), MIXED_INPUTS)
    assert_parity(backbone, build_model(backbone, norm_epsilon=0.3), MIXED_INPUTS)


def compute_euclidean_error(actual, expected, name):
    return ((actual[name].double() - expected[name]).norm() / expected[name].norm()).item()


@pytest.mark.parametrize("fusion", ["head", "cross"])
def test_bf16_error_is_at_most_twice_that_of_pytorch(tiny_backbone, device, fusion):
    model = build_model(tiny_backbone, precision="bf16", kernels="auto", fusion=fusion)
    inputs = ParityInputs.from_random(range(5, 53, 2), [0, 1, 2] * 8)
    exact = compute_reference_results(tiny_backbone, model, inputs)
    engine, pytorch = (
        compute_engine_results(model, inputs),
        compute_reference_results(tiny_backbone, model, inputs, torch.bfloat16),
    )
    for name in exact:
        assert compute_euclidean_error(engine, exact, name) <= 2 * compute_euclidean_error(pytorch, exact, name), name


@pytest.mark.parametrize("fusion", ["head", "cross"])
def test_full_size_model_matches_the_reference(tmp_path, device, fusion):
    """On the ViLT that MUAP_TEST_BACKBONE names, or on a GPU on a random one."""
    backbone = os.environ.get("MUAP_TEST_BACKBONE")
    if backbone is None and device.type == "cpu":
        pytest.skip("slow on a CPU: set MUAP_TEST_BACKBONE to a ViLT")
    if backbone is None:
        write_random_vilt(backbone := tmp_path, tiny.WORDS)
    model = build_model(backbone, kernels="auto", fusion=fusion, prompt_length=12, prompt_layers=6, max_text_len=128)
    inputs = ParityInputs.from_random(
        [60, 7, 20], [0, 1, 2], image_sizes=[(model.backbone.image_embedder.image_size,) * 2]
    )
    print("largest error", max(assert_parity(backbone, model, inputs, tolerance=1e-3).values()))
