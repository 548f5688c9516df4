"""Stores an adapter's vocabularies, such as TF-IDF terms or the categories of a column.

`adapter.json` has only each vocabulary's name and term count. The terms are a uint8 tensor in `adapter.safetensors`:
each term in UTF-8, followed by the byte 0xFF, which UTF-8 never uses. So a term may contain any code point.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from muap_fast.artifacts.validation import MAX_QUOTED_LENGTH
from muap_fast.errors import ArtifactError

# The limits are for all vocabularies of one adapter together.
MAX_TERM_COUNT = 2**21
MAX_VOCABULARY_BYTES = 2**27

_TERMINATOR = b"\xff"
_UNICODE_ERRORS = "surrogatepass"  # Python's strings may hold lone surrogates, for example from JSON or a file name.


def _get_tensor_name(vocabulary_name: str) -> str:
    return f"vocabulary/{vocabulary_name}"


def _describe_vocabulary(name: str) -> str:
    return f"the vocabulary {name[:MAX_QUOTED_LENGTH]!r}"


def _require_within_limits(term_count: int, byte_count: int) -> None:
    if term_count > MAX_TERM_COUNT:
        raise ArtifactError(f"the vocabularies have {term_count:,} terms, and the limit is {MAX_TERM_COUNT:,}")
    if byte_count > MAX_VOCABULARY_BYTES:
        raise ArtifactError(f"the vocabularies have {byte_count:,} bytes, and the limit is {MAX_VOCABULARY_BYTES:,}")


def _require_unique_terms(name: str, terms: Sequence[str]) -> None:
    """A term's position is its feature index, so a repeated term would be ambiguous."""
    seen_terms = set()
    for term in terms:
        if term in seen_terms:
            raise ArtifactError(f"{_describe_vocabulary(name)} has the term {term[:MAX_QUOTED_LENGTH]!r} twice")
        seen_terms.add(term)


def encode_vocabularies(vocabularies: Mapping[str, Sequence[str]]) -> dict[str, Tensor]:
    """Returns a uint8 tensor [bytes] for each of `vocabularies`. Raises for what `decode_vocabularies` would refuse."""
    tensors = {}
    for name, terms in vocabularies.items():
        _require_unique_terms(name, terms)
        content = b"".join(term.encode("utf-8", _UNICODE_ERRORS) + _TERMINATOR for term in terms)
        tensors[_get_tensor_name(name)] = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
    _require_within_limits(sum(map(len, vocabularies.values())), sum(map(len, tensors.values())))
    return tensors


def _decode_terms(name: str, tensor: Tensor, term_count: int) -> tuple[str, ...]:
    # With `maxsplit`, a tensor with too many terminators can't allocate more than `term_count` objects.
    *encoded_terms, remainder = tensor.numpy().tobytes().split(_TERMINATOR, maxsplit=term_count)
    if len(encoded_terms) != term_count or remainder:
        raise ArtifactError(f"{_describe_vocabulary(name)} doesn't have the declared {term_count:,} terms")
    try:
        terms = tuple(term.decode("utf-8", _UNICODE_ERRORS) for term in encoded_terms)
    except UnicodeDecodeError as error:
        raise ArtifactError(f"{_describe_vocabulary(name)} has a term that isn't UTF-8") from error
    _require_unique_terms(name, terms)
    return terms


def decode_vocabularies(
    tensors: Mapping[str, Tensor], term_counts: Mapping[str, int]
) -> tuple[dict[str, tuple[str, ...]], dict[str, Tensor]]:
    """Returns the vocabularies that `term_counts` declares, and the remaining `tensors`. Both may be untrusted."""
    remaining_tensors = dict(tensors)
    encoded = {}
    for name in term_counts:
        tensor = remaining_tensors.pop(_get_tensor_name(name), None)
        if tensor is None or tensor.dtype != torch.uint8 or tensor.ndim != 1:
            raise ArtifactError(f"{_describe_vocabulary(name)} needs a one-dimensional uint8 tensor")
        encoded[name] = tensor
    _require_within_limits(sum(term_counts.values()), sum(map(len, encoded.values())))
    vocabularies = {name: _decode_terms(name, tensor, term_counts[name]) for name, tensor in encoded.items()}
    return vocabularies, remaining_tensors
