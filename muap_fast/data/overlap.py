"""Finds the scored samples that also occur in training: exactly during a run, and later from its adapter's sketch."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from muap_fast.config.base import StoredModel
from muap_fast.data.bloom_filter import MAX_FILTER_BYTES, BloomFilter
from muap_fast.data.groups import (
    drop_uninformative_keys,
    find_linking_texts,
    hash_all_modalities,
    hash_feature_only_samples,
    mix_extra_modalities,
)
from muap_fast.data.hashes import NULL_HASH, get_distinct_hashes, hash_strings
from muap_fast.data.signature_keys import compute_probe_keys, compute_stored_keys
from muap_fast.data.signatures import BATCH_SIZE, compute_descriptors
from muap_fast.data.split import NO_IMAGE, Split

# The number of earlier runs in a sketch that is read, and in one that is written. With the latter, adapter.json stays
# within its size limit even if every filter has the maximum size.
MAX_EARLIER_RUNS_READ = 64
MAX_EARLIER_RUNS_WRITTEN = 48
BITS_PER_IMAGE = 40
# A signature lookup probes many keys, so that filter takes only as many keys as keep its false positives negligible.
MAX_SIGNATURE_KEYS = 8 * MAX_FILTER_BYTES // BITS_PER_IMAGE
# With one probe this gives 6% false positives: a table of training texts is recognized, but one guessed text is not.
BITS_PER_CONTENT = 16


@dataclass(frozen=True, eq=False)
class Overlap:
    is_seen: np.ndarray  # bool [samples]: the sample's image, text or named group also occurs in training
    is_duplicate: np.ndarray  # bool [samples]: its entire content does

    def __or__(self, other: "Overlap") -> "Overlap":
        return Overlap(self.is_seen | other.is_seen, self.is_duplicate | other.is_duplicate)


def find_overlap(train: Split, split: Split) -> Overlap:
    """Compares two splits of one data set. Near-duplicates count; boilerplate texts and placeholder images do not."""
    train_hashes = train.near_hashes
    scored_hashes = split.near_hashes
    # A hold-out makes a boilerplate text rarer in `train`, so frequencies come from the split before the hold-out.
    grouped_split = split.held_out_from or train
    informative_images = [drop_uninformative_keys(grouped_split, keys) for keys in grouped_split.near_image_hashes]
    train_images = train.near_image_hashes[np.isin(train.near_image_hashes, informative_images)]
    train_texts = train_hashes.texts[np.isin(train_hashes.texts, find_linking_texts(grouped_split))]

    # A sample that has only a text is a duplicate even if training had an image with that text.
    is_duplicate = np.isin(hash_all_modalities(split), get_distinct_hashes(hash_all_modalities(train), train_texts))
    is_seen = is_duplicate | np.isin(split.near_image_hashes, get_distinct_hashes(train_images)).any(0)
    is_seen |= np.isin(scored_hashes.texts, get_distinct_hashes(train_texts))
    train_features = get_distinct_hashes(hash_feature_only_samples(train, grouped_split))
    is_seen |= np.isin(hash_feature_only_samples(split, grouped_split), train_features)
    if train.groups and split.groups:
        is_seen |= np.isin(hash_strings(split.groups), get_distinct_hashes(hash_strings(train.groups)))
    return Overlap(is_seen, is_duplicate)


def _build_signature_filter(train: Split, is_informative: np.ndarray) -> BloomFilter | None:
    """Returns a filter with one image of each cluster among the samples of `is_informative`, bool [samples]."""
    if train.signatures is None or not is_informative.any():
        return None
    _, first_samples = np.unique(train.near_hashes.images[is_informative], return_index=True)
    signature_indices = train.signatures.indices[is_informative][first_samples[:MAX_SIGNATURE_KEYS]]
    keys = compute_stored_keys(*compute_descriptors(train.signatures.table, signature_indices))
    return BloomFilter.from_keys(keys, BITS_PER_IMAGE) if len(keys) else None


class RunSketch(StoredModel):
    """Bloom filters of the training samples of one run. The field names are keys in adapter.json."""

    pictures: BloomFilter  # of the exact image hashes
    contents: BloomFilter  # of the hashes of all modalities together
    signatures: BloomFilter | None = None  # of the keys of `compute_stored_keys`
    version: Literal[1, 2] = 1  # Version 1 hashes exact texts, and version 2 normalized texts.

    def _find_near_duplicates(self, split: Split, is_queried: np.ndarray) -> np.ndarray:
        """Returns bool [samples]: those of `is_queried` whose image is a near-duplicate of a training image."""
        if self.signatures is None or split.signatures is None:
            return np.zeros(len(split), bool)
        signature_indices = split.signatures.indices
        queried_indices = np.unique(signature_indices[is_queried & (signature_indices != NO_IMAGE)])
        matched_indices = []
        for start in range(0, len(queried_indices), BATCH_SIZE):
            batch = queried_indices[start : start + BATCH_SIZE]
            descriptors, _ = compute_descriptors(split.signatures.table, batch)
            probe_keys = compute_probe_keys(descriptors)
            is_match = np.isin(probe_keys, self.signatures.select_matches(probe_keys.ravel())).any(1)
            matched_indices += batch[is_match].tolist()
        return np.isin(signature_indices, matched_indices)

    def _match_contents(self, keys: np.ndarray, *subsets: np.ndarray) -> np.ndarray:
        """Returns bool [samples]: whether `contents` has each of `keys` that is in one of `subsets`, bool [samples].

        Each subset has its own significance test, so that many new images cannot hide a few known texts.
        """
        is_match = np.zeros(len(keys), bool)
        for subset in subsets:
            is_match[subset] = self.contents.contains_keys(keys[subset])
        return is_match

    def find_run_overlap(self, split: Split) -> Overlap:
        """Returns the overlap of `split` with the training samples of this run."""
        image_hashes = split.hashes.images
        text_hashes = split.hashes.texts if self.version == 1 else split.near_hashes.texts
        has_image = image_hashes != NULL_HASH
        has_known_image = self.pictures.contains_keys(image_hashes)
        content_keys = mix_extra_modalities(split, image_hashes ^ text_hashes, split.extras.image_hashes)
        is_duplicate = self._match_contents(content_keys, has_known_image, ~has_image, has_image & ~has_known_image)
        if self.version == 1:
            return Overlap(has_known_image | is_duplicate, is_duplicate)

        has_similar_image = self._find_near_duplicates(split, ~has_known_image)
        has_new_image = has_image & ~(has_known_image | has_similar_image | is_duplicate)
        has_new_extras = ~(has_image | is_duplicate) & (content_keys != text_hashes)
        has_known_text = self._match_contents(text_hashes, has_similar_image, has_new_image, has_new_extras)
        is_duplicate |= has_similar_image & (has_known_text | (text_hashes == NULL_HASH))
        return Overlap(has_known_image | has_similar_image | has_known_text | is_duplicate, is_duplicate)


class TrainingSketch(RunSketch):
    """An adapter's record of its training samples. It is stored, so the hashes that it depends on must not change."""

    earlier: list[RunSketch] = Field(default=[], max_length=MAX_EARLIER_RUNS_READ)  # of the --init-from chain

    @classmethod
    def from_split(cls, train: Split, parent: "TrainingSketch | None" = None) -> "TrainingSketch":
        """Builds the sketch of `train`. `parent` is the sketch of the adapter that the run was initialized from."""
        earlier_runs = []
        if parent:
            parent_run = RunSketch(**{name: getattr(parent, name) for name in RunSketch.model_fields})
            earlier_runs = [parent_run, *parent.earlier]
        is_informative = drop_uninformative_keys(train, train.near_hashes.images) != NULL_HASH
        image_keys = get_distinct_hashes(train.hashes.images[is_informative])
        sample_keys = mix_extra_modalities(
            train, train.hashes.images ^ train.near_hashes.texts, train.extras.image_hashes
        )
        content_keys = get_distinct_hashes(sample_keys, find_linking_texts(train))
        return cls(
            pictures=BloomFilter.from_keys(image_keys, BITS_PER_IMAGE),
            contents=BloomFilter.from_keys(content_keys, BITS_PER_CONTENT, max_probes=1),
            signatures=_build_signature_filter(train, is_informative),
            version=2,
            earlier=earlier_runs[:MAX_EARLIER_RUNS_WRITTEN],
        )

    def find_overlap(self, split: Split) -> Overlap:
        """Returns the overlap of `split` with the training samples of this run and of all earlier runs."""
        overlap = self.find_run_overlap(split)
        for earlier_run in self.earlier:
            overlap |= earlier_run.find_run_overlap(split)
        return overlap
