"""ViT and DINOv2: one pre-norm tower over an image, read at its class token."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor, nn

from muap_fast.backbones.conversion import (
    LayerModules,
    TowerModules,
    UnsupportedArchitectureError,
    copy_to_device,
    iter_weights_and_biases,
    require_model_type,
)
from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.encoders.encoder import ImageEncoder
from muap_fast.backbones.identity import compute_weights_fingerprint
from muap_fast.backbones.image_processor import ImageGeometry, ImagePreprocessing, build_patch_embedder
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.modalities.modality import IMAGE
from muap_fast.runtime.device_config import DeviceConfig

MODEL_TYPES = ("vit", "dinov2")


def _list_modules[M: nn.Module](parent: nn.Module, module_type: type[M]) -> list[M]:
    return [module for module in parent.modules() if isinstance(module, module_type)]


def _map_layer(block: Any) -> LayerModules:
    """Finds the modules by their order, because their names differ between transformers' releases."""
    attention_norm, mlp_norm = _list_modules(block, nn.LayerNorm)
    query, key, value, output, up, down = _list_modules(block, nn.Linear)
    layer = LayerModules(attention_norm, query, key, value, output, mlp_norm, up, down)
    if hasattr(block, "layer_scale1"):
        return replace(layer, output_scales={"output": block.layer_scale1.lambda1, "down": block.layer_scale2.lambda1})
    return layer


def _map_tower(model: Any) -> TowerModules:
    config = model.config
    require_model_type(config, MODEL_TYPES)
    if getattr(config, "use_swiglu_ffn", False):
        raise UnsupportedArchitectureError("its MLP is a SwiGLU")
    (blocks,) = _list_modules(model, nn.ModuleList)
    layers = [_map_layer(block) for block in blocks]
    if layers[0].query.out_features != config.hidden_size:
        raise UnsupportedArchitectureError("its head_dim is not hidden_size / num_attention_heads")
    return TowerModules(SequenceFormat((IMAGE,)), config, layers, model.layernorm)


def _compute_positions(embeddings: Any, image_size: int) -> Tensor:
    """Returns [1 + patches, hidden_size]. DINOv2's table is for a larger image than its processor yields."""
    patch_size = embeddings.patch_embeddings.projection.kernel_size[0]
    hidden_size = embeddings.cls_token.shape[2]
    tokens = torch.empty(1, 1 + (image_size // patch_size) ** 2, hidden_size)
    return embeddings.interpolate_pos_encoding(tokens, image_size, image_size)[0]


def _iter_fingerprint_tensors(embeddings: Any, tower: TowerModules) -> Iterator[Tensor | None]:
    """The order must never change, because adapters store the fingerprint."""
    yield embeddings.cls_token
    yield embeddings.position_embeddings
    yield from iter_weights_and_biases([embeddings.patch_embeddings.projection, tower.final_norm])
    for layer in tower.layers:
        yield from iter_weights_and_biases([layer.attention_norm, layer.mlp_norm, *layer.linears])
        yield from layer.output_scales.values()


def convert_vit(
    checkpoint: Checkpoint,
    model: Any,
    preprocessing: ImagePreprocessing,
    geometry: ImageGeometry,
    device_config: DeviceConfig,
) -> ImageEncoder:
    """Raises UnsupportedArchitectureError for a model that the kernels cannot run."""
    modules = _map_tower(model)
    tower = modules.convert_tower("", device_config)
    architecture = [tower.head_count, model.config.hidden_act, tower.epsilon, astuple(preprocessing), geometry]
    fingerprint = compute_weights_fingerprint(architecture, None, _iter_fingerprint_tensors(model.embeddings, modules))
    embeddings = copy_to_device(model.embeddings, device_config)
    embedder = build_patch_embedder(
        convolution=embeddings.patch_embeddings.projection,
        positions=_compute_positions(embeddings, geometry.image_size),
        class_embedding=embeddings.cls_token[0, 0],
        preprocessing=preprocessing,
        image_size=geometry.image_size,
        fingerprint=fingerprint,
        device_config=device_config,
    )
    embedder = replace(embedder, uncropped_side=geometry.uncropped_side)
    return ImageEncoder(checkpoint.make_identity(fingerprint), replace(tower, fingerprint=fingerprint), embedder)
