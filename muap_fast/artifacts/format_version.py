"""The format version that adapters, checkpoints and `settings.json` share. Imports nothing heavy."""

from pathlib import Path

from muap_fast.errors import ArtifactError

FORMAT_VERSION = 3  # the only version that is written


def require_known_format(version: object, path: Path) -> None:
    """Raises ArtifactError unless this release can read the `version` that the file at `path` declares."""
    if type(version) is not int or version < 1:
        raise ArtifactError(f"{path} has no format_version, so muap-fast didn't write it")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade muap-fast"
        )
