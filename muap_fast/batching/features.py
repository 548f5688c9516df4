"""The named feature vectors that encoders produce and heads consume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from muap_fast.modalities.modality import Modality


@dataclass(frozen=True)
class FeatureSpec:
    """Describes one feature vector of a sample."""

    name: str  # its key in the arguments of `Head.forward`
    modalities: tuple[Modality, ...]  # from which the vector is computed
    size: int


class FeatureEncoder(Protocol):
    """Computes one vector for each sample from some of its modalities. A transformer `Tower` is one.

    The output of an encoder with one modality depends on that text or image alone, so it can be cached for each item.
    """

    @property
    def name(self) -> str: ...

    @property
    def modalities(self) -> tuple[Modality, ...]: ...

    @property
    def output_size(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Identifies the weights and the preprocessing. It is part of the cache key."""


def get_feature_spec(encoder: FeatureEncoder) -> FeatureSpec:
    return FeatureSpec(encoder.name, encoder.modalities, encoder.output_size)


@dataclass(frozen=True, eq=False)
class Features:
    """The feature vectors of some samples, side by side in one matrix so that one call moves or indexes them all."""

    specs: tuple[FeatureSpec, ...]
    matrix: Tensor  # float32 [samples, sum of the sizes], with zeros where a vector is not present
    presence: Tensor  # bool [samples, specs]

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def values(self) -> dict[str, Tensor]:
        """Maps each feature's name to its columns of `matrix`, [samples, size], without copying them."""
        columns = self.matrix.split([spec.size for spec in self.specs], dim=1)
        return {spec.name: column for spec, column in zip(self.specs, columns, strict=True)}

    @property
    def present(self) -> dict[str, Tensor]:
        """Maps each feature's name to its column of `presence`, [samples], without copying it."""
        return {spec.name: column for spec, column in zip(self.specs, self.presence.unbind(1), strict=True)}

    def append_feature(self, spec: FeatureSpec, values: Tensor, is_present: Tensor) -> "Features":
        """Returns a copy that also has `values` [samples, spec.size] wherever `is_present` [samples] is True."""
        matrix = torch.cat([self.matrix, values * is_present[:, None]], dim=1)
        return Features((*self.specs, spec), matrix, torch.cat([self.presence, is_present[:, None]], dim=1))

    def select_samples(self, sample_indices: Tensor) -> "Features":
        return replace(self, matrix=self.matrix[sample_indices], presence=self.presence[sample_indices])


def concatenate_features(batches: Sequence[Features]) -> Features:
    """Joins the samples of `batches`, which must not be empty and must share their specs."""
    matrix = torch.cat([batch.matrix for batch in batches])
    presence = torch.cat([batch.presence for batch in batches])
    return Features(batches[0].specs, matrix, presence)
