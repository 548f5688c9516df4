"""Loads and saves `split.json`: which samples a run held out, and which images it counts as missing.

A resumed run reads these and applies no rule, so that a later release can change the rules.
"""

from pathlib import Path

from pydantic import NonNegativeInt, ValidationError

from muap_fast.artifacts.validation import describe_validation_error
from muap_fast.config.base import StoredModel
from muap_fast.data.placeholder_images import PlaceholderImage
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_text
from muap_fast.storage.run_files import CHECKPOINT, METRICS, SPLIT


class StoredSplit(StoredModel):
    data_fingerprint: str  # of the data set as it was read
    placeholder_images: list[PlaceholderImage]
    held_out_indices: list[NonNegativeInt]  # into the training samples, once the placeholder images are removed
    description: str  # of the validation split

    def save(self, run_directory: Path) -> None:
        write_text(run_directory / SPLIT, self.model_dump_json() + "\n")


def load_split(run_directory: Path) -> StoredSplit | None:
    """Returns None unless the run in `run_directory` has a `split.json` and has begun to train."""
    path = run_directory / SPLIT
    has_trained = any((run_directory / name).exists() for name in (CHECKPOINT, METRICS))
    if not (has_trained and path.exists()):
        return None
    try:
        return StoredSplit.model_validate(read_json_object(path))
    except ValidationError as error:
        raise ArtifactError(f"{path} is corrupt: {describe_validation_error(error)}") from error
