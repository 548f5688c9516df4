"""Supplies the keys that an older `metrics.json` lacks, before the schema validates it. Imports nothing heavy.

The file has no format version, so each key is migrated on its own. The content may still be invalid here.
"""

import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from muap_fast.storage.run_files import ADAPTER_TENSORS

NO_ESTIMATE_REASON = (
    "this run has no test split, and is older than cross-fitting. Train again, or give a test split with --test"
)


def _count_adapter_weights(run_directory: Path) -> int | None:
    """Returns the adapter's element count. A run that didn't count its parameters stored no other tensors."""
    try:
        with safe_open(run_directory / ADAPTER_TENSORS, "numpy") as file:
            return sum(math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys())
    except (OSError, SafetensorError):
        return None


def _derive_estimate(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the test score without an interval, or else no estimate."""
    test_scores = content.get("test")
    if not isinstance(test_scores, dict):
        return {"source": None, "value": None, "interval": None, "reason": NO_ESTIMATE_REASON}
    value = test_scores.get(str(content.get("headline")))
    return {"source": "test", "value": value, "interval": None, "samples": test_scores.get("samples")}


def migrate_metrics(content: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Returns a copy of `content`, the `metrics.json` in `run_directory`, with every key that the schema requires."""
    metrics = dict(content)
    metrics.setdefault("metric", content.get("headline"))
    metrics.setdefault("method", None)
    metrics.setdefault("overlap", {})
    metrics.setdefault("temperature", 1.0)
    metrics.setdefault("fingerprints", {})
    if "estimate" not in content:
        metrics["estimate"] = _derive_estimate(content)
    if "trainable_weights" not in content:
        metrics["trainable_weights"] = _count_adapter_weights(run_directory)
    probe = content.get("probe")
    if isinstance(probe, dict) and "won" in probe:
        # Before `validated_better` existed, a probe that validated better always replaced the prompts.
        metrics["probe"] = {"validated_better": probe["won"]} | probe
    return metrics
