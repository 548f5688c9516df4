"""The logits and gradients of MoRA and DCP, against plain models on transformers' modules in float64."""

import re
from collections import defaultdict

import pytest
import torch
from transformers import AutoModel

from muap_fast.config.model import ModelOptions
from muap_fast.errors import ConfigError
from muap_fast.model.model import validate_model_settings
from muap_fast.model.trainables import build_trainables
from tests.support.parity import (
    ParityInputs,
    assert_parity,
    build_dual_encoder_model,
    build_executor,
    build_model,
    compute_engine_results,
    compute_reference_results,
)
from tests.support.reference_adapters import ReferenceAdapter

INPUTS = ParityInputs.from_random([1, 30, 2, 3, 1, 4], [0, 0, 1, 2, 2, 1])
SETTINGS = {
    "mora": {"method": "mora", "mora_rank": 3, "mora_alpha": 0.01, "mora_targets": "query,value"},
    "dcp": {"method": "dcp", "first_prompt_layer": 0},
}


@pytest.fixture(params=SETTINGS)
def build_method_model(request, towers):
    return lambda **settings: build_dual_encoder_model(towers, **SETTINGS[request.param] | settings)


@pytest.mark.parametrize("targets", ["query,key", "query,value", "key,value"])
@pytest.mark.parametrize("mora_dropout", [0.0, 0.1])
def test_mora_matches_reference_model(towers, targets, mora_dropout):
    settings = SETTINGS["mora"] | {"mora_targets": targets, "mora_dropout": mora_dropout}
    assert_parity(towers, build_dual_encoder_model(towers, **settings), INPUTS, ReferenceAdapter)


@pytest.mark.parametrize("layer_count", [1, 3])
def test_mora_matches_reference_model_in_other_layers(towers, layer_count):
    settings = SETTINGS["mora"] | {"mora_layers": layer_count, "mora_targets": "query,key,value"}
    assert_parity(towers, build_dual_encoder_model(towers, **settings), INPUTS, ReferenceAdapter)


@pytest.mark.parametrize(("first_layer", "layer_count"), [(0, 2), (0, 3), (-3, 3), (1, 1), (-1, 1)])
def test_dcp_matches_reference_model(towers, first_layer, layer_count):
    model = build_dual_encoder_model(towers, method="dcp", first_prompt_layer=first_layer, prompt_layers=layer_count)
    assert_parity(towers, model, INPUTS, ReferenceAdapter)


def test_probe_head_matches_reference_model(build_method_model, towers):
    assert_parity(towers, build_method_model(start_from_probe=True), INPUTS, ReferenceAdapter)


def test_backbone_dropout_and_padding_sample_match_reference_model(build_method_model, towers):
    assert_parity(towers, build_method_model(dropout=0.2), INPUTS, ReferenceAdapter, max_graph_tokens=1000)


@pytest.mark.parametrize("case", [0, 1, 2])
def test_batch_of_one_case_matches_reference_model(build_method_model, towers, case):
    assert_parity(towers, build_method_model(), ParityInputs.from_random([4, 2], [case, case]), ReferenceAdapter)


def test_evaluation_matches_reference_model_without_dropout(build_method_model, towers):
    model = build_method_model()
    executor = build_executor(model)
    features = executor.compute_features(INPUTS.pack_batch(executor), executor.compute_parameters())
    reference = ReferenceAdapter(towers, model.options, model.trainables.copy_tensors())
    expected = reference.compute_logits(INPUTS.texts, INPUTS.images, INPUTS.cases)
    torch.testing.assert_close(model.compute_logits(features).cpu().double(), expected, rtol=0, atol=1e-4)


def test_triton_kernels_match_reference_model(build_method_model, towers, device):
    model = build_method_model(kernels="triton")
    if device.type == "cpu" and (model.options.method == "mora") != (model.backbone.family.display_name == "SigLIP"):
        pytest.skip("slow in Triton's interpreter")
    inputs = ParityInputs.from_random([1, 2, 3], [0, 1, 2])
    assert_parity(towers, model, inputs, ReferenceAdapter, max_graph_tokens=1000)


def test_bf16_error_is_at_most_twice_that_of_pytorch(build_method_model, towers, device):
    """Errors are summed over towers and layers, because a bottleneck of 3 units has too few for a stable ratio.

    Each is relative to its tensor, so that a large gradient's rounding error can't hide a wrong small gradient.
    """
    model = build_method_model(precision="bf16", kernels="auto")
    inputs = ParityInputs.from_random(range(1, 25), [0, 1, 2] * 8)
    exact = compute_reference_results(towers, model, inputs, torch.float64, ReferenceAdapter)
    pytorch = compute_reference_results(towers, model, inputs, torch.bfloat16, ReferenceAdapter)
    engine = compute_engine_results(model, inputs)
    squared_errors = defaultdict(float)
    for name, expected in exact.items():
        errors = torch.stack([(results[name].double() - expected).square().sum() for results in (engine, pytorch)])
        squared_errors[re.sub(r"\.(text|image|\d+)", "", name)] += errors / expected.square().sum()
    for kind, (engine_error, pytorch_error) in squared_errors.items():
        assert engine_error.sqrt() <= 2 * pytorch_error.sqrt(), kind


def test_mora_starts_at_twice_the_pretrained_weight_plus_the_shared_term(tiny_clip):
    model = build_dual_encoder_model(tiny_clip, **SETTINGS["mora"])
    method = build_trainables(model.options.replace(mora_alpha=0.0), model.backbone, 3, seed=0).method
    pretrained = AutoModel.from_pretrained(tiny_clip).text_model.encoder.layers[2].self_attn.v_proj.weight
    torch.testing.assert_close(method.get_weight_updates()["text", 2, "value"].weight, pretrained)
    assert not method.image.b.any()
    assert method.image.shared.std().item() == pytest.approx(3**-0.5, rel=0.2)


@pytest.mark.parametrize("method", SETTINGS)
def test_joint_tower_is_refused(tiny_backbone, method):
    with pytest.raises(ConfigError, match=f"--method {method} needs a text tower and an image tower.* is a ViLT"):
        validate_model_settings(build_model(tiny_backbone).backbone, ModelOptions(method=method))


def test_fp8_backward_is_refused(build_method_model):
    with pytest.raises(ConfigError, match="--fp8-backward does not support --method"):
        build_method_model(fp8=True)


def test_invalid_mora_settings_are_refused(tiny_clip):
    with pytest.raises(ConfigError, match="--mora-layers must be at most 3, the depth of the text tower, not 4"):
        build_dual_encoder_model(tiny_clip, **SETTINGS["mora"], mora_layers=4)
    with pytest.raises(ConfigError, match=r"--mora-targets.*'up' is not one of query, key, value"):
        ModelOptions(method="mora", mora_targets="query,up")
