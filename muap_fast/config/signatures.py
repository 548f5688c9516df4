"""The keywords of `muap_fast.train`, `load` and `evaluate`, for editors and type checkers.

A type checker can't derive these from the Options classes, which hold the defaults, limits and descriptions. A test
keeps the two equal. This module imports only the standard library, so that `import muap_fast` stays fast.
"""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

PathArgument = str | os.PathLike[str]
DataArgument = PathArgument | Any  # a path, or a table in memory such as a DataFrame or a list of dicts
MissingPattern = Literal[
    "auto", "none", "text", "image", "both", "any", "features", "image2", "image3", "image4", "image5", "image6"
]


class ModelKeywords(TypedDict, total=False):
    backbone: PathArgument | None
    text_backbone: PathArgument | None
    image_backbone: PathArgument | None
    resnet: PathArgument | None
    decoder: Literal["auto", "dali", "pillow"]
    image_bits: int | None
    precision: Literal["fp32", "bf16", "fp16"] | None
    kernels: Literal["auto", "triton", "torch"]
    row_budget: int | None
    graphs: bool


class LoadKeywords(ModelKeywords, total=False):
    device: str | None


class DatasetKeywords(TypedDict, total=False):
    data: DataArgument
    train: DataArgument
    val: DataArgument
    test: DataArgument
    image_column: str | Sequence[str] | None
    image_dir: PathArgument | None
    region_features: PathArgument | None
    text_column: str | Sequence[str] | None
    feature_column: str | Sequence[str] | None
    id_column: str | None
    literal_texts: bool
    check_quotes: bool
    check_files: bool
    on_bad_rows: Literal["stop", "skip", "missing"]
    label_column: str | Sequence[str] | None
    split_column: str | None
    split_values: str | None
    group_column: str | None
    repeated_image: Literal["auto", "missing", "keep"]
    task: Literal["multiclass", "multilabel"] | None
    label_separator: str
    label_spelling: Literal["check", "merge", "keep"]
    unlabelled: str | None
    keep_labels: str | None
    blank_labels: Literal["auto", "negative", "missing"]
    uncertain_labels: Literal["negative", "positive"]
    score_unseen_labels: bool
    plots: Literal["longest", "all"]
    missing_tables: PathArgument | None
    cache: bool


class EvaluateKeywords(LoadKeywords, DatasetKeywords, total=False):
    split: Literal["test", "val", "train"]
    seed: int | None
    resamples: int
    check_overlap: bool
    target_precision: float | None
    min_confidence: float | None


class AuditKeywords(ModelKeywords, DatasetKeywords, total=False):
    all_rows: bool


class TrainKeywords(ModelKeywords, DatasetKeywords, total=False):
    # Images
    resize: Literal["square", "aspect"]
    placeholder: Literal["white", "drop"]
    background: Literal["auto", "white"]
    # Model
    method: str
    prompt_length: int | None
    prompt_layers: int | None
    first_prompt_layer: int | None
    prompt_init: Literal["normal", "authors"]
    norm_epsilon: float | None
    max_text_len: int | None
    # Settings of the built-in methods
    fusion: Literal["head", "cross"]
    level: Literal["input", "attention"]
    fusion_layer: int | None
    lora_rank: int
    lora_alpha: float
    lora_layers: int | None
    lora_targets: str
    preset: Literal["fast", "balanced"]
    start_from_probe: bool | None
    mora_rank: int | None
    mora_alpha: float | None
    mora_targets: str | None
    mora_layers: int
    mora_dropout: float
    # Missing modalities
    missing: MissingPattern | None
    missing_rate: float | None
    test_missing: MissingPattern | None
    test_missing_rate: float | None
    # Optimization
    epochs: int | None
    batch_size: int | None
    lr: float | None
    classifier_lr_scale: float | None
    label_smoothing: float | None
    weight_decay: float | None
    lr_decay: Literal["linear", "cosine"] | None
    init_from: PathArgument | None
    keep_classes: bool
    lora_from: PathArgument | None
    augment: Literal["none", "crop", "crop-flip"]
    class_weight: Literal["none", "balanced"]
    seed: int
    backbone_dropout: float | None
    shuffle: Literal["balanced", "uniform"] | None
    val_fraction: float
    validations: int | None
    phase_steps: int
    text_step: bool
    image_step: bool
    alignment_steps: int
    kl_text: float
    kl_image: float
    optimizer: Literal["torch", "apex"]
    fp8_backward: bool
    # Selection and scoring
    metric: Literal["accuracy", "auroc", "f1_macro", "loss"] | None
    score_missing: bool | None
    calibrate: bool | None
    fit_thresholds: bool | None
    target_precision: float | None
    baselines: bool | None
    ignore_untrained: bool
    probe_fallback: bool
    # Invocation
    output: PathArgument | None
    config: PathArgument | None
    resume: bool
    max_steps: int | None
    checkpoint_seconds: float
    profile: bool
    report_to: str | Sequence[str] | None
