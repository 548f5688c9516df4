"""Migrates the fingerprints of a checkpoint from before images had digests."""

import hashlib
import json
from collections.abc import Mapping

from PIL import Image

from muap_fast.data.dataset import Dataset
from muap_fast.modalities.image.sources import BadImageError, ImageSource, MemoryImage, get_file_status

_LEGACY_KEY = "data"
_SAMPLES_PER_UPDATE = 4096  # part of the algorithm: the digest depends on it


def _get_name_and_size(source: ImageSource | None, root: str) -> str:
    """Returns the image's path relative to `root` and its size in bytes, which a moved directory keeps."""
    if source is None or isinstance(source, bytes | MemoryImage | Image.Image):
        return ""
    if not isinstance(source, str):
        return str(source.size)
    try:
        return f"{source.removeprefix(root)}\0{get_file_status(source).st_size}"
    except BadImageError:
        return source.removeprefix(root)


def _compute_legacy_fingerprint(dataset: Dataset) -> str:
    digest = hashlib.sha256(json.dumps([dataset.classes, dataset.multilabel]).encode())
    for name, split in sorted(dataset.splits.items()):
        for start in range(0, len(split), _SAMPLES_PER_UPDATE):
            sample_slice = slice(start, start + _SAMPLES_PER_UPDATE)
            images = [_get_name_and_size(image, dataset.root) for image in split.images[sample_slice]]
            labels = split.labels and split.labels[sample_slice]
            digest.update(
                json.dumps([name, split.ids[sample_slice], split.texts[sample_slice], labels, images]).encode()
            )
    return digest.hexdigest()[:32]


def migrate_fingerprints(stored: Mapping[str, str], dataset: Dataset, dataset_fingerprint: str) -> dict[str, str]:
    """Replaces a legacy fingerprint in `stored` with `dataset_fingerprint`, provided that it matches `dataset`."""
    migrated = dict(stored)
    if (legacy := migrated.pop(_LEGACY_KEY, None)) is None:
        return migrated
    is_unchanged = legacy == _compute_legacy_fingerprint(dataset)
    return {"data set": dataset_fingerprint if is_unchanged else legacy} | migrated
