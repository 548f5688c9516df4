"""Stores converted backbones on disk, so that a later process needs neither transformers nor the weights' hash."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn

from muap_fast.backbones.backbone import Backbone, BackboneFamily
from muap_fast.backbones.embedders import PatchEmbedder, TextEmbedder
from muap_fast.backbones.encoders.encoder import ImageEncoder, TextEncoder
from muap_fast.backbones.identity import BackboneIdentity
from muap_fast.backbones.pretrained import is_path
from muap_fast.backbones.tower import Layer, Tower
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.cache.directory import get_backbone_cache_directory, get_free_bytes, list_converted_backbones
from muap_fast.modalities.modality import Modality
from muap_fast.runtime.device_config import DeviceConfig
from muap_fast.runtime.launch import get_launch_environment
from muap_fast.storage.files import atomic_write
from muap_kernels.dispatch.dispatcher import compute_source_digest
from muap_kernels.primitives.weights import FrozenLinear

type Converted = Backbone | TextEncoder | ImageEncoder

MAX_ENTRIES = 4
MIN_FREE_BYTES = 2**33  # With less, the space is left to the embeddings, which save more time.
# An entry can construct only these, so a cache that others can write cannot run code.
_STORED_CLASSES: list[Any] = [
    *(BackboneIdentity, TextEmbedder, PatchEmbedder, Tower, Layer, FrozenLinear, SequenceFormat, Modality),
    *(nn.Identity, nn.LayerNorm, nn.Linear),
]


@cache
def _compute_code_digest() -> str:
    """Returns a hash of the code that reads and converts checkpoints."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    versions = [version(name) for name in ("torch", "transformers", "tokenizers")]
    return hashlib.sha256(source + repr([versions, compute_source_digest()]).encode()).hexdigest()


def _describe_files(directory: Path) -> list[tuple[str, int, int, int]]:
    """The change time detects a replacement that kept the size and the modification time."""
    paths = sorted([*directory.glob("*"), *directory.glob("[0-9]*_*/*")])  # with sentence-transformers' modules
    statuses = {str(path.relative_to(directory)): path.stat() for path in paths if path.is_file()}
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses.items()]


def _find_entry_path(result_type: type, name: str, revision: str | None, device_config: DeviceConfig) -> Path | None:
    """The path changes whenever the conversion may. There is none for a hub id without its commit."""
    checkpoint = _describe_files(Path(name)) if is_path(name) else revision
    if not checkpoint:
        return None
    families = [type(family) for family in BackboneFamily.registry.values()]
    device_and_precision = device_config.device.type, device_config.precision
    key = [result_type, name, checkpoint, device_and_precision, families, _compute_code_digest()]
    return get_backbone_cache_directory() / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}.pt"


def _load_entry(path: Path, device: torch.device) -> dict[str, Any] | None:
    """Returns the stored fields, or None if they are missing or unreadable.

    On a CPU the weights are memory-mapped, copy-on-write.
    """

    def restore_location(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    # The context removes its classes on exit, so it must not get those that the caller has allowed.
    allowed_classes = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([cls for cls in _STORED_CLASSES if cls not in allowed_classes]):
            entry = torch.load(path, map_location=restore_location, weights_only=True, mmap=True)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # torch, zip and pickle each raise their own types.
        return None
    if "tokenizer" in entry:
        entry["tokenizer"] = Tokenizer.from_str(entry["tokenizer"])
        entry["tokenizer"].encode_special_tokens = entry.pop("encode_special_tokens")
    if "family" in entry:
        entry["family"] = BackboneFamily.registry[entry["family"]]
    return entry


def _is_plain_data(result: Converted) -> bool:
    if isinstance(result, Backbone):
        # A subclass from outside the package does not inherit the flag, because the key does not cover its code.
        return bool(vars(type(result.family)).get("is_plain_data"))
    return result.tower.frozen_reason is None  # Frozen features need transformers' modules.


def _save_entry(path: Path, result: Converted) -> None:
    """Stores a newly converted `result` if its content and the disk allow that, and deletes the oldest entries."""
    if not _is_plain_data(result) or get_free_bytes(path.parent) < MIN_FREE_BYTES:
        return
    entry = {field.name: getattr(result, field.name) for field in fields(result)}
    if isinstance(result, Backbone):
        entry["family"] = next(name for name, family in BackboneFamily.registry.items() if family is result.family)
    if not isinstance(result, ImageEncoder):
        entry["tokenizer"] = result.tokenizer.to_str()
        entry["encode_special_tokens"] = result.tokenizer.encode_special_tokens  # `to_str` omits it.
    with suppress(OSError, RuntimeError):  # torch reports a full disk as RuntimeError.
        with atomic_write(path) as partial_path:
            torch.save(entry, partial_path)
        for old_path in list_converted_backbones()[:-MAX_ENTRIES]:
            old_path.unlink(missing_ok=True)


def load_or_convert[R: Converted](
    result_type: type[R], name: str, revision: str | None, device_config: DeviceConfig, convert: Callable[[], R]
) -> R:
    """Returns the stored conversion of the checkpoint `name`, or else stores and returns the result of `convert`."""
    requested_path = _find_entry_path(result_type, name, revision, device_config)
    if requested_path and (entry := _load_entry(requested_path, device_config.device)):
        return result_type(**entry)
    result = convert()
    path = _find_entry_path(result_type, name, result.identity.revision, device_config)
    if path is None or get_launch_environment().local_rank > 0:
        return result
    # The two paths of a directory differ if its files changed during the conversion.
    if path == requested_path or not (is_path(name) or os.path.exists(path)):  # noqa: PTH110 (never raises)
        _save_entry(path, result)
    return result
