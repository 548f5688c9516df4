"""Marks placeholder ("no photo") images as missing, in a data set and in samples to predict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from muap_fast.cache.digests import compute_digest
from muap_fast.cache.signatures import decode_signatures
from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy, format_bad_rows
from muap_fast.data.dataset import Dataset
from muap_fast.data.placeholder_images import PlaceholderImage, match_placeholder_hashes, match_placeholder_signatures
from muap_fast.data.split import Split
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.preprocessing import encode_pil_image
from muap_fast.modalities.image.sources import BadImageError, EncodedImage
from muap_fast.modalities.modality import IMAGE, is_removable
from muap_fast.runtime.console import logger

KEEP_HINT = "--repeated-image keep counts it as a real image"
EMPTY_SAMPLE_CAUSE = Cause(CauseKind.ONLY_PLACEHOLDER_IMAGE)


def remove_placeholder_images(
    dataset: Dataset, placeholders: Sequence[PlaceholderImage], on_bad_rows: str
) -> tuple[Dataset, list[BadRow]]:
    """Marks `placeholders` as missing in `dataset`, which is a result of `attach_images`.

    A sample that has no other modality is a bad row, to which `on_bad_rows` applies.
    """
    if not placeholders:
        return dataset, []
    splits = dict(dataset.splits)
    bad_rows = []
    split_summaries = []
    for name, split in dataset.splits.items():
        indices = np.flatnonzero(match_placeholder_hashes(placeholders, split.hashes.images))
        if not len(indices):
            continue
        empty_indices = indices[~is_removable(split.missing_mask[indices], IMAGE, split.modalities)].tolist()
        bad_rows += [split.make_bad_row(index, EMPTY_SAMPLE_CAUSE) for index in empty_indices]
        splits[name] = split.drop_images(indices).remove_samples(empty_indices)
        if not len(splits[name]):
            raise DataError(f"every row of the {name} split has {EMPTY_SAMPLE_CAUSE}. {KEEP_HINT}")
        split_summaries.append(f"{len(indices):,} of {len(split):,} {name} samples")
    summary = ", ".join(split_summaries)
    enforce_bad_row_policy(
        bad_rows,
        on_bad_rows,
        format_message=lambda rows: f"{format_bad_rows(rows)}\nOne image is on {summary}. {KEEP_HINT}",
    )
    if summary:
        logger.info(f"A repeated 'no photo' image counts as missing in {summary}. {KEEP_HINT}")
    return replace(dataset, splits=splits), bad_rows


def mask_placeholder_images(split: Split, placeholders: Sequence[PlaceholderImage]) -> Split:
    """Marks `placeholders` as missing in `split`, whose images are not embedded yet.

    This serves prediction, so a sample without another modality keeps its image.
    """
    if not placeholders:
        return split
    sources_by_index: dict[int, EncodedImage] = {}
    digest_prefixes = []
    for index in np.flatnonzero(is_removable(split.missing_mask, IMAGE, split.modalities)).tolist():
        if (image := split.images[index]) is not None:
            with suppress(BadImageError):  # The embedding step reports it.
                source = encode_pil_image(image) if isinstance(image, Image.Image) else image
                digest_prefixes.append(compute_digest(source)[:8])
                sources_by_index[index] = source
    sample_indices = np.array(list(sources_by_index), np.int64)
    is_placeholder = match_placeholder_hashes(placeholders, np.frombuffer(b"".join(digest_prefixes), "<u8"))
    if any(placeholder.signature for placeholder in placeholders):
        unmatched = np.flatnonzero(~is_placeholder)
        signatures, errors_by_index = decode_signatures(
            [sources_by_index[index] for index in sample_indices[unmatched].tolist()]
        )
        is_placeholder[unmatched] = match_placeholder_signatures(placeholders, signatures)
        is_placeholder[unmatched[list(errors_by_index)]] = False
    return split.drop_images(sample_indices[is_placeholder])
