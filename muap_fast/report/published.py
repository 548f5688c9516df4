"""Scores that others published, in percent, and whether a run is comparable with them. None was measured here."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from muap_fast.config.data import MissingOptions, MissingSpec
from muap_fast.config.model import get_method_fields
from muap_fast.config.presets import CLIP_BENCHMARK_RECIPE, IMPLICIT_DEFAULTS, PAPER_BACKBONE
from muap_fast.config.resolve import apply_recipe
from muap_fast.config.training import MUAP_PHASE_SETTINGS, TrainOptions
from muap_fast.report.paths import redact_directories

BENCHMARK_TITLES = {"mmimdb": "MM-IMDb", "food101": "Food-101", "hateful_memes": "Hateful Memes"}
METHOD_TITLES = {"muap": "MuAP", "mpvr": "MPVR", "probe": "Probe", "ma": "Ma et al."}
# MM-IMDb counts movies, and Hateful Memes counts test_seen.
TEST_SAMPLE_COUNTS = {"mmimdb": 7_799, "food101": 22_716, "hateful_memes": 1_000}

# The settings of the paper's methods.
PROBE = {"method": "probe"}
MPVR_INPUT = {"method": "mpvr"}
MPVR_ATTENTION = {"method": "mpvr", "level": "attention"}
VISUALBERT = {"method": "probe", "backbone": "a VisualBERT"}
MA = {"method": "ma"}
MUAP_HEAD = {"fusion": "head"}
MUAP_CROSS = {"fusion": "cross"}

TABLE_1_COLUMNS = (PROBE, MPVR_INPUT, MPVR_ATTENTION, VISUALBERT, MA, MUAP_HEAD, MUAP_CROSS)
TABLE_1 = {  # by benchmark and missing pattern
    ("mmimdb", "image"): (37.61, 46.30, 44.74, 38.63, 46.63, 47.21, 46.73),
    ("mmimdb", "both"): (36.30, 42.41, 41.56, 37.23, 41.28, 42.57, 43.92),
    ("mmimdb", "text"): (34.71, 39.19, 38.13, 36.41, 38.65, 41.37, 39.88),
    ("food101", "image"): (76.93, 86.09, 85.89, 77.41, 86.38, 86.90, 86.59),
    ("food101", "both"): (69.03, 77.49, 77.55, 71.06, 78.58, 77.87, 78.95),
    ("food101", "text"): (66.29, 73.85, 72.47, 67.78, 73.41, 74.61, 74.60),
    ("hateful_memes", "image"): (61.74, 62.34, 63.30, 61.98, 63.56, 65.09, 66.83),
    ("hateful_memes", "both"): (62.83, 63.53, 62.56, 63.05, 64.41, 64.76, 62.68),
    ("hateful_memes", "text"): (60.83, 61.01, 61.77, 60.89, 60.96, 62.08, 61.26),
}
TABLES_2_AND_4: tuple[tuple[dict[str, Any], float, float], ...] = (  # ablation, head fusion, cross fusion
    ({"text_step": False, "image_step": False}, 63.47, 66.46),
    ({"text_step": False}, 63.65, 64.88),
    ({"image_step": False}, 64.64, 64.56),
    ({"kl_text": 0, "kl_image": 0}, 64.57, 65.28),
)
TABLE_3_COLUMNS = (PROBE, MPVR_INPUT, MUAP_HEAD, MUAP_CROSS)
TABLE_3 = {  # by test_missing_rate
    0.7: (55.56, 60.02, 57.95, 58.39),
    0.5: (59.63, 61.98, 68.18, 62.39),
    0.3: (65.47, 67.80, 68.17, 64.85),
    0.1: (66.37, 67.36, 69.79, 69.65),
}
TABLE_5_KL_TEXT = (0.4, 0.5, 0.6, 0.7)
TABLE_5 = {  # by kl_image
    0.3: (65.09, 64.44, 65.50, 66.01),
    0.4: (64.88, 63.90, 64.31, 64.06),
    0.5: (64.29, 65.04, 64.40, 63.35),
    0.6: (64.08, 64.11, 64.03, 63.55),
}
FIGURE_PROMPT_LENGTHS = (4, 8, 12, 16, 20, 24)
FIGURES_4_AND_7 = {  # by figure, fusion and missing pattern
    ("Figure 4", "head", "image"): (64.58, 61.75, 64.59, 65.09, 65.01, 63.95),
    ("Figure 4", "head", "text"): (61.36, 62.62, 62.72, 62.08, 61.42, 61.44),
    ("Figure 4", "head", "both"): (63.27, 63.00, 63.99, 63.76, 60.81, 61.47),
    ("Figure 7", "cross", "image"): (65.92, 63.80, 65.51, 66.83, 64.65, 64.16),
    ("Figure 7", "cross", "text"): (60.10, 59.05, 60.46, 61.26, 59.03, 58.93),
    ("Figure 7", "cross", "both"): (62.19, 62.70, 61.24, 62.68, 61.02, 62.44),
}

# Second-hand: these come from notes on the papers of DCP and MoRA, and were not checked against the papers. All are on
# CLIP ViT-B/16, trained and tested under SECOND_HAND_MISSING. The probe stands for their row without adaptation.
SECOND_HAND_SOURCE = "the papers of DCP and MoRA"
SECOND_HAND_MISSING = MissingSpec("both", 0.7)
SECOND_HAND_SCORES = {  # by method and benchmark
    "probe": {"mmimdb": 46.41, "food101": 74.65, "hateful_memes": 61.52},
    "dcp": {"mmimdb": 51.42, "food101": 81.87, "hateful_memes": 66.08},
    "lora": {"mmimdb": 51.35, "food101": 82.14, "hateful_memes": 67.97},
    "mora": {"mmimdb": 52.97, "food101": 83.77, "hateful_memes": 70.15},
}
METHODS_WITH_RECIPES = ("dcp", "mora")  # of those

PROMPT_METHODS = ("muap", "mpvr")
PLACEMENT_SETTINGS = ("prompt_length", "prompt_layers", "first_prompt_layer")
# The settings that identify an experiment, in addition to those that its method declares.
EXPERIMENT_SETTINGS = {
    "muap": (*PLACEMENT_SETTINGS, *MUAP_PHASE_SETTINGS),
    "mpvr": PLACEMENT_SETTINGS,
    "probe": (),
    "ma": (),
}
# The settings that must have the paper's values for a run to be a reproduction.
PROTOCOL_SETTINGS = (
    *("lr", "batch_size", "epochs", "backbone_dropout"),
    *("max_text_len", "resize", "placeholder", "norm_epsilon", "shuffle"),
)
VILT_ONLY_SETTINGS = ("backbone_dropout", "norm_epsilon")


@dataclass(frozen=True)
class PublishedScore:
    value: float
    source: str  # the paper's table or figure
    departures: tuple[str, ...]  # how the run differs from the paper's protocol
    is_second_hand: bool = False  # Then `source` names the papers. Otherwise the paper is MuAP's.

    @property
    def citation(self) -> str:
        return f"{self.source}, second-hand" if self.is_second_hand else f"MuAP, {self.source}"


class _Experiment(NamedTuple):
    source: str
    benchmark: str
    overrides: dict[str, Any]
    score: float


def format_method(settings: Mapping[str, Any]) -> str:
    """Returns the method in `settings` as the paper names it, such as "MuAP head". A custom method keeps its name."""
    method = settings["method"]
    if method not in METHOD_TITLES:
        return method
    variants = [settings[name] for name in get_method_fields(method)] if method in PROMPT_METHODS else []
    return " ".join([METHOD_TITLES[method], *variants])


def is_region_backbone_label(label: str) -> bool:
    """Returns whether `label` names the backbone that takes regions, as the paper's list of methods does."""
    return "visualbert" in label.lower()


def _iter_experiments() -> Iterator[_Experiment]:
    for (benchmark, missing), scores in TABLE_1.items():
        for method, score in zip(TABLE_1_COLUMNS, scores, strict=True):
            yield _Experiment("Table 1", benchmark, method | {"missing": missing}, score)

    benchmark = "hateful_memes"  # of all other tables and figures
    for ablation, head_score, cross_score in TABLES_2_AND_4:
        yield _Experiment("Table 2", benchmark, MUAP_HEAD | {"missing": "image"} | ablation, head_score)
        yield _Experiment("Table 4", benchmark, MUAP_CROSS | {"missing": "image"} | ablation, cross_score)
    for rate, scores_at_rate in TABLE_3.items():
        patterns = {"missing": "none", "test_missing": "text", "test_missing_rate": rate}
        for method, score in zip(TABLE_3_COLUMNS, scores_at_rate, strict=True):
            yield _Experiment("Table 3", benchmark, method | patterns, score)
    for kl_image, scores_by_kl_text in TABLE_5.items():
        for kl_text, score in zip(TABLE_5_KL_TEXT, scores_by_kl_text, strict=True):
            overrides = {"missing": "image", "kl_image": kl_image, "kl_text": kl_text}
            yield _Experiment("Table 5", benchmark, overrides, score)
    for (figure, fusion, missing), scores_by_length in FIGURES_4_AND_7.items():
        for prompt_length, score in zip(FIGURE_PROMPT_LENGTHS, scores_by_length, strict=True):
            overrides = {"fusion": fusion, "missing": missing, "prompt_length": prompt_length}
            yield _Experiment(figure, benchmark, overrides, score)


def _get_experiment_key(benchmark: str, settings: Mapping[str, Any], on_visualbert: bool) -> tuple[Any, ...]:
    method = settings["method"]
    missing = MissingOptions.from_known_settings(settings)
    values = [settings[name] for name in (*get_method_fields(method), *EXPERIMENT_SETTINGS[method])]
    return benchmark, method, on_visualbert, missing.get_spec("train"), missing.get_spec("test"), *values


def _resolve_settings(benchmark: str, **overrides: Any) -> dict[str, Any]:
    return apply_recipe(TrainOptions(**overrides), benchmark).to_flat_dict()


@cache
def _build_experiment_index() -> dict[tuple[Any, ...], _Experiment]:
    """Where the paper reports one experiment twice, the index has the score in Table 1."""
    experiments: dict[tuple[Any, ...], _Experiment] = {}
    for experiment in _iter_experiments():
        settings = _resolve_settings(experiment.benchmark, **experiment.overrides)
        key = _get_experiment_key(experiment.benchmark, settings, "backbone" in experiment.overrides)
        experiments.setdefault(key, experiment)
    return experiments


def _iter_backbone_departures(settings: Mapping[str, Any], expected_name: str) -> Iterator[str]:
    # A local copy counts if its path names the model, as that of a clone or of the hub's cache does.
    if expected_name.partition("/")[2] not in (settings["backbone"] or ""):
        backbone_name = redact_directories(settings["backbone"] or "a pair of encoders")
        yield f"the backbone is {backbone_name}, not {expected_name}"


def _iter_setting_departures(benchmark: str, settings: Mapping[str, Any], on_visualbert: bool) -> Iterator[str]:
    if on_visualbert or settings["method"] == "ma":
        yield f"{'VisualBERT' if on_visualbert else 'Ma et al.'} is our reading of the paper's one line on it"
    if not on_visualbert:
        yield from _iter_backbone_departures(settings, PAPER_BACKBONE)
    names = [name for name in PROTOCOL_SETTINGS if not (on_visualbert and name in VILT_ONLY_SETTINGS)]
    if benchmark == "mmimdb":
        names.append("plots")
    if settings["method"] in PROMPT_METHODS:
        names.append("prompt_init")
    expected = _resolve_settings(benchmark, plots="all", prompt_init="authors")
    for name in names:
        if settings[name] != expected[name]:
            yield f"{name} is {settings[name]}, not {expected[name]}"


def _iter_run_departures(
    benchmark: str, settings: Mapping[str, Any], sample_count: int, stopped_early: bool
) -> Iterator[str]:
    expected_count = TEST_SAMPLE_COUNTS[benchmark]
    if benchmark == "mmimdb" and settings["plots"] == "all":  # Each plot of a movie is then a sample.
        if sample_count < expected_count:
            yield f"the test has {sample_count:,} samples, not {expected_count:,} or more"
    elif sample_count != expected_count:
        yield f"the test has {sample_count:,} samples, not {expected_count:,}"
    if stopped_early:
        yield "training was stopped early"


def _iter_recipe_departures(benchmark: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """Compares `settings` with those behind a score in `SECOND_HAND_SCORES`."""
    method = settings["method"]
    yield from _iter_backbone_departures(settings, CLIP_BENCHMARK_RECIPE["backbone"])
    if method not in METHODS_WITH_RECIPES:
        yield f"the settings behind the published score of --method {method} are not known"
        return
    options = TrainOptions(method=method).model
    expected = IMPLICIT_DEFAULTS | {name: field.default for name, field in get_method_fields(method).items()}
    expected |= {"backbone_dropout": 0.0, "augment": "none"}
    expected |= options.get_training_defaults() | options.get_benchmark_defaults(benchmark)
    del expected["backbone"]
    for name, expected_value in expected.items():
        value = IMPLICIT_DEFAULTS.get(name) if settings.get(name) is None else settings[name]
        if value != expected_value:
            yield f"{name} is {value}, not {expected_value}"


def _has_second_hand_score(settings: Mapping[str, Any]) -> bool:
    """The MuAP paper has a probe too, so only one on a backbone that is named like a dual encoder counts."""
    method = settings["method"]
    if method == "probe" and not re.search("clip|siglip", settings["backbone"] or "", re.IGNORECASE):
        return False
    missing = MissingOptions.from_known_settings(settings)
    return method in SECOND_HAND_SCORES and missing.get_spec("train") == missing.get_spec("test") == SECOND_HAND_MISSING


def find_published_score(
    benchmark: str | None,
    settings: Mapping[str, Any],
    sample_count: int,
    stopped_early: bool = False,
    on_visualbert: bool = False,
) -> PublishedScore | None:
    """Returns the published test score for a run with the resolved `settings`, tested on `sample_count` samples.

    Returns None unless a paper has that benchmark, method, ablation and missing pattern.
    """
    if benchmark is None:
        return None
    departures = tuple(_iter_run_departures(benchmark, settings, sample_count, stopped_early))
    if _has_second_hand_score(settings):
        departures += tuple(_iter_recipe_departures(benchmark, settings))
        score = SECOND_HAND_SCORES[settings["method"]][benchmark]
        return PublishedScore(score, SECOND_HAND_SOURCE, departures, is_second_hand=True)
    if settings["method"] not in EXPERIMENT_SETTINGS:
        return None
    experiment = _build_experiment_index().get(_get_experiment_key(benchmark, settings, on_visualbert))
    if experiment is None:
        return None
    departures += tuple(_iter_setting_departures(benchmark, settings, on_visualbert))
    return PublishedScore(experiment.score, experiment.source, departures)
