"""Restores the probe's regularization grid for a run of format 1 or 2, so that resuming selects the same fit."""

from muap_fast.config.data import DatasetOptions

LEGACY_INVERSE_STRENGTHS = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)


def migrate_inverse_strengths(inverse_strengths: tuple[float, ...], options: DatasetOptions) -> tuple[float, ...]:
    """Returns `inverse_strengths`, unless `options` has the reader version that only formats 1 and 2 imply."""
    return LEGACY_INVERSE_STRENGTHS if options.is_legacy_reader else inverse_strengths
