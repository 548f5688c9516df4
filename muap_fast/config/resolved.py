"""The settings of a training run after `resolve_config`. Imports nothing heavy.

Each class narrows the types of the settings that have a resolved default. A setting that is still optional is None only
if there is no such thing (`init_from`, `max_steps`, the rate of a pattern without one), or if it asks a component to
detect the value (the reader for the columns and `task`, the executor for `row_budget`).
"""

from collections.abc import Collection
from functools import partial
from typing import Any, Literal, Self

from muap_fast.config.compute import ComputeOptions, Precision
from muap_fast.config.data import MissingOptions
from muap_fast.config.signatures import MissingPattern
from muap_fast.config.training import ScheduleOptions, ScoringOptions, TrainOptions


class MissingConfig(MissingOptions):
    missing: MissingPattern
    test_missing: MissingPattern


class ScheduleConfig(ScheduleOptions):
    epochs: int
    batch_size: int
    lr: float
    classifier_lr_scale: float
    label_smoothing: float
    weight_decay: float
    lr_decay: Literal["linear", "cosine"]
    backbone_dropout: float
    shuffle: Literal["balanced", "uniform"]
    validations: int


class ScoringConfig(ScoringOptions):
    metric: Literal["accuracy", "auroc", "f1_macro", "loss"]
    score_missing: bool
    calibrate: bool
    fit_thresholds: bool
    baselines: bool


class ComputeConfig(ComputeOptions):
    precision: Precision


class TrainConfig(TrainOptions):
    """The settings in `implicit_names` have a value here, but are saved as None, so that `--config` derives them anew.

    The class of `model` belongs to the method, so its two optional settings are narrowed by properties.
    """

    backbone: str
    missing: MissingConfig
    schedule: ScheduleConfig
    scoring: ScoringConfig
    compute: ComputeConfig

    _implicit_names: frozenset[str] = frozenset()

    def __init__(self, implicit_names: Collection[str] = (), /, **settings: Any) -> None:
        super().__init__(**settings)
        self._implicit_names = frozenset(implicit_names)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(TrainConfig, self._implicit_names, **self.to_flat_dict()), ()

    @property
    def max_text_len(self) -> int:
        assert self.model.max_text_len is not None
        return self.model.max_text_len

    @property
    def norm_epsilon(self) -> float:
        assert self.model.norm_epsilon is not None
        return self.model.norm_epsilon

    def replace(self, **changes: Any) -> Self:
        return type(self)(self._implicit_names - changes.keys(), **self.to_flat_dict() | changes)

    def to_saved_dict(self) -> dict[str, Any]:
        return super().to_saved_dict() | dict.fromkeys(self._implicit_names)
