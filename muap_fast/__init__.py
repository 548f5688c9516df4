"""Trains image-and-text classifiers on frozen backbones, for data with missing modalities.

Importing the package is fast: torch and the other large dependencies load on first use.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from muap_fast.config.signatures import (
    AuditKeywords,
    EvaluateKeywords,
    LoadKeywords,
    MissingPattern,
    PathArgument,
    TrainKeywords,
)
from muap_fast.errors import ConfigError, DeviceError, MuapError
from muap_fast.runtime import console  # noqa: F401 (sets up the logger now, so that callers can reconfigure it)
from muap_fast.training.monitoring.callbacks import Callback

if TYPE_CHECKING:
    from muap_fast.inference.predictor import Predictor
    from muap_fast.training.run import Run

__version__ = "0.6.0"
__all__ = ["Callback", "MuapError", "audit", "evaluate", "export", "load", "push_to_hub", "train"]


@contextmanager
def _enter_public_call() -> Iterator[None]:
    """Isolates the call from torch's global state, and makes its errors name keywords."""
    from muap_fast.config.keywords import use_keywords_in_errors
    from muap_fast.runtime.openmp import limit_thread_spinning

    with limit_thread_spinning():
        from muap_fast.runtime.isolation import isolate_global_state  # It imports torch.

    with use_keywords_in_errors(), isolate_global_state():
        yield


def _to_list(value: Any) -> list[Any]:
    """Normalizes an argument that takes None, one value or an iterable of values."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


@overload
def train(*, callbacks: Sequence[Callback] = (), **settings: Unpack[TrainKeywords]) -> Run: ...
@overload
def train(*, method: str, **settings: Any) -> Run: ...  # A custom method declares further settings.
def train(*, callbacks: Sequence[Callback] = (), **settings: Any) -> Run:
    """Trains an adapter, as `muap train` does. Each flag is a keyword: `--batch-size 64` is `batch_size=64`.

    `data`, `train`, `val` and `test` also take tables in memory. The result has the run directory as `folder` and the
    content of `metrics.json` as `metrics`, and can be passed wherever a run's path is expected. `callbacks` observe it.
    """
    with _enter_public_call():
        from muap_fast.training import run

        return run.train(settings, callbacks=callbacks)


def audit(*, output: PathArgument | None = None, **settings: Unpack[AuditKeywords]) -> list[dict[str, Any]]:
    """Finds label errors, conflicting near-duplicates and outliers, as `muap audit` does, and returns them worst first.

    Each sample's dict has the columns of the CSV file `output`, which is written with its page unless it is None.
    """
    with _enter_public_call():
        from muap_fast.runtime.distributed import run_as_single_process

        with run_as_single_process():
            from muap_fast.auditing.run import audit_dataset

            return audit_dataset(settings, output)


def load(run: PathArgument, **settings: Unpack[LoadKeywords]) -> Predictor:
    """Loads the adapter in the run directory or hub repository `run` onto its backbone, for prediction."""
    with _enter_public_call():
        from muap_fast.config.inference import LoadOptions
        from muap_fast.inference.predictor import Predictor

        return Predictor(run, LoadOptions(**dict[str, Any](settings)))


def evaluate(
    run: PathArgument,
    *,
    missing: MissingPattern | Iterable[MissingPattern] | None = None,
    missing_rate: float | Iterable[float] | None = None,
    **settings: Unpack[EvaluateKeywords],
) -> dict[str, Any]:
    """Scores the adapter `run` with each pattern in `missing` at each rate in `missing_rate`, as `muap evaluate` does.

    Both default to those of the run's test split. Returns what `muap evaluate --output` writes.
    """
    with _enter_public_call():
        from muap_fast.runtime.distributed import run_as_single_process

        with run_as_single_process():
            from muap_fast.inference.evaluate_adapter import evaluate_adapter

            return evaluate_adapter(os.fspath(run), _to_list(missing), _to_list(missing_rate), dict(settings))


def export(
    run: PathArgument,
    output: PathArgument,
    *,
    format: Literal["onnx", "peft"] = "onnx",
    precision: Literal["fp32", "fp16", "int8"] = "fp32",
    val: Any = None,
    backbone: PathArgument | None = None,
    text_backbone: PathArgument | None = None,
    image_backbone: PathArgument | None = None,
) -> Path:
    """Writes the adapter `run` to the directory `output`, and returns that.

    The format "onnx" is the whole model, with its tokenizer and `predict.py`. "peft" is only its LoRA factors.
    `precision` is that of the ONNX model's weights. "int8" is checked on the run's validation samples, or on the
    labeled table `val`.
    """
    if format not in ("onnx", "peft"):
        raise ConfigError(f"format must be one of onnx, peft, not {format!r}")
    precisions = ("fp32", "fp16", "int8") if format == "onnx" else ("fp32",)
    if precision not in precisions:
        raise ConfigError(f"precision must be one of {', '.join(precisions)} for {format}, not {precision!r}")
    if val is not None and precision != "int8":
        raise ConfigError(f"val is for the precision int8, not {precision}")
    missing_packages = [name for name in ("onnxscript", "onnxruntime") if not find_spec(name)]
    if format == "onnx" and missing_packages:
        raise DeviceError(f"exporting needs {' and '.join(missing_packages)}: pip install 'muap-fast[export]'")
    output_directory = Path(output).expanduser()
    locations = {"backbone": backbone, "text_backbone": text_backbone, "image_backbone": image_backbone}
    with _enter_public_call():
        if format == "peft":
            from muap_fast.inference.export.peft_directory import write_peft_export

            write_peft_export(run, output_directory, **locations)
        else:
            from muap_fast.inference.export.directory import write_export

            write_export(run, output_directory, precision, val, **locations)
    return output_directory


def push_to_hub(
    run: PathArgument, repo_id: str, *, private: bool = True, card: PathArgument | None = None, token: str | None = None
) -> str:
    """Uploads the adapter and the model card of `run` to the repository `repo_id`, and returns its URL.

    With `private`, an existing public repository is refused. `card` is a file that replaces the generated model card.
    """
    with _enter_public_call():
        from muap_fast.artifacts.hub_upload import push_run

        card_path = None if card is None else Path(card).expanduser()
        return push_run(Path(run).expanduser(), repo_id, private=private, card_path=card_path, token=token)
