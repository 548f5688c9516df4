"""Reads the files in which sentence-transformers describes how a model's token states become one vector."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from muap_fast.backbones.frozen_embedders import POOLING_FUNCTIONS, Normalize
from muap_fast.storage.files import read_json_object

MODULES_FILE = "modules.json"
# The flags of older releases, in the order in which their results are concatenated.
_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = {module.__name__: module for module in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


@dataclass(frozen=True)
class SentenceConfig:
    """The defaults are for a checkpoint without these files, and are those of sentence-transformers."""

    pooling_modes: tuple[str, ...] = ("mean",)  # keys of `POOLING_FUNCTIONS`
    output_modules: tuple[nn.Module, ...] = ()  # applied in order to the pooled vector
    max_length: int | None = None  # in tokens
    lowercases: bool = False
    prefix: str = ""  # precedes every text


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _read_pooling_modes(pooling_config: dict[str, Any]) -> tuple[str, ...]:
    flagged_modes = [mode for flag, mode in _MODES_BY_FLAG.items() if pooling_config.get(flag)]
    modes = pooling_config.get("pooling_mode") or flagged_modes or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown_modes := [mode for mode in modes if mode not in POOLING_FUNCTIONS]:
        raise ValueError(f"its pooling mode is {unknown_modes[0]}, and must be one of {', '.join(POOLING_FUNCTIONS)}")
    return modes


def _read_dense_modules(directory: Path) -> list[nn.Module]:
    config = read_json_object(directory / "config.json")
    activation_name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation_name not in _DENSE_ACTIVATIONS or config.get("use_residual"):
        raise ValueError(
            f"its module {directory.name} must have no residual, and one of {', '.join(_DENSE_ACTIVATIONS)}"
        )
    if (directory / "model.safetensors").is_file():
        weights = safetensors.torch.load_file(directory / "model.safetensors")
    else:
        weights = torch.load(directory / "pytorch_model.bin", map_location="cpu", weights_only=True)
    linear = nn.utils.skip_init(nn.Linear, config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return [linear.requires_grad_(False), _DENSE_ACTIVATIONS[activation_name]()]


def _list_modules(directory: Path) -> list[tuple[str, Path]]:
    """Returns the class name and the directory of each module that modules.json lists."""
    modules = []
    for entry in json.loads((directory / MODULES_FILE).read_bytes()):
        if entry["path"] != Path(entry["path"]).name or entry["path"] == "..":
            raise ValueError(f"its {MODULES_FILE} has the path {entry['path']!r}, which must name a subdirectory")
        modules.append((entry["type"].rpartition(".")[2], directory / entry["path"]))
    return modules


def read_sentence_config(directory: Path) -> SentenceConfig:
    """Raises ValueError unless the modules are a Transformer, a Pooling, and any number of Dense and Normalize."""
    if not (directory / MODULES_FILE).is_file():
        return SentenceConfig()
    modules = _list_modules(directory)
    class_names = [class_name for class_name, _ in modules]
    if class_names[:2] != ["Transformer", "Pooling"] or not set(class_names[2:]) <= {"Dense", "Normalize"}:
        raise ValueError(
            f"its {MODULES_FILE} lists {', '.join(class_names)}, and must list Transformer, Pooling, and then only "
            "Dense or Normalize"
        )
    output_modules: list[nn.Module] = []
    for class_name, module_directory in modules[2:]:
        output_modules += _read_dense_modules(module_directory) if class_name == "Dense" else [Normalize()]

    pooling_config = read_json_object(modules[1][1] / "config.json")
    model_config = _read_optional_json(directory / "config_sentence_transformers.json")
    prefix = (model_config.get("prompts") or {}).get(model_config.get("default_prompt_name"), "")
    if prefix and not pooling_config.get("include_prompt", True):
        raise ValueError("its pooling excludes its default prompt (include_prompt), and must include it")
    transformer_config = _read_optional_json(directory / "sentence_bert_config.json")
    return SentenceConfig(
        pooling_modes=_read_pooling_modes(pooling_config),
        output_modules=tuple(output_modules),
        max_length=transformer_config.get("max_seq_length"),
        lowercases=bool(transformer_config.get("do_lower_case")),
        prefix=prefix,
    )
