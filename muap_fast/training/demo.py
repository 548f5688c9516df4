"""Generates the demo's dataset and backbone locally.

A class is a color and a direction of stripes. An image always shows the color, and usually the stripes. A caption
always names the direction, and usually the color. One modality can reach about 85% accuracy, and both together 100%.
"""

import csv
from itertools import chain, count, product
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from muap_fast.backbones.random_vilt import write_random_vilt
from muap_fast.errors import OutputError
from muap_fast.storage.files import atomic_write

NOTICE = (
    "This is the demo: generated images and captions on a small, untrained ViLT.\n"
    "To train on your own data, add --data DIRECTORY, where train.csv has the columns image, text and label."
)
SPLIT_SIZES = {"train": 768, "val": 120, "test": 480}
RGB_BY_COLOR = {"red": (220, 50, 40), "green": (40, 190, 70), "blue": (50, 80, 230)}
WORDS_BY_DIRECTION = {"rows": ("across", "level", "sideways"), "columns": ("down", "upright", "standing")}
CAPTION_SUBJECTS = ("a flag", "this cloth", "my scarf", "the old poster", "a small tile")
VOCABULARY = " ".join(chain(CAPTION_SUBJECTS, ["with stripes"], RGB_BY_COLOR, *WORDS_BY_DIRECTION.values())).split()
IMAGE_SIZE = 24
STRIPE_WIDTH = 4
STRIPES_IN_IMAGE_PROBABILITY = 0.75
COLOR_IN_CAPTION_PROBABILITY = 0.8
BACKBONE_CONFIG: dict[str, Any] = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "image_size": IMAGE_SIZE,
    "patch_size": 2 * STRIPE_WIDTH,
}


def _generate_image(color: str, direction: str, rng: np.random.Generator) -> Image.Image:
    shape = (IMAGE_SIZE, IMAGE_SIZE)
    is_bright = np.ones(shape, int)
    if rng.random() < STRIPES_IN_IMAGE_PROBABILITY:
        vertical_stripes = np.broadcast_to(np.arange(IMAGE_SIZE) // STRIPE_WIDTH % 2, shape)
        is_bright = vertical_stripes.T if direction == "rows" else vertical_stripes
    brightness = 0.3 + 0.7 * is_bright[..., None]
    pixels = np.array(RGB_BY_COLOR[color]) * brightness + rng.normal(0, 15, (*shape, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _generate_caption(color: str, direction: str, rng: np.random.Generator) -> str:
    stripes = f"{color} stripes" if rng.random() < COLOR_IN_CAPTION_PROBABILITY else "stripes"
    return f"{rng.choice(CAPTION_SUBJECTS)} with {stripes} {rng.choice(WORDS_BY_DIRECTION[direction])}"


def _write_dataset(directory: Path) -> None:
    rng = np.random.default_rng(0)
    classes = list(product(RGB_BY_COLOR, WORDS_BY_DIRECTION))
    serial_numbers = count()
    (directory / "images").mkdir(parents=True)
    for split_name, sample_count in SPLIT_SIZES.items():
        with (directory / f"{split_name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "image", "text", "label"])
            for index in range(sample_count):
                color, direction = classes[index % len(classes)]
                sample_id = f"{split_name}-{index}"
                image_path = f"images/{sample_id}.png"
                _generate_image(color, direction, rng).save(directory / image_path)
                # There are only 120 distinct captions. Without the prefix, one in two splits would count as overlap.
                caption = f"{next(serial_numbers)} {_generate_caption(color, direction, rng)}"
                writer.writerow([sample_id, image_path, caption, f"{color}-{direction}"])


def write_demo(directory: Path) -> tuple[Path, Path]:
    """Returns the dataset's and the backbone's directories, after creating them if `directory` does not exist.

    Any number of processes may call it concurrently.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        if not directory.exists():
            with atomic_write(directory) as temporary_directory:
                _write_dataset(temporary_directory / "data")
                write_random_vilt(temporary_directory / "backbone", VOCABULARY, **BACKBONE_CONFIG)
    if not (directory / "backbone").is_dir():
        raise OutputError(
            f"cannot write the demo: {directory} exists and has no backbone/ subdirectory. "
            "Remove it, or pass another --output"
        )
    return directory / "data", directory / "backbone"
