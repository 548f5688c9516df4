"""Caches what a unimodal tower computes for each distinct text or image: its prefix output and its feature."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muap_fast.backbones.tower import Tower
from muap_fast.batching.batch import Batch
from muap_fast.batching.features import Features
from muap_fast.batching.samples import EmbeddingSource, Samples
from muap_fast.cache.store import RECORD_DTYPE, find_stored_keys
from muap_fast.embedding.cache_writer import deduplicate_keys, fill_store, locate_store, open_tensor_store
from muap_fast.embedding.embedding_sources import StoredEmbeddings
from muap_fast.embedding.stores import EmbeddingStore, StoreBuilder
from muap_fast.engine.executor import Executor, translate_kernel_errors
from muap_fast.errors import CacheError
from muap_fast.modalities.modality import MODALITIES, Modality, mask_all_except
from muap_fast.model.model import Model
from muap_fast.runtime.console import show_progress

CACHE_FORMAT = 1

NeededModalities = Mapping[Modality, np.ndarray]  # bool [samples] each: whether that modality must be encoded


def find_needed_modalities(missing_masks: Iterable[np.ndarray]) -> NeededModalities:
    """A sample needs a modality if it has it under any of `missing_masks`."""
    always_missing = np.bitwise_and.reduce(list(missing_masks))
    return {modality: modality.is_present(always_missing) for modality in MODALITIES}


def _keep_only_modality(samples: Samples, modality: Modality) -> Samples:
    """Returns a copy of `samples` with every modality except `modality` marked missing."""
    return replace(samples, missing_mask=np.full_like(samples.missing_mask, mask_all_except([modality])))


@dataclass(frozen=True, eq=False)
class CacheEntries:
    """The entries that one split needs in one store of the cache."""

    modality: Modality
    store_settings: dict[str, object]  # They identify the store.
    prototype: Tensor  # [0, vector size], with the dtype and the device of the vectors
    keys: np.ndarray  # [samples], empty for a sample that needs no entry
    vector_counts: np.ndarray  # [samples]

    @property
    def directory(self) -> Path:
        return locate_store(self.store_settings, self.prototype)[0]


def _describe_entries(
    model: Model,
    tower: Tower,
    samples: Samples,
    needed: NeededModalities,
    *,
    content: str,
    prototype: Tensor,
    vector_counts: np.ndarray,
) -> CacheEntries:
    assert samples.cache_keys is not None
    (modality,) = tower.modalities
    store_settings: dict[str, object] = {
        "backbone": tower.fingerprint,
        "holds": f"{modality.name}s {content}",
        "format": CACHE_FORMAT,
        "epsilon": tower.epsilon,
        "kernels": "triton" if model.device_config.use_triton else "torch",
        "computed in": model.device_config.precision,  # Features are stored in float32 under any precision.
    }
    keys = np.where(needed[modality], samples.cache_keys[modality], b"")
    return CacheEntries(modality, store_settings, prototype, keys, vector_counts)


def describe_hidden_states(model: Model, samples: Samples, needed: NeededModalities) -> list[CacheEntries]:
    """Returns the entries for the output of each tower's frozen prefix. A model that adapts nothing needs none."""
    if not model.encoder.is_adapted:
        return []
    entries = []
    for prefix in model.encoder.frozen_prefixes:
        (modality,) = prefix.modalities
        tower_entries = _describe_entries(
            model,
            prefix,
            samples,
            needed,
            content=f"after {len(prefix.layers)} layers",
            prototype=prefix.modality_embeddings[:0],
            vector_counts=samples.sources[modality].count_tokens(np.arange(len(samples)), ~needed[modality]),
        )
        entries.append(tower_entries)
    return entries


def _describe_feature_content(tower: Tower) -> str:
    if not tower.tapped_layers:
        return "as features"
    offsets = ", ".join(str(index - len(tower.layers)) for index in tower.tapped_layers)
    return f"as features with the inputs of layers {offsets}"


def describe_features(model: Model, samples: Samples, needed: NeededModalities) -> list[CacheEntries]:
    """Returns the entries for the output of each unadapted tower."""
    return [
        _describe_entries(
            model,
            tower,
            samples,
            needed,
            content=_describe_feature_content(tower),
            prototype=torch.empty(0, tower.output_size, dtype=torch.float32, device=model.device_config.device),
            vector_counts=np.ones(len(samples), np.int64),
        )
        for tower in model.encoder.towers
    ]


def count_missing_bytes(entries: Sequence[CacheEntries]) -> int:
    """Returns the size of those `entries` that the cache lacks. An entry that several splits share counts once."""
    byte_count = 0
    for directory in {split_entries.directory for split_entries in entries}:
        group = [split_entries for split_entries in entries if split_entries.directory == directory]
        keys, first_indices, _ = deduplicate_keys(np.concatenate([split_entries.keys for split_entries in group]))
        vector_counts = np.concatenate([split_entries.vector_counts for split_entries in group])[first_indices]
        vector_bytes = group[0].prototype.shape[1] * group[0].prototype.itemsize
        entry_bytes = vector_counts * vector_bytes + RECORD_DTYPE.itemsize
        byte_count += int(entry_bytes[~find_stored_keys(directory, keys)].sum())
    return byte_count


def _load_store(
    executor: Executor, samples: Samples, entries: CacheEntries, compute_vectors: Callable[[Batch], Tensor]
) -> tuple[EmbeddingStore, np.ndarray]:
    """Computes the entries that the cache lacks, and returns the store and each sample's entry index in it."""
    keys, first_indices, entry_indices = deduplicate_keys(entries.keys)
    samples = _keep_only_modality(samples, entries.modality)
    vector_counts = entries.vector_counts[first_indices]
    builder = StoreBuilder(vector_counts, entries.prototype)

    def produce_entries(chunks: Iterator[np.ndarray]) -> Generator[tuple[np.ndarray, np.ndarray, Tensor]]:
        for chunk in chunks:
            vectors = [compute_vectors(batch) for batch in executor.iter_batches(samples, first_indices[chunk])]
            chunk_vectors = vectors[0] if len(vectors) == 1 else torch.cat(vectors)
            builder.copy_entries(chunk, chunk_vectors)
            yield chunk, vector_counts[chunk], chunk_vectors

    title = f"Encoding {entries.modality.name}s"
    with open_tensor_store(entries.store_settings, entries.prototype, keys) as store, translate_kernel_errors():
        fill_store(store, first_indices.argsort(), produce_entries, max_token_counts=vector_counts, title=title)
        return builder.build_store(store), entry_indices


def load_hidden_states(executor: Executor, samples: Samples, entries: Sequence[CacheEntries]) -> Samples:
    """Returns `samples` with the outputs of the frozen prefixes as its sources. It may raise CacheError."""

    def compute_hidden_states(tower_index: int, batch: Batch) -> Tensor:
        sequences = executor.run_frozen_layers(batch).towers[tower_index]
        return sequences.hidden_states[: sequences.cu_seqlens[0, len(batch)]]  # without the padding

    sources: dict[Modality, EmbeddingSource] = {}
    for tower_index, tower_entries in enumerate(entries):
        store, entry_indices = _load_store(
            executor, samples, tower_entries, partial(compute_hidden_states, tower_index)
        )
        sources[tower_entries.modality] = StoredEmbeddings(store, entry_indices, placeholder=tower_entries.prototype)
    return replace(samples, sources=sources, hidden_state_modalities=frozenset(sources))


@torch.no_grad()
def load_features(
    executor: Executor, samples: Samples, needed: NeededModalities, hides_progress: bool = False
) -> Samples:
    """Returns `samples` with the outputs of the unadapted towers of `executor`, through the cache if it has space."""
    encoder = executor.model.encoder
    parameters = executor.compute_parameters()
    matrix = parameters.prompt_table.new_zeros(len(samples), sum(spec.size for spec in encoder.feature_specs))
    presence = np.stack([needed[tower.modalities[0]] for tower in encoder.towers], axis=1)
    features = Features(encoder.feature_specs, matrix, torch.from_numpy(presence).to(matrix.device))
    entries = None if samples.cache_keys is None else describe_features(executor.model, samples, needed)

    def compute_feature(name: str, batch: Batch) -> Tensor:
        return executor.compute_features(batch, parameters).values[name]

    for tower_index, tower in enumerate(encoder.towers):
        (modality,) = tower.modalities
        sample_indices = np.flatnonzero(needed[modality])
        values = features.values[tower.name]
        if entries:
            with suppress(CacheError):
                compute_vectors = partial(compute_feature, tower.name)
                store, entry_indices = _load_store(executor, samples, entries[tower_index], compute_vectors)
                values[torch.from_numpy(sample_indices)] = store.fetch_embeddings(entry_indices[sample_indices])
                continue
        title = f"Encoding {modality.name}s"
        with show_progress(title, len(sample_indices), is_hidden=hides_progress) as progress, translate_kernel_errors():
            for batch in executor.iter_batches(_keep_only_modality(samples, modality), sample_indices):
                values[batch.sample_indices] = compute_feature(tower.name, batch)
                progress.advance(len(batch))
    return replace(samples, features=features)
