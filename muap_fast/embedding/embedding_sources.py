"""The implementations of `EmbeddingSource`: one reads a store, and the others embed token ids for each batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from muap_fast.backbones.embedders import TextEmbedder
from muap_fast.backbones.frozen_embedders import FrozenTextEmbedder
from muap_fast.batching.samples import EmbeddingSource
from muap_fast.embedding.stores import DeviceStore, EmbeddingStore, record_stream
from muap_fast.modalities.text import TokenizedTexts
from muap_fast.runtime.ragged import compute_start_offsets
from muap_fast.runtime.transfers import to_device

EMPTY_TEXT_LENGTH = 2  # [CLS] and [SEP]


@dataclass(frozen=True, eq=False)
class StoredEmbeddings(EmbeddingSource):
    store: EmbeddingStore
    entry_indices: np.ndarray  # [samples]: each sample's entry in `store`, or a negative number if it has none
    placeholder: Tensor  # [tokens, hidden_size], for a sample that lacks the modality

    def count_tokens(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        entry_indices = self.entry_indices[sample_indices[~is_missing]]
        assert (entry_indices >= 0).all(), "the store was not filled for this missing mask"
        token_counts = np.full(len(sample_indices), len(self.placeholder), np.int64)
        token_counts[~is_missing] = self.store.token_counts[entry_indices]
        return token_counts

    def gather_embeddings(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
        embeddings = self.store.fetch_embeddings(self.entry_indices[sample_indices[~is_missing]])
        offsets = compute_start_offsets(np.where(is_missing, 0, self.count_tokens(sample_indices, is_missing)))
        if not is_missing.any():
            return [embeddings], offsets
        return [embeddings, record_stream(self.placeholder)], np.where(is_missing, len(embeddings), offsets)

    def locate_embeddings(self, sample_indices: np.ndarray) -> tuple[Tensor, np.ndarray] | None:
        if not isinstance(self.store, DeviceStore):
            return None
        return self.store.locate_embeddings(self.entry_indices[sample_indices])


@dataclass(frozen=True, eq=False)
class TextEmbeddings(EmbeddingSource):
    tokens: TokenizedTexts
    embedder: TextEmbedder
    max_text_len: int
    placeholder_length: int = EMPTY_TEXT_LENGTH  # A missing text is the empty text, or has no tokens.

    def count_tokens(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        max_lengths = np.where(is_missing, self.placeholder_length, self.max_text_len)
        return self.tokens.count_tokens(sample_indices, max_lengths)

    def gather_embeddings(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
        token_counts = self.count_tokens(sample_indices, is_missing)
        ids_and_positions = np.array(self.tokens.gather_tokens(sample_indices, token_counts), np.int32)
        token_ids, positions = to_device(torch.from_numpy(ids_and_positions), self.embedder.words.device)
        return [self.embedder(token_ids, positions)], compute_start_offsets(token_counts)


@dataclass(frozen=True, eq=False)
class FrozenTextFeatures(EmbeddingSource):
    """Each text is one token, its feature vector. `gather_embeddings` is called only for samples that have a text."""

    tokens: TokenizedTexts
    embedder: FrozenTextEmbedder
    max_text_len: int

    def count_tokens(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        return (~is_missing).astype(np.int64)

    def gather_embeddings(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
        assert not is_missing.any()
        token_counts = self.tokens.count_tokens(sample_indices, self.max_text_len)
        token_ids, _ = self.tokens.gather_tokens(sample_indices, token_counts)
        return [self.embedder(token_ids, token_counts)], np.arange(len(sample_indices))
