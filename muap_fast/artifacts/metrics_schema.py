"""The schema of `metrics.json`. The fields' descriptions are its reference. Imports nothing heavy.

The models only validate: programs get the file's content as a dict. A field with a default may be absent from it.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

PrimaryMetric = Literal["accuracy", "auroc", "f1_macro"]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


def _define_required(description: str) -> Any:
    return Field(description=description)


def _define_optional(description: str) -> Any:
    """Returns a field whose key may be absent. Its value may be null only if its type includes None."""
    return Field(default=None, description=description)


class _MetricsModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class AbstentionScores(_MetricsModel):
    """The samples that get a prediction, because their confidence is high enough."""

    min_confidence: float = _define_required("The confidence below which a sample gets no prediction.")
    samples: NonNegativeInt = _define_required("The number of samples with a prediction.")
    coverage: float = _define_required("Their share of all samples.")
    precision: float | None = _define_required("Their accuracy. Null if there are none.")
    interval: Interval | None = _define_required("The bounds of the precision's 95% interval, or null.")


class Scores(_MetricsModel):
    """The scores on a set of samples, as fractions. An empty set has only `samples`."""

    samples: NonNegativeInt = _define_required("The number of samples.")
    accuracy: float = _define_optional("The share of correct samples. In a multi-label task, every label must match.")
    f1_macro: float = _define_optional("The mean of the classes' F1 scores.")
    auroc: float | None = _define_optional("For two classes. Null where the samples have only one of them.")
    top5_accuracy: float = _define_optional(
        "With one label a sample and ten or more classes: the share whose label is among the five likeliest."
    )
    loss: float = _define_optional("The mean cross-entropy, without the labels that training never saw.")
    ece: float = _define_optional("The expected calibration error, over ten equal bins of confidence.")
    abstention: AbstentionScores = _define_optional("If the adapter abstains. The other scores count every sample.")


class ClassScores(_MetricsModel):
    """The scores of one class. They are null if the class is neither a label nor a prediction of any sample."""

    samples: NonNegativeInt = _define_required("The number of samples with this label.")
    precision: float | None = _define_required("The share of this class's predictions that are correct.")
    recall: float | None = _define_required("The share of this class's samples that are predicted as it.")
    f1: float | None = _define_required("The harmonic mean of precision and recall.")


class FrequencyScores(_MetricsModel):
    """The scores of the common or the rare classes. A rare one has under half of the mean's training samples."""

    classes: NonNegativeInt = _define_required("The number of these classes.")
    samples: NonNegativeInt = _define_required("The number of their labels in the split.")
    recall: float | None = _define_required("The share of those labels that is predicted. Null if there are none.")
    f1_macro: float | None = _define_required("The mean F1 of those classes that occur or are predicted, or null.")


class ReliabilityBin(_MetricsModel):
    """The decisions in one bin of confidence. In a multi-label task, each label of each sample is a decision."""

    samples: NonNegativeInt = _define_required("The number of decisions.")
    confidence: float | None = _define_required("Their mean confidence. Null for an empty bin.")
    accuracy: float | None = _define_required("The share of them that is correct. Null for an empty bin.")


class ConfusedPair(_MetricsModel):
    """Two confused classes. In a multi-label task, each false negative is paired with each false positive."""

    true_label: str = Field(alias="truth", description="The true class.")
    prediction: str = _define_required("The predicted class.")
    samples: NonNegativeInt = _define_required("The number of samples with this confusion.")


class SplitScores(Scores):
    """The scores on a split, with each sample in the missing case that the run assigned to it."""

    by_case: dict[str, Scores] = _define_required(
        "The scores of `complete`, `text_missing`, `image_missing` and any other case that occurs."
    )
    by_class: dict[str, ClassScores] = _define_optional("The scores of each class, in label order. Not for baselines.")
    by_frequency: dict[str, FrequencyScores] = _define_optional(
        "The scores of the `common` and the `rare` classes, if there are at least ten classes and some are rare."
    )
    by_threshold: dict[str, Scores] = _define_optional(
        "In a multi-label task, `accuracy` and `f1_macro` at 0.5 (`fixed`) and at validation's thresholds (`fitted`)."
    )
    unseen_labels: dict[str, NonNegativeInt] = _define_optional(
        "The sample count of each label that training never saw. They are errors in the split's and the cases' scores."
    )
    reliability: list[ReliabilityBin] = _define_optional("The bins behind `ece`. Not for baselines.")
    confusion: list[list[NonNegativeInt]] | None = _define_optional(
        "Sample counts, with true classes as rows and predicted classes as columns, in label order. Null in a "
        "multi-label task and above 128 classes. Not for baselines."
    )
    confused_pairs: list[ConfusedPair] = Field(
        default=[], alias="mistakes", description="The 20 most frequent confusions. Not for baselines."
    )
    mixture: Scores = _define_optional(
        "The scores on the mixture of missing cases that training sees, under `--score-missing`."
    )
    without: dict[str, Scores] = _define_optional(
        "For each modality, the scores without it on the samples that have it and another, under `--score-missing`."
    )
    used_for_selection: bool = _define_optional("True for `val`, which selected the weights and so scores too high.")


class CaseEstimate(_MetricsModel):
    """The estimate for the samples in one missing case."""

    value: float | None = _define_required("The primary metric. Null for an AUROC on a single class.")
    samples: NonNegativeInt = _define_required("The number of samples.")


class Estimate(_MetricsModel):
    """The estimate of the primary metric on new samples."""

    source: Literal["test", "cross_fit"] | None = _define_required(
        "`test` for a labeled test split, `cross_fit` for cross-fitting on validation, or null without an estimate."
    )
    value: float | None = _define_required("The estimate. Null without a source, and for an AUROC on a single class.")
    interval: Interval | None = _define_required("The bounds of the 95% interval, or null.")
    reason: str = _define_optional("Without a source: the cause, and the setting that gives an estimate.")
    samples: NonNegativeInt = _define_optional("The number of samples behind the estimate.")
    groups: NonNegativeInt = _define_optional("The number of independent groups that those samples form.")
    by_case: dict[str, CaseEstimate] = _define_optional("The estimate for each missing case that occurs.")
    candidates: NonNegativeInt = _define_optional("For `cross_fit`: how many candidates validation selected among.")

    @model_validator(mode="after")
    def _require_keys_of_source(self) -> Self:
        key = "reason" if self.source is None else "samples"
        if key not in self.model_fields_set:
            raise ValueError(f"the source {self.source} needs {key!r}")
        return self


class Overlap(_MetricsModel):
    """The samples of a split that training also saw."""

    samples: NonNegativeInt = _define_required("How many share an image, a text or a group with a training sample.")
    duplicate_count: NonNegativeInt = Field(alias="whole", description="How many of those share their entire content.")
    of: NonNegativeInt = _define_required("The number of samples in the split.")
    rest: SplitScores = _define_optional("The scores on the other samples, if some overlap and the split has labels.")


class BaselineResult(_MetricsModel):
    """A simple model, fitted and scored on the run's splits."""

    val: SplitScores = _define_optional("Its scores on a labeled validation split.")
    test: SplitScores = _define_optional("Its scores on a labeled test split.")
    estimate: Estimate = _define_optional("Its estimate on new samples.")
    seconds: float = _define_required("The duration of fitting and scoring it.")
    c: float = _define_optional("The selected inverse regularization strength, as in scikit-learn.")
    classifier: str = _define_optional("For `tfidf`: the type of linear classifier.")
    words: NonNegativeInt = _define_optional("For `tfidf`: the size of the vocabulary.")
    trained_on: NonNegativeInt = _define_optional("The number of training samples that it was fitted on.")
    of: NonNegativeInt = _define_optional("The number of training samples that it could use without a time limit.")


class ProbeResult(_MetricsModel):
    """The linear probe that a run fits first on a dual encoder, such as SigLIP or CLIP."""

    c: float = _define_required("The selected inverse regularization strength, as in scikit-learn.")
    val: SplitScores | None = _define_required("Its scores on the validation split, or null without one.")
    validated_better: bool = _define_optional("Whether it scored higher on validation than the trained weights.")
    won: bool = _define_optional("Whether it replaced them, so that the adapter and its scores are the probe's.")


class LeaderboardEntry(_MetricsModel):
    """A candidate of `--method auto`. Its scores took part in the selection, so they are no estimate."""

    name: str = _define_required("`probe` or `lora`, alone or followed by `+kernel` or `+kernel+tfidf`.")
    score: float | None = _define_required("The run's `metric` on the held-out samples, or null if it is undefined.")
    samples: NonNegativeInt = _define_required(
        "The number of those samples: the validation split and, without LoRA, any folds of the training split."
    )
    difference: float | None = _define_required("The score minus the probe's on the same samples. Null for the probe.")
    interval: list[float] | None = _define_required(
        "The 95% t interval of `difference`, from a paired bootstrap. Null with too few groups."
    )
    seconds: float = _define_required("The time to fit the candidate, without the cache and the folds.")
    selected: bool = _define_required("Whether the adapter holds this candidate.")


class FusionSearchRun(_MetricsModel):
    """One short run of the search for `--fusion-layer`."""

    layer: NonNegativeInt = _define_required("The candidate layer.")
    steps: NonNegativeInt = _define_required("Its number of optimizer steps.")
    training_seconds: float = _define_required("The duration of those steps.")
    val: Scores = _define_required("Its scores on the complete validation samples.")


class RunMetrics(_MetricsModel):
    """The content of `metrics.json` and of `Run.metrics`."""

    primary_metric: PrimaryMetric = Field(
        alias="headline",
        description="The primary metric: `auroc` for two classes, `f1_macro` for a multi-label task, else `accuracy`.",
    )
    metric: Literal["accuracy", "auroc", "f1_macro", "loss"] = _define_required(
        "The metric that selected the weights on validation."
    )
    method: str | None = _define_required("The adapter's method. Null if the run didn't record it.")
    estimate: Estimate = _define_required("The estimate of the primary metric on new samples.")
    val: SplitScores = _define_optional("The adapter's scores on a labeled validation split.")
    test: SplitScores = _define_optional("The adapter's scores on a labeled test split.")
    overlap: dict[str, Overlap] = _define_required("For `val` and `test`, the samples that training also saw.")
    temperature: float = _define_required("The calibration's divisor of the logits. It is folded into the adapter.")
    max_precision: float = _define_optional("The highest `--target-precision` that the validation split supports.")
    baselines: dict[str, BaselineResult] = _define_optional("`majority`, `tfidf` and `probe`, under `--baselines`.")
    omitted_baselines: dict[str, str] = _define_optional("For each baseline that wasn't fitted, the reason.")
    probe: ProbeResult = _define_optional("The linear probe, on a dual encoder.")
    leaderboard: list[LeaderboardEntry] = _define_optional("The candidates of `--method auto`, from the simplest on.")
    fusion_search: list[FusionSearchRun] = _define_optional("The short runs that selected `--fusion-layer`.")
    best_step: NonNegativeInt = _define_required("The optimizer step after which the adapter's weights were taken.")
    steps: NonNegativeInt = _define_required("The number of completed optimizer steps.")
    total_steps: NonNegativeInt = _define_required("The schedule's number of steps. `--max-steps` may stop before it.")
    training_seconds: float = _define_required("The duration of training, without loading, caching and validation.")
    seconds: float = _define_required("The wall-clock duration of the invocation that wrote the file.")
    compute: str = _define_required("The device, the precision and the kernels.")
    ranks: NonNegativeInt = _define_required("The number of training processes.")
    benchmark: str | None = _define_required("The benchmark that the data was recognized as, or null.")
    trainable_weights: NonNegativeInt | None = _define_required("The number of trained parameters. Null if unknown.")
    fingerprints: dict[str, str] = _define_required("Digests of the data, its splits, the backbone and the tokenizer.")
