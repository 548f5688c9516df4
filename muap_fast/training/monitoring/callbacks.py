"""The interface through which a program observes a run. Imports nothing heavy, because the package exports it."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from muap_fast.errors import ConfigError


class Callback:
    """Override any of these methods, and pass instances as `train(callbacks=[...])`. Only rank 0 calls them."""

    def on_run_start(self, run_directory: Path, settings: dict[str, Any], is_resumed: bool) -> None:
        """Called once the inputs are loaded, before anything is fitted. `settings` are those of settings.json."""

    def on_step(self, record: dict[str, Any]) -> None:
        """Receives each optimizer step's `record` of log.jsonl, in order, up to two steps late."""

    def on_run_end(self, metrics: dict[str, Any]) -> None:
        """Receives the content of metrics.json, after all of the run's files are written."""

    def on_run_error(self, error: BaseException) -> None:
        """Called in place of `on_run_end` if the run fails or is stopped. `error` then propagates."""


def validate_callbacks(callbacks: object) -> None:
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise ConfigError(f"callbacks must be a list of muap_fast.Callback instances, not {reprlib.repr(callbacks)}")


class CallbackList:
    """Calls `callbacks` in order. Each one that has started gets exactly one of `on_run_end` and `on_run_error`."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._started: list[Callback] = []

    @contextmanager
    def observe_run(self, run_directory: Path, settings: dict[str, Any], is_resumed: bool) -> Iterator[None]:
        try:
            for callback in self._callbacks:
                callback.on_run_start(run_directory, dict(settings), is_resumed)
                self._started.append(callback)
            yield
        except BaseException as error:
            with ExitStack() as stack:  # It calls the others even if one raises.
                for callback in reversed(self._started):
                    stack.callback(callback.on_run_error, error)
            raise

    def report_step(self, record: dict[str, Any]) -> None:
        for callback in self._started:
            callback.on_step(dict(record))

    def report_end(self, metrics: dict[str, Any]) -> None:
        while self._started:
            self._started.pop(0).on_run_end(metrics)
