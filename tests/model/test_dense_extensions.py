"""Weight updates, overwritten prompts and prompt attention, in methods that are defined outside the package."""

import re

import pytest
import torch
from torch import nn

from muap_fast.config.model import PROJECTIONS
from muap_fast.errors import MethodError
from muap_fast.model.methods import (
    LowRankFactors,
    LowRankTarget,
    PromptAttention,
    PromptMethod,
    WeightUpdate,
    compute_pretrained_weight,
)
from tests.support.parity import ParityInputs, assert_parity, build_dual_encoder_model, build_model
from tests.support.reference_dual_encoder import ReferenceDualEncoder
from tests.support.reference_encoders import ReferencePair
from tests.support.reference_lora import CLIP_PROJECTION_PATHS, LAYER_PATHS, VILT_PROJECTION_PATHS
from tests.support.reference_vilt import ReferenceVilt

pytestmark = pytest.mark.usefixtures("isolated_registries")

INPUTS = ParityInputs.from_random([1, 30, 2, 3, 1, 4], [0, 0, 1, 2, 2, 1])
QUERY = LowRankTarget("text", 0, "query")
SQUARE = torch.zeros(48, 48)
QUERY_UPDATE = {QUERY: WeightUpdate(SQUARE)}


def list_projections(backbone):
    """Returns every projection in each tower's last two layers, with its Linear."""
    return [
        (LowRankTarget(tower.name, index, projection), tower.layers[index].get_linear(projection))
        for tower in backbone.towers
        for index in (tower.depth - 2, tower.depth - 1)
        for projection in PROJECTIONS
    ]


def define_fine_tuning():
    class FineTuning(PromptMethod, name="fine-tuning"):
        @classmethod
        def build_method(cls, options, backbone):
            method = cls(options, backbone.hidden_size)
            method.table = nn.Parameter(torch.zeros(3, 2, 3, backbone.hidden_size))
            method.targets, linears = zip(*list_projections(backbone), strict=True)
            method.weights = nn.ParameterList(torch.zeros(linear.weight.shape) for linear in linears)
            method.biases = nn.ParameterList(torch.zeros(linear.bias.shape) for linear in linears)
            return method

        def forward(self, run):
            return super().forward(run)._replace(table=self.table)

        def get_weight_updates(self):
            # A key's bias has no gradient, so it can't be compared in relative terms.
            return {
                target: WeightUpdate(weight, 0 * bias if target.projection == "key" else bias)
                for target, weight, bias in zip(self.targets, self.weights, self.biases, strict=True)
            }


def apply_update(linear, tensors, index, projection):
    weight = linear.weight + tensors[f"prompts.weights.{index}"]
    bias = linear.bias + (projection != "key") * tensors[f"prompts.biases.{index}"]
    del linear.weight, linear.bias
    linear.weight, linear.bias = weight, bias


def test_updates_match_transformers_under_post_norm_and_layer_scale(tiny_encoders):
    define_fine_tuning()
    pair = tiny_encoders["sentence"], tiny_encoders["dinov2"]
    model = build_model(pair, method="fine-tuning", max_text_len=16, first_prompt_layer=-2)

    class Reference(ReferencePair):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for index, (tower, layer, projection) in enumerate(model.trainables.method.targets):
                apply_update(getattr(self, tower).linears[layer][projection], self.tensors, index, projection)

    assert_parity(pair, model, INPUTS, Reference)
    linears = ReferencePair(pair, model.options, model.trainables.copy_tensors(), torch.float32).image.linears[0]
    for projection, linear in linears.items():
        weight = compute_pretrained_weight(model.backbone.towers[1].layers[0], projection)
        torch.testing.assert_close(weight, linear.weight)


def test_updates_of_every_projection_match_transformers(family, family_backbone):
    define_fine_tuning()
    build = build_model if family == "vilt" else build_dual_encoder_model
    model = build(family_backbone, method="fine-tuning", dropout=0.1)

    class Reference(ReferenceVilt if family == "vilt" else ReferenceDualEncoder):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            paths = VILT_PROJECTION_PATHS if family == "vilt" else CLIP_PROJECTION_PATHS
            for index, (tower, layer, projection) in enumerate(model.trainables.method.targets):
                linear = self.model.get_submodule(f"{LAYER_PATHS[tower]}.{layer}.{paths[projection]}")
                apply_update(linear, self.tensors, index, projection)

    assert_parity(family_backbone, model, INPUTS, Reference)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"get_weight_updates": {QUERY: SQUARE}}, "returned a Tensor as an update: return WeightUpdate(weight)"),
        ({"get_weight_updates": {QUERY._replace(layer=4): WeightUpdate(SQUARE)}}, "text with 4 layers, image with 5"),
        ({"get_weight_updates": {QUERY: WeightUpdate(SQUARE[:2])}}, "of shape [2, 48], which must be [48, 48]"),
        ({"get_weight_updates": {QUERY: WeightUpdate(SQUARE, SQUARE)}}, "of shape [48, 48], which must be [48]"),
        ({"get_weight_updates": {QUERY: WeightUpdate(SQUARE.double())}}, "which must be torch.float32"),
        ({"get_weight_updates": QUERY_UPDATE, "weight_dropout": 1.0}, "must be at least 0 and below 1"),
        (
            {"get_weight_updates": {QUERY._replace(projection="output"): WeightUpdate(SQUARE)}, "weight_dropout": 0.1},
            "can't update the projection output",
        ),
        (
            {
                "get_weight_updates": QUERY_UPDATE,
                "get_low_rank_factors": {QUERY._replace(projection="key"): LowRankFactors(SQUARE, SQUARE)},
            },
            "can't have factors for query, key, value in that layer",
        ),
        ({"is_static": True, "per_sample": lambda *_: None}, "sets is_static, so it can't have per_sample()"),
        ({"overwritten_length": 4}, "overwritten_length of 4, which must be from 0 to 3"),
        ({"shares_prompts": False}, "which must be [3 cases, layers, tokens, 96]"),
        ({"encodes_placeholders": True, "has_prompts": False}, "so it must adapt a tower"),
        ({"get_prompt_attention": {"joint": PromptAttention(SQUARE, SQUARE)}}, "not a tower of one modality"),
        ({"get_prompt_attention": {"text": PromptAttention(torch.zeros(3, 4, 48), SQUARE)}}, "1 to 3 queries, 48]"),
        ({"get_prompt_attention": {"text": PromptAttention(torch.zeros(3, 1, 48), SQUARE[0])}}, "must be [48, 48]"),
        (
            {"get_prompt_attention": {"text": PromptAttention(SQUARE, SQUARE)}, "has_prompts": False},
            "needs prompts at input level",
        ),
    ],
)
def test_invalid_method_is_refused(tiny_siglip, members, message):
    """A member whose name starts with `get_` is a method that returns the given value."""

    def define_getter(value):
        def move_tensors(tensors, device):
            if isinstance(tensors, torch.Tensor):
                return tensors.to(device)
            return type(tensors)(*(None if tensor is None else tensor.to(device) for tensor in tensors))

        return lambda method: {key: move_tensors(item, next(method.buffers()).device) for key, item in value.items()}

    namespace = {name: define_getter(value) if name.startswith("get_") else value for name, value in members.items()}
    type("Invalid", (PromptMethod,), namespace, name="invalid")
    with pytest.raises(MethodError, match=re.escape(message)):
        build_dual_encoder_model(tiny_siglip, method="invalid")
