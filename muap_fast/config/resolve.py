"""The only module that decides the value of an unset setting. Its functions are pure. Imports nothing heavy.

A setting takes its value from the first of these sources that has one:

1. the user's flags or keywords, called overrides;
2. stored settings: the run's with --resume, the file of --config, or the adapter's with --init-from;
3. the demo's defaults, if there is no data;
4. the method's defaults, and then the backbone family's;
5. the recipe of the benchmark, or of custom data (`presets.py`);
6. what is measured on the data, the backbone and the device.

Sources 1 to 3 are merged as dicts before anything is loaded. `resolve_config` then applies 4 to 6.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from muap_fast.config.base import format_flag
from muap_fast.config.changes import describe_changes, find_changed_settings, find_conflicting_overrides
from muap_fast.config.compute import Precision
from muap_fast.config.data import (
    PATTERNS_WITHOUT_RATE,
    SOURCE_SETTINGS,
    SPLIT_NAMES,
    MissingOptions,
    MissingSpec,
    build_unused_rate_error,
)
from muap_fast.config.model import (
    BACKBONE_DEFAULTED_SETTINGS,
    DEFAULT_METHOD,
    ModelOptions,
    get_method_fields,
    get_method_settings,
)
from muap_fast.config.presets import (
    AUTHORS_NORM_EPSILON,
    CUSTOM_DATA_SWITCHES,
    DEFAULT_BACKBONE,
    DEFAULT_MISSING_RATE,
    DEMO_DEFAULTS,
    ENCODER_SETTINGS,
    IMPLICIT_DEFAULTS,
    PAPER_BACKBONE,
    RECIPES,
)
from muap_fast.config.resolved import TrainConfig
from muap_fast.config.signatures import MissingPattern
from muap_fast.config.training import MUAP_PHASE_SETTINGS, TrainOptions
from muap_fast.errors import ConfigError

_MUAP_SETTINGS = (*BACKBONE_DEFAULTED_SETTINGS, *MUAP_PHASE_SETTINGS, "prompt_init", "fp8_backward")
_PROBE_INPUT_SETTINGS = ("resize", "placeholder", "max_text_len", "norm_epsilon")  # what a probe's head depends on


@dataclass(frozen=True)
class DatasetMetadata:
    benchmark: str | None
    primary_metric: str
    is_binary: bool  # two classes, and one label per sample
    has_class_names: bool  # whether the labels were a Hugging Face ClassLabel, read as names
    text_length: int | None  # the `max_text_len` that suits the training texts, if `needs_text_length`


@dataclass(frozen=True)
class BackboneMetadata:
    name: str
    is_demo: bool  # whether it is the backbone that the run generated in its own directory
    family_defaults: Mapping[str, Any]
    norm_epsilon: float
    max_text_length: int | None  # None if there is no limit


# Overrides and stored settings


def resolve_probe_fallback(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Disables the fallback to the probe if `settings` name a method, by `method` or by one of its settings."""
    method_names = ("method", *get_method_settings(), *MUAP_PHASE_SETTINGS)
    if any(settings.get(name) is not None for name in method_names):
        return {"probe_fallback": False, **settings}
    return dict(settings)


def _selects_muap(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(name) is not None for name in (*get_method_fields(DEFAULT_METHOD), *_MUAP_SETTINGS))


def _resolve_unnamed_method(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without `method`, a setting of `auto` selects that, and a setting of MuAP leaves MuAP selected.

    With neither, the choice waits for `resolve_default_method`, which knows the data and the backbone.
    """
    set_names = {name for name, value in settings.items() if value is not None}
    if "method" in set_names or _selects_muap(settings):
        return dict(settings)
    if set_names & {*get_method_fields("auto"), "lora_from"}:
        return {**settings, "method": "auto"}
    # `probe_fallback` chooses between MuAP and the probe, so it too selects MuAP.
    return {**settings, "has_default_method": "probe_fallback" not in set_names}


def build_options(settings: Mapping[str, Any]) -> TrainOptions:
    """Validates a new run's `settings` in combination, under the method that they name or imply."""
    return TrainOptions(**_resolve_unnamed_method(settings))


def _find_stale_missing_settings(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], changed: set[str]
) -> set[str]:
    """Returns the stored patterns and rates that must be resolved again. `changed` names the overrides that differ."""
    stale = set()
    training_names = {"missing", "missing_rate"}
    if changed & training_names and all(stored.get(name) == stored.get(f"test_{name}") for name in training_names):
        stale |= {"test_missing", "test_missing_rate"}  # They followed training, and continue to.
    for pattern_name in ("missing", "test_missing"):
        rate_name = f"{pattern_name}_rate"
        if overrides.get(pattern_name) in PATTERNS_WITHOUT_RATE:
            stale.add(rate_name)
        if rate_name in changed and stored.get(pattern_name) in PATTERNS_WITHOUT_RATE:
            stale.add(pattern_name)
    return stale


def merge_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the `stored` settings of --config with `overrides`, and unsets what was derived from a changed setting."""
    if stored.get("method") == "auto" and overrides.get("method") is None and _selects_muap(overrides):
        overrides = {**overrides, "method": DEFAULT_METHOD}
    changed = {change.name for change in find_changed_settings({"method": DEFAULT_METHOD, **stored}, overrides)}
    stale = _find_stale_missing_settings(stored, overrides, changed)
    if changed & {"prompt_init", "backbone", *ENCODER_SETTINGS}:
        stale.add("norm_epsilon")
    if "text_backbone" in changed:
        stale.add("max_text_len")
    if all({**stored, **overrides}.get(name) for name in ENCODER_SETTINGS):  # Together they replace --backbone.
        stale.update(ENCODER_SETTINGS if overrides.get("backbone") else ["backbone"])
    if "prompt_layers" in changed and stored.get("first_prompt_layer") == -(stored.get("prompt_layers") or 0):
        stale.add("first_prompt_layer")  # The prompts were in the last layers, and stay there.
    if "data" in changed:
        stale.update([*SPLIT_NAMES, "image_dir", "region_features"])
    if overrides.get("resnet") or overrides.get("region_features"):  # Each of the two excludes the other.
        stale.update(["resnet", "region_features"])
    if changed.intersection(SOURCE_SETTINGS):
        stale.add("class_names")
    if "preset" in changed:
        stale.add("lora_layers")
    if "method" in changed:
        stale.update(get_method_settings())
    return {name: value for name, value in stored.items() if name not in stale} | dict(overrides)


def merge_resumed_settings(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merges a run's `stored` settings with `overrides` for --resume. Nothing is derived anew, and None is ignored."""
    return dict(stored) | {name: value for name, value in overrides.items() if value is not None}


def merge_adapter_settings(
    overrides: Mapping[str, Any], model_settings: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Merges `overrides` with the settings of the adapter of --init-from.

    `overrides` may replace the adapter's `defaults`, but must not contradict its `model_settings`.
    """
    if model_settings["method"] == "probe" and overrides.get("method") not in (None, "probe"):
        # A probe has no prompts, so its head can initialize another method.
        model_settings = {name: model_settings[name] for name in _PROBE_INPUT_SETTINGS}
    elif model_settings["method"] == "auto" and model_settings["lora_layers"] == 0:
        # `auto` selected the frozen towers, so the new run may try LoRA again, or another method.
        if overrides.get("method") == "auto" or (overrides.get("method") is None and not _selects_muap(overrides)):
            lora_defaults = {name: model_settings[name] for name in get_method_fields("auto") if name != "lora_layers"}
            defaults = {**defaults, **lora_defaults, "method": "auto"}
        model_settings = {name: model_settings[name] for name in _PROBE_INPUT_SETTINGS}
    if conflicts := find_conflicting_overrides(model_settings, overrides):
        raise ConfigError(
            f"can't start from {overrides['init_from']} with another model: {describe_changes(conflicts)}. "
            "Omit those settings"
        )
    return {**defaults, **overrides, **model_settings}


def apply_demo_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the demo's defaults if `settings` name no data."""
    has_data = any(settings.get(name) for name in SOURCE_SETTINGS)
    return dict(settings) if has_data else DEMO_DEFAULTS | dict(settings)


# Missing patterns


def _resolve_pattern_and_rate(
    pattern: MissingPattern | None, rate: float | None, default_pattern: MissingPattern, default_rate: float | None
) -> tuple[MissingPattern, float | None]:
    """A rate without a pattern selects `both` if `default_pattern` takes no rate."""
    if pattern is None:
        pattern = "both" if rate is not None and default_pattern in PATTERNS_WITHOUT_RATE else default_pattern
    if rate is None and pattern not in PATTERNS_WITHOUT_RATE:
        rate = DEFAULT_MISSING_RATE if default_rate is None else default_rate
    return pattern, rate


def _resolve_missing(options: MissingOptions, default_pattern: MissingPattern) -> dict[str, Any]:
    """Training falls back to `default_pattern`, and the test split falls back to training."""
    pattern, rate = _resolve_pattern_and_rate(options.missing, options.missing_rate, default_pattern, None)
    test_pattern, test_rate = _resolve_pattern_and_rate(options.test_missing, options.test_missing_rate, pattern, rate)
    return {"missing": pattern, "missing_rate": rate, "test_missing": test_pattern, "test_missing_rate": test_rate}


def _validate_list(name: str, values: Sequence[Any]) -> list[Any]:
    if any(value is None for value in values):
        raise ConfigError(f"a list for {format_flag(name)} can't hold None")
    return [MissingOptions.validate_individually({name: value})[name] for value in values]


def expand_missing_specs(
    patterns: Sequence[Any], rates: Sequence[Any], defaults: Mapping[str, Any]
) -> list[MissingSpec]:
    """Returns each of `patterns` at each of `rates`, for evaluation.

    An empty list falls back to `missing` or `missing_rate` in `defaults`, as the test split falls back to training.
    """
    patterns = _validate_list("missing", patterns)
    rates = sorted(_validate_list("missing_rate", rates))
    if any(rates) and patterns and set(patterns) <= set(PATTERNS_WITHOUT_RATE):
        raise build_unused_rate_error("missing")
    specs = []
    for requested_pattern in patterns or [None]:
        for requested_rate in rates or [None]:
            pattern, rate = _resolve_pattern_and_rate(
                requested_pattern, requested_rate, defaults.get("missing", "none"), defaults.get("missing_rate")
            )
            if pattern in PATTERNS_WITHOUT_RATE or rate is None:
                specs.append(MissingSpec("none", 0.0))
            else:
                specs.append(MissingSpec(pattern, rate))
    return list(dict.fromkeys(specs))


# Defaults that depend on the data and the backbone


def needs_paper_backbone(options: ModelOptions) -> bool:
    """Returns whether `options` has a setting that only ViLT supports."""
    default_options = ModelOptions()
    has_image_options = (options.resize, options.placeholder) != (default_options.resize, default_options.placeholder)
    return has_image_options or options.method == "ma"


def resolve_backbone_name(options: TrainOptions, benchmark: str | None) -> str:
    if options.backbone and options.encoder_count == len(ENCODER_SETTINGS):
        raise ConfigError("--backbone has no effect with both --text-backbone and --image-backbone: omit one")
    if options.backbone or options.encoder_count:
        return options.backbone or DEFAULT_BACKBONE
    if benchmark and (name := options.model.get_benchmark_defaults(benchmark).get("backbone")):
        return name
    return PAPER_BACKBONE if benchmark or needs_paper_backbone(options.model) else DEFAULT_BACKBONE


def resolve_default_method(options: TrainOptions, benchmark: str | None, supports_auto: bool) -> TrainOptions:
    """Selects `auto` for custom data if the user selected no method. `supports_auto` describes the backbone."""
    if options.invocation.has_default_method and supports_auto and benchmark is None:
        return options.replace(method="auto", has_default_method=False)
    return options


def _select_unset(options: TrainOptions, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `defaults` of the settings that are None in `options`."""
    settings = options.to_flat_dict()
    return {name: value for name, value in defaults.items() if settings.get(name) is None}


def apply_recipe(
    options: TrainOptions, benchmark: str | None, family_defaults: Mapping[str, Any] | None = None
) -> TrainOptions:
    """Fills unset settings from `family_defaults`, and then from the recipe of `benchmark` (None for custom data)."""
    defaults = {name: ModelOptions.model_fields[name].default for name in BACKBONE_DEFAULTED_SETTINGS}
    defaults |= RECIPES[benchmark]
    defaults |= dict.fromkeys(CUSTOM_DATA_SWITCHES, benchmark is None)
    if options.model.prompt_init == "authors":
        defaults["norm_epsilon"] = AUTHORS_NORM_EPSILON
    defaults |= family_defaults or {}
    defaults |= options.model.get_training_defaults()
    if benchmark:
        defaults |= options.model.get_benchmark_defaults(benchmark)
        defaults.pop("backbone", None)  # `resolve_backbone_name` has used it, unless the user chose the encoders.
    defaults |= _resolve_missing(options.missing, defaults["missing"])
    return options.replace(**_select_unset(options, defaults))


def needs_text_length(options: TrainOptions, benchmark: str | None, backbone: BackboneMetadata) -> bool:
    """Whether `max_text_len` depends on the training texts, which must then be tokenized before `resolve_config`."""
    return apply_recipe(options, benchmark, backbone.family_defaults).model.max_text_len is None


def _get_default_metric(options: TrainOptions, data: DatasetMetadata) -> str:
    """Accuracy would select against the rare classes that balanced weights are meant to help."""
    if options.schedule.class_weight == "balanced" and data.primary_metric == "accuracy":
        return "f1_macro"
    return data.primary_metric


def resolve_config(
    options: TrainOptions, data: DatasetMetadata, backbone: BackboneMetadata, precision: Precision
) -> TrainConfig:
    """Gives every setting of `options` its final value. `precision` is the one that was selected for the device."""
    if options.scoring.metric == "auroc" and not data.is_binary:
        raise ConfigError("--metric auroc needs two classes and one label a sample: choose accuracy, f1_macro or loss")
    options = apply_recipe(options, data.benchmark, backbone.family_defaults)
    measured_defaults = {
        "class_names": data.has_class_names,
        "max_text_len": data.text_length,
        "norm_epsilon": backbone.norm_epsilon,
    }
    # These are saved as None, so that a run that is repeated with other data or another backbone gets its own.
    implicit_defaults = _select_unset(options, {"metric": _get_default_metric(options, data)} | IMPLICIT_DEFAULTS)
    if backbone.is_demo or options.encoder_count == len(ENCODER_SETTINGS):
        implicit_defaults["backbone"] = backbone.name

    settings = options.to_flat_dict() | _select_unset(options, measured_defaults) | implicit_defaults
    settings |= {"backbone": backbone.name, "precision": precision}
    if backbone.max_text_length is not None:  # Only a default can exceed the limit: the backbone validated the user's.
        settings["max_text_len"] = min(settings["max_text_len"], backbone.max_text_length)
    return TrainConfig(implicit_defaults.keys(), **settings)
