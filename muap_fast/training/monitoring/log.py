"""Writes one record for each step to log.jsonl, and the same values as TensorBoard events."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from muap_fast.storage.files import write_text
from muap_fast.storage.run_files import EVENTS, LOG

PHASE_CODES = {"text": 0, "image": 1, "alignment": 2, "joint": 2}  # TensorBoard plots only numbers.
RecordListener = Callable[[dict[str, Any]], None]


def _truncate_log(path: Path, completed_steps: int) -> None:
    """Removes the records after `completed_steps`, which will be repeated, and a last line that a kill cut short."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    write_text(path, "".join(line for line in lines[:completed_steps] if line.endswith("\n")))


def _replace_non_finite(value: Any) -> Any:
    """Returns None for an infinity or NaN, which JSON cannot represent."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _get_scalar_name(key: str) -> str:
    return f"val/{key.removeprefix('val_')}" if key.startswith("val_") else f"train/{key}"


def get_step_scalars(record: dict[str, Any]) -> dict[str, float]:
    """Returns the numbers in `record` except its step, under names such as train/loss and val/accuracy."""
    values = record | {"phase": PHASE_CODES[record["phase"]], "step": None}
    return {_get_scalar_name(key): value for key, value in values.items() if isinstance(value, int | float)}


class RunLog:
    """The log of the run in `run_directory`, opened for the steps after `completed_steps`. It passes on each record."""

    def __init__(self, run_directory: Path, completed_steps: int, on_record: RecordListener | None = None) -> None:
        self._on_record = on_record
        path = run_directory / LOG
        _truncate_log(path, completed_steps)
        self._file = path.open("a", encoding="utf-8", buffering=1)
        # torch's `SummaryWriter` would take half as long as a small step on a GPU, and its thread contends for the GIL.
        events_path = run_directory / EVENTS / f"events.out.tfevents.{time.time_ns()}"
        events_path.parent.mkdir(exist_ok=True)
        self._event_writer = RecordWriter(events_path.open("wb", buffering=0))
        self._write_event(file_version="brain.Event:2")
        # This makes TensorBoard discard earlier events of the steps that will be repeated.
        self._write_event(step=completed_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, **fields: Any) -> None:
        self._event_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def write_record(self, record: dict[str, Any]) -> None:
        record = {key: _replace_non_finite(value) for key, value in record.items()}
        self._file.write(json.dumps(record) + "\n")
        values = [Summary.Value(tag=name, simple_value=value) for name, value in get_step_scalars(record).items()]
        self._write_event(step=record["step"], summary=Summary(value=values))
        if self._on_record:
            self._on_record(record)

    def close(self) -> None:
        self._file.close()
        self._event_writer.close()
