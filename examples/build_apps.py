"""Builds a real multi-label data set from the AppStream catalog of Debian 12.

A sample is an application's icon with its name, summary and description, and its labels are its menu categories.
The table also has feature columns, such as the license, which a run reads only if --feature-column names them.
"""

import argparse
import gzip
import html
import re
from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from building import create_output_directory, read_package, split_by_hash

MIN_LABEL_COUNT = 15
ATTRIBUTION = """Icons, descriptions and categories: the AppStream catalog of Debian 12 (https://appstream.debian.org/).
Each application's authors keep their rights, under the license in its package's copyright file.
"""


def read_applications(path: Path, icon_by_name: dict[str, bytes]) -> list[dict[str, Any]]:
    """Returns the catalog's desktop applications that have categories and an icon in `icon_by_name`."""
    with gzip.open(path) as file:
        components = list(yaml.load_all(file, yaml.CBaseLoader))
    return [
        component
        for component in components
        if component.get("Type") == "desktop-application"
        and component.get("Categories")
        and get_icon_name(component) in icon_by_name
    ]


def get_icon_name(application: dict[str, Any]) -> str | None:
    cached_icons = application.get("Icon", {}).get("cached")
    return cached_icons[0]["name"] if cached_icons else None


def format_text(application: dict[str, Any]) -> str:
    """Joins the untranslated name, summary and description. The description's markup is removed."""
    name, summary, description = (application[key].get("C", "") for key in ("Name", "Summary", "Description"))
    description = html.unescape(re.sub(r"<[^>]+>", " ", description))
    return " ".join(f"{name}. {summary}. {description}".split())


def get_features(application: dict[str, Any]) -> dict[str, Any]:
    """Returns the cells of the feature columns. A field that the catalog lacks is None, and an empty list counts 0."""
    timestamps = [int(release.get("unix-timestamp", 0)) for release in application.get("Releases", [])]
    return {
        "license": application.get("ProjectLicense"),
        "project": application.get("ProjectGroup"),
        "media_type_count": len(application.get("Provides", {}).get("mediatypes", [])),
        "screenshot_count": len(application.get("Screenshots", [])),
        "language_count": len(application.get("Languages", [])),
        "last_release": datetime.fromtimestamp(max(timestamps), UTC).date() if any(timestamps) else None,
    }


def build_dataset(components_path: Path, icons_path: Path, output_directory: Path) -> None:
    icon_by_name = read_package(icons_path)
    applications = read_applications(components_path, icon_by_name)
    label_counts = Counter(label for application in applications for label in set(application["Categories"]))
    rows_by_split = defaultdict(list)
    for application in sorted(applications, key=lambda application: (application["Package"], application["ID"])):
        labels = sorted({label for label in application["Categories"] if label_counts[label] >= MIN_LABEL_COUNT})
        icon_name = get_icon_name(application)
        assert icon_name is not None
        # The applications of one package often share a description, so they stay in one split.
        family = application["Package"]
        if labels:
            rows_by_split[split_by_hash(family)].append(
                {
                    "id": f"{family}/{application['ID']}",
                    "image": {"bytes": icon_by_name[icon_name], "path": icon_name},
                    "text": format_text(application),
                    "label": labels,
                    "family": family,
                    **get_features(application),
                }
            )
    for split_name, rows in rows_by_split.items():
        pq.write_table(pa.Table.from_pylist(rows), output_directory / f"{split_name}.parquet")
    (output_directory / "README.md").write_text(ATTRIBUTION, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("components", type=Path, help="dists/bookworm/main/dep11/Components-amd64.yml.gz of a mirror")
    parser.add_argument("icons", type=Path, help="icons-128x128.tar.gz, from the same directory")
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    arguments = parser.parse_args()
    with create_output_directory(arguments.output_directory) as directory:
        build_dataset(arguments.components, arguments.icons, directory)


if __name__ == "__main__":
    main()
