"""SigLIP, and SigLIP 2 at fixed resolution: a text tower read at its last position, and an image tower with a pool."""

from typing import Any

import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.conversion import LayerModules, TowerModules
from muap_fast.backbones.families.dual_encoder import (
    DualEncoderFamily,
    build_clip_style_backbone,
    map_clip_style_layers,
)
from muap_fast.backbones.pretrained import PretrainedModel
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.runtime.device_config import DeviceConfig


def _make_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


def _map_attention_pool(vision_model: Any) -> LayerModules:
    """Expresses the pool as one more layer. Its query is a learned constant, which becomes a bias on zero weights."""
    head = vision_model.head
    query_weight, key_weight, value_weight = head.attention.in_proj_weight.chunk(3)
    query_bias, key_bias, value_bias = head.attention.in_proj_bias.chunk(3)
    # In float64, so that the fingerprint does not depend on the order in which a processor adds.
    query = ((query_weight.double() * head.probe[0].double()).sum(1) + query_bias).float()
    return LayerModules(
        attention_norm=vision_model.post_layernorm,
        query=_make_linear(torch.zeros_like(query_weight), query),
        key=_make_linear(key_weight, key_bias),
        value=_make_linear(value_weight, value_bias),
        output=head.attention.out_proj,
        mlp_norm=head.layernorm,
        up=head.mlp.fc1,
        down=head.mlp.fc2,
    )


def _configure_tokenizer(pretrained: PretrainedModel) -> Tokenizer:
    """Lowercases texts and pads them to all positions, as in pre-training. No mask hides the padding."""
    tokenizer = pretrained.tokenizer
    steps: list[Any] = [normalizers.Lowercase()]
    if pretrained.tokenizer_class == "SiglipTokenizer":
        # That class removes all punctuation, and its tokenizer.json omits these three marks.
        steps.append(normalizers.Replace(Regex("[/<>]"), ""))
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    if pretrained.pad_id is None:
        raise ValueError("its tokenizer has no padding token")
    tokenizer.enable_padding(
        pad_id=pretrained.pad_id,
        pad_token=tokenizer.id_to_token(pretrained.pad_id),
        length=pretrained.model.config.text_config.max_position_embeddings,
    )
    return tokenizer


class Siglip(DualEncoderFamily, model_type="siglip"):
    display_name = "SigLIP"
    is_plain_data = True

    def convert(self, pretrained: PretrainedModel, device_config: DeviceConfig) -> Backbone:
        text_model = pretrained.model.text_model
        vision_model = pretrained.model.vision_model
        if not hasattr(vision_model, "head"):
            raise ValueError("its image tower has no attention pool")
        text_tower = TowerModules(
            format=SequenceFormat((TEXT,), readout="last"),
            config=text_model.config,
            layers=map_clip_style_layers(text_model),
            final_norm=text_model.final_layer_norm,
            projection=text_model.head,
        )
        image_tower = TowerModules(
            format=SequenceFormat((IMAGE,), readout="pool"),
            config=vision_model.config,
            layers=[*map_clip_style_layers(vision_model), _map_attention_pool(vision_model)],
        )
        tokenizer = _configure_tokenizer(pretrained)
        return build_clip_style_backbone(self, pretrained, tokenizer, text_tower, image_tower, device_config)
