"""Times `train`, `predict` and an export with each kind of input, encoder and method, at several numbers of rows.

The backbones are tiny and random, so the CPU seconds are those of everything but the towers' arithmetic.
"""

import argparse
import logging
import os
import runpy
import time
from collections.abc import Callable, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

import muap_fast
from bench.random_towers import write_random_bert, write_random_siglip, write_random_vit
from muap_fast.storage.markdown import format_markdown_table

CLASS_COUNT = 10
COLUMN_COUNT = 5  # of numbers, and of categories
DISTINCT_COUNT = 100  # of words, images and each column's categories
FEATURE_COLUMNS = [f"{kind}{index}" for kind in ("number", "category") for index in range(COLUMN_COUNT)]
TOWER_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 3}
IMAGE_SIZE = 16
TEXT_LENGTH = 8  # SigLIP pads every text to this many tokens.
WARM_UP_ROW_COUNT = 200
FAST = {"preset": "fast"}
WITH_FEATURES = FAST | {"feature_column": FEATURE_COLUMNS}
VARIANTS: dict[str, dict[str, Any]] = {
    "fast": FAST,
    "features": WITH_FEATURES,
    "image2": WITH_FEATURES | {"image_column": ["image", "back"]},
    "thresholds": FAST | {"label_column": "labels", "task": "multilabel"},
    "pair": FAST | {"backbone": None, "text_backbone": "bert", "image_backbone": "vit"},
    "mora": {"method": "mora", "epochs": 1},
    "dcp": {"method": "dcp", "epochs": 1, "prompt_layers": 2},
}
HEADER = ("Variant", "Rows", "train", "predict_file", "export", "The export's script")


def write_inputs(directory: Path, row_count: int) -> dict[str, np.ndarray]:
    """Writes table.csv, its images and the backbones, and returns the table's columns. The labels are random."""
    rng = np.random.default_rng(0)
    words = np.array([f"word{index}" for index in range(DISTINCT_COUNT)])
    paths = np.array([str(directory / f"{index}.png") for index in range(DISTINCT_COUNT)])
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)).save(path)
    columns = {"text": np.array([" ".join(row) for row in rng.choice(words, (row_count, 6))])}
    columns |= {name: rng.choice(paths, row_count) for name in ("image", "back")}
    for index in range(COLUMN_COUNT):
        columns[f"number{index}"] = rng.lognormal(size=row_count).round(4)
        columns[f"category{index}"] = rng.choice(words, row_count)
    columns["label"] = rng.choice(words[:CLASS_COUNT], row_count)
    columns["labels"] = np.array(
        ["|".join(sorted(set(row))) for row in rng.choice(words[:CLASS_COUNT], (row_count, 2))]
    )
    pyarrow.csv.write_csv(pa.table(columns), directory / "table.csv")
    image_sizes = TOWER_SIZES | {"image_size": IMAGE_SIZE, "patch_size": 8}
    text_sizes = TOWER_SIZES | {"max_position_embeddings": TEXT_LENGTH}
    write_random_siglip(directory / "siglip", words.tolist(), text_sizes, image_sizes)
    write_random_bert(directory / "bert", words.tolist(), TOWER_SIZES)
    write_random_vit(directory / "vit", image_sizes)
    return columns


def measure_variant(variant: str, directory: Path, columns: dict[str, np.ndarray]) -> list[float]:
    """Returns the seconds of each stage in `HEADER`, from an empty cache. Images repeat, so they form no groups."""
    seconds = []

    def time_call[T](call: Callable[[], T]) -> T:
        start_time = time.process_time()
        result = call()
        seconds.append(time.process_time() - start_time)
        return result

    settings: dict[str, Any] = {"backbone": "siglip", "label_column": "label", "task": "multiclass"}
    settings |= {"group_column": "", "repeated_image": "keep"} | VARIANTS[variant]
    with chdir(directory), TemporaryDirectory() as name, mock.patch.dict(os.environ, MUAP_CACHE=f"{name}/cache"):
        run = time_call(partial(muap_fast.train, data="table.csv", output=f"{name}/run", **settings))
        predictor = muap_fast.load(run)
        time_call(partial(predictor.predict_file, "table.csv", f"{name}/predictions.csv"))
        time_call(partial(muap_fast.export, run, f"{name}/export"))
        script = runpy.run_path(f"{name}/export/predict.py")["Predictor"](f"{name}/export")
        extra_columns = {column: columns[column] for column in predictor.extra_schema.column_names}
        time_call(partial(script.predict, columns["text"], columns["image"], columns=extra_columns))
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.row_scaling", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000], help="default: %(default)s")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args(argv)
    logging.getLogger("muap_fast").setLevel(logging.ERROR)
    rows = []
    with TemporaryDirectory() as name:  # This untimed run pays for the imports.
        measure_variant("mora", Path(name), write_inputs(Path(name), WARM_UP_ROW_COUNT))
    for row_count in arguments.rows:
        with TemporaryDirectory() as name:
            columns = write_inputs(Path(name), row_count)
            for variant in arguments.variants:
                seconds = measure_variant(variant, Path(name), columns)
                rows.append([variant, f"{row_count:,}", *(f"{value:.1f}" for value in seconds)])
                print(*rows[-1], sep=" | ", flush=True)
    print(format_markdown_table(HEADER, sorted(rows, key=lambda row: arguments.variants.index(row[0]))))


if __name__ == "__main__":
    main()
