"""A table whose labels only its extra modalities reveal."""

import csv

import numpy as np
from PIL import Image

from tests.support import tiny

FEATURE_COLUMNS = ["brand", "price"]
SPLIT_SIZES = {"train": 150, "val": 45, "test": 45}
BRANDS = {"a": "Acme", "b": "Bolt", "c": "Bolt"}
PRICE_RANGES = {"a": (0, 3000), "b": (0, 900), "c": (1200, 3000)}
COLORS = {"a": (200, 30, 30), "b": (30, 200, 30), "c": (30, 30, 200)}


def make_row(directory, sample_id, index, rng):
    """`image` and `text` are noise. The label follows from `brand` with `price`, and also from the color of `back`.

    Some rows lack each modality, and every eleventh lacks both the text and the first image.
    """
    label = "abc"[rng.integers(3)]
    tiny.make_image(rng).save(directory / f"{sample_id}.png")
    pixels = np.array(COLORS[label]) + rng.integers(-30, 31, (12, 12, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{sample_id}-back.png")
    has_only_extras = index % 11 == 10
    has_features = has_only_extras or index % 9 != 2
    return {
        "id": sample_id,
        "image": "" if has_only_extras or index % 8 == 1 else f"{sample_id}.png",
        "back": "" if index % 7 == 3 else f"{sample_id}-back.png",
        "text": "" if has_only_extras or index % 8 == 4 else tiny.make_caption(rng, 8),
        "brand": BRANDS[label] if has_features else "",
        "price": f"${rng.uniform(*PRICE_RANGES[label]):,.2f}" if has_features else "",
        "label": label,
    }


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_catalog(directory):
    rng = np.random.default_rng(0)
    for split_name, size in SPLIT_SIZES.items():
        rows = [make_row(directory, f"{split_name}{index}", index, rng) for index in range(size)]
        write_rows(directory / f"{split_name}.csv", rows)
    return directory
