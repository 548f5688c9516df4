"""Loads a backbone of any registered family, or a pair of encoders, from directories or the hub."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from muap_fast.backbones.conversion_cache import load_or_convert
from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.encoders.encoder import ImageEncoder, TextEncoder
from muap_fast.backbones.encoders.image import load_image_encoder
from muap_fast.backbones.encoders.pair import join_encoders
from muap_fast.backbones.encoders.text import load_text_encoder
from muap_fast.backbones.families import Backbone, BackboneFamily, DualEncoderFamily
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.backbones.pretrained import is_path, read_pretrained
from muap_fast.config.base import format_flag
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.errors import BackboneError
from muap_fast.runtime.device_config import DeviceConfig

# By the setting that names the encoder.
ENCODER_HINTS = {
    "text_backbone": "It takes a text model's directory or hub id, such as sentence-transformers/all-MiniLM-L6-v2.",
    "image_backbone": "It takes an image model's directory or hub id, such as facebook/dinov2-small.",
    "backbone": (
        "With only one of --text-backbone and --image-backbone, it supplies the other tower, and must be a dual "
        "encoder such as a SigLIP or CLIP."
    ),
}


class EncoderLocation(NamedTuple):
    name: str  # a directory or a hub id
    setting: str  # that gave `name`, as in `BackboneIdentity`
    revision: str | None = None


def list_encoder_locations(backbone_name: str, *encoder_names: str | None) -> list[EncoderLocation]:
    """`encoder_names` are the values of `ENCODER_SETTINGS`. `backbone_name` supplies the tower of one that is None."""
    return [
        EncoderLocation(name, setting) if name else EncoderLocation(backbone_name, "backbone")
        for name, setting in zip(encoder_names, ENCODER_SETTINGS, strict=True)
    ]


@contextmanager
def _translate_loading_errors(subject: str, hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub, safetensors and pickle each raise their own types.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BackboneError(f"can't load {subject}: {cause.rstrip('.')}. {hint}") from error


def _load_whole_checkpoint(name: str, revision: str | None, device_config: DeviceConfig) -> Backbone:
    def convert_checkpoint() -> Backbone:
        pretrained = read_pretrained(name, revision, BackboneFamily.registry)
        return BackboneFamily.registry[pretrained.model.config.model_type].convert(pretrained, device_config)

    return load_or_convert(Backbone, name, revision, device_config, convert_checkpoint)


def translate_backbone_errors(name: str) -> AbstractContextManager[None]:
    """Returns a context that raises BackboneError for any failure to read the files of the backbone `name`."""
    family_names = ", ".join(sorted(family.display_name for family in BackboneFamily.registry.values()))
    hint = (
        f"--backbone takes the directory or hub id of a supported model ({family_names}), "
        "such as google/siglip-base-patch16-224. Pass any other encoder as --text-backbone or --image-backbone."
    )
    return _translate_loading_errors(f"the backbone {name}", hint)


def load_backbone(name: str, revision: str | None, device_config: DeviceConfig) -> Backbone:
    with translate_backbone_errors(name):
        return _load_whole_checkpoint(name, revision, device_config)


def _load_encoder[E: (TextEncoder, ImageEncoder)](
    encoder_type: type[E],
    location: EncoderLocation,
    device_config: DeviceConfig,
    load_checkpoint: Callable[[Checkpoint, DeviceConfig], E],
) -> E:
    """A dual encoder of a registered family supplies one tower. Any other checkpoint goes to `load_checkpoint`."""
    name, setting, revision = location
    with _translate_loading_errors(f"{format_flag(setting)} {name}", ENCODER_HINTS[setting]):
        checkpoint = Checkpoint.from_location(name, revision)
        family = BackboneFamily.registry.get(checkpoint.model_type)
        if isinstance(family, DualEncoderFamily):
            encoder = encoder_type.from_backbone(_load_whole_checkpoint(name, checkpoint.revision, device_config))
        elif family is not None:
            raise ValueError(f"it is a {family.display_name}, which has no separate tower for each modality")
        elif setting == "backbone":
            raise ValueError(f"it is a {checkpoint.model_type} model")
        else:
            convert = partial(load_checkpoint, checkpoint, device_config)
            encoder = load_or_convert(encoder_type, name, checkpoint.revision, device_config, convert)
    return replace(encoder, identity=replace(encoder.identity, setting=setting))


def load_encoder_pair(locations: Sequence[EncoderLocation], device_config: DeviceConfig) -> Backbone:
    """`locations` are those of the text encoder and the image encoder. Both towers of one model yield that model."""
    text_location, image_location = locations
    text = _load_encoder(TextEncoder, text_location, device_config, load_text_encoder)
    image = _load_encoder(ImageEncoder, image_location, device_config, load_image_encoder)
    if text.identity.fingerprint == image.identity.fingerprint:
        del text, image
        return load_backbone(text_location.name, text_location.revision, device_config)
    return join_encoders(text, image)


def _resolve_name(name: str) -> str:
    return str(Path(name).expanduser().resolve()) if is_path(name) else name


def _has_location(identity: object, name: str, revision: str | None) -> bool:
    return isinstance(identity, BackboneIdentity) and identity.name == name and revision in (None, identity.revision)


class BackboneCache:
    """Keeps the most recently loaded backbone for the next run in this process."""

    def __init__(self) -> None:
        self._backbone: Backbone | None = None
        self._device_and_dtype: tuple[torch.device, torch.dtype] | None = None
        self._backbone_with_image_encoder: Backbone | None = None

    def load_backbone(self, name: str, device_config: DeviceConfig, revision: str | None = None) -> Backbone:
        name = _resolve_name(name)
        device_and_dtype = device_config.device, device_config.dtype
        if (
            self._backbone is None
            or self._device_and_dtype != device_and_dtype
            or not _has_location(self._backbone.identity, name, revision)
        ):
            self._backbone = self._backbone_with_image_encoder = None  # Free their memory first.
            self._backbone = load_backbone(name, revision, device_config)
            self._device_and_dtype = device_and_dtype
        return self._backbone

    def load_encoder_pair(self, locations: Sequence[EncoderLocation], device_config: DeviceConfig) -> Backbone:
        locations = [location._replace(name=_resolve_name(location.name)) for location in locations]
        device_and_dtype = device_config.device, device_config.dtype
        encoders = self._backbone.identity.encoders if self._backbone else ()
        is_cached = bool(encoders) and all(
            _has_location(encoder, name, revision) and encoder.setting == setting
            for encoder, (name, setting, revision) in zip(encoders, locations, strict=True)
        )
        if self._backbone is None or self._device_and_dtype != device_and_dtype or not is_cached:
            self._backbone = self._backbone_with_image_encoder = None  # Free their memory first.
            self._backbone = load_encoder_pair(locations, device_config)
            self._device_and_dtype = device_and_dtype
        return self._backbone

    def attach_image_encoder(self, name: str, revision: str | None = None) -> Backbone:
        """Returns the last backbone with the image encoder `name`, which its family has selected."""
        assert self._backbone is not None
        name = _resolve_name(name)
        backbone = self._backbone_with_image_encoder
        if backbone is None or not _has_location(backbone.identity.regions, name, revision):
            hint = "--resnet takes a ResNet's directory or hub id, and a run with --region-features needs none."
            with _translate_loading_errors(f"the ResNet {name}", hint):
                backbone = self._backbone.family.attach_image_encoder(self._backbone, name, revision)
            self._backbone_with_image_encoder = backbone
        return backbone
