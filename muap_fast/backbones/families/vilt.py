"""ViLT: one pre-norm tower over the text and then the image, which is read at the text's [CLS] token."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor

from muap_fast.backbones.backbone import Backbone, BackboneFamily
from muap_fast.backbones.conversion import (
    LayerModules,
    TowerModules,
    copy_to_device,
    iter_weights_and_biases,
    map_bert_style_layer,
    require_erf_gelu,
)
from muap_fast.backbones.embedders import TextEmbedder
from muap_fast.backbones.identity import compute_identity
from muap_fast.backbones.image_processor import ImagePreprocessing, build_patch_embedder
from muap_fast.backbones.pretrained import PretrainedModel, require_start_and_end_tokens
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.runtime.device_config import DeviceConfig

# Pixels are scaled to [-1, 1].
PREPROCESSING = ImagePreprocessing(crop=False, filter="bicubic", mean=[127.5] * 3, std=[127.5] * 3)


def _iter_fingerprint_tensors(model: Any, layers: Sequence[LayerModules]) -> Iterator[Tensor | None]:
    """The order must never change, because adapters store the fingerprint."""
    embeddings = model.embeddings
    text = embeddings.text_embeddings
    yield embeddings.cls_token
    yield embeddings.position_embeddings
    modules = [text.word_embeddings, text.position_embeddings, text.token_type_embeddings, text.LayerNorm]
    modules += [embeddings.patch_embeddings.projection, embeddings.token_type_embeddings, model.layernorm]
    for layer in layers:
        modules += [layer.attention_norm, layer.mlp_norm, *layer.linears]
    yield from iter_weights_and_biases(modules)


class Vilt(BackboneFamily, model_type="vilt"):
    display_name = "ViLT"
    is_plain_data = True
    supports_image_options = True
    interpolates_text_positions = True
    reads_image_processor = False

    def convert(self, pretrained: PretrainedModel, device_config: DeviceConfig) -> Backbone:
        model = pretrained.model
        require_erf_gelu(model.config, self.display_name)
        require_start_and_end_tokens(pretrained.tokenizer)
        layers = [
            map_bert_style_layer(block, block.attention.attention, block.layernorm_before, block.layernorm_after)
            for block in model.encoder.layer
        ]
        tensors = _iter_fingerprint_tensors(model, layers)
        identity = compute_identity(pretrained, model.config.num_attention_heads, tensors)
        tower = TowerModules(
            format=SequenceFormat((TEXT, IMAGE), readout="first"),
            config=model.config,
            layers=layers,
            final_norm=model.layernorm,
            modality_embeddings=model.embeddings.token_type_embeddings.weight[:2],
        ).convert_tower(identity.fingerprint, device_config)

        embeddings = copy_to_device(model.embeddings, device_config)
        text = embeddings.text_embeddings
        text_embedder = TextEmbedder(
            words=text.word_embeddings.weight + text.token_type_embeddings.weight[0],
            positions=text.position_embeddings.weight,
            norm=text.LayerNorm,
            dtype=device_config.dtype,
        )
        image_embedder = build_patch_embedder(
            convolution=embeddings.patch_embeddings.projection,
            positions=embeddings.position_embeddings[0],
            class_embedding=embeddings.cls_token[0, 0],
            preprocessing=PREPROCESSING,
            image_size=model.config.image_size,
            fingerprint=identity.fingerprint,
            device_config=device_config,
        )
        pooler = deepcopy(model.pooler.dense).state_dict()
        return Backbone(self, identity, pretrained.tokenizer, text_embedder, image_embedder, (tower,), pooler)
