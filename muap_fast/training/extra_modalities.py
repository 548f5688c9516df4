"""Checks that a run's method and backbone support its extra modalities, and resolves the settings that they affect."""

from muap_fast.backbones.backbone import Backbone
from muap_fast.config.data import get_column_names
from muap_fast.config.model import AutoOptions, InapplicableSettingError
from muap_fast.config.training import TrainOptions
from muap_fast.data.extra_schema import ExtraSchema
from muap_fast.data.missing import require_pattern_modality
from muap_fast.errors import ConfigError, MethodError
from muap_fast.modalities.modality import MODALITIES, Modality, list_extra_modalities
from muap_fast.model.methods import PromptMethod, get_method_class
from muap_fast.model.methods.auto import supports_auto
from muap_fast.model.model import Model

_FLAGS = "--feature-column or a repeated --image-column"


def _list_modalities(options: TrainOptions) -> tuple[Modality, ...]:
    extra_image_columns = get_column_names(options.dataset.image_column)[1:]
    return MODALITIES + list_extra_modalities(bool(options.dataset.feature_column), len(extra_image_columns))


def _require_method_support(method: str, modalities: tuple[Modality, ...]) -> None:
    if len(modalities) > (limit := get_method_class(method).max_modalities):
        alternatives = [name for name, other in PromptMethod.registry.items() if other.max_modalities > limit]
        raise InapplicableSettingError(
            f"--method {method} takes {limit} modalities, and {_FLAGS} makes them {len(modalities)} "
            f"({', '.join(modality.name for modality in modalities)}): use --method {' or '.join(sorted(alternatives))}"
        )


def resolve_extra_modalities(options: TrainOptions) -> TrainOptions:
    """Returns `options` with a method that fits only a head, if the data has extra modalities. Reads no file."""
    modalities = _list_modalities(options)
    for pattern in (options.missing.missing, options.missing.test_missing):
        require_pattern_modality(pattern, modalities)
    if not options.dataset.has_extra_modalities:
        return options
    if options.dataset.source is None:
        raise ConfigError(f"{_FLAGS} needs --data")
    for flag, adapter in (("--init-from", options.schedule.init_from), ("--lora-from", options.schedule.lora_from)):
        if adapter:
            raise ConfigError(f"{flag} supports only a text and one image, not {_FLAGS}: train a new adapter")
    if options.invocation.has_default_method:
        options = options.replace(method="auto", has_default_method=False)
    _require_method_support(options.model.method, modalities)
    if not isinstance(options.model, AutoOptions):
        return options
    if options.model.lora_layers:
        raise InapplicableSettingError(f"LoRA takes 2 modalities, not {_FLAGS}: pass --lora-layers 0")
    return options.replace(lora_layers=0)


def add_extra_modalities(model: Model, schema: ExtraSchema) -> None:
    """Extends the head of the untrained `model`. No optimizer step reads extra modalities, so it must need none."""
    if schema and (model.encoder.is_adapted or not model.starts_from_probe):
        raise MethodError(
            f"the method {model.options.method} has max_modalities above {len(MODALITIES)}, so it must leave the "
            "towers frozen and have a ProbeHead"
        )
    model.trainables.head.add_extra_modalities(schema)


def require_backbone_support(options: TrainOptions, backbone: Backbone) -> None:
    """Raises ConfigError if the data has extra modalities, and `backbone` lacks a tower for each of text and image."""
    if options.dataset.has_extra_modalities and not supports_auto(backbone):
        raise ConfigError(
            f"{_FLAGS} needs a dual encoder, such as SigLIP or CLIP, and this backbone is a "
            f"{backbone.family.display_name}: choose another --backbone"
        )
