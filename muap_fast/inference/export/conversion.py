"""Converts a `PaddedModel` to ONNX with `torch.onnx.export`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from tqdm import tqdm

from muap_fast.inference.export.branching import skip_empty_scatters
from muap_fast.inference.export.errors import make_unsupported_error
from muap_fast.inference.export.padded_embedders import PaddedInputs
from muap_fast.inference.export.padded_model import PaddedModel
from muap_fast.runtime.overrides import Override, SharedOverrides

OPSET_VERSION = 20  # This is the first with the operator Gelu.
OUTPUT_NAMES = ("probabilities", "logits")
DYNAMIC_AXES = {
    "input_ids": {0: "samples", 1: "tokens"},
    "lengths": {0: "samples"},
    "pixels": {0: "samples", 1: "height", 2: "width"},
    "cases": {0: "samples"},
    "tfidf": {0: "samples"},
    "features": {0: "samples"},
    "extra_pixels": {0: "samples", 2: "height", 3: "width"},
}
_EXPORTER_LOCK = Lock()  # The exporter changes torch's process-wide configuration while it runs.
# torch.fx creates disabled progress bars, for which tqdm would start a monitor thread that outlives the export.
_NO_TQDM_MONITOR = SharedOverrides(Override.from_attribute(tqdm, "monitor_interval", 0))


def _make_example_inputs(patch_size: int) -> PaddedInputs:
    """Returns inputs whose dynamic sizes differ from each other and from 1, so that tracing assumes none is fixed."""
    sample_count = 3
    token_count = 7
    return PaddedInputs(
        input_ids=torch.zeros(sample_count, token_count, dtype=torch.int64),
        lengths=torch.full((sample_count,), token_count),
        pixels=torch.zeros(sample_count, 4 * patch_size, 5 * patch_size, 3, dtype=torch.uint8),
        cases=torch.arange(sample_count),
    )


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hides the exporter's warnings, which concern its internals and unused packages such as torchvision."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for exporter_logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(exporter_logger.setLevel, exporter_logger.level)
            exporter_logger.setLevel(logging.ERROR)
        yield


def convert_to_onnx(padded_model: PaddedModel) -> ir.Model:
    """Returns the graph of `padded_model`, with `DYNAMIC_AXES`. Raises `UnsupportedExportError` if tracing fails."""
    example_inputs = _make_example_inputs(padded_model.patch_size)._asdict()
    if padded_model.term_count:
        example_inputs["tfidf"] = torch.zeros(len(example_inputs["cases"]), padded_model.term_count)
    schema = padded_model.head.extra_schema
    if schema.feature_columns:
        example_inputs["features"] = torch.zeros(len(example_inputs["cases"]), schema.feature_size)
    if schema.image_columns:
        example_inputs["extra_pixels"] = torch.stack([example_inputs["pixels"]] * len(schema.image_columns), dim=1)
    try:
        with _EXPORTER_LOCK, _NO_TQDM_MONITOR, _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                padded_model,
                kwargs=example_inputs,
                input_names=list(example_inputs),
                output_names=OUTPUT_NAMES,
                dynamic_shapes={name: DYNAMIC_AXES[name] for name in example_inputs},
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise make_unsupported_error(f"this model, which torch.onnx.export rejects ({cause})") from error
    assert program is not None
    return program.model


def save_onnx_model(onnx_model: ir.Model, path: Path, weights_name: str) -> None:
    """Finalizes `onnx_model` in place, and writes it to `path` with its weights in the sibling file `weights_name`."""
    RemoveUnusedNodesPass()(onnx_model)
    skip_empty_scatters(onnx_model)
    ClearMetadataAndDocStringPass()(onnx_model)  # The nodes' metadata has stack traces with this machine's paths.
    ir.save(onnx_model, path, external_data=weights_name)
