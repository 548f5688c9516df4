"""Prints the recall and false merges of near-duplicate detection: python -m bench.near_duplicates [DATA ...]"""

import io
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images

from muap_fast.cache.signatures import decode_signatures
from muap_fast.config.data import DatasetOptions
from muap_fast.data.near_duplicates import cluster_images
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.signature_keys import compute_probe_keys, compute_stored_keys
from muap_fast.data.signatures import compute_descriptors
from muap_fast.modalities.image.preprocessing import make_preview
from muap_fast.modalities.image.sources import ImageSource

COPY_COUNT = 100  # of each kind of copy
GENERATED_IMAGE_COUNT = 300
MAX_IMAGE_SIZE = 1024
DECODE_BATCH_SIZE = 200
WORDS = ["when", "you", "the", "cat", "monday", "coffee", "never", "always", "boss", "said", "code", "works"]


def encode_image(image: Image.Image, scale: float = 1, quality: int | None = None) -> bytes:
    """Returns `image`, resized by `scale`, as a JPEG file of `quality`, or as a BMP file if that is None."""
    buffer = io.BytesIO()
    resized = image.resize((round(scale * image.width), round(scale * image.height)))
    resized.save(buffer, "JPEG" if quality else "BMP", quality=quality)
    return buffer.getvalue()


COPY_FUNCTIONS: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG 75": lambda image: encode_image(image, quality=75),
    "JPEG 40": lambda image: encode_image(image, quality=40),
    "half size": lambda image: encode_image(image, 0.5),
    "half size, JPEG 75": lambda image: encode_image(image, 0.5, 75),
}


def generate_images() -> dict[str, Sequence[ImageSource]]:
    """Returns random crops of scikit-learn's two sample images, and captions drawn over one of them."""
    rng = np.random.default_rng(0)
    photographs = load_sample_images().images
    font = ImageFont.load_default(28)
    crops = []
    memes = []
    for index in range(GENERATED_IMAGE_COUNT):
        height, width = rng.integers(120, 320, 2)
        top = rng.integers(427 - height)
        left = rng.integers(640 - width)
        crops.append(encode_image(Image.fromarray(photographs[index % 2][top : top + height, left : left + width])))
        meme = Image.fromarray(photographs[0]).resize((400, 300))
        text = " ".join(rng.choice(WORDS, 4))
        ImageDraw.Draw(meme).text((200, 40), text, "white", font, "mm", stroke_width=2, stroke_fill="black")
        memes.append(encode_image(meme))
    return {"photo crops": crops, "memes": memes}


def match_stored_keys(stored_signatures: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Returns bool [signatures]: whether an adapter that was trained on `stored_signatures` recognizes each."""
    keys = compute_stored_keys(*compute_descriptors(stored_signatures, np.arange(len(stored_signatures))))
    return np.isin(compute_probe_keys(compute_descriptors(signatures, np.arange(len(signatures)))[0]), keys).any(1)


def measure_images(sources: Sequence[ImageSource]) -> dict[str, Any]:
    """Returns the rates on `sources`. Each recall has a run's value, and then that of an adapter's sketch."""
    start_time = time.perf_counter()
    batch_starts = range(0, len(sources), DECODE_BATCH_SIZE)
    batches = [decode_signatures(sources[start : start + DECODE_BATCH_SIZE])[0] for start in batch_starts]
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(sources)
    signatures = np.vstack(batches)
    distinct_count = len(np.unique(signatures, axis=0))
    representatives = np.unique(cluster_images(signatures))
    shuffled_indices = np.random.default_rng(0).permutation(representatives)
    stored, unseen = np.array_split(signatures[shuffled_indices], 2)
    result = {"images": distinct_count, "merged": distinct_count - len(representatives), "ms": round(milliseconds, 2)}
    result["false matches of the sketch"] = round(float(match_stored_keys(stored, unseen).mean()), 4)
    original_indices = shuffled_indices[:COPY_COUNT]
    images = [make_preview(sources[index], MAX_IMAGE_SIZE) for index in original_indices]
    recalls = {}
    for name, make_copy in COPY_FUNCTIONS.items():
        copies = decode_signatures([make_copy(image) for image in images])[0]
        clusters = cluster_images(np.vstack([signatures, copies]))
        recall = (clusters[original_indices] == clusters[len(signatures) :]).mean()
        recalls[name] = f"{recall:.2f} / {match_stored_keys(stored, copies).mean():.2f}"
    return result | recalls


def main() -> None:
    collections = generate_images()
    for path in sys.argv[1:]:
        splits = read_dataset(DatasetOptions(data=path)).splits.values()
        collections[path] = [image for split in splits for image in split.images if image is not None]
    for name, sources in collections.items():
        print(name, measure_images(sources))


if __name__ == "__main__":
    main()
