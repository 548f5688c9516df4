"""`Predictor.predict` and `predict_file` on lists, tables and hub repositories."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import muap_fast
from muap_fast.artifacts import adapter
from muap_fast.errors import DataError, OutputError
from muap_fast.inference import input_reader, predictor
from muap_fast.inference.logits import QueuedLogits
from tests.support import tiny
from tests.support.predictions import get_probabilities


@pytest.fixture(scope="module")
def model(tiny_run):
    return muap_fast.load(tiny_run, precision="fp32")


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.folder, tmp_path / "copy")


def test_image_can_be_a_path_a_pil_image_or_bytes(model, tiny_data, device):
    path = tiny_data / "test0.png"
    rows = model.predict(["one two"] * 4, [path, str(path), Image.open(path), path.read_bytes()])
    assert list(rows[0]) == ["id", "prediction", "case", "confidence", "p_a", "p_b", "p_c"]
    assert [row["id"] for row in rows] == ["0", "1", "2", "3"]
    assert np.ptp(get_probabilities(rows), axis=0).max() < 1e-5
    assert rows[0]["prediction"] == "abc"[get_probabilities(rows)[0].argmax()]


def test_order_and_cases_hold_across_chunks_files_and_threads(model, tiny_data, tmp_path, monkeypatch, device):
    texts = [None if index % 3 == 1 else " ".join(tiny.WORDS[: index + 1]) for index in range(8)]
    images = [None if index % 3 == 2 else tiny_data / f"test{index}.png" for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        expected = [row for (row,) in pool.map(lambda text, image: model.predict([text], [image]), texts, images)]
    monkeypatch.setattr(input_reader, "CHUNK_SIZE", 3)
    lines = [
        json.dumps({"text": text, "image": image and str(image)}) for text, image in zip(texts, images, strict=True)
    ]
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    assert model.predict_file(tmp_path / "new.jsonl", tmp_path / "out.csv") == 8
    for rows in (model.predict(texts, images), tiny.read_csv(tmp_path / "out.csv")):
        assert [row["id"] for row in rows] == list("01234567")
        assert [row["case"] for row in rows][:3] == ["complete", "text_missing", "image_missing"]
        np.testing.assert_allclose(get_probabilities(rows), get_probabilities(expected), atol=1e-5)


def test_chunk_is_read_back_only_after_the_next_is_queued(model, monkeypatch):
    def record_calls(owner, name, event):
        function = getattr(owner, name)

        def record_and_call(*arguments):
            events.append(event)
            return function(*arguments)

        monkeypatch.setattr(owner, name, record_and_call)

    events = []
    monkeypatch.setattr(input_reader, "CHUNK_SIZE", 2)
    record_calls(predictor, "compute_features", "queue")
    record_calls(QueuedLogits, "result", "read")
    assert len(model.predict(["one"] * 5)) == 5
    assert events == ["queue", "queue", "read", "queue", "read", "read"]


def test_single_list_and_empty_lists_are_accepted(model):
    assert model.predict(texts=["two"]) == model.predict(np.array(["two"]), [float("nan")])
    assert model.predict([], []) == []


def test_error_has_the_sample_index_across_chunks(model, monkeypatch):
    monkeypatch.setattr(input_reader, "CHUNK_SIZE", 2)
    with pytest.raises(DataError, match=r"images\[4\]: broken image"):
        model.predict(["one"] * 5, [None] * 4 + [b"junk"])


def test_failed_prediction_keeps_the_previous_output(model, tmp_path):
    data = tmp_path / "new.csv"
    output = tmp_path / "out.csv"
    data.write_text("image,text\n,one\n")
    model.predict_file(data, output)
    previous_content = output.read_text()
    files = sorted(tmp_path.iterdir())
    data.write_text("image,text\n,three\nnonexistent.png,two\n")
    with pytest.raises(DataError, match=r"line 3.*nonexistent\.png"):
        model.predict_file(data, output)
    with pytest.raises(OutputError, match="is the input"):
        model.predict_file(data, data)
    assert output.read_text() == previous_content
    assert sorted(tmp_path.iterdir()) == files


def test_labels_with_formulas_or_markup_stay_literal(tiny_settings, tmp_path):
    label = "=1+1 <b>[x](y)"
    data = tiny.write_data(tmp_path / "data", lambda index: [label, "@two"][index % 2])
    run = muap_fast.train(**tiny_settings | {"data": data}, max_steps=0)
    muap_fast.load(run).predict_file(data / "test.csv", tmp_path / "out.jsonl")
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert {row["prediction"] for row in rows} <= {label, "@two"}
    assert r"=1+1 \<b\>\[x\](y)" in (run.folder / "README.md").read_text()


def test_hub_id_fetches_only_the_adapters_files(run_copy, model, monkeypatch):
    download = mock.Mock(return_value=run_copy)
    monkeypatch.setattr(adapter, "snapshot_download", download)
    assert muap_fast.load("someone/adapter", precision="fp32").predict(["one"]) == model.predict(["one"])
    download.assert_called_once_with("someone/adapter", allow_patterns=["adapter.json", "adapter.safetensors"])


def test_prediction_needs_no_deepspeed(tiny_run, tiny_data, tmp_path):
    program = "import sys; sys.modules['deepspeed'] = None; from muap_fast.cli.main import main; main()"
    arguments = ["predict", tiny_run.folder, "--data", tiny_data / "test.csv", "--output", tmp_path / "out.csv"]
    stdout = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert stdout.startswith("15 predictions")


def test_table_can_have_recorded_or_default_column_names(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 6})
    default_table = (data / "train.csv").read_text()
    (data / "train.csv").write_text(default_table.replace("id,image,text", "sku,photo,caption"))
    (data / "default.txt").write_text(default_table)
    names = {"id_column": "sku", "image_column": "photo", "text_column": "caption"}
    model = muap_fast.load(muap_fast.train(**tiny_settings | names | {"data": data / "train.csv"}, max_steps=0))
    for name in ("train.csv", "default.txt"):
        model.predict_file(data / name, tmp_path / name)
    assert tiny.read_csv(tmp_path / "train.csv") == tiny.read_csv(tmp_path / "default.txt")
    assert tiny.read_csv(tmp_path / "default.txt")[0].items() >= {"id": "train0", "case": "complete"}.items()


def test_hub_backbone_is_pinned_to_its_commit(tiny_settings, tmp_path):
    """Uses the real hub client offline, on a cache that the test writes."""
    repository = tmp_path / "hub/models--someone--vilt"
    first_commit = "a" * 40
    second_commit = "b" * 40
    tiny.write_backbone(repository / "snapshots" / first_commit)
    tiny.write_backbone(repository / "snapshots" / second_commit, seed=1)
    (repository / "refs").mkdir()
    offline = {"env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}}
    run = tiny_settings["output"]
    data = tiny_settings["data"] / "test.csv"

    (repository / "refs/main").write_text(first_commit)
    trained = tiny.run_cli(
        "train", *tiny.to_flags(tiny_settings | {"backbone": "someone/vilt", "max_steps": 0}), **offline
    )
    assert trained.returncode == 0, trained.stderr
    recorded = json.loads((run / "adapter.json").read_text())["backbone"]
    assert (recorded["name"], recorded["revision"]) == ("someone/vilt", first_commit)
    (repository / "refs/main").write_text(second_commit)
    assert tiny.run_cli("predict", run, "--data", data, "--output", tmp_path / "out.csv", **offline).returncode == 0
