"""VisualBERT: one post-norm tower over the text and then the image's regions, read at the text's [CLS] token.

The regions are a detector's features from the user's files, or else the cells of a ResNet's last feature map.
"""

import hashlib
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone, BackboneFamily
from muap_fast.backbones.conversion import (
    TowerModules,
    copy_to_device,
    iter_weights_and_biases,
    map_bert_encoder,
    require_erf_gelu,
)
from muap_fast.backbones.embedders import GridEmbedder, RegionEmbedder, TextEmbedder
from muap_fast.backbones.identity import BackboneIdentity, compute_identity, list_weight_digests
from muap_fast.backbones.image_processor import get_pixel_statistics, read_image_processor
from muap_fast.backbones.pretrained import PretrainedModel, read_model, require_start_and_end_tokens
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.config.model import ModelOptions
from muap_fast.config.presets import DEFAULT_RESNET
from muap_fast.errors import ConfigError
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.runtime.device_config import DeviceConfig

# The published checkpoints have no tokenizer files, and use this model's.
BERT_NAME = "google-bert/bert-base-uncased"
BERT_VOCAB_SIZE = 30522


def _iter_fingerprint_tensors(model: Any) -> Iterator[Tensor | None]:
    """The order must never change, because adapters store the fingerprint."""
    table_names = ("word", "position", "token_type", "visual_position", "visual_token_type")
    modules = [getattr(model.embeddings, f"{name}_embeddings") for name in table_names]
    modules += [model.embeddings.visual_projection, model.embeddings.LayerNorm]
    layers, _ = map_bert_encoder(model)
    for block, layer in zip(model.encoder.layer, layers, strict=True):
        modules += [layer.mlp_norm, block.output.LayerNorm, *layer.linears]
    return iter_weights_and_biases(modules)


def _compute_resnet_fingerprint(resnet: Any, mean: list[float], std: list[float]) -> str:
    architecture = resnet.config.hidden_act, resnet.config.downsample_in_bottleneck, mean, std
    return hashlib.sha256(repr((architecture, list_weight_digests(resnet))).encode()).hexdigest()


class VisualBert(BackboneFamily, model_type="visual_bert"):
    display_name = "VisualBERT"

    def convert(self, pretrained: PretrainedModel, device_config: DeviceConfig) -> Backbone:
        model = pretrained.model
        require_erf_gelu(model.config, self.display_name)
        require_start_and_end_tokens(pretrained.tokenizer)
        if model.config.bypass_transformer:
            raise ValueError("its regions skip the encoder (bypass_transformer), and must go through it")
        identity = compute_identity(pretrained, model.config.num_attention_heads, _iter_fingerprint_tensors(model))
        layers, final_norm = map_bert_encoder(model)
        tower = TowerModules(
            format=SequenceFormat((TEXT, IMAGE), readout="first"),
            config=model.config,
            layers=layers,
            final_norm=final_norm,
            is_post_norm=True,
        ).convert_tower(identity.fingerprint, device_config)

        embeddings = copy_to_device(model.embeddings, device_config)
        text_embedder = TextEmbedder(
            words=embeddings.word_embeddings.weight + embeddings.token_type_embeddings.weight[0],
            positions=embeddings.position_embeddings.weight,
            norm=nn.Identity(),
            dtype=device_config.dtype,
        )
        # Regions have no order: all take position 0 and segment 1.
        offset = embeddings.visual_position_embeddings.weight[0] + embeddings.visual_token_type_embeddings.weight[1]
        region_embedder = RegionEmbedder(
            projection=embeddings.visual_projection.weight,
            bias=embeddings.visual_projection.bias + offset,
            fingerprint=identity.fingerprint,
            dtype=device_config.dtype,
        )
        return Backbone(
            family=self,
            identity=replace(identity, regions="files"),
            tokenizer=pretrained.tokenizer,
            text_embedder=text_embedder,
            image_embedder=region_embedder,
            towers=(tower,),
            pooler=deepcopy(model.pooler.dense).state_dict(),
        )

    def get_defaults(self, backbone: Backbone, options: ModelOptions) -> dict[str, Any]:
        """The dropout of the papers' recipes and the epsilon of --prompt-init authors are for ViLT."""
        return {"backbone_dropout": 0.0, "norm_epsilon": backbone.towers[0].epsilon}

    def validate_settings(self, backbone: Backbone, options: ModelOptions, dropout: float | None) -> None:
        if options.method != "probe":
            raise ConfigError(f"VisualBERT takes no prompts, so --method must be probe, not {options.method}")
        if dropout:
            raise ConfigError(f"VisualBERT encodes a sample once, so --backbone-dropout must be 0, not {dropout}")

    def get_fallback_tokenizer(self, config: Any) -> str | None:
        return BERT_NAME if config.vocab_size == BERT_VOCAB_SIZE else None

    def select_image_encoder(self, requested_name: str | None, has_region_features: bool) -> str | None:
        if not has_region_features:
            return requested_name or DEFAULT_RESNET
        if requested_name:
            raise ConfigError("--resnet has no effect on this backbone: its regions come from --region-features")
        return None

    def attach_image_encoder(self, backbone: Backbone, name: str, revision: str | None) -> Backbone:
        region_embedder = backbone.image_embedder
        assert isinstance(region_embedder, RegionEmbedder)
        resnet, directory, revision = read_model(name, revision, ("resnet",))
        config = resnet.config
        if len(config.depths) != 4 or config.downsample_in_first_stage:
            raise ValueError("its last feature map isn't 7 x 7")
        if config.hidden_sizes[-1] != region_embedder.feature_size:
            raise ValueError(
                f"it gives {config.hidden_sizes[-1]} features, and the backbone takes {region_embedder.feature_size}"
            )
        mean, std = get_pixel_statistics(read_image_processor(directory))
        resnet_identity = BackboneIdentity(name, revision, _compute_resnet_fingerprint(resnet, mean, std))
        device = region_embedder.device
        grid_embedder = GridEmbedder(
            resnet=deepcopy(resnet).to(device),
            pixel_mean=torch.tensor(mean, device=device)[:, None, None],
            pixel_std=torch.tensor(std, device=device)[:, None, None],
            regions=region_embedder,
            fingerprint=f"{region_embedder.fingerprint} on {resnet_identity.fingerprint}",
        )
        identity = replace(backbone.identity, regions=resnet_identity)
        return replace(backbone, identity=identity, image_embedder=grid_embedder)
