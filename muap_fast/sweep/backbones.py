"""Assigns the command line's backbones to the groups of an axis, if only some of the groups read region features.

A backbone that reads region features can't replace one that reads pixels, so each kind is overridden separately.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from muap_fast.errors import ConfigError, MuapError
from muap_fast.storage.files import read_json_object
from muap_fast.sweep.sweep_file import Axis

if TYPE_CHECKING:
    from muap_fast.backbones.families import BackboneFamily

REGION_SETTINGS = ("region_features", "resnet")  # apply only to a backbone that reads region features


def _guess_family(backbone_name: str) -> "BackboneFamily | None":
    """Reads a directory's `config.json`. Nothing is downloaded, so a hub id is matched by the model type in it."""
    from muap_fast.backbones.families import BackboneFamily  # imports torch, which most sweep files don't need

    with suppress(MuapError, RuntimeError):  # RuntimeError is for an unknown ~user.
        model_config = read_json_object(Path(backbone_name).expanduser() / "config.json")
        return BackboneFamily.registry.get(str(model_config.get("model_type")))
    matches = [name for name in BackboneFamily.registry if name.replace("_", "") in backbone_name.lower()]
    return BackboneFamily.registry[max(matches, key=len)] if matches else None


def _get_region_family(backbone_name: str) -> "BackboneFamily | None":
    """Returns the backbone's family if it reads region features, for which it needs an image encoder by default."""
    family = _guess_family(backbone_name)
    if family and family.select_image_encoder(None, has_region_features=False):
        return family
    return None


def assign_backbones(axis: Axis, backbones: Sequence[str], flags: Mapping[str, Any]) -> Axis | None:
    """Returns `axis` with `backbones` and the `REGION_SETTINGS` of `flags` in the groups that they apply to.

    Returns None unless some groups name no backbone and all others name one that reads region features.
    """
    named_backbones = [settings["backbone"] for settings in axis.values() if settings.get("backbone")]
    if not 0 < len(named_backbones) < len(axis):
        return None
    region_families = [family for name in named_backbones if (family := _get_region_family(name))]
    if len(region_families) < len(named_backbones):
        return None

    region_overrides = {name: flags[name] for name in REGION_SETTINGS if name in flags}
    pixel_overrides: dict[str, Any] = {}
    for backbone_name in backbones:
        overrides = region_overrides if _get_region_family(backbone_name) else pixel_overrides
        first_name = overrides.setdefault("backbone", backbone_name)
        if first_name != backbone_name:
            raise ConfigError(
                f"--backbone takes one {region_families[0].display_name} and one other model here, "
                f"not {first_name} and {backbone_name}"
            )
    return {
        label: settings | (region_overrides if settings.get("backbone") else pixel_overrides)
        for label, settings in axis.items()
    }
