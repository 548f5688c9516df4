"""A working directory with the files that the manual's examples name, at a tiny size."""

import csv
import json
import logging
import shutil

import numpy as np
import pytest

from muap_fast.backbones.families import BackboneFamily
from tests.conftest import ROOT
from tests.support import tiny

TINY_VISUALBERT = ROOT / "tests" / "formats" / "2-visualbert" / "backbone"


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="session")
def example_files(tmp_path_factory, tiny_data, tiny_siglip, tiny_clip, tiny_encoders):
    """Each hub id is a relative path here. A local directory takes precedence, so no example reaches the hub."""
    directory = tmp_path_factory.mktemp("examples")
    vilt = tiny.write_backbone(tmp_path_factory.mktemp("vilt"), num_hidden_layers=12)
    shutil.copytree(vilt, directory / "dandelin/vilt-b32-mlm")
    shutil.copytree(tiny_siglip, directory / "google/siglip-base-patch16-224")
    shutil.copytree(tiny_clip, directory / "openai/clip-vit-base-patch32")
    shutil.copytree(tiny_encoders["sentence"], directory / "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(tiny_encoders["dinov2"], directory / "facebook/dinov2-small")
    shutil.copytree(TINY_VISUALBERT, directory / "uclanlp/visualbert-vqa-coco-pre")
    shutil.copytree(tiny_data, directory / "my-data")
    shutil.copytree(tiny_data, directory / "more-data")

    rng = np.random.default_rng(0)
    (directory / "photos").mkdir()
    listings = [["photo", "title", "description", "category", "brand", "price", "back"]]
    for index in range(24):
        tiny.make_image(rng).save(directory / "photos" / f"{index}.jpg")
        listings.append([f"{index}.jpg", tiny.make_caption(rng, 3), tiny.make_caption(rng, 6), "ab"[index % 2]])
        listings[-1] += [["Acme", "Bolt", ""][index % 3], f"${index}.50", f"{index}.jpg" if index % 4 else ""]
    write_table(directory / "listings.csv", listings)
    write_table(directory / "new.csv", [["image", "text"], ["photos/1.jpg", "one two"], ["", "three"]])
    write_table(directory / "escaped.csv", [["id", "id_json"], ["'=A1", '"=A1"']])
    tiny.make_image(rng).save(directory / "flag.png")

    feature_size = json.loads((TINY_VISUALBERT / "config.json").read_text())["visual_embedding_dim"]
    (directory / "features").mkdir()
    for image in [*(directory / "my-data").glob("*.png"), directory / "photos/1.jpg"]:
        np.save(directory / "features" / f"{image.stem}.npy", rng.random((3, feature_size), np.float32))
    return directory


@pytest.fixture
def workspace(example_files, tmp_path, monkeypatch):
    """Changes into a copy of `example_files`, with an empty cache. Restores the logger and the families afterward."""
    directory = shutil.copytree(example_files, tmp_path / "workspace")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(BackboneFamily, "registry", dict(BackboneFamily.registry))
    logger = logging.getLogger("muap_fast")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    level = logger.level
    yield directory
    logger.setLevel(level)
