"""The schema of `adapter.json`. The file may be untrusted, so every key that the schema lacks is refused."""

from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from huggingface_hub.utils import validate_repo_id
from pydantic import Field, NonNegativeInt, StringConstraints, ValidationError, create_model, field_validator

from muap_fast.artifacts.decisions_schema import DecisionsEntry
from muap_fast.artifacts.extras_schema import ExtrasEntry
from muap_fast.artifacts.validation import MAX_QUOTED_LENGTH, describe_validation_error
from muap_fast.backbones.identity import BackboneIdentity, combine_identities
from muap_fast.config.base import StoredModel
from muap_fast.config.data import DatasetOptions
from muap_fast.config.model import MAX_LABELS, METHOD_OPTIONS, ModelOptions
from muap_fast.config.signatures import MissingPattern
from muap_fast.data.overlap import TrainingSketch
from muap_fast.data.placeholder_images import PlaceholderImage
from muap_fast.errors import ArtifactError
from muap_fast.modalities.modality import ModalityName

MAX_VOCABULARY_COUNT = 4096
# The dataset settings that an adapter records. Those that select rows or open files stay under the user's control.
RECORDED_SETTINGS = [
    *("image_column", "text_column", "id_column", "label_column", "split_column"),
    *("label_separator", "label_spelling", "unlabelled", "plots", "class_names"),
    *("reader_version", "literal_texts", "split_values", "blank_labels", "uncertain_labels"),
    *("keep_labels", "repeated_image"),
]
_SHA256_PATTERN = r"^[0-9a-f]{64}$"


class _PretrainedEntry(StoredModel):
    name: str = Field(max_length=4096)  # a hub id, a path inside the adapter's directory, or an absolute path
    revision: str | None = Field(pattern=r"^[0-9a-f]{40}$")
    fingerprint: str = Field(pattern=_SHA256_PATTERN)

    @field_validator("name")
    @classmethod
    def _require_hub_id_or_path(cls, name: str) -> str:
        if ".." in PurePosixPath(name).parts or "\0" in name:
            raise ValueError("it can't lead out of the adapter's directory")
        if not name.startswith(("./", "/")):
            try:
                validate_repo_id(name)
            except ValueError:
                raise ValueError("it must be a hub id, or a directory that starts with ./") from None
        return name


class _ImageEncoderEntry(_PretrainedEntry):
    setting: Literal["backbone", "image_backbone"] = "backbone"
    tokenizer: str | None = Field(default=None, pattern=_SHA256_PATTERN)


class BackboneEntry(_PretrainedEntry):
    """With `image_encoder`, the other keys describe the text encoder."""

    setting: Literal["backbone", "text_backbone"] = "backbone"
    image_encoder: _ImageEncoderEntry | None = None
    tokenizer: str | None = Field(default=None, pattern=_SHA256_PATTERN)
    regions: _PretrainedEntry | Literal["files"] | None = None

    def to_identity(self) -> BackboneIdentity:
        regions = self.regions
        identity = BackboneIdentity(
            name=self.name,
            revision=self.revision,
            fingerprint=self.fingerprint,
            tokenizer=self.tokenizer,
            regions=BackboneIdentity(**regions.model_dump()) if isinstance(regions, _PretrainedEntry) else regions,
            setting=self.setting,
        )
        if self.image_encoder is None:
            return identity
        return combine_identities(identity, BackboneIdentity(**self.image_encoder.model_dump()))


class _ScoringEntry(StoredModel):
    """The keys of `data` that aren't in RECORDED_SETTINGS."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    drawn_by_tables: bool = False  # The missing cases came from --missing-tables.
    has_withheld_modality: bool = False  # The training files had the untrained modality, and --missing removed it.
    has_namesake_images: bool = False  # Without the run's --image-dir, its tables' paths resolve to other files.
    min_peak_value: int = Field(default=0, ge=0, lt=2**32)  # A 16-bit image below it has a lower depth than training.
    rare_classes: list[str] = Field(default=[], max_length=MAX_LABELS)  # in training. They are scored apart.
    missing: MissingPattern = "none"
    missing_rate: float | None = Field(default=None, ge=0, le=1)


_RECORDED_FIELDS: dict[str, Any] = {
    name: (DatasetOptions.model_fields[name].annotation, DatasetOptions.model_fields[name])
    for name in RECORDED_SETTINGS
}
DataEntry = create_model("DataEntry", __base__=_ScoringEntry, **_RECORDED_FIELDS)


class VocabularyEntry(StoredModel):
    term_count: NonNegativeInt


VocabularyName = Annotated[str, StringConstraints(min_length=1, max_length=1024)]


class VocabularyIndex(StoredModel):
    """The optional key that lists the vocabularies in `adapter.safetensors`."""

    vocabularies: dict[VocabularyName, VocabularyEntry] = Field(default={}, max_length=MAX_VOCABULARY_COUNT)


class AdapterMetadata(VocabularyIndex):
    """The keys of the file, except the model's settings, which `ModelOptions` validates."""

    format_version: int
    labels: list[str] = Field(min_length=1, max_length=MAX_LABELS)
    multilabel: bool
    modalities: list[ModalityName] = Field(min_length=1, max_length=2)
    backbone: BackboneEntry
    data: DataEntry  # type: ignore[valid-type]
    migrated: list[str] = Field(default=[], max_length=100)
    placeholder_images: list[PlaceholderImage] = Field(default=[], max_length=1000)
    trained_on: TrainingSketch | None = None
    decisions: DecisionsEntry = Field(default_factory=DecisionsEntry)
    extras: ExtrasEntry = Field(default_factory=ExtrasEntry)

    def model_post_init(self, context: Any) -> None:
        self.decisions.require_matching_labels(len(self.labels), self.multilabel)

    @field_validator("labels")
    @classmethod
    def _require_unique_labels(cls, labels: list[str]) -> list[str]:
        ((label, count),) = Counter(labels).most_common(1)
        if count > 1:
            raise ValueError(f"{label[:MAX_QUOTED_LENGTH]!r} is given twice")
        return labels


def _validate_model_options(settings: dict[str, Any]) -> ModelOptions:
    """Requires every setting of the method in `settings`, since a default might differ from the trained value."""
    options_class = METHOD_OPTIONS.get(str(settings.get("method")), ModelOptions)
    # Training resolves every built-in setting to a value. Only a setting of a custom method may be null.
    is_built_in = options_class.__module__.startswith("muap_fast.")
    non_null_names = (options_class if is_built_in else ModelOptions).model_fields
    for name in options_class.model_fields:
        if name not in settings or (settings[name] is None and name in non_null_names):
            raise ArtifactError(f"it lacks {name!r}")
    validated = ModelOptions.validate_individually(settings)
    return ModelOptions(**{name: validated[name] for name in options_class.model_fields})


def validate_adapter_json(content: dict[str, Any]) -> tuple[AdapterMetadata, ModelOptions]:
    """Validates `content`, which is in the current format. The caller adds the file's path to an error's message."""
    settings = {name: content[name] for name in ModelOptions.get_setting_owners() if name in content}
    try:
        metadata = AdapterMetadata.model_validate({key: value for key, value in content.items() if key not in settings})
    except ValidationError as error:
        raise ArtifactError(describe_validation_error(error)) from error
    return metadata, _validate_model_options(settings)
