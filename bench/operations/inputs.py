"""Random inputs for the operations, with the shapes that they have in a training step."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bench.workloads import MASK_ALIGNMENT, WORKLOADS
from muap_fast.runtime.device_config import DeviceConfig
from muap_kernels.primitives.dropout import Dropout
from muap_kernels.primitives.varlen import CASE_COUNT, VarlenMetadata
from muap_kernels.primitives.weights import FrozenLinear

TEXT_MISSING_SHARE = 0.35
MISSING_TEXT_TOKEN_COUNT = 2  # [CLS] and [SEP]


@dataclass(frozen=True)
class Shape:
    """The defaults are those of ViLT-B/32's last prompted layer."""

    workload: str = "memes"
    sample_count: int = 256
    non_text_token_count: int = 145 + 5 * 16  # a sample's image tokens, and the prompts of five earlier layers
    prompt_length: int = 16
    hidden_size: int = 768
    intermediate_size: int = 3072
    head_count: int = 12
    dropout_rate: float = 0.0


def get_shapes(batch_size: int) -> dict[str, Shape]:
    default = Shape(sample_count=batch_size)
    return {
        "memes": default,
        "dropout": replace(default, workload="imdb", dropout_rate=0.1),
        "small": replace(default, sample_count=2),
        "untuned": Shape(
            workload="untuned",
            sample_count=batch_size // 3 + 1,
            non_text_token_count=119,
            prompt_length=11,
            hidden_size=576,
            intermediate_size=1840,
            head_count=6,
        ),
        "tiny": Shape(
            sample_count=3, non_text_token_count=5, prompt_length=2, hidden_size=32, intermediate_size=64, head_count=2
        ),
    }


@dataclass
class InputFactory:
    """Creates random tensors for one packed batch of `shape`, on the device and in the dtype of `device_config`."""

    shape: Shape
    device_config: DeviceConfig

    @cached_property
    def sequence_lengths(self) -> np.ndarray:
        """[samples]: each sample's token count, including this layer's prompt."""
        shape = self.shape
        rng = np.random.default_rng(0)
        text_lengths = WORKLOADS[shape.workload].draw_text_lengths(shape.sample_count, rng)
        is_text_missing = rng.random(shape.sample_count) < TEXT_MISSING_SHARE
        text_lengths = np.where(is_text_missing, MISSING_TEXT_TOKEN_COUNT, text_lengths)
        return text_lengths + shape.non_text_token_count + shape.prompt_length

    @property
    def token_count(self) -> int:
        return int(self.sequence_lengths.sum())

    def to_int32_tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device_config.device)

    @cached_property
    def metadata(self) -> VarlenMetadata:
        """Describes a layer that appends a prompt to each sample."""
        sample_indices = np.arange(self.shape.sample_count)
        prompt_length = self.shape.prompt_length
        cu_seqlens = np.append(0, self.sequence_lengths.cumsum())
        sample_index_by_token = np.append(
            np.repeat(sample_indices, self.sequence_lengths - prompt_length), np.repeat(sample_indices, prompt_length)
        )
        return VarlenMetadata(
            cu_seqlens=self.to_int32_tensor(cu_seqlens),
            host_cu_seqlens=cu_seqlens,
            max_seqlen=int(self.sequence_lengths.max()),
            table_index=self.to_int32_tensor(sample_indices % CASE_COUNT),
            source_indices=self.to_int32_tensor(sample_index_by_token.argsort(kind="stable")),
        )

    @cached_property
    def token_mask(self) -> Tensor:
        """bool [samples, padded length]: False at the padding of the equivalent padded batch."""
        max_length = self.sequence_lengths.max()
        positions = np.arange(max_length + -max_length % MASK_ALIGNMENT)
        return torch.tensor(positions < self.sequence_lengths[:, None], device=self.device_config.device)

    def make_additive_mask(self) -> Tensor:
        """Returns the mask that a padded baseline adds to its attention scores, [samples, padded length]."""
        return torch.where(self.token_mask, 0.0, -1e4).to(self.device_config.dtype)

    def pad_tokens(self, packed: Tensor) -> Tensor:
        """Converts `packed` [tokens, size] to [samples, padded length, size]."""
        return packed.new_zeros(*self.token_mask.shape, packed.shape[1]).index_put_((self.token_mask,), packed)

    def pack_tokens(self, padded: Tensor) -> Tensor:
        """Converts `padded` [samples, padded length, ...] to [tokens, size]."""
        return padded[self.token_mask].flatten(1)

    @cached_property
    def dropout(self) -> Dropout | None:
        return self.make_dropout() if self.shape.dropout_rate else None

    def make_dropout(self) -> Dropout:
        keys = self.to_int32_tensor(np.random.default_rng(1).integers(2**31, size=self.token_count))
        return Dropout(keys, 0, self.shape.dropout_rate)

    def make_tensor(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(sizes, device=self.device_config.device, dtype=dtype or self.device_config.dtype)

    def make_activations(self, feature_size: int | None = None) -> Tensor:
        """Returns a [tokens, `feature_size`] matrix. The default size is the hidden size."""
        return self.make_tensor(self.token_count, feature_size or self.shape.hidden_size)

    def make_linear(self, input_size: int, output_size: int) -> FrozenLinear:
        weight = self.make_tensor(output_size, input_size) * input_size**-0.5
        return FrozenLinear(weight, self.make_tensor(output_size))
