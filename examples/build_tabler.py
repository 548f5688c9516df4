"""Builds a real data set of 31 classes from the npm package of Tabler Icons.

A sample is an icon's outline image with its name and tags, and its label is its category.
"""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from building import (
    SPLIT_BY_BUCKET,
    SPLIT_NAMES,
    create_output_directory,
    create_parser,
    encode_palette_png,
    hash_name,
    read_package,
    render_svg,
    split_by_hash,
)
from PIL import Image

MIN_CLASS_SIZE = 40
IMAGE_SIZE = 96  # pixels
COLOR_COUNT = 4
ATTRIBUTION = """Images, tags and categories: Tabler Icons (https://tabler.io/icons), MIT (see LICENSE).
The images are rendered from its outline SVG files.
"""


def get_family(icon_name: str) -> str:
    return icon_name.partition("-")[0]


def split_by_icon(label_by_name: dict[str, str]) -> dict[str, str]:
    """Returns each icon's split. Variants of one icon, such as `bell` and `bell-off`, are assigned independently."""
    return {name: split_by_hash(name) for name in label_by_name}


def split_by_family(label_by_name: dict[str, str]) -> dict[str, str]:
    """Returns each icon's split, which is the same for all icons of a family.

    A hash of the family would leave some classes without training samples, since one family can be most of a class.
    So the assignment is greedy: from the largest family on, each goes to the split with the largest deficit in its
    classes. That minimizes the step's squared error from the target count of each class in each split.
    """
    class_counts_by_family: dict[str, Counter[str]] = defaultdict(Counter)
    for name, label in label_by_name.items():
        class_counts_by_family[get_family(name)][label] += 1
    # A deficit is multiplied by the number of buckets, so that it is an integer and ties are exact.
    deficits = {
        (split_name, label): class_size * SPLIT_BY_BUCKET.count(split_name)
        for split_name in SPLIT_NAMES
        for label, class_size in Counter(label_by_name.values()).items()
    }

    def get_sort_key(family: str) -> tuple[int, int]:
        return -class_counts_by_family[family].total(), hash_name(family)

    split_by_family_name = {}
    for family in sorted(class_counts_by_family, key=get_sort_key):
        class_counts = class_counts_by_family[family]
        weighted_deficits = {
            split_name: sum(count * deficits[split_name, label] for label, count in class_counts.items())
            for split_name in SPLIT_NAMES
        }
        selected_split = max(SPLIT_NAMES, key=weighted_deficits.__getitem__)
        split_by_family_name[family] = selected_split
        for label, count in class_counts.items():
            deficits[selected_split, label] -= count * len(SPLIT_BY_BUCKET)
    return {name: split_by_family_name[get_family(name)] for name in label_by_name}


def build_row(name: str, icon: dict[str, Any], svg: bytes) -> dict[str, Any]:
    image = render_svg(svg, IMAGE_SIZE, background="white").convert("L")
    tags = ", ".join(str(tag) for tag in icon["tags"])  # Some tags are JSON numbers.
    return {
        "id": name,
        "image": {"bytes": encode_palette_png(image, COLOR_COUNT, Image.Quantize.MEDIANCUT), "path": f"{name}.png"},
        "text": f"{name.replace('-', ' ')}. {tags}",
        "label": icon["category"],
    }


def build_dataset(package_path: Path, output_directory: Path, by_family: bool) -> None:
    package = read_package(package_path)
    icons = json.loads(package["icons.json"])
    class_sizes = Counter(icon["category"] for icon in icons.values())
    label_by_name = {
        name: icon["category"] for name, icon in icons.items() if class_sizes[icon["category"]] >= MIN_CLASS_SIZE
    }
    split_by_name = split_by_family(label_by_name) if by_family else split_by_icon(label_by_name)
    rows_by_split = defaultdict(list)
    for name in sorted(label_by_name):
        row = build_row(name, icons[name], package[f"icons/outline/{name}.svg"])
        if by_family:
            row["family"] = get_family(name)  # for `--group-column family`
        rows_by_split[split_by_name[name]].append(row)
    for split_name, rows in rows_by_split.items():
        pq.write_table(pa.Table.from_pylist(rows), output_directory / f"{split_name}.parquet")
    (output_directory / "LICENSE").write_bytes(package["LICENSE"])
    (output_directory / "README.md").write_text(ATTRIBUTION, encoding="utf-8")


def main() -> None:
    parser = create_parser(__doc__, "@tabler/icons@3.57.0")
    parser.add_argument(
        "--by-family", action="store_true", help="keep icons whose names have the same first word in one split"
    )
    arguments = parser.parse_args()
    with create_output_directory(arguments.output_directory) as directory:
        build_dataset(arguments.package, directory, arguments.by_family)


if __name__ == "__main__":
    main()
