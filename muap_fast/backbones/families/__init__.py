"""Backbone families: each converts the checkpoints of one transformers architecture. Defining a family registers it."""

from muap_fast.backbones.backbone import Backbone, BackboneFamily
from muap_fast.backbones.conversion import (
    LayerModules,
    TowerModules,
    copy_to_device,
    map_bert_encoder,
    map_bert_style_layer,
)
from muap_fast.backbones.embedders import TextEmbedder
from muap_fast.backbones.families.clip import Clip
from muap_fast.backbones.families.dual_encoder import DualEncoderFamily
from muap_fast.backbones.families.siglip import Siglip
from muap_fast.backbones.families.vilt import Vilt
from muap_fast.backbones.families.visualbert import VisualBert
from muap_fast.backbones.identity import compute_identity
from muap_fast.backbones.image_processor import build_patch_embedder, read_image_preprocessing
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.modalities.modality import IMAGE, TEXT

__all__ = [
    "IMAGE",
    "TEXT",
    "Backbone",
    "BackboneFamily",
    "Clip",
    "DualEncoderFamily",
    "LayerModules",
    "SequenceFormat",
    "Siglip",
    "TextEmbedder",
    "TowerModules",
    "Vilt",
    "VisualBert",
    "build_patch_embedder",
    "compute_identity",
    "copy_to_device",
    "map_bert_encoder",
    "map_bert_style_layer",
    "read_image_preprocessing",
]
