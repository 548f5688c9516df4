"""Reads and writes a LoRA adapter in the format of Hugging Face's peft, without importing peft."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import safetensors.torch
from pydantic import ConfigDict, Field, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from muap_fast.artifacts.adapter import MAX_TENSOR_BYTES
from muap_fast.artifacts.validation import describe_validation_error
from muap_fast.config.base import StoredModel
from muap_fast.errors import ArtifactError
from muap_fast.model.low_rank import LowRankFactors
from muap_fast.storage.files import atomic_write, read_bytes, read_json_object

CONFIG_FILE = "adapter_config.json"
TENSORS_FILE = "adapter_model.safetensors"
MAX_NAME_LENGTH = 200  # of a name from these files in an error message

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
# The other values of `init_lora_weights` modify the backbone's weights, or are not known to leave them unchanged.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# peft enables a variant of LoRA with a key named use_* or *_config, or with one of these.
_VARIANT_KEYS = ("lora_bias", "layer_replication", "alora_invocation_tokens", "target_parameters")
_SUPPORTED_VARIANT_KEYS = ("use_rslora", "eva_config", "runtime_config")

_Alpha = Annotated[float, Field(ge=0)]


class _ScaleConfig(StoredModel):
    """The keys of `CONFIG_FILE` that determine each module's scale, with peft's defaults."""

    model_config = ConfigDict(extra="ignore")

    lora_alpha: _Alpha = 8
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: bool = False

    def get_scale(self, module_name: str, rank: int) -> float:
        alpha = self.lora_alpha
        for pattern, pattern_alpha in (self.alpha_pattern or {}).items():
            if module_name == pattern.removeprefix("^") or module_name.endswith(f".{pattern}"):
                alpha = pattern_alpha
                break
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class PeftModule(NamedTuple):
    """The update `scale * b @ a` of one Linear."""

    a: Tensor  # float32 [rank, input size]
    b: Tensor  # float32 [output size, rank]
    scale: float


@dataclass(frozen=True)
class PeftAdapter:
    modules: dict[str, PeftModule]  # by the Linear's name in the transformers model that was adapted
    file_contents: dict[str, bytes]  # by file name
    base_model_id: str | None  # the hub id of the model that was adapted. None if the config has a path or no name.

    def save_copy(self, directory: Path) -> None:
        """Creates `directory` atomically, with both files."""
        with atomic_write(directory) as partial_directory:
            partial_directory.mkdir()
            for file_name, content in self.file_contents.items():
                with atomic_write(partial_directory / file_name) as partial_path:
                    partial_path.write_bytes(content)


def _parse_config(config: Mapping[str, Any], path: Path) -> _ScaleConfig:
    """Raises ArtifactError unless `config` describes plain LoRA or rsLoRA on unmodified weights."""

    def make_error(key: str) -> ArtifactError:
        value = json.dumps(config.get(key))[:MAX_NAME_LENGTH]
        return ArtifactError(f"{path} has {key[:MAX_NAME_LENGTH]} = {value}, and only LoRA and rsLoRA are supported")

    if config.get("peft_type") != "LORA":
        raise make_error("peft_type")
    if config.get("bias", "none") != "none":
        raise make_error("bias")
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        raise make_error("init_lora_weights")
    for key, value in config.items():
        is_variant = key.startswith("use_") or key.endswith("_config") or key in _VARIANT_KEYS
        if value and is_variant and key not in _SUPPORTED_VARIANT_KEYS:
            raise make_error(key)
    try:
        scale_config = _ScaleConfig.model_validate(config)
    except ValidationError as error:
        raise ArtifactError(f"{path} is corrupt: {describe_validation_error(error)}") from error
    for pattern in scale_config.alpha_pattern or {}:
        if not re.fullmatch(r"\^?[\w.]+", pattern):  # An untrusted regular expression could take exponential time.
            raise ArtifactError(
                f"{path} has the regular expression {pattern[:MAX_NAME_LENGTH]!r} in alpha_pattern, "
                "whose keys must be module names"
            )
    return scale_config


def _parse_modules(content: bytes, scale_config: _ScaleConfig, path: Path) -> dict[str, PeftModule]:
    try:
        tensors = safetensors.torch.load(content)
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:  # The last three are for unusual dtypes.
        raise ArtifactError(f"can't read {path}: {error}") from error
    factors_by_module: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        quoted_name = repr(name[:MAX_NAME_LENGTH])
        match = _TENSOR_NAME.fullmatch(name)
        if match is None or tensor.ndim != 2:
            raise ArtifactError(f"{path} has {quoted_name}, and only lora_A and lora_B of Linear modules are supported")
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise ArtifactError(f"{path} is corrupt: {quoted_name} must hold finite floating-point numbers")
        factors_by_module.setdefault(match["module"], {})[match["factor"]] = tensor.float()
    if not factors_by_module:
        raise ArtifactError(f"{path} has no tensors")

    modules = {}
    for name, factors in factors_by_module.items():
        if len(factors) < 2 or not 0 < len(factors["A"]) == factors["B"].shape[1]:
            raise ArtifactError(f"{path} is corrupt: {name[:MAX_NAME_LENGTH]!r} needs lora_A and lora_B of one rank")
        modules[name] = PeftModule(factors["A"], factors["B"], scale_config.get_scale(name, len(factors["A"])))
    return modules


def load_peft_adapter(directory: Path) -> PeftAdapter:
    """Raises ArtifactError if `directory` does not hold a supported adapter."""
    for file_name in (CONFIG_FILE, TENSORS_FILE):
        if not (directory / file_name).is_file():
            raise ArtifactError(f"{directory} has no {file_name}: pass a directory that peft's save_pretrained wrote")
    config = read_json_object(directory / CONFIG_FILE)
    scale_config = _parse_config(config, directory / CONFIG_FILE)
    tensor_bytes = read_bytes(directory / TENSORS_FILE, MAX_TENSOR_BYTES)
    modules = _parse_modules(tensor_bytes, scale_config, directory / TENSORS_FILE)
    file_contents = {CONFIG_FILE: json.dumps(config, indent=2).encode(), TENSORS_FILE: tensor_bytes}
    base_model = str(config.get("base_model_name_or_path"))
    return PeftAdapter(modules, file_contents, base_model if _HUB_ID.fullmatch(base_model) else None)


def serialize_peft_adapter(
    factors_by_module: Mapping[str, LowRankFactors], rank: int, alpha: float, base_model: str, revision: str | None
) -> dict[str, bytes]:
    """Returns the content of each file by name. The factors do not include the scale `alpha / rank`."""
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(factors_by_module),
    }
    tensors = {}
    for module_name, (a, b) in factors_by_module.items():
        tensors[f"base_model.model.{module_name}.lora_A.weight"] = a.to("cpu", copy=True)
        tensors[f"base_model.model.{module_name}.lora_B.weight"] = b.to("cpu", copy=True)
    return {
        CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode(),
        TENSORS_FILE: safetensors.torch.save(tensors, metadata={"format": "pt"}),
    }
