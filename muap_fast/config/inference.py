"""Settings for loading an adapter, predicting and evaluating. Imports nothing heavy."""

import re
import reprlib
from typing import Any, Literal

from pydantic import field_validator

from muap_fast.config.base import Options, define_option
from muap_fast.config.compute import ComputeOptions
from muap_fast.config.data import DatasetOptions, DecoderOptions, TableOptions
from muap_fast.config.images import BitDepthOptions
from muap_fast.errors import ConfigError

# The `LoadOptions` of an export. They give the same results on every machine.
REFERENCE_OPTIONS: dict[str, Any] = {"precision": "fp32", "kernels": "torch", "decoder": "pillow"}


class LoadOptions(DecoderOptions, BitDepthOptions):
    """Location of the adapter's backbone. With its sections, the settings of `muap_fast.load`."""

    backbone: str | None = define_option(None, "directory or hub id of the adapter's backbone, if it has moved")
    text_backbone: str | None = define_option(None, "directory or hub id of its text encoder, if that has moved")
    image_backbone: str | None = define_option(None, "directory or hub id of its image encoder, if that has moved")
    resnet: str | None = define_option(None, "directory or hub id of a VisualBERT adapter's ResNet, if it has moved")
    device: str | None = define_option(None, "cpu, cuda or cuda:INDEX (default: a GPU if there is one)")
    compute: ComputeOptions

    @field_validator("device", mode="before")
    @classmethod
    def _require_device_name(cls, device: Any) -> str | None:
        """Also accepts a `torch.device`."""
        if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", str(device)):
            raise ConfigError(f"--device must be cpu, cuda or cuda:INDEX, not {reprlib.repr(device)}")
        return None if device is None else str(device)


class AbstentionOptions(Options):
    """Abstention: a sample whose confidence is too low gets no prediction."""

    target_precision: float | None = define_option(
        None, "abstain below the confidence at which validation reached this precision (default: the run's)", ge=0, le=1
    )
    min_confidence: float | None = define_option(
        None, "abstain below this confidence, instead of --target-precision; 0 never abstains", ge=0, le=1
    )


class DecisionOptions(AbstentionOptions):
    """The content of a prediction."""

    top_k: int | None = define_option(
        None, "give only this many of the likeliest labels with their probabilities (default: a column for each)", ge=0
    )


class PredictOptions(Options):
    """The settings of `muap predict`."""

    load: LoadOptions
    decisions: DecisionOptions
    table: TableOptions


class EmbedOptions(Options):
    """The settings of `muap embed`."""

    load: LoadOptions
    table: TableOptions


class EvaluateOptions(Options):
    """Evaluation. With its sections, the settings of `muap evaluate`."""

    split: Literal["test", "val", "train"] = define_option("test", "split to score")
    seed: int | None = define_option(
        None, "random seed of the missing mask and the bootstrap (default: the run's seed)", ge=0
    )
    resamples: int = define_option(
        1000, "bootstrap resamples for the 95% intervals; 0 disables the intervals", ge=0, le=100_000
    )
    check_overlap: bool = define_option(True, "fail if the adapter was trained on most of the samples")
    abstention: AbstentionOptions
    dataset: DatasetOptions
    load: LoadOptions
