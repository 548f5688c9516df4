"""Migrates the content of an older `settings.json`. Imports nothing heavy."""

from collections.abc import Mapping
from typing import Any

# For each setting that older files lack, the value that reproduces the behavior from before the setting existed.
LEGACY_SETTINGS: dict[str, Any] = {
    "label_spelling": "keep",
    "check_files": False,
    "check_quotes": False,
    "group_column": "",
    "class_names": False,
    "score_missing": False,
    "calibrate": False,
    "baselines": False,
    "image_bits": 16,
    "background": "white",
    "ignore_untrained": False,
    "reader_version": 1,
    "literal_texts": True,
    "repeated_image": "keep",
    "fit_thresholds": False,
    "score_unseen_labels": False,
}
# The previous release wrote the legacy values into the file of each run that it resumed, and --config copied them.
# A file without format_version that has the legacy value for all of these settings is taken to be such a file.
_WRITTEN_BY_RESUME = ("group_column", "score_missing", "calibrate")


def get_legacy_method_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """Like `LEGACY_SETTINGS`, for the method in `content`. They describe the model, so a new run inherits them."""
    return {"start_from_probe": False} if content.get("method") in ("mora", "dcp") else {}


def migrate_settings(content: Mapping[str, Any], is_versioned: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings in `content` that the run specified, and the legacy values of those that it predates."""
    specified = get_legacy_method_settings(content) | dict(content)
    legacy_names = [name for name, value in LEGACY_SETTINGS.items() if name in specified and specified[name] == value]
    if not is_versioned and set(_WRITTEN_BY_RESUME) <= set(legacy_names):
        for name in legacy_names:
            del specified[name]
    return specified, {name: value for name, value in LEGACY_SETTINGS.items() if name not in specified}
