"""The peft adapter of --lora-from. The run stores a copy of it, so that it resumes without the original."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from muap_fast.artifacts.peft_adapter import MAX_NAME_LENGTH, PeftAdapter, PeftModule, load_peft_adapter
from muap_fast.backbones.backbone import Backbone
from muap_fast.config.data import resolve_path
from muap_fast.config.model import PROJECTIONS, LoraOptions
from muap_fast.errors import ArtifactError, ConfigError
from muap_fast.model.low_rank import LowRankTarget
from muap_fast.model.methods.lora import LoraFactors, get_module_names
from muap_fast.model.model import Model
from muap_fast.runtime.distributed import get_distributed_context
from muap_fast.storage.run_files import LORA_FROM


def resolve_lora_from(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `overrides` with an absolute `lora_from`, so that it equals the stored one in any working directory."""
    if not overrides.get("lora_from"):
        return dict(overrides)
    return {**overrides, "lora_from": resolve_path(overrides["lora_from"])}


def read_initial_lora(directory: str | None, run_directory: Path) -> PeftAdapter | None:
    """Returns the run's copy of the adapter in `directory` if it has one, or else the original. Rank 0 reads it."""
    if not directory:
        return None

    def load_copy_or_original() -> PeftAdapter:
        copy_directory = run_directory / LORA_FROM
        try:
            return load_peft_adapter(copy_directory if copy_directory.exists() else Path(directory))
        except ArtifactError as error:
            raise ArtifactError(f"--lora-from: {error}") from error

    return get_distributed_context().run_on_main_and_broadcast(load_copy_or_original)


def _match_modules(adapter: PeftAdapter, backbone: Backbone) -> dict[LowRankTarget, PeftModule]:
    """A name may have a prefix, if `adapter` was trained on a model that wraps the backbone in a task's head."""
    module_names = get_module_names(backbone)
    towers = {tower.name: tower for tower in backbone.towers}
    modules = {}
    for name, module in adapter.modules.items():
        quoted_name = repr(name[:MAX_NAME_LENGTH])
        target = next((target for target, suffix in module_names.items() if f".{name}".endswith(f".{suffix}")), None)
        if target is None or target in modules:
            raise ArtifactError(
                f"--lora-from: the adapter has factors for {quoted_name}, but LoRA supports only one pair for each "
                f"Linear of this backbone's transformer layers, such as {next(iter(module_names.values()), None)!r}"
            )
        expected_shape = list(towers[target.tower].layers[target.layer].get_linear(target.projection).weight.shape)
        actual_shape = [len(module.b), module.a.shape[1]]
        if actual_shape != expected_shape:
            raise ArtifactError(
                f"--lora-from: the update of {quoted_name} is {actual_shape}, and that weight is {expected_shape}: "
                "point --backbone at the adapter's base model"
            )
        modules[target] = module
    return modules


def _require_coverage(modules: Mapping[LowRankTarget, PeftModule], options: LoraOptions, backbone: Backbone) -> None:
    """Raises ConfigError, which names every setting to change, unless the model has room for all `modules`."""
    depths = {tower.name: tower.depth for tower in backbone.towers}
    rank = max(len(module.a) for module in modules.values())
    layer_count = max(depths[target.tower] - target.layer for target in modules)
    projections = {target.projection for target in modules}
    requirements = []
    if rank > options.lora_rank:
        requirements.append(f"--lora-rank {rank} or more")
    if layer_count > options.lora_layer_count:
        requirements.append(f"--lora-layers {layer_count} or more")
    if not projections <= set(options.list_lora_targets()):
        names = ",".join(name for name in PROJECTIONS if name in projections)
        requirements.append(f"--lora-targets that include {names}")
    if requirements:
        raise ConfigError(f"--lora-from: the adapter needs {', and '.join(requirements)}")


@torch.no_grad()
def load_initial_lora(adapter: PeftAdapter, model: Model) -> None:
    """Makes the updates of the new `model` equal to those of `adapter`.

    Projections and ranks that `adapter` lacks keep their random A and their zero B, so they add nothing but can train.
    """
    options = model.options
    lora = model.trainables.method.lora
    assert isinstance(options, LoraOptions) and isinstance(lora, LoraFactors)
    modules = _match_modules(adapter, model.backbone)
    _require_coverage(modules, options, model.backbone)
    factors = lora.split_factors(lora.values.detach())
    for target, module in modules.items():
        rank = len(module.a)
        factors[target].a[:rank].copy_(module.a)
        factors[target].b[:, :rank].copy_(module.b * (module.scale / options.lora_scale))
