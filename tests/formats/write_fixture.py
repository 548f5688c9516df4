"""Writes the fixture of the current format: `python -m tests.formats.write_fixture`. Run it once for each format.

The fixture is a run that stopped after 3 of its 8 steps, with its data and backbone. Its `expected.json` has that
adapter's predictions, and the losses and best step of the same run without the stop.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import muap_fast
from muap_fast.artifacts.format_version import FORMAT_VERSION
from muap_fast.storage.files import read_json_object, write_json
from tests.support import tiny

FORMATS = Path(__file__).parent
TEXTS = ["one two", None, "ten"]
SETTINGS = {"fusion": "cross", "prompt_length": 2, "prompt_layers": 1, "epochs": 4, "batch_size": 4, "lr": 1e-2}
SETTINGS |= {"backbone_dropout": 0.1, "val_fraction": 0.2, "precision": "fp32", "decoder": "pillow"}
STORED_FILES = ["adapter.json", "adapter.safetensors", "checkpoint.safetensors", "log.jsonl", "split.json"]


def write_data(directory):
    """Copies the data of format 1, with a 12-bit image and a white shape on transparency among its images."""
    shutil.copytree(FORMATS / "1/data", directory)
    Image.fromarray(np.random.default_rng(0).integers(0, 4096, (12, 12), np.uint16)).save(directory / "train0.png")
    logo = Image.new("RGBA", (12, 12))
    logo.paste("white", (2, 3, 9, 8))
    logo.save(directory / "train1.png")
    return directory


def write_fixture(directory):
    directory.mkdir()
    backbone = shutil.copytree(FORMATS / "1/backbone", directory / "backbone")
    settings = SETTINGS | {"data": write_data(directory / "data"), "backbone": backbone}
    with TemporaryDirectory() as scratch:
        stopped = muap_fast.train(**settings, output=Path(scratch, "stopped"), max_steps=3)
        complete = muap_fast.train(**settings, output=Path(scratch, "complete"))
        image = directory / "data/train0.png"
        expected = {
            "predictions": muap_fast.load(stopped, precision="fp32").predict(TEXTS, [image, image, None]),
            "losses": [record["loss"] for record in tiny.read_log(complete.folder)],
            "best_step": complete.metrics["best_step"],
        }
        write_json(directory / "expected.json", expected)
        for name in STORED_FILES:
            shutil.copy(stopped.folder / name, directory)
        relative_paths = {"data": "data", "backbone": "backbone"}
        write_json(directory / "settings.json", read_json_object(stopped.folder / "settings.json") | relative_paths)


if __name__ == "__main__":
    write_fixture(FORMATS / str(FORMAT_VERSION))
