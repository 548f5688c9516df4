"""Measures filling the image cache from JPEG files, against a Pillow DataLoader on all cores."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bench.isolation import use_empty_cache
from bench.job import Job
from bench.timing import Variant, measure_interleaved, record_rates
from muap_fast.backbones.embedders import PatchEmbedder
from muap_fast.cache.directory import clear_stores
from muap_fast.config.data import DatasetOptions
from muap_fast.config.images import ImageOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.embedding.attach import attach_images
from muap_fast.modalities.image.dali import get_dali_version

SOURCE_IMAGE_SIZE = (800, 600)
VILT_IMAGE_SIZE = 384
CORE_COUNT = len(os.sched_getaffinity(0))
DISTINCT_IMAGE_COUNT = 16
FILES_PER_DIRECTORY = 1000
JFIF_HEADER_LENGTH = 20


def build_random_embedder(device: str) -> PatchEmbedder:
    """Returns a patch embedding of ViLT-B/32's size."""
    with torch.device(device):
        return PatchEmbedder(
            pixel_mean=torch.zeros(3, 1, 1),
            projection=torch.randn(768, 3, 32, 32),
            bias=torch.randn(768),
            class_embeddings=torch.randn(1, 768),
            positions=torch.randn(144, 768),
            image_size=VILT_IMAGE_SIZE,
            fingerprint="random",
            dtype=torch.float32 if device == "cpu" else torch.bfloat16,
        )


class PillowDataset(Dataset[Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self._paths[index]) as image:
            resized = image.convert("RGB").resize((VILT_IMAGE_SIZE, VILT_IMAGE_SIZE), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def _generate_image(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Returns smooth shapes with Gaussian noise, which compress like a photograph."""
    width, height = size
    shapes = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize(size)
    pixels = np.asarray(shapes) + rng.normal(0, 6, (height, width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _insert_jpeg_comment(jpeg: bytes, index: int) -> bytes:
    """Returns the same image with other bytes, because the cache would embed identical files only once."""
    comment_segment = b"\xff\xfe\x00\x0c%010d" % index
    return jpeg[:JFIF_HEADER_LENGTH] + comment_segment + jpeg[JFIF_HEADER_LENGTH:]


def write_samples(directory: Path, row_count: int, image_size: tuple[int, int]) -> list[Path]:
    """Writes train.csv and a distinct JPEG file for each row. Returns the files' paths."""
    rng = np.random.default_rng(0)
    paths = [directory / f"{index // FILES_PER_DIRECTORY}/{index}.jpg" for index in range(row_count)]
    encoded_images = []
    for index, path in enumerate(paths):
        if index % FILES_PER_DIRECTORY == 0:
            path.parent.mkdir(parents=True)
        if index < DISTINCT_IMAGE_COUNT:
            _generate_image(rng, image_size).save(path, quality=90)
            encoded_images.append(path.read_bytes())
        else:
            path.write_bytes(_insert_jpeg_comment(encoded_images[index % DISTINCT_IMAGE_COUNT], index))
    with (directory / "train.csv").open("w") as file:
        file.write("id,image,text,label\n")
        for index, path in enumerate(paths):
            text = f"a caption of about a dozen words for row {index}"
            file.write(f"{index},{path.parent.name}/{path.name},{text},{index % 10}\n")
    return paths


def measure_cache_fill(job: Job, image_count: int | None = None) -> None:
    """All variants embed at ViLT-B/32's size. The engine also writes the cache, unlike the DataLoader."""
    embedder = build_random_embedder("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = embedder.device.type == "cuda"
    with use_empty_cache(job) as scratch_directory:
        data_directory = scratch_directory / "data"
        paths = write_samples(data_directory, image_count or 256 * CORE_COUNT, SOURCE_IMAGE_SIZE)
        loader = DataLoader(
            PillowDataset(paths), 64, num_workers=CORE_COUNT, pin_memory=on_gpu, persistent_workers=True
        )

        def run_data_loader(_round_index: int) -> float:
            for pixels in loader:
                embedder(pixels.to(embedder.device, non_blocking=True))
            return len(paths)

        def fill_cache(decoder: Any, _round_index: int) -> float:
            clear_stores()
            options = DatasetOptions(data=str(data_directory), decoder=decoder)
            attach_images(read_dataset(options), embedder, options, ImageOptions())
            return len(paths)

        variants: dict[str, Variant] = {
            "Pillow DataLoader": run_data_loader,
            "engine, Pillow": partial(fill_cache, "pillow"),
        }
        if get_dali_version():
            variants["engine, DALI"] = partial(fill_cache, "dali")
        list(measure_interleaved(job, variants, round_count=1))  # warm-up
        for rates in measure_interleaved(job, variants, job.size.round_count):
            record_rates(job, rates)
