"""Identifies the backbone that an adapter was trained on. Adapters store the fingerprints, so none may change."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer
from torch import Tensor, nn

from muap_fast.backbones.pretrained import PretrainedModel

# It covers case, accents, Chinese, punctuation, spaces, control characters, compatibility forms, digits and
# special tokens.
TEST_TEXT = (
    " The caf\u00e9's  CAFE\u0301, \u732b\u72ac!?\tre-read\n\x07\ufb01ne\u00a0\uff21 1234.5 a[MASK]b [sep] #x_y "
)


@dataclass(frozen=True)
class BackboneIdentity:
    name: str  # a hub id or a directory
    revision: str | None  # the hub's commit
    fingerprint: str  # of the weights and the vocabulary
    tokenizer: str | None = None  # the fingerprint of the tokenizer's behavior, which an adapter may lack
    # For a backbone that reads region features: the image encoder that computes them, or "files" for the user's own.
    regions: 'BackboneIdentity | Literal["files"] | None' = None
    encoders: tuple["BackboneIdentity", ...] = ()  # For a pair, those of the text encoder and the image encoder.
    setting: str = "backbone"  # that names it. For an encoder it may also be "text_backbone" or "image_backbone".

    def get_setting_value(self, setting: str) -> str | None:
        """Returns the name of the encoder that `setting` gave, if there is one."""
        return next((encoder.name for encoder in self.encoders if encoder.setting == setting), None)

    def is_compatible_with(self, trained_on: "BackboneIdentity") -> bool:
        return self.fingerprint == trained_on.fingerprint and trained_on.tokenizer in (None, self.tokenizer)


def combine_identities(text: BackboneIdentity, image: BackboneIdentity) -> BackboneIdentity:
    """Returns the identity of a pair of encoders. Its name serves only in messages."""
    fingerprint = hashlib.sha256(f"{text.fingerprint} {image.fingerprint}".encode()).hexdigest()
    name = f"{text.name} and {image.name}"
    return BackboneIdentity(name, None, fingerprint, text.tokenizer, encoders=(text, image))


def list_weight_digests(module: nn.Module) -> list[str]:
    """The digests are sorted, so that neither transformers' names nor their order matter."""
    weights = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    return sorted(hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in weights)


def compute_weights_fingerprint(
    architecture: object, tokenizer: Tokenizer | None, tensors: Iterable[Tensor | None]
) -> str:
    """Hashes `tensors` in the caller's order, without transformers' names, which differ between its releases."""
    vocabulary = None if tokenizer is None else sorted(tokenizer.get_vocab().items())
    digest = hashlib.sha256(json.dumps([architecture, vocabulary]).encode())
    for tensor in tensors:
        if tensor is not None:
            digest.update(tensor.detach().contiguous().numpy().data)
    return digest.hexdigest()


def compute_tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Hashes the tokenizer's results on fixed texts, because releases serialize the same settings differently."""
    normalized_text = tokenizer.normalizer.normalize_str(TEST_TEXT) if tokenizer.normalizer else TEST_TEXT
    pieces = []
    if tokenizer.pre_tokenizer:
        pieces = [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normalized_text)]
    ascii_words = sorted(word for word in tokenizer.get_vocab() if word.isascii())
    added_words = sorted(token.content for token in tokenizer.get_added_tokens_decoder().values())
    sampled_words = ascii_words[:: len(ascii_words) // 1000 + 1] + added_words
    vocabulary_text = " ".join(f"{word} {word.swapcase()} {word}{word}" for word in sampled_words)
    limits = [getattr(tokenizer.model, key, None) for key in ("continuing_subword_prefix", "max_input_chars_per_word")]
    token_ids = [tokenizer.encode(text).ids for text in (TEST_TEXT, vocabulary_text)]
    return hashlib.sha256(json.dumps([normalized_text, pieces, limits, token_ids]).encode()).hexdigest()


def compute_identity(
    pretrained: PretrainedModel,
    architecture: object,
    tensors: Iterable[Tensor | None],
    tokenizer: Tokenizer | None = None,
) -> BackboneIdentity:
    """`tensors` are the weights, and `architecture` is any JSON value with what else changes the output.

    `tokenizer` is for a family that reconfigures the checkpoint's.
    """
    tokenizer = tokenizer or pretrained.tokenizer
    fingerprint = compute_weights_fingerprint(architecture, tokenizer, tensors)
    return BackboneIdentity(pretrained.name, pretrained.revision, fingerprint, compute_tokenizer_fingerprint(tokenizer))
