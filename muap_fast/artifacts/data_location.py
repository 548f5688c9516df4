"""Records in this machine's cache where a run read its data.

`adapter.json` holds no path, and a `settings.json` next to it may be untrusted. Only this record, which the
user's own run wrote, may decide which files `evaluate` and `predict` open.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from muap_fast.config.data import SOURCE_SETTINGS
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import get_cache_root, read_json_object, read_untrusted_json, write_json
from muap_fast.storage.run_files import ADAPTER, SETTINGS


def _get_record_directory(adapter_directory: Path) -> Path:
    return get_cache_root() / "runs" / hashlib.sha256((adapter_directory / ADAPTER).read_bytes()).hexdigest()


def _get_record_name(settings: Mapping[str, Any]) -> str:
    """Runs on copies of one data set write the same `adapter.json`, and differ in their paths."""
    paths = json.dumps([settings.get(name) for name in (*SOURCE_SETTINGS, "image_dir")])
    return f"{hashlib.sha256(paths.encode()).hexdigest()}.json"


def save_data_record(adapter_directory: Path, record: Mapping[str, Any]) -> None:
    """Stores `record`, the run's paths and reading settings. Does nothing if the cache is unwritable."""
    with suppress(OSError):
        write_json(_get_record_directory(adapter_directory) / _get_record_name(record), record)


def load_data_record(adapter_directory: Path) -> dict[str, Any]:
    """Returns an empty record unless exactly one run on this machine matches the adapter and its `settings.json`."""
    settings = read_untrusted_json(adapter_directory / SETTINGS)
    with suppress(ArtifactError, OSError):
        pattern = _get_record_name(settings) if settings else "*.json"
        paths = list(_get_record_directory(adapter_directory).glob(pattern))
        if len(paths) == 1:
            return read_json_object(paths[0])
    return {}
