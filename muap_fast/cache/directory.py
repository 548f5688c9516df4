"""The layout of the cache on disk, and the operations of `muap cache`. This module imports no heavy library."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from muap_fast.errors import CacheError
from muap_fast.storage.files import get_cache_root, parse_json

# The files of one store.
SETTINGS_FILE = "settings.json"
INDEX_FILE = "index"
DATA_FILE = "rows"
INDEX_RECORD_BYTES = 32

# A store of embeddings is named by 16 hexadecimal digits of the digest of its settings.
EMBEDDING_STORE_GLOB = "[0-9a-f]" * 16
METADATA_STORE_GLOB = "muap-*"
DIGEST_STORE = "muap-digests"  # maps a file key to the digest of that file's bytes
SIGNATURE_STORE = "muap-signatures"  # maps a digest to the signature by which near-duplicate images are found
CLUSTER_STORE = "muap-clusters"  # maps a set of images to its clusters of near-duplicates
PEAK_VALUE_STORE = "muap-peak-values"  # maps a digest to the largest value in that 16-bit image


def get_image_cache_directory() -> Path:
    return get_cache_root() / "images"


def get_backbone_cache_directory() -> Path:
    return get_cache_root() / "backbones"


def list_converted_backbones() -> list[Path]:
    """Returns the files of `conversion_cache`, from the oldest to the newest."""
    paths = get_backbone_cache_directory().glob(f"{EMBEDDING_STORE_GLOB}.pt")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)


def get_free_bytes(directory: Path) -> int:
    """Returns the free space on the disk of `directory`, which need not exist yet, or 0 if it is not writable."""
    # Path.exists raises PermissionError before Python 3.14.
    existing_ancestor = next(filter(os.path.exists, (directory, *directory.absolute().parents)))
    return shutil.disk_usage(existing_ancestor).free if os.access(existing_ancestor, os.W_OK) else 0


@dataclass(frozen=True)
class StoreSummary:
    directory: Path
    entry_count: int
    size_bytes: int
    settings: dict[str, object]


def _find_store_directories(name_glob: str) -> list[Path]:
    return [index_path.parent for index_path in sorted(get_image_cache_directory().glob(f"{name_glob}/{INDEX_FILE}"))]


def list_stores() -> list[StoreSummary]:
    """Summarizes the stores of embeddings, and ignores anything else that MUAP_CACHE contains."""
    summaries = []
    for directory in _find_store_directories(EMBEDDING_STORE_GLOB):
        try:
            settings = parse_json((directory / SETTINGS_FILE).read_bytes())
        except (OSError, ValueError):
            settings = {}
        entry_count = (directory / INDEX_FILE).stat().st_size // INDEX_RECORD_BYTES
        size_bytes = sum(file.stat().st_size for file in directory.glob("[!.]*"))
        summaries.append(StoreSummary(directory, entry_count, size_bytes, settings))
    return summaries


def clear_stores() -> int:
    """Deletes all stores, and returns the size of the embeddings in bytes. A running job keeps its open files."""
    summaries = list_stores()
    directories = [summary.directory for summary in summaries] + _find_store_directories(METADATA_STORE_GLOB)
    for directory in directories:
        try:
            shutil.rmtree(directory)
        except OSError as error:
            raise CacheError(f"can't remove {directory}: {error.strerror}") from None
    return sum(summary.size_bytes for summary in summaries)
