"""Converts transformers' modules to a `Tower`. A family only has to say which module is which."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from muap_fast.backbones.pretrained import MODULE_NAME_ATTRIBUTE
from muap_fast.backbones.tower import Layer, Tower
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.config.model import PROJECTIONS, Projection
from muap_fast.runtime.device_config import DeviceConfig
from muap_kernels.primitives.weights import Activation, FrozenLinear

# By the `hidden_act` of a transformers config.
ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}


class UnsupportedArchitectureError(ValueError):
    """The kernels cannot run a model. The message is a clause about "it"."""


def require_model_type(config: Any, model_types: Container[str]) -> None:
    if config.model_type not in model_types:
        raise UnsupportedArchitectureError(f"its model_type is {config.model_type}")


def copy_to_device[M: nn.Module](module: M, device_config: DeviceConfig) -> M:
    """Returns a copy, because the weights of `module` may be memory-mapped from a file that can change."""
    return deepcopy(module).to(device_config.device)


def require_erf_gelu(config: Any, family_name: str) -> None:
    """For a family whose fingerprint does not cover the activation."""
    if config.hidden_act != "gelu":
        raise ValueError(f"its activation is {config.hidden_act}, and a {family_name}'s must be erf GELU")


def iter_weights_and_biases(modules: Iterable[nn.Module | None]) -> Iterator[Tensor | None]:
    for module in modules:
        yield getattr(module, "weight", None)
        yield getattr(module, "bias", None)


def fold_layer_norm(
    linears: Sequence[nn.Linear],
    norm: nn.LayerNorm | None,
    device_config: DeviceConfig,
    activation: Activation | None = None,
    output_scale: Tensor | None = None,
) -> FrozenLinear:
    """Concatenates the outputs of `linears`. The result takes tokens that are normalized without `norm`'s weights."""
    weight = torch.cat([linear.weight for linear in linears])
    bias = torch.cat([torch.zeros(linear.out_features) if linear.bias is None else linear.bias for linear in linears])
    if norm is not None:
        # A sum instead of a matrix-vector product, whose rounding would depend on the number of threads.
        bias = bias + (weight * norm.bias).sum(1)
        weight = weight * norm.weight
    if output_scale is not None:
        weight = weight * output_scale[:, None]
        bias = bias * output_scale
    device, dtype = device_config.device, device_config.dtype
    return FrozenLinear(weight.to(device, dtype), bias.to(device, dtype), activation)


@dataclass(frozen=True)
class LayerModules:
    """The modules of one layer. Each norm is the one that precedes its sublayer, in a post-norm layer too."""

    attention_norm: nn.LayerNorm
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    mlp_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    output_scales: Mapping[Projection, Tensor] = field(default_factory=dict)  # as in `Layer`

    @property
    def linears(self) -> tuple[nn.Linear, ...]:
        return self.query, self.key, self.value, self.output, self.up, self.down

    def convert_layer(self, device_config: DeviceConfig, activation: Activation, is_post_norm: bool) -> Layer:
        norms = [torch.stack([norm.weight, norm.bias]) for norm in (self.attention_norm, self.mlp_norm)]
        scales = self.output_scales
        return Layer(
            qkv=fold_layer_norm([self.query, self.key, self.value], self.attention_norm, device_config),
            out=fold_layer_norm([self.output], None, device_config, output_scale=scales.get("output")),
            up=fold_layer_norm([self.up], self.mlp_norm, device_config, activation),
            down=fold_layer_norm([self.down], None, device_config, output_scale=scales.get("down")),
            norms=torch.stack(norms).to(device_config.device),
            is_post_norm=is_post_norm,
            module_names={
                projection: getattr(linear, MODULE_NAME_ATTRIBUTE)
                for projection, linear in zip(PROJECTIONS, self.linears, strict=True)
                if hasattr(linear, MODULE_NAME_ATTRIBUTE)
            },
            output_scales={name: scale.to(device_config.device, copy=True) for name, scale in scales.items()},
        )


@dataclass(frozen=True)
class TowerModules:
    """The modules of one tower, after its embeddings."""

    format: SequenceFormat
    config: Any  # with hidden_size, num_attention_heads, hidden_act and layer_norm_eps
    layers: Sequence[LayerModules]
    final_norm: nn.LayerNorm | None = None
    projection: nn.Linear | None = None
    modality_embeddings: Tensor | None = None  # [modalities, hidden_size]
    is_post_norm: bool = False

    def convert_tower(self, fingerprint: str, device_config: DeviceConfig) -> Tower:
        """Raises ValueError if the kernels do not support the tower."""
        config = self.config
        if config.hidden_act not in ACTIVATIONS:
            raise UnsupportedArchitectureError(
                f"its activation is {config.hidden_act}, and must be one of {', '.join(ACTIVATIONS)}"
            )
        activation = ACTIVATIONS[config.hidden_act]
        modality_embeddings = self.modality_embeddings
        if modality_embeddings is None:
            modality_embeddings = torch.zeros(len(self.format.modalities), config.hidden_size)
        final_norm = None
        if self.final_norm is not None:
            norm = copy_to_device(self.final_norm, device_config)
            final_norm = norm.weight, norm.bias
        return Tower(
            fingerprint=fingerprint,
            format=self.format,
            modality_embeddings=modality_embeddings.to(device_config.device, device_config.dtype, copy=True),
            layers=tuple(layer.convert_layer(device_config, activation, self.is_post_norm) for layer in self.layers),
            head_count=config.num_attention_heads,
            epsilon=config.layer_norm_eps,
            final_norm=final_norm,
            projection=None if self.projection is None else copy_to_device(self.projection, device_config),
        )


def map_bert_style_layer(
    block: Any, self_attention: Any, attention_norm: nn.LayerNorm, mlp_norm: nn.LayerNorm
) -> LayerModules:
    """Maps a `block` whose Linears have BERT's names. `self_attention` holds its query, key and value."""
    return LayerModules(
        attention_norm=attention_norm,
        query=self_attention.query,
        key=self_attention.key,
        value=self_attention.value,
        output=block.attention.output.dense,
        mlp_norm=mlp_norm,
        up=block.intermediate.dense,
        down=block.output.dense,
    )


def map_bert_encoder(model: Any) -> tuple[list[LayerModules], nn.LayerNorm]:
    """Returns the layers and the final norm of a post-norm `model` that has BERT's module names.

    Each LayerNorm, from that of the embeddings on, counts as the start of the next sublayer. The last one remains.
    """
    layers = []
    previous_norm = model.embeddings.LayerNorm
    for block in model.encoder.layer:
        layers.append(
            map_bert_style_layer(block, block.attention.self, previous_norm, block.attention.output.LayerNorm)
        )
        previous_norm = block.output.LayerNorm
    return layers, previous_norm
