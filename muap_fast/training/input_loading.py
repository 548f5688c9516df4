"""Loads a run's backbone and data, and collects the metadata from which its config is resolved."""

from dataclasses import replace
from pathlib import Path

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.pretrained import is_path
from muap_fast.config.data import PATH_SETTINGS, resolve_path
from muap_fast.config.presets import ENCODER_SETTINGS
from muap_fast.config.resolve import (
    BackboneMetadata,
    DatasetMetadata,
    needs_text_length,
    resolve_config,
    resolve_default_method,
)
from muap_fast.config.training import TrainOptions
from muap_fast.data.dataset import Dataset, Labels
from muap_fast.evaluation.metrics import get_primary_metric
from muap_fast.modalities.text import TEXT_LENGTH_CANDIDATES, TokenizedTexts, tokenize_texts
from muap_fast.model.methods.auto import supports_auto
from muap_fast.runtime.console import logger
from muap_fast.runtime.device_config import DeviceConfig
from muap_fast.storage.run_files import DEMO
from muap_fast.training import demo
from muap_fast.training.extra_modalities import resolve_extra_modalities
from muap_fast.training.init_from import read_initial_adapter
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.lora_from import read_initial_lora
from muap_fast.training.modalities import find_trained_modalities, restrict_to_modalities
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.run_data import RunData
from muap_fast.training.stored_split import split_dataset


def _resolve_paths(options: TrainOptions) -> TrainOptions:
    """Makes the paths absolute, so that the saved settings work from any working directory."""
    paths = {name: getattr(options.dataset, name) for name in PATH_SETTINGS} if options.dataset.source else {}
    model_names = {name: getattr(options, name) for name in (*ENCODER_SETTINGS, "resnet")}
    paths |= {name: value for name, value in model_names.items() if value and is_path(value)}
    return options.replace(**{name: resolve_path(path) for name, path in paths.items() if path})


def _locate_inputs(options: TrainOptions, run_directory: Path) -> TrainOptions:
    """Returns the options to load the data and the backbone with. Writes the demo if there is no data."""
    if options.dataset.source is not None:
        return options
    logger.info(demo.NOTICE)
    data_directory, backbone_directory = demo.write_demo(run_directory / DEMO)
    backbone = options.backbone if options.backbone or options.encoder_count else str(backbone_directory)
    return options.replace(data=str(data_directory), backbone=backbone)


def _collect_backbone_metadata(backbone: Backbone, options: TrainOptions) -> BackboneMetadata:
    return BackboneMetadata(
        name=backbone.identity.get_setting_value("backbone") or backbone.identity.name,
        is_demo=options.dataset.source is None and options.backbone is None and not options.encoder_count,
        family_defaults=backbone.get_defaults(options.model),
        norm_epsilon=backbone.towers[0].epsilon,
        max_text_length=backbone.max_text_length,
    )


def _collect_dataset_metadata(dataset: Dataset, train_tokens: TokenizedTexts | None) -> DatasetMetadata:
    return DatasetMetadata(
        benchmark=dataset.benchmark,
        primary_metric=get_primary_metric(Labels(dataset.classes, dataset.multilabel)),
        is_binary=not dataset.multilabel and len(dataset.classes) == 2,
        has_class_names=dataset.has_class_names,
        text_length=None if train_tokens is None else train_tokens.choose_max_length(),
    )


def _load_and_resolve(
    options: TrainOptions, run_directory: Path, device_config: DeviceConfig, resource_cache: ResourceCache
) -> tuple[RunData, TokenizedTexts | None]:
    """Also returns the tokenized training texts, if they were needed to resolve `max_text_len`."""
    options = resolve_extra_modalities(_resolve_paths(options))
    read_options = _locate_inputs(options, run_directory)
    initial_adapter = read_initial_adapter(options.schedule.init_from, run_directory)
    if initial_adapter:  # checked before loading, or a ResNet would first embed every image
        initial_adapter.extra_schema.require_no_modalities("--init-from")
        initial_adapter.require_same_region_source(bool(options.dataset.region_features))
    initial_lora = read_initial_lora(options.schedule.lora_from, run_directory)
    if initial_lora and initial_lora.base_model_id and not (read_options.backbone or read_options.encoder_count):
        logger.info(f"The backbone is {initial_lora.base_model_id}, the base model in the config of --lora-from")
        read_options = read_options.replace(backbone=initial_lora.base_model_id)
    kept_classes = initial_adapter.labels.names if initial_adapter and options.schedule.keep_classes else ()
    backbone, loaded = resource_cache.load(read_options, device_config, kept_classes)
    options = resolve_default_method(options, loaded.dataset.benchmark, supports_auto(backbone))
    dataset, stored_split, emptied_rows = split_dataset(loaded.dataset, options, initial_adapter, run_directory)
    dataset = replace(dataset, extra_schema=dataset.extra_schema.fit_columns(dataset.splits["train"]))

    backbone_metadata = _collect_backbone_metadata(backbone, options)
    train_tokens = None
    if needs_text_length(options, dataset.benchmark, backbone_metadata):
        train_tokens = tokenize_texts(dataset.splits["train"].texts, backbone.tokenizer, TEXT_LENGTH_CANDIDATES[-1])
    dataset_metadata = _collect_dataset_metadata(dataset, train_tokens)
    config = resolve_config(options, dataset_metadata, backbone_metadata, device_config.precision)

    modalities = find_trained_modalities(dataset, config, initial_adapter)
    dataset, unusable_rows = restrict_to_modalities(dataset, config, modalities)
    bad_rows = sorted(loaded.bad_rows + emptied_rows + unusable_rows)
    data = RunData(
        config, backbone, dataset, loaded.images, stored_split, bad_rows, initial_adapter, initial_lora, modalities
    )
    return data, train_tokens


def load_data(
    options: TrainOptions, run_directory: Path, device_config: DeviceConfig, resource_cache: ResourceCache
) -> RunData:
    """Loads what is needed to fingerprint or evaluate a run. Texts are tokenized only to resolve `max_text_len`."""
    data, _ = _load_and_resolve(options, run_directory, device_config, resource_cache)
    return data


def load_inputs(
    options: TrainOptions, run_directory: Path, device_config: DeviceConfig, resource_cache: ResourceCache
) -> TrainingInputs:
    """Loads what is needed to train a run."""
    data, train_tokens = _load_and_resolve(options, run_directory, device_config, resource_cache)
    if train_tokens is None:
        train_texts = data.dataset.splits["train"].texts
        train_tokens = tokenize_texts(train_texts, data.backbone.tokenizer, data.config.max_text_len)
    return TrainingInputs(**vars(data), train_tokens=train_tokens)
