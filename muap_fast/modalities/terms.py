"""Converts texts to TF-IDF vectors of their words, and of the character n-grams of those words.

An export's predict.py includes this module, so it imports nothing from the package. Stored adapters depend on its
constants.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

# Matches a word with its combining accents and Indic vowel signs. Each Chinese, Japanese or Korean character is one
# word, as is any other non-ASCII symbol.
WORD_PATTERN = r"(?:[^\W\u2e80-\ud7ff]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+|[^\x00-\x7f\s]"
MAX_TEXT_LENGTH = 20_000  # Characters after these are not read.
MAX_WORD_LENGTH = 40  # A longer word is truncated.
NGRAM_LENGTHS = (3, 4, 5)
WORD_PREFIX = "="  # It distinguishes a whole word from an n-gram, and no word contains it.
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. `WORD_PATTERN` splits their words, so n-grams must span its matches.
_UNSPACED_RUN = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\ud7ff]{2,}")
UNSPACED_NGRAM_LENGTHS = (2, 3)
UNSPACED_NGRAM_PREFIX = "+"  # No word contains it either.

SparseMatrix = Any  # SciPy's `csr_array`. SciPy is imported on first use, because most adapters have no terms.


def _split_words(text: str) -> list[str]:
    """Returns the words of `text`, followed by the prefixed n-grams of its scripts that `WORD_PATTERN` splits."""
    text = text[:MAX_TEXT_LENGTH].lower()
    words: list[str] = re.findall(WORD_PATTERN, text)
    if not text.isascii():
        for run, length in product(_UNSPACED_RUN.findall(text), UNSPACED_NGRAM_LENGTHS):
            words += [UNSPACED_NGRAM_PREFIX + run[start : start + length] for start in range(len(run) - length + 1)]
    return words


def _iter_terms(word: str) -> Iterator[str]:
    if word.startswith(UNSPACED_NGRAM_PREFIX):
        yield word
        return
    word = word[:MAX_WORD_LENGTH]
    yield WORD_PREFIX + word
    padded_word = f" {word} "
    for length in NGRAM_LENGTHS:
        for start in range(len(padded_word) - length + 1):
            yield padded_word[start : start + length]


def _build_count_matrix(column_lists: Sequence[list[int]], column_count: int) -> SparseMatrix:
    """Returns float32 [lists, column_count], with the number of times that each list contains each column."""
    from scipy.sparse import csr_array

    row_offsets = np.cumsum([0, *map(len, column_lists)], dtype=np.int32)
    columns = np.array([column for columns in column_lists for column in columns], np.int32)
    counts = np.ones(len(columns), np.float32)
    return csr_array((counts, columns, row_offsets), shape=(len(column_lists), column_count))


def count_terms(texts: Sequence[str], index_by_term: dict[str, int], add_terms: bool = False) -> SparseMatrix:
    """Returns the counts [texts, terms]. A new term is ignored, or with `add_terms` appended to `index_by_term`.

    The n-grams of each distinct word are listed only once, and a sparse product distributes them to the texts.
    """
    index_by_word: dict[str, int] = {}
    word_lists = []
    for text in texts:
        word_lists.append([index_by_word.setdefault(word, len(index_by_word)) for word in _split_words(text)])
    term_lists = []
    for word in index_by_word:
        if add_terms:
            term_lists.append([index_by_term.setdefault(term, len(index_by_term)) for term in _iter_terms(word)])
        else:
            term_lists.append([index_by_term[term] for term in _iter_terms(word) if term in index_by_term])
    counts = _build_count_matrix(word_lists, len(index_by_word)) @ _build_count_matrix(term_lists, len(index_by_term))
    counts.sort_indices()  # Otherwise the order of a row's terms, and so its rounding, would depend on the other texts.
    return counts


class TermVectorizer:
    """`idf` has the inverse document frequency of each of `terms`."""

    def __init__(self, terms: Sequence[str], idf: Sequence[float] | np.ndarray) -> None:
        self._index_by_term = {term: index for index, term in enumerate(terms)}
        self._idf = np.asarray(idf, np.float32)
        self._is_word = np.array([term.startswith(WORD_PREFIX) for term in terms], bool)

    def vectorize_texts(self, texts: Sequence[str]) -> SparseMatrix:
        """Returns float32 [texts, terms]."""
        return self.weight_counts(count_terms(texts, self._index_by_term))

    def weight_counts(self, counts: SparseMatrix) -> SparseMatrix:
        """Converts `counts` in place. A row's words and its n-grams each get a squared length of one half."""
        text_count = counts.shape[0]
        values = (1 + np.log(counts.data)) * self._idf[counts.indices]
        block_indices = 2 * np.repeat(np.arange(text_count), np.diff(counts.indptr)) + self._is_word[counts.indices]
        squared_lengths = np.bincount(block_indices, values * values, minlength=2 * text_count)
        counts.data = (values / np.sqrt(2 * squared_lengths[block_indices])).astype(np.float32)
        return counts
