"""The view of a micro-batch that `PromptMethod.per_sample` receives."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.batching.batch import Batch
from muap_fast.modalities.modality import IMAGE, TEXT, Modality
from muap_fast.runtime.ragged import compute_start_offsets
from muap_fast.runtime.transfers import to_device


class PaddedTokens(NamedTuple):
    """One modality's tokens, special ones included, before dropout and the modality embedding."""

    rows: Tensor  # float32 [samples, longest sequence, hidden_size], with zeros where `mask` is False
    mask: Tensor  # bool [samples, longest sequence], all False for a sample that lacks the modality

    def mean(self) -> Tensor:
        """Returns [samples, hidden_size], with zeros for a sample that lacks the modality."""
        return self.rows.sum(1) / self.mask.sum(1, keepdim=True).clamp(min=1)


@dataclass(frozen=True)
class EmbeddedSamples:
    _batch: Batch
    _hidden_size: int
    _device: torch.device

    @cached_property
    def cases(self) -> Tensor:
        """The missing mask, as int64 [samples]."""
        return to_device(torch.from_numpy(self._batch.missing_mask.astype(np.int64)), self._device)

    @cached_property
    def text(self) -> PaddedTokens:
        return self._pad_tokens(TEXT)

    @cached_property
    def image(self) -> PaddedTokens:
        return self._pad_tokens(IMAGE)

    def _locate_tokens(self, modality: Modality) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Returns hidden states [tokens, hidden_size], and each sample's offset and token count in them."""
        offsets, token_counts = np.zeros((2, len(self._batch)), np.int64)
        for sequences in self._batch.towers.values():
            if modality in sequences.format.modalities:
                selection = slice(len(sequences.output_index)), sequences.format.modalities.index(modality)
                all_offsets = compute_start_offsets(sequences.token_counts.ravel())
                offsets[sequences.output_index] = all_offsets.reshape(sequences.token_counts.shape)[selection]
                token_counts[sequences.output_index] = sequences.token_counts[selection]
                token_counts[modality.is_missing(self._batch.missing_mask)] = 0
                return sequences.hidden_states, offsets, token_counts
        return torch.zeros(1, self._hidden_size, device=self._device), offsets, token_counts

    def _pad_tokens(self, modality: Modality) -> PaddedTokens:
        hidden_states, offsets, token_counts = self._locate_tokens(modality)
        positions = np.arange(max(1, int(token_counts.max())))
        host_indices = np.where(positions < token_counts[:, None], offsets[:, None] + positions, -1)
        token_indices = to_device(torch.from_numpy(host_indices), self._device)
        mask = token_indices >= 0
        tokens = F.pad(hidden_states[token_indices].float(), (0, self._hidden_size - hidden_states.shape[1]))
        return PaddedTokens(tokens * mask[..., None], mask)
