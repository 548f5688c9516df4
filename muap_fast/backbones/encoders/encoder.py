"""One modality's half of a backbone."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.embedders import ImageEmbedder, TextEmbedder
from muap_fast.backbones.frozen_embedders import FrozenTextEmbedder
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.backbones.tower import Tower
from muap_fast.modalities.modality import IMAGE, TEXT


@dataclass(frozen=True)
class TextEncoder:
    identity: BackboneIdentity
    tower: Tower
    embedder: TextEmbedder | FrozenTextEmbedder
    tokenizer: Tokenizer

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> "TextEncoder":
        return cls(backbone.identity, backbone.get_tower(TEXT), backbone.text_embedder, backbone.tokenizer)


@dataclass(frozen=True)
class ImageEncoder:
    identity: BackboneIdentity
    tower: Tower
    embedder: ImageEmbedder

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> "ImageEncoder":
        return cls(backbone.identity, backbone.get_tower(IMAGE), backbone.image_embedder)
