"""Joins a text encoder and an image encoder into one backbone."""

from collections.abc import Iterator
from typing import Any

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.encoders.encoder import ImageEncoder, TextEncoder
from muap_fast.backbones.families.dual_encoder import DEFAULTS, DualEncoderFamily
from muap_fast.backbones.identity import combine_identities
from muap_fast.config.model import ModelOptions
from muap_fast.errors import ConfigError

METHODS_WITHOUT_LAYERS = ("probe", "auto")  # These can fit their heads on features alone.


class EncoderPair(DualEncoderFamily):
    """It has no `model_type`, because no single checkpoint holds it."""

    display_name = "pair of encoders"

    def get_defaults(self, backbone: Backbone, options: ModelOptions) -> dict[str, Any]:
        defaults = super().get_defaults(backbone, options)
        if options.to_flat_dict()["prompt_layers"] is None:
            layer_count = min([DEFAULTS["prompt_layers"], *(tower.depth for tower in backbone.towers if tower.depth)])
            defaults |= {"prompt_layers": layer_count, "first_prompt_layer": -layer_count}
        return defaults

    def validate_settings(self, backbone: Backbone, options: ModelOptions, dropout: float | None) -> None:
        if options.method not in METHODS_WITHOUT_LAYERS and not any(tower.depth for tower in backbone.towers):
            raise ConfigError(
                f"--method {options.method} adapts an encoder's layers, and {backbone.identity.name} both serve only "
                f"as frozen features: use --method {' or '.join(METHODS_WITHOUT_LAYERS)}, or another encoder"
            )


def join_encoders(text: TextEncoder, image: ImageEncoder) -> Backbone:
    towers = text.tower, image.tower
    identity = combine_identities(text.identity, image.identity)
    return Backbone(EncoderPair(), identity, text.tokenizer, text.embedder, image.embedder, towers)


def describe_frozen_encoders(backbone: Backbone) -> Iterator[str]:
    """Yields a line for the run's log about each encoder that serves only as frozen features."""
    for identity, tower in zip(backbone.identity.encoders, backbone.towers, strict=False):
        if tower.frozen_reason:
            yield (
                f"The {tower.name} encoder {identity.name} serves as frozen features, without prompts or LoRA: "
                f"the fused kernels don't run it, because {tower.frozen_reason}"
            )
