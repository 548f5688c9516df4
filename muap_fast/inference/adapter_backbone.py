"""Loads an adapter onto its backbone, after verifying that this is the one that the adapter was trained on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from muap_fast.artifacts.adapter import Adapter
from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.backbones.loading import BackboneCache, EncoderLocation
from muap_fast.config.base import format_flag
from muap_fast.config.inference import LoadOptions
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.errors import ArtifactError, BackboneError, ConfigError
from muap_fast.model.model import Model, validate_model_settings
from muap_fast.runtime.device_config import DeviceConfig

ModelLocation = tuple[str, str | None]  # a pretrained model's directory or hub id, and its revision


def locate_encoders(adapter: Adapter, overrides: Mapping[str, Any]) -> tuple[EncoderLocation, ...]:
    """Returns the locations of a pair's encoders, or none for another backbone.

    `overrides` may move an encoder by its own setting, or by `backbone` if that named it in training.
    """
    locations = []
    for encoder, encoder_setting in zip(adapter.backbone.encoders, ENCODER_SETTINGS, strict=False):
        setting = encoder_setting if overrides.get(encoder_setting) else encoder.setting
        if overrides.get(setting):
            locations.append(EncoderLocation(overrides[setting], setting))
        else:
            name, revision = adapter.find_pretrained_model(encoder, setting)
            locations.append(EncoderLocation(name, setting, revision))
    used_settings = [location.setting for location in locations] or ["backbone"]
    for setting in ("backbone", *ENCODER_SETTINGS):
        if overrides.get(setting) and setting not in used_settings:
            flags = " and ".join(map(format_flag, used_settings))
            raise ConfigError(f"{format_flag(setting)} has no effect on this adapter, which was trained on {flags}")
    return tuple(locations)


class BackboneLocations(NamedTuple):
    backbone: ModelLocation | None  # None for a pair of encoders
    resnet: ModelLocation | None  # the model that computes region features, if the backbone has one
    encoders: tuple[EncoderLocation, ...] = ()

    @classmethod
    def from_adapter(cls, adapter: Adapter, options: LoadOptions) -> "BackboneLocations":
        """Returns the locations in `options`, which default to those that `adapter` records."""
        resnet = (options.resnet, None) if options.resnet else adapter.find_resnet()
        if encoders := locate_encoders(adapter, options.to_flat_dict()):
            return cls(None, resnet, encoders)
        backbone = (options.backbone, None) if options.backbone else adapter.find_backbone()
        return cls(backbone, resnet)

    @classmethod
    def from_identity(cls, identity: BackboneIdentity) -> "BackboneLocations":
        """Returns the locations that the backbone with `identity` was loaded from."""
        if identity.encoders:
            encoders = (
                EncoderLocation(encoder.name, encoder.setting, encoder.revision) for encoder in identity.encoders
            )
            return cls(None, None, tuple(encoders))
        regions = identity.regions
        resnet = (regions.name, regions.revision) if isinstance(regions, BackboneIdentity) else None
        return cls((identity.name, identity.revision), resnet)


def _require_compatible(actual: BackboneIdentity, expected: BackboneIdentity, components: str, flag: str) -> None:
    if not actual.is_compatible_with(expected):
        raise BackboneError(
            f"the {components} of {actual.name} aren't those that this adapter was trained on "
            f"({expected.name}, fingerprint {expected.fingerprint[:12]}): point {flag} at those"
        )


def _load_backbone(
    adapter: Adapter, locations: BackboneLocations, backbones: BackboneCache, device_config: DeviceConfig
) -> Backbone:
    """Returns the backbone at `locations`. If it reads regions, it computes them as it did in training."""
    if locations.backbone is None:
        backbone = backbones.load_encoder_pair(locations.encoders, device_config)
        # Two towers of one checkpoint load as that checkpoint, which then differs from one of the expected encoders.
        actual_encoders = backbone.identity.encoders or (backbone.identity,) * len(locations.encoders)
        for actual, expected, location in zip(
            actual_encoders, adapter.backbone.encoders, locations.encoders, strict=True
        ):
            _require_compatible(actual, expected, "weights or preprocessing", format_flag(location.setting))
    else:
        name, revision = locations.backbone
        backbone = backbones.load_backbone(name, device_config, revision)
        _require_compatible(backbone.identity, adapter.backbone, "weights or tokenizer", "--backbone")
    trained_regions = adapter.backbone.regions
    if bool(backbone.identity.regions) != bool(trained_regions):
        raise ArtifactError(
            "the adapter is corrupt: 'backbone.regions' must be set if and only if the backbone reads regions"
        )
    if locations.resnet is None:
        return backbone
    if not isinstance(trained_regions, BackboneIdentity):
        # The family raises the error that says why --resnet does not apply.
        backbone.family.select_image_encoder(locations.resnet[0], has_region_features=bool(trained_regions))
        return backbone
    backbone = backbones.attach_image_encoder(*locations.resnet)
    assert isinstance(backbone.identity.regions, BackboneIdentity)
    _require_compatible(backbone.identity.regions, trained_regions, "weights", "--resnet")
    return backbone


def load_adapter_model(
    adapter: Adapter, locations: BackboneLocations, backbones: BackboneCache, device_config: DeviceConfig
) -> Model:
    """Returns the model with the weights of `adapter`, on the backbone at `locations`."""
    backbone = _load_backbone(adapter, locations, backbones, device_config)
    validate_model_settings(backbone, adapter.options)
    model = Model(backbone, adapter.options, adapter.labels, device_config)
    model.trainables.head.add_extra_modalities(adapter.extra_schema)
    model.trainables.head.load_vocabularies(adapter.vocabularies)
    model.trainables.load_tensors(adapter.tensors)
    return model
