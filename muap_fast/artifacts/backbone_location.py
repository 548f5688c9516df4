"""How an adapter names a local backbone without its author's paths, and how that backbone is found again."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from muap_fast.artifacts.validation import MAX_QUOTED_LENGTH
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.config.base import format_flag
from muap_fast.errors import BackboneError
from muap_fast.storage.files import get_cache_root, read_untrusted_json, write_json
from muap_fast.storage.run_files import SETTINGS


def _get_record_path(backbone: BackboneIdentity) -> Path:
    return get_cache_root() / "backbones" / f"{backbone.fingerprint}.json"


def get_portable_name(backbone: BackboneIdentity, adapter_directory: Path) -> str:
    """Returns the hub id of `backbone`, or else a path relative to `adapter_directory`.

    For a backbone outside that directory, it is an unused path to which a copy can be moved.
    """
    path = Path(backbone.name)
    if not path.is_absolute():
        return backbone.name
    adapter_directory = adapter_directory.resolve()
    if path.is_relative_to(adapter_directory):
        return f"./{path.relative_to(adapter_directory)}"
    if (adapter_directory / path.name).exists():
        return f"./{path.name}-{backbone.fingerprint[:12]}"
    return f"./{path.name}"


def record_backbone_path(backbone: BackboneIdentity) -> None:
    """Caches the path of a local `backbone`, so that copies of the adapter find it on this machine."""
    if Path(backbone.name).is_absolute():
        with suppress(OSError):
            write_json(_get_record_path(backbone), {"backbone": backbone.name})


def _iter_candidate_paths(backbone: BackboneIdentity, adapter_directory: Path, setting: str) -> Iterator[Path]:
    """Yields the path in `adapter.json`, that in the run's `settings.json`, and that in this machine's cache."""
    declared_path = Path(os.path.realpath(adapter_directory / backbone.name))
    # A symbolic link must not lead a relative path out of the adapter's directory.
    if backbone.name.startswith("/") or declared_path.is_relative_to(adapter_directory.resolve()):
        yield declared_path
    for json_path, key in ((adapter_directory / SETTINGS, setting), (_get_record_path(backbone), "backbone")):
        path = read_untrusted_json(json_path).get(key)
        if isinstance(path, str) and path.startswith("/") and ".." not in Path(path).parts:
            yield Path(path)


def locate_backbone(backbone: BackboneIdentity, adapter_directory: Path, setting: str = "backbone") -> str:
    """Returns the hub id or directory of `backbone`, which `setting` names. The caller compares the fingerprint."""
    if not backbone.name.startswith(("./", "/")):
        return backbone.name
    for path in _iter_candidate_paths(backbone, adapter_directory, setting):
        with suppress(OSError):
            if (path / "config.json").is_file():
                return str(path)
    directory_name = Path(backbone.name).name[:MAX_QUOTED_LENGTH]
    noun = setting.rpartition("_")[2]
    raise BackboneError(
        f"the adapter was trained on a {noun} in a directory named {directory_name!r} (fingerprint "
        f"{backbone.fingerprint[:12]}), which can't be found on this machine: pass its path as {format_flag(setting)}"
    )
