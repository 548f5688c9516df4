"""Migrates the fields of a checkpoint of format 1 or 2. `fingerprints.py` migrates its fingerprints."""

from typing import Any


def migrate_checkpoint(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops `best` from `fields` where it is the linear probe, whose weights don't fit the model that resumes."""
    best = fields.get("best")
    if isinstance(best, dict) and best.get("is_probe"):
        return fields | {"best": None, "best_weights": {}}
    return fields
