import gzip
import io
import json
import subprocess
import sys
import tarfile

import pytest
import yaml
from PIL import Image

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from tests.conftest import ROOT

SVG = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 72 72"><circle cx="36" cy="36" r="20" fill="red"/></svg>'
DEFAULT_FIELDS = {"skintone": "", "annotation": "a “ball”", "tags": "red, round"}


def write_package(path, content_by_name, root="package"):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in content_by_name.items():
            content_bytes = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(f"{root}/{name}")
            member.size = len(content_bytes)
            archive.addfile(member, io.BytesIO(content_bytes))


def write_openmoji_package(path, entries):
    text_by_name = {f"color/svg/{entry['hexcode']}.svg": SVG for entry in entries}
    text_by_name["data/openmoji.json"] = json.dumps([DEFAULT_FIELDS | entry for entry in entries])
    write_package(path, text_by_name)


def build_tabler(directory, category_by_name, *flags):
    icons = {name: {"category": category, "tags": ["round", 3]} for name, category in category_by_name.items()}
    text_by_name = {f"icons/outline/{name}.svg": SVG for name in icons}
    write_package(directory / "package.tgz", text_by_name | {"icons.json": json.dumps(icons), "LICENSE": "MIT"})
    command = [sys.executable, ROOT / "examples/build_tabler.py", *flags, directory / "package.tgz", directory / "data"]
    subprocess.run(command, check=True)
    return read_dataset(DatasetOptions(data=str(directory / "data"))).splits


def test_emoji_script_builds_a_readable_dataset_without_variants(tmp_path):
    groups = ["objects", "people-body"]
    included = [{"hexcode": f"1F4{index:02X}", "group": groups[index % 2]} for index in range(40)]
    included.append({"hexcode": "2764-200D-1F525", "group": "objects"})
    excluded = [
        {"hexcode": "1F44B-1F3FB", "group": "people-body", "skintone": 1},
        {"hexcode": "1F468-200D-1F373", "group": "people-body"},
        {"hexcode": "1F3C1", "group": "flags"},
    ]
    write_openmoji_package(tmp_path / "package.tgz", included + excluded)

    command = [sys.executable, ROOT / "examples/build_emoji.py", tmp_path / "package.tgz", tmp_path / "data"]
    subprocess.run(command, check=True)
    splits = read_dataset(DatasetOptions(data=str(tmp_path / "data"))).splits
    assert splits.keys() == {"train", "val", "test"}
    sample_ids = [sample_id for split in splits.values() for sample_id in split.ids]
    assert sorted(sample_ids) == sorted(entry["hexcode"] for entry in included)
    assert set(splits["train"].texts) == {"a “ball”. red, round"}
    with Image.open(tmp_path / "data/images/1F400.png") as image:
        assert image.size == (144, 144)
        assert image.convert("RGBA").getpixel((72, 72)) == pytest.approx((255, 0, 0, 255), abs=2)  # It is quantized.
    assert "exists already" in subprocess.run(command, capture_output=True, text=True).stderr


def test_tabler_script_keeps_the_published_split_and_omits_small_categories(tmp_path):
    included = ["a-b", "abacus", "abacus-off", *(f"bell-{index}" for index in range(77))]
    category_by_name = {name: ["Math", "System"][index % 2] for index, name in enumerate(included)}
    splits = build_tabler(tmp_path, category_by_name | {"zodiac-leo": "Zodiac"})
    assert sorted(sample_id for split in splits.values() for sample_id in split.ids) == sorted(included)
    assert [splits[name].ids[0] for name in ("train", "val", "test")] == ["a-b", "abacus-off", "abacus"]
    assert splits["val"].texts[0] == "abacus off. round, 3"
    assert (tmp_path / "data/LICENSE").read_text() == "MIT"


def test_tabler_families_stay_in_one_split_and_every_class_is_trained(tmp_path):
    category_by_name = {f"brand-{index}": "Brand" for index in range(40)}
    category_by_name |= {f"family{index % 20}-{index}": "System" for index in range(60)}
    splits = build_tabler(tmp_path, category_by_name, "--by-family")
    families = {name: {sample_id.partition("-")[0] for sample_id in split.ids} for name, split in splits.items()}
    assert len(set.union(*families.values())) == sum(map(len, families.values()))
    assert "brand" in families["train"]
    assert {name: len(split.ids) for name, split in splits.items()} == {"train": 40 + 36, "val": 6, "test": 18}


def test_apps_script_keeps_packages_whole_and_omits_rare_labels(tmp_path):
    applications = [
        {
            "Type": "desktop-application",
            "ID": f"app{index}",
            "Package": f"package{index // 2}",
            "Name": {"C": f"App {index}", "de": "Anwendung"},
            "Summary": {"C": "Plays"},
            "Description": {"C": "<p>Cats &amp;\n dogs</p>"},
            "Categories": ["Game", f"Rare{index}", *["Audio"][: index % 2]],
            "Icon": {"cached": [{"name": "icon.png" if index < 60 else "absent.png"}]},
            **({"Releases": [{"unix-timestamp": 86_400}], "Screenshots": [{}, {}]} if index % 2 else {}),
        }
        for index in range(64)
    ]
    with gzip.open(tmp_path / "components.yml.gz", "wt") as file:
        yaml.safe_dump_all([{"File": "DEP-11"}, *applications], file)
    Image.new("RGB", (8, 8)).save(tmp_path / "icon.png")
    with tarfile.open(tmp_path / "icons.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "icon.png", "icon.png")
    paths = [tmp_path / name for name in ("components.yml.gz", "icons.tar.gz", "data")]
    subprocess.run([sys.executable, ROOT / "examples/build_apps.py", *paths], check=True)

    dataset = read_dataset(DatasetOptions(data=str(tmp_path / "data")))
    assert list(dataset.classes) == ["Audio", "Game"]
    options = DatasetOptions(data=str(tmp_path / "data"), feature_column=["screenshot_count", "last_release"])
    features = read_dataset(options).splits["train"].extras.features
    assert set(zip(*features, strict=True)) == {(0, None), (2, "1970-01-02")}
    packages = [{sample_id.partition("/")[0] for sample_id in split.ids} for split in dataset.splits.values()]
    assert sum(map(len, packages)) == len(set.union(*packages)) == 30
    assert "App 0. Plays. Cats & dogs" in [text for split in dataset.splits.values() for text in split.texts]


def build_stamps(directory, language):
    counts_by_directory = {"animals/birds/owls": 20, "animals/fish": 5, "animals": 5, "sports": 7, "food/cartoon": 9}
    content_by_name = {"docs/COPYING.txt": "GPL", "docs/CONTRIBUTORS.txt": "The authors"}
    for stamp_directory, count in counts_by_directory.items():
        for index in range(count):
            buffer = io.BytesIO()
            Image.new("RGB", (8, 8), (index, len(stamp_directory), 0)).save(buffer, "PNG")
            translation = f"de.utf8=Tier {index // 2}\n" if index else ""
            content_by_name[f"stamps/{stamp_directory}/{index}.png"] = buffer.getvalue()
            content_by_name[f"stamps/{stamp_directory}/{index}.txt"] = f"Animal {index // 2}\n{translation}"
    write_package(directory / "stamps.tgz", content_by_name, root="tuxpaint-stamps-2022.06.04")
    arguments = [directory / "stamps.tgz", directory / language, "--language", language]
    subprocess.run([sys.executable, ROOT / "examples/build_stamps.py", *arguments], check=True)
    return read_dataset(DatasetOptions(data=str(directory / language)))


def test_stamps_script_merges_small_classes_and_has_one_split_for_all_languages(tmp_path):
    english, german = (build_stamps(tmp_path, language) for language in ("en", "de"))
    assert list(english.classes) == ["animals", "animals/birds"]
    assert sum(map(len, english.splits.values())) == 30
    texts = [set(split.texts) for split in english.splits.values()]
    assert sum(map(len, texts)) == len(set.union(*texts)) == 10
    for name, split in english.splits.items():
        assert german.splits[name].ids == split.ids
        assert german.splits[name].texts == [
            None if sample_id.endswith("/0.png") else text.replace("Animal", "Tier")
            for sample_id, text in zip(split.ids, split.texts, strict=True)
        ]
    with pytest.raises(subprocess.CalledProcessError):
        build_stamps(tmp_path, "xx")
    assert not (tmp_path / "xx").exists()
