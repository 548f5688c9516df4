"""The state of one measurement: its size, its scratch directory, and the metrics that it has recorded."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.sizes import SIZES, BenchmarkSize
from muap_fast.storage.files import write_json

MAX_TRACEBACK_LENGTH = 20_000  # torch.compile's tracebacks are long.
MAX_MESSAGE_LENGTH = 600


def truncate_to_last_lines(text: str, max_length: int) -> str:
    """Returns the last whole lines of `text` that fit in `max_length` characters.

    A line is never split, because `strip_directories` would not recognize the remainder of a path.
    """
    if len(text) <= max_length:
        return text
    return text[-max_length:].partition("\n")[2]


@dataclass
class Job:
    size_name: str
    directory: Path  # shared by all measurements, so that each backbone and data set is generated once
    metrics: dict[str, Any] = field(default_factory=dict)  # by section, then by variant

    @property
    def size(self) -> BenchmarkSize:
        return SIZES[self.size_name]

    @property
    def metrics_path(self) -> Path:
        return self.directory / "figures.json"

    def record_metrics(self, **sections: dict[str, Any]) -> None:
        """Merges `sections` into `metrics` and writes them immediately, so that they survive a crash or a timeout."""
        for name, values in sections.items():
            self.metrics.setdefault(name, {}).update(values)
        write_json(self.metrics_path, self.metrics)

    def record_failure(self, section: str, name: str, error: Exception) -> None:
        message = f"{type(error).__name__}: {error}"[:MAX_MESSAGE_LENGTH]
        trace = truncate_to_last_lines("".join(traceback.format_exception(error)), MAX_TRACEBACK_LENGTH)
        self.record_metrics(**{section: {name: message}}, tracebacks={name: trace})

    @contextmanager
    def catch_failure(self, name: str) -> Iterator[None]:
        """Records an exception under `name` and suppresses it, so that the other variants still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record_failure("errors", name, error)
