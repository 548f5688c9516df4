"""What the ViLT baselines share: transformers' model with the engine's weights, and the parts of its layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from muap_fast.backbones.embedders import TextEmbedder
from muap_fast.backbones.families import BackboneFamily
from muap_fast.backbones.pretrained import read_pretrained
from muap_fast.modalities.modality import IMAGE
from muap_fast.model.heads import NamedTensors
from muap_fast.training.step.loader import Loader


def load_cached_images(loader: Loader) -> Tensor:
    """Returns the engine's image embeddings on the device, [samples + 1, image tokens, hidden_size].

    The last entry is the white image that replaces a missing one.
    """
    sample_count = len(loader.samples)
    entry_indices = np.arange(sample_count + 1)
    is_placeholder = entry_indices == sample_count
    embeddings, _ = loader.samples.sources[IMAGE].gather_embeddings(entry_indices % sample_count, is_placeholder)
    return torch.cat(embeddings).unflatten(0, (sample_count + 1, -1))


def get_image_indices(loader: Loader, sample_indices: np.ndarray) -> np.ndarray:
    """Returns each sample's index in a baseline's images. A missing image has that of the white one, the last."""
    is_missing = IMAGE.is_missing(loader.samples.missing_mask[sample_indices])
    return np.where(is_missing, len(loader.samples), sample_indices)


def compile_dynamic(function: Callable[..., Any], compile_backend: str | None) -> Callable[..., Any]:
    """Compiles `function` for shapes that change at every step. Returns it unchanged if `compile_backend` is None."""
    if not compile_backend:
        return function
    torch._dynamo.config.recompile_limit = 64
    shape_config.use_duck_shape = False  # Otherwise sizes that are equal by coincidence cause recompilations.
    return torch.compile(function, backend=compile_backend, dynamic=True, fullgraph=True)


def project_qkv(layer: Any, residual: Tensor) -> Tensor:
    """Maps [..., hidden_size] to [..., 3, heads, head size]. `ViltBaseline.fuse_qkv_weights` must have run."""
    qkv = F.linear(layer.layernorm_before(residual), layer.qkv_weight, layer.qkv_bias)
    return qkv.unflatten(-1, (3, layer.attention.attention.num_attention_heads, -1))


def apply_post_attention(layer: Any, residual: Tensor, context: Tensor, dropout_rate: float) -> tuple[Tensor, Tensor]:
    """Returns the residual and the MLP's update. The next layer adds the update, so that it fuses with that norm."""
    residual = residual + F.dropout(layer.attention.output.dense(context), dropout_rate)
    activations = F.dropout(layer.intermediate(layer.layernorm_after(residual)), dropout_rate)
    return residual, layer.output.dense(activations)


class ViltBaseline(nn.Module):
    """The frozen backbone. Each subclass has its own type of batch, with `one_hot_cases` [samples, cases]."""

    def __init__(self, loader: Loader, dtype: torch.dtype) -> None:
        super().__init__()
        model = loader.model
        self.dtype = dtype
        self.dropout_rate = 0.0
        (feature_spec,) = model.encoder.feature_specs
        self._feature_name = feature_spec.name
        self.vilt: Any = read_pretrained(model.backbone.identity.name, None, BackboneFamily.registry).model
        assert isinstance(model.text_embedder, TextEmbedder)
        positions = model.text_embedder.positions
        self.vilt.embeddings.text_embeddings.position_embeddings = nn.Embedding.from_pretrained(positions.clone())
        self.vilt.to(model.device_config.device, dtype)

    def set_dropout(self, dropout_rate: float) -> None:
        self.dropout_rate = dropout_rate

    def fuse_qkv_weights(self) -> None:
        """Gives each layer `qkv_weight` and `qkv_bias`, so that one matmul computes queries, keys and values."""
        for layer in self.vilt.encoder.layer:
            attention = layer.attention.attention
            linears = attention.query, attention.key, attention.value
            layer.qkv_weight = nn.Parameter(torch.cat([linear.weight for linear in linears]), requires_grad=False)
            layer.qkv_bias = nn.Parameter(torch.cat([linear.bias for linear in linears]), requires_grad=False)

    def add_modality_embeddings(self, text: Tensor, image: Tensor) -> list[Tensor]:
        """Applies dropout to `text` and `image`, both [..., hidden_size], and adds each one's modality embedding."""
        modality_embeddings = self.vilt.embeddings.token_type_embeddings.weight
        return [
            F.dropout(text, self.dropout_rate) + modality_embeddings[0],
            F.dropout(image, self.dropout_rate) + modality_embeddings[1],
        ]

    def encode_batch(self, batch: Any, layer_prompts: list[Tensor | None]) -> Tensor:
        """Returns the text [CLS] tokens before the final norm, [samples, hidden_size].

        `layer_prompts` has [samples, tokens, hidden_size] for each prompted layer, and None for each later one.
        """
        raise NotImplementedError

    def forward(self, batch: Any, table: Tensor) -> tuple[NamedTensors, NamedTensors]:
        """Returns the two arguments of `Head.forward`. ViLT runs for every sample, so its head reads no presence."""
        layer_prompts: list[Tensor | None] = []
        for layer_table in table.unbind(1):
            prompts = (batch.one_hot_cases @ layer_table.flatten(1)).unflatten(1, layer_table.shape[1:])
            layer_prompts.append(prompts.to(self.dtype))
        layer_prompts += [None] * (len(self.vilt.encoder.layer) - len(layer_prompts))
        features = self.vilt.layernorm(self.encode_batch(batch, layer_prompts)).float()
        return {self._feature_name: features}, {}
