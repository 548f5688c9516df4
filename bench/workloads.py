"""The workloads, written as a user's files: a random backbone, and tables of generated texts and images."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from bench.job import Job
from bench.random_towers import write_random_siglip
from muap_fast.backbones.random_vilt import SPECIAL_TOKENS, write_random_vilt
from muap_fast.config.training import TrainOptions
from muap_fast.embedding.embedding_sources import StoredEmbeddings, TextEmbeddings
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.model.heads import DualEncoderHead
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.distributed import initialize_process_group
from muap_fast.training import preparation
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import Loader
from muap_fast.training.step.schedule import Schedule

VILT_VOCABULARY_SIZE = 30522
WORDS = [f"w{index}" for index in range(VILT_VOCABULARY_SIZE - len(SPECIAL_TOKENS))]
SPLIT_NAMES = ("train", "val", "test")
MASK_ALIGNMENT = 8  # A GPU's fused attention needs a padding mask whose length is a multiple of this.


@dataclass(frozen=True)
class Workload:
    """A log-normal distribution of text lengths, in tokens."""

    median_length: float
    sigma: float
    max_length: int

    def draw_text_lengths(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        lengths = rng.lognormal(np.log(self.median_length), self.sigma, sample_count)
        return lengths.round().clip(3, self.max_length).astype(int)


WORKLOADS = {
    "memes": Workload(14.6, 0.50, 128),
    "food": Workload(12.0, 0.45, 512),
    "imdb": Workload(100.0, 0.60, 1024),
    "untuned": Workload(37.0, 0.9, 301),  # No tile size or default was tuned on this one.
    "siglip": Workload(14.6, 0.50, 64),  # SigLIP pads every text to the maximum length.
}
UNTUNED_SETTINGS = {"fusion": "cross", "prompt_length": 11}
SIGLIP_SETTINGS = {"fusion": "head", "prompt_length": 8, "prompt_layers": 3, "first_prompt_layer": -3}
CLASSIFIER_STD = 0.5  # gives logits with a magnitude of about 1


def _ensure_directory(directory: Path, write_contents: Callable[[Path], None]) -> Path:
    """Creates `directory` unless it exists. It appears atomically, so a killed measurement leaves no incomplete one."""
    if not directory.exists():
        temporary_directory = directory.with_suffix(".partial")
        temporary_directory.mkdir(parents=True, exist_ok=True)
        write_contents(temporary_directory)
        temporary_directory.rename(directory)
    return directory


def ensure_backbone_directory(job: Job, workload: str) -> Path:
    if workload == "siglip":
        config = job.size.siglip_config
        return _ensure_directory(
            job.directory / "siglip", lambda path: write_random_siglip(path, WORDS, config, config)
        )
    return _ensure_directory(
        job.directory / "vilt", lambda path: write_random_vilt(path, WORDS, **job.size.vilt_config)
    )


def ensure_data_directory(
    job: Job, workload: str, sample_counts: tuple[int, ...], image_size: int = 64, class_count: int = 2
) -> Path:
    """Returns a data set of complete samples, each with its own JPEG file.

    `sample_counts` has the size of the training split and, optionally, those of the validation and test splits.
    """

    def write_splits(directory: Path) -> None:
        rng = np.random.default_rng(0)
        for split, sample_count in zip(SPLIT_NAMES, sample_counts, strict=False):
            with (directory / f"{split}.csv").open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["image", "text", "label"])
                for index, text_length in enumerate(WORKLOADS[workload].draw_text_lengths(sample_count, rng)):
                    image_name = f"{split}{index}.jpg"
                    noise = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
                    noise.resize((image_size, image_size)).save(directory / image_name)
                    word_indices = rng.integers(len(WORDS), size=text_length - 2)  # [CLS] and [SEP] are the other two.
                    writer.writerow([image_name, " ".join(WORDS[word] for word in word_indices), index % class_count])

    name = "-".join(map(str, (workload, image_size, class_count, *sample_counts)))
    return _ensure_directory(job.directory / name, write_splits)


def get_model_settings(job: Job, workload: str) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "backbone": str(ensure_backbone_directory(job, workload)),
        "max_text_len": WORKLOADS[workload].max_length,
    }
    if workload == "siglip":
        return settings | SIGLIP_SETTINGS
    settings["prompt_layers"] = job.size.prompt_layers
    return settings | UNTUNED_SETTINGS if workload == "untuned" else settings


class _FixedOrderSchedule(Schedule):
    """Every epoch has the first one's batches, so that a warm-up can cover every shape that is timed."""

    def get_sample_order(self, epoch: int) -> np.ndarray:
        return super().get_sample_order(0)


def build_loader(job: Job, resource_cache: ResourceCache, workload: str, **overrides: Any) -> Loader:
    """Returns the loader that `muap train` would build from the workload's files, with the settings `overrides`."""
    size = job.size
    settings = get_model_settings(job, workload) | {
        "data": str(ensure_data_directory(job, workload, (size.batch_size * size.batch_count,))),
        "batch_size": size.batch_size,
        "epochs": 100,
        "val_fraction": 0.0,
        "missing": "both",
        "shuffle": "uniform",  # as in the papers' recipe, so that batches differ in length
    }
    options = TrainOptions(**settings | overrides)
    distributed = initialize_process_group()
    device_config = resolve_device_config(options.compute)
    inputs = load_inputs(options, job.directory, device_config, resource_cache)
    loader = preparation.build_loader(inputs, preparation.build_executor(inputs, device_config), distributed)

    head = loader.model.trainables.head
    if isinstance(head, DualEncoderHead):
        # This replaces the probe's fit. With zero weights, every sample's loss would be independent of the towers.
        weight = head.classifier.weight.detach()
        weight.copy_(CLASSIFIER_STD * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    alternates = bool(loader.model.trainables.method.alternating())
    schedule = loader.schedule
    loader.schedule = _FixedOrderSchedule(inputs.config.schedule, schedule.sample_count, alternates, schedule.strata)
    return loader


def get_text_source(loader: Loader) -> TextEmbeddings:
    source = loader.samples.sources[TEXT]
    assert isinstance(source, TextEmbeddings)
    return source


def get_image_source(loader: Loader) -> StoredEmbeddings:
    source = loader.samples.sources[IMAGE]
    assert isinstance(source, StoredEmbeddings)
    return source


def get_batch_indices(loader: Loader, step_index: int) -> np.ndarray:
    """Returns the sample indices of a step, [batch size]."""
    return loader.schedule.get_batch_indices(loader.schedule.get_sample_order(0), step_index)
