"""`muap export --format peft`: writes an adapter's LoRA factors, without its head and its prompts."""

import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from muap_fast.artifacts.adapter import Adapter, load_adapter
from muap_fast.artifacts.backbone_location import get_portable_name
from muap_fast.artifacts.peft_adapter import CONFIG_FILE, TENSORS_FILE, serialize_peft_adapter
from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.loading import BackboneCache
from muap_fast.config.inference import REFERENCE_OPTIONS, LoadOptions
from muap_fast.config.model import LoraOptions
from muap_fast.inference.adapter_backbone import BackboneLocations, load_adapter_model
from muap_fast.inference.export.errors import UnsupportedExportError
from muap_fast.model.low_rank import LowRankFactors
from muap_fast.model.methods.lora import LoraFactors, get_module_names
from muap_fast.model.model import Model
from muap_fast.runtime.console import logger
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.storage.files import require_writable
from muap_fast.storage.outputs import (
    DIGEST_DIRECTORY,
    remove_output,
    require_directory_name,
    require_replaceable,
    write_output,
)


def _get_factors_by_module(model: Model) -> dict[str, LowRankFactors]:
    """Returns the factors without their scale, by module name."""
    module_names = get_module_names(model.backbone)
    lora = model.trainables.method.lora
    assert isinstance(lora, LoraFactors)
    factors_by_module = {}
    for target, factors in lora.split_factors(lora.values.detach()).items():
        if target not in module_names:
            raise UnsupportedExportError(
                f"peft's format can't name the projection {tuple(target)}, which is not a Linear of transformers' model"
            )
        factors_by_module[module_names[target]] = factors
    return factors_by_module


def _warn_about_omissions(adapter: Adapter, backbone: Backbone) -> None:
    omissions = []
    if any(name.startswith("prompts.") for name in adapter.tensors):
        omissions.append("the prompts")
    if adapter.options.norm_epsilon != backbone.towers[0].epsilon:
        omissions.append(f"the LayerNorm epsilon of {adapter.options.norm_epsilon:g}")
    if omissions:
        logger.warning(
            f"peft's format can't hold {' or '.join(omissions)} that the factors were trained with, "
            "so the backbone's outputs will differ from this adapter's."
        )


def _require_replaceable_files(output_directory: Path) -> None:
    for file_name in (CONFIG_FILE, TENSORS_FILE):
        require_replaceable(output_directory / file_name, "export")


def _replace_files(file_contents: dict[str, bytes], output_directory: Path) -> None:
    """The tensors are deleted first and renamed last, so that a mix of two exports can never be loaded."""
    with (
        FileLock(output_directory / DIGEST_DIRECTORY / "export.lock"),
        write_output(output_directory / TENSORS_FILE, "export") as partial_tensors_path,
    ):
        partial_tensors_path.write_bytes(file_contents[TENSORS_FILE])
        _require_replaceable_files(output_directory)  # A file may have appeared or changed since the first check.
        with write_output(output_directory / CONFIG_FILE, "export") as partial_config_path:
            partial_config_path.write_bytes(file_contents[CONFIG_FILE])
            remove_output(output_directory / TENSORS_FILE, "export")


def write_peft_export(run: str | os.PathLike[str], output_directory: Path, **options: Any) -> None:
    """Exports the factors of the adapter `run` to `output_directory`. `options` are fields of `LoadOptions`."""
    require_writable(output_directory)
    require_directory_name(output_directory)
    _require_replaceable_files(output_directory)
    load_options = LoadOptions(**REFERENCE_OPTIONS, **options)
    adapter = load_adapter(os.fspath(run))
    lora_options = adapter.options
    if not isinstance(lora_options, LoraOptions) or not lora_options.lora_layer_count:
        raise UnsupportedExportError(
            f"peft's format needs LoRA factors, and this adapter of the method {lora_options.method} has none"
        )
    if adapter.backbone.encoders:
        raise UnsupportedExportError(
            "peft's format has one base model, and this adapter has a text encoder and an image encoder: use "
            "--format onnx"
        )
    device_config = resolve_device_config(load_options.compute)
    locations = BackboneLocations.from_adapter(adapter, load_options)
    model = load_adapter_model(adapter, locations, BackboneCache(), device_config)
    backbone = model.backbone
    file_contents = serialize_peft_adapter(
        _get_factors_by_module(model),
        lora_options.lora_rank,
        lora_options.lora_alpha,
        base_model=get_portable_name(backbone.identity, output_directory),
        revision=backbone.identity.revision,
    )
    _replace_files(file_contents, output_directory)
    _warn_about_omissions(adapter, backbone)
