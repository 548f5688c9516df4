"""Builds a split's `Samples`, and precomputes what a cacheable backbone computes only once."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
from rich import filesize

from muap_fast.backbones.frozen_embedders import FrozenTextEmbedder
from muap_fast.batching.samples import EmbeddingSource, Samples
from muap_fast.cache.directory import get_free_bytes, get_image_cache_directory
from muap_fast.cache.store import KEY_DTYPE
from muap_fast.data.split import Split
from muap_fast.embedding.embedding_sources import FrozenTextFeatures, StoredEmbeddings, TextEmbeddings
from muap_fast.embedding.extra_features import load_all_features
from muap_fast.embedding.images import PreparedImages
from muap_fast.embedding.tower_cache import (
    count_missing_bytes,
    describe_features,
    describe_hidden_states,
    find_needed_modalities,
    load_hidden_states,
)
from muap_fast.engine.executor import Executor
from muap_fast.errors import CacheError
from muap_fast.modalities.modality import IMAGE, TEXT, Modality
from muap_fast.modalities.text import TokenizedTexts, tokenize_texts
from muap_fast.model.model import Model
from muap_fast.runtime.console import logger

MAX_FRACTION_OF_FREE_SPACE = 0.9  # The rest is left for checkpoints, results and other programs.


def _hash_contents(contents: Iterable[bytes]) -> np.ndarray:
    return np.array([hashlib.sha256(content).digest()[: KEY_DTYPE.itemsize] for content in contents], KEY_DTYPE)


def _compute_cache_keys(tokens: TokenizedTexts, images: PreparedImages, split: Split) -> dict[Modality, np.ndarray]:
    image_keys = images.get_cache_keys()
    keys = {TEXT: _hash_contents(tokens.ids[start:end].tobytes() for start, end in pairwise(tokens.offsets))}
    for modality, indices in split.get_image_indices().items():
        keys[modality] = _hash_contents(image_keys[index] if index >= 0 else b"" for index in indices.tolist())
    return keys


def make_samples(
    model: Model,
    split: Split,
    images: PreparedImages,
    *,
    missing_mask: np.ndarray | None = None,
    targets: np.ndarray | None = None,
    tokens: TokenizedTexts | None = None,
) -> Samples:
    """Returns `split` as `Samples`, with the text and image embeddings of the backbone of `model` as its sources.

    `missing_mask` defaults to that of `split`, and `tokens` to the result of tokenizing its texts. `targets` is the
    result of `Dataset.encode_targets`, or None for prediction.
    """
    backbone = model.backbone
    max_length = model.options.max_text_len
    assert max_length is not None and split.image_indices is not None
    tokens = tokens or tokenize_texts(split.texts, backbone.tokenizer, max_length)
    text_source: EmbeddingSource
    if isinstance(model.text_embedder, FrozenTextEmbedder):
        text_source = FrozenTextFeatures(tokens, model.text_embedder, max_length)
    elif backbone.get_tower(TEXT).is_unimodal:
        # A unimodal tower does not run for a sample that lacks its modality, so its placeholder has no tokens.
        text_source = TextEmbeddings(tokens, model.text_embedder, max_length, placeholder_length=0)
    else:
        text_source = TextEmbeddings(tokens, model.text_embedder, max_length)
    image_source = StoredEmbeddings(images.store, split.image_indices, images.embedding.placeholder)
    if backbone.get_tower(IMAGE).is_unimodal:
        image_source = replace(image_source, placeholder=image_source.placeholder[:0])
    sources: dict[Modality, EmbeddingSource] = {TEXT: text_source, IMAGE: image_source}
    cache_keys = None
    if backbone.is_cacheable and images.digests is not None:
        cache_keys = _compute_cache_keys(tokens, images, split)
    return Samples(split, sources, split.missing_mask if missing_mask is None else missing_mask, targets, cache_keys)


def _check_disk_space(hidden_state_bytes: int, feature_bytes: int) -> bool:
    """Logs how many bytes the tower cache still needs, and returns whether its disk has space for all of them."""
    required_bytes = hidden_state_bytes + feature_bytes
    if not required_bytes:
        return True
    directory = get_image_cache_directory()
    free_bytes = get_free_bytes(directory)
    has_space = required_bytes <= MAX_FRACTION_OF_FREE_SPACE * free_bytes
    state = f"where {filesize.decimal(free_bytes)} is free" if free_bytes else "which is read-only or full"
    message = f"The tower cache needs {filesize.decimal(required_bytes)} more in {directory}, {state}."
    if not has_space and hidden_state_bytes:
        message += (
            " Continuing without it: the results are the same, but every step runs every layer. "
            "Set MUAP_CACHE to use another disk."
        )
    logger.info(message)
    return has_space


def precompute_splits(
    executor: Executor, splits: Mapping[str, tuple[Samples, Iterable[np.ndarray]]]
) -> dict[str, Samples]:
    """Returns each split's samples with hidden states or features that serve any of its missing masks.

    The disk space is checked first for all splits together, including the features that the probe adds later.
    """
    model = executor.model
    results = {name: samples for name, (samples, _) in splits.items()}
    if not model.backbone.is_cacheable:
        return results
    needed = {name: find_needed_modalities(missing_masks) for name, (_, missing_masks) in splits.items()}
    hidden_state_entries = {}
    feature_entries = []
    for name, samples in results.items():
        if samples.cache_keys is not None:
            hidden_state_entries[name] = describe_hidden_states(model, samples, needed[name])
            feature_entries += describe_features(model, samples, needed[name])
    hidden_state_bytes = count_missing_bytes(list(chain(*hidden_state_entries.values())))
    has_space = _check_disk_space(hidden_state_bytes, count_missing_bytes(feature_entries))
    if not model.encoder.is_adapted:
        return {name: load_all_features(executor, samples, needed[name]) for name, samples in results.items()}
    for name, entries in hidden_state_entries.items():
        if has_space or not count_missing_bytes(entries):
            try:
                results[name] = load_hidden_states(executor, results[name], entries)
            except CacheError as error:  # Another process has used the space since the check.
                logger.info(f"Continuing without the tower cache for the {name} split: {error}")
                has_space = False
    return results


def precompute_samples(executor: Executor, samples: Samples, missing_masks: Iterable[np.ndarray]) -> Samples:
    """Like `precompute_splits` for one split, except that the disk space for features is not checked again."""
    if not executor.model.backbone.is_cacheable or samples.features is not None:
        return samples
    if not executor.model.encoder.is_adapted:
        return load_all_features(executor, samples, find_needed_modalities(missing_masks))
    return precompute_splits(executor, {"scored": (samples, missing_masks)})["scored"]
