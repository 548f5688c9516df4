"""Draws the samples from which a missing pattern removes a modality, or reads them from MPVR's tables.

A missing pattern is a value of --missing. The draw is over sampling units, and the complete samples of one unit get the
same case. A unit is one sample or, under `--plots all`, the samples that come from one row.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import torch

from muap_fast.config.data import DatasetOptions
from muap_fast.config.signatures import MissingPattern
from muap_fast.data.dataset import Dataset
from muap_fast.data.hashes import hash_with_salt
from muap_fast.data.readers.layouts.benchmarks import get_mpvr_file_stem
from muap_fast.data.split import Split
from muap_fast.errors import ConfigError, DataError
from muap_fast.modalities.modality import (
    ALL_MODALITIES,
    IMAGE,
    MODALITIES,
    TEXT,
    Case,
    Modality,
    get_modality,
    is_removable,
)
from muap_fast.runtime.ragged import compute_start_offsets

AUTO_MISSING_FRACTION = Fraction(15, 100)  # the pattern `auto` makes this fraction of the samples lack each modality


def _choose_auto_cases(missing_mask: np.ndarray, unit_sizes: np.ndarray) -> np.ndarray:
    """Returns cases for the leading units, which raise each modality's missing fraction to AUTO_MISSING_FRACTION.

    `unit_sizes` [units] counts the complete samples of each unit, in the order of the draw. If they do not suffice,
    they are divided in proportion to the two deficits.
    """
    required_count = math.ceil(AUTO_MISSING_FRACTION * len(missing_mask))
    text_deficit = max(0, required_count - int(TEXT.is_missing(missing_mask).sum()))
    image_deficit = max(0, required_count - int(IMAGE.is_missing(missing_mask).sum()))
    offsets = np.concatenate([[0], np.cumsum(unit_sizes)])
    complete_count = offsets[-1]
    if text_deficit + image_deficit > complete_count:
        text_deficit = math.ceil(complete_count * text_deficit / (text_deficit + image_deficit))
    text_end = np.searchsorted(offsets, text_deficit)
    image_end = min(len(unit_sizes), int(np.searchsorted(offsets, offsets[text_end] + image_deficit)))
    return np.repeat([TEXT.bit, IMAGE.bit], [text_end, image_end - text_end])


def _choose_cases_at_rate(modalities: Sequence[Modality], rate: float, unit_count: int) -> np.ndarray:
    """Returns cases for the leading `rate` of `unit_count` units, which lack each of `modalities` in turn."""
    # This uses the decimal that the user typed and not its nearest float: 0.29 * 100 is 28.999999999999996.
    missing_count = math.floor(Fraction(str(rate)) * unit_count)
    cases = np.array([modality.bit for modality in modalities])
    return cases[np.arange(missing_count) % len(cases)]


def _choose_deficit_cases(missing_mask: np.ndarray, modality: Modality, unit_sizes: np.ndarray) -> np.ndarray:
    """Like `_choose_auto_cases`, for the one `modality`."""
    deficit = math.ceil(AUTO_MISSING_FRACTION * len(missing_mask)) - int(modality.is_missing(missing_mask).sum())
    return np.full(np.count_nonzero(compute_start_offsets(unit_sizes) < deficit), modality.bit)


def _remove_modalities(
    split: Split,
    missing_mask: np.ndarray,
    modalities: Sequence[Modality],
    salt: str,
    choose_cases: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Returns `missing_mask` with more bits for some of the samples from which each of `modalities` is removable.

    `choose_cases` maps those samples' count in each shuffled unit, [units], to the bits of the leading units.
    """
    unit_hashes, unit_indices = split.sampling_units
    is_eligible = np.all([is_removable(missing_mask, modality, split.modalities) for modality in modalities], axis=0)
    unit_sizes = np.bincount(unit_indices[is_eligible], minlength=len(unit_hashes))
    eligible_units = np.flatnonzero(unit_sizes)
    shuffled_units = eligible_units[np.argsort(hash_with_salt(unit_hashes[eligible_units], salt))]
    cases = choose_cases(unit_sizes[shuffled_units])
    unit_mask = np.zeros(len(unit_hashes), np.uint8)
    unit_mask[shuffled_units[: len(cases)]] = cases
    return np.where(is_eligible, missing_mask | unit_mask[unit_indices], missing_mask)


def _draw_auto_mask(split: Split, salt: str) -> np.ndarray:
    """Text and image are drawn first, so that the extra modalities don't change which samples lack those."""
    missing_mask = split.missing_mask
    missing_mask = _remove_modalities(split, missing_mask, MODALITIES, salt, partial(_choose_auto_cases, missing_mask))
    if split.extras.modalities:
        for modality in split.modalities:
            choose_cases = partial(_choose_deficit_cases, missing_mask, modality)
            missing_mask = _remove_modalities(split, missing_mask, [modality], f"{salt}/{modality.name}", choose_cases)
    return missing_mask


def require_pattern_modality(pattern: str | None, modalities: Sequence[Modality]) -> None:
    """Raises ConfigError if `pattern` names an extra modality that is not among the data's `modalities`."""
    if any(modality.name == pattern and modality not in modalities for modality in ALL_MODALITIES):
        names = ", ".join(modality.name for modality in modalities)
        raise ConfigError(
            f"the missing pattern {pattern} names a modality that the data lacks: it has {names}. "
            "--feature-column adds features, and a repeated --image-column adds image2 and so on"
        )


def _list_pattern_modalities(split: Split, pattern: MissingPattern) -> Sequence[Modality]:
    require_pattern_modality(pattern, split.modalities)
    if pattern == "any":
        return [modality for modality in split.modalities if modality.is_present(split.missing_mask).any()]
    return MODALITIES if pattern == "both" else [get_modality(pattern)]


def draw_missing_mask(
    split: Split, pattern: MissingPattern, rate: float, seed: int, *, epoch: int | None = None
) -> np.ndarray:
    """Returns uint8 [samples]: the mask of `split`, with modalities removed from some samples. Each keeps one.

    The draw depends on the samples' ids and not on their order. Only the pattern `auto` depends on `epoch`, and it
    draws nothing without one.
    """
    if pattern == "none" or (pattern == "auto" and epoch is None):
        return split.missing_mask.copy()
    if pattern == "auto":
        return _draw_auto_mask(split, f"{seed}/{epoch}")
    modalities = _list_pattern_modalities(split, pattern)

    def choose_cases(unit_sizes: np.ndarray) -> np.ndarray:
        return _choose_cases_at_rate(modalities, rate, len(unit_sizes))

    return _remove_modalities(split, split.missing_mask, modalities, f"{seed}", choose_cases)


def _read_missing_table(path: Path, row_count: int) -> np.ndarray:
    """Returns uint8 [row_count] from the tensor that is saved at `path`."""
    if not path.is_file():
        file_names = ", ".join(sorted(file.name for file in path.parent.glob("*.pt"))[:10]) or "no .pt file"
        raise DataError(f"--missing-tables: there is no {path}; the directory holds {file_names}")
    try:
        table = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # A corrupt pickle can raise any exception.
        raise DataError(f"{path} is corrupt or holds more than a tensor; pickled code is never run") from None
    if not isinstance(table, torch.Tensor) or table.ndim != 1 or not set(table.tolist()) <= set(Case):
        raise DataError(f"{path} must hold one tensor of the cases 0, 1 and 2")
    if len(table) != row_count:
        raise DataError(f"{path} has {len(table):,} values, but its split has {row_count:,} rows")
    return table.detach().to(torch.uint8).numpy()


def resolve_missing_mask(
    dataset: Dataset,
    split_name: str,
    options: DatasetOptions,
    pattern: MissingPattern,
    rate: float,
    seed: int,
    *,
    epoch: int | None = None,
) -> np.ndarray:
    """Returns uint8 [samples]: from MPVR's table under --missing-tables, and otherwise from `draw_missing_mask`."""
    split = dataset.splits[split_name]
    if options.missing_tables is None or pattern == "none":
        return draw_missing_mask(split, pattern, rate, seed, epoch=epoch)
    if dataset.benchmark is None or split.origin is None:
        raise ConfigError("--missing-tables is for Hateful Memes, MM-IMDb and Food-101, and --data is none of them")
    if pattern not in ("text", "image", "both"):
        raise ConfigError("--missing-tables needs --missing text, image or both")
    if rate == 0:
        return split.missing_mask.copy()
    file_stem = get_mpvr_file_stem(dataset.benchmark, split.origin.split_name)
    file_name = f"{file_stem}_missing_{pattern}_{str(rate).replace('.', '')}.pt"
    table = _read_missing_table(Path(options.missing_tables) / file_name, split.origin.row_count)
    row_indices = split.origin.row_indices
    is_eligible = (split.missing_mask == Case.COMPLETE) & (row_indices >= 0)
    return np.where(is_eligible, table[row_indices], split.missing_mask)
