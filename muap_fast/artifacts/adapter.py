"""An adapter: tensors in `adapter.safetensors`, and their metadata in `adapter.json`. Neither is a pickle."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import snapshot_download
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from muap_fast.artifacts.adapter_schema import AdapterMetadata, VocabularyIndex, validate_adapter_json
from muap_fast.artifacts.backbone_location import get_portable_name, locate_backbone, record_backbone_path
from muap_fast.artifacts.format_version import FORMAT_VERSION, require_known_format
from muap_fast.artifacts.migrations.adapter import migrate_adapter
from muap_fast.artifacts.validation import MAX_QUOTED_LENGTH, describe_validation_error
from muap_fast.artifacts.vocabularies import decode_vocabularies, encode_vocabularies
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.backbones.pretrained import is_path
from muap_fast.config.model import ModelOptions
from muap_fast.data.dataset import Labels
from muap_fast.data.extra_schema import NO_EXTRAS, ExtraSchema
from muap_fast.data.overlap import TrainingSketch
from muap_fast.data.placeholder_images import PlaceholderImage
from muap_fast.data.untrained_modalities import MODALITY_NAMES
from muap_fast.errors import ArtifactError, ConfigError, MuapError
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.modalities.image.conversion import PER_IMAGE_BITS
from muap_fast.modalities.modality import ModalityName
from muap_fast.model.methods import get_method_class
from muap_fast.model.model import Model
from muap_fast.storage.files import read_bytes, read_json_object, write_json
from muap_fast.storage.outputs import write_output
from muap_fast.storage.run_files import ADAPTER, ADAPTER_TENSORS

MAX_TENSOR_BYTES = 2**31


@dataclass(frozen=True)
class Adapter:
    options: ModelOptions
    labels: Labels
    backbone: BackboneIdentity
    data: dict[str, Any]  # how the run read and scored its data, which gives the defaults of `predict` and `evaluate`
    tensors: dict[str, Tensor]
    # Fitted lists of distinct terms by name, such as TF-IDF terms or the categories of a column.
    vocabularies: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    sha256: str | None = None  # of the `adapter.safetensors` that it was loaded from
    directory: Path | None = None  # that it was loaded from
    trained_on: TrainingSketch | None = None  # None if the training samples are unknown
    migrated_names: tuple[str, ...] = ()  # the settings whose values a migration supplied, which no new run inherits
    modalities: tuple[ModalityName, ...] = MODALITY_NAMES  # that it was trained on
    placeholder_images: tuple[PlaceholderImage, ...] = ()  # images that count as missing
    decisions: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the fitted fields of `decision_rule`
    extra_schema: ExtraSchema = field(default=NO_EXTRAS, repr=False)  # of the modalities beyond text and image

    @property
    def decision_rule(self) -> DecisionRule:
        return DecisionRule(self.labels.names, self.labels.multilabel, **self.decisions)

    @classmethod
    def from_model(cls, model: Model, data: dict[str, Any], image_bits: int = PER_IMAGE_BITS) -> "Adapter":
        """Copies the tensors of `model`. `image_bits` is the fitted depth, which the model's options may override."""
        options = model.options
        if options.image_bits is None:
            options = options.replace(image_bits=image_bits)
        return cls(
            options,
            model.labels,
            model.backbone.identity,
            data,
            model.trainables.copy_tensors(),
            vocabularies=model.trainables.head.get_vocabularies(),
            extra_schema=model.trainables.head.extra_schema,
        )

    def save(self, directory: Path) -> None:
        """Writes both files into `directory`, and records the paths of local pretrained models in the cache."""
        tensors = self.tensors | encode_vocabularies(self.vocabularies)
        content = self._to_json(directory)
        with write_output(directory / ADAPTER_TENSORS, "train") as partial_path:
            partial_path.write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))
        with write_output(directory / ADAPTER, "train") as partial_path:
            write_json(partial_path, content)
        for identity in self.backbone.encoders or [self.backbone]:
            record_backbone_path(identity)
        if isinstance(self.backbone.regions, BackboneIdentity):
            record_backbone_path(self.backbone.regions)

    def _to_json(self, directory: Path) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "labels": self.labels.names,
            "multilabel": self.labels.multilabel,
            "modalities": self.modalities,
            **self.options.to_flat_dict(),
            "backbone": _serialize_identity(self.backbone, directory),
            "data": self.data,
            **_serialize_vocabulary_index(self.vocabularies),
            **({"decisions": self.decisions} if self.decisions else {}),
            **({"extras": self.extra_schema.to_json()} if self.extra_schema else {}),
            "migrated": self.migrated_names,
            "placeholder_images": [image.model_dump() for image in self.placeholder_images],
            "trained_on": self.trained_on.model_dump(exclude_defaults=True) if self.trained_on else None,
        }

    def require_same_region_source(self, from_files: bool) -> None:
        """Raises if the adapter has regions, and `from_files` differs from how training obtained them."""
        if not self.backbone.regions:
            return
        if self.backbone.regions == "files" and not from_files:
            raise ConfigError("the adapter was trained on region features: pass --region-features")
        if self.backbone.regions != "files" and from_files:
            raise ConfigError("the adapter was trained on a ResNet's grid: leave out --region-features")

    def find_backbone(self) -> tuple[str, str | None]:
        """Returns the backbone's hub id or directory, and its hub revision."""
        return self.find_pretrained_model(self.backbone, "backbone")

    def find_resnet(self) -> tuple[str, str | None] | None:
        """Like `find_backbone`, for the ResNet that computed the regions. Returns None without one."""
        if not isinstance(self.backbone.regions, BackboneIdentity):
            return None
        return self.find_pretrained_model(self.backbone.regions, "resnet")

    def find_pretrained_model(self, identity: BackboneIdentity, setting: str) -> tuple[str, str | None]:
        if self.directory is None:
            return identity.name, identity.revision
        return locate_backbone(identity, self.directory, setting), identity.revision


def _serialize_identity(identity: BackboneIdentity, directory: Path) -> dict[str, Any]:
    """Returns the entry for `identity` in the `adapter.json` in `directory`, without keys that its family lacks."""
    if identity.encoders:
        text_entry, image_entry = (
            _serialize_identity(encoder, directory) | {"setting": encoder.setting} for encoder in identity.encoders
        )
        return text_entry | {"image_encoder": image_entry}
    entry: dict[str, Any] = {
        "name": get_portable_name(identity, directory),
        "revision": identity.revision,
        "fingerprint": identity.fingerprint,
    }
    if identity.tokenizer:
        entry["tokenizer"] = identity.tokenizer
    if isinstance(identity.regions, BackboneIdentity):
        entry["regions"] = _serialize_identity(identity.regions, directory)
    elif identity.regions:
        entry["regions"] = identity.regions
    return entry


def _serialize_vocabulary_index(vocabularies: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """Returns no key for empty `vocabularies`, so that every release that reads this format can load the adapter."""
    if not vocabularies:
        return {}
    index = {"vocabularies": {name: {"term_count": len(terms)} for name, terms in vocabularies.items()}}
    try:
        VocabularyIndex.model_validate(index)
    except ValidationError as error:
        raise ArtifactError(f"can't store the adapter's {describe_validation_error(error)}") from error
    return index


def _fetch_directory(name: str) -> Path:
    """Returns the directory `name`, or downloads the adapter with that hub id."""
    if is_path(name):
        return Path(name).expanduser()
    try:
        return Path(snapshot_download(name, allow_patterns=[ADAPTER, ADAPTER_TENSORS]))
    except Exception as error:  # The hub's client raises many unrelated types.
        cause = str(error).strip().partition("\n")[0]
        raise ArtifactError(f"{name} is not a local directory, and the hub didn't serve it: {cause}") from error


def _read_metadata(path: Path) -> tuple[AdapterMetadata, ModelOptions]:
    content = read_json_object(path)
    require_known_format(content.get("format_version"), path)
    if isinstance(method := content.get("method"), str):
        get_method_class(method)  # The method's class declares which settings the file holds, so it is imported first.
    try:
        return validate_adapter_json(migrate_adapter(content))
    except MuapError as error:
        raise ArtifactError(f"{path} is corrupt: {error}") from error


def _parse_tensors(
    content: bytes, metadata: AdapterMetadata, path: Path
) -> tuple[dict[str, tuple[str, ...]], dict[str, Tensor]]:
    """Returns the vocabularies and the weights in `content`, which was read from `path`."""
    term_counts = {name: entry.term_count for name, entry in metadata.vocabularies.items()}
    try:
        vocabularies, tensors = decode_vocabularies(safetensors.torch.load(content), term_counts)
        for name, tensor in tensors.items():
            if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
                raise ArtifactError(f"{name[:MAX_QUOTED_LENGTH]!r} must hold finite floating-point numbers")
    except ArtifactError as error:
        raise ArtifactError(f"{path} is corrupt: {error}") from error
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:  # The last three are for unusual dtypes.
        raise ArtifactError(f"can't read {path}: {error}") from error
    return vocabularies, tensors


def load_adapter(name: str) -> Adapter:
    """Loads, migrates and validates an adapter of any format. `name` is a run directory or a hub id."""
    directory = _fetch_directory(name)
    for file_name in (ADAPTER, ADAPTER_TENSORS):
        if not (directory / file_name).is_file():
            raise ArtifactError(f"{name} has no {file_name}: pass the directory of a finished run")
    metadata, options = _read_metadata(directory / ADAPTER)
    tensor_bytes = read_bytes(directory / ADAPTER_TENSORS, MAX_TENSOR_BYTES)
    vocabularies, tensors = _parse_tensors(tensor_bytes, metadata, directory / ADAPTER_TENSORS)
    return Adapter(
        options=options,
        labels=Labels(tuple(metadata.labels), metadata.multilabel),
        backbone=metadata.backbone.to_identity(),
        data=metadata.model_dump(exclude_unset=True)["data"],
        tensors=tensors,
        vocabularies=vocabularies,
        sha256=hashlib.sha256(tensor_bytes).hexdigest(),
        directory=directory,
        trained_on=metadata.trained_on,
        migrated_names=tuple(metadata.migrated),
        modalities=tuple(metadata.modalities),
        placeholder_images=tuple(metadata.placeholder_images),
        extra_schema=ExtraSchema.from_json(metadata.extras.model_dump()),
        decisions=metadata.decisions.model_dump(exclude_defaults=True),
    )
