"""The `muap serve` command."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import muap_fast
from muap_fast.cli.flags import add_options, get_explicit_settings
from muap_fast.config.base import format_flag
from muap_fast.config.inference import LoadOptions
from muap_fast.errors import ArtifactError, ConfigError, DataError, DeviceError
from muap_fast.inference.serving.settings import add_server_arguments, get_server_settings
from muap_fast.storage.run_files import ADAPTER

SUMMARY = "serve a run or an export over HTTP"
USAGE = "muap serve RUN [--host ADDRESS] [--port N] [flags]"
EXPORT_SETTINGS_FILE = "predict.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="run directory, hub id of an adapter, or directory of an export")
    add_server_arguments(parser)
    add_options(parser, LoadOptions)


def _require_packages(extra: str, *names: str) -> None:
    if missing_names := [name for name in names if not find_spec(name)]:
        raise DeviceError(f"serving needs {' and '.join(missing_names)}: pip install 'muap-fast[{extra}]'")


def _load_export(directory: Path) -> Any:
    """Runs this package's copy of predict.py, and no code from `directory`."""
    from muap_fast.inference.export.predict import Predictor

    try:
        return Predictor(directory)
    except Exception as error:  # onnxruntime and tokenizers raise their own types for a corrupt file.
        raise ArtifactError(f"can't load the export in {directory}: {type(error).__name__}: {error}") from error


def _load_run(run: str, settings: dict[str, Any], max_batch_size: int) -> Any:
    """On a GPU, it also compiles and tunes the kernels for each range of batch sizes, which no request should await."""
    from muap_fast.inference.serving.service import make_example_inputs

    predictor = muap_fast.load(run, **settings)
    if predictor.model.device_config.device.type == "cuda":
        text, image = make_example_inputs()
        for exponent in range(max_batch_size.bit_length() + 1):
            batch_size = min(2**exponent, max_batch_size)
            predictor.predict([text] * batch_size, [image] * batch_size)
    return predictor


def run_command(arguments: argparse.Namespace) -> None:
    load_settings = get_explicit_settings(arguments)
    LoadOptions(**load_settings)  # rejects invalid values before torch loads
    _require_packages("serve", "fastapi", "python_multipart", "uvicorn")
    from muap_fast.inference.serving.server import run_server

    settings = get_server_settings(arguments)
    directory = Path(arguments.run).expanduser()
    if (directory / EXPORT_SETTINGS_FILE).is_file() and not (directory / ADAPTER).exists():
        if load_settings:
            raise ConfigError(f"{format_flag(next(iter(load_settings)))} is for a run, and {directory} is an export")
        _require_packages("export", "onnxruntime")
        run_server(partial(_load_export, directory), ValueError, settings)
    else:
        run_server(partial(_load_run, arguments.run, load_settings, settings.max_batch_size), DataError, settings)
