"""The LoRA baselines: peft on transformers' SigLIP. A tower runs only for the samples that have its modality."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor

from bench.baselines.siglip import SiglipPreprocessor
from bench.baselines.tower_trainer import CACHE_FILL_BATCH_SIZE, TowerTrainer
from muap_fast.backbones.families import BackboneFamily
from muap_fast.backbones.pretrained import read_pretrained
from muap_fast.config.model import LoraOptions
from muap_fast.modalities.modality import IMAGE, MODALITIES, TEXT
from muap_fast.model.methods.lora import LoraFactors, get_module_names
from muap_fast.training.step.loader import Loader


def _run_layers(tower: Any, hidden_states: Tensor, layer_slice: slice) -> Tensor:
    for layer in list(tower.encoder.layers)[layer_slice]:
        hidden_states = layer(hidden_states, None)
    return hidden_states


def _run_upper_layers(tower: Any, inputs: Tensor, cached_depth: int) -> Tensor:
    """`inputs` is the output of the first `cached_depth` layers or, if that is 0, token ids or pixels."""
    return _run_layers(tower, inputs if cached_depth else tower.embeddings(inputs), slice(cached_depth, None))


def _encode_texts(tower: Any, inputs: Tensor, cached_depth: int) -> Tensor:
    return tower.head(tower.final_layer_norm(_run_upper_layers(tower, inputs, cached_depth)[:, -1]))


def _encode_images(tower: Any, inputs: Tensor, cached_depth: int) -> Tensor:
    return tower.head(tower.post_layernorm(_run_upper_layers(tower, inputs, cached_depth)))


def _build_peft_model(loader: Loader) -> tuple[Any, SiglipPreprocessor]:
    """Returns frozen weights in the engine's precision, with float32 copies of the engine's factors."""
    model = loader.model
    options = model.options
    lora = model.trainables.method.lora
    assert isinstance(options, LoraOptions) and isinstance(lora, LoraFactors)
    pretrained = read_pretrained(model.backbone.identity.name, None, BackboneFamily.registry)
    siglip = pretrained.model.to(model.device_config.device, model.device_config.dtype)
    module_names = get_module_names(model.backbone)
    factors = {module_names[target]: pair for target, pair in lora.split_factors(lora.values.detach()).items()}
    config: Any = {"r": options.lora_rank, "lora_alpha": options.lora_alpha, "target_modules": list(factors)}
    inject_adapter_in_model(LoraConfig(**config), siglip)
    for module_name, (a, b) in factors.items():
        module = siglip.get_submodule(module_name)
        module.lora_A["default"].weight = torch.nn.Parameter(a.clone())
        module.lora_B["default"].weight = torch.nn.Parameter(b.clone())
    return siglip, SiglipPreprocessor(pretrained.directory, siglip.config.text_config.max_position_embeddings)


class PeftTrainer(TowerTrainer):
    """Trains copies of the engine's factors and head on the engine's batches, with all inputs already on the device.

    With `caches_lower_layers`, those inputs are the outputs of the same frozen layers that the engine caches.
    """

    def __init__(self, loader: Loader, caches_lower_layers: bool, compile_backend: str | None) -> None:
        self.siglip, preprocessor = _build_peft_model(loader)
        self._head = copy.deepcopy(loader.model.trainables.head)
        super().__init__(loader, torch.nn.ModuleList([self.siglip, self._head]))
        self._towers = {TEXT: self.siglip.text_model, IMAGE: self.siglip.vision_model}
        device = self._device_config.device
        split = loader.samples.split
        self._inputs = {
            TEXT: preprocessor.tokenize_texts(split.texts).to(device),
            IMAGE: preprocessor.load_pixels(split.images).to(device, self._device_config.dtype),
        }
        self._cached_depth = len(loader.model.encoder.frozen_prefixes[0].layers) if caches_lower_layers else 0
        if self._cached_depth:
            self._cache_lower_layers()
        encode_texts: Callable[..., Tensor] = _encode_texts
        encode_images: Callable[..., Tensor] = _encode_images
        if compile_backend:
            encode_texts = torch.compile(encode_texts, backend=compile_backend, fullgraph=True)
            encode_images = torch.compile(encode_images, backend=compile_backend, fullgraph=True)
        self._encode_functions = {TEXT: encode_texts, IMAGE: encode_images}

    @torch.no_grad()
    def _cache_lower_layers(self) -> None:
        for modality, tower in self._towers.items():
            inputs = self._inputs[modality]
            sample_indices = self._to_device(np.flatnonzero(modality.is_present(self._loader.samples.missing_mask)))
            batches = inputs[sample_indices].split(CACHE_FILL_BATCH_SIZE)
            lower_layers = slice(self._cached_depth)
            outputs = torch.cat([_run_layers(tower, tower.embeddings(batch), lower_layers) for batch in batches])
            self._inputs[modality] = outputs.new_zeros(len(inputs), *outputs.shape[1:])
            self._inputs[modality][sample_indices] = outputs

    def _compute_logits(self, sample_indices: np.ndarray) -> Tensor:
        device = self._device_config.device
        features: dict[str, Tensor] = {}
        presence: dict[str, Tensor] = {}
        for modality, spec in zip(MODALITIES, self._loader.model.encoder.feature_specs, strict=True):
            is_present = modality.is_present(self._loader.samples.missing_mask[sample_indices])
            presence[spec.name] = self._to_device(is_present)
            features[spec.name] = torch.zeros(len(sample_indices), spec.size, device=device)
            if is_present.any():
                inputs = self._inputs[modality][self._to_device(sample_indices[is_present])]
                torch._dynamo.maybe_mark_dynamic(inputs, 0)
                with self._enter_autocast():
                    outputs = self._encode_functions[modality](self._towers[modality], inputs, self._cached_depth)
                features[spec.name][self._to_device(np.flatnonzero(is_present))] = outputs.float()
        return self._head(features, presence)
