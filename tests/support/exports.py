"""Adapters, samples and assertions for the tests of `muap export`."""

import io
from importlib.metadata import distribution

import numpy as np
import pytest

from muap_fast.artifacts.adapter import Adapter
from tests.support import tiny
from tests.support.parity import build_model
from tests.support.predictions import get_probabilities

# Importing this module skips the importer unless the extra `export` is installed.
pytest.importorskip("onnxscript")
script = pytest.importorskip("muap_fast.inference.export.predict", exc_type=ImportError)

EXPORT_FILES = ["model.onnx", "model.onnx.data", "predict.json", "predict.py", "tokenizer.json"]

_rng = np.random.default_rng(0)
TEXTS = [tiny.make_caption(_rng, word_count) for word_count in (1, 5, 200, 9, 21, 22, 23)]
TEXTS += [None, " \n", "ONE, Two!", "one [SEP] two </s> three <|endoftext|> <pad> [PAD] four", " six \ud83d é "]
IMAGES = [tiny.make_image(_rng, size) for size in [(12, 12), (30, 17), (9, 40), (300, 7), (25, 13)]]
_samples = [(text, IMAGES[index % len(IMAGES)]) for index, text in enumerate(TEXTS)]
_samples += [(text, None) for text in TEXTS if text and text.strip()]
SAMPLES = [_samples[index] for index in _rng.permutation(len(_samples))]


def write_random_adapter(directory, backbone, **options):
    """Writes an adapter whose random prompts and head are large enough to change the probabilities."""
    directory.mkdir()
    model = build_model(backbone, **options)
    if len(model.backbone.towers) == 2:
        model.trainables.head.classifier.weight.data *= 10
    Adapter.from_model(model, {}).save(directory)
    return directory


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def link_packages(directory, distribution_names):
    """Links the top-level files of the installed `distribution_names` into the new `directory`."""
    directory.mkdir()
    for package in map(distribution, distribution_names):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (directory / name).symlink_to(package.locate_file(name))
    return directory


def assert_same_predictions(actual, expected):
    assert [list(row.items())[:3] for row in actual] == [list(row.items())[:3] for row in expected]
    assert list(actual[0]) == list(expected[0])
    # The documented tolerance is 1e-3, which would hide a small error such as another GELU variant.
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), atol=2e-5, rtol=0)
