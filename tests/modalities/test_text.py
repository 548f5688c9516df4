"""Tokenization and truncation of texts."""

import numpy as np
import pytest
from transformers import AutoTokenizer, BertTokenizer

from muap_fast.errors import DataError
from muap_fast.modalities import text
from muap_fast.modalities.text import SPARE_TOKENS, TokenizedTexts, tokenize_texts
from tests.support import tiny


class RecordingTokenizer:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.character_counts = []

    def encode_batch_fast(self, texts):
        self.character_counts.append(sum(map(len, texts)))
        return self.tokenizer.encode_batch_fast(texts)


@pytest.fixture
def letter_tokenizer():
    """A tokenizer with one token for each letter, so that truncating a word changes as many tokens as possible."""
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##a", "##b", "e", "##e", ",", "[", "猫"]
    return BertTokenizer(vocab={name: index for index, name in enumerate(names)})


@pytest.mark.parametrize("max_length", [2, 3, 7, 40])
def test_truncation_matches_transformers(tiny_backbone, max_length):
    reference = AutoTokenizer.from_pretrained(tiny_backbone)
    rng = np.random.default_rng(0)
    texts = [None, "Ünknown wörds, TWO!", *(tiny.make_caption(rng, word_count) for word_count in range(1, 60, 4))]
    tokens = tokenize_texts(texts, reference.backend_tokenizer, max_length=50)
    text_indices = rng.permutation(len(texts))
    ids, positions = tokens.gather_tokens(text_indices, tokens.count_tokens(text_indices, max_length))
    expected = [
        reference(texts[index] or "", truncation=True, max_length=max_length).input_ids for index in text_indices
    ]
    assert ids.tolist() == [token for text_ids in expected for token in text_ids]
    assert positions.tolist() == [position for text_ids in expected for position in range(len(text_ids))]


@pytest.mark.parametrize(
    ("lengths", "max_length"),
    [([40] * 19 + [900], 40), ([40] * 18 + [41] * 2, 128), ([2] * 99 + [300], 512), ([5000], 1024), ([2], 40)],
)
def test_default_max_length_fits_95_percent_of_texts(lengths, max_length):
    assert TokenizedTexts(np.empty(0), np.cumsum([0, *lengths])).choose_max_length() == max_length


@pytest.mark.parametrize("max_length", [2, 9, 40, 300])
def test_tokenizing_a_prefix_changes_no_token(letter_tokenizer, max_length):
    rng = np.random.default_rng(max_length)
    pieces = ["a", "ab", "a" * 99, "a" * 150, " ", " " * 900, "\0" * 300, "e\u0301", ",", "猫", "[MASK]", "z", "\n"]
    texts = ["".join(rng.choice(pieces, rng.integers(1, 200), p=rng.dirichlet([0.3] * 13))) for _ in range(60)]
    # An unknown word, which looks like up to 100 known pieces if it is truncated.
    texts += [" " * (8 * (max_length + SPARE_TOKENS) - kept_length) + "a" * 150 for kept_length in (1, 50, 100)]
    tokens = tokenize_texts(texts, letter_tokenizer.backend_tokenizer, max_length)
    expected = letter_tokenizer(texts, truncation=True, max_length=max_length).input_ids
    assert [text_ids.tolist() for text_ids in np.split(tokens.ids, tokens.offsets[1:-1])] == expected


@pytest.mark.parametrize(("piece", "token"), [("a ", 5), ("猫", 12), (",", 10)])
def test_only_a_prefix_of_a_huge_text_is_tokenized(letter_tokenizer, piece, token):
    recorder = RecordingTokenizer(letter_tokenizer.backend_tokenizer)
    assert tokenize_texts([piece * 20_000_000], recorder, 1024).ids.tolist() == [2, *[token] * 1022, 3]
    assert sum(recorder.character_counts) < 10_000


def test_tokenizer_calls_are_bounded_and_text_without_words_raises(letter_tokenizer, monkeypatch):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 5000)
    recorder = RecordingTokenizer(letter_tokenizer.backend_tokenizer)
    assert tokenize_texts(["a " * 500] * 20, recorder, 3).ids.tolist() == [2, 5, 3] * 20
    with pytest.raises(DataError, match=r"starts 'aaa.*1,000,000 characters.*first 5,000"):
        tokenize_texts(["a" * 1_000_000], recorder, 3)
    assert max(recorder.character_counts) == 5000
