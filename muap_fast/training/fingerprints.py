"""Fingerprints of a run's inputs, by which a resumed run or a sweep detects that an input has changed."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from muap_fast.artifacts.migrations.fingerprints import migrate_fingerprints
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.data.dataset import Dataset
from muap_fast.errors import ArtifactError
from muap_fast.training.run_data import RunData


def _hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    return hashlib.sha256(b"".join(tensors[name].float().numpy().tobytes() for name in sorted(tensors))).hexdigest()


def _hash_missing_masks(data: RunData) -> str:
    masks = (data.get_initial_missing_mask(name).astype("int8").tobytes() for name in data.dataset.splits)
    return hashlib.sha256(b"".join(masks)).hexdigest()[:32]


def compute_fingerprints(data: RunData) -> dict[str, str]:
    """Maps the name of each input to a hash of its content, so moving or copying files changes no fingerprint.

    The entries up to "tokenizer" do not depend on the seed. The keys are stored in checkpoints and in metrics.json.
    """
    identity = data.backbone.identity
    fingerprints = {}
    if isinstance(identity.regions, BackboneIdentity):
        fingerprints["source of regions"] = identity.regions.fingerprint
    elif identity.regions:
        fingerprints["source of regions"] = identity.regions
    fingerprints["data set"] = data.data_fingerprint
    fingerprints["backbone"] = identity.fingerprint
    fingerprints["tokenizer"] = identity.tokenizer or ""
    for name, split in data.dataset.splits.items():
        if name != "train":
            fingerprints[f"{name} split"] = split.fingerprint
    fingerprints["missing samples"] = _hash_missing_masks(data)
    if data.initial_adapter:
        fingerprints["starting adapter"] = _hash_tensors(data.initial_adapter.tensors)
    if data.initial_lora:
        fingerprints["initial LoRA"] = hashlib.sha256(b"".join(data.initial_lora.file_contents.values())).hexdigest()
    return fingerprints


def find_changed_fingerprint(stored: Mapping[str, str], current: Mapping[str, str], dataset: Dataset) -> str | None:
    """Returns the first name in `stored` whose fingerprint differs from the one in `current`, or None."""
    migrated = migrate_fingerprints(stored, dataset, current["data set"])
    return next((name for name, value in migrated.items() if current.get(name) != value), None)


def require_unchanged_inputs(
    stored: Mapping[str, str], current: Mapping[str, str], dataset: Dataset, run_directory: Path
) -> None:
    """Raises `ArtifactError` if the run in `run_directory` started with other inputs than the `current` ones."""
    if name := find_changed_fingerprint(stored, current, dataset):
        raise ArtifactError(f"can't resume {run_directory}: the {name} changed since the run began")
