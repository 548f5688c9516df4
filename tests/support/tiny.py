"""Backbones and a dataset that are small enough to train on in a second."""

import csv
import json
import subprocess
import sys

import numpy as np
from PIL import Image

from bench.random_towers import write_random_clip, write_random_siglip
from muap_fast.backbones.random_vilt import write_random_vilt
from muap_fast.config.base import format_flag

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
ENCODER_SIZES = {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 80, "num_hidden_layers": 4}
SIZES = ENCODER_SIZES | {"image_size": 12, "patch_size": 4}
TOWER_POSITIONS = 24
SETTINGS = {
    "prompt_length": 3,
    "prompt_layers": 2,
    "batch_size": 8,
    "epochs": 3,
    "lr": 1e-2,
    "precision": "fp32",
    "missing": "both",
    "missing_rate": 0.6,
}
SPLIT_SIZES = {"train": 29, "val": 12, "test": 15}


def write_backbone(directory, seed=0, **sizes):
    write_random_vilt(directory, WORDS, seed, **SIZES | sizes)
    return directory


def write_towers(directory, family):
    """Writes a SigLIP or a CLIP. CLIP's text tower is smaller than its image tower, as in its larger checkpoints."""
    text_sizes = ENCODER_SIZES | {"max_position_embeddings": TOWER_POSITIONS}
    if family == "siglip":
        write_random_siglip(directory, WORDS, text_sizes, SIZES)
    else:
        write_random_clip(directory, text_sizes | {"hidden_size": 24, "num_hidden_layers": 3}, SIZES, projection_dim=20)
    return directory


def make_image(rng, size=(12, 12)):
    width, height = size
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))


def make_caption(rng, word_count):
    return " ".join(rng.choice(WORDS, word_count))


def write_data(directory, label=lambda index: "abc"[index % 3], splits=SPLIT_SIZES):
    """Writes a CSV file for each of `splits`. `label` maps a row's index to its label."""
    rng = np.random.default_rng(0)
    directory.mkdir(exist_ok=True)
    for split_name, row_count in splits.items():
        with (directory / f"{split_name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "image", "text", "label"])
            for index in range(row_count):
                sample_id = f"{split_name}{index}"
                make_image(rng).save(directory / f"{sample_id}.png")
                text = f"{WORDS[index % 3]} {make_caption(rng, rng.integers(1, 12))}"
                writer.writerow([sample_id, f"{sample_id}.png", text, label(index)])
    return directory


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


def to_flags(settings):
    """Returns the command-line arguments for the `settings` that are not None."""
    arguments = []
    for name, value in settings.items():
        if value is not None:
            arguments += [format_flag(name), str(value)]
    return arguments


def run_cli(*arguments, **subprocess_options):
    command = [sys.executable, "-m", "muap_fast", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **subprocess_options)
