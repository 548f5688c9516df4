"""Builds a real data set from Tux Paint's stamps, most of which are photographs of one object.

A sample is a stamp's image with its description in one language, and its label is its directory.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
from building import create_output_directory, read_package, split_by_hash

ROOT = PurePosixPath("tuxpaint-stamps-2022.06.04")
MIN_CLASS_SIZE = 8
DRAWING_DIRECTORIES = {"cartoon", "clothes", "symbols"}  # These have few photographs or none.
ATTRIBUTION = """Images, descriptions and categories: Tux Paint's stamps (https://tuxpaint.org/stamps/).
They are under GPL-2.0 (see LICENSE), and CONTRIBUTORS credits their authors.
"""


def parse_descriptions(content: bytes) -> dict[str, str]:
    """Returns a stamp's description by language. The first line is English, and the others are `de.utf8=...`."""
    english, *lines = content.decode().splitlines()
    translations = (line.partition(".utf8=") for line in lines)
    return {"en": english} | {language: text for language, separator, text in translations if separator}


def assign_labels(paths: list[PurePosixPath]) -> dict[PurePosixPath, str]:
    """Labels a stamp with its first two directories, or with only the first if that class would be too small.

    A stamp is omitted if its class is still too small.
    """
    subdirectory_by_path = {path: "/".join(path.parent.parts[:2]) for path in paths}
    subdirectory_sizes = Counter(subdirectory_by_path.values())
    label_by_path = {
        path: subdirectory if subdirectory_sizes[subdirectory] >= MIN_CLASS_SIZE else path.parts[0]
        for path, subdirectory in subdirectory_by_path.items()
    }
    class_sizes = Counter(label_by_path.values())
    return {path: label for path, label in label_by_path.items() if class_sizes[label] >= MIN_CLASS_SIZE}


def build_dataset(archive_path: Path, output_directory: Path, language: str) -> None:
    archive = {PurePosixPath(name).relative_to(ROOT): content for name, content in read_package(archive_path).items()}
    files = {path.relative_to("stamps"): content for path, content in archive.items() if path.is_relative_to("stamps")}
    image_paths = [
        path
        for path in sorted(files)
        if path.suffix == ".png" and path.with_suffix(".txt") in files and DRAWING_DIRECTORIES.isdisjoint(path.parts)
    ]
    rows_by_split = defaultdict(list)
    for path, label in assign_labels(image_paths).items():
        descriptions = parse_descriptions(files[path.with_suffix(".txt")])
        # Stamps with one description stay in one split, which is the same in every language.
        family = descriptions["en"]
        image = {"bytes": files[path], "path": path.name}
        row = {"id": str(path), "image": image, "text": descriptions.get(language), "label": label, "family": family}
        rows_by_split[split_by_hash(family)].append(row)
    if not any(row["text"] for row in rows_by_split["train"]):
        raise SystemExit(f"no stamp has a description in --language {language}")
    for split_name, rows in rows_by_split.items():
        pq.write_table(pa.Table.from_pylist(rows), output_directory / f"{split_name}.parquet")
    (output_directory / "LICENSE").write_bytes(archive[PurePosixPath("docs/COPYING.txt")])
    (output_directory / "CONTRIBUTORS").write_bytes(archive[PurePosixPath("docs/CONTRIBUTORS.txt")])
    (output_directory / "README.md").write_text(ATTRIBUTION, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help=f"the source archive of {ROOT}")
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    parser.add_argument("--language", default="en", help="of the descriptions, such as de, ja or zh_CN (default: en)")
    arguments = parser.parse_args()
    with create_output_directory(arguments.output_directory) as directory:
        build_dataset(arguments.archive, directory, arguments.language)


if __name__ == "__main__":
    main()
