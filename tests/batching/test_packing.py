import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from muap_fast.batching.indices import Ranges, RangeTable
from muap_fast.batching.packer import Packer
from muap_fast.batching.padding import Padding, round_max_length
from muap_fast.batching.placement import PromptPlacement
from muap_fast.batching.samples import Samples
from muap_fast.batching.sequence_format import SequenceFormat
from muap_fast.batching.sequence_packing import make_insertion_indices
from muap_fast.embedding.embedding_sources import StoredEmbeddings
from muap_fast.embedding.stores import DeviceStore
from muap_fast.engine.cuda_graphs import MAX_GRAPHS, get_shape_key
from muap_fast.modalities.modality import IMAGE, TEXT
from tests.support.operands import expand_ranges
from tests.support.parity import ParityInputs, build_executor, build_model

deterministic = settings(derandomize=True, deadline=None, database=None)
LENGTHS = st.lists(st.integers(1, 300), max_size=40)


class FixedLengthPacker(Packer):
    def count_tokens(self, samples, sample_indices):
        return samples[sample_indices]


@deterministic
@given(LENGTHS, st.integers(1, 2000))
def test_micro_batches_keep_every_sample_in_order_within_the_budget(lengths, budget):
    token_counts = np.array(lengths, int)
    micro_batches = FixedLengthPacker((), None, None, budget).split_into_micro_batches(
        token_counts, np.arange(len(token_counts))
    )
    assert [index for micro_batch in micro_batches for index in micro_batch] == list(range(len(token_counts)))
    assert all(len(micro_batch) == 1 or 0 < token_counts[micro_batch].sum() <= budget for micro_batch in micro_batches)
    assert len(micro_batches) <= 1 or token_counts.sum() > budget


def test_batch_just_over_the_budget_is_halved():
    micro_batches = FixedLengthPacker((), None, None, 1000).split_into_micro_batches(np.full(102, 10), np.arange(102))
    assert [len(micro_batch) for micro_batch in micro_batches] == [51, 51]


@deterministic
@given(LENGTHS.filter(len), st.integers(1, 9), st.booleans())
def test_prompt_tokens_are_inserted_at_either_end_of_their_sequence(lengths, prompt_length, prompts_first):
    input_tokens = [(sample, position) for sample, length in enumerate(lengths) for position in range(length)]
    starts = [-prompt_length if prompts_first else length for length in lengths]
    prompt_tokens = [
        (sample, start + position) for sample, start in enumerate(starts) for position in range(prompt_length)
    ]
    sources = expand_ranges(make_insertion_indices(np.array(lengths), prompt_length, prompts_first)).tolist()
    assert [(input_tokens + prompt_tokens)[index] for index in sources] == sorted(input_tokens + prompt_tokens)


UINT32 = st.integers(0, 2**32 - 1)


@deterministic
@given(st.lists(st.tuples(UINT32, st.integers(0, 9), UINT32), min_size=1, max_size=12), st.lists(st.integers(-5, 5)))
def test_progressions_are_expanded_and_wrap_at_32_bits(progressions, values):
    starts, lengths, steps = np.array(progressions).T
    offset_count = len(starts) // 2  # These starts are supplied with the upload.
    two_ranges = Ranges(starts * (np.arange(len(starts)) >= offset_count), np.stack([lengths, lengths + 1]), steps)
    table = RangeTable({"values": Ranges(np.array(values, int)), ("short", "long"): two_ranges})
    table.upload_indices(torch.device("cpu"), {"values": np.ones(len(values), int)})  # It must not affect the next.
    flat = table.upload_indices(torch.device("cpu"), {("short", "long"): starts[:offset_count]})
    sections = table.sections
    assert flat[sections["values"]].tolist() == values
    for name, extra_length in (("short", 0), ("long", 1)):
        expected = [
            (start + step * position) % 2**32
            for start, length, step in progressions
            for position in range(length + extra_length)
        ]
        assert [value % 2**32 for value in flat[sections[name]].tolist()] == expected
        assert sections[name].start % 4 == 0


@deterministic
@given(st.lists(st.integers(1, 1200), min_size=1, max_size=300), st.integers(1, 100_000), st.integers(1, 64))
def test_padding_reaches_a_bucket_and_is_bounded(lengths, typical_token_count, sequence_spacing):
    max_length = round_max_length(max(lengths))
    padding = Padding(0, typical_token_count, sequence_spacing).compute_lengths(len(lengths), sum(lengths), max_length)
    assert 1 <= min(padding) <= max(padding) <= max_length
    assert (len(lengths) + len(padding)) % sequence_spacing == sum(lengths + padding) % 32 == 0
    assert sum(padding) < len(padding) + max(32, sum(lengths) / 16, typical_token_count / 16)


@pytest.fixture(scope="module")
def model(tiny_backbone):
    return build_model(tiny_backbone, dropout=0.1)


def test_packed_sample_does_not_depend_on_the_batch(model):
    inputs = ParityInputs.from_random([3, 20, 7, 9], [0, 1, 2, 0])
    samples = inputs.build_samples(model)

    def get_sample_tensors(sample, sample_indices):
        sequences = (
            build_executor(model)
            .packer.pack_batch(samples, np.array(sample_indices), 1, inputs.dropout_keys[sample_indices])
            .towers[0]
        )
        input_slice, final_slice = (
            list(sequences.get_varlen_metadata(insertions).iter_sample_slices())[sample_indices.index(sample)]
            for insertions in (0, 2)
        )
        return (
            sequences.hidden_states[input_slice],
            sequences["modality_index"][input_slice],
            sequences["dropout_keys 2"][final_slice],
        )

    for sample in range(4):
        torch.testing.assert_close(
            get_sample_tensors(sample, [sample]), get_sample_tensors(sample, [2, 0, 3, 1]), atol=1e-6, rtol=0
        )


def test_similar_batches_share_a_shape_and_sections_are_aligned(model):
    packer, shapes = build_executor(model, max_graph_tokens=1000).packer, set()
    for word_count in range(10, 40):
        inputs = ParityInputs.from_random([word_count, 30, 9], [0, 0, 1])
        batch = packer.pack_batch(inputs.build_samples(model), np.arange(3), 100, inputs.dropout_keys)
        sequences = batch.towers[0]
        assert all(sequences[name].data_ptr() % 16 == 0 for name in sequences.sections)
        assert sequences.max_seqlens[2] >= np.diff(sequences.cu_seqlens[2]).max()
        shapes.add(get_shape_key(batch))
    assert len(shapes) == 2


def build_resident_source(token_counts):
    """Each token's one value is its index in the store."""
    store = DeviceStore(torch.arange(token_counts.sum(), dtype=torch.float32)[:, None], token_counts)
    return StoredEmbeddings(store, np.arange(len(token_counts)), placeholder=torch.zeros(0, 1))


def build_dual_encoder_samples(text_lengths):
    missing_mask = np.random.default_rng(0).choice(3, len(text_lengths), p=[0.3, 0.35, 0.35]).astype(np.uint8)
    sources = {TEXT: build_resident_source(text_lengths), IMAGE: build_resident_source(np.full_like(text_lengths, 196))}
    return Samples(None, sources, missing_mask, targets=np.zeros(len(text_lengths), int))


DUAL_ENCODER_PACKER = Packer(
    (SequenceFormat((TEXT,), readout="last"), SequenceFormat((IMAGE,), readout="pool")),
    PromptPlacement(3, 8),
    torch.device("cpu"),
    token_budget=10**6,
    max_training_graph_tokens=10**6,
)


@pytest.mark.parametrize("batch_size", [32, 256])
@pytest.mark.parametrize("has_fixed_text_length", [True, False])
def test_shuffled_batches_of_a_dual_encoder_have_few_shapes(batch_size, has_fixed_text_length):
    sample_count = 200 * batch_size
    text_lengths = np.random.default_rng(0).lognormal(3, 0.6, sample_count).clip(3, 128).astype(int)
    samples = build_dual_encoder_samples(np.full(sample_count, 64) if has_fixed_text_length else text_lengths)
    token_count = DUAL_ENCODER_PACKER.count_tokens(samples, np.arange(sample_count)).sum()
    shapes, padded_token_count = set(), 0
    for sample_indices in np.arange(sample_count).reshape(-1, batch_size):
        batch = DUAL_ENCODER_PACKER.pack_batch(samples, sample_indices, int(token_count) // 200)
        shapes.add(get_shape_key(batch))
        padded_token_count += sum(sequences.cu_seqlens[-1, -1] for sequences in batch.towers.values())
    assert len(shapes) <= MAX_GRAPHS
    assert padded_token_count <= 1.11 * token_count


def test_unimodal_tower_gathers_directly_from_a_resident_store(monkeypatch):
    text_lengths = np.arange(1, 13)
    samples = build_dual_encoder_samples(text_lengths)
    monkeypatch.setattr(DeviceStore, "fetch_embeddings", lambda *_: pytest.fail("the tokens were copied twice"))
    sample_indices = np.array([9, 2, 11, 4, 0, 7])
    sequences = DUAL_ENCODER_PACKER.pack_batch(samples, sample_indices, 1).towers[0]
    expected = [
        text_lengths[:index].sum() + position
        for index in sample_indices[TEXT.is_present(samples.missing_mask[sample_indices])]
        for position in range(text_lengths[index])
    ]
    assert sequences.hidden_states[: len(expected), 0].tolist() == expected
