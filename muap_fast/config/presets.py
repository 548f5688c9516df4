"""The tables of default settings that `resolve.py` applies. Imports nothing heavy."""

from typing import Any

DEFAULT_BACKBONE = "google/siglip-base-patch16-224"  # for custom data
MULTILINGUAL_BACKBONE = "google/siglip2-base-patch16-224"  # for custom data whose texts are not in English
PAPER_BACKBONE = "dandelin/vilt-b32-mlm"  # for the benchmarks, and for settings that only ViLT supports
ENCODER_SETTINGS = ("text_backbone", "image_backbone")  # in the order of the towers
DEFAULT_RESNET = "microsoft/resnet-50"
DEFAULT_MISSING_RATE = 0.7
AUTHORS_NORM_EPSILON = 1e-6  # with --prompt-init authors
DEFAULT_WEIGHT_DECAY = 0.02
# For a setting that nothing else sets. It is then saved as None.
IMPLICIT_DEFAULTS: dict[str, Any] = {
    "label_smoothing": 0.0,
    "classifier_lr_scale": 1.0,
    "weight_decay": DEFAULT_WEIGHT_DECAY,
    "lr_decay": "linear",
}

_BENCHMARK_RECIPE = {
    "lr": 1e-2,
    "batch_size": 256,
    "epochs": 20,
    "missing": "both",
    "validations": 5,
    "backbone_dropout": 0.1,
    "shuffle": "uniform",
}
_CUSTOM_DATA_RECIPE = {
    "lr": 1e-3,
    "batch_size": 32,
    "epochs": 20,
    "missing": "auto",
    "validations": 1,
    "backbone_dropout": 0.0,
    "shuffle": "balanced",
}
# By benchmark name, with the papers' settings. None is for any other data.
RECIPES: dict[str | None, dict[str, Any]] = {
    "hateful_memes": _BENCHMARK_RECIPE | {"max_text_len": 128},
    "food101": _BENCHMARK_RECIPE | {"max_text_len": 512},
    "mmimdb": _BENCHMARK_RECIPE | {"max_text_len": 1024},
    None: _CUSTOM_DATA_RECIPE,
}
# What the authors of DCP and of MoRA use on every benchmark, and then MoRA's settings for each.
CLIP_BENCHMARK_RECIPE: dict[str, Any] = {
    "backbone": "openai/clip-vit-base-patch16",
    "lr": 1e-2,
    "classifier_lr_scale": 1.0,
    "batch_size": 256,
    "epochs": 20,
    "label_smoothing": 0.0,
    "shuffle": "uniform",
    "start_from_probe": False,
}
MORA_RECIPES: dict[str, dict[str, Any]] = {
    "mmimdb": {"mora_targets": "query,key", "mora_rank": 4, "mora_alpha": 0.001},
    "food101": {"mora_targets": "query,value", "mora_rank": 4, "mora_alpha": 0.01},
    "hateful_memes": {"mora_targets": "key,value", "mora_rank": 8, "mora_alpha": 0.1}
    | {"epochs": 5, "batch_size": 16, "weight_decay": 0.1},
}
# These are on by default, except for the benchmarks.
CUSTOM_DATA_SWITCHES = ("score_missing", "calibrate", "fit_thresholds", "baselines")
DEMO_DEFAULTS: dict[str, Any] = {"lr": 3e-3, "epochs": 12, "missing": "both", "prompt_length": 4}
