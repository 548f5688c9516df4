"""The baselines on padded batches: the papers' code rewritten, and SDPA with or without `torch.compile`."""

from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.baselines.prompts import encode_one_hot_cases
from bench.baselines.vilt import (
    ViltBaseline,
    apply_post_attention,
    compile_dynamic,
    get_image_indices,
    load_cached_images,
    project_qkv,
)
from bench.timing import measure_rate
from bench.workloads import MASK_ALIGNMENT, get_text_source
from muap_fast.runtime.transfers import to_device
from muap_fast.training.step.loader import Loader

SDPA_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION)


@dataclass(frozen=True)
class PaddedBatch:
    token_ids: Tensor  # [samples, padded text length]
    text_mask: Tensor  # bool [samples, padded text length]: False at padding
    image_indices: Tensor  # [samples]
    one_hot_cases: Tensor  # [samples, cases]


def pad_batch(loader: Loader, sample_indices: np.ndarray, text_lengths: np.ndarray, padded_length: int) -> PaddedBatch:
    """Pads each text from its entry in `text_lengths` to `padded_length`. Does not synchronize with the device."""
    text_mask = np.arange(padded_length) < text_lengths[:, None]
    token_ids = np.zeros(text_mask.shape, np.int64)
    token_ids[text_mask] = get_text_source(loader).tokens.gather_tokens(sample_indices, text_lengths)[0]
    image_indices = get_image_indices(loader, sample_indices)
    one_hot_cases = encode_one_hot_cases(loader.samples.missing_mask[sample_indices])
    arrays = token_ids, text_mask, image_indices, one_hot_cases
    return PaddedBatch(*(to_device(torch.from_numpy(array), loader.model.device_config.device) for array in arrays))


class PaddedVilt(ViltBaseline):
    """Keeps all of the data's images on the device, followed by the white image."""

    def embed_images(self, image_indices: Tensor) -> Tensor:
        """Returns [samples, image tokens, hidden_size]."""
        raise NotImplementedError

    def embed_inputs(self, token_ids: Tensor, text_mask: Tensor, image_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the embeddings [samples, tokens, hidden_size], and an additive mask [samples, 1, 1, tokens]."""
        position_ids = torch.arange(token_ids.shape[1], device=token_ids.device)[None]
        image = self.embed_images(image_indices)
        text = self.vilt.embeddings.text_embeddings(token_ids, torch.zeros_like(position_ids), position_ids)
        mask = F.pad(torch.where(text_mask, 0.0, -1e4).to(self.dtype), (0, image.shape[1]))
        return torch.cat(self.add_modality_embeddings(text, image), dim=1), mask[:, None, None]


def _append_prompts(hidden_states: Tensor, mask: Tensor, prompts: Tensor | None) -> tuple[Tensor, Tensor]:
    if prompts is None:
        return hidden_states, mask
    return torch.cat([hidden_states, prompts], dim=1), F.pad(mask, (0, prompts.shape[1]))


def _load_pixels(path: Any, image_size: int) -> Tensor:
    """Returns uint8 [image_size, image_size, 3]. It uses Pillow, because the engine's decoder may defer resizing."""
    with Image.open(path) as image:
        return torch.tensor(np.asarray(image.convert("RGB").resize((image_size, image_size), Image.Resampling.BICUBIC)))


class PublishedVilt(PaddedVilt):
    """Runs transformers' own layers in float32 under autocast, on pixels that are already decoded and on the device."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, torch.float32)
        device = loader.model.device_config.device
        dtype = loader.model.device_config.dtype
        self._autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        pixels = [_load_pixels(path, self.vilt.config.image_size).to(device) for path in loader.samples.split.images]
        self._pixels = torch.stack([*pixels, torch.full_like(pixels[0], 255)]).permute(0, 3, 1, 2)
        for layer in self.vilt.encoder.layer:  # The papers' layers have a dropout after the GELU; transformers' don't.
            layer.intermediate = nn.Sequential(layer.intermediate, nn.Dropout(0.0))

    def set_dropout(self, dropout_rate: float) -> None:
        super().set_dropout(dropout_rate)
        for layer in self.vilt.encoder.layer:
            for dropout in (layer.attention.output.dropout, layer.intermediate[1], layer.output.dropout):
                dropout.train()
                dropout.p = dropout_rate

    def embed_images(self, image_indices: Tensor) -> Tensor:
        embeddings = self.vilt.embeddings
        patches = embeddings.patch_embeddings(self._pixels[image_indices] / 127.5 - 1).flatten(2).mT
        class_tokens = embeddings.cls_token.expand(len(image_indices), -1, -1)
        return torch.cat([class_tokens, patches], 1) + embeddings.position_embeddings

    def encode_batch(self, batch: PaddedBatch, layer_prompts: list[Tensor | None]) -> Tensor:
        with self._autocast:
            hidden_states, mask = self.embed_inputs(batch.token_ids, batch.text_mask, batch.image_indices)
            for layer, prompts in zip(self.vilt.encoder.layer, layer_prompts, strict=True):
                hidden_states, mask = _append_prompts(hidden_states, mask, prompts)
                hidden_states = layer(hidden_states, mask)[0]
        return hidden_states[:, 0]


def _run_sdpa_layer(
    layer: Any, residual: Tensor, update: Tensor | None, mask: Tensor, prompts: Tensor | None, model: "SdpaVilt"
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the residual, the MLP's update and the mask."""
    if update is not None:
        residual = residual + F.dropout(update, model.dropout_rate)
    residual, mask = _append_prompts(residual, mask, prompts)
    qkv = project_qkv(layer, residual)
    with sdpa_kernel(model.attention_backend):
        queries, keys, values = (tensor.transpose(1, 2) for tensor in qkv.unbind(2))
        context = F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
    residual, update = apply_post_attention(layer, residual, context, model.dropout_rate)
    return residual, update, mask


class SdpaVilt(PaddedVilt):
    """Has weights in the engine's precision, a fused QKV matrix, SDPA, and the engine's cached image embeddings."""

    def __init__(self, loader: Loader, attention_backend: SDPBackend, compile_backend: str | None) -> None:
        super().__init__(loader, loader.model.device_config.dtype)
        self.attention_backend = attention_backend
        self._images = load_cached_images(loader)
        self.fuse_qkv_weights()
        if compile_backend:
            torch._dynamo.reset()
        # The layers share their compiled code, and no fusion spans two of them.
        self._run_layer = compile_dynamic(_run_sdpa_layer, compile_backend)
        self._embed_inputs = compile_dynamic(self.embed_inputs, compile_backend)

    def embed_images(self, image_indices: Tensor) -> Tensor:
        return self._images[image_indices]

    def encode_batch(self, batch: PaddedBatch, layer_prompts: list[Tensor | None]) -> Tensor:
        residual, mask = self._embed_inputs(batch.token_ids, batch.text_mask, batch.image_indices)
        update = None
        for layer, prompts in zip(self.vilt.encoder.layer, layer_prompts, strict=True):
            residual, update, mask = self._run_layer(layer, residual, update, mask, prompts, self)
        assert update is not None
        return residual[:, 0] + F.dropout(update[:, 0], self.dropout_rate)


def rank_sdpa_backends(loader: Loader, training: bool) -> list[SDPBackend]:
    """Returns the SDPA backends that support a padding mask on this device, fastest first at the first batch's size."""
    (tower,) = loader.model.encoder.towers
    batch_size = loader.schedule.batch_size
    max_length = int(loader.executor.packer.count_tokens(loader.samples, np.arange(batch_size)).max())
    padded_length = max_length + -max_length % MASK_ALIGNMENT
    qkv_shape = batch_size, padded_length, 3, tower.head_count, tower.hidden_size // tower.head_count
    qkv = tower.modality_embeddings.new_empty(qkv_shape).normal_().requires_grad_(training)
    mask = qkv.new_zeros(batch_size, 1, 1, padded_length)

    def run_attention(_round_index: int) -> float:
        queries, keys, values = (tensor.transpose(1, 2) for tensor in qkv.unbind(2))
        context = F.scaled_dot_product_attention(queries, keys, values, mask)
        if training:
            torch.autograd.grad(context, [queries, keys, values], context)
        return 1

    rates = {}
    for backend in SDPA_BACKENDS:
        try:
            with sdpa_kernel(backend):
                rates[backend] = median(measure_rate(run_attention) for _ in range(7))
        except RuntimeError:  # The backend has no kernel for this device, or none that takes a mask.
            continue
    return sorted(rates, key=rates.__getitem__, reverse=True)
