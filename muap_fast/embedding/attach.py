"""Reads and embeds the images of a data set, attaches the results to its splits, and removes unusable rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.embedders import ImageEmbedder
from muap_fast.cache.signatures import load_clusters, load_signatures
from muap_fast.config.data import DatasetOptions
from muap_fast.config.images import ImageOptions
from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy, format_bad_rows
from muap_fast.data.dataset import Dataset
from muap_fast.data.hashes import ContentHashes, hash_strings
from muap_fast.data.near_duplicates import hash_normalized_texts
from muap_fast.data.readers.image_directory import diagnose_missing_images
from muap_fast.data.split import NO_IMAGE, Signatures, Split
from muap_fast.data.template_clusters import split_template_clusters
from muap_fast.embedding.bit_depth import require_same_depth
from muap_fast.embedding.images import PreparedImages, prepare_images
from muap_fast.embedding.region_embedding import RegionEmbedding, create_embedding
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause
from muap_fast.modalities.image.sources import ImageSource
from muap_fast.modalities.modality import IMAGE
from muap_fast.runtime.console import logger
from muap_fast.runtime.distributed import get_distributed_context


def remove_bad_images(split: Split, errors_by_index: dict[int, Cause], on_bad_rows: str) -> tuple[Split, list[BadRow]]:
    """Removes each sample in `errors_by_index`, or only its image if `on_bad_rows` allows. Returns their bad rows.

    The keys of `errors_by_index` are indices into `split.all_images`.
    """
    if not errors_by_index:
        return split, []
    bad_rows = [split.make_bad_row(index % len(split), cause) for index, cause in sorted(errors_by_index.items())]
    column_indices, sample_indices = np.divmod(list(errors_by_index), len(split))
    for column_index in np.unique(column_indices).tolist():
        split = split.drop_images(sample_indices[column_indices == column_index], column_index)
    return split.remove_bad_samples(sample_indices, on_bad_rows), bad_rows


def _find_near_duplicates(
    sources: Sequence[ImageSource | None], images: PreparedImages, image_indices: np.ndarray, image_hashes: np.ndarray
) -> tuple[np.ndarray, Signatures | None]:
    """Returns `image_hashes`, uint64 [sources], with one value for each cluster of near-duplicates, and the signatures.

    `image_indices` [sources] are entries of `images`, or NO_IMAGE.
    """
    if isinstance(images.embedding, RegionEmbedding):
        return image_hashes, None
    present_samples = np.flatnonzero(image_indices != NO_IMAGE)
    usable_images, first_occurrences, inverse = np.unique(
        image_indices[present_samples], return_index=True, return_inverse=True
    )
    first_samples = present_samples[first_occurrences]  # [usable images]
    usable_sources: list = [sources[index] for index in first_samples.tolist()]
    digests = None if images.digests is None else images.digests[usable_images]
    known_signatures = [images.decoded_signatures.by_image.pop(index, None) for index in usable_images.tolist()]
    signature_table = load_signatures(usable_sources, digests, first_samples.argsort(), known_signatures)
    del known_signatures  # Frees their memory before clustering.

    clusters = get_distributed_context().run_on_main_and_broadcast(lambda: load_clusters(signature_table, digests))
    cluster_hashes = image_hashes.copy()
    cluster_hashes[present_samples] = image_hashes[first_samples[clusters]][inverse]
    signature_indices = np.full(len(sources), NO_IMAGE)
    signature_indices[present_samples] = inverse
    return cluster_hashes, Signatures(signature_table, signature_indices)


def _deduplicate_bad_rows(bad_rows: Sequence[BadRow]) -> list[BadRow]:
    """Returns `bad_rows` sorted, with one entry for all samples of a record."""
    return sorted({(row.file, row.line): row for row in bad_rows}.values())


def _check_bad_rows(
    dataset: Dataset, bad_images_by_split: dict[str, list[BadRow]], options: DatasetOptions
) -> list[BadRow]:
    """Applies --on-bad-rows to the bad rows of the tables of `dataset` and of its images, and returns them all.

    A split of which no image file exists gets one diagnosis in place of a list of its rows.
    """
    bad_rows = list(dataset.bad_rows)
    undiagnosed_rows = list(dataset.bad_rows)
    diagnoses = []
    for name, bad_images in bad_images_by_split.items():
        bad_rows += bad_images
        if diagnosis := diagnose_missing_images(dataset.splits[name].all_images, bad_images, options):
            diagnoses.append(diagnosis)
        else:
            undiagnosed_rows += bad_images

    def format_message(_: Sequence[BadRow]) -> str:
        if not undiagnosed_rows:
            return "\n".join(diagnoses)
        return "\n".join([*diagnoses, format_bad_rows(_deduplicate_bad_rows(undiagnosed_rows))])

    enforce_bad_row_policy(bad_rows, options.on_bad_rows, format_message=format_message)
    for diagnosis in diagnoses:
        logger.info(diagnosis)
    return _deduplicate_bad_rows(bad_rows)


def attach_images(
    dataset: Dataset,
    embedder: ImageEmbedder,
    options: DatasetOptions,
    image_options: ImageOptions,
    *,
    keep_embeddings: bool = True,
    min_peak_value: int = 0,
) -> tuple[Dataset, PreparedImages, list[BadRow]]:
    """Fills the cache, sets `image_indices` and `identity` in every split, and applies --on-bad-rows.

    All ranks must call this. `keep_embeddings` is a parameter of `prepare_images`, and `min_peak_value` one of
    `convert_to_rgb`.
    """
    embedding = create_embedding(embedder, image_options, options, min_peak_value)
    # The splits are concatenated, so that an image that occurs in several is processed once.
    sources = embedding.resolve_sources([image for split in dataset.splits.values() for image in split.all_images])
    images, image_indices, image_hashes, errors_by_index = prepare_images(
        sources, embedding, cache=options.cache, keep_embeddings=keep_embeddings
    )
    cluster_hashes, signatures = _find_near_duplicates(sources, images, image_indices, image_hashes)

    splits = {}
    bad_images_by_split = {}
    start = 0
    for name, split in dataset.splits.items():
        end = start + len(split.all_images)
        attached_split = split.with_images(sources[start:end], image_indices[start:end]).with_image_hashes(
            hashes=ContentHashes(image_hashes[start:end], hash_strings(split.texts)),
            near_hashes=ContentHashes(cluster_hashes[start:end], hash_normalized_texts(split.texts)),
            signatures=signatures and signatures.take(np.arange(start, end)),
        )
        split_errors = {index - start: cause for index, cause in errors_by_index.items() if start <= index < end}
        splits[name], bad_images_by_split[name] = remove_bad_images(attached_split, split_errors, options.on_bad_rows)
        start = end

    bad_rows = _check_bad_rows(dataset, bad_images_by_split, options)
    for name, split in splits.items():
        if not len(split):
            example = (bad_images_by_split[name] or bad_rows)[0]
            raise DataError(f"every row of the {name} split is bad, such as {example}")
    if len(dataset.classes) < (1 if dataset.multilabel else 2):
        raise DataError(f"training needs two classes, and the labels hold only: {', '.join(dataset.classes) or 'none'}")
    if images.peak_values is not None:
        peak_values = np.append(images.peak_values, 0)  # NO_IMAGE indexes the appended 0.
        require_same_depth({name: peak_values[split.image_indices] for name, split in splits.items()})
    return replace(dataset, splits=split_template_clusters(splits), bad_rows=()), images, bad_rows


def attach_backbone_images(
    backbone: Backbone, dataset: Dataset, options: DatasetOptions, image_options: ImageOptions, min_peak_value: int = 0
) -> tuple[Dataset, PreparedImages, list[BadRow]]:
    image_tower = backbone.get_tower(IMAGE)
    return attach_images(
        dataset,
        backbone.image_embedder,
        options,
        image_options,
        keep_embeddings=not (image_tower.is_unimodal and image_tower.layers),
        min_peak_value=min_peak_value,
    )
