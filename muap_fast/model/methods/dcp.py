"""DCP (Hu et al., 2024), Deep Correlated Prompting: each tower gets three prompts of `prompt_length` tokens.

The correlated prompt is computed from both towers' prompts in the previous layer, and is overwritten in each prompted
layer. The common prompt comes from a seed that the towers share, and the dynamic one attends to the tower's input.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.tower import ATTENTION_SUBLAYER, Tower
from muap_fast.config.model import DcpOptions, Projection
from muap_fast.modalities.modality import TEXT
from muap_fast.model.dense import PromptAttention, WeightUpdate, compute_pretrained_weight, divide_by_scale
from muap_fast.model.heads import INITIAL_STD, Head, NamedTensors, build_default_head
from muap_fast.model.low_rank import LowRankTarget
from muap_fast.model.methods.base import PromptMethod, Prompts
from muap_fast.model.methods.two_towers import ConcatenationHead, require_two_towers
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.primitives.varlen import CASE_COUNT

CORRELATED_REDUCTION = 16  # the ratio of a correlated network's input size to its bottleneck
COMMON_BOTTLENECK_SIZE = 32
POOL_PROJECTIONS: tuple[Projection, ...] = ("key", "value")  # those that read the final norm of a tower with a pool


class _Bottleneck(nn.Module):
    def __init__(self, input_size: int, bottleneck_size: int, output_size: int, has_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(input_size) if has_norm else nn.Identity()
        self.down = nn.Linear(input_size, bottleneck_size)
        self.up = nn.Linear(bottleneck_size, output_size)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.up(F.gelu(self.down(self.norm(inputs))))


class _DynamicPrompt(nn.Module):
    """One-head attention from learned queries to a tower's input tokens, initialized as torch initializes it.

    A key bias would add the same amount to all of a query's scores, so there is none.
    """

    def __init__(self, prompt_length: int, hidden_size: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(CASE_COUNT, prompt_length, hidden_size) * INITIAL_STD)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.key = nn.Linear(hidden_size, hidden_size, bias=False)
        self.value = nn.Linear(hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)
        bound = (1.5 / hidden_size) ** 0.5  # Xavier's, for the three input projections as one matrix
        for linear in (self.query, self.key, self.value):
            nn.init.uniform_(linear.weight, -bound, bound)
        for linear in (self.query, self.value, self.output):
            nn.init.zeros_(linear.bias)

    def compute_attention(self) -> PromptAttention:
        """Multiplies the weights together, so that no key or value is computed for a token."""
        queries = self.query(self.queries) @ self.key.weight * self.key.out_features**-0.5
        return PromptAttention(queries, self.output.weight @ self.value.weight)

    def compute_bias(self) -> Tensor:
        """Returns the part [cases, prompt length, hidden_size] of the prompt that does not depend on the tokens."""
        return self.output(self.value.bias).expand_as(self.queries)


class _PoolNorm(nn.Module):
    """Trains the final norm of a tower with an attention pool, through the projections that it is folded into."""

    def __init__(self, tower: Tower) -> None:
        super().__init__()
        pool = tower.layers[tower.depth]
        self._targets = [LowRankTarget(tower.name, tower.depth, name) for name in POOL_PROJECTIONS]
        weights = torch.stack([compute_pretrained_weight(pool, name) for name in POOL_PROJECTIONS])
        self.pretrained_weights = nn.Buffer(weights, persistent=False)
        self.pretrained_norm = nn.Buffer(pool.norms[ATTENTION_SUBLAYER].to("cpu", copy=True), persistent=False)
        self.weight = nn.Parameter(self.pretrained_norm[0].clone())
        self.bias = nn.Parameter(self.pretrained_norm[1].clone())

    def compute_updates(self) -> dict[LowRankTarget, WeightUpdate]:
        """Returns updates under which the pretrained norm gives the outputs that the trained one would."""
        scale, shift = self.pretrained_norm
        relative_change = divide_by_scale(self.weight - scale, scale)
        weight_updates = self.pretrained_weights * relative_change
        bias_updates = self.pretrained_weights @ (self.bias - shift - relative_change * shift)
        return dict(zip(self._targets, map(WeightUpdate, weight_updates, bias_updates), strict=True))


class _TowerPrompts(nn.Module):
    """The weights that make one tower's prompts."""

    def __init__(self, options: DcpOptions, backbone: Backbone, tower: Tower) -> None:
        super().__init__()
        (modality,) = tower.modalities
        hidden_size = tower.hidden_size
        joint_size = sum(other.hidden_size for other in backbone.towers)
        self._seed_indices = [int(bool(case & modality.bit)) for case in range(CASE_COUNT)]
        # [the modality is present or absent, prompt length, hidden_size]
        self.seeds = nn.Parameter(torch.randn(2, options.prompt_length, hidden_size) * INITIAL_STD)
        self.correlated = nn.ModuleList(
            _Bottleneck(joint_size, max(1, joint_size // CORRELATED_REDUCTION), hidden_size, has_norm=True)
            for _ in range(options.prompt_layers)
        )
        text_size = backbone.get_tower(TEXT).hidden_size
        self.common = _Bottleneck(text_size, COMMON_BOTTLENECK_SIZE, hidden_size, has_norm=False)
        self.dynamic = _DynamicPrompt(options.prompt_length, hidden_size)
        self.pool_norm = _PoolNorm(tower) if tower.format.readout == "pool" else None

    def select_seeds(self) -> Tensor:
        """Returns [cases, prompt length, hidden_size]."""
        seeds = self.seeds.unbind()
        return torch.stack([seeds[index] for index in self._seed_indices])


class _FrozenProjection(nn.Module):
    """A copy of `linear` that neither trains nor is stored in the adapter."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Buffer(linear.weight.clone(), persistent=False)
        self.bias = None if linear.bias is None else nn.Buffer(linear.bias.clone(), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


class _Readout(nn.Module):
    """What `Dcp.adapt_tower` removes from `tower`: its final norm's weights, its projection and its scaling."""

    def __init__(self, tower: Tower) -> None:
        super().__init__()
        self._normalizes_output = tower.normalizes_output
        self.norm_weight = self.norm_bias = None
        if tower.final_norm is not None:
            self.norm_weight, self.norm_bias = (nn.Parameter(tensor.clone()) for tensor in tower.final_norm)
        self.projection: nn.Module = nn.Identity()
        if tower.projection is not None and TEXT in tower.modalities:
            self.projection = _FrozenProjection(tower.projection)
        elif tower.projection is not None:
            self.projection = deepcopy(tower.projection).requires_grad_()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.norm_weight is not None and self.norm_bias is not None:
            inputs = torch.addcmul(self.norm_bias, inputs, self.norm_weight)
        outputs = self.projection(inputs)
        return F.normalize(outputs, dim=1) if self._normalizes_output else outputs


class DcpHead(ConcatenationHead):
    """Also trains the towers' final norms and the image projection."""

    def __init__(self, backbone: Backbone, class_count: int) -> None:
        super().__init__(backbone, class_count)
        self.readouts = nn.ModuleDict({tower.name: _Readout(tower) for tower in backbone.towers})

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        outputs = {name: readout(features[name]) * present[name][:, None] for name, readout in self.readouts.items()}
        return super().forward(outputs, present)


class Dcp(PromptMethod, name="dcp"):
    Options = DcpOptions
    shares_prompts = False
    is_static = True

    def __init__(self, options: DcpOptions, backbone: Backbone) -> None:
        super().__init__(options, backbone.hidden_size)
        self.overwritten_length = options.prompt_length
        self._layer_count = options.prompt_layers
        text_size = backbone.get_tower(TEXT).hidden_size
        self.common_seeds = nn.Parameter(torch.randn(CASE_COUNT, options.prompt_length, text_size) * INITIAL_STD)
        for tower in backbone.towers:
            self.add_module(tower.name, _TowerPrompts(options, backbone, tower))

    @classmethod
    def validate_backbone(cls, backbone: Backbone) -> None:
        require_two_towers(backbone, "dcp")

    @classmethod
    def build_method(cls, options: DcpOptions, backbone: Backbone) -> Self:
        return cls(options, backbone)

    @classmethod
    def build_head(cls, options: DcpOptions, backbone: Backbone, class_count: int) -> Head:
        build_head = build_default_head if options.start_from_probe else DcpHead
        return build_head(backbone, class_count)

    def adapt_tower(self, tower: Tower, options: DcpOptions) -> Tower:
        if options.start_from_probe:  # Only `DcpHead` takes over the readout.
            return tower
        final_norm = tower.final_norm and (torch.ones_like(tower.final_norm[0]), torch.zeros_like(tower.final_norm[1]))
        return replace(tower, final_norm=final_norm, projection=None, normalizes_output=False)

    def _get_towers(self) -> dict[str, _TowerPrompts]:
        return cast(dict[str, _TowerPrompts], dict(self.named_children()))

    def forward(self, run: KernelDispatcher) -> Prompts:
        """The table has the correlated, the common and the dynamic tokens. Only the first layer uses the last two."""
        towers = self._get_towers().values()
        layer_prompts = [torch.cat([tower.select_seeds() for tower in towers], dim=2)]
        for layer_index in range(self._layer_count):
            layer_prompts.append(torch.cat([tower.correlated[layer_index](layer_prompts[-1]) for tower in towers], 2))
        common = torch.cat([tower.common(self.common_seeds) for tower in towers], dim=2)
        dynamic = torch.cat([tower.dynamic.compute_bias() for tower in towers], dim=2)
        inserted_once = torch.cat([common, dynamic], dim=1)[:, None].expand(-1, self._layer_count, -1, -1)
        return Prompts(torch.cat([torch.stack(layer_prompts[1:], dim=1), inserted_once], dim=2))

    def get_prompt_attention(self) -> Mapping[str, PromptAttention]:
        return {name: tower.dynamic.compute_attention() for name, tower in self._get_towers().items()}

    def get_weight_updates(self) -> Mapping[LowRankTarget, WeightUpdate]:
        norms = [tower.pool_norm for tower in self._get_towers().values() if tower.pool_norm is not None]
        return {target: update for norm in norms for target, update in norm.compute_updates().items()}
