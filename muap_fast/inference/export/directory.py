"""`muap export`: writes an export's directory. No file appears in it before the model has matched `predict`."""

import os
import runpy
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from muap_fast.config.inference import REFERENCE_OPTIONS, LoadOptions
from muap_fast.inference.export.conversion import convert_to_onnx, save_onnx_model
from muap_fast.inference.export.errors import make_unsupported_error
from muap_fast.inference.export.padded_model import PaddedModel
from muap_fast.inference.export.precision import convert_to_fp16, convert_to_int8, require_reducible_towers
from muap_fast.inference.export.predict import MODEL_FILE, SETTINGS_FILE, TOKENIZER_FILE
from muap_fast.inference.export.script_files import REQUIREMENTS_FILE, SCRIPT_FILE, SERVER_FILE, write_script_files
from muap_fast.inference.export.validation_set import get_probabilities, load_validation_set
from muap_fast.inference.predictor import Predictor
from muap_fast.modalities.image.preprocessing import PILLOW_SETTINGS
from muap_fast.runtime.console import logger
from muap_fast.storage.files import require_writable, sync_to_disk
from muap_fast.storage.outputs import (
    DIGEST_DIRECTORY,
    find_replaceable_path,
    record_digests,
    require_directory_name,
    require_replaceable,
)
from muap_fast.storage.partials import create_partial_directory

WEIGHTS_FILE = f"{MODEL_FILE}.data"  # The weights are a separate file, because an ONNX file holds at most 2 GB.
# In the order of replacement. The script detects a concurrent export by the first, and nothing loads without the last.
FILE_NAMES = (SETTINGS_FILE, SCRIPT_FILE, TOKENIZER_FILE, WEIGHTS_FILE, MODEL_FILE)
# If a file of the user has one of these names, the export's gets a numbered name. No other file refers to them.
RENAMABLE_FILE_NAMES = (REQUIREMENTS_FILE, SERVER_FILE)
PROBABILITY_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}  # int8 is checked by its score instead.


def write_export(
    run: str | os.PathLike[str], output_directory: Path, precision: str = "fp32", val: Any = None, **options: Any
) -> None:
    """Exports the adapter `run` to `output_directory`. `options` are fields of `LoadOptions`.

    `val` is a labeled table that replaces the run's validation samples, on which the precision "int8" is checked.
    """
    require_writable(output_directory)
    require_directory_name(output_directory)
    _require_replaceable_files(output_directory)
    predictor = Predictor(run, LoadOptions(**REFERENCE_OPTIONS, **options))
    if precision != "fp32":
        require_reducible_towers(predictor, precision)
    if precision == "int8":
        predictor.extra_schema.require_no_modalities("An export in int8")
    validation = load_validation_set(predictor, val) if precision == "int8" else None
    padded_model = PaddedModel(predictor.model, predictor.encoder_parameters, predictor.adapter.modalities)
    onnx_model = convert_to_onnx(padded_model)
    # The script changes one of PILLOW_SETTINGS, which is restored on exit.
    with create_partial_directory(output_directory / "export") as partial_directory, PILLOW_SETTINGS:
        write_script_files(predictor, partial_directory, precision)
        if validation:
            convert_to_int8(onnx_model.graph, padded_model, validation.iter_calibration_inputs(partial_directory))
        elif precision == "fp16":
            convert_to_fp16(onnx_model.graph)
        save_onnx_model(onnx_model, partial_directory / MODEL_FILE, WEIGHTS_FILE)
        del padded_model, onnx_model  # This frees a copy of the weights before onnxruntime loads another.

        exported_predictor = runpy.run_path(str(partial_directory / SCRIPT_FILE))["Predictor"](partial_directory)
        if validation:
            validation.require_same_score(predictor, exported_predictor)
        else:
            _require_same_probabilities(predictor, exported_predictor, precision)
        # Without the lock, concurrent exports would interleave their renames.
        with FileLock(output_directory / DIGEST_DIRECTORY / "export.lock"):
            replace_files(partial_directory, output_directory)


def _require_same_probabilities(predictor: Predictor, exported_predictor: Any, precision: str) -> None:
    """Raises unless the script's `exported_predictor` agrees with `predictor` on one sample of each case."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    single_modality_samples = {"text": ("a cat", None), "image": (None, image)}
    samples = [
        ("one red flag over the two gray houses", image),
        *(single_modality_samples[modality] for modality in predictor.adapter.modalities),
    ]
    schema = predictor.extra_schema
    # Each of those has the extra modalities, and is repeated without them.
    cells: dict[str, Any] = {column.name: column.get_example_cell() for column in schema.feature_columns}
    cells |= dict.fromkeys(schema.image_columns, image.rotate(90))
    columns = {name: [cell] * len(samples) + [None] * len(samples) for name, cell in cells.items()}
    texts, images = zip(*samples * (2 if schema else 1), strict=True)

    expected = get_probabilities(predictor.predict(texts, images, columns=columns), predictor.labels)
    actual = get_probabilities(exported_predictor.predict(texts, images, columns=columns), predictor.labels)
    max_difference = np.abs(actual - expected).max()
    if not max_difference <= PROBABILITY_TOLERANCES[precision]:  # This also rejects NaN.
        description = f"this model in {precision}, whose probabilities differ by {max_difference:.2g} in ONNX"
        raise make_unsupported_error(description)


def _require_replaceable_files(output_directory: Path) -> None:
    for name in FILE_NAMES:
        require_replaceable(output_directory / name, "export")


def replace_files(partial_directory: Path, output_directory: Path) -> None:
    """Moves the export in `partial_directory` to `output_directory`.

    model.onnx is deleted first and renamed last, so that a mix of two exports can never be loaded.
    """
    _require_replaceable_files(output_directory)  # A file may have appeared or changed since the first check.
    targets = {name: find_replaceable_path(output_directory / name, "export") for name in RENAMABLE_FILE_NAMES}
    for name, target in targets.items():
        if target.name != name:
            logger.info(f"{output_directory / name} is yours, and is kept. The export's is {target.name}.")
    targets |= {name: output_directory / name for name in FILE_NAMES}
    for name, target in targets.items():  # This takes seconds, during which the previous export is intact.
        sync_to_disk(partial_directory / name)
        record_digests(target, "export", partial_directory / name, target)
    targets[MODEL_FILE].unlink(missing_ok=True)
    for name, target in targets.items():
        sync_to_disk(output_directory)  # The order of the renames then also holds after a power failure.
        (partial_directory / name).replace(target)
