"""`--method ma` on packed tokens, against a padded reference with attention masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from muap_fast.engine.cuda_graphs import get_shape_key
from muap_fast.errors import ConfigError
from muap_fast.inference.logits import compute_logits
from tests.support.parity import (
    ParityInputs,
    assert_parity,
    build_executor,
    build_model,
    compute_engine_results,
    compute_reference_results,
)
from tests.support.reference_ma import ReferenceMa

MIXED_INPUTS = ParityInputs.from_random(word_counts=[3, 50, 9, 45, 1], cases=[0, 0, 1, 2, 2])
SHORT_INPUTS = ParityInputs.from_random(word_counts=[4, 9, 2], cases=[1, 0, 2])


def assert_ma_parity(backbone, inputs, packer_fields=None, **options):
    assert_parity(backbone, build_model(backbone, method="ma", **options), inputs, ReferenceMa, **packer_fields or {})


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("layer", range(4))
def test_every_fusion_layer_matches_the_reference(tiny_backbone, layer, dropout):
    assert_ma_parity(tiny_backbone, MIXED_INPUTS, fusion_layer=layer, dropout=dropout)


@pytest.mark.parametrize(("layer", "dropout", "max_graph_tokens"), [(0, 0.0, 0), (2, 0.2, 1000), (3, 0.0, 0)])
def test_triton_kernels_match_the_reference(tiny_backbone, device, layer, dropout, max_graph_tokens):
    packer_fields = {"max_graph_tokens": max_graph_tokens}
    assert_ma_parity(tiny_backbone, SHORT_INPUTS, packer_fields, fusion_layer=layer, dropout=dropout, kernels="triton")


@pytest.mark.parametrize("case", [0, 1, 2])
def test_single_sample_batch_matches_the_reference(tiny_backbone, case):
    assert_ma_parity(tiny_backbone, ParityInputs.from_random([7], [case]), fusion_layer=2)


def test_multilabel_loss_and_mixed_image_sizes_match_the_reference(tiny_backbone):
    inputs = ParityInputs.from_random(
        [3, 8, 5, 6], [0, 1, 2, 0], image_sizes=[(16, 12), (12, 16), (12, 12)], multilabel=True
    )
    options = {"multilabel": True, "resize": "aspect", "placeholder": "drop", "first_prompt_layer": 2}
    assert_ma_parity(tiny_backbone, inputs, fusion_layer=1, **options)


def test_fp8_gradient_is_close_to_bf16(tiny_backbone):
    models = (
        build_model(tiny_backbone, method="ma", fusion_layer=2, precision="bf16", fp8=use_fp8)
        for use_fp8 in (False, True)
    )
    bf16_gradient, fp8_gradient = (
        compute_engine_results(model, MIXED_INPUTS, max_graph_tokens=1000)["prompts.tokens"] for model in models
    )
    assert not bf16_gradient.equal(fp8_gradient) and torch.cosine_similarity(bf16_gradient, fp8_gradient).min() > 0.99


@pytest.mark.parametrize("max_graph_tokens", [0, 1000])
def test_prediction_runs_only_the_first_available_view(tiny_backbone, max_graph_tokens):
    model = build_model(tiny_backbone, method="ma", fusion_layer=2)
    executor, samples, sample_indices = (
        build_executor(model, max_graph_tokens=max_graph_tokens),
        MIXED_INPUTS.build_samples(model),
        np.arange(5),
    )
    expected = compute_reference_results(tiny_backbone, model, MIXED_INPUTS, reference_class=ReferenceMa)["logits"]
    assert compute_logits(executor, samples, sample_indices) == pytest.approx(expected.numpy(), abs=1e-4)
    # An image has 10 tokens, a text 2 more than its words, and a view its class token.
    (batch,) = executor.iter_batches(samples, sample_indices)
    sequences = batch.towers[0]
    lengths = np.diff(sequences.cu_seqlens[1])[sequences["output_index"].cpu().numpy() < 3 * len(sample_indices)]
    assert (
        lengths.tolist()
        == executor.packer.count_tokens(replace(samples, targets=None), sample_indices).tolist()
        == [16, 63, 11, 48, 4]
    )
    assert executor.packer.count_tokens(samples, sample_indices).tolist() == [16 + 11 + 6, 63 + 11 + 53, 11, 48, 4]


def test_a_padded_shape_does_not_depend_on_the_cases(tiny_backbone):
    executor = build_executor(build_model(tiny_backbone, method="ma", fusion_layer=2), max_graph_tokens=1000)
    # Each fills the same bucket of tokens.
    batches = [
        ParityInputs.from_random(word_counts, cases)
        for word_counts, cases in [([1, 1], [0, 0]), ([1, 3], [1, 0]), ([18, 18], [2, 2])]
    ]
    assert len({get_shape_key(inputs.pack_batch(executor)) for inputs in batches}) == 1


def test_later_fusion_layer_counts_fewer_flops(tiny_backbone):
    models = [build_model(tiny_backbone, method="ma", fusion_layer=layer) for layer in (0, 2)]
    lengths = build_executor(models[0]).packer.get_sequence_lengths(SHORT_INPUTS.build_samples(models[0]), np.arange(3))
    early, late = (model.encoder.count_flops(lengths) for model in models)
    assert early - late == 2 * 12 * 48 * (22**2 - 10**2 - 12**2)  # in two layers, forward and backward


def test_fusion_layer_out_of_range_is_refused(tiny_backbone):
    with pytest.raises(ConfigError, match="--fusion-layer must be from 0 to 3 for this backbone, not 4"):
        build_model(tiny_backbone, method="ma", fusion_layer=4)
