"""Splits samples into micro-batches under a token budget, and builds each one's `Batch`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching import views
from muap_fast.batching.batch import Batch
from muap_fast.batching.padding import SEQUENCE_BUCKET_COUNT, Padding, divide_rounding_up
from muap_fast.batching.placement import PromptPlacement
from muap_fast.batching.samples import Samples
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.batching.sequence_packing import SequenceList, append_sequence, pack_sequences
from muap_fast.data.hashes import hash_with_salt
from muap_fast.runtime.transfers import to_device


class Placeholder(NamedTuple):
    """The input of a unimodal tower for the samples that lack its modality. A batch runs it once for all of them."""

    embeddings: Tensor  # [tokens, hidden_size]
    hidden_states: Tensor  # [tokens, hidden_size]: the output of the tower's frozen prefix


def make_sample_dropout_keys(seed: int, step: int, sample_indices: np.ndarray) -> np.ndarray:
    """Returns uint32 [samples]. A sample's key does not depend on its batch or its rank."""
    return hash_with_salt(sample_indices.astype(np.uint64), f"dropout/{seed}/{step}").astype(np.uint32)


def make_placeholder_dropout_key(seed: int, step: int) -> int:
    """Returns the key of a step's placeholders, which is that of an index that no sample has."""
    return int(make_sample_dropout_keys(seed, step, np.array([-1]))[0])


def _count_input_tokens(sequence_format: SequenceFormat, samples: Samples, sample_indices: np.ndarray) -> np.ndarray:
    """Returns int64 [samples, modalities]."""
    missing_mask = samples.missing_mask[sample_indices]
    columns = [
        samples.sources[modality].count_tokens(sample_indices, modality.is_missing(missing_mask))
        for modality in sequence_format.modalities
    ]
    return np.stack(columns, axis=1)


def _gather_embeddings(
    sequence_format: SequenceFormat, samples: Samples, sample_indices: np.ndarray, has_placeholder: bool
) -> tuple[list[Tensor], np.ndarray]:
    """Returns matrices [tokens, hidden_size], and the offsets [samples, modalities] in their concatenation.

    Where nothing will be concatenated, the matrix may be a whole store, so that the tokens are copied only once.
    """
    missing_mask = samples.missing_mask[sample_indices]
    matrices: list[Tensor] = []
    offsets = np.empty((len(sample_indices), len(sequence_format.modalities)), np.int64)
    if not len(sample_indices):
        return matrices, offsets
    if len(sequence_format.modalities) == 1 and not has_placeholder:
        (modality,) = sequence_format.modalities
        if location := samples.sources[modality].locate_embeddings(sample_indices):
            matrix, offsets[:, 0] = location
            return [matrix], offsets
    for column, modality in enumerate(sequence_format.modalities):
        source = samples.sources[modality]
        new_matrices, new_offsets = source.gather_embeddings(sample_indices, modality.is_missing(missing_mask))
        offsets[:, column] = sum(map(len, matrices)) + new_offsets
        matrices += new_matrices
    return matrices, offsets


def _expand_views(
    sequence_format: SequenceFormat, sequences: SequenceList, is_running: np.ndarray, keep_unused: bool
) -> SequenceList:
    """Turns one sequence for each sample into one for each view in `is_running` [samples, views].

    With `keep_unused`, the other views become padding with one token for each modality, so that the shape recurs.
    """
    sample_positions, view_indices = np.nonzero(is_running | keep_unused)
    is_used = is_running[sample_positions, view_indices]
    token_counts = np.where(is_used[:, None], sequences.token_counts[sample_positions], 1)
    dropout_keys = None
    if sequences.dropout_keys is not None:
        dropout_keys = sequences.dropout_keys[sample_positions] + views.DROPOUT_KEY_OFFSET * view_indices
    return SequenceList(
        token_counts=token_counts * views.get_view_membership(sequence_format)[view_indices],
        embedding_offsets=sequences.embedding_offsets[sample_positions],
        output_index=np.where(is_used, sample_positions * is_running.shape[1] + view_indices, is_running.size),
        table_index=view_indices,
        dropout_keys=dropout_keys,
    )


def _plan_padding(is_running: np.ndarray, typical_token_count: int) -> Padding:
    """`is_running` is bool [samples, 1] or [samples, views]."""
    has_every_sample = is_running.any(1).all()
    sequence_spacing = 1 if has_every_sample else max(1, len(is_running) // SEQUENCE_BUCKET_COUNT)
    return Padding(is_running.size, typical_token_count, sequence_spacing)


@dataclass(frozen=True)
class Packer:
    """Builds micro-batches from `Samples`. To pack is to concatenate the sequences of a tower without padding."""

    formats: tuple[SequenceFormat, ...]  # one for each tower
    placement: PromptPlacement
    device: torch.device
    token_budget: int  # of a micro-batch, over all towers and with the prompts
    # Up to this typical token count a batch gets padding, so that its shape recurs for CUDA graphs.
    max_graph_tokens: int = 0
    max_training_graph_tokens: int = 0  # for a batch with targets, if that limit is higher
    trains_every_view: bool = True  # Otherwise only a sample's first available view runs, as in prediction.
    placeholders: tuple[Placeholder, ...] = ()  # one for each tower, or none

    def _select_views(
        self, sequence_format: SequenceFormat, samples: Samples, sample_indices: np.ndarray
    ) -> np.ndarray:
        all_available = self.trains_every_view and samples.targets is not None
        return views.select_views(sequence_format, samples.missing_mask[sample_indices], all_available)

    def _get_input_lengths(
        self, sequence_format: SequenceFormat, samples: Samples, sample_indices: np.ndarray
    ) -> np.ndarray:
        """Returns the sequences' lengths without prompts: [1, samples], or [views, samples] if there are views."""
        token_counts = _count_input_tokens(sequence_format, samples, sample_indices).T
        if not sequence_format.views:
            return token_counts.sum(0, keepdims=True)
        is_running = self._select_views(sequence_format, samples, sample_indices)
        return (views.get_view_membership(sequence_format) @ token_counts) * is_running.T

    def get_sequence_lengths(self, samples: Samples, sample_indices: np.ndarray) -> np.ndarray:
        """Returns [towers, samples] or [views, samples]: the lengths after all insertions, or 0 where nothing runs."""
        input_lengths = np.concatenate(
            [self._get_input_lengths(sequence_format, samples, sample_indices) for sequence_format in self.formats]
        )
        prompt_token_count = self.placement.inserted_length * self.placement.insertion_count
        return np.where(input_lengths > 0, input_lengths + prompt_token_count, 0)

    def count_tokens(self, samples: Samples, sample_indices: np.ndarray) -> np.ndarray:
        """Returns [samples]: each sample's share of the token budget."""
        return self.get_sequence_lengths(samples, sample_indices).sum(0)

    def split_into_micro_batches(self, samples: Samples, sample_indices: np.ndarray) -> list[np.ndarray]:
        """Returns consecutive slices with about equal token counts. Only a single sample can exceed the budget."""
        return self.split_by_token_counts(sample_indices, self.count_tokens(samples, sample_indices))

    def split_by_token_counts(self, sample_indices: np.ndarray, token_counts: np.ndarray) -> list[np.ndarray]:
        """Like `split_into_micro_batches`, given the result of `count_tokens`."""
        cumulative_tokens = token_counts.cumsum()
        micro_batches = []
        start = 0
        consumed_tokens = 0
        while start < len(sample_indices):
            remaining_tokens = cumulative_tokens[-1] - consumed_tokens
            remaining_batches = divide_rounding_up(remaining_tokens, self.token_budget)
            even_stop = np.searchsorted(cumulative_tokens, consumed_tokens + remaining_tokens / remaining_batches) + 1
            budget_stop = np.searchsorted(cumulative_tokens, consumed_tokens + self.token_budget, side="right")
            stop = max(start + 1, int(min(budget_stop, even_stop)))
            micro_batches.append(sample_indices[start:stop])
            start = stop
            consumed_tokens = cumulative_tokens[stop - 1]
        return micro_batches

    def pack_batch(
        self,
        samples: Samples,
        sample_indices: np.ndarray,
        typical_token_count: int,
        dropout_keys: np.ndarray | None = None,
        placeholder_dropout_key: int = 0,
    ) -> Batch:
        """Returns the micro-batch of `sample_indices` on the device, without synchronizing.

        `typical_token_count` is as in `Batch`. `dropout_keys` has a key for each of `sample_indices`, or is None if
        dropout is off.
        """
        max_training_tokens = 0 if samples.targets is None else self.max_training_graph_tokens
        is_padded = typical_token_count <= max(self.max_graph_tokens, max_training_tokens)
        towers = {}
        hidden_state_towers = set()
        presence_columns = []
        for tower_index, sequence_format in enumerate(self.formats):
            token_counts = _count_input_tokens(sequence_format, samples, sample_indices)
            if sequence_format.views:
                is_running = self._select_views(sequence_format, samples, sample_indices)
            else:
                is_running = token_counts.any(1, keepdims=True)
            presence_columns.append(is_running)
            runs_placeholder = bool(self.placeholders) and not is_running.all()
            if not (is_running.any() or runs_placeholder):
                continue

            if samples.hidden_state_modalities.issuperset(sequence_format.modalities) or not is_running.any():
                hidden_state_towers.add(tower_index)
            sequences, matrices = self._list_sequences(
                sequence_format, samples, sample_indices, token_counts, is_running, dropout_keys
            )
            if sequence_format.views:
                sequences = _expand_views(sequence_format, sequences, is_running, keep_unused=is_padded)
            if runs_placeholder:
                placeholder = self.placeholders[tower_index]
                tokens = placeholder.hidden_states if tower_index in hidden_state_towers else placeholder.embeddings
                sequences = append_sequence(
                    sequences,
                    length=len(tokens),
                    output_index=is_running.size + 1,
                    embedding_offset=sum(map(len, matrices)),
                    table_index=sequence_format.modalities[0].bit,
                    dropout_key=placeholder_dropout_key,
                )
                matrices.append(tokens)
            embeddings = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
            padding = _plan_padding(is_running, typical_token_count) if is_padded else None
            towers[tower_index] = pack_sequences(sequence_format, self.placement, sequences, embeddings, padding)
        targets = None
        if samples.targets is not None:
            targets = to_device(torch.from_numpy(samples.targets[sample_indices]), self.device)
        return Batch(
            towers=towers,
            sample_indices=sample_indices,
            missing_mask=samples.missing_mask[sample_indices],
            presence=to_device(torch.from_numpy(np.concatenate(presence_columns, axis=1)), self.device),
            targets=targets,
            typical_token_count=typical_token_count,
            is_padded=is_padded,
            hidden_state_towers=frozenset(hidden_state_towers),
        )

    def _list_sequences(
        self,
        sequence_format: SequenceFormat,
        samples: Samples,
        sample_indices: np.ndarray,
        token_counts: np.ndarray,
        is_running: np.ndarray,
        dropout_keys: np.ndarray | None,
    ) -> tuple[SequenceList, list[Tensor]]:
        """Returns a sequence for each sample that the tower runs for, and the matrices that hold their embeddings.

        `token_counts` is [samples, modalities], and `is_running` is bool [samples, 1] or [samples, views].
        """
        positions = np.flatnonzero(is_running.any(1))
        matrices, offsets = _gather_embeddings(
            sequence_format, samples, sample_indices[positions], bool(self.placeholders)
        )
        sequences = SequenceList(
            token_counts=token_counts[positions],
            embedding_offsets=offsets,
            output_index=positions,
            table_index=positions if self.placement.per_sample else samples.missing_mask[sample_indices[positions]],
            dropout_keys=None if dropout_keys is None else dropout_keys[positions],
        )
        return sequences, matrices
