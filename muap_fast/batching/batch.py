"""A micro-batch on the device: for each tower, one matrix of tokens without padding, and the indices into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from muap_fast.batching.sequence_format import SequenceFormat
from muap_kernels.primitives.varlen import VarlenMetadata


@dataclass(frozen=True)
class PackedSequences:
    """One tower's input: a sequence for each sample that the tower runs for, or for each `View`.

    The sequences are concatenated without padding. `sequences[name]` returns one of the following sections of
    `indices`. A prompted layer inserts tokens into every sequence, and N is the number of such insertions so far. The
    readout and the pool are described at `Readout`.

    output_index [sequences]: the position in the batch, or in its [samples, views]. Padding is one past the end,
        and a `Placeholder` two.
    table_index [sequences]: the entry in the prompt table
    modality_index [input tokens]: the position of the token's modality in `format.modalities`
    readout_tokens [sequences]: the only token that the last layer computes, which is the tower's output
    prompt_tokens [sequences * prompt length]: the prompt tokens after the first insertion
    overwritten_tokens [sequences * overwritten length]: those of them that later layers overwrite
    input_tokens [input tokens]: with a pool, the input tokens after all insertions
    "cu_seqlens N" [sequences + 1]: the offsets of the sequences, as in `VarlenMetadata`
    "source_indices N" [tokens]: the permutation that performs insertion N, as in `VarlenMetadata`
    "dropout_keys N": as in `Dropout`
    segment_offsets [segments + 1], last_segments [sequences]: with views, from `split_at_modality_boundary`
    """

    format: SequenceFormat
    hidden_states: Tensor  # [input tokens, hidden_size], before dropout and the modality embedding
    indices: Tensor  # int32: all sections, so that one copy moves them
    sections: Mapping[str, slice]
    output_index: np.ndarray  # [sequences]: that section on the host, without the padding
    token_counts: np.ndarray  # [sequences, modalities]: the input tokens
    cu_seqlens: np.ndarray  # [insertions + 1, sequences + 1]
    max_seqlens: tuple[int, ...]  # [insertions + 1]
    segment_offsets: np.ndarray | None = None  # that section on the host

    def __getitem__(self, section: str) -> Tensor:
        return self.indices[self.sections[section]]

    def get_varlen_metadata(self, insertion_count: int) -> VarlenMetadata:
        """Returns the sequences' offsets after `insertion_count` insertions of prompts."""
        return VarlenMetadata(
            cu_seqlens=self[f"cu_seqlens {insertion_count}"],
            host_cu_seqlens=self.cu_seqlens[insertion_count],
            max_seqlen=self.max_seqlens[insertion_count],
            table_index=self["table_index"],
            source_indices=self[f"source_indices {insertion_count}"] if insertion_count else None,
            causal=self.format.causal,
        )

    def get_segmented_varlen_metadata(self) -> VarlenMetadata:
        """Returns offsets under which the modalities of a sequence do not attend to each other, after one insertion."""
        assert self.segment_offsets is not None
        varlen = self.get_varlen_metadata(1)
        return replace(varlen, cu_seqlens=self["segment_offsets"], host_cu_seqlens=self.segment_offsets)


@dataclass(frozen=True)
class Batch:
    """One micro-batch: the samples that a forward pass computes together. `Packer.pack_batch` builds it."""

    towers: Mapping[int, PackedSequences]  # by tower index. A tower that runs for no sample has no entry.
    sample_indices: np.ndarray  # [samples]: their indices in the split
    missing_mask: np.ndarray  # [samples]
    presence: Tensor  # bool [samples, features]: whether the tower or view of each feature runs for the sample
    targets: Tensor | None  # [samples] or [samples, classes], in a training batch only
    typical_token_count: int  # of batches like this one. It selects among the tuned kernels.
    is_padded: bool  # whether each tower ends in the unused sequences of a `Padding`
    hidden_state_towers: frozenset[int]  # those of `towers` whose input is already the output of their frozen prefix

    def __len__(self) -> int:
        return len(self.sample_indices)

    def list_tensors(self) -> list[Tensor]:
        """Returns every device tensor, in an order that is the same for batches of one shape."""
        tensors = [self.presence]
        for sequences in self.towers.values():
            tensors += [sequences.hidden_states, sequences.indices]
        if self.targets is not None:
            tensors.append(self.targets)
        return tensors

    def select_prefix_inputs(self) -> "Batch":
        """Returns a batch without targets, and with only the towers whose frozen prefix has not run."""
        towers = {index: sequences for index, sequences in self.towers.items() if index not in self.hidden_state_towers}
        return replace(self, towers=towers, targets=None, hidden_state_towers=frozenset())

    def with_hidden_states(self, hidden_states: Sequence[Tensor]) -> "Batch":
        """Replaces the input of each tower of `select_prefix_inputs` with the output of its frozen prefix."""
        towers = dict(self.towers)
        for tower_index, tower_states in zip(self.select_prefix_inputs().towers, hidden_states, strict=True):
            towers[tower_index] = replace(towers[tower_index], hidden_states=tower_states)
        return replace(self, towers=towers, hidden_state_towers=frozenset(towers))

    @property
    def has_hidden_states(self) -> bool:
        return len(self.hidden_state_towers) == len(self.towers)

    def clone(self) -> "Batch":
        towers = {}
        for tower_index, sequences in self.towers.items():
            hidden_states = sequences.hidden_states.clone()
            towers[tower_index] = replace(sequences, hidden_states=hidden_states, indices=sequences.indices.clone())
        targets = None if self.targets is None else self.targets.clone()
        return replace(self, towers=towers, presence=self.presence.clone(), targets=targets)
