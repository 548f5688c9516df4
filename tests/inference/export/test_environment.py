"""Serves exports from a new virtual environment that has only what their requirements.txt installs."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models

import muap_fast
from tests.support import tiny
from tests.support.exports import TEXTS, assert_same_predictions, write_random_adapter

pytestmark = pytest.mark.skipif(
    not os.environ.get("MUAP_TEST_FRESH_VENV"), reason="MUAP_TEST_FRESH_VENV=1 lets pip install an export's packages"
)

SERVE_PROGRAM = """
import json, sys
from importlib.util import find_spec
from predict import Predictor

assert not any(map(find_spec, ["torch", "transformers", "muap_fast"]))
print(json.dumps(Predictor().predict(*json.load(sys.stdin))))
"""


def run_python(python, *arguments, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        [python, *arguments], env=environment, capture_output=True, text=True, timeout=900, **options
    )
    assert process.returncode == 0, process.stderr
    return process


def copy_with_unigram_tokenizer(backbone, directory):
    """Copies `backbone` to `directory` with a Unigram model, as the published SigLIP has, on the same vocabulary."""
    path = str(shutil.copytree(backbone, directory) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    pieces = [(tokenizer.id_to_token(index), -1.0) for index in range(tokenizer.get_vocab_size())]
    tokenizer.model = models.Unigram(pieces, tokenizer.token_to_id("<unk>"))
    tokenizer.save(path)
    return directory


def test_exports_match_predict_with_only_their_requirements(tiny_backbone, tiny_siglip, tiny_clip, tiny_data, tmp_path):
    """Covers WordPiece, Unigram and BPE, on texts that are truncated and that quote special tokens."""
    siglip = copy_with_unigram_tokenizer(tiny_siglip, tmp_path / "unigram")
    runs = [
        write_random_adapter(tmp_path / name, backbone, max_text_len=tiny.TOWER_POSITIONS)
        for name, backbone in {"vilt": tiny_backbone, "siglip": siglip, "clip": tiny_clip}.items()
    ]
    exports = [muap_fast.export(run, run / "served") for run in runs]
    run_python(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run_python(python, "-m", "pip", "install", "--no-compile", "-r", exports[0] / "requirements.txt")
    images = [str(tiny_data / f"test{index}.png") for index in range(len(TEXTS))]
    for run, export in zip(runs, exports, strict=True):
        expected = muap_fast.load(run, precision="fp32", decoder="pillow").predict(TEXTS, images)
        process = run_python(python, "-c", SERVE_PROGRAM, input=json.dumps([TEXTS, images]), cwd=export)
        assert_same_predictions(json.loads(process.stdout), expected)
        process = run_python(python, export / "predict.py", "--text", TEXTS[0], "--image", images[0])
        assert process.stderr == ""
        assert_same_predictions([json.loads(process.stdout)], expected[:1])
