"""Random resized crops and flips of training images, computed on the device."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.batching.samples import Samples
from muap_fast.data.hashes import hash_with_salt
from muap_fast.embedding.embedding_sources import StoredEmbeddings
from muap_fast.embedding.image_embedding import ImageEmbedding
from muap_fast.embedding.images import PreparedImages, require_same_token_counts
from muap_fast.modalities.modality import IMAGE
from muap_fast.runtime.transfers import to_device

MIN_AREA_FRACTION = 0.5
MAX_ASPECT_RATIO = 4 / 3  # of a crop, relative to that of the image


def draw_crops(seed: int, step_index: int, sample_indices: np.ndarray, flips: bool) -> np.ndarray:
    """Returns float32 [samples, center and half size, x and y], where an image spans -1 to 1 on both axes.

    A negative half width flips the crop. A sample's crop does not depend on its batch or its rank.
    """

    def draw_uniform(name: str) -> np.ndarray:
        hashes = hash_with_salt(sample_indices.astype(np.uint64), f"augment/{name}/{seed}/{step_index}")
        return (hashes >> 11) / 2**53

    areas = MIN_AREA_FRACTION + (1 - MIN_AREA_FRACTION) * draw_uniform("area")
    # The ratio's range shrinks for a large area, so that the crop always fits in the image.
    max_log_ratios = np.minimum(math.log(MAX_ASPECT_RATIO), -np.log(areas))
    ratios = np.exp(max_log_ratios * (2 * draw_uniform("ratio") - 1))
    half_sizes = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=1))
    centers = (1 - half_sizes) * (2 * np.stack([draw_uniform("x"), draw_uniform("y")], axis=1) - 1)
    if flips:
        half_sizes[draw_uniform("flip") < 0.5, 0] *= -1
    return np.stack([centers, half_sizes], axis=1).astype(np.float32)


def crop_and_resize(pixels: Tensor, crops: Tensor) -> Tensor:
    """Resizes the `crops` of `pixels` [images, 3, height, width] bilinearly to that same shape, in float32."""
    height, width = pixels.shape[2:]

    def compute_coordinates(axis: int, size: int) -> Tensor:
        pixel_centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=pixels.device)
        return torch.addcmul(crops[:, 0, axis, None], crops[:, 1, axis, None], pixel_centers)

    # `affine_grid` would use a matrix product, whose rounding may depend on the number of images.
    x, y = torch.broadcast_tensors(compute_coordinates(0, width)[:, None], compute_coordinates(1, height)[:, :, None])
    return F.grid_sample(pixels.float(), torch.stack([x, y], dim=3), padding_mode="border", align_corners=False)


@dataclass(frozen=True, eq=False)
class ImageAugmentation:
    """The augmentation of one split. It is an `EmbeddingStore` for step `step_index`, with an entry for each sample."""

    images: PreparedImages
    image_indices: np.ndarray  # [samples], as in `Split`
    token_counts: np.ndarray  # [samples]
    seed: int
    flips: bool
    step_index: int = 0

    @classmethod
    def from_images(
        cls, images: PreparedImages, image_indices: np.ndarray, seed: int, flips: bool
    ) -> "ImageAugmentation":
        has_image = image_indices >= 0
        token_counts = np.zeros(len(image_indices), np.int64)
        token_counts[has_image] = images.store.token_counts[image_indices[has_image]]
        return cls(images, image_indices, token_counts, seed, flips)

    def fetch_embeddings(self, sample_indices: np.ndarray) -> Tensor:
        embedding = self.images.embedding
        assert isinstance(embedding, ImageEmbedding) and self.images.files is not None
        crops = draw_crops(self.seed, self.step_index, sample_indices, self.flips)

        def transform_pixels(pixels: Tensor, positions: np.ndarray) -> Tensor:
            return crop_and_resize(pixels, to_device(torch.from_numpy(crops[positions]), pixels.device))

        sources = [self.images.files.sources[index] for index in self.image_indices[sample_indices]]
        embedded = embedding.embed_transformed_images(sources, transform_pixels)
        require_same_token_counts(embedded, self.token_counts[sample_indices])
        return embedded.hidden_states

    def augment_samples(self, samples: Samples, step_index: int) -> Samples:
        """Returns `samples` with that step's images, which bypass every cache. The texts still use theirs."""
        source = samples.sources[IMAGE]
        assert isinstance(source, StoredEmbeddings)
        source = replace(source, store=replace(self, step_index=step_index), entry_indices=np.arange(len(samples)))
        return replace(
            samples,
            sources={**samples.sources, IMAGE: source},
            hidden_state_modalities=samples.hidden_state_modalities - {IMAGE},
        )
