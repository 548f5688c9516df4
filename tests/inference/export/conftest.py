import hashlib
import logging

import pytest
from PIL import PngImagePlugin

from muap_fast.cli.main import main


@pytest.fixture(autouse=True)
def default_png_limit(monkeypatch):
    """Restores Pillow's limit on PNG metadata, which the export's script raises for the whole process."""
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)


@pytest.fixture(scope="session", autouse=True)
def disabled_trace_log():
    """pytest adds its handlers to every logger that does not propagate, and torch then logs each traced tensor."""
    trace_logger = logging.getLogger("torch.__trace")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace_logger, "propagate", True)
        patch.setattr(trace_logger, "handlers", [])
        yield


@pytest.fixture(scope="session")
def export_directory(tiny_run, tmp_path_factory):
    """The export of `tiny_run`, which tests only read."""
    directory = tmp_path_factory.mktemp("export") / "new"
    main(["export", str(tiny_run.folder), "--output", str(directory)])
    return directory


@pytest.fixture(scope="session")
def onnx_models_by_weights():
    return {}


@pytest.fixture
def cached_conversion(onnx_models_by_weights, monkeypatch):
    """Traces each set of weights only once. Tracing takes seconds, and some tests export one adapter many times."""
    from muap_fast.inference.export import conversion, directory

    def convert_once(padded_model):
        weights = b"".join(tensor.numpy().tobytes() for tensor in padded_model.state_dict().values())
        key = hashlib.sha256(weights).digest()
        if key not in onnx_models_by_weights:
            onnx_models_by_weights[key] = conversion.convert_to_onnx(padded_model)
        return onnx_models_by_weights[key].clone()  # An export edits its graph.

    monkeypatch.setattr(directory, "convert_to_onnx", convert_once)
