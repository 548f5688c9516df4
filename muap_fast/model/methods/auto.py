"""The model of `--method auto`: optional LoRA factors under an `EnsembleHead`. `training/auto` fits it."""

from dataclasses import replace

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.tower import Tower
from muap_fast.config.model import AutoOptions
from muap_fast.errors import ConfigError
from muap_fast.modalities.modality import ALL_MODALITIES
from muap_fast.model.ensemble_head import EnsembleHead
from muap_fast.model.heads import Head
from muap_fast.model.methods.lora import Lora

# The kernel regressions read the states that leave these layers, counted from the end. Stored adapters depend on them.
TAPPED_LAYER_OFFSETS = (-3, -1)


def _list_tapped_layers(tower: Tower) -> tuple[int, ...]:
    return tuple(sorted({max(0, len(tower.layers) + offset) for offset in TAPPED_LAYER_OFFSETS if tower.layers}))


def supports_auto(backbone: Backbone) -> bool:
    has_one_output_size = len({tower.output_size for tower in backbone.towers}) == 1
    return backbone.is_pair or (backbone.is_cacheable and has_one_output_size)


class Auto(Lora, name="auto"):
    Options = AutoOptions
    max_modalities = len(ALL_MODALITIES)

    @classmethod
    def validate_backbone(cls, backbone: Backbone) -> None:
        if not supports_auto(backbone):
            raise ConfigError(
                "--method auto needs a dual encoder with outputs of one size, such as SigLIP or CLIP, and this "
                f"backbone is a {backbone.family.display_name}: choose another --method or --backbone"
            )

    @classmethod
    def build_head(cls, options: AutoOptions, backbone: Backbone, class_count: int) -> Head:
        output_sizes = tuple(tower.output_size for tower in backbone.towers)
        return EnsembleHead(
            readout_size=output_sizes if backbone.is_pair else output_sizes[0],
            block_sizes={tower.name: tower.hidden_size for tower in backbone.towers},
            block_counts={tower.name: len(_list_tapped_layers(tower)) for tower in backbone.towers},
            class_count=class_count,
        )

    def adapt_tower(self, tower: Tower, options: AutoOptions) -> Tower:
        return replace(tower, tapped_layers=_list_tapped_layers(tower))
