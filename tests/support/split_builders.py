"""Builds splits in memory, without files."""

import numpy as np

from muap_fast.data.hashes import ContentHashes, hash_strings
from muap_fast.data.split import ContentIdentity, Split


def make_names(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def make_split(images, texts=None, labels=None, groups=None):
    """Returns a split in which each of `images` is a name. By default all texts differ, and the labels alternate."""
    ids = make_names("", len(images))
    if texts is None:
        texts = make_names("text ", len(images))
    if labels is None:
        labels = ["ab"[index % 2] for index in range(len(images))]
    hashes = ContentHashes(hash_strings([name and f"picture {name}" for name in images]), hash_strings(texts))
    return Split(
        ids=ids,
        texts=texts,
        missing_mask=np.zeros(len(images), np.uint8),
        labels=[(label,) for label in labels],
        images=list(images),
        groups=groups,
        identity=ContentIdentity(hashes, hashes),
    )


def make_split_from_hashes(hashes):
    """Returns a split that has only its length and its content `hashes`."""
    sample_count = len(hashes.images)
    missing_mask = np.zeros(sample_count, np.uint8)
    return Split([""] * sample_count, [], missing_mask, [], [], identity=ContentIdentity(hashes, hashes))


def make_split_from_mask(missing_mask, labels=None):
    sample_count = len(missing_mask)
    ids = make_names("s", sample_count)
    return Split(ids, ["t"] * sample_count, np.array(missing_mask, np.uint8), labels, [None] * sample_count)
