"""A split in the form that the packer reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from muap_fast.batching.features import Features
from muap_fast.data.split import Split
from muap_fast.modalities.modality import TEXT, Modality


class EmbeddingSource(Protocol):
    """Supplies one modality's token embeddings.

    `sample_indices` [samples] indexes the split. `is_missing` [samples] is True where a sample lacks the modality, and
    such a sample gets the modality's placeholder tokens, of which there may be none.
    """

    def count_tokens(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Returns int64 [samples]."""

    def gather_embeddings(self, sample_indices: np.ndarray, is_missing: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
        """Returns matrices [tokens, hidden_size] on the device, and each sample's offset in their concatenation."""

    def locate_embeddings(self, sample_indices: np.ndarray) -> tuple[Tensor, np.ndarray] | None:
        """Returns a matrix that the device already holds, if any, and the offsets of these samples in it."""
        return None


@dataclass(frozen=True)
class Samples:
    """A `split` with the source of each modality's token embeddings. `Packer` gathers its batches from these."""

    split: Split
    sources: Mapping[Modality, EmbeddingSource]
    missing_mask: np.ndarray  # [samples], including the simulated missing modalities
    targets: np.ndarray | None = None  # class indices [samples], or multi-hot [samples, classes]
    # The other fields are for a backbone whose towers each read one modality.
    cache_keys: Mapping[Modality, np.ndarray] | None = None  # [samples] each, or None if the cache is off
    # The modalities whose source holds the output of their tower's frozen prefix, instead of embeddings.
    hidden_state_modalities: frozenset[Modality] = frozenset()
    features: Features | None = None  # the outputs of the unadapted towers

    def __len__(self) -> int:
        return len(self.missing_mask)

    def iter_texts(self, sample_indices: np.ndarray, missing_mask: np.ndarray) -> Iterator[str]:
        """Yields each sample's whole text, or "" where `missing_mask` [len(sample_indices)] removes it."""
        for index, is_present in zip(sample_indices.tolist(), TEXT.is_present(missing_mask).tolist(), strict=True):
            yield (self.split.texts[index] or "") if is_present else ""

    def get_features(self, sample_indices: np.ndarray, missing_mask: np.ndarray) -> Features:
        """Selects from `features`, without the vectors that `missing_mask` [len(sample_indices)] removes."""
        assert self.features is not None
        specs = self.features.specs
        required_bits = np.array([sum(modality.bit for modality in spec.modalities) for spec in specs])
        presence = self.features.presence.new_tensor((missing_mask[:, None] & required_bits) == 0)
        features = Features(specs, self.features.matrix[np.asarray(sample_indices)], presence)
        for values, is_present in zip(features.values.values(), presence.unbind(1), strict=True):
            values.mul_(is_present[:, None])
        return features
