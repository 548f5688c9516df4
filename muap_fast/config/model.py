"""The settings of the model and of each method.

The built-in methods declare theirs here, because `muap --help` must not import torch.
"""

from typing import Any, Literal, Self, get_args

from pydantic import field_validator, model_validator
from pydantic.fields import FieldInfo

from muap_fast.config.base import TYPE_NAMES, Options, define_option, format_flag, get_value_type
from muap_fast.config.images import ImageOptions
from muap_fast.config.presets import CLIP_BENCHMARK_RECIPE, MORA_RECIPES
from muap_fast.errors import ConfigError, MethodError

DEFAULT_METHOD = "muap"
MAX_LABELS = 100_000
# The Linears of a transformer layer: those of the attention, and then those of the MLP.
Projection = Literal["query", "key", "value", "output", "up", "down"]
PROJECTIONS: tuple[Projection, ...] = get_args(Projection)
# While these are unset, `to_flat_dict` has None for them, so that the backbone can decide. A method sees numbers.
BACKBONE_DEFAULTED_SETTINGS = ("prompt_length", "prompt_layers", "first_prompt_layer")


class InapplicableSettingError(ConfigError):
    """A valid setting that the selected method does not have. A sweep skips such a run."""


class ModelOptions(ImageOptions):
    """Model.

    The adapter records all of these settings. A method declares its own in a subclass, and
    `ModelOptions(method=...)` returns an instance of that subclass.
    """

    method: str = define_option(
        DEFAULT_METHOD,
        "how the backbone is adapted: auto, lora, mora, dcp, muap, muap-lora, mpvr, ma, probe, or a custom method. It "
        "is auto for custom data on SigLIP or CLIP, unless a setting of MuAP is set",
    )
    prompt_length: int = define_option(16, "tokens in each prompt (8 on SigLIP and CLIP)", ge=1, le=256)
    prompt_layers: int = define_option(6, "number of layers that get prompts (3 on SigLIP and CLIP)", ge=1, le=128)
    first_prompt_layer: int = define_option(
        0, "first layer with prompts, from the end if negative (SigLIP and CLIP use their last layers)", ge=-128, le=127
    )
    prompt_init: Literal["normal", "authors"] = define_option(
        "normal", "N(0, 0.02), or the authors' zeros with a row of ones, under their LayerNorm epsilon"
    )
    norm_epsilon: float | None = define_option(
        None, "the encoder's LayerNorm epsilon (default: the backbone's; 1e-6 with --prompt-init authors)", ge=1e-30
    )
    max_text_len: int | None = define_option(
        None, "maximum number of tokens in a text (default: fitted to the data)", ge=2, le=4096
    )

    def __new__(cls, /, **values: Any) -> "ModelOptions":
        options_class = METHOD_OPTIONS.get(str(values.get("method", DEFAULT_METHOD)), UndeclaredOptions)
        return super().__new__(options_class if cls is ModelOptions else cls)

    def __init__(self, /, **values: Any) -> None:
        """Accepts another method's setting only at its default, where it changes nothing."""
        values = {
            name: value
            for name, value in values.items()
            if value is not None or name not in BACKBONE_DEFAULTED_SETTINGS
        }
        super().__init__(**values)
        foreign_values = {name: value for name, value in values.items() if name not in self.get_direct_fields()}
        for name, value in self.validate_individually(foreign_values).items():
            fields = get_method_settings()[name]
            if all(value != field.default for field in fields.values()):
                methods = ", ".join(fields)
                raise InapplicableSettingError(
                    f"{format_flag(name)} {value} has no effect with --method {self.method}: it is for {methods}"
                )

    @classmethod
    def get_setting_owners(cls) -> dict[str, list[type[Options]]]:
        owners: dict[str, list[type[Options]]] = {}
        for options in (cls, *METHOD_OPTIONS.values()):
            for name in options.get_direct_fields():
                owners.setdefault(name, []).append(options)
        return owners

    def to_flat_dict(self) -> dict[str, Any]:
        """Includes the settings of MuAP and MPVR under any method, as stored files do."""
        defaults = {name: field.default for name, field in UndeclaredOptions.get_direct_fields().items()}
        unset = [name for name in BACKBONE_DEFAULTED_SETTINGS if name not in self.model_fields_set]
        return (
            defaults | super().to_flat_dict() | {name: None for name in unset if getattr(self, name) == defaults[name]}
        )

    def get_training_defaults(self) -> dict[str, Any]:
        """Returns the method's default settings by name. They override those of the backbone and the data set."""
        return {}

    def get_benchmark_defaults(self, benchmark: str) -> dict[str, Any]:
        """Returns the method's recipe for `benchmark`, a key of `RECIPES`. It overrides `get_training_defaults`."""
        return {}

    def list_settings_to_search(self) -> list[str]:
        """Returns the settings whose values training must choose on the validation split."""
        return []

    def get_probe_options(self) -> "ModelOptions":
        """Returns the settings of a model that adapts nothing, and whose features suit this method's head."""
        settings = {name: value for name, value in self.to_flat_dict().items() if name in ModelOptions.model_fields}
        return ModelOptions(**settings | {"method": "probe"})

    def get_image_options(self) -> ImageOptions:
        return ImageOptions.from_known_settings(self.to_flat_dict())


class MuapOptions(ModelOptions):
    fusion: Literal["head", "cross"] = define_option(
        "head", "head adds MuAP's text and image prompts, and cross concatenates them"
    )


class MpvrOptions(ModelOptions):
    level: Literal["input", "attention"] = define_option(
        "input", "whether MPVR's prompts are input tokens, or attention keys and values"
    )


class ProbeOptions(ModelOptions):
    pass


class MaOptions(ModelOptions):
    fusion_layer: int | None = define_option(
        None, "the first layer, from 0, in which text and image attend to each other (default: searched)", ge=0, le=127
    )

    def list_settings_to_search(self) -> list[str]:
        return ["fusion_layer"] if self.fusion_layer is None else []


def _normalize_projections(value: str, choices: tuple[Projection, ...]) -> str:
    """Sorts the comma-separated names in `value`, so that equal sets of projections are equal settings."""
    names = {name.strip() for name in value.split(",")}
    if unknown_names := sorted(names.difference(choices)):
        raise ValueError(f"{unknown_names[0][:40]!r} is not one of {', '.join(choices)}")
    return ",".join(name for name in choices if name in names)


class LoraOptions(ModelOptions):
    lora_rank: int = define_option(16, "rank of each LoRA update", ge=1, le=256)
    lora_alpha: float = define_option(16.0, "each LoRA update is scaled by this over the rank", ge=1e-6)
    lora_layers: int | None = define_option(
        None,
        "number of final layers of each tower that LoRA adapts; the depth or more is all (default: 3)",
        ge=0,
        le=128,
    )
    lora_targets: str = define_option(
        ",".join(PROJECTIONS), f"comma-separated projections that LoRA adapts, from {', '.join(PROJECTIONS)}"
    )

    @field_validator("lora_targets")
    @classmethod
    def _normalize_targets(cls, value: str) -> str:
        return _normalize_projections(value, PROJECTIONS)

    @model_validator(mode="after")
    def _require_an_adapted_layer(self) -> Self:
        """A subclass for another method may accept 0."""
        if self.lora_layers == 0 and self.method in ("lora", "muap-lora"):
            alternative = "probe" if self.method == "lora" else "muap"
            raise ConfigError(
                f"--lora-layers must be at least 1 with --method {self.method}: for no LoRA, use --method {alternative}"
            )
        return self

    @property
    def lora_layer_count(self) -> int:
        return self.get_training_defaults()["lora_layers"] if self.lora_layers is None else self.lora_layers

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def list_lora_targets(self) -> list[Projection]:
        return [projection for projection in PROJECTIONS if projection in self.lora_targets.split(",")]

    def get_training_defaults(self) -> dict[str, Any]:
        return {"lr": 1e-3, "classifier_lr_scale": 3.0, "lora_layers": 3}


class MuapLoraOptions(LoraOptions, MuapOptions):
    pass


class AutoOptions(LoraOptions):
    preset: Literal["fast", "balanced"] = define_option(
        "balanced", "with --method auto, fast fits only the heads on cached features, and balanced also tries LoRA"
    )

    def get_training_defaults(self) -> dict[str, Any]:
        defaults = super().get_training_defaults()
        return defaults | {"lora_layers": 0} if self.preset == "fast" else defaults

    def get_probe_options(self) -> "ModelOptions":
        return self.replace(lora_layers=0)


class TwoTowerOptions(ModelOptions):
    """What MoRA and DCP share."""

    start_from_probe: bool | None = define_option(
        None,
        "MoRA and DCP use the probe's head and start from its fit, instead of their authors' random head (default: on, "
        "except for the benchmarks)",
    )

    def get_training_defaults(self) -> dict[str, Any]:
        return {"start_from_probe": True, "lr": 1e-2, "epochs": 5 if self.start_from_probe is False else 2}

    def get_benchmark_defaults(self, benchmark: str) -> dict[str, Any]:
        return CLIP_BENCHMARK_RECIPE


class MoraOptions(TwoTowerOptions):
    mora_rank: int | None = define_option(None, "rank of MoRA's updates (default: 4, or the benchmark's)", ge=1, le=256)
    mora_alpha: float | None = define_option(None, "scale of MoRA's updates (default: 1e-4, or the benchmark's)", ge=0)
    mora_targets: str | None = define_option(
        None, "projections that MoRA adapts, from query, key, value (default: query,value, or the benchmark's)"
    )
    mora_layers: int = define_option(2, "number of final layers of each tower that MoRA adapts", ge=1, le=128)
    mora_dropout: float = define_option(0.1, "dropout probability on the input of MoRA's projections", ge=0, le=0.9)

    @field_validator("mora_targets")
    @classmethod
    def _normalize_targets(cls, value: str | None) -> str | None:
        return None if value is None else _normalize_projections(value, ("query", "key", "value"))

    def get_training_defaults(self) -> dict[str, Any]:
        updates = {"mora_rank": 4, "mora_alpha": 1e-4, "mora_targets": "query,value"}
        return super().get_training_defaults() | updates | {"lr_decay": "cosine"}

    def get_benchmark_defaults(self, benchmark: str) -> dict[str, Any]:
        return super().get_benchmark_defaults(benchmark) | MORA_RECIPES[benchmark]


class DcpOptions(TwoTowerOptions):
    def get_training_defaults(self) -> dict[str, Any]:
        return super().get_training_defaults() | {"prompt_length": 12, "prompt_layers": 6, "first_prompt_layer": 0}


class UndeclaredOptions(MpvrOptions, MuapOptions):
    """A method that declares no settings may read MuAP's and MPVR's."""


METHOD_OPTIONS: dict[str, type[ModelOptions]] = {
    "muap": MuapOptions,
    "mpvr": MpvrOptions,
    "probe": ProbeOptions,
    "ma": MaOptions,
    "auto": AutoOptions,
    "lora": LoraOptions,
    "muap-lora": MuapLoraOptions,
    "mora": MoraOptions,
    "dcp": DcpOptions,
}


def get_method_fields(method: str) -> dict[str, FieldInfo]:
    """Returns the fields that `method` declares in addition to those of `ModelOptions`."""
    options = METHOD_OPTIONS.get(method, UndeclaredOptions)
    fields = {} if options is UndeclaredOptions else options.model_fields
    return {name: field for name, field in fields.items() if name not in ModelOptions.model_fields}


def get_method_settings() -> dict[str, dict[str, FieldInfo]]:
    """Returns, for each setting that any method declares, its field by method name."""
    settings: dict[str, dict[str, FieldInfo]] = {}
    for method in METHOD_OPTIONS:
        for name, field in get_method_fields(method).items():
            settings.setdefault(name, {})[method] = field
    return settings


def register_options(method: str, options: type[ModelOptions]) -> None:
    """Raises MethodError for a setting that cannot be a flag. Methods may share a setting if its type is the same."""
    if ModelOptions not in getattr(options, "__mro__", ())[1:]:
        raise MethodError(f"the Options of the method {method} must be a subclass of ModelOptions")
    for name, field in options.model_fields.items():
        setting = f"the setting {name} of the method {method}"
        value_type, choices = get_value_type(field)
        if field.is_required() or field.default_factory or field.validation_alias:
            raise MethodError(f"{setting} needs a default value, and can't have an alias or a default_factory")
        if hasattr(ModelOptions, name):
            raise MethodError(f"{setting} has a built-in name: rename it")
        if value_type not in TYPE_NAMES or not all(isinstance(choice, str) for choice in choices):
            raise MethodError(f"{setting} must be an int, float, str, bool or Literal of strings, with or without None")
        for other, other_options in METHOD_OPTIONS.items():
            if other != method and get_value_type(other_options.model_fields.get(name, field))[0] is not value_type:
                raise MethodError(f"{setting} has another type than {format_flag(name)} has for {other}: rename it")
    METHOD_OPTIONS[method] = options
