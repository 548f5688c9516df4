"""`muap embed`: the feature vectors that a model's head reads, for one chunk of samples at a time."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from muap_fast.batching.features import concatenate_features
from muap_fast.batching.samples import Samples
from muap_fast.embedding.cache_writer import deduplicate_keys, open_tensor_store
from muap_fast.embedding.stores import MappedStore
from muap_fast.embedding.tower_cache import CacheEntries, describe_features, find_needed_modalities
from muap_fast.engine.executor import Executor
from muap_fast.errors import NumericalError
from muap_fast.inference.logits import compute_features
from muap_fast.modalities.modality import FEATURES, IMAGE
from muap_fast.model.model import Model
from muap_fast.model.parameters import EncoderParameters

COLUMN_SUFFIX = "_embedding"


class EmbeddingBatch(NamedTuple):
    ids: list[str]
    vectors: dict[str, np.ndarray]  # by feature name: float32 [samples, size], with NaN for a missing modality


def get_embedding_sizes(model: Model) -> dict[str, int]:
    """Returns each feature's size by name. The states of tapped layers, which follow a tower's output, are omitted."""
    readout_sizes = {tower.name: tower.readout_size for tower in model.encoder.towers}
    sizes = {spec.name: readout_sizes.get(spec.name, spec.size) for spec in model.encoder.feature_specs}
    extra_images = [modality for modality in model.trainables.head.extra_schema.modalities if modality != FEATURES]
    return sizes | {modality.name: sizes[IMAGE.name] for modality in extra_images}


def _read_stored_vectors(entries: CacheEntries, vectors: np.ndarray) -> np.ndarray:
    """Copies those `entries` that the cache has into `vectors` [samples, size], and returns their sample indices."""
    keys, _, entry_indices = deduplicate_keys(entries.keys)
    sample_indices = np.flatnonzero(entry_indices >= 0)
    with open_tensor_store(entries.store_settings, entries.prototype, keys) as store:
        sample_indices = sample_indices[store.counts[entry_indices[sample_indices]] > 0]
        if len(sample_indices):
            stored = MappedStore(store, entries.prototype.cpu()).fetch_embeddings(entry_indices[sample_indices])
            vectors[sample_indices] = stored.numpy()[:, : vectors.shape[1]]
    return sample_indices


def _read_cache(model: Model, samples: Samples, vectors: dict[str, np.ndarray]) -> np.ndarray:
    """Fills `vectors` from the cache, and returns the missing mask [samples] of what is left to compute.

    Nothing is added to the cache, so a long table cannot fill its disk. Only unadapted towers have cached features.
    """
    missing_mask = samples.missing_mask.copy()
    if samples.cache_keys is None or model.encoder.is_adapted:
        return missing_mask
    entries_by_tower = describe_features(model, samples, find_needed_modalities([samples.missing_mask]))
    for tower, entries in zip(model.encoder.towers, entries_by_tower, strict=True):
        if entries.directory.is_dir():
            missing_mask[_read_stored_vectors(entries, vectors[tower.name])] |= entries.modality.bit
    return missing_mask


@torch.no_grad()
def compute_embeddings(executor: Executor, parameters: EncoderParameters, samples: Samples) -> EmbeddingBatch:
    """Returns the features of all `samples` on the host."""
    sizes = get_embedding_sizes(executor.model)
    vectors = {name: np.full((len(samples), size), np.nan, np.float32) for name, size in sizes.items()}
    remaining = replace(samples, missing_mask=_read_cache(executor.model, samples, vectors), cache_keys=None)
    all_missing = sum(modality.bit for modality in samples.split.modalities)
    sample_indices = np.flatnonzero(remaining.missing_mask != all_missing)
    if len(sample_indices):
        features = concatenate_features(compute_features(executor, parameters, remaining, sample_indices))
        for name, size in sizes.items():
            is_present = features.present[name].cpu().numpy()
            values = features.values[name][:, :size].cpu().numpy()[is_present]
            if not np.isfinite(values).all():
                raise NumericalError(f"the {name} features aren't finite: use --precision fp32, or check the weights")
            vectors[name][sample_indices[is_present]] = values
    return EmbeddingBatch(samples.split.ids, vectors)


def join_embeddings(batches: Iterable[EmbeddingBatch], model: Model) -> dict[str, Any]:
    """Returns the columns of all `batches`: `id`, and float32 [samples, size] for each feature of `model`."""
    batches = list(batches)
    columns: dict[str, Any] = {"id": [sample_id for batch in batches for sample_id in batch.ids]}
    for name, size in get_embedding_sizes(model).items():
        parts = [np.empty((0, size), np.float32), *(batch.vectors[name] for batch in batches)]
        columns[name + COLUMN_SUFFIX] = np.concatenate(parts)
    return columns


def write_embeddings(batches: Iterable[EmbeddingBatch], model: Model, path: Path) -> int:
    """Streams `batches` to a Parquet file, with null for a missing modality, and returns the row count."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sizes = get_embedding_sizes(model)
    vector_fields = [(name + COLUMN_SUFFIX, pa.list_(pa.float32(), size)) for name, size in sizes.items()]
    schema = pa.schema([("id", pa.string()), *vector_fields])
    row_count = 0
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for ids, vectors in batches:
            vector_columns = [
                pa.FixedSizeListArray.from_arrays(
                    matrix.ravel(), matrix.shape[1], mask=pa.array(np.isnan(matrix[:, 0]))
                )
                for matrix in vectors.values()
            ]
            writer.write_batch(pa.record_batch([ids, *vector_columns], schema))
            row_count += len(ids)
    return row_count
