"""Builds a small real data set from OpenMoji's npm package.

A sample is an emoji's image with its name and keywords, and its label is its Unicode group.
"""

import csv
import json
import random
from itertools import cycle
from pathlib import Path

from building import (
    SPLIT_BY_BUCKET,
    SPLIT_NAMES,
    create_output_directory,
    create_parser,
    encode_palette_png,
    read_package,
    render_svg,
)
from PIL import Image

type Emoji = dict[str, str]

# The order of the classes is part of the split, because one generator shuffles them in turn.
CLASS_NAMES = (
    "activities",
    "animals-nature",
    "food-drink",
    "objects",
    "people-body",
    "smileys-emotion",
    "symbols",
    "travel-places",
)
SPLIT_SEED = 0
IMAGE_SIZE = 144  # pixels
SUPERSAMPLING_FACTOR = 4  # resvg's own antialiasing has few levels of coverage.
COLOR_COUNT = 64
ATTRIBUTION = """Images: OpenMoji (https://openmoji.org/), CC BY-SA 4.0, rendered from its SVG files.
Names, keywords and groups: the Unicode Consortium.
"""


def is_variant(emoji: Emoji) -> bool:
    """Returns whether `emoji` has a skin tone, or is a person in a zero-width-joiner (U+200D) sequence.

    Such variants would put near-duplicates into different splits.
    """
    return bool(emoji["skintone"]) or (emoji["group"] == "people-body" and "200D" in emoji["hexcode"])


def split_by_class(emojis: list[Emoji]) -> dict[str, list[Emoji]]:
    """Returns a stratified random split of the `emojis` in `CLASS_NAMES`, with each split in random order."""
    rng = random.Random(SPLIT_SEED)
    emojis_by_split: dict[str, list[Emoji]] = {name: [] for name in SPLIT_NAMES}
    for class_name in CLASS_NAMES:
        class_emojis = [emoji for emoji in emojis if emoji["group"] == class_name]
        rng.shuffle(class_emojis)
        for emoji, split_name in zip(class_emojis, cycle(SPLIT_BY_BUCKET)):
            emojis_by_split[split_name].append(emoji)
    for split_emojis in emojis_by_split.values():
        rng.shuffle(split_emojis)
    return emojis_by_split


def render_emoji(svg: bytes) -> bytes:
    image = render_svg(svg, IMAGE_SIZE * SUPERSAMPLING_FACTOR).reduce(SUPERSAMPLING_FACTOR)
    return encode_palette_png(image, COLOR_COUNT, Image.Quantize.FASTOCTREE)


def build_dataset(package_path: Path, output_directory: Path) -> None:
    package = read_package(package_path)
    emojis = [emoji for emoji in json.loads(package["data/openmoji.json"]) if not is_variant(emoji)]
    (output_directory / "images").mkdir()
    for split_name, split_emojis in split_by_class(emojis).items():
        rows = [["id", "image", "text", "label"]]
        for emoji in split_emojis:
            hexcode = emoji["hexcode"]
            image_path = f"images/{hexcode}.png"
            (output_directory / image_path).write_bytes(render_emoji(package[f"color/svg/{hexcode}.svg"]))
            rows.append([hexcode, image_path, f"{emoji['annotation']}. {emoji['tags']}", emoji["group"]])
        with (output_directory / f"{split_name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    (output_directory / "README.md").write_text(ATTRIBUTION, encoding="utf-8")


def main() -> None:
    arguments = create_parser(__doc__, "openmoji@17.0.0").parse_args()
    with create_output_directory(arguments.output_directory) as directory:
        build_dataset(arguments.package, directory)


if __name__ == "__main__":
    main()
