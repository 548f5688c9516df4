"""The SigLIP baselines: MuAP on transformers' modules, with inputs from transformers' tokenizer and image processor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast, SiglipImageProcessorPil

from bench.baselines.prompts import encode_one_hot_cases
from muap_fast.backbones.families import BackboneFamily
from muap_fast.backbones.pretrained import read_pretrained
from muap_fast.modalities.image.sources import open_source
from muap_fast.modalities.modality import MODALITIES
from muap_fast.model.heads import NamedTensors
from muap_fast.runtime.transfers import to_device
from muap_fast.training.step.loader import Loader


class SiglipPreprocessor:
    """The default `image_processor_class` gives the engine's pixels. That of torchvision differs slightly."""

    def __init__(
        self, backbone_directory: Path, text_length: int, image_processor_class: Any = SiglipImageProcessorPil
    ) -> None:
        self._text_length = text_length
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(backbone_directory)
        self._image_processor = image_processor_class.from_pretrained(backbone_directory)

    def tokenize_texts(self, texts: Sequence[Any]) -> Tensor:
        """Returns the token ids, [texts, text_length]."""
        keywords: dict[str, Any] = {"padding": "max_length", "truncation": True, "max_length": self._text_length}
        return torch.tensor(self._tokenizer([text.lower() for text in texts], **keywords).input_ids)

    def load_pixels(self, sources: Sequence[Any]) -> Tensor:
        """Returns [sources, 3, image size, image size]. Transparent images are composited over white."""
        images = []
        for source in sources:
            with open_source(source) as file:
                image: Image.Image = Image.open(file)
                if image.has_transparency_data:
                    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
                images.append(image.convert("RGB"))
        return self._image_processor(images, return_tensors="pt").pixel_values


class TowerBatch(NamedTuple):
    """The samples of a batch that go through one tower."""

    inputs: Tensor  # token ids or pixels
    batch_indices: Tensor  # [samples]: each one's index in the batch
    one_hot_cases: Tensor  # [samples, cases]


class SiglipBatch(NamedTuple):
    towers: list[TowerBatch]
    presence: Tensor  # bool [samples, towers]: whether the sample has that tower's modality


def _compute_hidden_states(tower: Any, inputs: Tensor, one_hot_cases: Tensor, table: Tensor) -> Tensor:
    """Returns [samples, tokens, hidden_size], without the prompts. The layers below them save no activations."""
    hidden_states = tower.embeddings(inputs)
    token_count = hidden_states.shape[1]
    layers = list(tower.encoder.layers)
    first_prompt_layer = len(layers) - table.shape[1]
    prompts = (one_hot_cases @ table.flatten(1)).unflatten(1, table.shape[1:]).to(hidden_states.dtype)
    for layer_index, layer in enumerate(layers):
        if layer_index >= first_prompt_layer:
            hidden_states = torch.cat([prompts[:, layer_index - first_prompt_layer], hidden_states], dim=1)
        hidden_states = layer(hidden_states, None)
    return hidden_states[:, -token_count:]


def _encode_texts(tower: Any, *arguments: Tensor) -> Tensor:
    return tower.head(tower.final_layer_norm(_compute_hidden_states(tower, *arguments)[:, -1]))


def _encode_images(tower: Any, *arguments: Tensor) -> Tensor:
    return tower.head(tower.post_layernorm(_compute_hidden_states(tower, *arguments)))


class SiglipBaseline(nn.Module):
    """Has frozen weights in the engine's precision, SDPA, and all token ids and pixels already on the device.

    Both towers run for every sample. With `skips_missing`, a tower runs only for the samples that have its modality.
    """

    def __init__(self, loader: Loader, skips_missing: bool, compile_backend: str | None) -> None:
        super().__init__()
        device = loader.model.device_config.device
        dtype = loader.model.device_config.dtype
        pretrained = read_pretrained(loader.model.backbone.identity.name, None, BackboneFamily.registry)
        self.siglip: Any = pretrained.model.to(device, dtype)
        self._device = device
        self._skips_missing = skips_missing
        self._missing_mask = loader.samples.missing_mask
        preprocessor = SiglipPreprocessor(pretrained.directory, self.siglip.config.text_config.max_position_embeddings)
        self._token_ids = preprocessor.tokenize_texts(loader.samples.split.texts).to(device)
        self._pixels = preprocessor.load_pixels(loader.samples.split.images).to(device, dtype)
        self._encode_functions: list[Any] = [_encode_texts, _encode_images]
        if compile_backend:
            dynamic = None if skips_missing else False  # Shapes are static, except for a skipping tower's sample count.
            self._encode_functions = [
                torch.compile(function, backend=compile_backend, fullgraph=True, dynamic=dynamic)
                for function in self._encode_functions
            ]

    def set_dropout(self, dropout_rate: float) -> None:
        if dropout_rate:
            raise ValueError(f"the SigLIP baselines have no dropout, so dropout_rate must be 0, not {dropout_rate}")

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)

    def build_batch(self, sample_indices: np.ndarray) -> SiglipBatch:
        """Does not synchronize with the device."""
        missing_mask = self._missing_mask[sample_indices]
        presence = np.stack([modality.is_present(missing_mask) for modality in MODALITIES], 1)
        tower_batches = []
        for all_inputs, is_present in zip((self._token_ids, self._pixels), presence.T, strict=True):
            batch_indices = np.flatnonzero(is_present) if self._skips_missing else np.arange(len(sample_indices))
            tower_batches.append(
                TowerBatch(
                    inputs=all_inputs[self._to_device(sample_indices[batch_indices])],
                    batch_indices=self._to_device(batch_indices),
                    one_hot_cases=self._to_device(encode_one_hot_cases(missing_mask[batch_indices])),
                )
            )
        return SiglipBatch(tower_batches, self._to_device(presence))

    def forward(self, batch: SiglipBatch, table: Tensor) -> tuple[NamedTensors, NamedTensors]:
        """Returns the two arguments of `Head.forward`."""
        towers = self.siglip.text_model, self.siglip.vision_model
        features = table.new_zeros(*batch.presence.shape, table.shape[3])
        for tower_index, (inputs, batch_indices, one_hot_cases) in enumerate(batch.towers):
            if self._skips_missing:
                torch._dynamo.maybe_mark_dynamic(inputs, 0)
                torch._dynamo.maybe_mark_dynamic(one_hot_cases, 0)
            if len(batch_indices):
                output = self._encode_functions[tower_index](towers[tower_index], inputs, one_hot_cases, table)
                features[batch_indices, tower_index] = output.float()
        names = [modality.name for modality in MODALITIES]
        named_features: dict[str, Tensor] = dict(zip(names, features.unbind(1), strict=True))
        named_presence: dict[str, Tensor] = dict(zip(names, batch.presence.unbind(1), strict=True))
        return named_features, named_presence
