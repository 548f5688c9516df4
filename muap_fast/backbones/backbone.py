"""A frozen pretrained model in the engine's form, and the base class of the families that produce one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenizers import Tokenizer
from torch import Tensor

from muap_fast.backbones.embedders import ImageEmbedder, TextEmbedder
from muap_fast.backbones.frozen_embedders import FrozenTextEmbedder
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.backbones.pretrained import PretrainedModel
from muap_fast.backbones.tower import Tower
from muap_fast.config.images import ImageOptions
from muap_fast.config.model import ModelOptions
from muap_fast.errors import ConfigError
from muap_fast.modalities.modality import Modality
from muap_fast.runtime.device_config import DeviceConfig


@dataclass(frozen=True)
class Backbone:
    family: "BackboneFamily"
    identity: BackboneIdentity
    tokenizer: Tokenizer
    text_embedder: TextEmbedder | FrozenTextEmbedder
    image_embedder: ImageEmbedder
    towers: tuple[Tower, ...]  # Each modality feeds one of them.
    pooler: Mapping[str, Tensor] | None = None  # the `weight` and `bias` of a pretrained pooler, which the head trains

    @property
    def hidden_size(self) -> int:
        """The size of a prompt token. The towers of a pair read its columns side by side, and others share them."""
        prompt_sizes = [tower.prompt_size for tower in self.towers]
        return sum(prompt_sizes) if self.is_pair else max(prompt_sizes)

    @property
    def is_pair(self) -> bool:
        """Whether the towers come from two checkpoints, so that their outputs are in unrelated spaces."""
        return bool(self.identity.encoders)

    @property
    def is_cacheable(self) -> bool:
        """Whether every hidden state depends on one text or one image alone, and so can be cached for that item."""
        return all(tower.is_unimodal for tower in self.towers)

    @property
    def max_text_length(self) -> int | None:
        """The largest valid `max_text_len`, or None if there is no limit."""
        return None if self.family.interpolates_text_positions else self.text_embedder.max_length

    def get_tower(self, modality: Modality) -> Tower:
        (tower,) = (tower for tower in self.towers if modality in tower.modalities)
        return tower

    def get_defaults(self, options: ModelOptions) -> dict[str, Any]:
        """Returns the settings for which this backbone overrides the data set's recipe."""
        return self.family.get_defaults(self, options)

    def validate_settings(self, options: ModelOptions, dropout: float | None = None) -> None:
        """Raises ConfigError for a setting that this backbone cannot honor."""
        image_options = ImageOptions(resize=options.resize, placeholder=options.placeholder)
        if image_options != ImageOptions() and not self.family.supports_image_options:
            raise ConfigError(
                f"--resize and --placeholder have no effect on a {self.family.display_name}, "
                "which preprocesses images in one way only"
            )
        self.family.validate_settings(self, options, dropout)
        length, limit = options.max_text_len, self.max_text_length
        if length is None or limit is None:
            return
        if self.tokenizer.padding is not None and length != limit:
            raise ConfigError(f"--max-text-len must be {limit} for this backbone, not {length}")
        if length > limit:
            raise ConfigError(f"--max-text-len must be at most {limit} for this backbone, not {length}")


class BackboneFamily:
    """Converts the checkpoints of one transformers architecture.

    `class Mine(BackboneFamily, model_type="mine")` registers the family, and `--backbone` then accepts checkpoints
    whose config.json has that `model_type`. Only `convert` must be overridden.
    """

    registry: ClassVar[dict[str, "BackboneFamily"]] = {}  # by model_type

    display_name: ClassVar[str]  # in messages. The default is the class's name.
    supports_image_options: ClassVar[bool] = False  # whether --resize and --placeholder apply
    interpolates_text_positions: ClassVar[bool] = False  # whether --max-text-len may exceed the pretrained positions
    reads_image_processor: ClassVar[bool] = True  # whether a checkpoint needs its preprocessor_config.json
    # Whether `conversion_cache` can store its backbones. They must depend only on the checkpoint's own files.
    is_plain_data: ClassVar[bool] = False

    def __init_subclass__(cls, model_type: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "display_name" not in vars(cls):
            cls.display_name = cls.__name__
        if model_type is not None:
            cls.registry[model_type] = cls()

    def convert(self, pretrained: PretrainedModel, device_config: DeviceConfig) -> Backbone:
        """Raises ValueError, with a message that completes "can't load the backbone: ", if it is unsupported."""
        raise NotImplementedError

    def get_defaults(self, backbone: Backbone, options: ModelOptions) -> dict[str, Any]:
        """Returns default settings by name. They override the data set's recipe, and the user's override them."""
        return {}

    def validate_settings(self, backbone: Backbone, options: ModelOptions, dropout: float | None) -> None:
        """Raises ConfigError for a setting that the family does not support."""

    def get_fallback_tokenizer(self, config: Any) -> str | None:
        """Returns the hub id of the tokenizer for a checkpoint with this `config` that has no tokenizer files."""
        return None

    def select_image_encoder(self, requested_name: str | None, has_region_features: bool) -> str | None:
        """Returns the name of a second pretrained model that must encode the images first, if one is needed.

        `requested_name` is the value of --resnet.
        """
        if requested_name:
            raise ConfigError(f"--resnet has no effect on this backbone: a {self.display_name} reads pixels")
        return None

    def attach_image_encoder(self, backbone: Backbone, name: str, revision: str | None) -> Backbone:
        """Returns a copy of `backbone` that reads images through the model that `select_image_encoder` named."""
        raise NotImplementedError
