"""Follows guides/production.md with its own commands, and checks what each step leaves."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import muap_fast
from tests.support import docs, tiny
from tests.support.example_runner import ExampleRunner

PRODUCTS = {"shoes": ("one", (200, 0, 0)), "bags": ("two", (0, 200, 0)), "hats": ("three", (0, 0, 200))}
ROW_COUNT = 90
MISLABELED_INDEX = 30


def write_catalogue():
    """Each class has a word and a color. One sample of the first class has the second's label."""
    rng = np.random.default_rng(0)
    lines = [docs.read_code_blocks(docs.PRODUCTION_GUIDE)[1].source.splitlines()[0]]
    for index in range(ROW_COUNT):
        label, (word, color) = list(PRODUCTS.items())[index % 3]
        Image.fromarray((rng.integers(0, 56, (12, 12, 3)) + color).astype(np.uint8)).save(f"photos/{index}.jpg")
        image = "" if index % 10 == 2 else f"photos/{index}.jpg"
        text = "" if index % 10 == 1 else " ".join([word] * 6 + list(rng.choice(tiny.WORDS[3:], 3)))
        lines.append(f"sku-{index},{image},{text},{'bags' if index == MISLABELED_INDEX else label}")
    Path("catalogue.csv").write_text("\n".join(lines))


@pytest.mark.usefixtures("workspace")
def test_catalogue_goes_from_csv_to_a_served_request(monkeypatch):
    pytest.importorskip("onnxscript")
    write_catalogue()
    with ExampleRunner(monkeypatch, shortens_commands=False) as runner:
        runner.run_page(docs.PRODUCTION_GUIDE)

    assert tiny.read_csv(Path("audit.csv"))[0]["id"] == f"sku-{MISLABELED_INDEX}"
    clean_ids = [row["id"] for row in tiny.read_csv(Path("clean.csv"))]
    assert f"sku-{MISLABELED_INDEX}" not in clean_ids and len(clean_ids) > 0.8 * ROW_COUNT
    assert json.loads(Path("served/predict.json").read_text())["precision"] == "int8"

    health, upload_response, json_response = runner.responses
    assert health["status"] == "ok"
    (expected,) = muap_fast.load("runs/catalogue").predict(["leather ankle boots"], ["photos/0.jpg"])
    assert upload_response["predictions"] == [pytest.approx(expected, abs=0.05)]
    row, error_row = json_response["predictions"]
    assert (row["id"], row["case"]) == ("new-1", "image_missing")
    assert {row["top1_label"], row["top2_label"]} < PRODUCTS.keys()
    assert (row["prediction"] is None) == (row["confidence"] < 0.6)
    assert error_row.keys() == {"id", "error"}
