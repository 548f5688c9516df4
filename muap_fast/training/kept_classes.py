"""`--keep-classes`: adds classes to the adapter of --init-from, without samples of its own classes.

Any further fit to such data would teach the model that the old classes never occur. The adapter's classifier is
therefore frozen, and only the weights of the new classes are fitted.
"""

from collections.abc import Mapping
from typing import Any

import torch

from muap_fast.artifacts.adapter import Adapter
from muap_fast.config.model import AutoOptions
from muap_fast.data.dataset import Dataset
from muap_fast.errors import ConfigError
from muap_fast.model.heads import ProbeHead
from muap_fast.training.logistic_regression import HeadState, LogisticRegressionPath, copy_head_state

# The probe's inverse strength. Validation can't select it: without old samples, it always favors the new classes.
KEPT_CLASSES_INVERSE_STRENGTH = 1.0
_UNSUPPORTED_ADAPTER_MESSAGE = (
    "--keep-classes needs a single-label adapter on a dual encoder that is a probe, or of auto without LoRA. "
    "For another, omit it and include samples of the old classes in the data"
)


def apply_keep_classes_defaults(overrides: Mapping[str, Any], adapter: Adapter) -> dict[str, Any]:
    """Returns `overrides` with the defaults of --keep-classes. Raises if it can't apply to `adapter`."""
    options = adapter.options
    is_linear = options.method == "probe" or (isinstance(options, AutoOptions) and not options.lora_layer_count)
    if adapter.labels.multilabel or not is_linear or "classifier.weight" not in adapter.tensors:
        raise ConfigError(_UNSUPPORTED_ADAPTER_MESSAGE)
    if overrides.get("method") not in (None, "probe"):
        raise ConfigError(f"--keep-classes fits a probe, and can't be used with --method {overrides['method']}")
    # Neither a temperature nor a baseline that is fitted without the old classes would be valid for them.
    return {"calibrate": False, "baselines": False, **overrides, "method": "probe"}


def require_new_classes(dataset: Dataset, kept_classes: tuple[str, ...]) -> None:
    """Raises ConfigError unless `dataset` is single-label, and has a class besides `kept_classes`."""
    if dataset.multilabel:
        raise ConfigError("--keep-classes needs one label for each sample, and this data has several")
    if set(dataset.classes) <= set(kept_classes):
        raise ConfigError("--keep-classes fits only new classes, and the adapter has every class of this data")


def fit_new_classes(path: LogisticRegressionPath, head: ProbeHead, kept_count: int) -> HeadState:
    """Fits the weights of the classes after the first `kept_count` of `head`, which `path` fits, and returns its state.

    No sample opposes a new class. Its bias, which has no penalty, therefore stays the mean of the old ones, and its
    weights get no farther from the old ones' mean than those are on average.
    """
    weight = head.classifier.weight
    is_new = torch.arange(len(weight), device=weight.device) >= kept_count
    with (
        weight.register_hook(lambda gradient: gradient * is_new[:, None]),
        head.classifier.bias.register_hook(torch.zeros_like),
    ):
        path.fit_head(KEPT_CLASSES_INVERSE_STRENGTH)
    with torch.no_grad():
        center = weight[:kept_count].mean(0)
        max_distance = float((weight[:kept_count] - center).norm(dim=1).mean())
        weight[kept_count:] = center + (weight[kept_count:] - center).renorm(2, 0, max_distance)
    return copy_head_state(head)
