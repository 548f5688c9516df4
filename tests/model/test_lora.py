"""LoRA's logits and gradients against peft on transformers' modules in float64.

Tests that take `device` use the plain PyTorch reference, so that they also run on a GPU image without peft.
"""

from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import VisualBertModel

from muap_fast.backbones.loading import BackboneCache
from muap_fast.config.compute import ComputeOptions
from muap_fast.config.model import PROJECTIONS, LoraOptions, ModelOptions, MpvrOptions
from muap_fast.engine.encoder_pass import EncoderPass
from muap_fast.engine.executor import Executor
from muap_fast.engine.merged_weights import MergedWeights
from muap_fast.errors import ConfigError
from muap_fast.model.methods import LowRankFactors, LowRankTarget, PromptMethod
from muap_fast.model.methods.lora import LoraFactors
from muap_fast.model.methods.mpvr import Mpvr
from tests.support.parity import (
    ParityInputs,
    assert_parity,
    build_dual_encoder_model,
    build_executor,
    build_model,
    compute_engine_results,
    compute_errors,
    compute_reference_results,
)
from tests.support.reference_lora import (
    VILT_PROJECTION_PATHS,
    ReferenceLoraLinear,
    inject_reference_lora,
    make_lora_reference,
)
from tests.support.reference_visualbert import write_visualbert

INPUTS = ParityInputs.from_random([1, 30, 2, 3, 1, 4], [0, 0, 1, 2, 2, 1])
LORA_SETTINGS = {"method": "lora", "lora_rank": 3, "lora_alpha": 5.0, "lora_layers": 2}
ALL_LAYERS = 128


@pytest.fixture
def build_lora_model(family, family_backbone):
    build = build_model if family == "vilt" else build_dual_encoder_model
    return lambda **settings: build(family_backbone, **LORA_SETTINGS | settings)


@pytest.fixture
def assert_matches_peft(family, family_backbone):
    def assert_matches(model, inputs=INPUTS, **packer_fields):
        assert_parity(family_backbone, model, inputs, make_lora_reference(family), **packer_fields)

    return assert_matches


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_single_projection_matches_peft(build_lora_model, assert_matches_peft, projection):
    assert_matches_peft(build_lora_model(lora_targets=projection))


@pytest.mark.parametrize("layer_count", [1, 2, ALL_LAYERS])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_all_projections_match_peft(build_lora_model, assert_matches_peft, layer_count, dropout):
    assert_matches_peft(build_lora_model(lora_layers=layer_count, dropout=dropout))


def test_padding_sample_adds_no_gradient(build_lora_model, assert_matches_peft):
    assert_matches_peft(build_lora_model(lora_targets="query,value,down", dropout=0.1), max_graph_tokens=1000)


@pytest.mark.parametrize("case", [1, 2])
def test_batch_without_one_modality_matches_peft(build_lora_model, assert_matches_peft, case):
    assert_matches_peft(build_lora_model(), ParityInputs.from_random([4], [case]))


# The prompts start in the second layer from the end, so the factors start above, at and below that layer.
@pytest.mark.parametrize(
    ("layer_count", "targets"), [(1, None), (2, None), (2, "output,up"), (3, None), (ALL_LAYERS, "key,down")]
)
def test_input_level_prompts_match_peft(build_lora_model, assert_matches_peft, family, layer_count, targets):
    model = build_lora_model(
        method="muap-lora",
        lora_layers=layer_count,
        lora_targets=targets or ",".join(PROJECTIONS),
        first_prompt_layer=2 if family == "vilt" else -2,
        dropout=0.1,
    )
    assert_matches_peft(model)


@pytest.mark.usefixtures("isolated_registries")
@pytest.mark.parametrize("layer_count", [1, 2, 3])
def test_attention_level_prompts_match_peft(build_lora_model, assert_matches_peft, family, layer_count):
    class MpvrLoraOptions(LoraOptions, MpvrOptions):
        pass

    class MpvrLora(Mpvr, name="mpvr-lora"):
        Options = MpvrLoraOptions

        @classmethod
        def build_method(cls, options, backbone):
            method = cls(options, backbone.hidden_size)
            method.lora = LoraFactors(options, backbone)
            return method

        def get_low_rank_factors(self):
            return self.lora.split_factors(self.lora.compute_scaled_values())

        def public_tensors(self):
            prompts = {name: tensor for name, tensor in super().public_tensors().items() if "lora" not in name}
            return prompts | self.lora.get_adapter_tensors()

    model = build_lora_model(
        method="mpvr-lora",
        level="attention",
        prompt_length=6,
        lora_layers=layer_count,
        first_prompt_layer=2 if family == "vilt" else -2,
    )
    assert_matches_peft(model)


@pytest.mark.usefixtures("isolated_registries")
def test_custom_method_may_mix_ranks_and_skip_layers(tiny_backbone):
    ranks = {(3, "value"): 2, (0, "key"): 1, (3, "query"): 5, (2, "output"): 4, (1, "output"): 1}

    class MixedRanks(PromptMethod, name="mixed-ranks"):
        Options = LoraOptions

        def __init__(self, options, width):
            super().__init__(options, width)
            self._default_table_shape = 3, 0, 0, width
            self.a = nn.ParameterList(torch.zeros(rank, width) for rank in ranks.values())
            self.b = nn.ParameterList(torch.zeros(width, rank) for rank in ranks.values())

        def get_low_rank_factors(self):
            items = zip(ranks, self.a, self.b, strict=True)
            return {LowRankTarget("joint", *target): LowRankFactors(a, b) for target, a, b in items}

        def public_tensors(self):
            return {
                f"lora.joint.{target.layer}.{target.projection}.{name}": factor
                for target, factors in self.get_low_rank_factors().items()
                for name, factor in factors._asdict().items()
            }

    model = build_model(tiny_backbone, method="mixed-ranks")
    assert_parity(tiny_backbone, model, INPUTS, make_lora_reference("vilt", inject_reference_lora))


@pytest.mark.parametrize("method", ["lora", "muap-lora"])
def test_triton_kernels_match_pytorch_reference(build_lora_model, family, family_backbone, device, method):
    if device.type == "cpu" and (family, method) not in {("siglip", "muap-lora"), ("clip", "lora")}:
        pytest.skip("slow in Triton's interpreter")
    model = build_lora_model(method=method, kernels="triton", dropout=0.1)
    inputs = ParityInputs.from_random([1, 2, 3], [0, 1, 2])
    reference_class = make_lora_reference(family, inject_reference_lora)
    assert_parity(family_backbone, model, inputs, reference_class, max_graph_tokens=1000)


def test_bf16_error_is_at_most_twice_that_of_pytorch(build_lora_model, family, family_backbone, device):
    model = build_lora_model(precision="bf16", kernels="auto")
    inputs = ParityInputs.from_random(range(1, 25), [0, 1, 2] * 8)
    reference_class = make_lora_reference(family, inject_reference_lora)
    exact = compute_reference_results(family_backbone, model, inputs, torch.float64, reference_class)
    pytorch = compute_reference_results(family_backbone, model, inputs, torch.bfloat16, reference_class)
    engine = compute_engine_results(model, inputs)
    for name, expected in exact.items():
        assert (engine[name].double() - expected).norm() <= 2 * (pytorch[name].double() - expected).norm(), name


def test_post_norm_tower_matches_pytorch_reference(tiny_backbone, tmp_path):
    """VisualBERT accepts only the probe, so its tower replaces that of a ViLT of the same sizes."""
    model = build_model(tiny_backbone, **LORA_SETTINGS | {"lora_layers": ALL_LAYERS})
    write_visualbert(tmp_path, hidden_size=model.backbone.hidden_size, intermediate_size=80, num_hidden_layers=4)
    (tower,) = BackboneCache().load_backbone(str(tmp_path), model.device_config).towers
    encoder = replace(model.encoder, plans=(replace(model.encoder.plans[0], tower=tower),))
    executor = build_executor(model)
    batch = INPUTS.pack_batch(executor)
    parameters = executor.compute_parameters()
    merged_weights = MergedWeights(encoder)
    merged_weights.merge_parameters(parameters)
    with torch.no_grad():
        engine_pass = EncoderPass(encoder, executor.dispatcher, batch, parameters, merged_weights, training=True)
        d_features = torch.randn(engine_pass.features.matrix.shape, generator=torch.Generator().manual_seed(0))
        d_low_rank = engine_pass.backward(d_features.to(model.device_config.device)).low_rank

    reference = VisualBertModel.from_pretrained(tmp_path).double()
    low_rank = parameters.low_rank.cpu().double().requires_grad_()
    split_factors = model.trainables.method.lora.split_factors
    for target, (a, b) in split_factors(low_rank).items():
        path = VILT_PROJECTION_PATHS[target.projection].replace("attention.attention", "attention.self")
        layer = reference.encoder.layer[target.layer]
        layer.set_submodule(path, ReferenceLoraLinear(layer.get_submodule(path), a, b, scale=1))
    features = []
    for span in batch.towers[0].get_varlen_metadata(0).iter_sample_slices():
        hidden_states = reference.embeddings.LayerNorm(batch.towers[0].hidden_states[None, span].cpu().double())
        features.append(reference.encoder(hidden_states)[0][0, 0])
    expected_features = torch.stack(features)
    expected_features.backward(d_features.double())

    def name_results(features, gradient):
        results = {"features": features.detach().cpu()}
        for target, (d_a, d_b) in split_factors(gradient.cpu()).items():
            results |= {(target, "a"): d_a, (target, "b"): d_b}
        return results

    actual = name_results(engine_pass.features.matrix, d_low_rank)
    assert max(compute_errors(actual, name_results(expected_features, low_rank.grad)).values()) < 1e-4


@pytest.mark.parametrize("implementation", ["torch", "onednn"])
def test_merge_replaces_every_copy_of_previous_weights(tiny_siglip, device, implementation):
    """The transposed and the oneDNN copies are cached. On a GPU, the second call with a shape captures a graph."""
    model = build_dual_encoder_model(tiny_siglip, **LORA_SETTINGS, kernels="auto")
    executor = build_executor(model)
    batch = executor.run_frozen_layers(INPUTS.pack_batch(executor))
    grad_scale = torch.ones((), device=device)

    def compute_gradients(executor):
        return executor.compute_gradients(batch, 0, executor.compute_parameters(), grad_scale).tensors

    compute_gradients(executor)
    autotune_cache = executor.dispatcher.autotune_cache
    if device.type == "cpu":
        autotune_cache.update({key: implementation for key in autotune_cache if key.startswith("linear")})
    compute_gradients(executor)
    model.trainables.method.lora.values.detach().mul_(0.5)
    new_executor = build_executor(model)
    new_executor.dispatcher.autotune_cache.update(autotune_cache)
    torch.testing.assert_close(compute_gradients(executor), compute_gradients(new_executor), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["lora", "muap-lora"])
def test_zero_adapted_layers_is_an_error(method):
    with pytest.raises(ConfigError, match=f"--lora-layers must be at least 1 with --method {method}"):
        ModelOptions(method=method, lora_layers=0)


def test_unknown_projection_is_an_error():
    with pytest.raises(ConfigError, match=r"--lora-targets.*'q_proj' is not one of query"):
        ModelOptions(method="lora", lora_targets="query,q_proj")


@pytest.mark.parametrize("has_fixed_parameters", [False, True])
def test_layers_share_one_merged_copy_on_a_cpu_unless_the_parameters_are_fixed(tiny_siglip, has_fixed_parameters):
    model = build_model(tiny_siglip, **LORA_SETTINGS | {"lora_layers": ALL_LAYERS})
    if model.device_config.on_gpu:
        pytest.skip("a GPU merges all layers with the same launches")
    executor = Executor(model, ComputeOptions(), has_fixed_parameters)
    layers = [layer for merged in executor.merged_weights.towers for layer in merged.tower.layers[: merged.tower.depth]]
    assert len({layer.qkv.weight.data_ptr() for layer in layers}) == (len(layers) if has_fixed_parameters else 1)
