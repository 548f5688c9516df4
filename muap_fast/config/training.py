"""The settings of a training run as the user typed them. None means unset: see `resolve.py`. Imports nothing heavy."""

import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from muap_fast.config.base import Options, define_option, format_flag
from muap_fast.config.compute import ComputeOptions
from muap_fast.config.data import SOURCE_SETTINGS, DatasetOptions, MissingOptions
from muap_fast.config.model import (
    DEFAULT_METHOD,
    METHOD_OPTIONS,
    InapplicableSettingError,
    LoraOptions,
    ModelOptions,
    get_method_settings,
)
from muap_fast.config.presets import (
    DEFAULT_BACKBONE,
    DEFAULT_RESNET,
    ENCODER_SETTINGS,
    MULTILINGUAL_BACKBONE,
    PAPER_BACKBONE,
)
from muap_fast.errors import ConfigError, MethodError

# Runs that differ only in these settings count as the same run.
PERFORMANCE_SETTINGS = ("row_budget", "graphs", "kernels", "cache", "baselines")
TRACKER_NAMES = ("mlflow", "wandb")
MUAP_PHASE_SETTINGS = ("text_step", "image_step", "alignment_steps", "phase_steps", "kl_text", "kl_image")
# A method's setting can't have one of these names.
RESERVED_SETTING_NAMES = {
    *("help", "callbacks", "local_rank", "workers", "seeds", "estimate", "no_estimate", "dry_run"),  # other flags
    *("format_version", "labels", "multilabel", "trained_on", "vocabularies"),  # keys of adapter.json
    *("migrated", "modalities", "placeholder_images", "decisions", "extras"),  # keys of adapter.json
    *("score", "case", "stopped"),  # columns of the report
}


def _normalize_tracker_names(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = value if isinstance(value, list | tuple) else [value]
    for name in names:
        if name not in TRACKER_NAMES:
            raise ValueError(f"give {' or '.join(TRACKER_NAMES)}, not {reprlib.repr(name)}")
    return tuple(dict.fromkeys(names))


TrackerNames = Annotated[str | tuple[str, ...] | None, BeforeValidator(_normalize_tracker_names)]


class ScheduleOptions(Options):
    """Optimization."""

    epochs: int | None = define_option(None, "passes over the training split (default: 20; 2 on a dual encoder)", ge=1)
    batch_size: int | None = define_option(
        None, "samples per optimizer step, summed over all ranks (default: 32; 256 for the benchmarks)", ge=1
    )
    lr: float | None = define_option(
        None, "peak learning rate (default: 1e-3; 1e-2 for the benchmarks and on a dual encoder)", ge=0
    )
    classifier_lr_scale: float | None = define_option(
        None, "learning rate of the head, as a multiple of --lr (default: 1)", ge=0
    )
    label_smoothing: float | None = define_option(
        None, "label smoothing in the training loss (default: 0; 0.1 on a dual encoder)", ge=0, le=1
    )
    weight_decay: float | None = define_option(
        None, "AdamW's weight decay, on all but biases and LayerNorm weights (default: 0.02)", ge=0
    )
    lr_decay: Literal["linear", "cosine"] | None = define_option(
        None, "how the learning rate falls after its warm-up (default: linear; cosine with --method mora)"
    )
    init_from: str | None = define_option(
        None, "run directory or hub id of an adapter that gives the initial weights; its classes may differ"
    )
    keep_classes: bool = define_option(
        False, "with --init-from, keep the adapter's classes although the data lacks them, and fit only the new ones"
    )
    lora_from: str | None = define_option(
        None, "directory of a LoRA adapter in peft's format that gives the initial factors"
    )
    augment: Literal["none", "crop", "crop-flip"] = define_option(
        "none", "random resized crops of the training images, without or with horizontal flips"
    )
    class_weight: Literal["none", "balanced"] = define_option(
        "none", "class weights in the loss; balanced gives each class an equal total weight"
    )
    seed: int = define_option(
        0, "random seed of the initial weights, sample order, missing mask and dropout", ge=0, le=2**63 - 1
    )
    backbone_dropout: float | None = define_option(
        None, "dropout probability in the frozen backbone (default: 0; 0.1 for the benchmarks)", ge=0, le=0.9
    )
    shuffle: Literal["balanced", "uniform"] | None = define_option(
        None,
        "sample order; balanced spreads each class and missing case evenly over the batches "
        "(default: balanced; uniform for the benchmarks)",
    )
    val_fraction: float = define_option(
        0.1, "fraction of the training samples to hold out if there is no validation split", ge=0, le=0.99
    )
    validations: int | None = define_option(None, "validations per epoch (default: 1; 5 for the benchmarks)", ge=1)
    phase_steps: int = define_option(1, "optimizer steps in each phase of MuAP's cycle", ge=1)
    text_step: bool = define_option(True, "include MuAP's phase that trains only the text prompt")
    image_step: bool = define_option(True, "include MuAP's phase that trains only the image prompt")
    alignment_steps: int = define_option(3, "phases of MuAP's cycle that train both prompts", ge=0, le=10_000)
    kl_text: float = define_option(0.4, "weight of the KL term in MuAP's text phase", ge=0)
    kl_image: float = define_option(0.3, "weight of the KL term in MuAP's image phase", ge=0)
    optimizer: Literal["torch", "apex"] = define_option(
        "torch", "AdamW implementation: torch's fused one, or NVIDIA apex's FusedAdam"
    )
    fp8_backward: bool = define_option(
        False, "compute the backward pass's GEMMs in FP8; needs bf16 and a Hopper GPU or a later one"
    )

    @model_validator(mode="after")
    def _require_a_phase(self) -> Self:
        if not (self.text_step or self.image_step or self.alignment_steps):
            raise ConfigError("--no-text-step and --no-image-step with --alignment-steps 0 leave no phase")
        return self


class ScoringOptions(Options):
    """Model selection and scoring."""

    metric: Literal["accuracy", "auroc", "f1_macro", "loss"] | None = define_option(
        None,
        "validation metric that selects the best weights "
        "(default: the primary metric; f1_macro in place of accuracy with --class-weight balanced)",
    )
    score_missing: bool | None = define_option(
        None, "with --missing auto, also validate and test without each modality (default: on; off for the benchmarks)"
    )
    calibrate: bool | None = define_option(
        None, "fit a temperature on the validation split (default: on; off for the benchmarks)"
    )
    fit_thresholds: bool | None = define_option(
        None,
        "in a multi-label task, decide at thresholds for each class and case that are fitted on validation, not at 0.5 "
        "(default: on; off for the benchmarks)",
    )
    target_precision: float | None = define_option(
        None, "make the adapter abstain below the confidence at which validation reaches this precision", ge=0, le=1
    )
    baselines: bool | None = define_option(
        None, "also score the majority class, TF-IDF and a linear probe (default: on; off for the benchmarks)"
    )
    ignore_untrained: bool = define_option(
        True, "in scoring and prediction, ignore a modality that no training sample has"
    )
    probe_fallback: bool = define_option(
        True,
        "on a dual encoder, keep the linear probe if it validates better (default: on, unless a method is named)",
    )


class InvocationOptions(Options):
    """Output and resuming. These settings apply to one invocation, and are neither saved nor inherited."""

    output: str | None = define_option(None, "run directory (default: a new one under runs/)")
    config: str | None = define_option(None, "settings.json of a run to repeat; other flags override it")
    resume: bool = define_option(False, "continue from the run directory's checkpoint, with its settings")
    max_steps: int | None = define_option(
        None, "stop after this many optimizer steps, without changing the learning rate schedule", ge=0
    )
    checkpoint_seconds: float = define_option(120.0, "maximum time between checkpoints, in seconds", ge=0)
    profile: bool = define_option(False, "trace a few steps after warmup, for nsys and torch's profiler")
    report_to: TrackerNames = define_option(
        None, "experiment tracker, mlflow or wandb, that gets the settings and scores; repeat it for both"
    )
    has_default_method: bool = define_option(False, "internal: no setting selected a method, so the backbone decides")

    @property
    def tracker_names(self) -> tuple[str, ...]:
        return tuple(self.report_to or ())


class BackboneOptions(Options):
    """Backbone."""

    backbone: str | None = define_option(
        None,
        f"directory or hub id of a ViLT, SigLIP, CLIP or VisualBERT "
        f"(default: {DEFAULT_BACKBONE}; {MULTILINGUAL_BACKBONE} for texts that are not in English; "
        f"{PAPER_BACKBONE} for the benchmarks)",
    )
    text_backbone: str | None = define_option(
        None, "directory or hub id of any text encoder, such as a BERT (default: the text tower of --backbone)"
    )
    image_backbone: str | None = define_option(
        None, "directory or hub id of any image encoder, such as a DINOv2 (default: the image tower of --backbone)"
    )
    resnet: str | None = define_option(
        None, f"ResNet that computes VisualBERT's region features from the images (default: {DEFAULT_RESNET})"
    )


class TrainOptions(BackboneOptions):
    """All settings of a training run."""

    dataset: DatasetOptions
    model: ModelOptions
    missing: MissingOptions
    schedule: ScheduleOptions
    scoring: ScoringOptions
    compute: ComputeOptions
    invocation: InvocationOptions

    def __init__(self, /, **settings: Any) -> None:
        super().__init__(**settings)
        for name in ("output", "backbone", *ENCODER_SETTINGS, "init_from", "lora_from", *SOURCE_SETTINGS):
            if settings.get(name) == "":
                raise ConfigError(f"{format_flag(name)} can't be empty")
        if self.schedule.lora_from and not isinstance(self.model, LoraOptions):
            raise InapplicableSettingError(
                f"--lora-from has no effect with --method {self.model.method}: use --method lora"
            )
        if self.schedule.lora_from and self.schedule.init_from:
            raise ConfigError("--lora-from and --init-from both give initial weights: pass only one")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the values, because the class of a method's options may be local to a function."""
        return partial(TrainOptions, **self.to_flat_dict()), ()

    @classmethod
    def get_setting_owners(cls) -> dict[str, list[type[Options]]]:
        """Also rejects a method's setting that has a built-in name, which `register_options` can't know."""
        owners = super().get_setting_owners()
        built_in_names = RESERVED_SETTING_NAMES | cls.get_direct_fields().keys()
        for section in cls.get_sections().values():
            built_in_names |= section.model_fields.keys()
        for name, fields_by_method in get_method_settings().items():
            is_negated_flag = name.startswith("no_") and name.removeprefix("no_") in owners
            if name in built_in_names or is_negated_flag:
                raise MethodError(
                    f"the setting {name} of the method {min(fields_by_method)} has a built-in name: rename it"
                )
        return owners

    @classmethod
    def _require_known_names(cls, settings: Mapping[str, Any]) -> None:
        try:
            super()._require_known_names(settings)
        except ConfigError as error:
            method = str(settings.get("method", DEFAULT_METHOD))
            if method not in METHOD_OPTIONS:
                raise ConfigError(f"{error}; import the method {method!r} before using it") from None
            raise

    @property
    def encoder_count(self) -> int:
        """How many towers come from --text-backbone and --image-backbone, instead of from --backbone."""
        return sum(getattr(self, name) is not None for name in ENCODER_SETTINGS)

    def to_saved_dict(self) -> dict[str, Any]:
        """Returns the settings that `settings.json` stores."""
        settings = self.to_flat_dict()
        return {name: value for name, value in settings.items() if name not in InvocationOptions.model_fields}
