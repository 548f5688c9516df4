"""Concatenates one tower's sequences, and computes every index that its layers will need."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching.batch import PackedSequences
from muap_fast.batching.indices import Ranges, RangeTable, SectionNames
from muap_fast.batching.padding import Padding, round_max_length
from muap_fast.batching.placement import PromptPlacement
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.batching.views import split_at_modality_boundary

DROPOUT_KEY_STRIDE = 0x9E3779B1  # between the keys of consecutive tokens
GATHER_SECTION = "gather"  # each token's row in the embeddings. It comes last, and is then cut off.
MAX_CACHED_LAYOUTS = 256


@dataclass(frozen=True)
class SequenceList:
    """The sequences to pack. Every array has one element or row for each sequence."""

    token_counts: np.ndarray  # [sequences, modalities]
    embedding_offsets: np.ndarray  # [sequences, modalities]: of the first token in the gathered embeddings
    output_index: np.ndarray  # as in `PackedSequences`
    table_index: np.ndarray  # as in `PackedSequences`
    dropout_keys: np.ndarray | None


def make_token_dropout_keys(sequence_keys: np.ndarray, sequence_lengths: np.ndarray) -> Ranges:
    """Returns dropout keys [tokens], each of which depends only on its sequence's key and its position there."""
    return Ranges(sequence_keys, sequence_lengths, DROPOUT_KEY_STRIDE)


def make_insertion_indices(sequence_lengths: np.ndarray, inserted_length: int, prompts_first: bool = False) -> Ranges:
    """Returns `VarlenMetadata.source_indices` for sequences [..., sequences] that gain `inserted_length` tokens each.

    Lengths of 2 and 3, each with one prompt token at its end, give [0, 1, 5, 2, 3, 4, 6].
    """
    starts, lengths = np.empty((2, *sequence_lengths.shape, 2), np.int64)
    prompt_slot, input_slot = (0, 1) if prompts_first else (1, 0)
    ends = sequence_lengths.cumsum(-1)
    starts[..., input_slot] = ends - sequence_lengths
    lengths[..., input_slot] = sequence_lengths
    starts[..., prompt_slot] = ends[..., -1:] + inserted_length * np.arange(sequence_lengths.shape[-1])
    lengths[..., prompt_slot] = inserted_length
    return Ranges(starts, lengths)


def append_sequence(
    sequences: SequenceList, length: int, output_index: int, embedding_offset: int, table_index: int, dropout_key: int
) -> SequenceList:
    """Returns `sequences`, which have one modality, and one more."""
    dropout_keys = sequences.dropout_keys
    return SequenceList(
        token_counts=np.concatenate([sequences.token_counts, [[length]]]),
        embedding_offsets=np.concatenate([sequences.embedding_offsets, [[embedding_offset]]]),
        output_index=np.concatenate([sequences.output_index, [output_index]]),
        table_index=np.concatenate([sequences.table_index, [table_index]]),
        dropout_keys=None if dropout_keys is None else np.concatenate([dropout_keys, [dropout_key]]),
    )


@cache
def _get_section_names(prefix: str, insertion_counts: range) -> tuple[str, ...]:
    return tuple(f"{prefix} {count}" for count in insertion_counts)


def _locate_readout(
    sequence_format: SequenceFormat, cu_seqlens: np.ndarray, input_lengths: np.ndarray
) -> dict[SectionNames, Ranges]:
    """Returns the section `readout_tokens`, and for a pool `input_tokens`."""
    final_starts, final_ends = cu_seqlens[-1, :-1], cu_seqlens[-1, 1:]
    input_starts = final_ends - input_lengths if sequence_format.causal else final_starts
    match sequence_format.readout:
        case "pool" | "mean" | "input":  # These read sequences without prompt tokens.
            return {"readout_tokens": Ranges(cu_seqlens[0, :-1]), "input_tokens": Ranges(input_starts, input_lengths)}
        case "prompt":
            return {"readout_tokens": Ranges(final_ends - 1)}
        case "last":
            return {"readout_tokens": Ranges(input_starts + input_lengths - 1)}
        case _:
            return {"readout_tokens": Ranges(input_starts)}


class _Layout(NamedTuple):
    """The part of `PackedSequences` that depends only on the sequences' lengths."""

    table: RangeTable  # The other values of a `SequenceList` are 0 here.
    sections: Mapping[str, slice]  # all but `GATHER_SECTION`
    token_counts: np.ndarray
    cu_seqlens: np.ndarray
    max_seqlens: tuple[int, ...]
    segment_offsets: np.ndarray | None


def _plan_layout(
    sequence_format: SequenceFormat,
    placement: PromptPlacement,
    padding: Padding | None,
    has_dropout: bool,
    token_counts: np.ndarray,
) -> _Layout:
    sequence_count, modality_count = token_counts.shape
    max_length = int(token_counts.sum(1).max())
    if padding is not None:
        max_length = round_max_length(max_length)
        padding_lengths = padding.compute_lengths(sequence_count, int(token_counts.sum()), max_length)
        padding_counts = np.zeros((len(padding_lengths), modality_count), np.int64)
        padding_counts[:, -1] = padding_lengths
        token_counts = np.concatenate([token_counts, padding_counts])
    is_used = np.arange(len(token_counts)) < sequence_count
    zeros = np.zeros(len(token_counts), np.int64)
    inserted_length = placement.inserted_length
    insertion_counts = range(placement.insertion_count + 1)

    input_lengths = token_counts.sum(1)
    lengths = input_lengths + inserted_length * np.arange(len(insertion_counts))[:, None]  # [insertions + 1, sequences]
    cu_seqlens = np.zeros((len(insertion_counts), len(token_counts) + 1), np.int64)
    lengths.cumsum(1, out=cu_seqlens[:, 1:])

    insertion_indices = make_insertion_indices(lengths[:-1], inserted_length, prompts_first=sequence_format.causal)
    ranges: dict[SectionNames, Ranges] = {
        "output_index": Ranges(zeros if padding is None else np.where(is_used, 0, padding.output_index)),
        "table_index": Ranges(zeros),
        "modality_index": Ranges(np.arange(modality_count), token_counts, steps=0),
        _get_section_names("cu_seqlens", insertion_counts): Ranges(cu_seqlens),
        _get_section_names("source_indices", insertion_counts[1:]): insertion_indices,
        **_locate_readout(sequence_format, cu_seqlens, input_lengths),
    }
    if inserted_length:
        prompt_offsets = 0 if sequence_format.causal else input_lengths
        ranges["prompt_tokens"] = Ranges(cu_seqlens[1, :-1] + prompt_offsets, inserted_length)
        if placement.overwritten_length:
            ranges["overwritten_tokens"] = Ranges(cu_seqlens[1, :-1] + prompt_offsets, placement.overwritten_length)
    segment_offsets = None
    if sequence_format.views:
        segment_offsets, last_segments = split_at_modality_boundary(cu_seqlens[1], token_counts)
        ranges |= {"segment_offsets": Ranges(segment_offsets), "last_segments": Ranges(last_segments)}
    if has_dropout:
        ranges[_get_section_names("dropout_keys", insertion_counts)] = make_token_dropout_keys(zeros, lengths)
    # A padding sequence has a step of 0, so it repeats one token.
    ranges[GATHER_SECTION] = Ranges(0, token_counts, steps=is_used[:, None])

    table = RangeTable(ranges)
    sections = {name: section for name, section in table.sections.items() if name != GATHER_SECTION}
    max_seqlens = tuple(max_length + count * inserted_length for count in insertion_counts)
    return _Layout(table, sections, token_counts, cu_seqlens, max_seqlens, segment_offsets)


@lru_cache(MAX_CACHED_LAYOUTS)
def _plan_uniform_layout(
    sequence_format: SequenceFormat,
    placement: PromptPlacement,
    padding: Padding | None,
    has_dropout: bool,
    sequence_count: int,
    sequence_token_counts: tuple[int, ...],
) -> _Layout:
    """For sequences of one length, as SigLIP's are. Such layouts recur in shuffled batches."""
    token_counts = np.tile(sequence_token_counts, (sequence_count, 1))
    return _plan_layout(sequence_format, placement, padding, has_dropout, token_counts)


def pack_sequences(
    sequence_format: SequenceFormat,
    placement: PromptPlacement,
    sequences: SequenceList,
    embeddings: Tensor,
    padding: Padding | None,
) -> PackedSequences:
    """Gathers the tokens of `sequences` from `embeddings` [tokens, hidden_size].

    With `padding`, unused sequences follow them, so that the shape recurs.
    """
    token_counts = sequences.token_counts
    layout_settings = sequence_format, placement, padding, sequences.dropout_keys is not None
    if (token_counts == token_counts[0]).all():
        layout = _plan_uniform_layout(*layout_settings, len(token_counts), tuple(token_counts[0].tolist()))
    else:
        layout = _plan_layout(*layout_settings, token_counts)

    offsets: dict[SectionNames, np.ndarray] = {
        "output_index": sequences.output_index,
        "table_index": sequences.table_index,
        GATHER_SECTION: sequences.embedding_offsets,
    }
    if sequences.dropout_keys is not None:
        offsets[_get_section_names("dropout_keys", range(len(layout.cu_seqlens)))] = sequences.dropout_keys
    indices = layout.table.upload_indices(embeddings.device, offsets)
    gather_section = layout.table.sections[GATHER_SECTION]
    # A whole store may have more elements than an int32 can address.
    hidden_states = torch.index_select(embeddings, 0, indices[gather_section].long())
    return PackedSequences(
        format=sequence_format,
        hidden_states=hidden_states,
        indices=indices[: gather_section.start],
        sections=layout.sections,
        output_index=sequences.output_index,
        token_counts=layout.token_counts,
        cu_seqlens=layout.cu_seqlens,
        max_seqlens=layout.max_seqlens,
        segment_offsets=layout.segment_offsets,
    )
