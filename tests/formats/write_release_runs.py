"""Writes one run for each method and backbone family into `releases/NAME`, with the muap-fast on `sys.path`.

    git archive COMMIT | tar -x -C CHECKOUT
    PYTHONPATH=CHECKOUT:CHECKOUT/kernels python tests/formats/write_release_runs.py NAME RUN...

Each run stops after 3 of its 6 steps. Its `expected.json` has the adapter's predictions, and the losses, best step and
test loss of the same run without the stop. The script uses only the public API, so that it runs with any release.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import muap_fast

FORMATS = Path(__file__).resolve().parent
DATA = FORMATS / "releases/data"
BACKBONES = {
    "vilt": "1/backbone",
    "siglip": "2/backbone",
    "clip": "releases/clip",
    "visualbert": "2-visualbert/backbone",
}
RESNET = FORMATS / "2-visualbert/resnet"
SETTINGS = {"epochs": 2, "batch_size": 4, "lr": 1e-2, "precision": "fp32", "decoder": "pillow"}
SETTINGS |= {"missing": "both", "missing_rate": 0.5}
PROMPT_SETTINGS = {"prompt_length": 2, "prompt_layers": 1}
METHOD_SETTINGS = {
    "muap": PROMPT_SETTINGS | {"method": "muap"},
    "mpvr": PROMPT_SETTINGS | {"method": "mpvr"},
    "attention": PROMPT_SETTINGS | {"method": "mpvr", "level": "attention"},
    "probe": {"method": "probe"},
    "ma": {"method": "ma"},
    "lora": {"method": "lora", "lora_layers": 1, "lora_rank": 2},
    "auto": {"method": "auto", "lora_layers": 1, "lora_rank": 2},
    "mora": {"method": "mora", "mora_layers": 1},
    "features": {"method": "probe", "feature_column": "id:category"},
}
STORED_FILES = (
    *("adapter.json", "adapter.safetensors", "checkpoint.safetensors", "fusion-search/scores.json"),
    *("log.jsonl", "metrics.json", "settings.json", "split.json"),
)
TEXTS = ["one two", None, "ten"]
IMAGES = [DATA / "train0.png", DATA / "train0.png", None]


def get_run_settings(run_name):
    """Returns the keywords of `muap_fast.train` for a `run_name` such as `vilt-muap`."""
    family, method = run_name.split("-")
    settings = SETTINGS | METHOD_SETTINGS[method] | {"data": DATA, "backbone": FORMATS / BACKBONES[family]}
    if family == "visualbert":
        settings["resnet"] = RESNET
    return settings


def copy_without_absolute_paths(source, target):
    content = source.read_bytes()
    if source.suffix == ".json":
        content = content.replace(f"{FORMATS}/".encode(), b"./")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)


def write_run(directory, run_name):
    settings = get_run_settings(run_name)
    directory.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        stopped = muap_fast.train(**settings, output=Path(scratch, "stopped"), max_steps=3)
        complete = muap_fast.train(**settings, output=Path(scratch, "complete"))
        log = complete.folder / "log.jsonl"
        log_lines = log.read_text().splitlines() if log.exists() else []
        expected = {
            "predictions": muap_fast.load(stopped, precision="fp32", decoder="pillow").predict(TEXTS, IMAGES),
            "losses": [json.loads(line)["loss"] for line in log_lines],
            "best_step": complete.metrics["best_step"],
            "test_loss": complete.metrics["test"]["loss"],
        }
        (directory / "expected.json").write_text(json.dumps(expected) + "\n")
        for name in STORED_FILES:
            if (stopped.folder / name).exists():
                copy_without_absolute_paths(stopped.folder / name, directory / name)


if __name__ == "__main__":
    release_name, *run_names = sys.argv[1:]
    for run_name in run_names:
        write_run(FORMATS / "releases" / release_name / run_name, run_name)
