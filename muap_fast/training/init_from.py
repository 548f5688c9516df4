"""The initial adapter of --init-from. The run stores a copy of it, so that it resumes without the original."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from muap_fast.artifacts.adapter import Adapter, load_adapter
from muap_fast.artifacts.adapter_schema import RECORDED_SETTINGS
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.backbones.pretrained import is_path
from muap_fast.config.data import resolve_path
from muap_fast.config.model import AutoOptions
from muap_fast.config.resolve import merge_adapter_settings
from muap_fast.data.dataset import Dataset, Labels, format_name_list
from muap_fast.data.overlap import find_overlap
from muap_fast.data.untrained_modalities import find_modalities
from muap_fast.errors import ArtifactError, BackboneError, ConfigError, MuapError
from muap_fast.inference.adapter_backbone import locate_encoders
from muap_fast.model.ensemble_head import is_linear_tensor
from muap_fast.model.model import Model
from muap_fast.runtime.distributed import get_distributed_context
from muap_fast.storage.run_files import ADAPTER, INIT_FROM, SETTINGS
from muap_fast.training.kept_classes import apply_keep_classes_defaults

_RUN_ONLY_DATA_SETTINGS = ("group_column", "task", "label_spelling")  # read from settings.json, if there is one
_IMAGE_CONVERSION_SETTINGS = ("image_bits", "background")  # model settings that describe the data


def _load_initial_adapter(name: str) -> Adapter:
    try:
        return load_adapter(name)
    except MuapError as error:
        raise ArtifactError(f"--init-from: {error}") from error


def _get_data_defaults(adapter: Adapter) -> dict[str, Any]:
    """Returns the settings with which the adapter's run read its data, without those that a migration supplied."""
    assert adapter.directory is not None
    defaults = {
        name: adapter.data[name]
        for name in RECORDED_SETTINGS
        if name in adapter.data and name not in adapter.migrated_names
    }
    # Only a run directory knows the group column, whose groups must be held out whole in this run too.
    settings_path = adapter.directory / SETTINGS
    run_settings = load_settings(settings_path).inheritable if settings_path.is_file() else {}
    defaults |= {name: run_settings[name] for name in _RUN_ONLY_DATA_SETTINGS if run_settings.get(name)}
    has_named_classes = not all(name.isdecimal() for name in adapter.labels.names)
    defaults["class_names"] = defaults.get("class_names") or has_named_classes
    if adapter.labels.multilabel:
        defaults["task"] = "multilabel"
    for name in _IMAGE_CONVERSION_SETTINGS:
        # `image_bits` is unset if the adapter's run had no 16-bit images. This run then measures it.
        value = getattr(adapter.options, name)
        if value and name not in adapter.migrated_names:
            defaults[name] = value
    return defaults


def inherit_adapter_settings(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `overrides` with the model settings, backbone and data defaults of the adapter in their `init_from`."""
    adapter_name = overrides.get("init_from")
    if not adapter_name:
        if overrides.get("keep_classes"):
            raise ConfigError("--keep-classes needs --init-from, whose classes it keeps")
        return dict(overrides)
    adapter = _load_initial_adapter(adapter_name)
    if overrides.get("keep_classes"):
        overrides = apply_keep_classes_defaults(overrides, adapter)
    model_settings = {
        name: value for name, value in adapter.options.to_flat_dict().items() if name not in _IMAGE_CONVERSION_SETTINGS
    }
    settings = merge_adapter_settings(overrides, model_settings, _get_data_defaults(adapter))
    if encoder_locations := locate_encoders(adapter, overrides):
        settings |= {location.setting: location.name for location in encoder_locations}
    elif not overrides.get("backbone"):
        settings["backbone"] = adapter.find_backbone()[0]
    if overrides.get("resnet") is None and (resnet_location := adapter.find_resnet()):
        settings["resnet"] = resnet_location[0]
    if is_path(adapter_name):
        settings["init_from"] = resolve_path(adapter_name)
    return settings


def has_initial_adapter_copy(run_directory: Path) -> bool:
    return (run_directory / INIT_FROM / ADAPTER).exists()


def read_initial_adapter(name: str | None, run_directory: Path) -> Adapter | None:
    """Returns the run's copy of the adapter `name` if it has one, or else the original. Only rank 0 reads it."""
    if not name:
        return None

    def load_copy_or_original() -> Adapter:
        if has_initial_adapter_copy(run_directory):
            return _load_initial_adapter(str((run_directory / INIT_FROM).absolute()))
        return _load_initial_adapter(name)

    return get_distributed_context().run_on_main_and_broadcast(load_copy_or_original)


def _require_same_backbone(adapter: Adapter, model: Model) -> None:
    actual, expected = model.backbone.identity, adapter.backbone
    if not actual.is_compatible_with(expected):
        raise BackboneError(
            f"--init-from: the adapter was trained on {expected.name} (fingerprint {expected.fingerprint[:12]}), and "
            f"{actual.name} has other weights or another tokenizer: point --backbone at the adapter's"
        )
    # `regions` is a ResNet's identity, which is compared by fingerprint because it may have moved, or a plain value.
    actual_regions = getattr(actual.regions, "fingerprint", actual.regions)
    expected_regions = getattr(expected.regions, "fingerprint", expected.regions)
    if actual_regions != expected_regions:
        raise BackboneError("--init-from: the adapter has other regions: give its --resnet, or its --region-features")


def load_initial_weights(adapter: Adapter, model: Model) -> None:
    """Copies the weights of `adapter` into `model`. Classes are matched by name."""
    _require_same_backbone(adapter, model)
    adapter_tensors = adapter.tensors
    is_probe = adapter.options.method == "probe"
    if isinstance(adapter.options, AutoOptions) and not adapter.options.lora_layer_count:
        adapter_tensors = {name: tensor for name, tensor in adapter_tensors.items() if is_linear_tensor(name)}
        is_probe = True
    # A probe supplies only the head, so the method's parameters keep their initial values.
    tensors = model.trainables.copy_tensors() if is_probe else {}
    if tensors and not adapter_tensors.keys() <= tensors.keys():
        raise ConfigError(f"--init-from: the adapter is a probe, whose head --method {model.options.method} can't use")
    index_by_class = {name: index for index, name in enumerate(adapter.labels.names)}
    source_class_indices = [index_by_class.get(name) for name in model.labels.names]
    tensors |= model.trainables.head.remap_classes(adapter_tensors, source_class_indices)
    model.trainables.load_tensors(tensors)


def is_selection_candidate(adapter: Adapter, dataset: Dataset) -> bool:
    """Whether the weights of `adapter` may be selected as the run's best, by their score on the validation split.

    The adapter must know every class and modality of the split. It must not have been trained on a validation sample,
    unless this run trains on that sample too.
    """
    if adapter.trained_on is None or "val" not in dataset.splits:
        return False
    train_split, val_split = dataset.splits["train"], dataset.splits["val"]
    if not set(dataset.classes) <= set(adapter.labels.names):
        return False
    if not set(find_modalities(val_split.missing_mask)) <= set(adapter.modalities):
        return False
    is_seen_by_adapter = adapter.trained_on.find_overlap(val_split).is_seen
    is_seen_by_run = find_overlap(train_split, val_split).is_seen
    return not (is_seen_by_adapter & ~is_seen_by_run).any()


def describe_initial_adapter(adapter: Adapter, name: str | None, labels: Labels) -> Iterator[str]:
    """Yields the lines about `adapter` for the start of the run's log. `labels` are those of the run's data."""
    yield f"Start: the adapter {name}"
    if added_classes := sorted(set(labels.names) - set(adapter.labels.names)):
        yield f"  New classes: {format_name_list(added_classes)}"
    if removed_classes := sorted(set(adapter.labels.names) - set(labels.names)):
        yield f"  Classes that this data lacks, and the new adapter won't have: {format_name_list(removed_classes)}"
    if adapter.trained_on is None:
        yield "  It has no sketch of its training samples, so scores may include some of them."
