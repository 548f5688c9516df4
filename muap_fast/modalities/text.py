"""Tokenizes texts into one flat array of token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from muap_fast.errors import DataError
from muap_fast.runtime.ragged import compute_positions

TEXT_LENGTH_CANDIDATES = (40, 128, 256, 512, 1024)
COVERED_TEXT_PERCENT = 95
EMPTY_TEXT_LENGTH = 2  # [CLS] [SEP]
# These bound the input of one call to the tokenizer, whose result objects are large.
MAX_CHUNK_TEXTS = 4096
MAX_CHARACTERS = 2**20
# Truncating a text changes only the tokens of its last word, and WordPiece splits a word into at most 100 tokens.
SPARE_TOKENS = 128
PREFIX_CHARACTERS_PER_TOKEN = 8
PREFIX_GROWTH_FACTOR = 8


@dataclass(frozen=True)
class TokenizedTexts:
    ids: np.ndarray  # int32 [tokens]: all texts concatenated, each from [CLS] to [SEP]
    offsets: np.ndarray  # [texts + 1]: text i is ids[offsets[i] : offsets[i + 1]]

    def count_tokens(self, text_indices: np.ndarray, max_lengths: np.ndarray | int) -> np.ndarray:
        """Returns [text_indices]: the length of each text, truncated to `max_lengths`."""
        return np.minimum(self.offsets[text_indices + 1] - self.offsets[text_indices], max_lengths)

    def gather_tokens(self, text_indices: np.ndarray, token_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the positions, each [sum(token_counts)], of the texts truncated to `token_counts`.

        A truncated text keeps its [SEP], so a count of 2 gives the empty text.
        """
        positions = compute_positions(token_counts)
        token_indices = np.repeat(self.offsets[text_indices], token_counts) + positions
        token_indices[token_counts.cumsum() - 1] = self.offsets[text_indices + 1] - 1
        return self.ids[token_indices], positions

    def choose_max_length(self) -> int:
        """Returns the smallest of TEXT_LENGTH_CANDIDATES that fits 95% of the non-empty texts, or else the largest."""
        lengths = np.diff(self.offsets)
        lengths = lengths[lengths > EMPTY_TEXT_LENGTH]
        for max_length in TEXT_LENGTH_CANDIDATES:
            if 100 * (lengths <= max_length).sum() >= COVERED_TEXT_PERCENT * len(lengths):
                return max_length
        return TEXT_LENGTH_CANDIDATES[-1]


def _tokenize_prefixes(
    texts: list[str], tokenizer: Tokenizer, max_length: int, prefix_length: int
) -> Iterator[list[int]]:
    """Yields the ids of each of `texts`, truncated to `max_length`.

    It tokenizes the first `prefix_length` characters of a text, and a longer prefix only if they have too few tokens.
    """
    prefixes = [text[:prefix_length] for text in texts]
    texts_per_call = MAX_CHARACTERS // max(1, *map(len, prefixes))
    encodings = chain.from_iterable(
        tokenizer.encode_batch_fast(prefixes[start : start + texts_per_call])
        for start in range(0, len(prefixes), texts_per_call)
    )
    for text, encoding in zip(texts, encodings, strict=True):
        ids = encoding.ids
        if len(text) <= prefix_length or len(ids) >= max_length + SPARE_TOKENS:
            yield ids if len(ids) <= max_length else ids[: max_length - 1] + ids[-1:]
        elif prefix_length < MAX_CHARACTERS:
            longer_prefix_length = min(PREFIX_GROWTH_FACTOR * prefix_length, MAX_CHARACTERS)
            yield from _tokenize_prefixes([text], tokenizer, max_length, longer_prefix_length)
        else:
            raise DataError(
                f"the text that starts {text[:40]!r} has {len(text):,} characters, and too few words in the first "
                f"{MAX_CHARACTERS:,}, which is as far as a text is read: shorten it"
            )


def tokenize_texts(texts: Sequence[str | None], tokenizer: Tokenizer, max_length: int) -> TokenizedTexts:
    """Tokenizes `texts` to at most `max_length` tokens each. None is tokenized as the empty text."""
    prefix_length = PREFIX_CHARACTERS_PER_TOKEN * (max_length + SPARE_TOKENS)
    id_chunks = [np.empty(0, np.int32)]
    lengths = [0]
    for start in range(0, len(texts), MAX_CHUNK_TEXTS):
        chunk = [text or "" for text in texts[start : start + MAX_CHUNK_TEXTS]]
        id_lists = list(_tokenize_prefixes(chunk, tokenizer, max_length, prefix_length))
        id_chunks.append(np.fromiter(chain.from_iterable(id_lists), np.int32))
        lengths.extend(map(len, id_lists))
    return TokenizedTexts(np.concatenate(id_chunks), np.cumsum(lengths))
