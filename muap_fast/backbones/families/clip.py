"""CLIP: a causal text tower that is read at its end-of-text token, and an image tower read at its class token."""

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.conversion import TowerModules
from muap_fast.backbones.families.dual_encoder import (
    DualEncoderFamily,
    build_clip_style_backbone,
    map_clip_style_layers,
)
from muap_fast.backbones.pretrained import PretrainedModel, require_start_and_end_tokens
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.runtime.device_config import DeviceConfig


class Clip(DualEncoderFamily, model_type="clip"):
    display_name = "CLIP"
    is_plain_data = True

    def convert(self, pretrained: PretrainedModel, device_config: DeviceConfig) -> Backbone:
        require_start_and_end_tokens(pretrained.tokenizer)
        model = pretrained.model
        # The end-of-text token attends to nothing after it, so texts need no padding.
        text_tower = TowerModules(
            format=SequenceFormat((TEXT,), readout="last", causal=True),
            config=model.text_model.config,
            layers=map_clip_style_layers(model.text_model),
            final_norm=model.text_model.final_layer_norm,
            projection=model.text_projection,
        )
        image_tower = TowerModules(
            format=SequenceFormat((IMAGE,), readout="first"),
            config=model.vision_model.config,
            layers=map_clip_style_layers(model.vision_model),
            final_norm=model.vision_model.post_layernorm,
            projection=model.visual_projection,
        )
        return build_clip_style_backbone(
            self,
            pretrained,
            pretrained.tokenizer,
            text_tower,
            image_tower,
            device_config,
            image_embedding_norm=model.vision_model.pre_layrnorm,
        )
