"""Wraps any model of transformers as frozen features: an embedder that runs all of it, and a tower without layers."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from muap_fast.backbones.conversion import copy_to_device
from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.encoders.encoder import ImageEncoder, TextEncoder
from muap_fast.backbones.encoders.sentence_config import SentenceConfig
from muap_fast.backbones.frozen_embedders import (
    FrozenImageEmbedder,
    FrozenTextEmbedder,
    ImageFeatureModel,
    TextFeatureModel,
)
from muap_fast.backbones.identity import compute_weights_fingerprint, list_weight_digests
from muap_fast.backbones.image_processor import ImageGeometry, ImagePreprocessing
from muap_fast.backbones.pretrained import silence_transformers
from muap_fast.backbones.tower import Tower
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.modalities.modality import IMAGE, TEXT, Modality
from muap_fast.runtime.device_config import DeviceConfig
from muap_fast.runtime.seeding import seed_global_generators

# The entries of a config that change the output, and that the shapes of the weights do not reveal.
_ARCHITECTURE_KEYS = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps", "is_decoder")
UNUSED_EPSILON = 1e-12  # A tower without layers has no LayerNorm.


def _select_encoder(model: Any) -> Any:
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _measure_output_size(compute_features: Callable[[], Tensor], modality: Modality) -> int:
    """Runs the model under two seeds, and raises ValueError unless it gives the same finite vector."""
    outputs = []
    for seed in range(2):
        with seed_global_generators(seed), torch.no_grad(), silence_transformers():
            try:
                outputs.append(compute_features())
            except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
                raise ValueError(f"it can't encode one {modality.name} alone: {error}") from error
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-3):
        raise ValueError(f"its output for one {modality.name} is random or not finite, and so can't be cached")
    return outputs[0].shape[1]


def _compute_fingerprint(checkpoint: Checkpoint, module: nn.Module, inputs: object, tokenizer: Tokenizer | None) -> str:
    """`inputs` is a JSON value with the preprocessing and the pooling."""
    architecture = [getattr(checkpoint.config, key, None) for key in _ARCHITECTURE_KEYS]
    return compute_weights_fingerprint([architecture, inputs, list_weight_digests(module)], tokenizer, ())


def _build_tower(fingerprint: str, modality: Modality, size: int, device_config: DeviceConfig, reason: str) -> Tower:
    return Tower(
        fingerprint=fingerprint,
        format=SequenceFormat((modality,), readout="input"),
        modality_embeddings=torch.zeros(1, size, device=device_config.device, dtype=device_config.dtype),
        layers=(),
        head_count=1,
        epsilon=UNUSED_EPSILON,
        final_norm=None,
        frozen_reason=reason,
    )


def wrap_text_model(
    checkpoint: Checkpoint,
    model: Any,
    tokenizer: Tokenizer,
    sentence_config: SentenceConfig,
    device_config: DeviceConfig,
    reason: str,
) -> TextEncoder:
    """`reason` says why the kernels cannot run `model`."""
    assert sentence_config.max_length is not None
    module = TextFeatureModel(_select_encoder(model), sentence_config.pooling_modes, sentence_config.output_modules)
    token_ids = torch.tensor([tokenizer.encode("a cat").ids])
    size = _measure_output_size(lambda: module(token_ids, torch.ones_like(token_ids, dtype=torch.bool)), TEXT)
    module_names = [type(output_module).__name__ for output_module in sentence_config.output_modules]
    inputs = [sentence_config.pooling_modes, module_names, sentence_config.max_length]
    fingerprint = _compute_fingerprint(checkpoint, module, inputs, tokenizer)
    embedder = FrozenTextEmbedder(
        copy_to_device(module, device_config), sentence_config.max_length, device_config.device, device_config.dtype
    )
    tower = _build_tower(fingerprint, TEXT, size, device_config, reason)
    return TextEncoder(checkpoint.make_identity(fingerprint, tokenizer), tower, embedder, tokenizer)


def wrap_image_model(
    checkpoint: Checkpoint,
    model: Any,
    preprocessing: ImagePreprocessing,
    geometry: ImageGeometry,
    device_config: DeviceConfig,
    reason: str,
) -> ImageEncoder:
    """`reason` says why the kernels cannot run `model`."""
    module = ImageFeatureModel(_select_encoder(model), preprocessing.mean, preprocessing.std)
    side = geometry.image_size
    pixels = torch.linspace(0, 255, 3 * side * side).view(1, 3, side, side)
    size = _measure_output_size(lambda: module(pixels), IMAGE)
    fingerprint = _compute_fingerprint(checkpoint, module, [astuple(preprocessing), geometry], None)
    embedder = FrozenImageEmbedder(
        model=copy_to_device(module, device_config),
        hidden_size=size,
        image_size=side,
        uncropped_side=geometry.uncropped_side,
        crop=preprocessing.crop,
        filter=preprocessing.filter,
        fingerprint=fingerprint,
        device=device_config.device,
        dtype=device_config.dtype,
    )
    tower = _build_tower(fingerprint, IMAGE, size, device_config, reason)
    return ImageEncoder(checkpoint.make_identity(fingerprint), tower, embedder)
