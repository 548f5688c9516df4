"""Migrates the content of an older `adapter.json`, before the schema validates it."""

from typing import Any

from muap_fast.artifacts.format_version import FORMAT_VERSION
from muap_fast.artifacts.migrations.settings import get_legacy_method_settings

# For each key that older files lack, the value that reproduces their predictions and scores.
_LEGACY_KEYS: dict[str, Any] = {
    "image_bits": 16,
    "background": "white",
    "modalities": ["text", "image"],
}
_LEGACY_DATA_KEYS: dict[str, Any] = {
    "class_names": False,
    "reader_version": 1,
    "literal_texts": True,
    "repeated_image": "keep",
}


def migrate_adapter(content: dict[str, Any]) -> dict[str, Any]:
    """Lists the names of the supplied values under `migrated`, so that --init-from doesn't inherit them."""
    content = get_legacy_method_settings(content) | content
    if content["format_version"] == FORMAT_VERSION or not isinstance(data := content.get("data"), dict):
        return content
    migrated_names = [*_LEGACY_KEYS, *(name for name in _LEGACY_DATA_KEYS if name not in data)]
    if data.get("label_spelling") == "keep":  # The previous release wrote this value when it resumed an early run.
        migrated_names.append("label_spelling")
    changes = {"format_version": FORMAT_VERSION, "data": _LEGACY_DATA_KEYS | data, "migrated": migrated_names}
    return content | _LEGACY_KEYS | changes
