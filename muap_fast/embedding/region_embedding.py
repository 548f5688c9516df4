"""Turns the user's region features into the hidden states that the encoder takes."""

from collections.abc import Generator, Iterable, Sequence

import numpy as np
import torch

from muap_fast.backbones.embedders import GridEmbedder, ImageEmbedder, RegionEmbedder
from muap_fast.config.data import TableOptions
from muap_fast.config.images import ImageOptions
from muap_fast.data.region_files import RegionFiles, read_regions
from muap_fast.embedding.image_embedding import EmbeddedImages, ImageEmbedding
from muap_fast.errors import ConfigError
from muap_fast.modalities.image.sources import BadImageError, ImageSource
from muap_fast.runtime.transfers import to_device


class RegionEmbedding:
    """Has the interface of `ImageEmbedding`. Without a feature `directory` it accepts only samples with no image."""

    max_token_count = 100  # MMF keeps this many regions. Only the check of free disk space uses the value.

    def __init__(self, embedder: RegionEmbedder, directory: str | None) -> None:
        self.embedder = embedder
        self.placeholder = embedder.bias.new_empty(0, embedder.hidden_size, dtype=embedder.dtype)
        self.cache_settings: dict[str, object] = {"backbone": embedder.fingerprint, "holds": "region features"}
        self._region_files = RegionFiles(directory) if directory else None

    def resolve_sources(self, images: Sequence[ImageSource | None]) -> list[ImageSource | None]:
        """Returns the feature file for each of a table's `images`."""
        if self._region_files:
            return self._region_files(images)
        if any(image is not None for image in images):
            raise ConfigError(
                "this adapter was trained on region features, and can't read images: pass --region-features, "
                "with files from the same detector"
            )
        return list(images)

    @torch.no_grad()
    def embed_images(self, sources: Sequence[ImageSource]) -> EmbeddedImages:
        hidden_states = [self.placeholder]  # It is empty, and lets `torch.cat` succeed if no file is readable.
        token_counts = np.zeros(len(sources), np.int64)
        errors_by_index = {}
        for index, source in enumerate(sources):
            try:
                regions = torch.from_numpy(read_regions(source, self.embedder.feature_size))
            except BadImageError as error:
                errors_by_index[index] = error.cause
            else:
                hidden_states.append(self.embedder(to_device(regions, self.embedder.device)))
                token_counts[index] = len(regions)
        return EmbeddedImages(torch.cat(hidden_states), token_counts, errors_by_index)

    def embed_batches[Tag](
        self, jobs: Iterable[tuple[Tag, Sequence[ImageSource]]]
    ) -> Generator[tuple[Tag, EmbeddedImages]]:
        for tag, sources in jobs:
            yield tag, self.embed_images(sources)


Embedding = ImageEmbedding | RegionEmbedding


def create_embedding(
    embedder: ImageEmbedder, image_options: ImageOptions, table_options: TableOptions, min_peak_value: int = 0
) -> Embedding:
    """Returns the embedding for `embedder`. Region features and images never substitute for each other."""
    if isinstance(embedder, RegionEmbedder):
        return RegionEmbedding(embedder, table_options.region_features)
    if isinstance(embedder, GridEmbedder):
        if table_options.region_features:
            raise ConfigError(
                "this adapter was trained on a ResNet's grid, which it computes from the images: "
                "leave out --region-features"
            )
        image_options = image_options.replace(placeholder="drop")
    elif table_options.region_features:
        raise ConfigError("--region-features is for VisualBERT, and this backbone reads images")
    return ImageEmbedding(embedder, image_options, table_options.decoder, min_peak_value)
