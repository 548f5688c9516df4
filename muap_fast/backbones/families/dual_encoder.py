"""The base class of families with one tower for each modality, and the conversion that SigLIP and CLIP share."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone, BackboneFamily
from muap_fast.backbones.conversion import LayerModules, TowerModules, copy_to_device, iter_weights_and_biases
from muap_fast.backbones.embedders import TextEmbedder
from muap_fast.backbones.identity import compute_identity
from muap_fast.backbones.image_processor import build_patch_embedder, read_image_preprocessing
from muap_fast.backbones.pretrained import PretrainedModel
from muap_fast.config.model import ModelOptions
from muap_fast.runtime.device_config import DeviceConfig

# These apply to the papers' benchmarks too, whose recipes are for another backbone. Only their missing pattern stays.
DEFAULTS: dict[str, Any] = {
    "lr": 1e-2,
    "batch_size": 32,
    "epochs": 2,
    "validations": 1,
    "backbone_dropout": 0.0,
    "shuffle": "balanced",
    "label_smoothing": 0.1,
    "prompt_length": 8,
    "prompt_layers": 3,
}


class DualEncoderFamily(BackboneFamily):
    """By default the last layers get the prompts, so that the output of the others can be cached."""

    def get_defaults(self, backbone: Backbone, options: ModelOptions) -> dict[str, Any]:
        prompt_layer_count = options.to_flat_dict()["prompt_layers"] or DEFAULTS["prompt_layers"]
        return DEFAULTS | {"first_prompt_layer": -prompt_layer_count, "max_text_len": backbone.max_text_length}


def map_clip_style_layers(model: Any) -> list[LayerModules]:
    """Maps the layers of a text or vision `model` that has CLIP's module names."""
    return [
        LayerModules(
            attention_norm=layer.layer_norm1,
            query=layer.self_attn.q_proj,
            key=layer.self_attn.k_proj,
            value=layer.self_attn.v_proj,
            output=layer.self_attn.out_proj,
            mlp_norm=layer.layer_norm2,
            up=layer.mlp.fc1,
            down=layer.mlp.fc2,
        )
        for layer in model.encoder.layers
    ]


def _iter_fingerprint_tensors(
    embeddings: Any, embedding_norm: nn.Module | None, tower: TowerModules
) -> Iterator[Tensor | None]:
    """The order must never change, because adapters store the fingerprint."""
    yield getattr(embeddings, "class_embedding", None)
    modules = [getattr(embeddings, f"{name}_embedding", None) for name in ("token", "patch", "position")]
    modules.append(embedding_norm)
    for layer in tower.layers:
        modules += [layer.attention_norm, layer.query, layer.key, layer.value, layer.output]
        modules += [layer.mlp_norm, layer.up, layer.down]
    yield from iter_weights_and_biases([*modules, tower.final_norm, tower.projection])


def build_clip_style_backbone(
    family: BackboneFamily,
    pretrained: PretrainedModel,
    tokenizer: Tokenizer,
    text_tower: TowerModules,
    image_tower: TowerModules,
    device_config: DeviceConfig,
    image_embedding_norm: nn.Module | None = None,
) -> Backbone:
    """Converts a model whose `text_model` and `vision_model` have CLIP's embedding modules."""
    tokenizer.encode_special_tokens = True  # Otherwise a text that quotes the end-of-text token would end there.
    text_embeddings = pretrained.model.text_model.embeddings
    image_embeddings = pretrained.model.vision_model.embeddings
    image_size = image_tower.config.image_size
    preprocessing = read_image_preprocessing(pretrained.directory, image_size)

    architecture = [[tower.config.num_attention_heads, tower.config.hidden_act] for tower in (text_tower, image_tower)]
    tensors = [
        *_iter_fingerprint_tensors(text_embeddings, None, text_tower),
        *_iter_fingerprint_tensors(image_embeddings, image_embedding_norm, image_tower),
    ]
    identity = compute_identity(pretrained, [architecture, asdict(preprocessing)], tensors, tokenizer)
    towers = tuple(tower.convert_tower(identity.fingerprint, device_config) for tower in (text_tower, image_tower))

    text_embeddings = copy_to_device(text_embeddings, device_config)
    text_embedder = TextEmbedder(
        words=text_embeddings.token_embedding.weight,
        positions=text_embeddings.position_embedding.weight,
        norm=nn.Identity(),
        dtype=device_config.dtype,
    )
    image_embeddings = copy_to_device(image_embeddings, device_config)
    image_embedder = build_patch_embedder(
        convolution=image_embeddings.patch_embedding,
        positions=image_embeddings.position_embedding.weight,
        class_embedding=getattr(image_embeddings, "class_embedding", None),
        preprocessing=preprocessing,
        image_size=image_size,
        fingerprint=identity.fingerprint,
        device_config=device_config,
        norm=None if image_embedding_norm is None else copy_to_device(image_embedding_norm, device_config),
    )
    return Backbone(family, identity, tokenizer, text_embedder, image_embedder, towers)
