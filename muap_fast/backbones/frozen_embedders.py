"""Embedders that run a whole model of transformers in float32, and yield its feature vector as the only token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.runtime.overrides import Override, SharedOverrides
from muap_fast.runtime.transfers import to_device

# cuDNN convolves in TF32 by default. The second setting follows the first, unless the caller has set it too.
IEEE_CONVOLUTIONS = SharedOverrides(
    Override.from_attribute(torch.backends.cudnn, "fp32_precision", "ieee"),
    Override.from_attribute(torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
)
MAX_PADDED_TOKENS = {"cpu": 2**11, "cuda": 2**15}  # in one call of a text model


def _sum_tokens(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1)


def _average_tokens(states: Tensor, weights: Tensor) -> Tensor:
    return _sum_tokens(states, weights / weights.sum(1, keepdim=True))


def _select_last_token(states: Tensor, mask: Tensor) -> Tensor:
    return _sum_tokens(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)))


# By sentence-transformers' name. Each maps states [texts, tokens, size], and a float mask [texts, tokens] that is 0 for
# the trailing padding, to [texts, size].
POOLING_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "mean": _average_tokens,
    "mean_sqrt_len_tokens": lambda states, mask: _sum_tokens(states, mask / mask.sum(1, keepdim=True).sqrt()),
    "weightedmean": lambda states, mask: _average_tokens(states, mask * mask.cumsum(1)),
    "lasttoken": _select_last_token,
}


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


class TextFeatureModel(nn.Module):
    """Pools the last hidden states of `model`, unless it has a text feature of its own, as a dual encoder does."""

    def __init__(self, model: Any, pooling_modes: Sequence[str], output_modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.model = model
        self.pooling_modes = pooling_modes
        self.output_modules = nn.Sequential(*output_modules)

    def forward(self, token_ids: Tensor, is_valid: Tensor) -> Tensor:
        """Maps `token_ids` [texts, tokens], whose trailing padding is False in `is_valid`, to [texts, size]."""
        inputs = {"input_ids": token_ids, "attention_mask": is_valid.long()}
        if hasattr(self.model, "get_text_features"):
            return self.model.get_text_features(**inputs).pooler_output
        states = self.model(**inputs, return_dict=True).last_hidden_state
        pooled = [POOLING_FUNCTIONS[mode](states, is_valid.float()) for mode in self.pooling_modes]
        return self.output_modules(torch.cat(pooled, dim=1))


class ImageFeatureModel(nn.Module):
    """Returns the pooled output of `model`, or else the mean of its last hidden states."""

    def __init__(self, model: Any, pixel_mean: Sequence[float], pixel_std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.pixel_mean = nn.Buffer(torch.tensor(pixel_mean)[:, None, None])
        self.pixel_std = nn.Buffer(torch.tensor(pixel_std)[:, None, None])

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps `pixels` [images, 3, height, width], on the scale of 0 to 255, to [images, size]."""
        pixel_values = (pixels.float() - self.pixel_mean) / self.pixel_std
        if hasattr(self.model, "get_image_features"):
            return self.model.get_image_features(pixel_values=pixel_values).pooler_output
        output = self.model(pixel_values=pixel_values, return_dict=True)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state  # [images, tokens, size], or [images, size, height, width]
        return states.mean(1) if states.ndim == 3 else states.mean((2, 3))


@dataclass(frozen=True, eq=False)
class FrozenTextEmbedder:
    model: TextFeatureModel
    max_length: int
    device: torch.device
    dtype: torch.dtype

    def interpolate_positions(self, max_length: int) -> "FrozenTextEmbedder":
        """`max_length` never exceeds the model's, so nothing changes."""
        return self

    @torch.no_grad()
    def __call__(self, token_ids: np.ndarray, token_counts: np.ndarray) -> Tensor:
        """Maps the concatenated `token_ids` of texts with `token_counts` [texts] to [texts, size].

        Texts of similar lengths run together, which limits the padding.
        """
        is_valid = np.arange(token_counts.max()) < token_counts[:, None]
        padded_ids = np.zeros(is_valid.shape, np.int64)
        padded_ids[is_valid] = token_ids
        order = np.argsort(-token_counts, kind="stable")
        features = []
        start = 0
        while start < len(order):
            length = token_counts[order[start]]
            indices = order[start : start + max(1, MAX_PADDED_TOKENS[self.device.type] // length)]
            inputs = [torch.from_numpy(array[indices, :length]) for array in (padded_ids, is_valid)]
            features.append(self.model(*(to_device(tensor, self.device) for tensor in inputs)))
            start += len(indices)
        return torch.cat(features).to(self.dtype)[to_device(torch.from_numpy(order.argsort()), self.device)]


@dataclass(frozen=True, eq=False)
class FrozenImageEmbedder:
    """Takes pixels as a `PatchEmbedder` does. The whole image is its one patch."""

    model: ImageFeatureModel
    hidden_size: int
    image_size: int
    uncropped_side: int | None
    crop: bool
    filter: Literal["bicubic", "bilinear"]
    fingerprint: str
    device: torch.device
    dtype: torch.dtype
    class_embeddings: ClassVar[tuple[()]] = ()

    @property
    def patch_size(self) -> int:
        return self.image_size

    def __call__(self, pixels: Tensor) -> Tensor:
        """Embeds uint8 `pixels` [images, 3, image_size, image_size] as [images, 1, hidden_size]."""
        with IEEE_CONVOLUTIONS:
            return self.model(pixels)[:, None].to(self.dtype)
