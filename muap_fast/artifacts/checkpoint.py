"""A run's state in one safetensors file. The data order, phase, learning rate and dropout all follow from `step`."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from muap_fast.artifacts.format_version import FORMAT_VERSION, require_known_format
from muap_fast.artifacts.migrations.checkpoint import migrate_checkpoint
from muap_fast.errors import ArtifactError, OutputError
from muap_fast.storage.files import atomic_write, parse_json

# The fields whose tensors are stored as "field/name". All other fields are JSON in the file's metadata.
TENSOR_GROUPS = ("weights", "optimizer", "best_weights", "cross_fit")


@dataclass(frozen=True)
class Checkpoint:
    step: int  # the number of completed optimizer steps
    fingerprints: dict[str, str]  # of the data and the backbone
    plan: dict[str, Any]  # the device's signature, the token budget and the autotuned implementations
    best: dict[str, Any] | None  # the step and the scores of the best validation so far
    training_seconds: float
    weights: dict[str, Tensor] = field(repr=False)
    optimizer: dict[str, Tensor] = field(repr=False)
    best_weights: dict[str, Tensor] = field(repr=False)
    cross_fit: dict[str, Tensor] = field(default_factory=dict, repr=False)  # empty without a cross-fitted estimate

    def save(self, path: Path) -> None:
        tensors = {}
        state: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for definition in fields(self):
            value = getattr(self, definition.name)
            if definition.name in TENSOR_GROUPS:
                tensors.update({f"{definition.name}/{name}": tensor for name, tensor in value.items()})
            else:
                state[definition.name] = value
        try:
            with atomic_write(path) as partial_path:
                save_file(tensors, partial_path, {"state": json.dumps(state)})
        except (OSError, SafetensorError) as error:
            raise OutputError(
                f"can't write {path}: {error}. The last checkpoint is intact, and --resume continues from it."
            ) from error


def load_checkpoint(path: Path) -> Checkpoint:
    """Loads a checkpoint of any format. Its fingerprints need the data set, so `migrate_fingerprints` comes later."""
    try:
        with safe_open(path, "pt") as file:
            state = parse_json(file.metadata()["state"])
            require_known_format(state.pop("format_version", None), path)
            groups: dict[str, Any] = {group: {} for group in TENSOR_GROUPS}
            for key in file.keys():  # noqa: SIM118 (`file` is not a dict)
                group, _, name = key.partition("/")
                groups[group][name] = file.get_tensor(key).clone()
        return Checkpoint(**migrate_checkpoint(state | groups))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ArtifactError(f"can't read the checkpoint {path}: {error}") from error


class CheckpointWriter:
    """Writes checkpoints to `path` on a background thread. The next call raises a failed write's error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending_write = ExitStack()

    def write(self, checkpoint: Checkpoint) -> None:
        self.wait()
        thread = self._pending_write.enter_context(ThreadPoolExecutor(1, "checkpoint"))
        future = thread.submit(checkpoint.save, self._path)
        self._pending_write.callback(future.result)

    def wait(self) -> None:
        self._pending_write.close()
